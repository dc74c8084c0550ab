//! For keys whose rows are on other ranks: finds the distinct ones, and adds up their gradients.

use std::sync::atomic::{AtomicU32, Ordering};

use super::hold::as_atomics;
use super::sums::{Adder, NO_SLOT};
use super::{Config, Gradients, Occurrence, RowGroups, Table};
use crate::buffer::Buffer;
use crate::error::Result;
use crate::simd::{Kernel, Lanes};
use crate::threads::Cancel;

/// A key's sum is words: its lowest slot, and as floats its shows, clicks and gradients. These are
/// the words before the gradients.
pub const SUM_FIELDS: usize = 3;

pub struct Distinct {
    /// For each occurrence, the number of its key. Some numbers are not used.
    pub numbers: Buffer<u32>,
    /// One more than the highest.
    pub limit: usize,
    pub keys: Vec<(u64, u32)>,
}

impl Table {
    /// This table stays as it is. The numbers are those of rows that a scratch one never touches.
    pub fn distinct(&self, keys: &[u64], cancel: &Cancel) -> Result<Distinct> {
        let scratch = Self::new(Config::new(0, 0), self.pool.threads(), self.simd)?;
        let mut numbers = Buffer::zeroed(keys.len())?;
        let mut reserved = vec![Vec::new(); scratch.shards.len()];
        scratch.number_rows(keys, &mut numbers, &mut reserved, cancel)?;
        let keys = reserved.into_iter().flatten().map(|entry| (entry.key, entry.row)).collect();
        Ok(Distinct { numbers, limit: scratch.store.row_limit() as usize, keys })
    }

    /// Writes the sum for each number in the groups to that place in `sums`, its gradients times
    /// `scale`. The others get [`NO_SLOT`].
    pub(crate) fn add_up(
        &self,
        RowGroups(groups): &RowGroups,
        gradients: impl Gradients,
        scale: f32,
        sums: &mut [u32],
    ) {
        let width = self.layout.width();
        sums.iter_mut().step_by(SUM_FIELDS + 1 + width).for_each(|slot| *slot = NO_SLOT);
        let (sums, tasks) = (as_atomics(sums), self.pool.task_count(groups.bin_count(), 1));
        self.pool.run(tasks, |task| {
            let adder = &mut Adder::default();
            for group in (task..groups.bin_count()).step_by(tasks) {
                let lists = &groups.bin(group).collect::<Vec<_>>();
                self.simd.run(AddUp { adder, lists, gradients, width, scale, sums });
            }
        });
    }
}

struct AddUp<'a, G> {
    adder: &'a mut Adder,
    lists: &'a [&'a [Occurrence]],
    gradients: G,
    width: usize,
    scale: f32,
    sums: &'a [AtomicU32],
}

impl<G: Gradients> Kernel for AddUp<'_, G> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { adder, lists, gradients, width, scale, sums } = self;
        adder.number_rows(lists);
        let (totals, stride) = (adder.add_up::<V>(gradients, width), SUM_FIELDS + 1 + width);
        for (place, (&number, sum)) in totals.rows.iter().zip(totals.sums).enumerate() {
            let (first, vector) =
                sums[number as usize * stride..][..stride].split_at(SUM_FIELDS + 1);
            let [show, click, embed] =
                [sum.show as f32, sum.click as f32, sum.embed * scale].map(f32::to_bits);
            for (word, bits) in
                first.iter().zip([sum.lowest_slot().unwrap_or(NO_SLOT), show, click, embed])
            {
                word.store(bits, Ordering::Relaxed);
            }
            for (word, value) in vector.iter().zip(&totals.vectors[place * width..]) {
                word.store((value * scale).to_bits(), Ordering::Relaxed);
            }
        }
    }
}
