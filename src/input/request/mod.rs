//! The records of one request to a server. Each cell is converted by the writer that training uses.
//!
//! They are kept slot by slot, and not record by record, so that a slot which all records share
//! has its values only once.

mod columns;
mod json;
mod reply;
mod template;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

pub use reply::{JsonLayout, predictions_json};

use self::columns::Columns;

use super::formats::arrays::{SourceBatch, SourceColumn};
use super::formats::cells::{Cell, SlotWriter};
use super::records::chunk::{Chunk, ChunkColumn, MAX_CHUNK_VALUES};
use super::{DataType, Place, ReadOptions, Schema, Slot};
use crate::error::{BadLine, Error, Result, require};

/// Converts the requests to one model. A *field* is one of its used slots.
pub struct RequestParser {
    schema: Schema,
    writers: Vec<SlotWriter>,
    /// For each slot of the schema, its field if it is used.
    fields: Vec<Option<usize>>,
    columns: Columns,
    /// For each field, whether a null is an empty list, and not an empty cell.
    takes_lists: Vec<bool>,
    has_padding: bool,
}

/// One field's values.
#[derive(Default)]
struct Field {
    /// Only the column of the slot's place is used.
    chunk: Chunk,
    /// It has one record, which stands for all.
    is_shared: bool,
}

pub struct Request {
    parser: Arc<RequestParser>,
    fields: Vec<Field>,
    len: usize,
}

/// One embedded slot of a request.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    pub slot: &'a Slot,
    pub keys: &'a [u64],
    /// One for each key.
    pub weights: Option<&'a [f32]>,
    pub is_shared: bool,
    column: &'a ChunkColumn<u64>,
}

impl Bags<'_> {
    /// The positions of a record's keys.
    #[inline]
    pub fn span(&self, record: usize) -> Range<usize> {
        self.column.span(if self.is_shared { 0 } else { record })
    }
}

impl RequestParser {
    /// `lists` names the embedded slots that had lists in training. With `has_padding`, a key of 0
    /// is dropped.
    pub fn new(options: &ReadOptions, lists: &[String], has_padding: bool) -> Result<Self> {
        let schema = options.schema()?;
        require!(schema.first_declared() == 0, "a request has no ins_id, content or logkey");
        let writers = SlotWriter::all(&schema, &options.cells, None)?;
        let mut fields = vec![None; schema.slots().len()];
        writers.iter().enumerate().for_each(|(field, writer)| fields[writer.slot] = Some(field));
        let columns = Columns::of(writers.iter().map(|writer| &schema.slots()[writer.slot]));
        let lists: HashSet<_> = lists.iter().collect();
        let takes_lists = |slot: &Slot| match slot.dense {
            Some(width) => width > 1,
            None => {
                lists.contains(&slot.name)
                    || slot.weight.is_some()
                    || slot.dtype == DataType::Float32
            }
        };
        let takes_lists = writers.iter().map(|it| takes_lists(&schema.slots()[it.slot])).collect();
        Ok(Self { schema, writers, fields, columns, takes_lists, has_padding })
    }

    /// Each batch has a column for each field. `origin` names them in errors.
    pub fn parse_batches(
        self: &Arc<Self>,
        batches: &[SourceBatch],
        origin: &str,
    ) -> Result<Request> {
        let mut request = self.begin();
        for batch in batches {
            let is_valid = batch.columns.len() == self.writers.len() && batch.is_valid();
            require!(is_valid, "a batch's columns are malformed");
            for (field, column) in batch.columns.iter().enumerate() {
                let chunk = &mut request.fields[field].chunk;
                self.append_column(field, column, batch.rows, chunk)
                    .map_err(|cause| self.bad_value(origin, field, chunk.records, cause))?;
            }
            request.len += batch.rows;
        }
        request.finish(origin)
    }

