//! Whether a key will have a row when records are scored, given admission, ageing and exports.

use super::record::RecordHeader;
use crate::runtime::read;
use crate::storage::Clock;
use crate::table::{Config, Table};

/// The chances that a key is missing from the table after its next shrink, and from an export.
#[derive(Clone, Copy)]
pub struct Absence {
    pub from_table: f64,
    pub from_export: f64,
}

pub struct Outlook {
    config: Config,
    clock: Clock,
    click_rate: f64,
}

impl Table {
    /// For occurrences of which that share is clicked.
    pub fn outlook(&self, click_rate: f64) -> Outlook {
        Outlook { config: self.config(), clock: read(&self.clock).clone(), click_rate }
    }
}

impl Outlook {
    /// Of a key that has this row or none, and then occurs so many more times.
    pub fn absence(&self, row: Option<RecordHeader>, shows: u64) -> Absence {
        let Self { config, clock, click_rate } = self;
        let turned_away = (1.0 - config.admit_probability) * (1.0 - click_rate);
        let unadmitted = match row {
            Some(_) => 0.0,
            None => turned_away.powi(shows.try_into().unwrap_or(i32::MAX)),
        };
        let mut row = row.unwrap_or_default();
        row.show += shows as f64;
        row.click += shows as f64 * click_rate;
        row.day = if shows > 0 { clock.day } else { row.day };
        let is_evicted = row.is_evicted_by_shrink(config, clock);
        // A base follows the shrink, and adds an unseen day.
        let rate = config.ageing.show_click_decay_rate;
        let (show, click, day) = (row.show * rate, row.click * rate, row.day.wrapping_sub(1));
        let is_exported = RecordHeader { show, click, day, ..row }.belongs_in_base(config, clock)
            && config.score(row.show, row.click) >= config.ageing.delta_threshold;
        let chance = |is_left_out| if is_left_out { 1.0 } else { unadmitted };
        Absence { from_table: chance(is_evicted), from_export: chance(is_evicted || !is_exported) }
    }
}
