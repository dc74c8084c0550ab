//! Decay, unseen days, and which keys a shrink evicts and an export takes.
//!
//! Ageing changes no stored record: each says how many decays it has had, and catches up when it is
//! read. Rows in memory catch up at the shrink itself, so that a pull has nothing to check.

use std::sync::Mutex;

use super::record::RecordHeader;
use crate::error::{Result, require};
use crate::runtime::{Cancel, lock, read, write};
use crate::storage::Clock;
use crate::table::store::layout::Now;
use crate::table::{Config, ExclusiveTable, Head, Table, TableSet};

/// Rows in one task of a decay.
const GRAIN: u32 = 64 << 10;

/// The names and meanings are Paddle's. A threshold of 0 lets every key pass.
#[derive(Clone, Copy, Debug)]
pub struct Ageing {
    pub base_threshold: f32,
    pub delta_threshold: f32,
    pub delta_keep_days: f32,
    pub show_click_decay_rate: f64,
    pub delete_threshold: f32,
    pub delete_after_unseen_days: f32,
}

impl Default for Ageing {
    fn default() -> Self {
        Self {
            base_threshold: 0.0,
            delta_threshold: 0.0,
            delta_keep_days: f32::INFINITY,
            show_click_decay_rate: 1.0,
            delete_threshold: 0.0,
            delete_after_unseen_days: f32::INFINITY,
        }
    }
}

impl Ageing {
    pub(in crate::table) fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("base_threshold", self.base_threshold),
            ("delta_threshold", self.delta_threshold),
            ("delta_keep_days", self.delta_keep_days),
            ("delete_threshold", self.delete_threshold),
            ("delete_after_unseen_days", self.delete_after_unseen_days),
        ] {
            require!(value >= 0.0, "{name} must be 0 or more, not {value}");
        }
        let rate = self.show_click_decay_rate;
        require!(
            (0.0..=1.0).contains(&rate),
            "show_click_decay_rate must be from 0 to 1, not {rate}"
        );
        Ok(())
    }
}

impl Config {
    /// The fewest shows with which a key that has no click outlasts a shrink, and is then exported.
    /// Infinite if no number would do.
    pub fn shows_to_last(&self) -> f64 {
        let Ageing { base_threshold, delete_threshold, show_click_decay_rate, .. } = self.ageing;
        let threshold = base_threshold.max(delete_threshold);
        if threshold == 0.0 {
            return 0.0;
        }
        let per_show = self.nonclk_coeff.max(0.0) * show_click_decay_rate;
        let shows = (f64::from(threshold) / per_show).floor();
        if self.score(shows * show_click_decay_rate, 0.0) >= threshold {
            shows
        } else {
            shows + 1.0
        }
    }
}

#[inline]
fn reaches(score: f32, threshold: f32) -> bool {
    threshold == 0.0 || score >= threshold
}

impl RecordHeader {
    #[inline]
    pub fn unseen_days(&self, clock: &Clock) -> u16 {
        clock.day.wrapping_sub(self.day)
    }

    #[inline]
    fn is_within(&self, threshold: f32, days: f32, config: &Config, clock: &Clock) -> bool {
        (threshold == 0.0 || config.score(self.show, self.click) >= threshold)
            && f32::from(self.unseen_days(clock)) <= days
    }

    /// Whether it is too rare after one more decay, or too long unseen.
    pub fn is_evicted_by_shrink(&self, config: &Config, clock: &Clock) -> bool {
        let Ageing {
            delete_threshold, delete_after_unseen_days, show_click_decay_rate: rate, ..
        } = config.ageing;
        let decayed = Self { show: self.show * rate, click: self.click * rate, ..*self };
        !decayed.is_within(delete_threshold, delete_after_unseen_days, config, clock)
    }

    #[inline]
    pub fn belongs_in_base(&self, config: &Config, clock: &Clock) -> bool {
        self.is_within(config.ageing.base_threshold, config.ageing.delta_keep_days, config, clock)
    }

    #[inline]
    pub fn belongs_in_delta(&self, config: &Config, clock: &Clock) -> bool {
        let is_due =
            self.flags & Head::DUE != 0 || clock.due_epoch.is_none_or(|due| self.changed <= due);
        self.flags & Head::PENDING != 0
            && is_due
            && reaches(self.delta_score, config.ageing.delta_threshold)
            && self.belongs_in_base(config, clock)
    }

