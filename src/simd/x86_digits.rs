//! Decimal numbers, read a vector of digits at a time.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

/// The digits of the largest `u64`.
const MAX_DIGITS: usize = 20;
/// Every power of ten that is exact in an `f32`.
const POWERS_OF_TEN: [f32; 11] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10];
const MAX_WHOLE_DIGITS: usize = 8;

/// A shuffle that moves the digits on both sides of a point to the end, with zeros before them.
const fn aligning(whole: usize, fraction: usize) -> [u8; 16] {
    let mut shuffle = [0x80; 16];
    let count = whole + fraction;
    let mut digit = 0;
    while digit < count && count <= 16 {
        shuffle[16 - count + digit] = (digit + (digit >= whole) as usize) as u8;
        digit += 1;
    }
    shuffle
}

/// By length: for the digits before the last sixteen, and for those.
static INTEGER_SHUFFLES: [[[u8; 16]; 2]; MAX_DIGITS + 1] = {
    let mut table = [[[0; 16]; 2]; MAX_DIGITS + 1];
    let mut len = 0;
    while len <= MAX_DIGITS {
        let head = len.saturating_sub(16);
        table[len] = [aligning(head, 0), aligning(len - head, 0)];
        len += 1;
    }
    table
};

/// By the digits after the point, and before it.
static FLOAT_SHUFFLES: [[[u8; 16]; MAX_WHOLE_DIGITS]; POWERS_OF_TEN.len()] = {
    let mut table = [[[0; 16]; MAX_WHOLE_DIGITS]; POWERS_OF_TEN.len()];
    let mut entry = 0;
    while entry < MAX_WHOLE_DIGITS * POWERS_OF_TEN.len() {
        let fraction = entry / MAX_WHOLE_DIGITS;
        let whole = entry % MAX_WHOLE_DIGITS;
        table[fraction][whole] = aligning(whole + 1, fraction);
        entry += 1;
    }
    table
};

/// Two numbers of eight digits, the first in the low half, as one.
#[inline(always)]
fn join(halves: u64) -> u64 {
    (halves & 0xffff_ffff) * 100_000_000 + (halves >> 32)
}

/// The value of sixteen ASCII digits, or `None` if any byte is something else.
#[inline(always)]
pub fn sixteen_digits(text: &[u8; 16]) -> Option<u64> {
    // SAFETY: SSE2 is part of x86-64, and exactly the sixteen bytes are read.
    let halves = unsafe {
        let digits = _mm_sub_epi8(_mm_loadu_si128(text.as_ptr().cast()), _mm_set1_epi8(b'0' as i8));
        if _mm_movemask_epi8(_mm_adds_epu8(digits, _mm_set1_epi8(127 - 9))) != 0 {
            return None;
        }
        let pairs = _mm_srli_epi16::<8>(_mm_mullo_epi16(digits, _mm_set1_epi16(1 + (10 << 8))));
        let fours = _mm_madd_epi16(pairs, _mm_set1_epi32(100 + (1 << 16)));
        let eights =
            _mm_madd_epi16(_mm_packs_epi32(fours, fours), _mm_set1_epi32(10_000 + (1 << 16)));
        _mm_cvtsi128_si64(eights) as u64
    };
    Some(join(halves))
}

/// See [`super::Lanes::leading_integer`]. No branch depends on the number's length.
///
/// # Safety
///
/// The processor must have AVX2.
#[inline(always)]
pub unsafe fn leading_integer(text: &[u8; 32]) -> Option<(u64, usize)> {
    // SAFETY: the caller vouches for AVX2. The second load begins at most four bytes in.
    let (head, tail, len) = unsafe {
        let zeros = _mm256_set1_epi8(b'0' as i8);
        let digits = _mm256_sub_epi8(_mm256_loadu_si256(text.as_ptr().cast()), zeros);
        let others = _mm256_movemask_epi8(_mm256_adds_epu8(digits, _mm256_set1_epi8(127 - 9)));
        let len = others.trailing_zeros() as usize;
        let shuffle = INTEGER_SHUFFLES.get(len).filter(|_| len > 0)?;
        let last = _mm_loadu_si128(text.as_ptr().add(len.saturating_sub(16)).cast());
        let last = _mm_sub_epi8(last, _mm256_castsi256_si128(zeros));
        let digits = _mm256_shuffle_epi8(
            _mm256_inserti128_si256::<1>(digits, last),
            _mm256_loadu_si256(shuffle.as_ptr().cast()),
        );
        let pairs = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(10 + (1 << 8)));
        let fours = _mm256_madd_epi16(pairs, _mm256_set1_epi32(100 + (1 << 16)));
        let fours =
            _mm_packs_epi32(_mm256_extracti128_si256::<1>(fours), _mm256_castsi256_si128(fours));
        let eights = _mm_madd_epi16(fours, _mm_set1_epi32(10_000 + (1 << 16)));
        (_mm_extract_epi32::<3>(eights) as u32, _mm_cvtsi128_si64(eights) as u64, len)
    };
    Some((u64::from(head).checked_mul(10u64.pow(16))?.checked_add(join(tail))?, len))
}

/// See [`super::Lanes::leading_float`]. It reads only a number that a space follows.
///
/// # Safety
///
/// The processor must have AVX2.
#[inline(always)]
pub unsafe fn leading_float(text: &[u8; 32]) -> Option<(f32, usize)> {
    let sign = usize::from(text[0] == b'-');
    // SAFETY: the caller vouches for AVX2. The second load begins at most one byte in.
    let (halves, fraction, len) = unsafe {
        // The next number waits for the length alone, so that is found in the fewest steps.
        let first = _mm_loadu_si128(text.as_ptr().cast());
        let len =
            _mm_movemask_epi8(_mm_cmpeq_epi8(first, _mm_set1_epi8(b' ' as i8))).trailing_zeros();
        let loaded = _mm_loadu_si128(text.as_ptr().add(sign).cast());
        let digits = _mm_sub_epi8(loaded, _mm_set1_epi8(b'0' as i8));
        let others = _mm_movemask_epi8(_mm_adds_epu8(digits, _mm_set1_epi8(127 - 9))) as u32;
        let points = _mm_movemask_epi8(_mm_cmpeq_epi8(loaded, _mm_set1_epi8(b'.' as i8))) as u32;
        let point = others & others.wrapping_neg() & points;
        let whole = others.trailing_zeros();
        let end = (others ^ point).trailing_zeros();
        if end + (sign as u32) < len {
            return None;
        }
        let fraction = (end - whole).saturating_sub(1) as usize;
        let shuffle = FLOAT_SHUFFLES.get(fraction)?.get((whole as usize).wrapping_sub(1))?;
        let digits = _mm_shuffle_epi8(digits, _mm_loadu_si128(shuffle.as_ptr().cast()));
        let pairs = _mm_maddubs_epi16(digits, _mm_set1_epi16(10 + (1 << 8)));
        let fours = _mm_madd_epi16(pairs, _mm_set1_epi32(100 + (1 << 16)));
        let eights =
            _mm_madd_epi16(_mm_packs_epi32(fours, fours), _mm_set1_epi32(10_000 + (1 << 16)));
        (_mm_cvtsi128_si64(eights) as u64, fraction, len as usize)
    };
    // Up to here both numbers are exact in an `f32`, so their quotient is correctly rounded.
    let digits = Some(halves.rotate_left(32)).filter(|&digits| digits <= 1 << 24)?;
    let value = digits as i32 as f32 / POWERS_OF_TEN[fraction];
    Some((f32::from_bits(value.to_bits() | (sign as u32) << 31), len))
}
