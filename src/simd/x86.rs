//! Lanes for AVX2 and AVX-512.
//!
//! The two types are private and reach a kernel only through `run_avx2` and `run_avx512`. That is
//! what "the features are present" means in the safety comments below.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::halves::{
    EXPONENT_BITS, MAX_HALF, MIN_NORMAL_HALF, NOISE_SCALE, NOISE_SHIFT, NOISE_STEP,
};
use super::{Kernel, Lanes, x86_digits, x86_quads};

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512bw")
}

/// Methods, and not functions, since the compiler puts a method's code with that of its type. So
/// kernels are optimized in parallel, and an edit of one does not rebuild all.
pub(super) trait X86Kernel: Kernel + Sized {
    /// # Safety
    ///
    /// [`has_avx2`] must hold.
    #[target_feature(enable = "avx2,bmi1,bmi2,f16c")]
    unsafe fn run_avx2(self) -> Self::Output {
        self.run::<Avx2>()
    }

    /// # Safety
    ///
    /// [`has_avx512`] must hold.
    #[target_feature(enable = "avx2,bmi1,bmi2,f16c,avx512f,avx512dq,avx512vl,avx512bw")]
    unsafe fn run_avx512(self) -> Self::Output {
        self.run::<Avx512>()
    }
}

impl<K: Kernel> X86Kernel for K {}

/// What each lane adds to the first one's noise.
const LANE_NOISE: [u32; 16] = {
    let mut noise = [0; 16];
    let mut lane = 0;
    while lane < 16 {
        noise[lane] = NOISE_STEP.wrapping_mul(lane as u32);
        lane += 1;
    }
    noise
};

#[derive(Clone, Copy)]
struct Avx2(__m256, __m256);

#[derive(Clone, Copy)]
struct Avx512(__m512);

macro_rules! operators {
    ($($name:ident $method:ident $narrow:ident $wide:ident),+) => {$(
        impl $name for Avx2 {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: the features are present.
                unsafe { Self($narrow(self.0, other.0), $narrow(self.1, other.1)) }
            }
        }

        impl $name for Avx512 {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: the features are present.
                unsafe { Self($wide(self.0, other.0)) }
            }
        }
    )+};
}
operators!(
    Add add _mm256_add_ps _mm512_add_ps,
    Sub sub _mm256_sub_ps _mm512_sub_ps,
    Mul mul _mm256_mul_ps _mm512_mul_ps,
    Div div _mm256_div_ps _mm512_div_ps
);

macro_rules! number_readers {
    () => {
        #[inline(always)]
        fn separators(text: &[u8; 64]) -> u64 {
            // SAFETY: the features are present.
            unsafe { x86_quads::separators(text) }
        }

        #[inline(always)]
        fn four_integers(texts: [&[u8; 32]; 4], lens: [usize; 4]) -> Option<[u64; 4]> {
            // SAFETY: the features are present.
            unsafe { x86_quads::four_integers(texts, lens) }
        }

        #[inline(always)]
        fn four_floats(texts: [u64; 4]) -> Option<[f32; 4]> {
            // SAFETY: the features are present.
            unsafe { x86_quads::four_floats(texts) }
        }

        #[inline(always)]
        fn leading_integer(text: &[u8; 32]) -> Option<(u64, usize)> {
            // SAFETY: the features are present.
            unsafe { x86_digits::leading_integer(text) }
        }

        #[inline(always)]
        fn leading_float(text: &[u8; 32]) -> Option<(f32, usize)> {
            // SAFETY: the features are present.
            unsafe { x86_digits::leading_float(text) }
        }
    };
}

