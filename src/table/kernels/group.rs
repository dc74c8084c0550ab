//! Cuts a push into groups of occurrences that share no row with another group.
//!
//! One thread takes a whole group and adds it up in input order. So its sums fit the cache, and
//! no result depends on the number of threads.

use super::bins::Bins;
use crate::simd::{CACHE_LINE, Intent, prefetch_for};
use crate::table::Table;

/// Occurrences to aim for in a group.
pub const GROUP_SIZE: usize = 2048;
pub const MAX_GROUPS: usize = 256;

/// A group's rows lie in few stripes of the table, so that they share entries of the page tables.
/// Fewer still would put too many frequent rows, which came first, into one group.
const STRIPES_PER_GROUP: usize = 16;
/// Four neighbouring rows share cache lines, so they go to the same thread.
const MIN_STRIPE: usize = 4;

/// One use of a row. `source` numbers its gradient.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub row: u32,
    pub source: u32,
}

impl Occurrence {
    /// In a step with admission, this bit of `source` says that the occurrence creates its key.
    pub const ADMITS: u32 = 1 << 31;
}

/// The occurrences of one step.
#[derive(Default)]
pub struct RowGroups(Bins<Occurrence>);

/// What one task adds occurrences to.
pub struct GroupWriter<'a> {
    lists: &'a mut [Vec<Occurrence>],
    /// A stripe is 2^`stripe_bits` neighbouring rows, which are all in one group.
    stripe_bits: u32,
}

impl RowGroups {
    /// Starts a step. Each writer must be given one stretch of its occurrences, in order.
    pub fn writers(
        &mut self,
        table: &Table,
        tasks: usize,
        occurrences: usize,
    ) -> impl Iterator<Item = GroupWriter<'_>> {
        let groups = (occurrences / GROUP_SIZE).clamp(1, MAX_GROUPS);
        let stripe = table.store.row_limit() as usize / (groups * STRIPES_PER_GROUP);
        let stripe_bits = stripe.max(MIN_STRIPE).ilog2();
        self.0.reset(tasks, groups).map(move |lists| GroupWriter { lists, stripe_bits })
    }

    pub(in crate::table) fn count(&self) -> usize {
        self.0.bin_count()
    }

    /// One group's occurrences, as each writer added them.
    pub(in crate::table) fn lists(&self, group: usize) -> Vec<&[Occurrence]> {
        self.0.bin(group).collect()
    }
}

impl GroupWriter<'_> {
    #[inline(always)]
    pub fn add(&mut self, occurrence: Occurrence) {
        let hash = (occurrence.row >> self.stripe_bits).wrapping_mul(0x9e37_79b1);
        let list = &mut self.lists[((u64::from(hash) * self.lists.len() as u64) >> 32) as usize];
        // There are more lists than the processor can follow by itself.
        prefetch_for(Intent::Write, list.as_ptr_range().end.wrapping_byte_add(2 * CACHE_LINE));
        list.push(occurrence);
    }
}
