//! The fast path through MultiSlot text: plain numbers, each followed by one space.
//!
//! These loops stop at anything else, and where a list would have to grow. With no call in them,
//! all their state stays in registers. The general parser goes on from where they stop.

use std::mem::take;

use crate::input::records::chunk::ChunkColumn;
use crate::simd::{Kernel, Lanes};

/// The number that `read` finds at the start of `text`, and what follows its space.
#[inline(always)]
fn number_and_space<T>(
    text: &[u8],
    read: impl FnOnce(&[u8; 32]) -> Option<(T, usize)>,
) -> Option<(T, &[u8])> {
    let window = text.first_chunk()?;
    let (value, len) = read(window)?;
    (window.get(len) == Some(&b' ')).then(|| (value, &text[len + 1..]))
}

/// Parses up to `slots` key slots. Returns how many it parsed, and the remaining text.
pub struct PlainKeys<'a, 'b> {
    pub text: &'a [u8],
    pub slots: usize,
    pub drops_padding: bool,
    pub keys: &'b mut ChunkColumn<u64>,
}

impl<'a> Kernel for PlainKeys<'a, '_> {
    type Output = (usize, &'a [u8]);

    #[inline(always)]
    fn run<V: Lanes>(self) -> Self::Output {
        let Self { mut text, slots, drops_padding, keys } = self;
        let (mut values, mut ends) = (take(&mut keys.values), take(&mut keys.ends));
        let first = ends.len();
        'slots: while ends.len() < first + slots && ends.len() != ends.capacity() {
            let (count, mut rest) = match *text {
                [ones @ b'0'..=b'9', b' ', ref rest @ ..] => (ones - b'0', rest),
                [tens @ b'0'..=b'9', ones @ b'0'..=b'9', b' ', ref rest @ ..] => {
                    (10 * (tens - b'0') + (ones - b'0'), rest)
                }
                _ => break,
            };
            for _ in 0..count {
                #[allow(clippy::redundant_closure, reason = "only a closure is sure to be inlined")]
                let found = number_and_space(
                    rest,
                    #[inline(always)]
                    |text| V::leading_integer(text),
                );
                let Some((key, after)) = found.filter(|_| values.len() != values.capacity()) else {
                    values.truncate(ends.last().map_or(0, |&end| end as usize));
                    break 'slots;
                };
                if key != 0 || !drops_padding {
                    values.push(key);
                }
                rest = after;
            }
            ends.push(values.len() as u32);
            text = rest;
        }
        let done = ends.len() - first;
        *keys = ChunkColumn { values, ends };
        (done, text)
    }
}

/// Parses up to `count` floats. Returns how many it parsed, and the remaining text.
pub struct PlainFloats<'a, 'b> {
    pub text: &'a [u8],
    pub count: usize,
    pub floats: &'b mut Vec<f32>,
}

impl<'a> Kernel for PlainFloats<'a, '_> {
    type Output = (usize, &'a [u8]);

    #[inline(always)]
    fn run<V: Lanes>(self) -> Self::Output {
        let Self { mut text, count, floats } = self;
        let first = floats.len();
        let mut values = take(floats);
        while values.len() < first + count && values.len() != values.capacity() {
            #[allow(clippy::redundant_closure, reason = "only a closure is sure to be inlined")]
            let found = number_and_space(
                text,
                #[inline(always)]
                |text| V::leading_float(text),
            );
            let Some((value, after)) = found else { break };
            values.push(value);
            text = after;
        }
        *floats = values;
        (floats.len() - first, text)
    }
}
