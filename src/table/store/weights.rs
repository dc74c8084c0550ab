//! A vector's weights, as float32 whichever type stores them, and their initial values.

use std::ops::Range;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::layout::Layout;
use crate::random;
use crate::simd::Lanes;

/// `vector` is always a row's whole vector, and `span` counts weights.
impl Layout {
    #[inline(always)]
    pub(in crate::table) fn load_weights<V: Lanes>(self, vector: &[f32], span: Range<usize>) -> V {
        match self.is_half() {
            true => V::load_halves(&bytemuck::cast_slice(vector)[span]),
            false => V::load(&vector[span]),
        }
    }

    #[inline]
    pub(in crate::table) fn append_weights(
        self,
        vector: &[f32],
        span: Range<usize>,
        out: &mut Vec<f32>,
    ) {
        if !self.is_half() {
            return out.extend_from_slice(&vector[span]);
        }
        let start = out.len();
        out.resize(start + span.len(), 0.0);
        let bits: &[u16] = &bytemuck::cast_slice(vector)[span];
        bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut out[start..]);
    }

    /// It rounds to nearest, and the values must be within the type's range.
    #[inline]
    pub(in crate::table) fn set_weights(
        self,
        vector: &mut [f32],
        span: Range<usize>,
        values: &[f32],
    ) {
        if !self.is_half() {
            return vector[span].copy_from_slice(values);
        }
        let bits: &mut [u16] = &mut bytemuck::cast_slice_mut(vector)[span];
        bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
    }
}

/// Draws the weights that vectors start with: uniform within `±range`, and rounded as stored.
pub struct InitialWeights {
    range: f32,
    weights: Vec<f32>,
    /// Empty for float32.
    halves: Vec<f16>,
}

impl InitialWeights {
    pub fn new(layout: Layout, range: f32) -> Self {
        let halves = vec![f16::ZERO; if layout.is_half() { layout.width() } else { 0 }];
        Self { range, weights: vec![0.0; layout.width()], halves }
    }

    /// `seed` is the row's.
    #[inline(always)]
    pub fn draw(&mut self, seed: u32) -> &[f32] {
        let Self { range, weights, halves } = self;
        let range = *range;
        let seed = random::mix(seed.into());
        for (first, weights) in (0..).step_by(8).zip(weights.chunks_mut(8)) {
            // A loop of this fixed length becomes vector instructions, even for a narrow row.
            let mut drawn = [0.0; 8];
            for (index, weight) in (first..).zip(&mut drawn) {
                let uniform = (random::draw(seed, index) >> 40) as i32 as f32 / (1 << 23) as f32;
                *weight = uniform * range - range;
            }
            match weights.first_chunk_mut() {
                Some(weights) => *weights = drawn,
                None => weights.copy_from_slice(&drawn[..weights.len()]),
            }
        }
        if !halves.is_empty() {
            halves.convert_from_f32_slice(weights);
            halves.convert_to_f32_slice(weights);
        }
        weights
    }
}