    /// Returns whether that changed anything.
    #[inline]
    pub fn mark_exported(&mut self) -> bool {
        let is_changed = self.flags & Head::EXPORT_FLAGS != Head::SERVED;
        self.flags = self.flags & !Head::EXPORT_FLAGS | Head::SERVED;
        self.delta_score = 0.0;
        is_changed
    }
}

impl Table {
    #[inline]
    pub(in crate::table) fn now(&self) -> Now {
        let clock = read(&self.clock);
        Now { day: clock.day, epoch: clock.epoch, due_epoch: clock.due_epoch.unwrap_or(0) }
    }

    /// Ends a pass's epoch. With `is_due`, the next delta may take every change so far.
    pub(in crate::table) fn end_epoch_of_pass(&self, is_due: bool) {
        let clock = &mut *write(&self.clock);
        clock.due_epoch = Some(if is_due { clock.epoch } else { clock.due_epoch.unwrap_or(0) });
        clock.epoch = clock.epoch.saturating_add(1);
    }
}

impl TableSet {
    /// Decays all counts once, and evicts the keys that are then too rare or too long unseen.
    /// Returns how many. After an error no count has decayed, so the call can be repeated.
    pub fn shrink(&self, cancel: &Cancel) -> Result<u64> {
        let mut tables = self.lock_exclusive(cancel)?;
        let stale = tables.iter().map(|table| table.keys_to_evict(cancel));
        let stale = stale.collect::<Result<Vec<_>>>()?;
        let never = &Cancel::default();
        let mut removed = 0;
        for (table, keys) in tables.iter_mut().zip(&stale) {
            // Once a key has gone, Ctrl-C waits for the end.
            removed += table.remove(keys, if removed == 0 { cancel } else { never })?;
        }
        for exclusive in &mut tables {
            exclusive.decay(exclusive.table().config.ageing.show_click_decay_rate);
            // The shrink stands even if this fails; the files are then compacted at the next spill.
            let _ = exclusive.table().compact_files(cancel);
        }
        Ok(removed)
    }
}

impl ExclusiveTable<'_> {
    fn keys_to_evict(&self, cancel: &Cancel) -> Result<Vec<u64>> {
        let config = &self.table().config;
        let Ageing { delete_threshold, delete_after_unseen_days, .. } = config.ageing;
        let clock = self.clock();
        let evicted = Mutex::new(Vec::new());
        let should_evict = |header: &RecordHeader| header.is_evicted_by_shrink(config, &clock);
        if delete_threshold > 0.0 || delete_after_unseen_days.is_finite() {
            self.scan(0, cancel, should_evict, |block| {
                let mut evicted = lock(&evicted);
                evicted.try_reserve(block.records().len())?;
                evicted.extend(block.records().map(|record| RecordHeader::of(record).key));
                Ok(())
            })?;
        }
        Ok(std::mem::take(&mut lock(&evicted)))
    }

    /// A date later than the last adds one unseen day to every key.
    pub fn advance_to(&mut self, date: i32) {
        let clock = &mut *write(&self.table().clock);
        clock.day = clock.day.wrapping_add(clock.date.is_some_and(|last| date > last).into());
        clock.date = clock.date.max(Some(date));
    }

    /// Multiplies every row's show and click by `rate`.
    #[allow(unsafe_code)]
    pub fn decay(&mut self, rate: f64) {
        if rate == 1.0 {
            return;
        }
        let table = self.table();
        let limit = table.store.row_limit();
        let token = self.write_token();
        table.pool().for_each((0..limit).step_by(GRAIN as usize), |first| {
            // SAFETY: each task has its own stretch of rows.
            let mut rows = unsafe { token.for_task() }.rows();
            for row in first..limit.min(first.saturating_add(GRAIN)) {
                if rows.head(row).exists() {
                    let head = rows.row_mut(row).head;
                    (head.show, head.click) = (head.show * rate, head.click * rate);
                }
            }
        });
        write(&table.clock).decays.push(rate);
    }
}
