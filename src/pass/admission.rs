//! Which occurrences of a pull would create their keys, in a table with `admit_probability`.
//!
//! An occurrence's place is its record's number among all that the table has trained on, its slot's
//! name, and its index in that slot. No batch size, shuffle, rank or preload changes those.

use xxhash_rust::xxh3::xxh3_64;

use super::RankData;
use crate::device::{DrawAdmission, Lookup};
use crate::indices::RecordIndices;
use crate::table::{Admission, Table};

/// One table's draws in one pass.
pub(super) struct PassAdmission {
    data: RankData,
    /// For each of the table's slots, its index among the embedded ones, and its draws.
    slots: Vec<(usize, Admission)>,
    /// The records of the passes before.
    earlier: u64,
}

impl PassAdmission {
    pub fn new(data: &RankData, slots: &[usize], table: &Table) -> Option<Self> {
        let admission = Admission::of(&table.config())?;
        let names: Vec<_> = data.records.schema.embedded_names().collect();
        let of_slot = |&cell: &usize| (cell, admission.at(xxh3_64(names[cell].as_bytes())));
        let slots = slots.iter().map(of_slot).collect();
        Some(Self { data: data.clone(), slots, earlier: table.records() })
    }

    /// See [`crate::device::Push::admits`].
    pub fn draw(&self, lookup: &Lookup<'_>) -> Vec<bool> {
        let mut admits = Vec::with_capacity(lookup.key_count());
        if lookup.spec.is_pooled {
            self.append(lookup.records, lookup.slots(), &mut admits);
        } else {
            lookup.slots().for_each(|slot| self.append(lookup.records, slot..=slot, &mut admits));
        }
        admits
    }

    fn append(
        &self,
        records: RecordIndices<'_>,
        slots: impl Iterator<Item = usize> + Clone,
        admits: &mut Vec<bool>,
    ) {
        for record in records.iter() {
            let place = self.earlier.wrapping_add(self.data.position(record) as u64);
            for (cell, of_slot) in slots.clone().map(|slot| self.slots[slot]) {
                let here = of_slot.at(place);
                let keys = self.data.records.keys.cell(record, cell).iter().enumerate();
                admits.extend(keys.map(|(index, &key)| here.admits(key, index)));
            }
        }
    }
}

impl DrawAdmission for PassAdmission {
    fn draw_all(&self, records: RecordIndices<'_>) -> Vec<bool> {
        let mut admits = Vec::new();
        self.append(records, 0..self.slots.len(), &mut admits);
        admits
    }
}
