//! Applies one group of a push: each of its rows is updated once, from the sum of its gradients.

use std::cell::RefCell;
use std::sync::atomic::Ordering;

use super::group::{GROUP_SIZE, Occurrence};
use super::reduce::{FindDistinctRows, Gradients, Reduce, ReduceScratch, Sum, Totals};
use super::specialize::RowKernel;
use crate::error::Result;
use crate::optimizer::{Scale, Weights};
use crate::simd::{Intent, Kernel, Lanes, ROW_BURST};
use crate::table::access::WriteToken;
use crate::table::store::rows::{RowMut, VectorAllocator};
use crate::table::{Config, Head, Layout};

#[derive(Clone, Copy)]
pub struct Step {
    /// Multiplies every gradient.
    pub scale: f32,
    /// Whether shows and clicks are added to the rows.
    pub count: bool,
    /// Whether the weights take a step.
    pub learn: bool,
}

thread_local! {
    static SCRATCH: RefCell<ReduceScratch> = RefCell::default();
}

pub(in crate::table) struct Update<'a, G> {
    pub token: WriteToken<'a>,
    pub lists: &'a [&'a [Occurrence]],
    pub gradients: G,
    pub step: Step,
}

impl<G: Gradients> Update<'_, G> {
    /// In three kernels, so that the optimizers are not compiled again for each kind of gradient.
    pub fn run(self) -> Result<()> {
        let Self { mut token, lists, gradients, step } = self;
        let table = token.table();
        let mut scratch = SCRATCH.take();
        table.simd().run(FindDistinctRows { scratch: &mut scratch, lists });
        let totals = table.layout.run(table.simd(), Reduce { scratch: &mut scratch, gradients });
        let update = UpdateRows { token: token.reborrow(), totals, step };
        let growing = table.layout.run(table.simd(), update);
        // One huge group should not keep its memory for ever.
        if scratch.capacity() <= 64 * GROUP_SIZE {
            SCRATCH.set(scratch);
        }
        if growing.is_empty() {
            Ok(())
        } else {
            table.simd().run(AddVectors { token, numbers: &growing })
        }
    }
}

struct UpdateRows<'a> {
    token: WriteToken<'a>,
    totals: Totals<'a>,
    step: Step,
}

impl RowKernel for UpdateRows<'_> {
    /// The rows that have just earned a vector. Such a vector gets none of this step's gradient,
    /// which was taken while it still read as zeros.
    type Output = Vec<u32>;

    #[inline(always)]
    fn run<V: Lanes>(self, layout: Layout) -> Vec<u32> {
        let Self { token, totals, step } = self;
        let table = token.table();
        let config = Config {
            optimizer: table.config.optimizer.for_shape(layout.embed_state),
            embedx_optimizer: table.config.embedx_optimizer.for_shape(layout.vector_state),
            ..table.config
        };
        let mut rows = token.rows_with(layout);
        let numbers = totals.rows;
        let width = layout.width();
        let mut new_keys = 0;
        let mut growing = Vec::new();
        let now = table.now();
        for (place, (&number, sum)) in numbers.iter().zip(totals.sums).enumerate() {
            if place % ROW_BURST == 0 {
                rows.prefetch_ahead(Intent::Write, place, numbers, layout.vector_len());
            }
            let row = rows.row_mut(number);
            new_keys += u64::from(!row.head.exists());
            row.head.touch(now);
            let gradient = &totals.vectors[place * width..][..width];
            if update_row::<V>(row, sum, gradient, &config, layout, step) {
                growing.push(number);
            }
        }
        if new_keys > 0 {
            table.len.fetch_add(new_keys, Ordering::Relaxed);
        }
        growing
    }
}

/// Returns whether the row has just earned a vector.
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
    if let Some(slot) = sum.lowest_slot() {
        head.slot = slot;
    }
    if step.count {
        head.show += sum.show;
        head.click += sum.click;
        head.delta_score += config.score(sum.show, sum.click);
    }
    let scale =
        Scale { total: step.scale, per_show: step.scale / Lanes::max(sum.show as f32, 1.0) };
    let values = std::slice::from_mut(&mut head.embed_w);
    if step.learn {
        config.optimizer.update::<f32>(Weights { values, shared, per_weight }, &[sum.embed], scale);
    }
    if !(head.has_vector() && step.learn) {
        let score = config.score(head.show, head.click);
        let has_earned = layout.is_vector_inline || score >= config.embedx_threshold;
        return !head.has_vector() && layout.width() > 0 && has_earned;
    }
    let (weights, vector_state) = vector.split_at_mut(layout.width());
    layout.for_parts(
        #[inline(always)]
        |part| {
            let weights = Weights {
                values: &mut weights[part.weights.clone()],
                shared: &mut state[part.shared],
                per_weight: &mut vector_state[part.per_weight],
            };
            config.embedx_optimizer.update::<V>(weights, &gradient[part.weights], scale);
        },
    );
    false
}

struct AddVectors<'a> {
    token: WriteToken<'a>,
    numbers: &'a [u32],
}

impl Kernel for AddVectors<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Result<()> {
        let Self { token, numbers } = self;
        let table = token.table();
        let mut rows = token.rows();
        let mut allocator = VectorAllocator::new(&table.store);
        for &row in numbers {
            rows.add_vector(row, &mut allocator)?;
            rows.draw_vector(row, table.config.initial_range);
            let state = rows.row_mut(row).state;
            table.layout.for_parts(|part| {
                table.config.embedx_optimizer.initialize(&mut state[part.shared]);
            });
        }
        Ok(())
    }
}
