//! Which occurrences of a pull would create their keys, in a table with `admit_probability`.
//!
//! An occurrence's place is its record's number among all that the table has trained on, its slot's
//! name, and its index in that slot. No batch size, shuffle, rank or preload changes those.

use xxhash_rust::xxh3::xxh3_64;

use super::Pass;
use crate::device::Lookup;
use crate::table::{Admission, Table};

/// See [`crate::device::Push::admits`]. `None` if the table admits every key.
pub(super) fn draw(pass: &Pass, table: &Table, lookup: &Lookup<'_>) -> Option<Vec<bool>> {
    let admission = Admission::of(&table.config())?;
    let of_table = pass.slots_of(lookup.spec.table).iter().zip(pass.embedded_in(lookup.spec.table));
    let of_table: Vec<_> =
        of_table.map(|(&cell, slot)| (cell, admission.at(xxh3_64(slot.name.as_bytes())))).collect();
    let slots = lookup.slots().map(|slot| of_table[slot]);
    let earlier = table.records();
    let place = |record| (record, earlier.wrapping_add(pass.data.position(record) as u64));
    let records: Vec<_> = lookup.records.iter().map(place).collect();
    let keys = &pass.records().keys;
    let mut admits = Vec::with_capacity(lookup.key_count());
    let mut add = |(record, place), (cell, of_slot): (usize, Admission)| {
        let here = of_slot.at(place);
        let keys = keys.cell(record, cell).iter().enumerate();
        admits.extend(keys.map(|(index, &key)| here.admits(key, index)));
    };
    if lookup.spec.is_pooled {
        records.iter().for_each(|&record| slots.clone().for_each(|slot| add(record, slot)));
    } else {
        slots.for_each(|slot| records.iter().for_each(|&record| add(record, slot)));
    }
    Some(admits)
}
