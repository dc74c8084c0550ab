//! Which records of a pass a survey reads, and their keys.

use super::{KeyCounts, SlotCounts, Spellings};
use crate::distributed::{Op, Ranks, cast};
use crate::error::{Error, Result};
use crate::input::Place;
use crate::pass::RankData;
use crate::random;
use crate::runtime::Pool;
use crate::table::KeyPartition;

pub(in crate::pass) struct Sample<'a> {
    pub data: &'a RankData,
    /// Over all ranks.
    pub size: usize,
    pub parts: usize,
}

/// The distinct keys that this rank owns of one slot's sample.
pub(super) struct SampledKeys {
    /// Among the feature slots.
    pub slot: usize,
    pub table: usize,
    pub spellings: Spellings,
    pub parts: usize,
    pub keys: Vec<u64>,
    /// For each key and part: how often the part's sample has it,
    pub occurrences: Vec<u64>,
    /// and how often all the records of the parts before.
    pub earlier: Vec<u64>,
}

/// A key, and the part that it occurs in.
type Occurrence = [u64; 2];

impl Sample<'_> {
    /// This rank's among every `step`-th record of the sample.
    pub fn own_records(&self, step: usize) -> Vec<usize> {
        (0..self.size).step_by(step).filter_map(|number| self.own_record(number)).collect()
    }

    /// That record of the sample, if this rank has it.
    pub fn own_record(&self, number: usize) -> Option<usize> {
        let position = self.position(number);
        let record = self.records_before(position);
        let is_own = record < self.data.records.len()
            && (self.has_all() || self.data.position(record) == position);
        is_own.then_some(record)
    }

    /// This rank's first record of that part.
    pub fn start_of(&self, part: usize) -> usize {
        self.records_before(part * self.data.size.records / self.parts)
    }

    /// Those of every `step`-th record. It also counts the records, in the parts of `counts`.
    pub(super) fn keys(
        &self,
        step: usize,
        keys_per_cell: usize,
        counts: &mut [SlotCounts],
        ranks: &Ranks,
        pool: &Pool,
    ) -> Result<Vec<SampledKeys>> {
        let (records, parts) = (&self.data.records, self.parts);
        let chosen = self.own_records(step);
        let start = |part| {
            let first = self.start_of(part);
            chosen.partition_point(|&record| record < first)
        };
        let by_part: Vec<_> = (0..parts).map(|it| &chosen[start(it)..start(it + 1)]).collect();
        let mut slots = Vec::new();
        let mut cells = Vec::new();
        let features = records.feature_slots().zip(counts).enumerate();
        for (slot, ((declared, place), counts)) in features {
            let Place::Keys(cell) = *place else { continue };
            let table =
                self.data.tables.iter().position(|it| it.slots.binary_search(&cell).is_ok());
            let table = table.ok_or_else(|| Error::state("a slot has no table"))?;
            let (spellings, (keys, occurrences, earlier)) =
                (Spellings::of(declared), Default::default());
            slots.push(SampledKeys { slot, table, spellings, parts, keys, occurrences, earlier });
            cells.push((cell, declared.empty_key(), counts));
        }
        let found = pool.map(cells, |(cell, empty, counts)| {
            let mut found = Vec::with_capacity(chosen.len());
            for (part, chosen) in by_part.iter().enumerate() {
                let keys_of = |&record: &usize| {
                    let last = records.keys.cell(record, cell).iter().rev().take(keys_per_cell);
                    last.copied().filter(|&key| key != empty)
                };
                found.extend(chosen.iter().flat_map(keys_of).map(|key| [key, part as u64]));
                counts
                    .parts
                    .push(KeyCounts::of_records(chosen.iter().map(|it| keys_of(it).next())));
            }
            found
        });
        let mut found: Vec<_> = found.collect();
        if !ranks.is_alone() {
            send_to_owners(&mut found, parts, ranks)?;
        }
        pool.for_each(slots.iter_mut().zip(found), |(sampled, found)| sampled.group(found));
        Ok(slots)
    }

    /// A random place in one of `size` equal stretches, since logs may repeat with any fixed period.
    fn position(&self, number: usize) -> usize {
        let total = self.data.size.records;
        let (start, end) = (number * total / self.size, (number + 1) * total / self.size);
        start + random::below(random::draw(0, number as u64), end - start)
    }

    fn has_all(&self) -> bool {
        self.data.records.len() == self.data.size.records
    }

    /// How many of this rank's records come before that position in the pass. They are in order.
    fn records_before(&self, position: usize) -> usize {
        if self.has_all() {
            return position;
        }
        let (mut low, mut high) = (0, self.data.records.len());
        while low < high {
            let middle = low.midpoint(high);
            let is_before = self.data.position(middle) < position;
            (low, high) = if is_before { (middle + 1, high) } else { (low, middle) };
        }
        low
    }
}

impl SampledKeys {
    fn group(&mut self, mut found: Vec<Occurrence>) {
        found.sort_unstable_by_key(|&[key, _]| key);
        for same in found.chunk_by(|one, other| one[0] == other[0]) {
            let first = self.occurrences.len();
            self.keys.push(same[0][0]);
            self.occurrences.resize(first + self.parts, 0);
            same.iter().for_each(|&[_, part]| self.occurrences[first + part as usize] += 1);
        }
        self.earlier = vec![0; self.occurrences.len()];
    }
}

fn send_to_owners(by_slot: &mut [Vec<Occurrence>], parts: usize, ranks: &Ranks) -> Result<()> {
    let partition = KeyPartition::of(ranks);
    let mut by_owner = vec![Vec::new(); ranks.count()];
    for (slot, found) in by_slot.iter_mut().enumerate() {
        for [key, part] in found.drain(..) {
            by_owner[partition.owner_of(key)].extend([(slot * parts) as u64 + part, key]);
        }
    }
    let sent: Vec<&[u8]> = by_owner.iter().map(|pairs| bytemuck::cast_slice(pairs)).collect();
    for message in ranks.all_to_all_bytes(Op::SURVEY_KEYS, &sent)?.iter() {
        for pair in cast::<u64>(message)?.chunks_exact(2) {
            let found = by_slot.get_mut(pair[0] as usize / parts);
            let found = found.ok_or_else(|| Error::state("the ranks have different slots"))?;
            found.push([pair[1], pair[0] % parts as u64]);
        }
    }
    Ok(())
}
