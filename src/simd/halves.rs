//! Stochastic rounding to float16, one value at a time. The SIMD paths and the GPU give the same bits.
//!
//! A random fraction of float16's spacing is added to the magnitude, which is then rounded toward
//! zero. So the result is right on average, and a value that float16 has stays as it is.

/// The largest float16. Greater magnitudes become this.
pub const MAX_HALF: f32 = 65504.0;
/// Below this, float16's spacing is constant.
pub const MIN_NORMAL_HALF: f32 = 1.0 / (1 << 14) as f32;
pub const EXPONENT_BITS: u32 = 0x7f80_0000;

/// The fraction is the noise's top 13 bits, which are as many as a float32 has beyond a float16.
pub const NOISE_SHIFT: u32 = 19;
/// Turns those bits, times a power of two, into a fraction of the spacing at that power.
pub const NOISE_SCALE: f32 = 1.0 / (1 << 23) as f32;
/// What each weight adds to the noise of the one before it: 2^32 over the golden ratio.
pub const NOISE_STEP: u32 = 0x9e37_79b9;

/// The noise of the weight at `index`, given that of the first.
#[inline(always)]
pub fn noise_at(first: u32, index: usize) -> u32 {
    first.wrapping_add(NOISE_STEP.wrapping_mul(index as u32))
}

/// Returns the float16's bits.
#[inline(always)]
pub fn round_to_half(value: f32, noise: u32) -> u16 {
    let magnitude = value.abs().min(MAX_HALF);
    let power = f32::from_bits(magnitude.to_bits() & EXPONENT_BITS).max(MIN_NORMAL_HALF);
    let raised = magnitude + power * ((noise >> NOISE_SHIFT) as f32 * NOISE_SCALE);
    let truncated = match raised < MIN_NORMAL_HALF {
        true => (raised * (1 << 24) as f32) as u32,
        // The two types' exponents have biases of 127 and 15.
        false => (raised.to_bits() >> 13) - ((127 - 15) << 10),
    };
    (value.to_bits() >> 16 & 0x8000 | truncated) as u16
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::random::draw;
    use crate::simd::{Kernel, Lanes, Simd};

    fn rounded(value: f32, noise: u32) -> f32 {
        f16::from_bits(round_to_half(value, noise)).to_f32()
    }

    #[test]
    fn every_half_stays_as_it_is() {
        for half in (0..=u16::MAX).map(f16::from_bits).filter(|half| half.is_finite()) {
            for noise in [0, 1 << 31, u32::MAX] {
                assert_eq!(round_to_half(half.to_f32(), noise), half.to_bits());
            }
        }
    }

    #[test]
    fn the_mean_over_all_noise_is_the_value() {
        for value in [1.0003f32, -0.333, 1.9999, 0.99999, 6.1e-5, -3.3e-6, 1e-8, 60001.0] {
            let all = (0..1 << 13).map(|noise| f64::from(rounded(value, noise << NOISE_SHIFT)));
            let (low, high) = (all.clone().reduce(f64::min), all.clone().reduce(f64::max));
            let [low, high] = [low, high].map(|end| f16::from_f64(end.unwrap()));
            assert_eq!(low.to_bits().abs_diff(high.to_bits()), 1);
            let error = all.sum::<f64>() / 8192.0 - f64::from(value);
            assert!(error.abs() <= (high.to_f64() - low.to_f64()) / 8192.0, "{value}");
        }
        assert_eq!([rounded(1e30, u32::MAX), rounded(-65519.0, u32::MAX)], [MAX_HALF, -MAX_HALF]);
    }

    struct RoundTrip<'a>(&'a mut [f32], u32);

    impl Kernel for RoundTrip<'_> {
        type Output = ();

        #[inline(always)]
        fn run<V: Lanes>(self) {
            let Self(values, noise) = self;
            let mut halves = vec![0; values.len()];
            V::for_spans(values.len(), |span| {
                let noise = noise_at(noise, span.start);
                V::load(&values[span.clone()]).store_halves(&mut halves[span.clone()], noise);
                V::load_halves(&halves[span.clone()]).store(&mut values[span]);
            });
        }
    }

    #[test]
    fn every_instruction_set_gives_the_same_bits() {
        for (seed, simd) in
            (0..2000).flat_map(|n| Simd::available().into_iter().map(move |s| (n, s)))
        {
            // Exponents from well below float16's range to above it.
            let bits =
                |n| draw(seed, n) as u32 & 0x807f_ffff | (95 + draw(!seed, n) as u32 % 52) << 23;
            let mut values: Vec<_> = (0..seed % 41).map(|n| f32::from_bits(bits(n))).collect();
            let noise = draw(seed, 99) as u32;
            let expected =
                values.iter().enumerate().map(|(at, &value)| rounded(value, noise_at(noise, at)));
            let expected: Vec<_> = expected.map(f32::to_bits).collect();
            simd.run(RoundTrip(&mut values, noise));
            assert_eq!(bytemuck::cast_slice::<_, u32>(&values), expected, "{}", simd.name());
        }
    }
}
