//! Which records of a pass a batch has.

use std::ops::Range;

/// The indices of some records, in order.
#[derive(Clone, Copy, Debug)]
pub enum RecordIndices<'a> {
    Range { start: usize, end: usize },
    Listed(&'a [u32]),
}

impl<'a> RecordIndices<'a> {
    pub fn range(Range { start, end }: Range<usize>) -> Self {
        Self::Range { start, end }
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn len(self) -> usize {
        match self {
            Self::Range { start, end } => end - start,
            Self::Listed(records) => records.len(),
        }
    }

    pub fn slice(self, positions: Range<usize>) -> Self {
        match self {
            Self::Range { start, .. } => {
                Self::range(start + positions.start..start + positions.end)
            }
            Self::Listed(records) => Self::Listed(&records[positions]),
        }
    }

    #[inline]
    pub fn get(self, position: usize) -> usize {
        match self {
            Self::Range { start, .. } => start + position,
            Self::Listed(records) => records[position] as usize,
        }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = usize> + use<'a> {
        (0..self.len()).map(move |position| self.get(position))
    }
}
