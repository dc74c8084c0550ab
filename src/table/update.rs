//! The push: sums each row's gradients in input order, then updates the row once.
//!
//! Work comes in groups of a few thousand occurrences that share no row with another group. One
//! thread takes a whole group, so its sums fit the cache, and no order depends on the threads.

use std::cell::RefCell;
use std::hint::select_unpredictable;
use std::sync::atomic::Ordering;

use bytemuck::{Pod, Zeroable};

use super::rows::{RowMut, Rows, VectorSupply};
use super::{Bins, Config, Table};
use crate::error::Result;
use crate::optimizer::{Head, Layout, Scale, Weights};
use crate::random;
use crate::simd::{Kernel, Lanes, prefetch_span};

/// The largest magnitude that a pushed gradient may have, once scaled. Its square, summed over
/// any number of steps that could really happen, stays finite in an `f32`.
pub const GRADIENT_BOUND: f32 = 1e9;

/// Occurrences to aim for in a group.
pub(super) const GROUP_SIZE: usize = 2048;
pub(super) const MAX_GROUPS: usize = 1024;

/// As an occurrence's slot, leaves the row's as it is.
pub(super) const NO_SLOT: u32 = u32::MAX;

const GRADIENT_DISTANCE: usize = 24;
const HEAD_DISTANCE: usize = 32;
const VECTOR_DISTANCE: usize = 16;

/// One use of a row. `source` numbers its gradient.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub row: u32,
    pub source: u32,
}

/// Where a push finds what each occurrence contributes.
pub trait Gradients: Sync {
    /// The gradient of embed_w, then of the `width` weights of the vector.
    fn values(&self, source: u32, width: usize) -> &[f32];
    /// Shows, clicks and slot.
    fn counts(&self, source: u32) -> (f64, f64, u32);
}

#[derive(Clone, Copy)]
pub struct Step {
    /// Multiplies every gradient.
    pub scale: f32,
    /// Whether shows and clicks are added to the rows.
    pub count: bool,
}

/// The occurrences of one step, grouped by row.
#[derive(Default)]
pub struct RowGroups(pub(super) Bins<Occurrence>);

/// What one task adds occurrences to.
pub struct GroupWriter<'a>(&'a mut [Vec<Occurrence>]);

impl RowGroups {
    /// Starts a step. Each writer must be given one stretch of its occurrences, in order.
    pub fn writers(
        &mut self,
        tasks: usize,
        occurrences: usize,
    ) -> impl Iterator<Item = GroupWriter<'_>> {
        let groups = (occurrences / GROUP_SIZE).clamp(1, MAX_GROUPS);
        self.0.reset(tasks, groups).map(GroupWriter)
    }
}

impl GroupWriter<'_> {
    #[inline(always)]
    pub fn add(&mut self, occurrence: Occurrence) {
        // Four neighbouring heads share cache lines, so they go to the same thread.
        let hash = (occurrence.row / 4).wrapping_mul(0x9e37_79b1);
        self.0[((u64::from(hash) * self.0.len() as u64) >> 32) as usize].push(occurrence);
    }
}

/// The position of the first value that, times `scale`, is not within [`GRADIENT_BOUND`].
pub struct FindOutOfBounds<'a> {
    pub values: &'a [f32],
    pub scale: f32,
}

impl Kernel for FindOutOfBounds<'_> {
    type Output = Option<usize>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Option<usize> {
        // Magnitudes order as their bits do, and a NaN's bits are above infinity's.
        let magnitude = |value: &f32| value.abs().to_bits();
        let limit = magnitude(&(GRADIENT_BOUND / self.scale));
        let mut largest = 0;
        for value in self.values {
            largest = largest.max(magnitude(value));
        }
        if largest <= limit {
            return None;
        }
        self.values.iter().position(|value| magnitude(value) > limit)
    }
}

