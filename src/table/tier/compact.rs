//! Moves rows and vectors down into the holes of their slabs, and gives the rest back to the system.

use std::sync::atomic::Ordering;

use crate::error::Result;
use crate::runtime::{Cancel, lock, read, write};
use crate::table::Table;
use crate::table::access::AllRowsToken;
use crate::table::store::bitmap::Bitmap;
use crate::table::store::rows::BLOCK;

impl Table {
    /// For the moment before a pass opens: does the compaction that its preload had to put off.
    pub(in crate::table) fn compact_if_pending(&self, cancel: &Cancel) -> Result<()> {
        match &self.tier {
            Some(tier) if tier.is_compaction_pending.load(Ordering::Relaxed) => {
                compact_memory(self.lock_exclusive(cancel)?.all_rows())
            }
            _ => Ok(()),
        }
    }

    /// Gives back the memory of the rows that were reserved for keys which were not admitted. While
    /// another pass is loaded they are left for later passes to reuse, as they are if they are few.
    pub(in crate::table) fn release_unadmitted_rows(&self) {
        let Some(mut residency) = self.try_lock_residency() else { return };
        let Some(mut access) = self.try_lock_access() else { return };
        let used: usize = self.shards.iter().map(|shard| read(shard).index.len()).sum();
        let worthwhile = used + used / 8 + BLOCK as usize * (self.shards.len() + 1);
        if self.store.row_limit() as usize > worthwhile && !lock(&self.pins).has_loaded_pass() {
            // If the smaller index cannot be allocated, the larger one stays.
            let _ = compact_memory(AllRowsToken::new(&mut residency, &mut access));
        }
    }

    /// Deletes the SSD's files that are mostly dead.
    pub(in crate::table) fn compact_files(&self, cancel: &Cancel) -> Result<()> {
        self.shards.iter().try_for_each(|shard| {
            write(shard).ssd.as_mut().map_or(Ok(()), |ssd| ssd.compact(cancel))
        })
    }
}

/// Every pin becomes stale.
pub(super) fn compact_memory(token: AllRowsToken<'_>) -> Result<()> {
    let token = token.into_write_token();
    let table = token.table();
    lock(&table.pins).revoke_all();
    if let Some(tier) = &table.tier {
        tier.is_compaction_pending.store(false, Ordering::Relaxed);
    }
    let mut shards: Vec<_> = table.shards.iter().map(write).collect();
    let mut rows = token.rows();
    let mut used_rows = Bitmap::new(table.store.row_limit());
    for shard in &shards {
        shard.index.entries().for_each(|(_, row)| used_rows.insert(row));
    }
    // In the slab's order, which spares a miss for each row.
    let mut used_vectors = Bitmap::new(table.store.vector_limit());
    for row in BLOCK..table.store.row_limit() {
        if !rows.head(row).exists() {
            used_rows.remove(row);
        } else if let Some(vector) = rows.separate_vector(row) {
            used_vectors.insert(vector);
        }
    }
    let [row_limit, vector_limit] =
        [&used_rows, &used_vectors].map(|used| BLOCK + used.count() as u32);
    let mut holes = (BLOCK..row_limit).filter(|&row| !used_rows.contains(row));
    for shard in &mut shards {
        let reserved = shard.index.entries().filter(|&(_, row)| !used_rows.contains(row));
        for (key, row) in reserved.collect::<Vec<_>>() {
            shard.free(key, row);
        }
        shard.return_free_rows(&table.store);
        for (row, hole) in shard.index.rows_mut().filter(|row| **row >= row_limit).zip(&mut holes) {
            rows.move_row(std::mem::replace(row, hole), hole);
        }
    }
    let holes = (BLOCK..vector_limit).filter(|&vector| !used_vectors.contains(vector));
    let mut owners = BLOCK..row_limit;
    for hole in holes {
        if let Some(row) = owners.find(|&row| rows.separate_vector(row) >= Some(vector_limit)) {
            rows.move_vector(row, hole);
        }
    }
    table.store.truncate(row_limit, vector_limit);
    shards.iter_mut().try_for_each(|shard| {
        shard.index.shrink_to_fit()?;
        shard.ssd.as_mut().map_or(Ok(()), |ssd| ssd.index.shrink_to_fit())
    })
}
