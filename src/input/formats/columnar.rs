//! Converts columnar batches to records. Parquet, Arrow, dataframes and split CSV all come this
//! way.

use std::ops::Range;
use std::sync::Arc;

use super::arrays::{Array, SourceBatch, SourceColumn};
use super::cells::{Cell, CellOptions, KeyRule, SlotWriter};
use crate::error::{Result, require};
use crate::input::records::chunk::{Chunk, MAX_CHUNK_VALUES, ParseError};
use crate::input::{KeySpace, Prefix, Schema};

/// Keys are written a column at a time, in blocks of this many rows, which fit the cache.
const BLOCK_ROWS: usize = 256;

pub struct ColumnarParser {
    schema: Arc<Schema>,
    writers: Vec<SlotWriter>,
}

impl ColumnarParser {
    pub fn new(schema: &Arc<Schema>, options: &CellOptions) -> Result<Self> {
        let prefix = schema.prefix();
        require!(!(prefix.ins_id || prefix.content), "only MultiSlot has an ins_id or a content");
        Ok(Self { schema: Arc::clone(schema), writers: SlotWriter::all(schema, options, None)? })
    }

    fn leading_columns(&self) -> usize {
        if self.schema.prefix().logkey { 3 } else { 0 }
    }

    /// Validates the batch, so that no row of it can be out of bounds.
    pub fn check(&self, batch: &SourceBatch) -> Result<()> {
        let columns = &batch.columns;
        let (leading, rest) = columns.split_at(self.leading_columns().min(columns.len()));
        require!(
            rest.len() == self.writers.len() && batch.is_valid(),
            "a batch's columns are malformed"
        );
        require!(
            leading.len() == self.leading_columns()
                && leading.iter().all(|column| column.lists.is_none()),
            "a page view's id, cmatch and rank cannot be lists"
        );
        Ok(())
    }

    /// Appends rows of a validated batch. Stops at a bad row, unless the chunk skips those.
    pub fn add_rows(
        &self,
        batch: &SourceBatch,
        rows: Range<usize>,
        line_of: impl Fn(usize) -> u32,
        chunk: &mut Chunk,
    ) {
        let columns = self.writers.iter().zip(&batch.columns[self.leading_columns()..]);
        let (keyed, others): (Vec<_>, Vec<_>) =
            columns.clone().partition(|(writer, _)| writer.is_embedded());
        let rules = keyed.iter().map(|(writer, column)| {
            writer.key_rule().filter(|_| column.lists.is_none()).map(|rule| (rule, &column.array))
        });
        let rules: Option<Vec<_>> = rules.collect();
        for start in rows.clone().step_by(BLOCK_ROWS) {
            let mut block = start..rows.end.min(start + BLOCK_ROWS);
            // The fast path. A block with a bad row is rolled back and redone row by row.
            if let Some(rules) = &rules {
                let first = chunk.records;
                let is_added = add_keys(rules, block.clone(), chunk).is_some()
                    && block.clone().all(|row| {
                        let is_added =
                            self.add_cells(batch, others.iter().copied(), row, chunk).is_ok();
                        chunk.records += 1;
                        is_added
                    });
                if is_added {
                    // If the lines are consecutive, the first determines the others.
                    let lines = line_of(block.end - 1) - line_of(start) + 1;
                    let noted = if lines as usize == block.len() { 1 } else { block.len() };
                    (0..noted).for_each(|at| chunk.set_line(first + at, line_of(start + at)));
                    continue;
                }
                chunk.records = first;
                chunk.drop_partial_record(self.schema.widths());
            }
            let add = |row| {
                let outcome = self.add_cells(batch, columns.clone(), row, chunk);
                chunk.end_record(outcome, line_of(row))
            };
            if !block.all(add) {
                return;
            }
        }
    }

    /// Appends one row of a validated batch.
    pub fn add(
        &self,
        batch: &SourceBatch,
        row: usize,
        chunk: &mut Chunk,
    ) -> Result<(), Box<ParseError>> {
        let columns = self.writers.iter().zip(&batch.columns[self.leading_columns()..]);
        self.add_cells(batch, columns, row, chunk)
    }

    #[inline]
    fn add_cells<'a>(
        &self,
        batch: &SourceBatch,
        columns: impl Iterator<Item = (&'a SlotWriter, &'a SourceColumn)>,
        row: usize,
        chunk: &mut Chunk,
    ) -> Result<(), Box<ParseError>> {
        if let [id, cmatch, rank] = &batch.columns[..self.leading_columns()] {
            add_page_view([id, cmatch, rank].map(|column| column.array.cell(row)), chunk)?;
        }
        for (writer, SourceColumn { array, lists }) in columns {
            let outcome = match lists {
                None => writer.write_cell(array.cell(row), chunk),
                Some(lists) => writer.write_items(
                    (lists[row]..lists[row + 1]).map(|at| array.cell(at as usize)),
                    chunk,
                ),
            };
            outcome.map_err(|cause| ParseError::new(writer.slot, cause))?;
        }
        if chunk.keys.values.len() + chunk.ints.values.len() + chunk.floats.values.len()
            >= MAX_CHUNK_VALUES
        {
            return Err(ParseError::new(
                None,
                "the rows of one batch have 2^31 values or more".into(),
            ));
        }
        chunk.check_all_weights(&self.schema, false)
    }
}

/// Adds the keys of rows that have one in each embedded slot.
fn add_keys(rules: &[(KeyRule<'_>, &Array)], rows: Range<usize>, chunk: &mut Chunk) -> Option<()> {
    let start = chunk.keys.values.len();
    let keys = &mut chunk.keys;
    let end = start + rows.len() * rules.len();
    keys.values.resize(end, 0);
    keys.ends.extend(start as u32 + 1..end as u32 + 1);
    rules.iter().enumerate().try_for_each(|(slot, (rule, array))| {
        let cells = keys.values[start + slot..].iter_mut().step_by(rules.len());
        array.fill_keys(*rule, rows.clone(), cells)
    })
}

/// Fills the slots that a logkey would.
fn add_page_view(
    [id, cmatch, rank]: [Cell<'_>; 3],
    chunk: &mut Chunk,
) -> Result<(), Box<ParseError>> {
    let error = |name: &str, cell: Cell<'_>, problem: &str| {
        ParseError::new(None, format!("the page view's {name} {} {problem}", cell.shown()))
    };
    let space = KeySpace::new("");
    let key = id.key(space).map_err(|problem| error("id", id, problem))?;
    if key == space.key(b"") {
        return Err(error("id", id, "is empty"));
    }
    let small = |name, cell: Cell<'_>| match cell
        .integer()
        .map_err(|problem| error(name, cell, problem))?
    {
        Some(value) if value > u32::MAX.into() => {
            Err(error(name, cell, "is not from 0 to 2^32 - 1"))
        }
        value => Ok(value.unwrap_or(0)),
    };
    let (cmatch, rank) = (small("cmatch", cmatch)?, small("rank", rank)?);
    let text = match id {
        Cell::Text(text) => String::from_utf8_lossy(text.trim_ascii()).into_owned(),
        other => other.shown(),
    };
    chunk.texts.push_cell(text.as_bytes());
    chunk.dense_ints.values.extend(Prefix::page_view_cells(key, cmatch, rank));
    Ok(())
}
