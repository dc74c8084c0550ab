//! Records as one array per slot, the form in which Python receives and returns them.

use std::sync::Arc;

use super::chunk::{Chunk, MAX_CHUNK_VALUES};
use crate::error::{Error, Result};
use crate::indices::RecordIndices;
use crate::input::{Column, Place, Records, Schema};

pub enum Values {
    Ints(Vec<u64>),
    Floats(Vec<f32>),
    Text(Vec<u8>),
}

/// One slot of some records.
pub struct SlotData {
    pub values: Values,
    /// Where each record's values begin, and the last one's end. A dense slot has none.
    pub offsets: Option<Vec<i64>>,
}

/// A user's hook that replaces some records with any number of others. It returns their count, and
/// each used slot in order.
pub type Transform = Arc<dyn Fn(&Records) -> Result<(usize, Vec<SlotData>)> + Send + Sync>;

impl Records {
    pub fn slot_data(&self, place: &Place, chosen: RecordIndices<'_>) -> SlotData {
        fn ragged<T: bytemuck::Pod>(
            kind: fn(Vec<T>) -> Values,
            column: &Column<T>,
            chosen: RecordIndices<'_>,
            cell: usize,
        ) -> SlotData {
            let values = kind(column.gather(chosen, cell..cell + 1));
            SlotData { values, offsets: Some(column.gather_offsets(chosen, cell)) }
        }
        let dense = |values| SlotData { values, offsets: None };
        match place.clone() {
            Place::Keys(cell) => ragged(Values::Ints, &self.keys, chosen, cell),
            Place::Ints(cell) => ragged(Values::Ints, &self.ints, chosen, cell),
            Place::Floats(cell) => ragged(Values::Floats, &self.floats, chosen, cell),
            Place::Texts(cell) => ragged(Values::Text, &self.texts, chosen, cell),
            Place::DenseInts(cells) => dense(Values::Ints(self.dense_ints.gather(chosen, cells))),
            Place::DenseFloats(cells) => {
                dense(Values::Floats(self.dense_floats.gather(chosen, cells)))
            }
            Place::Unused => dense(Values::Ints(Vec::new())),
        }
    }
}

impl Chunk {
    /// Replaces the records with what `transform` makes of them.
    pub(in crate::input) fn transform(
        &mut self,
        schema: &Arc<Schema>,
        transform: &Transform,
    ) -> Result<()> {
        let mut old = Records::new(Arc::clone(schema), None);
        old.append(self, 0..self.records)?;
        let (records, slots) = transform(&old)?;
        let refuse = |slot: &str, cause: &str| {
            Error::Data(format!("slot '{slot}' of the records that a hook returned: {cause}"))
        };
        self.records = 0;
        self.drop_partial_record(schema.widths());
        while self.records < records {
            for (number, (slot, place)) in schema.used().enumerate() {
                let data = slots.get(number).ok_or("it is missing");
                data.and_then(|data| self.copy_cell(place, data))
                    .map_err(|cause| refuse(&slot.name, cause))?;
            }
            for &pair in schema.weighted() {
                self.pair_weights(pair, schema.widths(), false)
                    .map_err(|cause| refuse(&schema.slots()[pair.slot].name, &cause))?;
            }
            self.records += 1;
        }
        self.keep_last(schema);
        self.drop_trivial_ends();
        // The bad lines' positions among the records are lost.
        self.bad_lines.iter_mut().for_each(|bad_lines| bad_lines.record = 0);
        Ok(())
    }

    /// Copies one slot of the record that is being added.
    fn copy_cell(&mut self, place: &Place, data: &SlotData) -> Result<(), &'static str> {
        let record = self.records;
        let mismatch = "its values do not fit the slot";
        let span = match (place, data.offsets.as_ref().map(|ends| ends.get(record..record + 2))) {
            (Place::DenseInts(cells) | Place::DenseFloats(cells), None) => {
                record * cells.len()..(record + 1) * cells.len()
            }
            (_, Some(Some(&[start, end]))) => start as usize..end as usize,
            _ => return Err(mismatch),
        };
        let lengths = [self.keys.values.len(), self.ints.values.len(), self.floats.values.len()];
        if lengths.iter().sum::<usize>() + self.texts.values.len() + span.len() >= MAX_CHUNK_VALUES
        {
            return Err("one call may return fewer than 2^31 values");
        }
        match &data.values {
            Values::Ints(values) => {
                let values = values.get(span).ok_or(mismatch)?;
                match place {
                    Place::Keys(_) => self.keys.push_cell(values),
                    Place::Ints(_) => self.ints.push_cell(values),
                    Place::DenseInts(_) => self.dense_ints.values.extend_from_slice(values),
                    _ => return Err(mismatch),
                }
            }
            Values::Floats(values) => {
                let values = values.get(span).ok_or(mismatch)?;
                match place {
                    _ if !values.iter().all(|value| value.is_finite()) => {
                        return Err("it has a value that is not a finite float32");
                    }
                    Place::Floats(_) => self.floats.push_cell(values),
                    Place::DenseFloats(_) => self.dense_floats.values.extend_from_slice(values),
                    _ => return Err(mismatch),
                }
            }
            Values::Text(bytes) => match place {
                Place::Texts(_) => self.texts.push_cell(bytes.get(span).ok_or(mismatch)?),
                _ => return Err(mismatch),
            },
        }
        Ok(())
    }
}
