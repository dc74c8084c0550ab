//! The rows of one row group, back to back.

use super::ExportFormat;
use crate::error::{Error, Result};
use crate::runtime::Pool;
use crate::runtime::buffer::Buffer;

/// Row 0 belongs to no key, and stays all zeros.
pub const ZERO_ROW: u32 = 0;

/// An index entry keeps one bit for the row group, and its highest value for an absent key.
const MAX_ROWS: usize = (u32::MAX >> 1) as usize;

/// Rows in one task of a decay.
const GRAIN: usize = 64 << 10;

pub struct Arena {
    pub format: ExportFormat,
    row_words: usize,
    /// The pages beyond the rows that have been handed out are untouched, and cost nothing.
    words: Buffer<f32>,
    handed_out: usize,
    /// A free row has the next one's number as its embed_w, so freeing one needs no memory. The
    /// list ends at [`ZERO_ROW`].
    first_free: u32,
}

impl Arena {
    pub fn new(format: ExportFormat) -> Result<Self> {
        let row_words = format.row_words();
        let words = Buffer::zeroed(row_words)?;
        Ok(Self { format, row_words, words, handed_out: 1, first_free: ZERO_ROW })
    }

    /// After this, [`Self::allocate`] can be called that many times.
    pub fn reserve(&mut self, extra: usize) -> Result<()> {
        let rows = self.handed_out.saturating_add(extra);
        if rows > MAX_ROWS {
            return Err(Error::Exhausted(format!(
                "a serving table holds at most {MAX_ROWS} rows; divide it among several tasks"
            )));
        }
        self.words.grow((rows * self.row_words).saturating_sub(self.words.len())).map(drop)
    }

    pub fn allocate(&mut self) -> u32 {
        let row = self.first_free;
        if row == ZERO_ROW {
            self.handed_out += 1;
            return self.handed_out as u32 - 1;
        }
        self.first_free = *self.link(row);
        row
    }

    pub fn free(&mut self, row: u32) {
        *self.link(row) = self.first_free;
        self.first_free = row;
    }

    #[inline(always)]
    pub fn view(&self) -> ArenaView<'_> {
        ArenaView { words: &self.words, row_words: self.row_words }
    }

    #[inline]
    pub fn row_mut(&mut self, row: u32) -> &mut [f32] {
        &mut self.words[row as usize * self.row_words..][..self.row_words]
    }

    pub fn decay(&mut self, rates: &[f64], pool: &Pool) {
        let Self { format, row_words, .. } = *self;
        let words = &mut self.words[row_words..self.handed_out * row_words];
        pool.for_each(words.chunks_mut(GRAIN * row_words), |words| {
            words.chunks_exact_mut(row_words).for_each(|row| format.decay(row, rates));
        });
    }

    fn link(&mut self, row: u32) -> &mut u32 {
        let embed_w = self.format.count_words();
        bytemuck::cast_mut(&mut self.row_mut(row)[embed_w])
    }
}

/// What addressing needs, which a loop can keep in registers.
#[derive(Clone, Copy)]
pub struct ArenaView<'a> {
    words: &'a [f32],
    row_words: usize,
}

impl<'a> ArenaView<'a> {
    #[inline(always)]
    pub fn row(self, row: u32) -> &'a [f32] {
        &self.words[row as usize * self.row_words..][..self.row_words]
    }
}
