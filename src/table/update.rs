//! Applies one group of a push: each of its rows is updated once, from the sum of its gradients.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::atomic::Ordering;

use super::groups::GROUP_SIZE;
use super::rows::{RowMut, VectorSupply};
use super::sums::{AddUp, Adder, NumberRows, Sum, Totals};
use super::{Config, Gradients, Occurrence, Table};
use crate::error::Result;
use crate::optimizer::{Head, Layout, RowKernel, Scale, Weights};
use crate::simd::{Intent, Kernel, Lanes, ROW_BURST};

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
    static ADDER: RefCell<Adder> = RefCell::default();
}

/// Whoever builds this must have the right to write the group's rows.
pub(super) struct Update<'a, G> {
    pub table: &'a Table,
    pub lists: &'a [&'a [Occurrence]],
    pub gradients: G,
    pub step: Step,
}

impl<G: Gradients> Update<'_, G> {
    /// In three kernels, so that the optimizers are not compiled again for each kind of gradient.
    pub fn run(self) -> Result<()> {
        let Self { table, lists, gradients, step } = self;
        let mut adder = ADDER.take();
        table.simd.run(NumberRows { adder: &mut adder, lists });
        let totals = table.layout.run(table.simd, AddUp { adder: &mut adder, gradients });
        let due = table.layout.run(table.simd, UpdateRows { table, totals, step });
        // One freak group should not keep its memory for good.
        if adder.capacity() <= 64 * GROUP_SIZE {
            ADDER.set(adder);
        }
        if due.is_empty() { Ok(()) } else { table.simd.run(AddVectors { table, due: &due }) }
    }
}

struct UpdateRows<'a> {
    table: &'a Table,
    totals: Totals<'a>,
    step: Step,
}

impl RowKernel for UpdateRows<'_> {
    /// The rows that have just earned a vector. Such a vector gets none of this step's gradient,
    /// which was taken while it still read as zeros.
    type Output = Vec<u32>;

    #[inline(always)]
    fn run<V: Lanes>(self, layout: Layout) -> Vec<u32> {
        let Self { table, totals, step } = self;
        let config = Config {
            optimizer: table.config.optimizer.for_shape(layout.embed_state),
            embedx_optimizer: table.config.embedx_optimizer.for_shape(layout.vector_state),
            ..table.config
        };
        // SAFETY: the layout equals the table's, and the kernel's maker may write the rows.
        let mut rows = unsafe { table.store.access(layout) };
        let (numbers, width) = (totals.rows, layout.width());
        let (mut new_keys, mut due, now) = (0, Vec::new(), table.now());
        for (place, (&number, sum)) in numbers.iter().zip(totals.sums).enumerate() {
            if place % ROW_BURST == 0 {
                rows.look_ahead(Intent::Write, place, numbers, layout.vector_len());
            }
            let row = rows.row_mut(number);
            new_keys += u64::from(!row.head.exists());
            row.head.touch(now);
            let gradient = &totals.vectors[place * width..][..width];
            if update_row::<V>(row, sum, gradient, &config, layout, step) {
                due.push(number);
            }
        }
        if new_keys > 0 {
            table.len.fetch_add(new_keys, Ordering::Relaxed);
        }
        due
    }
}

/// Returns whether the row is due a vector.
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
        let has_earned = layout.is_joined || score >= config.embedx_threshold;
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
    table: &'a Table,
    due: &'a [u32],
}

impl Kernel for AddVectors<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Result<()> {
        let Self { table, due } = self;
        // SAFETY: the kernel's maker may write the rows.
        let mut rows = unsafe { table.store.access(table.layout) };
        let mut supply = VectorSupply::new(&table.store);
        for &row in due {
            rows.add_vector(row, &mut supply)?;
            rows.draw_vector(row, table.config.initial_range);
            let state = rows.row_mut(row).state;
            table.layout.for_parts(|part| {
                table.config.embedx_optimizer.initialize(&mut state[part.shared]);
            });
        }
        Ok(())
    }
}
