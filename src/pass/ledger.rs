//! Remembers which slots of which records have counted their shows in this pass.

use crate::input::{Records, Selection};

/// Slots are nearly always pushed together, so those with the same history share one bitmap.
pub struct Ledger {
    /// A bit for each record.
    bitmaps: Vec<Vec<u64>>,
    bitmap_of: Vec<usize>,
}

impl Ledger {
    pub fn new(records: &Records) -> Self {
        let (words, slots) = (records.len().div_ceil(64), records.schema.widths().keys);
        Self { bitmaps: vec![vec![0; words]], bitmap_of: vec![0; slots] }
    }

    pub fn has(&self, record: usize, slot: usize) -> bool {
        self.bitmaps[self.bitmap_of[slot]][record / 64] >> (record % 64) & 1 == 1
    }

    /// Whether any of the chosen slots of these records has counted, and whether any has not.
    pub fn survey(&self, records: &Selection<'_>, is_chosen: &[bool]) -> (bool, bool) {
        let (mut has_old, mut has_new) = (false, false);
        for slot in self.representatives(is_chosen) {
            let old = records.iter().filter(|&record| self.has(record, slot)).count();
            (has_old, has_new) = (has_old || old > 0, has_new || old < records.len());
        }
        (has_old, has_new)
    }

    pub fn add(&mut self, records: &Selection<'_>, is_chosen: &[bool]) {
        for slot in self.representatives(is_chosen) {
            let mut bitmap = self.bitmap_of[slot];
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
