//! Cuts a push into groups of occurrences that share no row with another group.
//!
//! One thread takes a whole group and adds it up in input order. So its sums fit the cache, and
//! no result depends on the number of threads.

use super::{Bins, Table};
use crate::simd::{CACHE_LINE, Intent, prefetch_for};

/// Occurrences to aim for in a group.
pub(super) const GROUP_SIZE: usize = 2048;
pub(super) const MAX_GROUPS: usize = 256;

/// A group's rows lie in few stripes of the table, so that they share entries of the page tables.
/// Fewer still would put too many frequent rows, which came first, into one group.
const STRIPES_PER_GROUP: usize = 16;
/// Four neighbouring rows share cache lines, so they go to the same thread.
const LEAST_STRIPE: usize = 4;

/// One use of a row. `source` numbers its gradient.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub row: u32,
    pub source: u32,
}

/// The occurrences of one step.
#[derive(Default)]
pub struct RowGroups(pub(super) Bins<Occurrence>);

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
        let stripe_bits = stripe.max(LEAST_STRIPE).ilog2();
        self.0.reset(tasks, groups).map(move |lists| GroupWriter { lists, stripe_bits })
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
