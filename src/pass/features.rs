//! Presents a pass's records to a device as plain arrays, without copying them.

use crate::device::{Jagged, SlotWeights, SparseFeatures, find_wraps};
use crate::input::{Records, Shape};
use crate::table::RowNumbers;

/// The few things that [`SparseFeatures`] borrows and [`Records`] does not store in that form.
pub(super) struct FeatureLayout {
    key_wraps: Vec<usize>,
    weight_wraps: Vec<usize>,
    weighted_slots: Vec<SlotWeights>,
    slot_ids: Vec<u32>,
    is_counted: Vec<bool>,
}

impl FeatureLayout {
    /// For these of the records' embedded slots, whose keys have that shape.
    pub fn new(records: &Records, slots: &[usize], keys: &Shape) -> Self {
        let schema = &records.schema;
        let embedded: Vec<_> = schema.embedded().collect();
        let weighted = schema.weighted().iter().filter_map(|pair| {
            Some(SlotWeights { slot: slots.binary_search(&pair.keys).ok()?, column: pair.floats })
        });
        Self {
            key_wraps: wraps(keys, records.len()),
            weight_wraps: wraps(&records.floats.shape, records.len()),
            weighted_slots: weighted.collect(),
            slot_ids: slots.iter().map(|&slot| schema.slot_ids()[slot]).collect(),
            is_counted: slots.iter().map(|&slot| embedded[slot].counted).collect(),
        }
    }

    /// `records` and `keys` are those that this was made from, and `numbers` has one for each key.
    pub fn features<'a>(
        &'a self,
        records: &'a Records,
        keys: &'a Shape,
        numbers: &'a [u32],
        pin: Option<&'a RowNumbers>,
    ) -> SparseFeatures<'a> {
        let floats = &records.floats;
        SparseFeatures {
            record_count: records.len(),
            rows: Jagged {
                values: numbers,
                width: keys.width(),
                offsets: keys.offsets(0..records.len()),
                wraps: &self.key_wraps,
            },
            pin,
            slot_ids: &self.slot_ids,
            is_counted: &self.is_counted,
            weights: Jagged {
                values: &floats.values,
                width: floats.shape.width(),
                offsets: floats.shape.offsets(0..records.len()),
                wraps: &self.weight_wraps,
            },
            weighted_slots: &self.weighted_slots,
            admission: None,
        }
    }
}

fn wraps(shape: &Shape, records: usize) -> Vec<usize> {
    if shape.is_one_per_cell() {
        return Vec::new();
    }
    find_wraps(records * shape.width(), |cell| {
        let slot = cell % shape.width();
        shape.cells(cell / shape.width(), slot..slot).start
    })
}
