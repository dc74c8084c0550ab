//! A step's gradients: their checks, and which of their occurrences count.

use super::batch::RecordSpan;
use super::counted::{CountStatus, CountedOccurrences};
use super::{Batch, Blame, Pass};
use crate::device::{InputArray, Lookup, MAX_SHOWS, PullSpec, Push};
use crate::error::{Error, Result, require};
use crate::indices::RecordIndices;
use crate::table::{Occurrence, Table};

/// The gradient of the step's mean loss with respect to what one pull gave.
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    pub batch: &'a Batch,
    pub spec: PullSpec<'a>,
    pub values: InputArray<'a>,
    /// One per record; `None` means one show each.
    pub shows: Option<InputArray<'a>>,
    /// One per record; `None` means no clicks.
    pub clicks: Option<InputArray<'a>>,
}

/// Which occurrences add their shows and clicks to the rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counting {
    All,
    None,
    /// Those that have not been counted yet in this pass.
    Once,
}

#[derive(Clone, Copy)]
pub struct StepOptions {
    pub counting: Counting,
    /// What the loss was multiplied by.
    pub loss_scale: f32,
    /// On a GPU, the address of a float. The step is then not waited for: it sets that to 1 if it is
    /// refused, and does nothing unless that is 0. [`super::Wrapper::confirm`] must follow.
    pub gate: Option<u64>,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self { counting: Counting::Once, loss_scale: 1.0, gate: None }
    }
}

/// One of a step's batches, and which of its slots were pulled.
struct StepBatch<'a> {
    batch: &'a Batch,
    records: RecordIndices<'a>,
    is_pulled: Vec<bool>,
}

/// One table's part of a step, whose arguments have been checked.
pub(super) struct CheckedStep<'a> {
    pub gradients: &'a [Gradient<'a>],
    pub status: CountStatus,
    /// What the gradients are multiplied by.
    pub scale: f32,
    batches: Vec<StepBatch<'a>>,
    lookups: Vec<Lookup<'a>>,
    /// For each gradient, [`Push::is_repeat`].
    repeats: Vec<Vec<bool>>,
    /// For each gradient, [`Push::admits`].
    admits: Vec<Option<Vec<bool>>>,
}

