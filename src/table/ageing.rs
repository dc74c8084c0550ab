//! Decay, unseen days, and which keys a shrink removes and an export takes.
//!
//! Ageing changes no stored record: each says how many decays it has had, and catches up when it is
//! read. Rows in memory catch up at the shrink itself, so that a pull has nothing to check.

use std::sync::Mutex;

use super::record::Fields;
use super::{Config, Table, Whole};
use crate::error::{Result, require};
use crate::optimizer::{Head, Now};
use crate::runtime::{Cancel, lock, read, write};
use crate::storage::Clock;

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
    pub(super) fn validate(&self) -> Result<()> {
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

fn passes(score: f32, threshold: f32) -> bool {
    threshold == 0.0 || score >= threshold
}

impl Fields {
    pub fn unseen_days(&self, clock: &Clock) -> u16 {
        clock.day.wrapping_sub(self.day)
    }

    fn is_within(&self, threshold: f32, days: f32, config: &Config, clock: &Clock) -> bool {
        passes(config.score(self.show, self.click), threshold)
            && f32::from(self.unseen_days(clock)) <= days
    }

    pub fn belongs_in_base(&self, config: &Config, clock: &Clock) -> bool {
        self.is_within(config.ageing.base_threshold, config.ageing.delta_keep_days, config, clock)
    }

    pub fn belongs_in_delta(&self, config: &Config, clock: &Clock) -> bool {
        let is_due =
            self.flags & Head::DUE != 0 || clock.due_epoch.is_none_or(|due| self.changed <= due);
        self.flags & Head::PENDING != 0
            && is_due
            && passes(self.delta_score, config.ageing.delta_threshold)
            && self.belongs_in_base(config, clock)
    }

    /// Returns whether that changed anything.
    pub fn mark_exported(&mut self) -> bool {
        let is_news = self.flags & Head::EXPORT_FLAGS != Head::SERVED;
        (self.flags, self.delta_score) = (self.flags & !Head::EXPORT_FLAGS | Head::SERVED, 0.0);
        is_news
    }
}

impl Table {
    #[inline]
    pub(super) fn now(&self) -> Now {
        let clock = read(&self.clock);
        Now { day: clock.day, epoch: clock.epoch, due_epoch: clock.due_epoch.unwrap_or(0) }
    }

    /// Ends a pass's epoch. With `is_due`, the next delta may take every change so far.
    pub(super) fn end_epoch_of_pass(&self, is_due: bool) {
        let clock = &mut *write(&self.clock);
        clock.due_epoch = Some(if is_due { clock.epoch } else { clock.due_epoch.unwrap_or(0) });
        clock.epoch = clock.epoch.saturating_add(1);
    }

    /// Decays all counts once, and removes the keys that are then too rare or too long unseen.
    /// Returns how many. After an error nothing has changed.
    pub fn shrink(&self, cancel: &Cancel) -> Result<u64> {
        let (whole, config) = (self.whole(cancel)?, &self.config);
        let Ageing {
            delete_threshold, delete_after_unseen_days, show_click_decay_rate: rate, ..
        } = config.ageing;
        let (clock, doomed) = (whole.clock(), Mutex::new(Vec::new()));
        let is_doomed = |fields: &Fields| {
            let decayed =
                Fields { show: fields.show * rate, click: fields.click * rate, ..*fields };
            !decayed.is_within(delete_threshold, delete_after_unseen_days, config, &clock)
        };
        if delete_threshold > 0.0 || delete_after_unseen_days.is_finite() {
            whole.scan(0, cancel, is_doomed, |block| {
                let mut doomed = lock(&doomed);
                doomed.try_reserve(block.records().len())?;
                doomed.extend(block.records().map(|record| Fields::of(record).key));
                Ok(())
            })?;
        }
        let removed = whole.remove(&lock(&doomed), cancel)?;
        whole.decay(rate);
        // The shrink stands even if this fails; the files are then compacted at the next spill.
        let _ = self.compact_files(cancel);
        Ok(removed)
    }
}

impl Whole<'_> {
    /// A date later than the last adds one unseen day to every key.
    pub fn advance_to(&self, date: i32) {
        let clock = &mut *write(&self.table.clock);
        clock.day = clock.day.wrapping_add(clock.date.is_some_and(|last| date > last).into());
        clock.date = clock.date.max(Some(date));
    }

    #[allow(unsafe_code)]
    pub fn decay(&self, rate: f64) {
        if rate == 1.0 {
            return;
        }
        let (table, limit) = (self.table, self.table.store.row_limit());
        table.pool.for_each((0..limit).step_by(GRAIN as usize), |first| {
            // SAFETY: nothing else touches a row, and each task has its own stretch of them.
            let mut rows = unsafe { table.store.access(table.layout) };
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
