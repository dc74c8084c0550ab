//! Decimal numbers whose lengths are known, read four at a time.
//!
//! Each comes as the bytes that end with it. Nothing leaves the vector registers before all four
//! are done, since a move from there takes as long as a number's arithmetic.

use std::arch::x86_64::*;

use bytemuck::cast;

/// The 32 bytes from `len` on keep the last `len` bytes of a vector.
static LAST_BYTES: [u8; 64] = {
    let mut bytes = [0xff; 64];
    let mut at = 0;
    while at < 32 {
        bytes[at] = 0;
        at += 1;
    }
    bytes
};

/// See [`super::Lanes::separators`].
#[inline]
#[target_feature(enable = "avx2")]
pub fn separators(text: &[u8; 64]) -> u64 {
    let mut bits = 0;
    for (half, bytes) in cast::<_, [__m256i; 2]>(*text).into_iter().enumerate() {
        let capped = _mm256_min_epu8(bytes, _mm256_set1_epi8(b' ' as i8));
        bits |=
            u64::from(_mm256_movemask_epi8(_mm256_cmpeq_epi8(capped, bytes)) as u32) << (32 * half);
    }
    bits
}

/// Each four digits as one number.
#[inline]
#[target_feature(enable = "avx2")]
fn fours(digits: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(10 + (1 << 8)));
    _mm256_madd_epi16(pairs, _mm256_set1_epi32(100 + (1 << 16)))
}

/// In each half: the two numbers of eight digits from `first`, and then those from `second`.
#[inline]
#[target_feature(enable = "avx2")]
fn eights(first: __m256i, second: __m256i) -> __m256i {
    _mm256_madd_epi16(_mm256_packs_epi32(first, second), _mm256_set1_epi32(10_000 + (1 << 16)))
}

/// Nonzero in each byte that is above 9.
#[inline]
#[target_feature(enable = "avx2")]
fn non_digits(digits: __m256i) -> __m256i {
    _mm256_subs_epu8(digits, _mm256_set1_epi8(9))
}

/// See [`super::Lanes::four_integers`].
#[inline]
#[target_feature(enable = "avx2")]
pub fn four_integers(texts: [&[u8; 32]; 4], lens: [usize; 4]) -> Option<[u64; 4]> {
    const HEAD_UNIT: u64 = 10u64.pow(16);
    let splat = |value: u64| _mm256_set1_epi64x(value as i64);
    let mut largest = _mm256_setzero_si256();
    let mut groups = [largest; 4];
    for ((group, text), len) in groups.iter_mut().zip(texts).zip(lens) {
        let kept = cast(*LAST_BYTES[len % 32..].first_chunk::<32>()?);
        let digits = _mm256_sub_epi8(cast(*text), _mm256_set1_epi8(b'0' as i8));
        let digits = _mm256_and_si256(digits, kept);
        largest = _mm256_max_epu8(largest, digits);
        *group = fours(digits);
    }
    let (first, second) = (eights(groups[0], groups[1]), eights(groups[2], groups[3]));
    // The last sixteen digits of each, and those before them.
    let tails = _mm256_permute2x128_si256::<0x31>(first, second);
    let tails = _mm256_add_epi64(
        _mm256_mul_epu32(tails, splat(100_000_000)),
        _mm256_srli_epi64::<32>(tails),
    );
    let heads = _mm256_srli_epi64::<32>(_mm256_permute2x128_si256::<0x20>(first, second));
    // A comparison that holds gives -1.
    let is_tail_large = _mm256_cmpgt_epi64(tails, splat(u64::MAX % HEAD_UNIT));
    let overflows =
        _mm256_cmpgt_epi64(heads, _mm256_add_epi64(splat(u64::MAX / HEAD_UNIT), is_tail_large));
    let faults = _mm256_or_si256(overflows, non_digits(largest));
    let upper = _mm256_slli_epi64::<32>(_mm256_mul_epu32(heads, splat(HEAD_UNIT >> 32)));
    let heads = _mm256_add_epi64(upper, _mm256_mul_epu32(heads, splat(HEAD_UNIT)));
    (_mm256_testz_si256(faults, faults) == 1).then_some(cast(_mm256_add_epi64(heads, tails)))
}

/// See [`super::Lanes::four_floats`]. Each has one lane of 64 bits.
#[inline]
#[target_feature(enable = "avx2")]
pub fn four_floats(texts: [u64; 4]) -> Option<[f32; 4]> {
    let (zero, bytes) = (_mm256_setzero_si256(), |byte: u8| _mm256_set1_epi8(byte as i8));
    // Reversed, so that a subtraction finds the bytes after the number's point.
    let backwards = _mm256_set_epi64x(
        0x0809_0a0b_0c0d_0e0f,
        0x0001_0203_0405_0607,
        0x0809_0a0b_0c0d_0e0f,
        0x0001_0203_0405_0607,
    );
    let text = _mm256_shuffle_epi8(cast(texts), backwards);
    let below_first = |marks| _mm256_andnot_si256(marks, _mm256_add_epi64(marks, bytes(0xff)));
    let own = below_first(_mm256_and_si256(_mm256_cmpeq_epi8(text, bytes(b' ')), bytes(1)));
    let last_own = _mm256_andnot_si256(_mm256_srli_epi64::<8>(own), own);
    let minus = _mm256_and_si256(_mm256_cmpeq_epi8(text, bytes(b'-')), last_own);
    let own = _mm256_andnot_si256(minus, own);
    let points = _mm256_and_si256(_mm256_cmpeq_epi8(text, bytes(b'.')), own);
    let fraction = below_first(_mm256_and_si256(points, bytes(1)));
    let digits = _mm256_and_si256(_mm256_sub_epi8(text, bytes(b'0')), own);
    let digits = _mm256_blendv_epi8(_mm256_srli_epi64::<8>(digits), digits, fraction);
    let has_no_digit = _mm256_cmpeq_epi64(own, points);
    let faults = _mm256_or_si256(non_digits(digits), has_no_digit);

    let groups = fours(_mm256_shuffle_epi8(digits, backwards));
    let low = _mm256_srli_epi64::<32>(groups);
    let whole = _mm256_add_epi64(_mm256_mul_epu32(groups, _mm256_set1_epi64x(10_000)), low);
    let faults = _mm256_or_si256(faults, _mm256_cmpgt_epi64(whole, _mm256_set1_epi64x(1 << 24)));
    // Without a point there are eight places, which wrap around to none.
    let places = _mm256_sad_epu8(_mm256_and_si256(fraction, bytes(1)), zero);
    let powers = _mm256_permutevar8x32_ps(cast([1f32, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7]), places);
    // Both numbers are exact in an `f32`, so their quotient is correctly rounded.
    let values = _mm256_castps_si256(_mm256_div_ps(_mm256_cvtepi32_ps(whole), powers));
    let signs = _mm256_andnot_si256(_mm256_cmpeq_epi64(minus, zero), _mm256_set1_epi64x(1 << 31));
    let evens = _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0);
    let values = _mm256_permutevar8x32_epi32(_mm256_or_si256(values, signs), evens);
    (_mm256_testz_si256(faults, faults) == 1).then_some(cast(_mm256_castsi256_si128(values)))
}
