//! The fastest path through MultiSlot text: runs of slots with one key, and of short floats.
//!
//! It finds each next number in a bitmap of the text's separators, so no number waits for the parse
//! of the one before, and it converts four at a time. It stops before any four that are not plain.

use crate::input::records::chunk::ChunkColumn;
use crate::simd::{Kernel, Lanes};

/// Sets a bit in `bitmap` for each byte of `text` that ends a number.
pub struct FindSeparators<'a> {
    pub text: &'a [u8],
    pub bitmap: &'a mut Vec<u8>,
}

impl Kernel for FindSeparators<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let blocks = self.text.as_chunks().0;
        self.bitmap.resize(8 * blocks.len(), 0);
        for (bits, block) in self.bitmap.as_chunks_mut().0.iter_mut().zip(blocks) {
            *bits = V::separators(block).to_le_bytes();
        }
    }
}

/// The bytes that a window has before its first number, for the loads that end with that.
const BEHIND: usize = 32;
/// Enough that no lengths from the bitmap can lead beyond it, so that nothing else is checked.
const WINDOW: usize = BEHIND + 4 * 64;

type Window = [u8; WINDOW];

/// A chunk's text, with the result of [`FindSeparators`].
#[derive(Clone, Copy)]
pub struct IndexedText<'a, 'b> {
    pub bytes: &'a [u8],
    pub bitmap: &'b [u8],
}

impl IndexedText<'_, '_> {
    /// The separators among at least 57 bytes.
    #[inline(always)]
    fn separators_from(self, at: usize) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bitmap.get(at / 8..)?.first_chunk()?) >> (at % 8))
    }

    /// Appends what `four` gives, until it fails or has given `count`. It is given the text's place
    /// and how many are still wanted, and also returns where in the window its last number ends.
    #[inline(always)]
    fn append<T: Copy + Default>(
        self,
        mut at: usize,
        count: usize,
        values: &mut Vec<T>,
        four: impl Fn(&Window, usize, usize) -> Option<([T; 4], usize)>,
    ) -> (usize, usize) {
        let first = values.len();
        values.resize(first + count.next_multiple_of(4), T::default());
        let mut done = 0;
        for quad in values[first..].as_chunks_mut().0 {
            let window = self.bytes.get(at.wrapping_sub(BEHIND)..).and_then(<[_]>::first_chunk);
            let Some(window) = window else { break };
            let Some((found, end)) = four(window, at, count - done) else { break };
            let next = window[BEHIND + end];
            if next != b' ' && next != b'\n' && next != b'\r' {
                break;
            }
            (*quad, done, at) = (found, count.min(done + 4), at + end);
            if next != b' ' {
                break;
            }
            at += 1;
        }
        values.truncate(first + done);
        (done, at)
    }
}

/// Appends up to `count` slots of one key. Returns how many, and where they end.
pub struct SingleKeys<'a> {
    pub text: IndexedText<'a, 'a>,
    pub at: usize,
    pub count: usize,
    pub drops_padding: bool,
    pub keys: &'a mut ChunkColumn<u64>,
}

impl Kernel for SingleKeys<'_> {
    type Output = (usize, usize);

    #[inline(always)]
    fn run<V: Lanes>(self) -> Self::Output {
        let Self { text, at, count, drops_padding, keys: ChunkColumn { values, ends } } = self;
        let first = values.len();
        let (done, end) = text.append(
            at,
            count,
            values,
            #[inline(always)]
            |window, at, wanted| {
                let (mut ends, mut lens) = ([0; 4], [0; 4]);
                let (mut bits, mut first_bit, mut start) = (0, 0, 0);
                for place in 0..4 {
                    if place > 0 && place == wanted {
                        break;
                    }
                    // Two slots fit in a word, and each has two separators.
                    if place % 2 == 0 {
                        (bits, first_bit) = (text.separators_from(at + start)?, start);
                    }
                    bits &= bits.wrapping_sub(1);
                    ends[place] = first_bit + bits.trailing_zeros() as usize;
                    bits &= bits.wrapping_sub(1);
                    lens[place] = ends[place].wrapping_sub(start + 2);
                    let count = &window[BEHIND + start - 1..][..3];
                    let is_single = count[1..] == *b"1 " && (place == 0 || count[0] == b' ');
                    if !is_single || !(1..=20).contains(&lens[place]) {
                        return None;
                    }
                    start = ends[place] + 1;
                }
                let text = |place: usize| window[..BEHIND + ends[place]].last_chunk();
                Some((V::four_integers([text(0)?, text(1)?, text(2)?, text(3)?], lens)?, start - 1))
            },
        );
        if drops_padding && values[first..].iter().fold(false, |any, &key| any | (key == 0)) {
            let mut kept = first;
            for at in first..values.len() {
                values[kept] = values[at];
                kept += usize::from(values[at] != 0);
                ends.push(kept as u32);
            }
            values.truncate(kept);
        } else {
            ends.extend(first as u32 + 1..values.len() as u32 + 1);
        }
        (done, end)
    }
}

/// Appends up to `count` numbers of up to eight characters. Returns as [`SingleKeys`].
pub struct ShortFloats<'a> {
    pub text: IndexedText<'a, 'a>,
    pub at: usize,
    pub count: usize,
    pub floats: &'a mut Vec<f32>,
}

impl Kernel for ShortFloats<'_> {
    type Output = (usize, usize);

    #[inline(always)]
    fn run<V: Lanes>(self) -> Self::Output {
        let Self { text, at, count, floats } = self;
        text.append(
            at,
            count,
            floats,
            #[inline(always)]
            |window, at, wanted| {
                let mut bits = text.separators_from(at)?;
                let mut texts = [u64::from_le_bytes(*b"00000000"); 4];
                let mut start = 0;
                for (place, word) in texts.iter_mut().enumerate() {
                    if place > 0 && place == wanted {
                        break;
                    }
                    let end = bits.trailing_zeros() as usize;
                    bits &= bits.wrapping_sub(1);
                    if window[BEHIND + start - 1] != b' ' || end.wrapping_sub(start) > 8 {
                        return None;
                    }
                    *word = u64::from_le_bytes(*window[..BEHIND + end].last_chunk()?);
                    start = end + 1;
                }
                Some((V::four_floats(texts)?, start - 1))
            },
        )
    }
}
