//! Marks the rows of an export as exported, and takes that back if the export fails.

use std::collections::HashMap;

use super::changes::Since;
use super::record::RecordHeader;
use crate::error::Result;
use crate::runtime::Cancel;
use crate::simd::{Intent, ROW_BURST};
use crate::table::{ExclusiveTable, Head};

/// Rows in one task. Pulls are let in after each round of tasks.
const GRAIN: usize = 8 << 10;

/// What marking has replaced in one row.
#[derive(Clone, Copy)]
pub struct Unmarked {
    key: u64,
    delta_score: f32,
    flags: u16,
}

impl Unmarked {
    pub fn of(&RecordHeader { key, delta_score, flags, .. }: &RecordHeader) -> Self {
        Self { key, delta_score, flags }
    }

    /// The row may have been pushed since.
    fn restore(self, header: &mut RecordHeader) {
        // Its new stamp no longer tells that it is due.
        let is_pending = (self.flags | header.flags) & Head::PENDING != 0;
        let pending = (Head::PENDING | Head::DUE) * u16::from(is_pending);
        header.flags = header.flags & !Head::EXPORT_FLAGS | self.flags & Head::SERVED | pending;
        header.delta_score += self.delta_score;
    }
}

impl ExclusiveTable<'_> {
    /// Marks those of the rows that an export `accepts`, which must not depend on the key.
    pub fn mark_exported(
        &mut self,
        since: Since,
        accepts: impl Fn(&RecordHeader) -> bool + Sync,
    ) -> Result<()> {
        let table = self.table();
        let clock = self.clock();
        let mark = |header: &mut RecordHeader| {
            let is_marked =
                header.changed > since.epoch() && accepts(header) && header.mark_exported();
            header.changed = clock.epoch;
            is_marked
        };
        let round = 4 * table.pool().threads() * GRAIN;
        if let Some(list) = self.listed_rows(since) {
            list.rows.chunks(round).for_each(|rows| self.mark_rows(rows, &clock.decays, &mark));
        } else {
            let limit = table.store.row_limit();
            for first in (0..limit).step_by(round) {
                let rows: Vec<_> = (first..limit).take(round).collect();
                self.mark_rows(&rows, &clock.decays, &mark);
            }
        }
        self.note_marks(since);
        if !table.has_tier() {
            return Ok(());
        }
        let never = &Cancel::default();
        let shards: Vec<_> = (0..table.shards.len()).collect();
        shards.chunks(table.pool().threads()).try_for_each(|shards| {
            let no_pass = self.no_open_pass();
            let outcome = table.pool().try_for_each(shards, |&number| {
                let Some(ssd) = &mut no_pass.lock_shard(number).ssd else { return Ok(()) };
                ssd.rewrite(&ssd.extents_changed_after(since.epoch()), never, |header| {
                    *header = header.with_decays(&clock.decays);
                    mark(header)
                })?;
                ssd.compact(never)
            });
            self.admit_pulls();
            outcome
        })
    }

    /// The `numbers` are distinct.
    #[allow(unsafe_code)]
    fn mark_rows(
        &mut self,
        numbers: &[u32],
        decays: &[f64],
        mark: &(impl Fn(&mut RecordHeader) -> bool + Sync),
    ) {
        let token = self.token_for_marks();
        token.table().pool().for_each(numbers.chunks(GRAIN), |numbers| {
            // SAFETY: each task has rows of its own.
            let mut rows = unsafe { token.for_task() }.rows();
            for (position, &row) in numbers.iter().enumerate() {
                if position % ROW_BURST == 0 {
                    rows.prefetch_ahead(Intent::Write, position, numbers, 0);
                }
                let mut header = RecordHeader::of_head(0, rows.head(row), decays);
                if rows.head(row).exists() && mark(&mut header) {
                    header.store_in_head(rows.row_mut(row).head);
                }
            }
        });
        self.admit_pulls();
    }

    /// Takes back the marks of an export that was written in the background, and has failed.
    pub(in crate::table) fn undo_failed_export(&mut self) -> Result<()> {
        let table = self.table();
        let mut by_key = HashMap::new();
        {
            let unmarked = &mut self.journal().failed_export;
            by_key.try_reserve(unmarked.len())?;
            by_key.extend(std::mem::take(unmarked).into_iter().map(|row| (row.key, row)));
        }
        if by_key.is_empty() {
            return Ok(());
        }
        let clock = self.clock();
        let no_pass = self.no_open_pass();
        table.pool().for_each(0..table.shards.len(), |number| {
            let mut shard = no_pass.lock_shard(number);
            let (shard, mut rows) = shard.split();
            for (key, row) in shard.index.entries() {
                if let Some(unmarked) = by_key.get(&key).filter(|_| rows.head(row).exists()) {
                    let mut header = RecordHeader::of_head(key, rows.head(row), &clock.decays);
                    unmarked.restore(&mut header);
                    header.changed = clock.epoch;
                    header.store_in_head(rows.row_mut(row).head);
                }
            }
        });
        Ok(())
    }
}