    fn append_column(
        &self,
        field: usize,
        SourceColumn { array, lists }: &SourceColumn,
        rows: usize,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        let writer = &self.writers[field];
        let drops_nulls = lists.is_none() && self.takes_lists[field];
        let has_one_key = writer.is_embedded() && lists.is_none() && !drops_nulls;
        if let Some(rule) = writer.key_rule().filter(|_| has_one_key) {
            let keys = &mut chunk.keys;
            let start = keys.values.len();
            keys.values.resize(start + rows, 0);
            if array.fill_keys(rule, 0..rows, keys.values[start..].iter_mut().step_by(1)).is_some()
            {
                keys.ends.extend(start as u32 + 1..=(start + rows) as u32);
                chunk.records += rows;
                return Ok(());
            }
            keys.values.truncate(start);
        }
        (0..rows).try_for_each(|row| {
            let span = lists.as_ref().map_or(row..row + 1, |at| at[row] as usize..at[row + 1] as _);
            let cells = span.map(|at| array.cell(at));
            let cells = cells.filter(|cell| !(drops_nulls && cell.is_null()));
            self.append(field, cells, lists.is_some(), chunk)
        })
    }

    #[inline(always)]
    fn append<'a>(
        &self,
        field: usize,
        cells: impl Iterator<Item = Cell<'a>>,
        is_list: bool,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        let writer = &self.writers[field];
        if is_list { writer.write_items(cells, chunk) } else { writer.write(cells, chunk) }?;
        chunk.records += 1;
        match chunk.keys.values.len() + chunk.ints.values.len() + chunk.floats.values.len() {
            MAX_CHUNK_VALUES.. => Err("the records have 2^31 values or more".into()),
            _ => Ok(()),
        }
    }

    fn begin(self: &Arc<Self>) -> Request {
        let fields = self.writers.iter().map(|_| Field::default()).collect();
        Request { parser: Arc::clone(self), fields, len: 0 }
    }

    fn slot(&self, field: usize) -> &Slot {
        &self.schema.slots()[self.writers[field].slot]
    }

    #[cold]
    fn bad_value(&self, origin: &str, field: usize, record: usize, cause: String) -> Error {
        let (line, slot) = (record as u64 + 1, Some(self.slot(field).name.clone()));
        Error::Line(Box::new(BadLine { path: origin.into(), line, is_row: true, slot, cause }))
    }
}

impl Request {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The values that it would have if each slot were padded to its longest record.
    pub fn padded_size(&self) -> usize {
        let longest = |(number, field): (usize, &Field)| {
            let keys = &field.chunk.keys;
            let lengths = (0..keys.ends.len()).map(|cell| keys.span(cell).len());
            lengths.max().unwrap_or(0).max(self.parser.slot(number).dense.unwrap_or(1))
        };
        self.len.saturating_mul(self.fields.iter().enumerate().map(longest).sum())
    }

    /// A copy of some of its records.
    pub fn slice(&self, records: Range<usize>) -> Result<Self> {
        require!(records.start <= records.end && records.end <= self.len, "no such records");
        let slice = |(number, field): (usize, &Field)| {
            let Field { chunk: all, is_shared } = field;
            let own = if *is_shared { 0..1 } else { records.clone() };
            let mut chunk = Chunk::default();
            chunk.records = own.len();
            let cells = |width: usize| own.start * width..own.end * width;
            match &self.parser.schema.places()[self.parser.writers[number].slot] {
                Place::Keys(_) => chunk.keys = all.keys.slice(own),
                Place::Floats(_) => chunk.floats = all.floats.slice(own),
                Place::DenseInts(at) => chunk.dense_ints = all.dense_ints.slice(cells(at.len())),
                Place::DenseFloats(at) => {
                    chunk.dense_floats = all.dense_floats.slice(cells(at.len()))
                }
                _ => {}
            }
            Field { chunk, is_shared: *is_shared }
        };
        let fields = self.fields.iter().enumerate().map(slice).collect();
        Ok(Self { parser: Arc::clone(&self.parser), fields, len: records.len() })
    }

