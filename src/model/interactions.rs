//! The model's forward and backward step on the pooled rows.

use crate::optimizer::PULLED_SCALARS;
use crate::simd::{Kernel, Lanes};

const EMBED_W: usize = PULLED_SCALARS - 1;

/// Scores some records and, with a `gradient_scale`, overwrites their rows with the gradient.
pub struct Score<'a> {
    pub pooled: &'a mut [f32],
    /// Of one pulled row.
    pub width: usize,
    /// The dense part's logits on entry, and the predictions on return.
    pub logits: &'a mut [f32],
    pub labels: &'a [f32],
    pub gradient_scale: Option<f32>,
}

impl Kernel for Score<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { pooled, width, logits, labels, gradient_scale } = self;
        let record_len = pooled.len() / logits.len();
        let mut totals = vec![0.0; width - PULLED_SCALARS];
        for (record, (logit, label)) in logits.iter_mut().zip(labels).enumerate() {
            let rows = &mut pooled[record * record_len..][..record_len];
            let linear: f32 = rows.chunks_exact(width).map(|row| row[EMBED_W]).sum();
            let sum = *logit + linear + pairs::<V>(rows, width, &mut totals);
            *logit = 1.0 / (1.0 + libm::expf(-sum));
            let Some(scale) = gradient_scale else { continue };
            let slope = (*logit - label) * scale;
            for row in rows.chunks_exact_mut(width) {
                row[EMBED_W] = slope;
                let vector = &mut row[PULLED_SCALARS..];
                V::for_spans(
                    totals.len(),
                    #[inline(always)]
                    |span| {
                        let others =
                            V::load(&totals[span.clone()]) - V::load(&vector[span.clone()]);
                        (V::splat(slope) * others).store(&mut vector[span]);
                    },
                );
            }
        }
    }
}

/// The sum of the dot products of all pairs of vectors. Leaves the vectors' sum in `totals`.
#[inline(always)]
fn pairs<V: Lanes>(rows: &[f32], width: usize, totals: &mut [f32]) -> f32 {
    let mut products = V::splat(0.0);
    V::for_spans(
        totals.len(),
        #[inline(always)]
        |span| {
            let mut total = V::splat(0.0);
            for row in rows.chunks_exact(width) {
                let vector = V::load(&row[PULLED_SCALARS..][span.clone()]);
                products = products + total * vector;
                total = total + vector;
            }
            total.store(&mut totals[span]);
        },
    );
    products.sum()
}
