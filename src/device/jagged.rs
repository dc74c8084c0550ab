//! What a device reads its row numbers from: plain arrays, which it only borrows.
//!
//! A *cell* is one slot of one record. Cells are numbered record by record.

use std::ops::Range;

use crate::indices::RecordIndices;
use crate::table::{PinId, RowNumbers};

/// Flat values, divided into `width` cells for each record.
#[derive(Clone, Copy, Default)]
pub struct Jagged<'a, T> {
    pub values: &'a [T],
    pub width: usize,
    /// Where each cell begins and the last one ends, modulo 2^32. `None` if each has one value.
    pub offsets: Option<&'a [u32]>,
    /// The indices at which `offsets` wraps around. Empty if there are fewer than 2^32 values.
    pub wraps: &'a [usize],
}

impl<'a, T> Jagged<'a, T> {
    /// The position of a cell's first value.
    #[inline]
    pub fn start(&self, cell: usize) -> usize {
        let Some(offsets) = self.offsets else { return cell };
        offsets[cell] as usize + (self.wraps.partition_point(|&wrap| wrap <= cell) << 32)
    }

    /// The positions of the values of consecutive records.
    #[inline]
    pub fn span(&self, records: Range<usize>) -> Range<usize> {
        self.start(records.start * self.width)..self.start(records.end * self.width)
    }

    /// The number of values in these records.
    pub fn count_of(&self, records: RecordIndices<'_>) -> usize {
        match records {
            _ if self.offsets.is_none() => records.len() * self.width,
            RecordIndices::Range { start, end } => self.span(start..end).len(),
            listed => listed.iter().map(|record| self.span(record..record + 1).len()).sum(),
        }
    }

    /// The positions of one cell's values.
    #[inline]
    pub fn cell_span(&self, record: usize, slot: usize) -> Range<usize> {
        let cell = record * self.width + slot;
        self.start(cell)..self.start(cell + 1)
    }

    #[inline]
    pub fn cell(&self, record: usize, slot: usize) -> &'a [T] {
        &self.values[self.cell_span(record, slot)]
    }

    /// The offsets of the cells of consecutive records, and of the end of the last one.
    #[inline]
    pub fn offsets_of(&self, records: Range<usize>) -> Option<&'a [u32]> {
        let cells = records.start * self.width..=records.end * self.width;
        self.offsets.map(|offsets| &offsets[cells])
    }
}

/// Finds [`Jagged::wraps`] by bisection, given the full position of each index in `0..=cells`.
pub fn find_wraps(cells: usize, position: impl Fn(usize) -> usize) -> Vec<usize> {
    let first_reaching = |wrap: usize| {
        let mut candidates = 0..cells;
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            if position(middle) >> 32 < wrap {
                candidates.start = middle + 1;
            } else {
                candidates.end = middle;
            }
        }
        candidates.start
    };
    (1..=position(cells) >> 32).map(first_reaching).collect()
}

/// A slot whose keys have weights, and which of a record's cells in `weights` has them.
#[derive(Clone, Copy)]
pub struct SlotWeights {
    pub slot: usize,
    pub column: usize,
}

/// The sparse features of any number of records, with a row number in place of each key.
#[derive(Clone, Copy)]
pub struct SparseFeatures<'a> {
    pub record_count: usize,
    /// A cell for each slot of each record.
    pub rows: Jagged<'a, u32>,
    /// What the values of `rows` are, if they are a table's row numbers.
    pub pin: Option<&'a RowNumbers>,
    /// For each slot, the id that the table stores in the rows of its keys.
    pub slot_ids: &'a [u32],
    /// For each slot, whether its occurrences add to their rows' shows and clicks.
    pub is_counted: &'a [bool],
    /// A weighted slot's cell here is as long as its cell in `rows`. Other cells are not read.
    pub weights: Jagged<'a, f32>,
    pub weighted_slots: &'a [SlotWeights],
    /// `None` if every occurrence admits its key, or the pushes bring their own draws.
    pub admission: Option<&'a dyn DrawAdmission>,
}

pub trait DrawAdmission: Sync {
    /// For each key in each slot of these records, whether it is created even without a click.
    fn draw_all(&self, records: RecordIndices<'_>) -> Vec<bool>;
}

impl SparseFeatures<'_> {
    /// `None` unless the row numbers really are the pin's own array.
    pub fn pin_id(&self) -> Option<PinId> {
        let values = self.rows.values;
        let is_same =
            |pin: &[u32]| std::ptr::eq(pin, values) || (pin.is_empty() && values.is_empty());
        self.pin.filter(|pin| is_same(pin)).map(RowNumbers::id)
    }
}

#[cfg(test)]
mod tests {
    use super::{Jagged, find_wraps};

    #[test]
    fn positions_beyond_32_bits_are_recovered_from_wrapped_offsets() {
        const WRAP: usize = 1 << 32;
        let positions =
            [0, 7, WRAP - 1, WRAP, WRAP, WRAP + 5, 2 * WRAP - 3, 2 * WRAP + 9, 3 * WRAP];
        for cells in 0..positions.len() {
            let offsets: Vec<_> = positions[..=cells].iter().map(|&at| at as u32).collect();
            let wraps = find_wraps(cells, |index| positions[index]);
            let jagged =
                Jagged::<u32> { values: &[], width: 1, offsets: Some(&offsets), wraps: &wraps };
            let recovered: Vec<_> = (0..=cells).map(|cell| jagged.start(cell)).collect();
            assert_eq!(recovered, positions[..=cells]);
        }
    }
}
