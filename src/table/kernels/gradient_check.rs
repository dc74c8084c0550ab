//! Keeps gradients that are not finite, or absurdly large, out of the table.

use std::sync::atomic::Ordering;

use crate::error::{Error, Result};
use crate::simd::{Kernel, Lanes};
use crate::table::Table;

/// The largest magnitude that a gradient may have, once scaled. Its square, summed over any number
/// of steps that could really happen, stays finite in an `f32`.
pub const GRADIENT_BOUND: f32 = 1e9;

impl Table {
    /// The position of the first value that, times `scale`, is not within the bound.
    pub fn find_bad_gradient(&self, values: &[f32], scale: f32) -> Option<usize> {
        self.simd().run(FindAbove { values, limit: GRADIENT_BOUND / scale })
    }

    /// NaN if there is one.
    pub fn largest_magnitude(&self, values: &[f32]) -> f32 {
        let parts = self.pool().map(values.chunks(1 << 16), |part| self.simd().run(Largest(part)));
        f32::from_bits(parts.max().unwrap_or(0))
    }

    pub fn count_skipped_push(&self) {
        self.skipped_pushes.fetch_add(1, Ordering::Relaxed);
    }

    /// What to do about such a value: raise, or count the push as skipped and go on.
    pub fn refuse_gradient(&self, value: f32, place: &str) -> Result<()> {
        if self.config.skip_bad_gradients {
            self.count_skipped_push();
            return Ok(());
        }
        Err(Error::Data(format!(
            "the gradient of {place} is {value:e}, but must be finite and within \
             ±{GRADIENT_BOUND:e}; nothing was updated"
        )))
    }
}

struct FindAbove<'a> {
    values: &'a [f32],
    limit: f32,
}

impl Kernel for FindAbove<'_> {
    type Output = Option<usize>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Option<usize> {
        let limit = magnitude(&self.limit);
        if Largest(self.values).run::<V>() <= limit {
            return None;
        }
        self.values.iter().position(|value| magnitude(value) > limit)
    }
}

/// Magnitudes order as their bits do, and a NaN's bits are above infinity's.
#[inline(always)]
fn magnitude(value: &f32) -> u32 {
    value.abs().to_bits()
}

struct Largest<'a>(&'a [f32]);

impl Kernel for Largest<'_> {
    type Output = u32;

    #[inline(always)]
    fn run<V: Lanes>(self) -> u32 {
        let mut largest = 0;
        for value in self.0 {
            largest = largest.max(magnitude(value));
        }
        largest
    }
}