impl Avx2 {
    #[inline(always)]
    fn first_lanes(len: usize) -> __m256i {
        // SAFETY: the features are present.
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_cmpgt_epi32(_mm256_set1_epi32(len as i32), lanes)
        }
    }

    #[inline(always)]
    fn load_eight(from: &[f32]) -> __m256 {
        // SAFETY: the features are present, and no lane beyond the slice is read.
        unsafe {
            match from.len() {
                0 => _mm256_setzero_ps(),
                8.. => _mm256_loadu_ps(from.as_ptr()),
                len => _mm256_maskload_ps(from.as_ptr(), Self::first_lanes(len)),
            }
        }
    }

    #[inline(always)]
    fn store_eight(eight: __m256, to: &mut [f32]) {
        // SAFETY: the features are present, and no lane beyond the slice is written.
        unsafe {
            match to.len() {
                0 => {}
                8.. => _mm256_storeu_ps(to.as_mut_ptr(), eight),
                len => _mm256_maskstore_ps(to.as_mut_ptr(), Self::first_lanes(len), eight),
            }
        }
    }

    #[inline(always)]
    fn load_eight_halves(from: &[u16]) -> __m256 {
        let mut padded = [0; 8];
        let halves = from.first_chunk().unwrap_or_else(|| {
            padded[..from.len()].copy_from_slice(from);
            &padded
        });
        // SAFETY: the features are present.
        unsafe { _mm256_cvtph_ps(bytemuck::cast::<[u16; 8], _>(*halves)) }
    }

    /// The steps are those of `round_to_half`.
    #[inline(always)]
    fn store_eight_halves(eight: __m256, to: &mut [u16], noise: u32, lane_noise: [u32; 8]) {
        // SAFETY: the features are present.
        let halves: [u16; 8] = bytemuck::cast(unsafe {
            let noise =
                _mm256_add_epi32(_mm256_set1_epi32(noise as i32), bytemuck::cast(lane_noise));
            let fraction = _mm256_cvtepi32_ps(_mm256_srli_epi32::<{ NOISE_SHIFT as i32 }>(noise));
            let fraction = _mm256_mul_ps(fraction, _mm256_set1_ps(NOISE_SCALE));
            let sign = _mm256_and_ps(eight, _mm256_set1_ps(-0.0));
            let magnitude = _mm256_min_ps(_mm256_xor_ps(eight, sign), _mm256_set1_ps(MAX_HALF));
            let power = _mm256_and_ps(magnitude, _mm256_set1_ps(f32::from_bits(EXPONENT_BITS)));
            let power = _mm256_max_ps(power, _mm256_set1_ps(MIN_NORMAL_HALF));
            let raised = _mm256_add_ps(magnitude, _mm256_mul_ps(power, fraction));
            _mm256_cvtps_ph::<_MM_FROUND_TO_ZERO>(_mm256_or_ps(raised, sign))
        });
        match to.first_chunk_mut() {
            Some(to) => *to = halves,
            None => to.copy_from_slice(&halves[..to.len()]),
        }
    }
}

impl Lanes for Avx2 {
    const COUNT: usize = 16;

    number_readers!();

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
    }

    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        let (low, high) = from.split_at(from.len().min(8));
        Self(Self::load_eight(low), Self::load_eight(high))
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        let (low, high) = to.split_at_mut(to.len().min(8));
        Self::store_eight(self.0, low);
        Self::store_eight(self.1, high);
    }

    #[inline(always)]
    fn load_halves(from: &[u16]) -> Self {
        let (low, high) = from.split_at(from.len().min(8));
        Self(Self::load_eight_halves(low), Self::load_eight_halves(high))
    }

    #[inline(always)]
    fn store_halves(self, to: &mut [u16], noise: u32) {
        let (low, high) = to.split_at_mut(to.len().min(8));
        let [low_noise, high_noise] = bytemuck::cast(LANE_NOISE);
        Self::store_eight_halves(self.0, low, noise, low_noise);
        Self::store_eight_halves(self.1, high, noise, high_noise);
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm256_sqrt_ps(self.0), _mm256_sqrt_ps(self.1)) }
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm256_min_ps(self.0, other.0), _mm256_min_ps(self.1, other.1)) }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm256_max_ps(self.0, other.0), _mm256_max_ps(self.1, other.1)) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: the features are present.
        unsafe {
            let eight = _mm256_add_ps(self.0, self.1);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn match_keys(keys: &[u64; 5], key: u64) -> u32 {
        // SAFETY: the features are present, and four of the five keys are read.
        let first_four = unsafe {
            let loaded = _mm256_loadu_si256(keys.as_ptr().cast());
            let equal = _mm256_cmpeq_epi64(loaded, _mm256_set1_epi64x(key as i64));
            _mm256_movemask_pd(_mm256_castsi256_pd(equal))
        };
        first_four as u32 | u32::from(keys[4] == key) << 4
    }
}

