//! Applies one group of a push: each of its rows is updated once, from the sum of its gradients.

use std::sync::atomic::Ordering;

use super::group::Occurrence;
use super::reduce::{FindDistinctRows, Gradients, Reduce, ReduceScratch, Sum, Totals};
use super::specialize::RowKernel;
use crate::error::Result;
use crate::optimizer::{Scale, Weights};
use crate::random;
use crate::simd::{Intent, Kernel, Lanes, ROW_BURST, noise_at};
use crate::table::access::WriteToken;
use crate::table::store::rows::{RowMut, VectorAllocator};
use crate::table::store::weights::InitialWeights;
use crate::table::{Config, Head, Layout};

#[derive(Clone, Copy)]
pub struct Step {
    /// Multiplies every gradient.
    pub scale: f32,
    /// Whether shows and clicks are added to the rows.
    pub count: bool,
    /// Whether the weights take a step.
    pub learn: bool,
    /// The steps that the table has taken before it.
    pub number: u64,
    /// Whether an absent key needs a click or [`Occurrence::ADMITS`] to be created.
    pub has_admission: bool,
}

impl Step {
    /// Mixed with a row's seed, it gives the noise for rounding that row's first weight.
    pub fn rounding_salt(self) -> u64 {
        random::draw(0, self.number)
    }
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
        ReduceScratch::with(|scratch| self.run_in(scratch))
    }

    fn run_in(self, scratch: &mut ReduceScratch) -> Result<()> {
        let Self { mut token, lists, gradients, step } = self;
        let table = token.table();
        table.simd().run(FindDistinctRows { scratch, lists });
        if step.has_admission {
            let mut is_kept = scratch.take_admissions(gradients);
            visit_heads(token.reborrow(), scratch.distinct.rows(), |place, head| {
                is_kept[place] |= head.exists();
            });
            scratch.retain_rows(&is_kept);
        }
        if table.config.eager_vectors && table.layout.width() > 0 {
            let rows = scratch.distinct.rows();
            let mut numbers = Vec::new();
            visit_heads(token.reborrow(), rows, |place, head| {
                numbers.extend((!head.has_vector()).then_some(rows[place]));
            });
            table.simd().run(AddVectors { token: token.reborrow(), numbers: &numbers })?;
        }
        scratch.sum_uncounted(gradients);
        let totals = table.layout.run_by_width(table.simd(), Reduce { scratch, gradients });
        apply(token, totals, step)
    }
}

/// Updates each of the totals' rows.
pub(super) fn apply(mut token: WriteToken<'_>, totals: Totals<'_>, step: Step) -> Result<()> {
    let table = token.table();
    let update = UpdateRows { token: token.reborrow(), totals, step };
    match &table.layout.run(table.simd(), update)[..] {
        [] => Ok(()),
        numbers => table.simd().run(AddVectors { token, numbers }),
    }
}

/// Shows `visit` the head of each of these rows, with its place among them.
fn visit_heads(token: WriteToken<'_>, numbers: &[u32], mut visit: impl FnMut(usize, &Head)) {
    let rows = token.rows();
    for (place, &number) in numbers.iter().enumerate() {
        if place % ROW_BURST == 0 {
            rows.prefetch_ahead(Intent::Write, place, numbers, 0);
        }
        visit(place, rows.head(number));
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
        let config = table.config();
        let config = Config {
            optimizer: config.optimizer.for_shape(layout.embed_state),
            embedx_optimizer: config.embedx_optimizer.for_shape(layout.vector_state),
            ..config
        };
        let mut rows = token.rows_with(layout);
        let numbers = totals.rows;
        let width = layout.width();
        let mut new_keys = 0;
        let mut growing = Vec::new();
        let now = table.now();
        let salt = step.rounding_salt();
        let mut widened = vec![0.0; if layout.is_half() { width } else { 0 }];
        for (place, (&number, sum)) in numbers.iter().zip(totals.sums).enumerate() {
            if place % ROW_BURST == 0 {
                rows.prefetch_ahead(Intent::Write, place, numbers, layout.vector_len());
            }
            let seed = if layout.is_half() { rows.seed(number) } else { 0 };
            let rounding = Rounding { widened: &mut widened, seed: salt ^ u64::from(seed) };
            let shows = totals.uncounted.get(place).map_or(sum.show, |more| sum.show + more);
            let scale =
                Scale { total: step.scale, per_show: step.scale / Lanes::max(shows as f32, 1.0) };
            let row = rows.row_mut(number);
            new_keys += u64::from(!row.head.exists());
            row.head.touch(now);
            let gradient = &totals.vectors[place * width..][..width];
            let change = RowChange { sum, gradient, scale, rounding };
            if update_row::<V>(row, change, &config, layout, step) {
                growing.push(number);
            }
        }
        if new_keys > 0 {
            table.len.fetch_add(new_keys, Ordering::Relaxed);
        }
        growing
    }
}

/// What one step brings for one row.
struct RowChange<'a> {
    sum: &'a Sum,
    gradient: &'a [f32],
    scale: Scale,
    rounding: Rounding<'a>,
}

/// For float16 weights, which take their step as a float32 copy.
struct Rounding<'a> {
    widened: &'a mut [f32],
    seed: u64,
}

/// Returns whether the row has just earned a vector.
#[inline(always)]
fn update_row<V: Lanes>(
    RowMut { head, state, vector }: RowMut<'_>,
    RowChange { sum, gradient, scale, rounding }: RowChange<'_>,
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
    let values = std::slice::from_mut(&mut head.embed_w);
    if step.learn {
        config.optimizer.update::<f32>(Weights { values, shared, per_weight }, &[sum.embed], scale);
    }
    if !(head.has_vector() && step.learn) {
        let score = config.score(head.show, head.click);
        let has_earned = layout.is_vector_inline || score >= config.embedx_threshold;
        return !head.has_vector() && layout.width() > 0 && has_earned;
    }
    let width = layout.width();
    let (stored, vector_state) = vector.split_at_mut(layout.weight_words());
    // At a constant width, this lets the copy stay in registers.
    let mut on_stack = [0.0; 64];
    let widened = match layout.is_half() {
        true => on_stack.get_mut(..width).unwrap_or(rounding.widened),
        false => &mut [],
    };
    let weights = if layout.is_half() {
        let widened = &mut widened[..width];
        V::for_spans(
            width,
            #[inline(always)]
            |span| layout.load_weights::<V>(stored, span.clone()).store(&mut widened[span]),
        );
        widened
    } else {
        &mut *stored
    };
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
    if layout.is_half() {
        let halves: &mut [u16] = bytemuck::cast_slice_mut(stored);
        let noise = (random::mix(rounding.seed) >> 32) as u32;
        V::for_spans(
            width,
            #[inline(always)]
            |span| {
                let noise = noise_at(noise, span.start);
                V::load(&widened[span.clone()]).store_halves(&mut halves[span], noise);
            },
        );
    }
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
        let mut initial = InitialWeights::new(table.layout, table.config.initial_range);
        numbers.iter().for_each(|&row| rows.prefetch_seed(row));
        for &row in numbers {
            rows.add_vector(row, &mut allocator)?;
            let weights = initial.draw(rows.seed(row));
            let RowMut { state, vector, .. } = rows.row_mut(row);
            table.layout.set_weights(vector, 0..weights.len(), weights);
            table.layout.for_parts(|part| {
                table.config.embedx_optimizer.initialize(&mut state[part.shared]);
            });
        }
        Ok(())
    }
}
