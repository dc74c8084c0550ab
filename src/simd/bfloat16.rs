//! Bfloat16: the upper half of a float32's bits.

use bytemuck::{Pod, Zeroable};

use super::{Kernel, Lanes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bfloat16(u16);

impl Bfloat16 {
    /// To the nearest, and from a tie to the even one, as torch rounds.
    #[inline(always)]
    pub fn round(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        // The carry could turn a NaN into infinity or zero.
        Self(if value.is_nan() { 0x7fc0 } else { rounded } as u16)
    }
}

/// Whether the processor multiplies bfloat16s, which torch does and the kernels here do not. All
/// that have AMX have AVX-512 BF16 too.
pub fn has_bfloat16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("bf16");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    false
}

/// A type that a gradient may have. Its sums are float32s in any case.
pub trait Float: Copy {
    fn widen(self) -> f32;
    /// As [`Lanes::load`].
    fn load<V: Lanes>(from: &[Self]) -> V;
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<V: Lanes>(from: &[Self]) -> V {
        V::load(from)
    }
}

impl Float for Bfloat16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn load<V: Lanes>(from: &[Self]) -> V {
        let mut lanes = [0.0; 16];
        for (lane, value) in lanes.iter_mut().zip(from) {
            *lane = value.widen();
        }
        V::load(&lanes)
    }
}

/// Rounds the first slice into the second.
pub struct Narrow<'a>(pub &'a [f32], pub &'a mut [Bfloat16]);

impl Kernel for Narrow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        for (&value, out) in self.0.iter().zip(self.1) {
            *out = Bfloat16::round(value);
        }
    }
}

/// Copies the first slice into the second.
pub struct Widen<'a>(pub &'a [Bfloat16], pub &'a mut [f32]);

impl Kernel for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        for (&value, out) in self.0.iter().zip(self.1) {
            *out = value.widen();
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;
    use crate::simd::Simd;

    #[test]
    fn every_instruction_set_rounds_as_the_half_crate_does() {
        let around_ties =
            |upper: u32| [0, 0x7fff, 0x8000, 0x8001, 0xffff].map(|it| upper << 16 | it);
        let values: Vec<_> = (0..=0xffff).flat_map(around_ties).map(f32::from_bits).collect();
        for simd in Simd::available() {
            let mut rounded = vec![Bfloat16(0); values.len()];
            let mut widened = vec![0.0; values.len()];
            simd.run(Narrow(&values, &mut rounded));
            simd.run(Widen(&rounded, &mut widened));
            for (&value, found) in values.iter().zip(widened) {
                let expected = bf16::from_f32(value).to_f32();
                assert!(found.to_bits() == expected.to_bits() || found.is_nan() && value.is_nan());
            }
        }
    }
}
