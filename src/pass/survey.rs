//! Counts, in a sample of a pass, how often each slot has a value and how many of its keys are new.
//!
//! The sample depends only on the records' places in the pass of all ranks. A key is new if the
//! table lacked it when the pass began.

use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::wrapper::{OpenPass, no_open_pass};
use super::{Pass, RankData, Wrapper};
use crate::distributed::{Op, Ranks, cast};
use crate::error::{Error, Result};
use crate::input::{Coverage, Place};
use crate::random;
use crate::runtime::{Pool, read};
use crate::table::KeyPartition;

/// One record in this many is sampled, but no fewer and no more than the bounds.
const STRIDE: usize = 256;
const SAMPLE_BOUNDS: (usize, usize) = (1024, 8192);
/// Keys cost a sort and a lookup, so only every so many sampled records give theirs,
const KEY_STRIDE: usize = 4;
/// and only the last few of a list.
const KEYS_PER_CELL: usize = 4;
const TASK_RECORDS: usize = 128;

/// What the sample of all ranks has in one slot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SlotCounts {
    pub coverage: Coverage,
    /// Occurrences of keys, without that of the empty cell, and those whose key the table had.
    pub keys: u64,
    pub known_keys: u64,
    pub distinct_keys: u64,
}

/// The distinct keys that this rank owns of one slot's sample, and how often each occurs.
struct SampledKeys {
    /// Among the feature slots.
    slot: usize,
    table: usize,
    keys: Vec<u64>,
    occurrences: Vec<u64>,
}

/// It begins before the pass's first push, and finishes before its end. All ranks make both calls.
pub struct Survey {
    wrapper: Arc<Wrapper>,
    pass: Weak<Pass>,
    names: Vec<String>,
    counts: Vec<SlotCounts>,
    unchecked: Vec<SampledKeys>,
    /// The size of the sample, over all ranks.
    pub records: usize,
}

impl Survey {
    pub fn begin(wrapper: &Arc<Wrapper>) -> Result<Self> {
        wrapper.check_usable()?;
        let state = read(&wrapper.state);
        let open = state.open.as_ref().ok_or_else(no_open_pass)?;
        if open.has_pushed() {
            return Err(Error::state("a survey must begin before the pass's first push"));
        }
        let data = &open.pass.data;
        let total = data.size.records;
        let size = (total / STRIDE).clamp(SAMPLE_BOUNDS.0, SAMPLE_BOUNDS.1).min(total);
        let sample = |step| -> Vec<_> {
            let numbers = (0..size).step_by(step);
            numbers.filter_map(|number| own_record(data, position(number, size, total))).collect()
        };
        let pool = wrapper.tables().runtime().pool();
        let mut counts = vec![SlotCounts::default(); data.records.feature_slots().count()];
        for part in pool.map(sample(1).chunks(TASK_RECORDS), |part| data.records.coverage(part)) {
            counts.iter_mut().zip(part).for_each(|(sum, part)| sum.coverage.merge(part));
        }
        let with_keys = sample((KEY_STRIDE * size).div_ceil(SAMPLE_BOUNDS.0).clamp(1, KEY_STRIDE));
        let mut survey = Self {
            wrapper: Arc::clone(wrapper),
            pass: Arc::downgrade(&open.pass),
            names: data.records.feature_slots().map(|(slot, _)| slot.name.clone()).collect(),
            counts,
            unchecked: sampled_keys(data, &with_keys, wrapper.ranks(), pool)?,
            records: size,
        };
        // If a GPU's earlier rows are still on their way back, it has all of this pass. The table
        // then gets none of this pass's rows before its end, so its keys can wait until then.
        survey.look_up(open, |table| !open.tables[table].rows.table().is_writing_back());
        Ok(survey)
    }

    /// The counts of each slot, by name.
    pub fn finish(mut self) -> Result<Vec<(String, SlotCounts)>> {
        let wrapper = Arc::clone(&self.wrapper);
        wrapper.ranks().all_or_error(Op::SURVEY_COUNTS, || {
            wrapper.check_usable()?;
            let state = read(&wrapper.state);
            let open = state.open.as_ref().filter(|open| open.is(&self.pass));
            let open = open.ok_or_else(no_open_pass)?;
            for sampled in &self.unchecked {
                open.tables[sampled.table].rows.table().wait_for_write_back()?;
            }
            self.look_up(open, |_| true);
            Ok(())
        })?;
        let mut sums = vec![SlotCounts::default(); self.names.len()];
        for of_rank in wrapper.ranks().all_gather(Op::SURVEY_COUNTS, self.counts)? {
            for (sum, part) in sums.iter_mut().zip(of_rank) {
                sum.coverage.merge(part.coverage);
                sum.keys += part.keys;
                sum.known_keys += part.known_keys;
                sum.distinct_keys += part.distinct_keys;
            }
        }
        Ok(self.names.into_iter().zip(sums).collect())
    }