/// One row's share of a step, but for its vector's gradient.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
struct Sum {
    show: f64,
    click: f64,
    embed: f32,
    /// The complement of the lowest slot, so that this too starts from zero.
    inverted_slot: u32,
    row: u32,
    /// Where `Scratch::lookup` points to this sum.
    entry: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

/// All zeros between groups: each use clears what it has touched, while that is in the cache.
#[derive(Default)]
struct Scratch {
    /// An open-addressed map from row to the number of its sum, or 0.
    lookup: Vec<u32>,
    /// Numbered from 1.
    sums: Vec<Sum>,
    vectors: Vec<CacheLine>,
    occurrences: Vec<Occurrence>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Applies one group. Whoever builds this must have the right to write its rows.
pub(super) struct Update<'a, I, G> {
    pub table: &'a Table,
    pub lists: I,
    pub gradients: &'a G,
    pub step: Step,
}

impl<'a, I: Iterator<Item = &'a [Occurrence]>, G: Gradients> Kernel for Update<'a, I, G> {
    type Output = Result<()>;

    #[inline(always)]
    #[allow(unsafe_code)]
    fn run<V: Lanes>(self) -> Result<()> {
        let Self { table, lists, gradients, step } = self;
        // Taken out, so that after an error the next group does not start from half-used sums.
        let mut scratch = SCRATCH.take();
        scratch.occurrences.clear();
        lists.for_each(|list| scratch.occurrences.extend_from_slice(list));
        table.layout.specialize(
            #[inline(always)]
            |layout| {
                let distinct = scratch.add_up::<V>(gradients, layout.width());
                // SAFETY: the layout equals the table's, and the kernel's maker may write the rows.
                let rows = unsafe { table.store.access(layout) };
                scratch.apply::<V>(distinct, table, rows, layout, step)
            },
        )?;
        if scratch.sums.len() <= 64 * GROUP_SIZE {
            SCRATCH.set(scratch);
        }
        Ok(())
    }
}

impl Scratch {
    /// Sums the occurrences by row, and returns the number of rows.
    #[inline(always)]
    fn add_up<V: Lanes>(&mut self, gradients: &impl Gradients, width: usize) -> usize {
        let occurrences = &*self.occurrences;
        let entries = (4 * occurrences.len()).next_power_of_two().clamp(2, 1 << 32);
        let lookup = at_least(&mut self.lookup, entries, 0);
        let sums = at_least(&mut self.sums, occurrences.len() + 1, Sum::default());
        let lines = (sums.len() * width).div_ceil(16);
        let vectors: &mut [f32] =
            bytemuck::cast_slice_mut(at_least(&mut self.vectors, lines, CacheLine::zeroed()));
        let shift = 64 - entries.ilog2();
        let mut distinct = 0;
        for (position, &Occurrence { row, source }) in occurrences.iter().enumerate() {
            if let Some(ahead) = occurrences.get(position + GRADIENT_DISTANCE) {
                let values = gradients.values(ahead.source, width);
                prefetch_span(values.as_ptr(), size_of_val(values).min(512));
            }
            // Whether a row is new cannot be predicted, so only a collision, which is rare, branches.
            let mut entry = (u64::from(row).wrapping_mul(0xd6e8_feb8_6659_fd93) >> shift) as usize;
            let seen = loop {
                let seen = lookup[entry];
                if select_unpredictable(seen == 0, row, sums[seen as usize].row) == row {
                    break seen;
                }
                entry = (entry + 1) & (entries - 1);
            };
            distinct += u32::from(seen == 0);
            let number = select_unpredictable(seen == 0, distinct, seen);
            lookup[entry] = number;

            let values = gradients.values(source, width);
            let (show, click, slot) = gradients.counts(source);
            let sum = &mut sums[number as usize];
            (sum.row, sum.entry) = (row, entry as u32);
            sum.show += show;
            sum.click += click;
            sum.embed += values[0];
            sum.inverted_slot = sum.inverted_slot.max(!slot);
            let vector = &mut vectors[number as usize * width..][..width];
            V::for_spans(
                width,
                #[inline(always)]
                |span| {
                    let added =
                        V::load(&vector[span.clone()]) + V::load(&values[1..][span.clone()]);
                    added.store(&mut vector[span]);
                },
            );
        }
        distinct as usize
    }

