//! The fast path for `instances`, which nearly always differ only in their values.
//!
//! It matches an object against the bytes of an earlier, valid one, and takes only values that need
//! no decoding. Whatever it does not match is left to the JSON parser.

use std::ops::Range;

const WORD: usize = 8;
const ONES: u64 = u64::MAX / 255;
const HIGH_BITS: u64 = 0x80 * ONES;

/// The bytes that come before one value: a brace or comma, a name, a colon and any spaces.
struct Prefix {
    bytes: Range<usize>,
    /// Its first bytes, and which of those count.
    head: u128,
    mask: u128,
    column: Option<usize>,
}

/// The layout of one object of a body.
#[derive(Default)]
pub struct Template {
    prefixes: Vec<Prefix>,
    /// The bytes after the last value. Empty until the template is complete.
    suffix: Range<usize>,
}

/// A text without its quotes, or a number.
pub struct PlainValue {
    pub column: usize,
    pub bytes: Range<usize>,
    pub has_fraction: bool,
}

impl Template {
    pub fn clear(&mut self) {
        self.prefixes.clear();
        self.suffix = 0..0;
    }

    pub fn len(&self) -> usize {
        self.prefixes.len()
    }

    pub fn add_prefix(&mut self, body: &[u8], bytes: Range<usize>, column: Option<usize>) {
        let known = &body[bytes.clone()][..bytes.len().min(16)];
        let (mut head, mut mask) = ([0; 16], [0; 16]);
        head[..known.len()].copy_from_slice(known);
        mask[..known.len()].fill(0xff);
        let [head, mask] = [head, mask].map(u128::from_le_bytes);
        self.prefixes.push(Prefix { bytes, head, mask, column });
    }

    pub fn complete(&mut self, suffix: Range<usize>) {
        self.suffix = suffix;
    }

    /// If the object at `start` matches, lists its known columns' values and returns its end.
    pub fn scan(&self, body: &[u8], start: usize, values: &mut Vec<PlainValue>) -> Option<usize> {
        values.clear();
        let mut at = start;
        for Prefix { bytes, head, mask, column } in &self.prefixes {
            let rest = body.get(at..)?;
            if u128::from_le_bytes(*rest.first_chunk()?) & mask != *head
                || (bytes.len() > 16 && !rest.starts_with(&body[bytes.clone()]))
            {
                return None;
            }
            at += bytes.len();
            let is_text = *body.get(at)? == b'"';
            let first = at + usize::from(is_text);
            let (end, has_fraction) =
                if is_text { (text_end(body, first)?, false) } else { number_end(body, first)? };
            at = end + usize::from(is_text);
            values.extend(column.map(|column| PlainValue {
                column,
                bytes: first..end,
                has_fraction,
            }));
        }
        let suffix = &body[self.suffix.clone()];
        (!suffix.is_empty() && body[at..].starts_with(suffix)).then_some(at + suffix.len())
    }
}

/// The position of the closing quote, if only ASCII with no escape or control comes before it.
#[inline(always)]
fn text_end(body: &[u8], mut at: usize) -> Option<usize> {
    // Exact up to its lowest set bit, which is all that is used.
    let below = |word: u64, limit: u64| word.wrapping_sub(limit * ONES) & !word;
    loop {
        let word = u64::from_le_bytes(*body.get(at..)?.first_chunk()?);
        let equal = |byte: u8| below(word ^ (u64::from(byte) * ONES), 1);
        let stops = (equal(b'"') | equal(b'\\') | below(word, 0x20) | word) & HIGH_BITS;
        if stops != 0 {
            let end = at + stops.trailing_zeros() as usize / 8;
            return (body[end] == b'"').then_some(end);
        }
        at += WORD;
    }
}

/// Also whether it has a fraction. An exponent will fail to match what must follow.
#[inline(always)]
fn number_end(body: &[u8], at: usize) -> Option<(usize, bool)> {
    let digits_end = |start: usize| {
        let count = body[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(start + count)
    };
    let first = at + usize::from(body[at] == b'-');
    let end = digits_end(first).filter(|&end| end == first + 1 || body[first] != b'0')?;
    match body.get(end) {
        Some(b'.') => Some((digits_end(end + 1)?, true)),
        _ => Some((end, false)),
    }
}