    fn look_up(&mut self, open: &OpenPass, is_ready: impl Fn(usize) -> bool) {
        for table in (0..open.tables.len()).filter(|&table| is_ready(table)) {
            let slots: Vec<_> = self.unchecked.extract_if(.., |it| it.table == table).collect();
            if slots.is_empty() {
                continue;
            }
            let keys: Vec<_> = slots.iter().flat_map(|it| &it.keys).copied().collect();
            let mut exist = open.tables[table].rows.which_exist(&keys).into_iter();
            for SampledKeys { slot, occurrences, .. } in slots {
                let counts = &mut self.counts[slot];
                for (count, exists) in occurrences.into_iter().zip(&mut exist) {
                    counts.keys += count;
                    counts.known_keys += count * u64::from(exists);
                    counts.distinct_keys += 1;
                }
            }
        }
    }
}

/// A random place in one of `size` equal stretches, since logs may repeat with any fixed period.
fn position(number: usize, size: usize, total: usize) -> usize {
    let (start, end) = (number * total / size, (number + 1) * total / size);
    start + random::below(random::draw(0, number as u64), end - start)
}

/// The record at that position in the pass, if this rank has it. Its records are in order.
fn own_record(data: &RankData, position: usize) -> Option<usize> {
    let len = data.records.len();
    if len == data.size.records {
        return Some(position);
    }
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) =
            if data.position(middle) < position { (middle + 1, high) } else { (low, middle) };
    }
    (low < len && data.position(low) == position).then_some(low)
}

fn sampled_keys(
    data: &RankData,
    chosen: &[usize],
    ranks: &Ranks,
    pool: &Pool,
) -> Result<Vec<SampledKeys>> {
    let records = &data.records;
    let mut slots = Vec::new();
    for (slot, (declared, place)) in records.feature_slots().enumerate() {
        let Place::Keys(cell) = *place else { continue };
        let table = data.tables.iter().position(|table| table.slots.binary_search(&cell).is_ok());
        let table = table.ok_or_else(|| Error::state("a slot has no table"))?;
        let empty = declared.empty_key();
        let mut keys = Vec::with_capacity(chosen.len());
        for &record in chosen {
            let last = records.keys.cell(record, cell).iter().rev().take(KEYS_PER_CELL);
            keys.extend(last.filter(|&&key| key != empty));
        }
        slots.push(SampledKeys { slot, table, keys, occurrences: Vec::new() });
    }
    if !ranks.is_alone() {
        send_to_owners(&mut slots, ranks)?;
    }
    pool.for_each(&mut slots, |SampledKeys { keys, occurrences, .. }| {
        keys.sort_unstable();
        *occurrences = keys.chunk_by(u64::eq).map(|same| same.len() as u64).collect();
        keys.dedup();
    });
    Ok(slots)
}

fn send_to_owners(slots: &mut [SampledKeys], ranks: &Ranks) -> Result<()> {
    let partition = KeyPartition::of(ranks);
    let mut by_owner = vec![Vec::new(); ranks.count()];
    for (number, sampled) in slots.iter_mut().enumerate() {
        for key in sampled.keys.drain(..) {
            by_owner[partition.owner_of(key)].extend([number as u64, key]);
        }
    }
    let parts: Vec<&[u8]> = by_owner.iter().map(|pairs| bytemuck::cast_slice(pairs)).collect();
    for message in ranks.all_to_all_bytes(Op::SURVEY_KEYS, &parts)?.iter() {
        for pair in cast::<u64>(message)?.chunks_exact(2) {
            let sampled = slots.get_mut(pair[0] as usize);
            sampled
                .ok_or_else(|| Error::state("the ranks have different slots"))?
                .keys
                .push(pair[1]);
        }
    }
    Ok(())
}
