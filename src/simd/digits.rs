//! Decimal numbers, read eight digits at a time.

const POWERS_OF_TEN: [u64; 8] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000];
const FLOAT_POWERS_OF_TEN: &[f32; 8] = &[1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7];

/// Eight bytes, with each ASCII digit turned into its value.
#[derive(Clone, Copy)]
struct Word(u64);

impl Word {
    #[inline(always)]
    fn new(bytes: &[u8; 8]) -> Self {
        Self(u64::from_le_bytes(*bytes) ^ 0x3030_3030_3030_3030)
    }

    /// Nonzero in the first byte that is not a digit, and zero in all before it.
    #[inline(always)]
    fn non_digits(self) -> u64 {
        (self.0 | self.0.wrapping_add(0x0606_0606_0606_0606)) & 0xf0f0_f0f0_f0f0_f0f0
    }

    /// The value of all eight digits: neighbours merge into pairs, fours, then all eight.
    #[inline(always)]
    fn value(self) -> u64 {
        let pairs = (self.0.wrapping_mul(1 + (10 << 8)) >> 8) & 0x00ff_00ff_00ff_00ff;
        let fours = (pairs.wrapping_mul(1 + (100 << 16)) >> 16) & 0x0000_ffff_0000_ffff;
        fours.wrapping_mul(1 + (10_000 << 32)) >> 32
    }

    /// The value and number of the leading digits, of which there are fewer than eight.
    #[inline(always)]
    fn leading(self) -> (u64, usize) {
        let count = (self.non_digits().trailing_zeros() as usize / 8) & 7;
        // Two shifts, since one by all 64 bits is not defined.
        (Self(self.0 << 8 << (56 - 8 * count)).value(), count)
    }
}

/// The value and number of the digits at the start of `text`; `None` if they overflow, or if the
/// text is too short to be read in whole words.
#[inline(always)]
pub fn leading_digits(text: &[u8]) -> Option<(u64, usize)> {
    let ([first, second, third], []) = text.get(..24)?.as_chunks::<8>() else { return None };
    let finish = |head: u64, third: Word| {
        let (tail, count) = (third.non_digits() != 0).then(|| third.leading())?;
        Some((head.checked_mul(POWERS_OF_TEN[count])?.checked_add(tail)?, 16 + count))
    };
    // Hashed ids nearly always have 19 or 20 digits.
    #[cfg(target_arch = "x86_64")]
    if let Some(head) = super::x86_digits::sixteen_digits(text.first_chunk()?) {
        return finish(head, Word::new(third));
    }
    let first = Word::new(first);
    let second = Word::new(second);
    let third = Word::new(third);
    if first.non_digits() != 0 {
        return Some(first.leading());
    }
    if second.non_digits() != 0 {
        let (tail, count) = second.leading();
        return Some((first.value() * POWERS_OF_TEN[count] + tail, 8 + count));
    }
    finish(first.value() * 100_000_000 + second.value(), third)
}

/// See [`super::Lanes::leading_float`]. It stops after the seventh digit.
#[inline(always)]
pub fn leading_short_float(text: &[u8]) -> Option<(f32, usize)> {
    let sign = usize::from(*text.first()? == b'-');
    let bytes = text.get(sign..)?.first_chunk::<8>()?;
    let word = Word::new(bytes);
    let whole = word.non_digits().trailing_zeros() as usize / 8;
    if whole == 0 || whole == 8 {
        return None;
    }
    let (digits, count, len) = if bytes[whole] == b'.' {
        let before = (1 << (8 * whole)) - 1;
        let (digits, count) =
            Word(word.0 & before | (word.0 >> 8) & !before | 0xff << 56).leading();
        (digits, count, count + 1)
    } else {
        (word.leading().0, whole, whole)
    };
    // Both numbers are exact in an `f32`, so their quotient is correctly rounded.
    let value = digits as i32 as f32 / FLOAT_POWERS_OF_TEN[(count - whole) & 7];
    Some((f32::from_bits(value.to_bits() | (sign as u32) << 31), sign + len))
}
