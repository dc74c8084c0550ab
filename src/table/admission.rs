//! Which occurrences of an absent key create it. Nothing is stored for a key that is turned away.

use super::access::LockedShard;
use super::store::shard::KeyPosition;
use super::{Config, Gradients, KeyGradients, Table};
use crate::random;
use crate::runtime::{read, write};

/// The draws of a table with `admit_probability`. Stored runs resume with them, so they never change.
#[derive(Clone, Copy)]
pub struct Admission {
    seed: u64,
    /// Draws below this admit.
    bound: u64,
}

impl Admission {
    /// `None` if every occurrence creates its key.
    pub fn of(config: &Config) -> Option<Self> {
        let bound = (config.admit_probability * 2f64.powi(64)) as u64;
        config.has_admission().then_some(Self { seed: random::draw(config.seed, 1), bound })
    }

    /// Independent draws for the occurrences in one place, such as one slot of one record.
    #[inline]
    pub fn at(self, place: u64) -> Self {
        Self { seed: random::draw(self.seed, place), ..self }
    }

    /// `index` tells apart the occurrences of one key in that place.
    #[inline]
    pub fn admits(self, key: u64, index: usize) -> bool {
        random::draw(self.seed ^ key, index as u64) < self.bound
    }

    /// For a push by key: drops the entries of the absent keys that are not admitted. All of a
    /// key's entries must be among them.
    pub(super) fn filter(
        self,
        entries: &mut Vec<KeyPosition>,
        shard: &mut LockedShard<'_>,
        gradients: KeyGradients<'_>,
    ) {
        let (shard, rows) = shard.split();
        let is_absent = |key| shard.index.find(key).is_none_or(|row| !rows.head(row).exists());
        let mut absent: Vec<_> = entries.extract_if(.., |entry| is_absent(entry.key)).collect();
        // Stable, so each key's gradients are still summed in the order given.
        absent.sort_by_key(|entry| entry.key);
        for of_key in absent.chunk_by(|a, b| a.key == b.key) {
            let creates = |(index, entry): (usize, &KeyPosition)| {
                self.admits(entry.key, index) || gradients.counts(entry.position).1 > 0.0
            };
            if of_key.iter().enumerate().any(creates) {
                entries.extend_from_slice(of_key);
            }
        }
    }
}

impl Table {
    /// The steps taken so far, if rounding or admission depends on them.
    pub fn steps(&self) -> u64 {
        read(&self.clock).steps
    }

    pub fn counts_steps(&self) -> bool {
        self.layout.is_half() || self.config.has_admission()
    }

    /// Returns the step's number.
    pub fn count_step(&self) -> u64 {
        if !self.counts_steps() {
            return 0;
        }
        let steps = &mut write(&self.clock).steps;
        std::mem::replace(steps, steps.wrapping_add(1))
    }

    /// The records of the passes trained so far, if admission depends on them.
    pub fn records(&self) -> u64 {
        read(&self.clock).records
    }

    pub fn count_records(&self, count: usize) {
        if self.config.has_admission() {
            let records = &mut write(&self.clock).records;
            *records = records.wrapping_add(count as u64);
        }
    }
}
