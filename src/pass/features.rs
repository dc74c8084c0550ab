//! Presents a pass's records to a device as plain arrays, without copying them.

use crate::device::{Jagged, SlotWeights, SparseFeatures, find_wraps};
use crate::input::{Column, Records};
use crate::table::RowNumbers;

/// The few things that [`SparseFeatures`] borrows and [`Records`] does not store in that form.
pub(super) struct FeatureLayout {
    key_wraps: Vec<usize>,
    weight_wraps: Vec<usize>,
    weighted_slots: Vec<SlotWeights>,
}

impl FeatureLayout {
    pub fn new(records: &Records) -> Self {
        let pairs = records.schema.weighted().iter();
        Self {
            key_wraps: wraps(&records.keys, records.len()),
            weight_wraps: wraps(&records.floats, records.len()),
            weighted_slots: pairs
                .map(|pair| SlotWeights { slot: pair.keys, column: pair.floats })
                .collect(),
        }
    }

    /// `records` are those that this was made from, and `numbers` has one for each of their keys.
    pub fn features<'a>(
        &'a self,
        records: &'a Records,
        numbers: &'a [u32],
        pin: Option<&'a RowNumbers>,
    ) -> SparseFeatures<'a> {
        let Records { keys, floats, schema, .. } = records;
        SparseFeatures {
            record_count: records.len(),
            rows: Jagged {
                values: numbers,
                width: keys.shape.width(),
                offsets: keys.shape.offsets(0..records.len()),
                wraps: &self.key_wraps,
            },
            pin,
            slot_ids: schema.slot_ids(),
            weights: Jagged {
                values: &floats.values,
                width: floats.shape.width(),
                offsets: floats.shape.offsets(0..records.len()),
                wraps: &self.weight_wraps,
            },
            weighted_slots: &self.weighted_slots,
        }
    }
}

fn wraps<T>(column: &Column<T>, records: usize) -> Vec<usize> {
    let shape = &column.shape;
    if shape.is_one_per_cell() {
        return Vec::new();
    }
    find_wraps(records * shape.width(), |cell| {
        let slot = cell % shape.width();
        shape.cells(cell / shape.width(), slot..slot).start
    })
}
