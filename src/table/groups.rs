//! Cuts a push into groups of occurrences that share no row with another group.
//!
//! One thread takes a whole group and adds it up in input order. So its sums fit the cache, and
//! no result depends on the number of threads.

use super::Bins;
use crate::simd::{CACHE_LINE, Intent, prefetch_for};

/// Occurrences to aim for in a group.
pub(super) const GROUP_SIZE: usize = 2048;
pub(super) const MAX_GROUPS: usize = 1024;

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
pub struct GroupWriter<'a>(&'a mut [Vec<Occurrence>]);

impl RowGroups {
    /// Starts a step. Each writer must be given one stretch of its occurrences, in order.
    pub fn writers(
        &mut self,
        tasks: usize,
        occurrences: usize,
    ) -> impl Iterator<Item = GroupWriter<'_>> {
        let groups = (occurrences / GROUP_SIZE).clamp(1, MAX_GROUPS);
        self.0.reset(tasks, groups).map(GroupWriter)
    }
}

impl GroupWriter<'_> {
    #[inline(always)]
    pub fn add(&mut self, occurrence: Occurrence) {
        // Four neighbouring rows share cache lines, so they go to the same thread.
        let hash = (occurrence.row / 4).wrapping_mul(0x9e37_79b1);
        let list = &mut self.0[((u64::from(hash) * self.0.len() as u64) >> 32) as usize];
        // There are more lists than the processor can follow by itself.
        prefetch_for(Intent::Write, list.as_ptr_range().end.wrapping_byte_add(2 * CACHE_LINE));
        list.push(occurrence);
    }
}
