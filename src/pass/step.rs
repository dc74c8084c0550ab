//! One sparse step: the gradients of any number of pulls, from any number of batches.

use super::ledger::Ledger;
use super::{Batch, Pass};
use crate::device::{Device, Input, MOST_SHOWS, Pick, Push, Refusal};
use crate::error::{Error, Result, require};
use crate::feed::Selection;
use crate::table::{PassRows, Step};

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

/// Returns false if a bad gradient was skipped.
pub(super) fn apply(
    pass: &Pass,
    device: &mut dyn Device,
    rows: &mut PassRows,
    ledger: &mut Ledger,
    gradients: &[Gradient<'_>],
    StepOptions { counting, loss_scale }: StepOptions,
) -> Result<bool> {
    require!(
        loss_scale.is_normal() && loss_scale > 0.0,
        "loss_scale must be positive and finite, not {loss_scale}"
    );
    let selections: Vec<_> = gradients.iter().map(|gradient| gradient.batch.records()).collect();
    let (mut members, mut lookups, mut repeats) =
        (Vec::<Member<'_>>::new(), Vec::new(), Vec::new());
    for (gradient @ &Gradient { batch, pick, .. }, records) in gradients.iter().zip(&selections) {
        gradient.check_counts()?;
        let lookup = batch.lookup(pass, records, pick)?;
        let columns = rows.table().layout().columns(pick.has_counts);
        check_len("grad", gradient.values.len(), lookup.rows() * columns)?;
        let known = members.iter().rposition(|member| std::ptr::eq(member.batch, batch));
        let member = known.unwrap_or_else(|| {
            let is_pulled = vec![false; pass.records.schema.widths().keys];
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
    let pushes =
        gradients.iter().zip(lookups).zip(&repeats).map(|((gradient, lookup), is_repeat)| {
            let Gradient { values, shows, clicks, .. } = *gradient;
            Push { lookup, gradient: values, shows, clicks, is_repeat, is_counted: None }
        });
    let pushes: Vec<_> = pushes.collect();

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
    let step = Step { scale: records as f32 / loss_scale, count: !has_old, learn: true };
    if let Some(refusal) = device.push(rows, &pushes, step)? {
        return refuse(refusal, &pushes, step, rows).map(|()| false);
    }
    if has_old && has_new {
        count_the_rest(device, rows, ledger, &pushes, step)?;
    }
    if has_new {
        members.iter().for_each(|member| ledger.add(&member.records, &member.is_pulled));
    }
    Ok(true)
}

/// After a step that counted nothing, counts those of its occurrences that never have. It is a
/// push of its own, since a rule divides by all of a key's occurrences, counted or not.
fn count_the_rest(
    device: &mut dyn Device,
    rows: &mut PassRows,
    ledger: &Ledger,
    pushes: &[Push<'_>],
    step: Step,
) -> Result<()> {
    let new_cells = |Push { lookup, .. }: &Push<'_>| -> Vec<bool> {
        let of_record = |record| lookup.slots().map(move |slot| !ledger.has(record, slot));
        lookup.records.iter().flat_map(of_record).collect()
    };
    let flags: Vec<_> = pushes.iter().map(new_cells).collect();
    let pushes =
        pushes.iter().zip(&flags).map(|(push, flags)| Push { is_counted: Some(flags), ..*push });
    let step = Step { count: true, learn: false, ..step };
    device.push(rows, &pushes.collect::<Vec<_>>(), step).map(drop)
}

/// Succeeds if the step is to be skipped.
fn refuse(refusal: Refusal, pushes: &[Push<'_>], step: Step, rows: &PassRows) -> Result<()> {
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
    rows.table().refuse_gradient(value * step.scale, &place)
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
                    return Err(Error::Data(format!(
                        "{name} must be from 0 to {most}, but record {record} of the batch has \
                         {count}; nothing was updated"
                    )));
                }
            }
        }
        Ok(())
    }
}
