//! Records from columns, as the package takes them from Arrow.

use std::sync::Arc;

use super::cells::{Cell, CellOptions, SlotWriter};
use super::chunk::{Chunk, Fault};
use super::{KeySpace, Schema};
use crate::error::{Result, require};

/// A batch with more would overflow a chunk's offsets.
const MAX_CHUNK_VALUES: usize = 1 << 31;

pub enum Array {
    /// A null is the empty text.
    Text { offsets: Vec<i32>, bytes: Vec<u8> },
    /// `is_null` is empty if none is.
    Integers { bits: Vec<u64>, is_signed: bool, is_null: Vec<bool> },
    /// A null is NaN.
    Floats { values: Vec<f64>, exact_below: f64 },
}

pub struct SourceColumn {
    pub array: Array,
    /// For a column of lists: where each row's values begin, and the last row's end.
    pub lists: Option<Vec<i64>>,
}

/// With page views, their id, cmatch and rank; and then a column for each declared slot that is used.
#[derive(Default)]
pub struct SourceBatch {
    pub rows: usize,
    pub columns: Vec<SourceColumn>,
}

fn rises_within<T: Copy + Into<i64>>(offsets: &[T], limit: usize) -> bool {
    let is_within =
        |offset: Option<&T>| offset.is_some_and(|&at| (0..=limit as i64).contains(&at.into()));
    offsets.is_sorted_by_key(|&offset| offset.into())
        && is_within(offsets.first())
        && is_within(offsets.last())
}

impl Array {
    /// `None` if its parts do not fit together.
    fn len(&self) -> Option<usize> {
        match self {
            Self::Text { offsets, bytes } => {
                rises_within(offsets, bytes.len()).then(|| offsets.len() - 1)
            }
            Self::Integers { bits, .. } => Some(bits.len()),
            Self::Floats { values, .. } => Some(values.len()),
        }
    }

    #[inline(always)]
    fn cell(&self, at: usize) -> Cell<'_> {
        match self {
            Self::Text { offsets, bytes } => {
                Cell::Text(&bytes[offsets[at] as usize..offsets[at + 1] as usize])
            }
            Self::Integers { is_null, .. } if is_null.get(at) == Some(&true) => {
                Cell::Float(f64::NAN, 0.0)
            }
            Self::Integers { bits, is_signed: true, .. } => {
                Cell::Integer(bits[at].cast_signed().into())
            }
            Self::Integers { bits, .. } => Cell::Integer(bits[at].into()),
            Self::Floats { values, exact_below } => Cell::Float(values[at], *exact_below),
        }
    }
}

impl SourceColumn {
    fn has_rows(&self, rows: usize) -> bool {
        self.array.len().is_some_and(|len| match &self.lists {
            Some(lists) => lists.len() == rows + 1 && rises_within(lists, len),
            None => len == rows,
        })
    }
}

pub struct Columns {
    schema: Arc<Schema>,
    writers: Vec<(SlotWriter, Option<KeySpace>)>,
}

impl Columns {
    pub fn new(schema: &Arc<Schema>, options: &CellOptions) -> Result<Self> {
        let prefix = schema.prefix();
        require!(!(prefix.ins_id || prefix.content), "only MultiSlot has an ins_id or a content");
        let writers = SlotWriter::all(schema, options, None)?.into_iter();
        let writers = writers
            .map(|writer| (writer.plain_space(), writer))
            .map(|(space, writer)| (writer, space));
        Ok(Self { schema: Arc::clone(schema), writers: writers.collect() })
    }

    fn leading_columns(&self) -> usize {
        if self.schema.prefix().logkey { 3 } else { 0 }
    }

    /// After this, no row of the batch can be out of bounds.
    pub fn check(&self, SourceBatch { rows, columns }: &SourceBatch) -> Result<()> {
        let (leading, rest) = columns.split_at(self.leading_columns().min(columns.len()));
        require!(
            rest.len() == self.writers.len() && columns.iter().all(|column| column.has_rows(*rows)),
            "a batch's columns are malformed"
        );
        require!(
            leading.len() == self.leading_columns()
                && leading.iter().all(|column| column.lists.is_none()),
            "a page view's id, cmatch and rank cannot be lists"
        );
        Ok(())
    }

    /// Adds one row of a batch that has been checked.
    #[inline]
    pub fn add(
        &self,
        batch: &SourceBatch,
        row: usize,
        chunk: &mut Chunk,
    ) -> Result<(), Box<Fault>> {
        let (leading, columns) = batch.columns.split_at(self.leading_columns());
        if let [id, cmatch, rank] = leading {
            add_page_view([id, cmatch, rank].map(|column| column.array.cell(row)), chunk)?;
        }
        for ((writer, plain), SourceColumn { array, lists }) in self.writers.iter().zip(columns) {
            let outcome = match (lists, plain, array) {
                (None, Some(space), Array::Text { offsets, bytes }) => {
                    chunk
                        .keys
                        .values
                        .push(space.key(&bytes[offsets[row] as usize..offsets[row + 1] as usize]));
                    chunk.keys.end_cell();
                    continue;
                }
                (None, ..) => writer.write([array.cell(row)].into_iter(), chunk),
                (Some(lists), ..) => writer
                    .write((lists[row]..lists[row + 1]).map(|at| array.cell(at as usize)), chunk),
            };
            outcome.map_err(|cause| Fault::new(writer.slot, cause))?;
        }
        if chunk.keys.values.len() + chunk.ints.values.len() + chunk.floats.values.len()
            >= MAX_CHUNK_VALUES
        {
            return Err(Fault::new(None, "the rows of one batch have 2^31 values or more".into()));
        }
        chunk.pair_all_weights(&self.schema, false)
    }
}

/// Fills the slots that a logkey would.
fn add_page_view([id, cmatch, rank]: [Cell<'_>; 3], chunk: &mut Chunk) -> Result<(), Box<Fault>> {
    let fault = |name: &str, cell: Cell<'_>, problem: &str| {
        Fault::new(None, format!("the page view's {name} {} {problem}", cell.shown()))
    };
    let space = KeySpace::new("");
    let key = id.key(space).map_err(|problem| fault("id", id, problem))?;
    if key == space.key(b"") {
        return Err(fault("id", id, "is empty"));
    }
    let small = |name, cell: Cell<'_>| match cell
        .integer()
        .map_err(|problem| fault(name, cell, problem))?
    {
        Some(value) if value > u32::MAX.into() => {
            Err(fault(name, cell, "is not from 0 to 2^32 - 1"))
        }
        value => Ok(value.unwrap_or(0)),
    };
    let (cmatch, rank) = (small("cmatch", cmatch)?, small("rank", rank)?);
    let text = match id {
        Cell::Text(text) => String::from_utf8_lossy(text.trim_ascii()).into_owned(),
        other => other.shown(),
    };
    chunk.texts.push_cell(text.as_bytes());
    chunk.dense_ints.values.extend([key, cmatch, rank, cmatch << 32 | rank]);
    Ok(())
}
