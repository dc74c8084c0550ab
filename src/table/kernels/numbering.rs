//! Numbers the distinct rows among some occurrences, in the order in which they first occur.

use std::hint::select_unpredictable;

/// Its memory is reused from one set of occurrences to the next.
#[derive(Default)]
pub(super) struct DistinctRows {
    /// An open-addressed map from a row to its place in `rows`, or 0.
    lookup: Vec<u32>,
    /// The distinct rows, from place 1 on.
    rows: Vec<u32>,
    count: usize,
}

/// A [`DistinctRows`] that is being filled, in a form that a loop can keep in registers.
pub(super) struct Numbering<'a> {
    lookup: &'a mut [u32],
    rows: &'a mut [u32],
    shift: u32,
    count: u32,
}

impl DistinctRows {
    /// Forgets all rows. `fill` may then number up to that many occurrences.
    #[inline(always)]
    pub fn refill(&mut self, occurrences: usize, fill: impl FnOnce(&mut Numbering<'_>)) {
        let entries = (4 * occurrences).next_power_of_two().clamp(2, 1 << 32);
        self.lookup.clear();
        self.lookup.resize(entries, 0);
        self.rows.resize(self.rows.len().max(occurrences + 1), 0);
        let (lookup, rows) = (&mut self.lookup[..entries], &mut *self.rows);
        let mut numbering = Numbering { lookup, rows, shift: 64 - entries.ilog2(), count: 0 };
        fill(&mut numbering);
        self.count = numbering.count as usize;
    }

    #[inline(always)]
    pub fn rows(&self) -> &[u32] {
        &self.rows[1..=self.count]
    }

    pub fn capacity(&self) -> usize {
        self.rows.capacity()
    }

    /// Drops the other rows, and returns the new number of each that stays.
    pub fn retain(&mut self, is_kept: &[bool]) -> Vec<u32> {
        let mut new_numbers = Vec::with_capacity(is_kept.len());
        self.count = 0;
        for (number, &is_kept) in is_kept.iter().enumerate() {
            new_numbers.push(self.count as u32);
            self.rows[1 + self.count] = self.rows[1 + number];
            self.count += usize::from(is_kept);
        }
        new_numbers
    }
}

impl Numbering<'_> {
    /// From 0.
    #[inline(always)]
    pub fn number(&mut self, row: u32) -> u32 {
        let mask = self.lookup.len() - 1;
        let mut entry = (u64::from(row).wrapping_mul(0xd6e8_feb8_6659_fd93) >> self.shift) as usize;
        let mut place = self.lookup[entry];
        // Whether a row is new cannot be predicted, so that must not be a branch of its own.
        while place.min(self.rows[place as usize] ^ row) != 0 {
            entry = (entry + 1) & mask;
            place = self.lookup[entry];
        }
        self.count += u32::from(place == 0);
        let place = select_unpredictable(place == 0, self.count, place);
        (self.lookup[entry], self.rows[place as usize]) = (place, row);
        place - 1
    }
}
