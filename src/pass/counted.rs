//! Which slots of which records have had their shows and clicks counted in this pass, so that a
//! second sweep does not count them again.

use crate::indices::RecordIndices;

/// Whether some of a step's occurrences have been counted in this pass, and whether some have not.
#[derive(Clone, Copy, Default, Hash)]
pub struct CountStatus {
    pub has_counted: bool,
    pub has_uncounted: bool,
}

impl CountStatus {
    pub fn union(self, other: Self) -> Self {
        Self {
            has_counted: self.has_counted || other.has_counted,
            has_uncounted: self.has_uncounted || other.has_uncounted,
        }
    }
}

/// Slots are nearly always pushed together, so those with the same history share one bitmap.
pub struct CountedOccurrences {
    /// A bit for each record.
    bitmaps: Vec<Vec<u64>>,
    /// For each slot, the index of its bitmap.
    bitmap_of: Vec<usize>,
}

impl CountedOccurrences {
    /// For one table, which has that many slots.
    pub fn new(records: usize, slots: usize, are_counted: bool) -> Self {
        let word = if are_counted { u64::MAX } else { 0 };
        Self { bitmaps: vec![vec![word; records.div_ceil(64)]], bitmap_of: vec![0; slots] }
    }

    pub fn contains(&self, record: usize, slot: usize) -> bool {
        self.bitmaps[self.bitmap_of[slot]][record / 64] >> (record % 64) & 1 == 1
    }

    /// Whether any record of that slot has been counted.
    pub fn has_any(&self, slot: usize) -> bool {
        self.bitmaps[self.bitmap_of[slot]].iter().any(|&word| word != 0)
    }

    /// Of the chosen slots of these records.
    pub fn status(&self, records: RecordIndices<'_>, is_chosen: &[bool]) -> CountStatus {
        let mut status = CountStatus::default();
        for slot in self.representatives(is_chosen) {
            let counted = records.iter().filter(|&record| self.contains(record, slot)).count();
            status.has_counted |= counted > 0;
            status.has_uncounted |= counted < records.len();
        }
        status
    }

    /// For each slot, the status of these records.
    pub fn status_by_slot(&self, records: RecordIndices<'_>) -> impl Iterator<Item = CountStatus> {
        let of_bitmap = |bitmap| {
            let is_chosen: Vec<_> = self.bitmap_of.iter().map(|&of| of == bitmap).collect();
            self.status(records, &is_chosen)
        };
        let by_bitmap: Vec<_> = (0..self.bitmaps.len()).map(of_bitmap).collect();
        self.bitmap_of.iter().map(move |&bitmap| by_bitmap[bitmap])
    }

    pub fn insert(&mut self, records: RecordIndices<'_>, is_chosen: &[bool]) {
        for slot in self.representatives(is_chosen) {
            let mut bitmap = self.bitmap_of[slot];
            // Slots that share the bitmap but are not chosen keep it, and the chosen get a copy.
            if self.bitmap_of.iter().zip(is_chosen).any(|(&of, &chosen)| of == bitmap && !chosen) {
                let movers = self.bitmap_of.iter_mut().zip(is_chosen);
                for (of, _) in movers.filter(|(of, chosen)| **of == bitmap && **chosen) {
                    *of = self.bitmaps.len();
                }
                self.bitmaps.push(self.bitmaps[bitmap].clone());
                bitmap = self.bitmaps.len() - 1;
            }
            let words = &mut self.bitmaps[bitmap];
            records.iter().for_each(|record| words[record / 64] |= 1 << (record % 64));
        }
    }

    /// One of the chosen slots for each bitmap that any of them has.
    fn representatives(&self, is_chosen: &[bool]) -> Vec<usize> {
        let mut is_new = vec![true; self.bitmaps.len()];
        let slots = (0..is_chosen.len()).filter(|&slot| is_chosen[slot]);
        slots.filter(|&slot| std::mem::take(&mut is_new[self.bitmap_of[slot]])).collect()
    }
}