    #[inline(always)]
    fn apply<V: Lanes>(
        &mut self,
        distinct: usize,
        table: &Table,
        mut rows: Rows<'_>,
        layout: Layout,
        step: Step,
    ) -> Result<()> {
        let (config, width) = (&table.config, layout.width());
        let sums = &mut self.sums[1..=distinct];
        let vectors: &mut [f32] = bytemuck::cast_slice_mut(&mut self.vectors);
        let mut supply = VectorSupply::new(&table.store);
        let (mut new_keys, mut outcome) = (0, Ok(()));
        sums.iter().take(HEAD_DISTANCE).for_each(|sum| rows.prefetch_head(sum.row));
        for number in 0..distinct {
            if let Some(ahead) = sums.get(number + HEAD_DISTANCE) {
                rows.prefetch_head(ahead.row);
            }
            if let Some(ahead) = sums.get(number + VECTOR_DISTANCE) {
                rows.prefetch_vector(ahead.row, layout.vector_len());
            }
            let sum = std::mem::take(&mut sums[number]);
            self.lookup[sum.entry as usize] = 0;
            let gradient = &mut vectors[(number + 1) * width..][..width];
            let row = rows.row_mut(sum.row);
            new_keys += u64::from(!row.head.exists());
            if update_row::<V>(row, &sum, gradient, config, layout, step) {
                match supply.take() {
                    Ok(vector) => create_vector(&mut rows, sum.row, vector, config, layout),
                    Err(error) => outcome = Err(error),
                }
            }
            V::for_spans(
                width,
                #[inline(always)]
                |span| V::splat(0.0).store(&mut gradient[span]),
            );
        }
        if new_keys > 0 {
            table.len.fetch_add(new_keys, Ordering::Relaxed);
        }
        outcome
    }
}

fn at_least<T: Clone>(values: &mut Vec<T>, len: usize, zero: T) -> &mut [T] {
    if values.len() < len {
        values.resize(len, zero);
    }
    &mut values[..len]
}

/// Returns whether the row has just earned its vector. That vector gets none of this gradient,
/// which was taken when it still read as zeros.
#[inline(always)]
fn update_row<V: Lanes>(
    RowMut { head, state, vector }: RowMut<'_>,
    sum: &Sum,
    gradient: &[f32],
    config: &Config,
    layout: Layout,
    step: Step,
) -> bool {
    let (shared, per_weight) =
        state[..layout.embed_state_len()].split_at_mut(layout.embed_state.shared);
    if !head.exists() {
        head.flags |= Head::EXISTS;
        config.optimizer.initialize(shared);
    }
    if !sum.inverted_slot != NO_SLOT {
        head.slot = !sum.inverted_slot;
    }
    if step.count {
        head.show += sum.show;
        head.click += sum.click;
        head.delta_score += config.score(sum.show, sum.click);
    }
    let scale =
        Scale { total: step.scale, per_show: step.scale / Lanes::max(sum.show as f32, 1.0) };
    let values = std::slice::from_mut(&mut head.embed_w);
    config.optimizer.update::<f32>(Weights { values, shared, per_weight }, &[sum.embed], scale);
    if vector.is_empty() {
        return layout.width() > 0
            && config.score(head.show, head.click) >= config.embedx_threshold;
    }
    let (weights, vector_state) = vector.split_at_mut(layout.width());
    for part in layout.parts() {
        if !part.weights.is_empty() {
            let weights = Weights {
                values: &mut weights[part.weights.clone()],
                shared: &mut state[part.shared],
                per_weight: &mut vector_state[part.per_weight],
            };
            config.embedx_optimizer.update::<V>(weights, &gradient[part.weights], scale);
        }
    }
    false
}

#[inline(always)]
fn create_vector(rows: &mut Rows<'_>, row: u32, vector: u32, config: &Config, layout: Layout) {
    let head = rows.row_mut(row).head;
    let seed = random::mix(std::mem::replace(&mut head.vector, vector).into());
    head.flags |= Head::HAS_VECTOR;
    let row = rows.row_mut(row);
    let (weights, state) = row.vector.split_at_mut(layout.width());
    for (index, weight) in weights.iter_mut().enumerate() {
        let uniform = (random::draw(seed, index as u64) >> 40) as i32 as f32 / (1 << 23) as f32;
        *weight = uniform * config.initial_range - config.initial_range;
    }
    state.fill(0.0);
    for part in layout.parts() {
        config.embedx_optimizer.initialize(&mut row.state[part.shared]);
    }
}
