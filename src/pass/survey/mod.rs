//! Counts, in a sample of a pass, how often each slot has a value and how many of its keys are new.
//!
//! The sample depends only on the records' places in the pass of all ranks. A pass may be divided
//! into equal parts. A key is new to a part if the table lacked it when the pass began, and no
//! record of an earlier part has it.

mod counts;
mod earlier;
mod sample;

use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

pub use counts::{KeyCounts, Spellings};

pub(super) use self::sample::Sample;
use self::sample::SampledKeys;
use super::step::OpenTable;
use super::wrapper::{OpenPass, no_open_pass};
use super::{Pass, Wrapper};
use crate::distributed::Op;
use crate::error::{Error, Result, require};
use crate::input::Coverage;
use crate::runtime::read;
use crate::table::{Outlook, RecordHeader};

/// For a gate, one record in this many is sampled, but no fewer and no more than the bounds.
const STRIDE: usize = 256;
const SAMPLE_BOUNDS: (usize, usize) = (1024, 8192);
/// Keys cost a sort and a lookup, so only every so many of those records give theirs,
const KEY_STRIDE: usize = 4;
/// and only the last few of a list.
const KEYS_PER_CELL: usize = 4;
const TASK_RECORDS: usize = 128;
const MAX_PARTS: usize = 8;

/// What to sample.
pub enum SurveyPlan {
    /// The coverage of every slot, and a few keys.
    Gate,
    /// All keys of so many records. `label` tells how often an occurrence comes with a click.
    Keys { records: usize, parts: usize, label: Option<String> },
}

/// What the sample of all ranks has in one slot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SlotCounts {
    /// Only for a gate.
    pub coverage: Coverage,
    /// Empty unless the slot is embedded.
    pub parts: Vec<KeyCounts>,
    /// Whether the pass has pushed any of its keys.
    pub is_learned: bool,
}

/// It begins before the pass's first push, and finishes before its end. All ranks make both calls.
pub struct Survey {
    wrapper: Arc<Wrapper>,
    pass: Weak<Pass>,
    names: Vec<String>,
    counts: Vec<SlotCounts>,
    unchecked: Vec<SampledKeys>,
    click_rate: f64,
    /// The size of the sample, over all ranks.
    pub records: usize,
}

impl Survey {
    pub fn begin(wrapper: &Arc<Wrapper>, plan: &SurveyPlan) -> Result<Self> {
        wrapper.check_usable()?;
        let state = read(&wrapper.state);
        let open = state.open.as_ref().ok_or_else(no_open_pass)?;
        if open.has_pushed() {
            return Err(Error::state("a survey must begin before the pass's first push"));
        }
        let data = &open.pass.data;
        let (ranks, pool) = (wrapper.ranks(), wrapper.tables().runtime().pool());
        let total = data.size.records;
        let (size, parts) = match *plan {
            SurveyPlan::Gate => ((total / STRIDE).clamp(SAMPLE_BOUNDS.0, SAMPLE_BOUNDS.1), 1),
            SurveyPlan::Keys { records, parts, .. } => (records, parts),
        };
        require!((1..=MAX_PARTS).contains(&parts), "parts must be from 1 to {MAX_PARTS}");
        let sample = Sample { data, size: size.min(total), parts };
        let names: Vec<_> = data.records.feature_slots().map(|(it, _)| it.name.clone()).collect();
        let mut counts = vec![SlotCounts::default(); names.len()];
        let mut click_rate = 0.0;
        let (step, keys_per_cell) = match plan {
            SurveyPlan::Gate => {
                let chosen = sample.own_records(1);
                for part in pool.map(chosen.chunks(TASK_RECORDS), |it| data.records.coverage(it)) {
                    counts.iter_mut().zip(part).for_each(|(sum, part)| sum.coverage.merge(part));
                }
                let step = (KEY_STRIDE * sample.size).div_ceil(SAMPLE_BOUNDS.0);
                (step.clamp(1, KEY_STRIDE), KEYS_PER_CELL)
            }
            SurveyPlan::Keys { label, .. } => {
                let label = names.iter().position(|name| Some(name) == label.as_ref());
                if let Some(label) = label.filter(|_| parts > 1) {
                    let own = data.records.coverage(&sample.own_records(1))[label].filled;
                    let clicks: u64 = ranks.all_gather(Op::SURVEY_COUNTS, own)?.into_iter().sum();
                    click_rate = clicks as f64 / sample.size.max(1) as f64;
                }
                (1, usize::MAX)
            }
        };
        let mut unchecked = sample.keys(step, keys_per_cell, &mut counts, ranks, pool)?;
        if parts > 1 {
            let keeps_all = |table: &OpenTable| {
                table.rows.table().outlook(click_rate).absence(None, 1).from_export == 0.0
            };
            let enough = if open.tables.iter().all(keeps_all) { 1 } else { u64::MAX };
            earlier::count(&sample, &mut unchecked, enough, ranks, pool)?;
        }
        let (wrapper, pass) = (Arc::clone(wrapper), Arc::downgrade(&open.pass));
        let records = sample.size;
        let mut survey = Self { wrapper, pass, names, counts, unchecked, click_rate, records };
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
            for (name, counts) in self.names.iter().zip(&mut self.counts) {
                if !counts.parts.is_empty() {
                    let (table, slot) = open.pass.locate_slot(name)?;
                    counts.is_learned = open.tables[table].counted.has_any(slot as usize);
                }
            }
            Ok(())
        })?;
        let mut sums = vec![SlotCounts::default(); self.names.len()];
        for of_rank in wrapper.ranks().all_gather(Op::SURVEY_COUNTS, self.counts)? {
            for (sum, own) in sums.iter_mut().zip(of_rank) {
                sum.coverage.merge(own.coverage);
                sum.is_learned |= own.is_learned;
                sum.parts.resize_with(own.parts.len(), KeyCounts::default);
                sum.parts.iter_mut().zip(own.parts).for_each(|(sum, part)| sum.merge(part));
            }
        }
        Ok(self.names.into_iter().zip(sums).collect())
    }

    fn look_up(&mut self, open: &OpenPass, is_ready: impl Fn(usize) -> bool) {
        let slots: Vec<_> = self.unchecked.extract_if(.., |it| is_ready(it.table)).collect();
        let pool = self.wrapper.tables().runtime().pool();
        let tallies = pool.map(&slots, |sampled| {
            let rows = &open.tables[sampled.table].rows;
            tally(sampled, &rows.headers(&sampled.keys), &rows.table().outlook(self.click_rate))
        });
        for (sampled, parts) in slots.iter().zip(tallies) {
            let sums = self.counts[sampled.slot].parts.iter_mut();
            sums.zip(parts).for_each(|(sum, part)| sum.merge(part));
        }
    }
}

/// `headers` are the table's, for the sampled keys that it has.
fn tally(
    sampled: &SampledKeys,
    headers: &[Option<RecordHeader>],
    outlook: &Outlook,
) -> Vec<KeyCounts> {
    let mut parts = vec![KeyCounts::default(); sampled.parts];
    for (number, (&key, &header)) in sampled.keys.iter().zip(headers).enumerate() {
        for (part, counts) in parts.iter_mut().enumerate() {
            let at = number * sampled.parts + part;
            let (occurrences, earlier) = (sampled.occurrences[at], sampled.earlier[at]);
            if occurrences > 0 {
                let is_known = header.is_some() || earlier > 0;
                counts.add_key(key, occurrences, is_known, &sampled.spellings);
                counts.add_absence(occurrences, outlook.absence(header, earlier));
            }
        }
    }
    parts
}
