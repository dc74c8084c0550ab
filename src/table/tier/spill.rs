//! Moves the rows that have gone longest without a change to the SSD.
#![allow(unsafe_code)]

use super::budget::{Budget, Demand};
use crate::error::Result;
use crate::random;
use crate::runtime::{Cancel, write};
use crate::simd::{Intent, ROW_BURST};
use crate::table::record::{Block, Fields};
use crate::table::rows::{Rows, VectorSupply};
use crate::table::shard::Shard;
use crate::table::whole::BLOCK_WORDS;
use crate::table::{Bitmap, Table};

/// The rows of a shard from which the age to spill at is estimated.
const SAMPLE: usize = 2048;

/// Rows go in rising order of this. Ties are broken at random: an index that lost whole stretches
/// would overflow in the others.
fn rank(rows: &Rows<'_>, row: u32) -> (u32, u64) {
    (rows.head(row).changed, random::mix(row.into()))
}

impl Table {
    /// Spills rows that are not `held` until the demand has room, or none is left.
    pub(super) fn spill_for(&self, demand: Demand, held: &Bitmap, cancel: &Cancel) -> Result<()> {
        while let Some(budget) = Budget::of(self).filter(|budget| !budget.is_roomy(demand)) {
            let (share, mut spilled) = (budget.share_to_spill(demand), 0);
            // One shard at a time, so that only one index is growing and one core is busy.
            for shard in self.shards.iter() {
                spilled += self.spill_shard(&mut write(shard), share, held, cancel)?;
            }
            if spilled == 0 {
                break;
            }
        }
        Ok(())
    }

    fn spill_shard(
        &self,
        shard: &mut Shard,
        share: f64,
        held: &Bitmap,
        cancel: &Cancel,
    ) -> Result<usize> {
        // SAFETY: only rows that no pass holds are touched, and the shard's lock covers those.
        let mut rows = unsafe { self.store.access(self.layout) };
        let idle = shard.index.entries().map(|(_, row)| row).filter(|&row| !held.contains(row));
        let mut sample: Vec<_> = idle.take(SAMPLE).map(|row| rank(&rows, row)).collect();
        sample.sort_unstable();
        let last = sample.get((share * sample.len() as f64) as usize).copied();
        let mut chosen = Vec::new();
        Self::in_bunches(shard, cancel, |keys, numbers| {
            let idle = keys.iter().zip(numbers).filter(|(_, row)| !held.contains(**row));
            let (keys, numbers): (Vec<u64>, Vec<u32>) = idle.unzip();
            for (position, (&key, &row)) in keys.iter().zip(&numbers).enumerate() {
                if position % ROW_BURST == 0 {
                    rows.look_ahead(Intent::Read, position, &numbers, 0);
                }
                if last.is_none_or(|last| rank(&rows, row) <= last) {
                    chosen.push((key, row));
                }
            }
            Ok(())
        })?;
        shard.cold.as_mut().map_or(Ok(()), |cold| cold.compact(cancel))?;
        let (decays, mut supply) = (self.decays(), VectorSupply::new(&self.store));
        let mut words = Vec::new();
        for bunch in chosen.chunks(BLOCK_WORDS / self.formats[1].words) {
            cancel.check()?;
            let numbers: Vec<_> = bunch.iter().map(|&(_, row)| row).collect();
            for format in &self.formats {
                words.clear();
                let mut leaving = Vec::new();
                for (position, &(key, row)) in bunch.iter().enumerate() {
                    if position % ROW_BURST == 0 {
                        rows.look_ahead(
                            Intent::Write,
                            position,
                            &numbers,
                            self.layout.vector_len(),
                        );
                    }
                    let head = rows.head(row);
                    if head.has_vector() == format.has_vector {
                        leaving.push((key, row));
                        // A row that was only reserved is simply given back.
                        if head.exists() {
                            format.encode(
                                Fields::of_head(key, head, &decays),
                                &rows,
                                row,
                                &mut words,
                            );
                        }
                    }
                }
                if let Some(cold) = &mut shard.cold {
                    cold.append(Block { format, words: &words })?;
                }
                for (key, row) in leaving {
                    rows.clear(row, &mut supply);
                    shard.free(key, row);
                }
            }
        }
        shard.share_free_rows(&self.store);
        Ok(chosen.len())
    }
}
