//! One kernel source, compiled for each instruction set and chosen at run time.
//!
//! Every path has sixteen lanes, adds them in the same order and never fuses a multiply with an
//! add, so all give the same bits.

mod bfloat16;
mod digits;
mod halves;
mod portable;
mod prefetch;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_digits;
#[cfg(target_arch = "x86_64")]
mod x86_quads;

use std::ops::{Add, Div, Mul, Range, Sub};

pub use bfloat16::{Bfloat16, Float, Narrow, Widen, has_bfloat16};
pub use digits::leading_digits;
pub use halves::noise_at;
pub use prefetch::{
    BURST, CACHE_LINE, Intent, ROW_BURST, burst_ahead, distance_for, prefetch, prefetch_for,
    prefetch_span,
};

use crate::error::{Error, Result};

/// A few floats that are computed on together. `f32` is the case of one lane.
pub trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const COUNT: usize;

    fn splat(value: f32) -> Self;
    /// Loads at most `COUNT` values; the remaining lanes are zero.
    fn load(from: &[f32]) -> Self;
    /// Stores at most `COUNT` values.
    fn store(self, to: &mut [f32]);
    /// As `load`, from the bits of float16s.
    #[inline(always)]
    fn load_halves(from: &[u16]) -> Self {
        let mut lanes = [0.0; 16];
        let widen = |(lane, &bits): (&mut f32, &u16)| *lane = half::f16::from_bits(bits).to_f32();
        lanes.iter_mut().zip(from).for_each(widen);
        Self::load(&lanes)
    }
    /// As `store`, with stochastic rounding to float16. `noise` is that of the first lane.
    #[inline(always)]
    fn store_halves(self, to: &mut [u16], noise: u32) {
        let mut lanes = [0.0; 16];
        self.store(&mut lanes);
        for (index, (bits, lane)) in to.iter_mut().zip(lanes).enumerate().take(Self::COUNT) {
            *bits = halves::round_to_half(lane, noise_at(noise, index));
        }
    }
    fn sqrt(self) -> Self;
    /// `self` where it is less, else `other`.
    fn min(self, other: Self) -> Self;
    /// `self` where it is greater, else `other`.
    fn max(self, other: Self) -> Self;
    /// Adds the upper half of the lanes onto the lower half until one lane is left.
    fn sum(self) -> f32;

    /// Sets bit `i` where `keys[i] == key`.
    #[inline(always)]
    fn match_keys(keys: &[u64; 5], key: u64) -> u32 {
        (0..5).fold(0, |mask, i| mask | u32::from(keys[i] == key) << i)
    }

    /// Sets bit `i` where `text[i]` is a space or a control character. Without vectors of bytes this
    /// and the next two would gain nothing, and so they find nothing.
    #[inline(always)]
    fn separators(_text: &[u8; 64]) -> u64 {
        0
    }

    /// The values of the last `lens` bytes of each text, at most twenty. `None` unless those are
    /// all digits, and fit.
    #[inline(always)]
    fn four_integers(_texts: [&[u8; 32]; 4], _lens: [usize; 4]) -> Option<[u64; 4]> {
        None
    }

    /// The numbers such as `-12.345` that follow the last space in each of these little-endian
    /// words, or fill it. `None` if any is something else, or has too many digits to be exact.
    #[inline(always)]
    fn four_floats(_texts: [u64; 4]) -> Option<[f32; 4]> {
        None
    }

    /// The value and number of the digits at the start of `text`. `None` if there are none or if
    /// they overflow, and perhaps if there are more than twenty.
    #[inline(always)]
    fn leading_integer(text: &[u8; 32]) -> Option<(u64, usize)> {
        leading_digits(text).filter(|&(_, len)| len > 0)
    }

    /// The value and length of a short number such as `-12.345` at the start of `text`. It may stop
    /// early, so the caller must check that the number really ends there.
    #[inline(always)]
    fn leading_float(text: &[u8; 32]) -> Option<(f32, usize)> {
        digits::leading_short_float(text)
    }

    /// Calls `body` on `0..len`, at most `COUNT` at a time.
    #[inline(always)]
    fn for_spans(len: usize, mut body: impl FnMut(Range<usize>)) {
        let mut start = 0;
        while start + Self::COUNT <= len {
            body(start..start + Self::COUNT);
            start += Self::COUNT;
        }
        if start < len {
            body(start..len);
        }
    }
}

/// A loop to compile once per instruction set.
///
/// `run`, and every function or closure that it calls with lanes, must be `#[inline(always)]`:
/// code that is not inlined is compiled without the instruction set, and is many times slower.
pub trait Kernel {
    type Output;

    fn run<V: Lanes>(self) -> Self::Output;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Level);

impl Simd {
    /// All that this processor has, the fastest last.
    pub fn available() -> Vec<Self> {
        let levels = [
            Some(Level::Portable),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx2().then_some(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx512().then_some(Level::Avx512),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    pub fn fastest() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Portable))
    }

    /// The one that `BOXPS_SIMD` names, or else the fastest.
    pub fn from_env() -> Result<Self> {
        let available = Self::available();
        let wanted = std::env::var("BOXPS_SIMD").unwrap_or_default();
        let chosen = available.iter().rfind(|simd| wanted.is_empty() || simd.name() == wanted);
        chosen.copied().ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|simd| simd.name()).collect();
            Error::Device(format!(
                "BOXPS_SIMD is '{wanted}', but this processor offers only {}",
                names.join(", ")
            ))
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
        }
    }

    #[allow(unsafe_code)]
    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            Level::Portable => portable::PortableKernel::run_portable(kernel),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: only `available` makes this value, after detecting the features.
            Level::Avx2 => unsafe { x86::X86Kernel::run_avx2(kernel) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Level::Avx512 => unsafe { x86::X86Kernel::run_avx512(kernel) },
        }
    }
}