    /// The embedded slots, in declared order.
    pub fn bags(&self) -> impl Iterator<Item = Bags<'_>> {
        let fields = self.parser.writers.iter().zip(&self.fields).enumerate();
        fields.filter(|(_, (writer, _))| writer.is_embedded()).map(|(number, (_, field))| {
            let slot = self.parser.slot(number);
            let weights = slot.weight.as_ref().and_then(|name| self.field(name).ok());
            Bags {
                slot,
                keys: &field.chunk.keys.values,
                weights: weights.map(|field| &field.chunk.floats.values[..]),
                is_shared: field.is_shared,
                column: &field.chunk.keys,
            }
        })
    }

    /// The values of dense float slots, record by record.
    pub fn dense_floats(&self, slots: &[String]) -> Result<Vec<f32>> {
        self.dense(slots, |chunk| &chunk.dense_floats.values)
    }

    pub fn dense_ints(&self, slots: &[String]) -> Result<Vec<u64>> {
        self.dense(slots, |chunk| &chunk.dense_ints.values)
    }

    fn dense<T: Copy>(&self, slots: &[String], of: impl Fn(&Chunk) -> &[T]) -> Result<Vec<T>> {
        let mut parts = Vec::new();
        for name in slots {
            let field = self.field(name)?;
            let values = of(&field.chunk);
            require!(
                self.is_empty() || !values.is_empty(),
                "'{name}' is no dense slot of that type"
            );
            let width = values.len() / field.chunk.records.max(1);
            parts.push((values, width, if field.is_shared { 0 } else { width }));
        }
        let mut joined = Vec::new();
        joined.try_reserve(self.len * parts.iter().map(|(_, width, _)| width).sum::<usize>())?;
        for record in 0..self.len {
            for &(values, width, stride) in &parts {
                joined.extend(values[record * stride..][..width].iter().copied());
            }
        }
        Ok(joined)
    }

    fn field(&self, name: &str) -> Result<&Field> {
        let found = self.parser.schema.index(name).and_then(|slot| self.parser.fields[slot]);
        let missing = || Error::Argument(format!("'{name}' is not a used slot"));
        found.map(|field| &self.fields[field]).ok_or_else(missing)
    }

    /// Scales and checks each slot's weights, and then drops padding and applies `keep_last`.
    fn finish(mut self, origin: &str) -> Result<Self> {
        let parser = Arc::clone(&self.parser);
        for (pair, scale) in parser.schema.scaled() {
            if let [Some(keys), Some(weights)] =
                [pair.slot, pair.weight_slot].map(|at| parser.fields[at])
                && let Ok([keys, weights]) = self.fields.get_disjoint_mut([keys, weights])
            {
                scale.apply(&keys.chunk.keys.values, &mut weights.chunk.floats.values);
            }
        }
        for pair in parser.schema.weighted() {
            let [Some(keys), Some(weights)] =
                [pair.slot, pair.weight_slot].map(|at| parser.fields[at])
            else {
                continue;
            };
            let (of_keys, of_weights) = (&self.fields[keys], &self.fields[weights]);
            require!(
                of_keys.is_shared == of_weights.is_shared || self.is_empty(),
                "'{}' and its weights must both be in the context, or both outside it",
                parser.slot(keys).name
            );
            for record in 0..of_keys.chunk.records.min(of_weights.chunk.records) {
                let count = of_keys.chunk.keys.span(record).len();
                let given = of_weights.chunk.floats.span(record).len();
                if count != given {
                    let cause = format!("it has {count} key(s), but {given} weight(s)");
                    return Err(parser.bad_value(origin, keys, record, cause));
                }
            }
            if parser.has_padding && of_keys.is_shared == of_weights.is_shared {
                let is_real = not_padding(&of_keys.chunk);
                self.fields[weights].chunk.floats.retain_all(&is_real);
            }
            if let Some(limit) = parser.slot(keys).keep_last {
                self.fields[weights].chunk.floats.keep_last(&[limit]);
            }
        }
        for (number, field) in self.fields.iter_mut().enumerate() {
            if parser.has_padding {
                field.chunk.keys.retain_all(&not_padding(&field.chunk));
            }
            if let Some(limit) = parser.slot(number).keep_last {
                field.chunk.keys.keep_last(&[limit]);
            }
            field.chunk.drop_trivial_ends();
        }
        Ok(self)
    }
}

fn not_padding(chunk: &Chunk) -> Vec<bool> {
    chunk.keys.values.iter().map(|&key| key != 0).collect()
}
