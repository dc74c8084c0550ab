//! The CPU's part in a sharded pull and push, on a batch's distinct keys, numbered from 0.

use super::{Counts, Cpu, HostPush, on_host, split_into_tasks, write_rows};
use crate::device::{Lookup, OutputArray, Push, Reducer, Refusal, SumFormat};
use crate::error::Result;
use crate::simd::{Kernel, Lanes};
use crate::table::{Bags, Gradients, NO_SLOT, Table};

/// The fewest keys that are worth a task, since each task scans all occurrences for its own.
const KEY_GRAIN: usize = 4096;

/// Works in the host's memory, and refuses arrays on a GPU.
pub struct HostReducer;

impl Reducer for HostReducer {
    fn pool(
        &self,
        table: &Table,
        fetched: &[f32],
        lookup: Lookup<'_>,
        out: OutputArray<'_>,
    ) -> Result<()> {
        let bags = lookup.bags();
        let bags = bags.view();
        let width = table.layout().pulled_width();
        let columns = table.layout().columns(lookup.spec.has_counts);
        let (_, size) = split_into_tasks(table, bags);
        write_rows(table, bags, columns, size, out, |bags, out| {
            table.simd().run(PoolBags { rows: fetched, width, columns, bags, out });
        })
    }

    fn sum_by_key(
        &self,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
        format: SumFormat,
        sums: &mut [u32],
    ) -> Result<()> {
        let pushes = &on_host(pushes, table)?;
        let keys = sums.len() / format.words();
        let tasks = table.pool().task_count(keys, KEY_GRAIN).min(table.pool().threads());
        let size = keys.div_ceil(tasks).max(1);
        let parts = sums.chunks_mut(size * format.words()).enumerate();
        table.pool().for_each(parts, |(task, sums)| {
            table.simd().run(SumByKey { pushes, first_key: task * size, format, scale, sums });
        });
        Ok(())
    }

    fn find_refusal(
        &self,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
    ) -> Result<Option<Refusal>> {
        let Cpu { mut groups, mut terms } = Cpu::default();
        terms.collect(table, &on_host(pushes, table)?, scale, &mut groups)
    }
}

/// Sums a range of keys, each in the order of its occurrences.
struct SumByKey<'a> {
    pushes: &'a [HostPush<'a>],
    first_key: usize,
    format: SumFormat,
    scale: f32,
    sums: &'a mut [u32],
}

impl Kernel for SumByKey<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { pushes, first_key, format, scale, sums } = self;
        let width = format.width;
        let stride = format.words();
        let keys = sums.len() / stride;
        sums.iter_mut().step_by(stride).for_each(|slot| *slot = NO_SLOT);
        let mut room = Vec::new();
        for push in pushes {
            let bags = push.bags.view();
            let cells = push.bags.cells();
            let slots = push.slots.len();
            let (mut record, mut slot) = (0, 0);
            for bag in 0..bags.len() {
                if let Some(cells) = cells {
                    (record, slot) = (cells[bag] as usize / slots, cells[bag] as usize % slots);
                }
                let Counts { show, click, uncounted, slot: id } = push.counts(record, slot);
                let end = (bag + 1) * push.columns;
                let gradient = push.gradient.read(end - width..end, &mut room);
                for position in bags.start(bag)..bags.start(bag + 1) {
                    let key = (bags.rows[position] as usize).wrapping_sub(first_key);
                    if key >= keys {
                        continue;
                    }
                    let (lowest, sum) = sums[key * stride..][..stride].split_at_mut(1);
                    let (counts, sum) =
                        bytemuck::cast_slice_mut::<_, f32>(sum).split_at_mut(format.header() - 1);
                    lowest[0] = lowest[0].min(id);
                    counts[0] += show;
                    counts[1] += click;
                    if format.has_extras {
                        counts[2] += uncounted;
                        counts[3] += f32::from(push.admits.is_some_and(|admits| admits[position]));
                    }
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
struct PoolBags<'a> {
    rows: &'a [f32],
    width: usize,
    columns: usize,
    bags: Bags<'a>,
    out: &'a mut [f32],
}

impl Kernel for PoolBags<'_> {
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

/// The sums that ranks have sent to the keys' owner, read in place: each record is one key's.
#[derive(Clone, Copy)]
pub(super) struct SummedGradients<'a> {
    gradient: &'a [f32],
    shows: &'a [f32],
    clicks: &'a [f32],
    slots: &'a [u32],
    uncounted: Option<&'a [f32]>,
}

impl<'a> SummedGradients<'a> {
    pub fn new(push: &'a HostPush<'_>) -> Option<Self> {
        Some(Self {
            gradient: push.gradient.as_float32()?,
            shows: push.shows?,
            clicks: &push.clicks,
            slots: push.record_slots?,
            uncounted: push.record_uncounted,
        })
    }
}

impl Gradients for SummedGradients<'_> {
    type Value = f32;

    #[inline(always)]
    fn values(&self, record: u32, width: usize) -> &[f32] {
        &self.gradient[record as usize * (1 + width)..][..1 + width]
    }

    #[inline(always)]
    fn counts(&self, record: u32) -> (f64, f64, u32) {
        let record = record as usize;
        (self.shows[record].into(), self.clicks[record].into(), self.slots[record])
    }

    fn uncounted(&self) -> Option<impl Fn(u32) -> f32> {
        self.uncounted.map(|shows| |record| shows[record as usize])
    }
}
