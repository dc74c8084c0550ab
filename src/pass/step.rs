//! One sparse step: the gradients of any number of pulls, from any number of batches and tables.
//!
//! Every table's part is *staged* before any is applied, so a bad gradient in one changes none.

use super::batch::RecordSpan;
use super::counted::{CountStatus, CountedOccurrences};
use super::exchange::{Link, ReceivedSums, ShardedPush};
use super::gradients::{CheckedStep, distinct_batches};
use super::refusal::refuse;
use super::{Gradient, Pass, StepOptions};
use crate::device::{Device, Push, Refusal};
use crate::error::Result;
use crate::table::{PassRows, Step};

/// A table during a pass.
pub(super) struct OpenTable {
    pub rows: PassRows,
    pub counted: CountedOccurrences,
    /// The steps that have had a gradient for it, refused ones included.
    pub pushes: u64,
    /// Those of them that are behind a gate, and may turn out to have done nothing.
    pub unconfirmed: u64,
}

/// What a step behind a gate leaves for the host to note, once it is known to have been taken.
#[derive(Clone)]
pub(super) struct Unconfirmed {
    pub table: usize,
    /// The records that it has counted, and in which slots.
    pub counted: Vec<(RecordSpan, Vec<bool>)>,
}

/// One table's part of a step.
pub(super) struct TableStep<'a> {
    pub pass: &'a Pass,
    pub link: Link<'a>,
    /// The table's.
    pub number: usize,
    pub device: &'a mut dyn Device,
    pub rows: &'a mut PassRows,
    pub gradients: &'a [Gradient<'a>],
    counted: &'a mut CountedOccurrences,
    /// The steps that the table has taken or queued before it.
    steps: u64,
}

/// For each gradient, which of its cells to count. With these, a push only counts, and does not learn.
type ToCount<'a> = Option<&'a [Vec<bool>]>;

/// Returns false if a bad gradient was skipped. Behind a gate, it adds to `unconfirmed`.
pub(super) fn apply(
    pass: &Pass,
    devices: &mut [Box<dyn Device>],
    tables: &mut [OpenTable],
    link: Link<'_>,
    gradients: &[Gradient<'_>],
    options: StepOptions,
    unconfirmed: &mut Vec<Unconfirmed>,
) -> Result<bool> {
    let ranks = link.ranks;
    let records = distinct_batches(gradients).iter().map(|batch| batch.len()).sum();
    let of_table = |number| gradients.iter().filter(move |it| it.spec.table == number).copied();
    let by_table: Vec<Vec<_>> =
        (0..tables.len()).map(|number| of_table(number).collect()).collect();
    let mut staged = Vec::new();
    let parts = tables.iter_mut().zip(devices).zip(&by_table).enumerate();
    for (number, ((OpenTable { rows, counted, pushes, unconfirmed }, device), gradients)) in parts {
        if gradients.is_empty() {
            continue;
        }
        *pushes += 1;
        let needs_draws = !(ranks.is_alone() && device.draws_admission());
        let table = rows.table();
        let checked =
            CheckedStep::new(pass, table, counted, gradients, records, options, needs_draws);
        let (device, steps) = (&mut **device, table.steps().wrapping_add(*unconfirmed));
        let mut part = TableStep { pass, link, number, device, rows, gradients, counted, steps };
        let checked = match checked {
            Ok(checked) => checked,
            Err(error) if ranks.is_alone() => return Err(error),
            // The other ranks have to learn of it.
            Err(error) => {
                return ShardedPush::new(&mut part).exchange(Err(error), None).map(|_| false);
            }
        };
        let received = if ranks.is_alone() {
            // The first part is applied first, so its push can do its own check.
            if !staged.is_empty() && !part.check(&checked)? {
                return Ok(false);
            }
            None
        } else {
            let received = ShardedPush::new(&mut part).exchange(Ok(&checked), None)?;
            let Some(received) = received else { return Ok(false) };
            Some(received)
        };
        staged.push((part, checked, received));
    }
    for (mut part, checked, received) in staged {
        let Some(has_counted) = part.learn_and_count(&checked, received.as_ref())? else {
            return Ok(false);
        };
        if options.gate.is_some() {
            let counted = if has_counted { checked.pulled_slots() } else { Vec::new() };
            unconfirmed.push(Unconfirmed { table: part.number, counted });
            continue;
        }
        part.rows.table().count_step();
        if has_counted {
            checked.mark_as_counted(part.counted);
        }
    }
    Ok(true)
}

impl TableStep<'_> {
    /// Returns false if a bad gradient is to be skipped.
    fn check(&mut self, checked: &CheckedStep<'_>) -> Result<bool> {
        let pushes = checked.pushes(None);
        let step = self.step(checked, checked.status, None);
        let refusal = self.device.check(self.rows, &pushes, step)?;
        self.accepts(refusal, &pushes, checked.scale)
    }

    /// `received` is present if there are other ranks. Returns whether it has counted any shows, or
    /// `None` if a bad gradient is to be skipped.
    fn learn_and_count(
        &mut self,
        checked: &CheckedStep<'_>,
        received: Option<&ReceivedSums>,
    ) -> Result<Option<bool>> {
        let status = received.map_or(checked.status, |received| received.status);
        if !self.push(checked, received, self.step(checked, status, None), None)? {
            return Ok(None);
        }
        // If an earlier sweep has counted some occurrences, the first push only learns, and a second
        // adds the counts of the rest. One push cannot do both: a rule divides by all of a key's
        // occurrences, counted or not.
        if status.has_counted && status.has_uncounted {
            let cells = checked.uncounted_cells(self.counted);
            let to_count = Some(&*cells);
            let received = match received {
                Some(_) => ShardedPush::new(self).exchange(Ok(checked), to_count)?,
                None => None,
            };
            self.push(checked, received.as_ref(), self.step(checked, status, to_count), to_count)?;
        }
        Ok(Some(status.has_uncounted))
    }

    fn push(
        &mut self,
        checked: &CheckedStep<'_>,
        received: Option<&ReceivedSums>,
        step: Step,
        to_count: ToCount<'_>,
    ) -> Result<bool> {
        if let Some(received) = received {
            return ShardedPush::new(self).apply(received, step).map(|()| true);
        }
        let pushes = checked.pushes(to_count);
        let refusal = self.device.push(self.rows, &pushes, step)?;
        self.accepts(refusal, &pushes, checked.scale)
    }

    fn step(&self, checked: &CheckedStep<'_>, status: CountStatus, to_count: ToCount<'_>) -> Step {
        let table = self.rows.table();
        Step {
            scale: checked.scale,
            count: to_count.is_some() || !status.has_counted,
            learn: to_count.is_none(),
            number: self.steps,
            has_admission: table.config().has_admission(),
        }
    }

    fn accepts(&self, refusal: Option<Refusal>, pushes: &[Push<'_>], scale: f32) -> Result<bool> {
        let Some(refusal) = refusal else { return Ok(true) };
        refuse(refusal, self, pushes, |push| self.gradients[push].batch, scale).map(|()| false)
    }
}
