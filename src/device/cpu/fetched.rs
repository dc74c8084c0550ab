//! Pull and push for a batch whose rows were fetched from their owners, and are numbered from 0.

use super::{Cpu, HostPush, cut};
use crate::device::{Lookup, Push, Refusal};
use crate::error::Result;
use crate::simd::{Kernel, Lanes};
use crate::table::{Bags, Gradients, NO_SLOT, Table};

/// A key's sum is words: its lowest slot, and as floats its shows, clicks and gradients. These are
/// the words before the gradients.
pub const SUM_FIELDS: usize = 3;

/// The least keys that are worth a task, which has to look through all occurrences for its own.
const KEY_GRAIN: usize = 4096;

impl Cpu {
    /// `rows` are as a pull with counts gives them.
    pub fn pool_fetched(table: &Table, rows: &[f32], lookup: Lookup<'_>, out: &mut [f32]) {
        let (picked, layout) = (lookup.bags(), table.layout());
        let (bags, columns) = (picked.view(), layout.columns(lookup.pick.has_counts));
        let (width, (_, size)) = (layout.pulled_width(), cut(table, bags));
        table.pool().for_each(out.chunks_mut(size * columns).enumerate(), |(task, out)| {
            let bags = bags.slice(task * size..task * size + out.len() / columns);
            table.simd().run(Pool { rows, width, columns, bags, out });
        });
    }

    /// Writes each key's sum over the pushes, which are all of one batch, into zeros. Its gradients
    /// are times `scale`. A key that none of them has gets [`NO_SLOT`].
    pub fn add_up(table: &Table, pushes: &[Push<'_>], scale: f32, sums: &mut [u32]) -> Result<()> {
        let (pushes, width) = (&on_host(pushes, table)?, table.layout().columns(false));
        let keys = sums.len() / (SUM_FIELDS + width);
        let tasks = table.pool().task_count(keys, KEY_GRAIN).min(table.pool().threads());
        let size = keys.div_ceil(tasks).max(1);
        let parts = sums.chunks_mut(size * (SUM_FIELDS + width)).enumerate();
        table.pool().for_each(parts, |(task, sums)| {
            table.simd().run(AddUp { pushes, first_key: task * size, width, scale, sums });
        });
        Ok(())
    }

    /// What a push on this rank's own rows would refuse.
    pub fn find_refusal(table: &Table, pushes: &[Push<'_>], scale: f32) -> Result<Option<Refusal>> {
        let Self { mut groups, mut terms } = Self::default();
        terms.collect(table, &on_host(pushes, table)?, scale, &mut groups)
    }
}

fn on_host<'a>(pushes: &[Push<'a>], table: &Table) -> Result<Vec<HostPush<'a>>> {
    pushes.iter().map(|push| HostPush::new(push, table)).collect()
}

/// Makes the sums of a run of keys, each in the order of its occurrences.
struct AddUp<'a> {
    pushes: &'a [HostPush<'a>],
    first_key: usize,
    width: usize,
    scale: f32,
    sums: &'a mut [u32],
}

impl Kernel for AddUp<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { pushes, first_key, width, scale, sums } = self;
        let stride = SUM_FIELDS + width;
        let keys = sums.len() / stride;
        sums.iter_mut().step_by(stride).for_each(|slot| *slot = NO_SLOT);
        for push in pushes {
            let (bags, cells, slots) = (push.bags.view(), push.bags.cells(), push.slots.len());
            let (mut record, mut slot) = (0, 0);
            for (bag, gradient) in push.gradient.chunks_exact(push.columns).enumerate() {
                if let Some(cells) = cells {
                    (record, slot) = (cells[bag] as usize / slots, cells[bag] as usize % slots);
                }
                let ((show, click, id), gradient) =
                    (push.counts(record, slot), &gradient[push.columns - width..]);
                for position in bags.start(bag)..bags.start(bag + 1) {
                    let key = (bags.rows[position] as usize).wrapping_sub(first_key);
                    if key >= keys {
                        continue;
                    }
                    let (lowest, sum) = sums[key * stride..][..stride].split_at_mut(1);
                    let (counts, sum) = bytemuck::cast_slice_mut::<_, f32>(sum).split_at_mut(2);
                    (lowest[0], counts[0], counts[1]) =
                        (lowest[0].min(id), counts[0] + show, counts[1] + click);
                    let factor = V::splat(bags.weights.map_or(scale, |all| scale * all[position]));
                    V::for_spans(
                        width,
                        #[inline(always)]
                        |span| {
                            let term = factor * V::load(&gradient[span.clone()]);
                            (V::load(&sum[span.clone()]) + term).store(&mut sum[span]);
                        },
                    );
                }
                (record, slot) =
                    if slot + 1 == slots { (record + 1, 0) } else { (record, slot + 1) };
            }
        }
    }
}

/// Adds up the last `columns` of the rows in each bag.
struct Pool<'a> {
    rows: &'a [f32],
    width: usize,
    columns: usize,
    bags: Bags<'a>,
    out: &'a mut [f32],
}

impl Kernel for Pool<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { rows, width, columns, bags, out } = self;
        if let Bags { rows: keys, offsets: None, weights: None } = bags {
            for (&key, pooled) in keys.iter().zip(out.chunks_exact_mut(columns)) {
                let row = &rows[(key as usize + 1) * width - columns..][..columns];
                V::for_spans(
                    columns,
                    #[inline(always)]
                    |span| V::load(&row[span.clone()]).store(&mut pooled[span]),
                );
            }
            return;
        }
        for (bag, pooled) in out.chunks_exact_mut(columns).enumerate() {
            V::for_spans(
                columns,
                #[inline(always)]
                |span| {
                    let mut sum = V::splat(0.0);
                    for position in bags.start(bag)..bags.start(bag + 1) {
                        let row = &rows[(bags.rows[position] as usize + 1) * width - columns..];
                        let factor = bags.weights.map_or(1.0, |weights| weights[position]);
                        sum = sum + V::splat(factor) * V::load(&row[span.clone()]);
                    }
                    sum.store(&mut pooled[span]);
                },
            );
        }
    }
}

/// An owner's step, read in place: each record is one key's sum.
#[derive(Clone, Copy)]
pub(super) struct Summed<'a> {
    gradient: &'a [f32],
    shows: &'a [f32],
    clicks: &'a [f32],
    slots: &'a [u32],
}

impl<'a> Summed<'a> {
    pub fn new(push: &'a HostPush<'_>) -> Option<Self> {
        let (gradient, clicks) = (push.gradient, &*push.clicks);
        Some(Self { gradient, shows: push.shows?, clicks, slots: push.record_slots? })
    }
}

impl Gradients for Summed<'_> {
    #[inline(always)]
    fn values(&self, record: u32, width: usize) -> &[f32] {
        &self.gradient[record as usize * (1 + width)..][..1 + width]
    }

    #[inline(always)]
    fn counts(&self, record: u32) -> (f64, f64, u32) {
        let record = record as usize;
        (self.shows[record].into(), self.clicks[record].into(), self.slots[record])
    }
}
