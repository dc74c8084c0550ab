//! The rows that recent passes have had, so that a save need not look at any other.
//!
//! A pass's distinct rows are listed as it is loaded, so a step does nothing for this. Any other
//! change, such as a push by key or a removal, is only noted, and makes the next save scan.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::runtime::lock;
use crate::table::store::bitmap::Bitmap;
use crate::table::{ExclusiveTable, Table};

/// The lists may have this many entries, or half as many as the table has keys. Beyond that a scan
/// costs little more.
const MIN_LISTED: usize = 1 << 16;

/// The rows that a save wants: those that meet either condition.
#[derive(Clone, Copy)]
pub struct Since {
    /// Those that are pending for a delta, and changed after this epoch.
    pub pending: u32,
    /// Those that changed after this epoch, if only by being marked as exported.
    pub changed: u32,
}

impl Since {
    pub const NEVER: Self = Self { pending: u32::MAX, changed: u32::MAX };

    pub fn or(self, other: Self) -> Self {
        Self { pending: self.pending.min(other.pending), changed: self.changed.min(other.changed) }
    }

    /// No wanted row has an earlier stamp than the one after this.
    pub fn epoch(self) -> u32 {
        self.pending.min(self.changed)
    }
}

/// Distinct rows, and their keys.
#[derive(Default)]
pub(in crate::table) struct RowList {
    pub keys: Vec<u64>,
    pub rows: Vec<u32>,
}

impl RowList {
    /// Each row has the key of the first part that has it. `None` if memory is short.
    fn distinct<'a>(
        parts: impl IntoIterator<Item = (&'a [u64], &'a [u32])>,
        row_limit: u32,
    ) -> Option<Self> {
        const CHUNK: usize = 4096;
        let mut list = Self::default();
        let mut seen = Bitmap::new(row_limit);
        let mut firsts = [0; CHUNK];
        for (keys, rows) in parts {
            for (keys, rows) in keys.chunks(CHUNK).zip(rows.chunks(CHUNK)) {
                // Without a branch, which nothing could predict.
                let mut count = 0;
                for (position, &row) in rows.iter().enumerate() {
                    firsts[count] = position;
                    count += usize::from(!seen.contains(row));
                    seen.insert(row);
                }
                list.keys.try_reserve(count).and(list.rows.try_reserve(count)).ok()?;
                list.keys.extend(firsts[..count].iter().map(|&position| keys[position]));
                list.rows.extend(firsts[..count].iter().map(|&position| rows[position]));
            }
        }
        Some(list)
    }
}

struct ListedPass {
    epoch: u32,
    /// The latest epoch in which an export may have marked its rows, or else `epoch`.
    marked: u32,
    list: Arc<RowList>,
}

impl ListedPass {
    fn is_wanted(&self, since: Since) -> bool {
        self.epoch > since.pending || self.marked > since.changed
    }
}

#[derive(Default)]
pub(in crate::table) struct Changes {
    /// Only a table that is saved often pays for lists.
    is_listing: AtomicBool,
    /// The latest epochs with a change, and with an export's marks, that no list has.
    unlisted: AtomicU32,
    unlisted_marks: AtomicU32,
    /// Oldest first.
    passes: std::sync::Mutex<Vec<ListedPass>>,
}

impl Changes {
    fn forget(&self, passes: &mut Vec<ListedPass>, is_kept: impl Fn(&ListedPass) -> bool) {
        for pass in passes.extract_if(.., |pass| !is_kept(pass)) {
            self.unlisted.fetch_max(pass.epoch, Ordering::Relaxed);
            self.unlisted_marks.fetch_max(pass.marked, Ordering::Relaxed);
        }
    }

    /// For a table that has taken other contents, and their clock.
    pub fn reset(&self, epoch: u32) {
        lock(&self.passes).clear();
        self.unlisted.store(epoch, Ordering::Relaxed);
        self.unlisted_marks.store(epoch, Ordering::Relaxed);
    }

    fn covers(&self, since: Since) -> bool {
        self.unlisted.load(Ordering::Relaxed) <= since.epoch()
            && self.unlisted_marks.load(Ordering::Relaxed) <= since.changed
    }
}

impl Table {
    /// The list of a pass with these keys and their rows, if a save is likely to use it.
    pub(in crate::table) fn list_rows(&self, keys: &[u64], rows: &[u32]) -> Option<Arc<RowList>> {
        let is_listing = self.changes.is_listing.load(Ordering::Relaxed);
        is_listing.then(|| RowList::distinct([(keys, rows)], self.store.row_limit()))?.map(Arc::new)
    }

    /// A pass is done with the rows of this list, and may have changed any.
    pub(in crate::table) fn note_pass(&self, list: Option<&Arc<RowList>>) {
        let Some(list) = list else { return self.note_unlisted_change() };
        let epoch = self.now().epoch;
        let mut passes = lock(&self.changes.passes);
        passes.push(ListedPass { epoch, marked: epoch, list: Arc::clone(list) });
        let listed: usize = passes.iter().map(|pass| pass.list.rows.len()).sum();
        if passes.len() > 1 && listed > MIN_LISTED.max(self.len() as usize / 2) {
            self.changes.forget(&mut passes, |_| false);
            self.changes.is_listing.store(false, Ordering::Relaxed);
        }
    }

    pub(in crate::table) fn note_unlisted_change(&self) {
        self.changes.unlisted.fetch_max(self.now().epoch, Ordering::Relaxed);
    }
}

impl ExclusiveTable<'_> {
    /// All the wanted rows and some others, or `None` if only a scan can find them.
    pub(super) fn listed_rows(&self, since: Since) -> Option<Arc<RowList>> {
        let Table { changes, store, .. } = self.table();
        if self.table().has_tier() || !changes.covers(since) {
            return None;
        }
        let passes = lock(&changes.passes);
        // Newest first: a row that one pass only reserved may have gone to another key since.
        let wanted: Vec<_> = passes.iter().rev().filter(|pass| pass.is_wanted(since)).collect();
        if let [only] = wanted[..] {
            return Some(Arc::clone(&only.list));
        }
        let parts = wanted.iter().map(|pass| (&pass.list.keys[..], &pass.list.rows[..]));
        RowList::distinct(parts, store.row_limit()).map(Arc::new)
    }

    /// An export may have marked any of those rows in this epoch.
    pub(super) fn note_marks(&self, since: Since) {
        let changes = &self.table().changes;
        let epoch = self.table().now().epoch;
        if !changes.covers(since) {
            changes.unlisted_marks.fetch_max(epoch, Ordering::Relaxed);
        }
        let mut passes = lock(&changes.passes);
        passes.iter_mut().filter(|pass| pass.is_wanted(since)).for_each(|pass| pass.marked = epoch);
    }

    /// After a save: keeps the lists that the next will want, and has later passes listed.
    pub fn expect_next_save(&mut self) {
        let table = self.table();
        let since = self.journal().next_save_since();
        table.changes.forget(&mut lock(&table.changes.passes), |pass| pass.is_wanted(since));
        table.changes.is_listing.store(!table.has_tier(), Ordering::Relaxed);
    }
}
