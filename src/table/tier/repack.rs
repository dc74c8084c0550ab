//! Moves rows and vectors down into the holes of their slabs, and gives the rest back to the system.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use super::Tier;
use crate::error::Result;
use crate::runtime::write;
use crate::table::rows::BLOCK;
use crate::table::{Bitmap, Table};

impl Table {
    /// The caller has the turn and the gate, and has revoked every hold.
    pub(super) fn repack(&self, tier: &Tier) -> Result<()> {
        tier.wants_repack.store(false, Ordering::Relaxed);
        let mut shards: Vec<_> = self.shards.iter().map(write).collect();
        // SAFETY: nothing else touches a row, and no pass has a row's number any more.
        let mut rows = unsafe { self.store.access(self.layout) };
        let mut used_rows = Bitmap::new(self.store.row_limit());
        for shard in &shards {
            shard.index.entries().for_each(|(_, row)| used_rows.insert(row));
        }
        // In the slab's order, which spares a miss for each row.
        let mut used_vectors = Bitmap::new(self.store.vector_limit());
        for row in BLOCK..self.store.row_limit() {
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
            shard.share_free_rows(&self.store);
            for (row, hole) in
                shard.index.rows_mut().filter(|row| **row >= row_limit).zip(&mut holes)
            {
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
        self.store.truncate(row_limit, vector_limit);
        shards.iter_mut().try_for_each(|shard| {
            shard.index.shrink_to_fit()?;
            shard.cold.as_mut().map_or(Ok(()), |cold| cold.index.shrink_to_fit())
        })
    }
}
