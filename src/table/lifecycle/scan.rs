//! Visits every row of both tiers as a record, to read it or to edit its header.

use super::record::{RecordBlock, RecordHeader};
use crate::error::Result;
use crate::runtime::{Cancel, read};
use crate::simd::{Intent, ROW_BURST};
use crate::table::store::rows::Rows;
use crate::table::{ExclusiveTable, Table};

/// The size from which a block of records is passed on.
pub const BLOCK_WORDS: usize = 64 << 10;

impl ExclusiveTable<'_> {
    /// Gives `take`, on all threads and in no order, the record of each row that changed after the
    /// epoch `since` and that `is_wanted`. Their counts have had every decay.
    pub fn scan(
        &self,
        since: u32,
        cancel: &Cancel,
        is_wanted: impl Fn(&RecordHeader) -> bool + Sync,
        take: impl Fn(RecordBlock<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let table = self.table();
        let token = self.read_token();
        let decays = &table.decays();
        table.pool().try_for_each(table.shards.iter(), |shard| {
            let shard = read(shard);
            let rows = token.rows();
            let mut pending = [Vec::new(), Vec::new()];
            shard.for_each_chunk(cancel, |keys, numbers| {
                let mut headers = Vec::with_capacity(keys.len());
                let mut chosen = Vec::with_capacity(keys.len());
                for (position, (&key, &row)) in keys.iter().zip(numbers).enumerate() {
                    if position % ROW_BURST == 0 {
                        rows.prefetch_ahead(Intent::Read, position, numbers, 0);
                    }
                    let header = RecordHeader::of_head(key, rows.head(row), decays);
                    if header.changed > since && rows.head(row).exists() && is_wanted(&header) {
                        headers.push(header);
                        chosen.push(row);
                    }
                }
                encode(table, &rows, &headers, &chosen, &mut pending, &take)
            })?;
            for (format, words) in table.formats.iter().zip(&pending) {
                take(RecordBlock { format, words })?;
            }
            let Some(ssd) = &shard.ssd else { return Ok(()) };
            let words = &mut pending[0];
            ssd.extents_changed_after(since).iter().try_for_each(|extent| {
                cancel.check()?;
                let has_vector = ssd.read(extent, words, |header| {
                    *header = header.with_decays(decays);
                    header.changed > since && is_wanted(header)
                })?;
                take(RecordBlock { format: &table.formats[usize::from(has_vector)], words })
            })
        })
    }

    /// Lets `change` edit the header of each row that changed after `since`, and say if it did.
    pub fn rewrite(
        &mut self,
        since: u32,
        change: impl Fn(&mut RecordHeader) -> bool + Sync,
    ) -> Result<()> {
        let table = self.table();
        let clock = self.clock();
        let never = &Cancel::default();
        let edit = |header: &mut RecordHeader| {
            *header = header.with_decays(&clock.decays);
            let is_changed = header.changed > since && change(header);
            header.changed = clock.epoch;
            is_changed
        };
        let no_pass = self.no_open_pass();
        table.pool().try_for_each(0..table.shards.len(), |number| {
            let mut shard = no_pass.lock_shard(number);
            let (shard, mut rows) = shard.split();
            shard.for_each_chunk(never, |keys, numbers| {
                for (position, (&key, &row)) in keys.iter().zip(numbers).enumerate() {
                    if position % ROW_BURST == 0 {
                        rows.prefetch_ahead(Intent::Read, position, numbers, 0);
                    }
                    let mut header = RecordHeader::of_head(key, rows.head(row), &clock.decays);
                    if rows.head(row).exists() && edit(&mut header) {
                        header.store_in_head(rows.row_mut(row).head);
                    }
                }
                Ok(())
            })?;
            let Some(ssd) = &mut shard.ssd else { return Ok(()) };
            ssd.rewrite(&ssd.extents_changed_after(since), never, edit)?;
            ssd.compact(never)
        })
    }
}

/// Appends these rows' records to those without or with a vector, and passes on full blocks.
fn encode(
    table: &Table,
    rows: &Rows<'_>,
    headers: &[RecordHeader],
    numbers: &[u32],
    pending: &mut [Vec<f32>; 2],
    mut take: impl FnMut(RecordBlock<'_>) -> Result<()>,
) -> Result<()> {
    for (position, (&header, &row)) in headers.iter().zip(numbers).enumerate() {
        if position % ROW_BURST == 0 {
            rows.prefetch_ahead(Intent::Read, position, numbers, table.layout.vector_len());
        }
        let group = usize::from(rows.head(row).has_vector());
        let format = &table.formats[group];
        let words = &mut pending[group];
        format.encode(header, rows, row, words);
        if words.len() >= BLOCK_WORDS {
            take(RecordBlock { format, words })?;
            words.clear();
        }
    }
    Ok(())
}