impl Lanes for Avx512 {
    const COUNT: usize = 16;

    number_readers!();

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        // SAFETY: the features are present, and no lane beyond the slice is read.
        unsafe {
            Self(match from.len() {
                16.. => _mm512_loadu_ps(from.as_ptr()),
                // A masked load cannot take its value from a store that is still in flight.
                8 => _mm512_zextps256_ps512(_mm256_loadu_ps(from.as_ptr())),
                len => _mm512_maskz_loadu_ps((1 << len) - 1, from.as_ptr()),
            })
        }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        // SAFETY: the features are present, and no lane beyond the slice is written.
        unsafe {
            match to.len() {
                16.. => _mm512_storeu_ps(to.as_mut_ptr(), self.0),
                8 => _mm256_storeu_ps(to.as_mut_ptr(), _mm512_castps512_ps256(self.0)),
                len => _mm512_mask_storeu_ps(to.as_mut_ptr(), (1 << len) - 1, self.0),
            }
        }
    }

    #[inline(always)]
    fn load_halves(from: &[u16]) -> Self {
        // SAFETY: the features are present, and no lane beyond the slice is read.
        unsafe {
            Self(_mm512_cvtph_ps(match from.len() {
                16.. => _mm256_loadu_si256(from.as_ptr().cast()),
                len => _mm256_maskz_loadu_epi16((1 << len) - 1, from.as_ptr().cast()),
            }))
        }
    }

    /// The steps are those of `round_to_half`.
    #[inline(always)]
    fn store_halves(self, to: &mut [u16], noise: u32) {
        // SAFETY: the features are present, and no lane beyond the slice is written.
        unsafe {
            let noise =
                _mm512_add_epi32(_mm512_set1_epi32(noise as i32), bytemuck::cast(LANE_NOISE));
            let fraction = _mm512_cvtepi32_ps(_mm512_srli_epi32::<NOISE_SHIFT>(noise));
            let fraction = _mm512_mul_ps(fraction, _mm512_set1_ps(NOISE_SCALE));
            let sign = _mm512_and_ps(self.0, _mm512_set1_ps(-0.0));
            let magnitude = _mm512_min_ps(_mm512_abs_ps(self.0), _mm512_set1_ps(MAX_HALF));
            let power = _mm512_and_ps(magnitude, _mm512_set1_ps(f32::from_bits(EXPONENT_BITS)));
            let power = _mm512_max_ps(power, _mm512_set1_ps(MIN_NORMAL_HALF));
            let raised = _mm512_add_ps(magnitude, _mm512_mul_ps(power, fraction));
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_ZERO>(_mm512_or_ps(raised, sign));
            match to.len() {
                16.. => _mm256_storeu_si256(to.as_mut_ptr().cast(), halves),
                len => _mm256_mask_storeu_epi16(to.as_mut_ptr().cast(), (1 << len) - 1, halves),
            }
        }
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm512_sqrt_ps(self.0)) }
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm512_min_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        // SAFETY: the features are present.
        unsafe { Self(_mm512_max_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: the features are present.
        unsafe { Avx2(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0)).sum() }
    }

    #[inline(always)]
    fn match_keys(keys: &[u64; 5], key: u64) -> u32 {
        // SAFETY: the features are present, and the mask reads only the five keys.
        unsafe {
            let loaded = _mm512_maskz_loadu_epi64(0b1_1111, keys.as_ptr().cast());
            _mm512_mask_cmpeq_epi64_mask(0b1_1111, loaded, _mm512_set1_epi64(key as i64)).into()
        }
    }
}
