//! What some records have in one embedded slot, and how much of it a table knows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::input::Slot;
use crate::table::Absence;

/// How programs write a boolean or a missing value.
const COMMON_TEXTS: [&str; 24] = [
    "true",
    "false",
    "True",
    "False",
    "TRUE",
    "FALSE",
    "null",
    "NULL",
    "Null",
    "None",
    "none",
    "nil",
    "nan",
    "NaN",
    "NA",
    "N/A",
    "n/a",
    "<NA>",
    "\\N",
    "undefined",
    "unknown",
    "-1",
    "?",
    "-",
];
/// Chances are rounded to such steps, so that their sum is exact in any order.
const CHANCE_STEPS: f64 = 64.0;

/// The keys that a slot gives to [`COMMON_TEXTS`].
#[derive(Clone)]
pub struct Spellings([u64; COMMON_TEXTS.len()]);

impl Spellings {
    pub fn of(slot: &Slot) -> Self {
        Self(slot.keys_of(COMMON_TEXTS))
    }

    fn text_of(&self, key: u64) -> Option<&'static str> {
        self.0.iter().position(|&it| it == key).map(|at| COMMON_TEXTS[at])
    }
}

/// An empty cell has no key here, although it may have a row.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KeyCounts {
    pub records: u64,
    /// The records that have a key.
    pub filled: u64,
    /// Those whose first key is not that of the record before.
    pub changes: u64,
    /// Occurrences of keys, and of those that are unknown.
    pub keys: u64,
    pub unknown: u64,
    pub distinct: u64,
    pub distinct_unknown: u64,
    /// The pairs of occurrences that are of one key.
    pub equal_pairs: u64,
    /// The occurrences of unknown keys whose text is a common one.
    pub unknown_texts: BTreeMap<String, u64>,
    /// The occurrences that would find no row in the table after a shrink, and in an export.
    pub not_kept: f64,
    pub not_exported: f64,
}

impl KeyCounts {
    /// `first_keys` has each record's first key, in order.
    pub fn of_records(first_keys: impl IntoIterator<Item = Option<u64>>) -> Self {
        let (mut counts, mut before) = (Self::default(), None);
        for key in first_keys {
            counts.records += 1;
            counts.filled += u64::from(key.is_some());
            counts.changes += u64::from(before.is_some_and(|before| before != key));
            before = Some(key);
        }
        counts
    }

    /// Once for each distinct key.
    pub fn add_key(&mut self, key: u64, occurrences: u64, is_known: bool, spellings: &Spellings) {
        self.keys += occurrences;
        self.distinct += 1;
        self.equal_pairs += occurrences * occurrences.saturating_sub(1) / 2;
        if !is_known {
            self.unknown += occurrences;
            self.distinct_unknown += 1;
            self.unknown_texts.extend(spellings.text_of(key).map(|it| (it.into(), occurrences)));
        }
    }

    pub(super) fn add_absence(&mut self, occurrences: u64, absence: Absence) {
        let of = |chance: f64| occurrences as f64 * (chance * CHANCE_STEPS).round() / CHANCE_STEPS;
        self.not_kept += of(absence.from_table);
        self.not_exported += of(absence.from_export);
    }

    /// The two must have no record and no key in common.
    pub(super) fn merge(&mut self, other: Self) {
        self.records += other.records;
        self.filled += other.filled;
        self.changes += other.changes;
        self.keys += other.keys;
        self.unknown += other.unknown;
        self.distinct += other.distinct;
        self.distinct_unknown += other.distinct_unknown;
        self.equal_pairs += other.equal_pairs;
        self.unknown_texts.extend(other.unknown_texts);
        self.not_kept += other.not_kept;
        self.not_exported += other.not_exported;
    }
}
