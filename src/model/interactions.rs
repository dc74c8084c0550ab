//! The model's forward and backward step on the pooled rows.

use crate::simd::{Kernel, Lanes};

/// A row is embed_w, and then the vector.
const EMBED_W: usize = 0;
const VECTOR: usize = 1;

/// The means are exact up to this many records, and then exponential with this time constant.
pub const MEAN_WINDOW: usize = 256;

/// The recent mean of each slot's pooled row.
///
/// Pairs are taken between deviations from it. That can express the same models, since what it
/// removes is linear, but a slot that is nearly always the same, or empty, no longer drowns the
/// gradients of all the others.
#[derive(Clone, Default)]
pub struct SlotMeans {
    pub values: Vec<f32>,
    pub seen: usize,
}

impl SlotMeans {
    pub fn observe(&mut self, record: &[f32]) {
        self.seen = MEAN_WINDOW.min(self.seen + 1);
        let weight = 1.0 / self.seen as f32;
        for (mean, value) in self.values.iter_mut().zip(record) {
            *mean += (value - *mean) * weight;
        }
    }
}

/// Scores some records and, with a `gradient_scale`, overwrites their rows with the gradient.
pub struct Score<'a> {
    pub pooled: &'a mut [f32],
    /// As long as one record of `pooled`.
    pub means: &'a [f32],
    /// For each slot, the factor on the pairs among its own keys. It may be empty, for all 0.
    pub inner_pairs: &'a [f32],
    /// Of one pulled row.
    pub width: usize,
    /// The dense part's logits on entry, and the predictions on return.
    pub logits: &'a mut [f32],
    pub labels: &'a [f32],
    /// Multiplies every pooled row.
    pub damping: f32,
    pub gradient_scale: Option<f32>,
}

impl Kernel for Score<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        // At a constant width, the loops need no masks or bounds checks.
        match self.width {
            1 => self.score::<V>(1),
            9 => self.score::<V>(9),
            width => self.score::<V>(width),
        }
    }
}

impl Score<'_> {
    #[inline(always)]
    fn score<V: Lanes>(self, width: usize) {
        let Self { pooled, means, inner_pairs, logits, labels, damping, gradient_scale, .. } = self;
        // Where the vector of each such slot starts.
        let starts = (VECTOR..).step_by(width);
        let lists: Vec<_> = starts.zip(inner_pairs).filter(|(_, factor)| **factor != 0.0).collect();
        let mut pooled_lists = vec![0.0; lists.len() * (width - VECTOR)];
        let record_len = means.len();
        let mut totals = vec![0.0; width - VECTOR];
        for (record, (logit, label)) in logits.iter_mut().zip(labels).enumerate() {
            let rows = &mut pooled[record * record_len..][..record_len];
            let linear: f32 = rows.chunks_exact(width).map(|row| row[EMBED_W]).sum();
            let mut products = pairs::<V>(rows, means, width, &mut totals);
            let copies = pooled_lists.chunks_exact_mut(totals.len().max(1));
            for (&(start, &factor), copy) in lists.iter().zip(copies) {
                products += factor * half_square::<V>(&rows[start..][..totals.len()], copy);
            }
            *logit = prediction(*logit, linear, products, damping);
            let Some(scale) = gradient_scale else { continue };
            let slope = (*logit - label) * scale * damping;
            if width == VECTOR {
                rows.fill(slope);
                continue;
            }
            for row in rows.chunks_exact_mut(width) {
                row[EMBED_W] = slope;
                let vector = &mut row[VECTOR..];
                V::for_spans(
                    totals.len(),
                    #[inline(always)]
                    |span| {
                        let others =
                            V::load(&totals[span.clone()]) - V::load(&vector[span.clone()]);
                        (V::splat(slope * damping) * others).store(&mut vector[span]);
                    },
                );
            }
            for (&(start, factor), copy) in
                lists.iter().zip(pooled_lists.chunks_exact(totals.len()))
            {
                for (gradient, value) in rows[start..].iter_mut().zip(copy) {
                    *gradient += slope * damping * factor * value;
                }
            }
        }
    }
}

/// From the dense part's logit, and the sums of embed_w and of the pairs' dot products.
#[inline(always)]
pub fn prediction(dense: f32, linear: f32, products: f32, damping: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-(dense + damping * (linear + damping * products))))
}

/// Half the squared norm of a pooled vector, which it also copies. That is the sum over all pairs
/// of the slot's keys, plus a term for each key alone, which its embed_w learns to offset.
#[inline(always)]
fn half_square<V: Lanes>(vector: &[f32], copy: &mut [f32]) -> f32 {
    let mut squares = V::splat(0.0);
    V::for_spans(
        vector.len(),
        #[inline(always)]
        |span| {
            let values = V::load(&vector[span.clone()]);
            values.store(&mut copy[span]);
            squares = squares + values * values;
        },
    );
    squares.sum() / 2.0
}

/// Centres the vectors, and returns the sum of the dot products of all their pairs. Leaves their
/// sum in `totals`.
#[inline(always)]
fn pairs<V: Lanes>(rows: &mut [f32], means: &[f32], width: usize, totals: &mut [f32]) -> f32 {
    let mut products = V::splat(0.0);
    V::for_spans(
        totals.len(),
        #[inline(always)]
        |span| {
            let mut total = V::splat(0.0);
            for (row, mean) in rows.chunks_exact_mut(width).zip(means.chunks_exact(width)) {
                let values = &mut row[VECTOR..][span.clone()];
                let vector = V::load(values) - V::load(&mean[VECTOR..][span.clone()]);
                vector.store(values);
                products = products + total * vector;
                total = total + vector;
            }
            total.store(&mut totals[span]);
        },
    );
    products.sum()
}
