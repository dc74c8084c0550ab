//! A step's gradients: their checks, and which of their occurrences count.

use super::ledger::Ledger;
use super::{Batch, Blame, Pass};
use crate::device::{Input, Lookup, MOST_SHOWS, Pick, Push, Refusal};
use crate::error::{Error, Result, require};
use crate::input::Selection;
use crate::table::Table;

/// The gradient of the step's mean loss with respect to what one pull gave.
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    pub batch: &'a Batch,
    pub pick: Pick<'a>,
    pub values: Input<'a>,
    /// One per record; `None` means one show each.
    pub shows: Option<Input<'a>>,
    /// One per record; `None` means no clicks.
    pub clicks: Option<Input<'a>>,
}

/// Which occurrences add their shows and clicks to the rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counting {
    All,
    None,
    /// Those that have not counted yet in this pass.
    Once,
}

#[derive(Clone, Copy)]
pub struct StepOptions {
    pub counting: Counting,
    /// What the loss was multiplied by.
    pub loss_scale: f32,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self { counting: Counting::Once, loss_scale: 1.0 }
    }
}

/// One of a step's batches, and which of its slots were pulled.
struct Member<'a> {
    batch: &'a Batch,
    records: Selection<'a>,
    is_pulled: Vec<bool>,
}

/// Whether some of a step's occurrences have counted before in the pass, and whether some have not.
#[derive(Clone, Copy, Default)]
pub(super) struct Survey {
    pub has_old: bool,
    pub has_new: bool,
}

/// A step whose arguments have been checked.
pub(super) struct Prepared<'a> {
    pub gradients: &'a [Gradient<'a>],
    pub survey: Survey,
    /// What the gradients are multiplied by.
    pub scale: f32,
    members: Vec<Member<'a>>,
    lookups: Vec<Lookup<'a>>,
    repeats: Vec<Vec<bool>>,
}

impl<'a> Prepared<'a> {
    pub fn new(
        pass: &'a Pass,
        table: &Table,
        ledger: &Ledger,
        gradients: &'a [Gradient<'a>],
        selections: &'a [Selection<'a>],
        StepOptions { counting, loss_scale }: StepOptions,
    ) -> Result<Self> {
        require!(
            loss_scale.is_normal() && loss_scale > 0.0,
            "loss_scale must be positive and finite, not {loss_scale}"
        );
        let (mut members, mut lookups, mut repeats) =
            (Vec::<Member<'_>>::new(), Vec::new(), Vec::new());
        for (gradient @ &Gradient { batch, pick, .. }, records) in gradients.iter().zip(selections)
        {
            gradient.check_counts()?;
            let lookup = batch.lookup(pass, records, pick)?;
            let columns = table.layout().columns(pick.has_counts);
            check_len("grad", gradient.values.len(), lookup.rows() * columns)?;
            let known = members.iter().rposition(|member| std::ptr::eq(member.batch, batch));
            let member = known.unwrap_or_else(|| {
                let is_pulled = vec![false; pass.records().schema.widths().keys];
                members.push(Member { batch, records: records.clone(), is_pulled });
                members.len() - 1
            });
            let mark = |slot: usize| std::mem::replace(&mut members[member].is_pulled[slot], true);
            repeats.push(lookup.slots().map(mark).collect::<Vec<_>>());
            lookups.push(lookup);
        }
        require!(
            lookups.len() <= 1
                || lookups.iter().map(|lookup| lookup.cells().max(lookup.keys())).sum::<usize>()
                    < u32::MAX as usize,
            "a step must have fewer than {} keys and bags",
            u32::MAX
        );
        let (has_old, has_new) = match counting {
            Counting::All => (false, true),
            Counting::None => (true, false),
            Counting::Once => {
                let surveys =
                    members.iter().map(|member| ledger.survey(&member.records, &member.is_pulled));
                surveys.fold((false, false), |a, b| (a.0 || b.0, a.1 || b.1))
            }
        };
        let records: usize = members.iter().map(|member| member.batch.len()).sum();
        let (survey, scale) = (Survey { has_old, has_new }, records as f32 / loss_scale);
        Ok(Self { gradients, survey, scale, members, lookups, repeats })
    }

    /// `is_counted` has the flags of each.
    pub fn pushes<'b>(&'b self, is_counted: Option<&'b [Vec<bool>]>) -> Vec<Push<'b>> {
        let push = |(number, gradient): (usize, &Gradient<'b>)| Push {
            lookup: self.lookups[number],
            gradient: gradient.values,
            shows: gradient.shows,
            clicks: gradient.clicks,
            record_slots: None,
            is_repeat: &self.repeats[number],
            is_counted: is_counted.map(|flags| &*flags[number]),
        };
        self.gradients.iter().enumerate().map(push).collect()
    }

    pub fn note_as_counted(&self, ledger: &mut Ledger) {
        self.members.iter().for_each(|member| ledger.add(&member.records, &member.is_pulled));
    }

    /// For each push, which of its cells have never counted.
    pub fn new_cells(&self, ledger: &Ledger) -> Vec<Vec<bool>> {
        let of_push = |lookup: &Lookup<'_>| {
            let of_record = |record| lookup.slots().map(move |slot| !ledger.has(record, slot));
            lookup.records.iter().flat_map(of_record).collect()
        };
        self.lookups.iter().map(of_push).collect()
    }
}

/// Succeeds if the step is to be skipped.
pub(super) fn refuse<'a>(
    refusal: Refusal,
    pushes: &[Push<'_>],
    batch_of: impl Fn(usize) -> &'a Batch,
    scale: f32,
    table: &Table,
) -> Result<()> {
    let Refusal::Gradient { push, row, value } = refusal else {
        return Err(Error::Data(format!(
            "a record's clicks must be from 0 to its shows, and those at most {MOST_SHOWS:e}; \
             nothing was updated"
        )));
    };
    let lookup = pushes[push].lookup;
    let (record, slot) = lookup.origin(row).unwrap_or_default();
    let slot = lookup.data.records.schema.embedded_names().nth(slot).unwrap_or_default();
    let place = format!("slot '{slot}' in record {record} of the batch, times the batch size,");
    let blame = Blame { record: Some(record), slot: Some(slot.to_owned()) };
    let error = batch_of(push).blame(blame);
    table.refuse_gradient(value * scale, &place).map_err(error)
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
            let len = counts.map_or(records, Input::len);
            require!(len == records, "{name} has {len} values for {records} records");
        }
        let on_host = |counts: Option<_>| counts.map(Input::on_host).transpose();
        let (Ok(shows), Ok(clicks)) = (on_host(self.shows), on_host(self.clicks)) else {
            return Ok(());
        };
        for record in 0..records {
            let show = shows.map_or(1.0, |shows| shows[record]);
            let click = clicks.map_or(0.0, |clicks| clicks[record]);
            for (name, count, most) in [("shows", show, MOST_SHOWS), ("clicks", click, show)] {
                if !(0.0..=most).contains(&count) {
                    let error = Error::Data(format!(
                        "{name} must be from 0 to {most}, but record {record} of the batch has \
                         {count}; nothing was updated"
                    ));
                    return Err(self.batch.blame(Blame::record(record))(error));
                }
            }
        }
        Ok(())
    }
}
