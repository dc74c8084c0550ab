//! Which rows each cell has, and with what weights.

use std::borrow::Cow;

use crate::device::cuda::params::{Source, UNCOUNTED};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset};
use crate::device::{Jagged, Lookup, SparseFeatures};
use crate::error::Result;
use crate::runtime::{Cancel, Pool};

/// The least values that are worth a task.
const GRAIN: usize = 16 << 10;

/// All slots of some records, as they go to a GPU.
pub struct HostKeys<'a> {
    pub rows: Jagged<'a, u32>,
    /// One for each key, or none.
    weights: Cow<'a, [f32]>,
    slot_ids: Vec<u32>,
}

impl<'a> HostKeys<'a> {
    pub fn of_all(features: &SparseFeatures<'a>) -> Result<Self> {
        let SparseFeatures { rows, weighted_slots, .. } = *features;
        let mut weights = Vec::new();
        if !weighted_slots.is_empty() {
            weights.try_reserve_exact(rows.values.len())?;
            weights.resize(rows.values.len(), 1.0);
        }
        for weighted in weighted_slots {
            for record in 0..features.record_count {
                let keys = rows.cell_span(record, weighted.slot);
                weights[keys].copy_from_slice(features.weights.cell(record, weighted.column));
            }
        }
        Ok(Self { rows, weights: weights.into(), slot_ids: marked_ids(features) })
    }

    /// Of a lookup whose records are listed, or have been renumbered. They are numbered from 0.
    pub fn of_batch(lookup: &Lookup<'a>) -> Self {
        let bags = lookup.all_bags();
        let width = lookup.features.rows.width;
        Self {
            rows: Jagged { values: bags.rows, width, offsets: bags.offsets, wraps: &[] },
            weights: bags.weights.unwrap_or_default().into(),
            slot_ids: marked_ids(&lookup.features),
        }
    }
}

fn marked_ids(features: &SparseFeatures<'_>) -> Vec<u32> {
    let ids = features.slot_ids.iter().zip(features.is_counted);
    ids.map(|(&id, &is_counted)| if is_counted { id } else { id | UNCOUNTED }).collect()
}

/// Room for [`HostKeys`].
#[derive(Clone, Copy)]
pub struct KeyBuffers([ArenaOffset; 5]);

impl KeyBuffers {
    pub fn new(arena: &mut ArenaLayout, keys: &HostKeys<'_>, has_admission: bool) -> Self {
        let count = keys.rows.values.len();
        Self([
            arena.add::<u32>(count),
            arena.add::<f32>(keys.weights.len()),
            arena.add::<u64>(keys.rows.offsets.map_or(0, <[_]>::len)),
            arena.add::<bool>(if has_admission { count } else { 0 }),
            arena.add::<u32>(keys.slot_ids.len()),
        ])
    }

    /// All but the draws of admission. `number_of` turns the table's row numbers into the GPU's.
    pub fn upload(
        self,
        queue: &mut Queue<'_>,
        memory: u64,
        keys: &HostKeys<'_>,
        number_of: impl Fn(u32) -> u32 + Sync,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Source> {
        let [numbers, weights, starts, admits, slot_ids] = self.0.map(|it| it.within(memory));
        let Jagged { values, width, offsets, .. } = keys.rows;
        queue.upload_with(numbers, values.len(), 1, |span, stage| {
            in_parallel(pool, stage, |first, stage| {
                let pairs = stage.iter_mut().zip(&values[span.start + first..]);
                pairs.for_each(|(compact, &row)| *compact = number_of(row));
            });
            cancel.check()
        })?;
        queue.upload(weights, &keys.weights)?;
        queue.upload_with(starts, offsets.map_or(0, <[_]>::len), 1, |span, stage| {
            in_parallel(pool, stage, |first, stage| {
                for (start, cell) in stage.iter_mut().zip(span.start + first..) {
                    *start = keys.rows.start(cell) as u64;
                }
            });
            cancel.check()
        })?;
        queue.upload(slot_ids, &keys.slot_ids)?;
        let pass_slots = width as u32;
        Ok(Source { numbers, weights, starts, admits, slot_ids, pass_slots, ..Source::default() })
    }
}

/// Splits the values among the threads. `fill` also gets the position of its first.
fn in_parallel<T: Send>(pool: &Pool, values: &mut [T], fill: impl Fn(usize, &mut [T]) + Sync) {
    let size = values.len().div_ceil(pool.task_count(values.len(), GRAIN)).max(1);
    let parts = (0..).step_by(size).zip(values.chunks_mut(size));
    pool.for_each(parts, |(first, values)| fill(first, values));
}