impl<'a> CheckedStep<'a> {
    /// `records` are those of the step's batches, over all tables.
    pub fn new(
        pass: &'a Pass,
        table: &Table,
        counted: &CountedOccurrences,
        gradients: &'a [Gradient<'a>],
        records: usize,
        StepOptions { counting, loss_scale, .. }: StepOptions,
        needs_draws: bool,
    ) -> Result<Self> {
        require!(
            loss_scale.is_normal() && loss_scale > 0.0,
            "loss_scale must be positive and finite, not {loss_scale}"
        );
        let mut batches = Vec::<StepBatch<'_>>::new();
        let mut lookups = Vec::new();
        let mut repeats = Vec::new();
        for gradient @ &Gradient { batch, spec, .. } in gradients {
            gradient.check_counts()?;
            let lookup = batch.lookup(pass, spec)?;
            let columns = table.layout().columns(spec.has_counts);
            check_len("grad", gradient.values.len(), lookup.output_rows() * columns)?;
            let known = batches.iter().rposition(|entry| std::ptr::eq(entry.batch, batch));
            let index = known.unwrap_or_else(|| {
                let is_pulled = vec![false; pass.slots_of(spec.table).len()];
                batches.push(StepBatch { batch, records: lookup.records, is_pulled });
                batches.len() - 1
            });
            let mark = |slot: usize| std::mem::replace(&mut batches[index].is_pulled[slot], true);
            repeats.push(lookup.slots().map(mark).collect::<Vec<_>>());
            lookups.push(lookup);
        }
        let has_admission = table.config().has_admission();
        let limit = if has_admission { Occurrence::ADMITS } else { u32::MAX };
        let size = |lookup: &Lookup<'_>| lookup.cell_count().max(lookup.key_count());
        require!(
            (lookups.len() <= 1 && !has_admission)
                || lookups.iter().map(size).sum::<usize>() < limit as usize,
            "a step must have fewer than {limit} keys and bags"
        );
        let draw = |lookup: &Lookup<'_>| {
            let admission = pass.tables[lookup.spec.table].admission.as_ref();
            admission.filter(|_| needs_draws).map(|admission| admission.draw(lookup))
        };
        let admits = lookups.iter().map(draw).collect();
        let status = match counting {
            Counting::All => CountStatus { has_counted: false, has_uncounted: true },
            Counting::None => CountStatus { has_counted: true, has_uncounted: false },
            Counting::Once => batches
                .iter()
                .map(|entry| counted.status(entry.records, &entry.is_pulled))
                .fold(CountStatus::default(), CountStatus::union),
        };
        let scale = records as f32 / loss_scale;
        Ok(Self { gradients, status, scale, batches, lookups, repeats, admits })
    }

    /// One for each gradient. So is each list of flags in `to_count`.
    pub fn pushes<'b>(&'b self, to_count: Option<&'b [Vec<bool>]>) -> Vec<Push<'b>> {
        let push = |(number, gradient): (usize, &Gradient<'b>)| Push {
            lookup: self.lookups[number],
            gradient: gradient.values,
            shows: gradient.shows,
            clicks: gradient.clicks,
            is_repeat: &self.repeats[number],
            to_count: to_count.map(|flags| &*flags[number]),
            admits: self.admits[number].as_deref(),
        };
        self.gradients.iter().enumerate().map(push).collect()
    }

    pub fn mark_as_counted(&self, counted: &mut CountedOccurrences) {
        self.batches.iter().for_each(|entry| counted.insert(entry.records, &entry.is_pulled));
    }

    /// What [`Self::mark_as_counted`] would mark, for later.
    pub fn pulled_slots(&self) -> Vec<(RecordSpan, Vec<bool>)> {
        self.batches
            .iter()
            .map(|entry| (entry.batch.span.clone(), entry.is_pulled.clone()))
            .collect()
    }

    /// For each push, which of its cells have not been counted.
    pub fn uncounted_cells(&self, counted: &CountedOccurrences) -> Vec<Vec<bool>> {
        let of_push = |lookup: &Lookup<'_>| {
            let of_record =
                |record| lookup.slots().map(move |slot| !counted.contains(record, slot));
            lookup.records.iter().flat_map(of_record).collect()
        };
        self.lookups.iter().map(of_push).collect()
    }
}

/// Each of the gradients' batches once, in the order in which they first occur.
pub(super) fn distinct_batches<'a>(gradients: &[Gradient<'a>]) -> Vec<&'a Batch> {
    let mut batches: Vec<&Batch> = Vec::new();
    for &Gradient { batch, .. } in gradients {
        if !batches.iter().any(|&known| std::ptr::eq(known, batch)) {
            batches.push(batch);
        }
    }
    batches
}

pub(super) fn check_len(name: &str, len: usize, wanted: usize) -> Result<()> {
    require!(len == wanted, "{name} has {len} values, but the batch needs {wanted}");
    Ok(())
}

impl Gradient<'_> {
    /// Values in a device's memory are left for the device to check.
    fn check_counts(&self) -> Result<()> {
        let records = self.batch.len();
        for (name, counts) in [("shows", self.shows), ("clicks", self.clicks)] {
            let len = counts.map_or(records, InputArray::len);
            require!(len == records, "{name} has {len} values for {records} records");
        }
        let on_host = |counts: Option<_>| counts.map(InputArray::on_host).transpose();
        let (Ok(shows), Ok(clicks)) = (on_host(self.shows), on_host(self.clicks)) else {
            return Ok(());
        };
        for record in 0..records {
            let show = shows.map_or(1.0, |shows| shows[record]);
            let click = clicks.map_or(0.0, |clicks| clicks[record]);
            for (name, count, max) in [("shows", show, MAX_SHOWS), ("clicks", click, show)] {
                if !(0.0..=max).contains(&count) {
                    let error = Error::Data(format!(
                        "{name} must be from 0 to {max}, but record {record} of the batch has \
                         {count}; nothing was updated"
                    ));
                    return Err(self.batch.blame(Blame::record(record))(error));
                }
            }
        }
        Ok(())
    }
}
