//! One sparse step: the gradients of any number of pulls, from any number of batches.

use super::exchange::Exchange;
use super::gradients::{Prepared, Survey, refuse};
use super::ledger::Ledger;
use super::plan::Plan;
use super::{Batch, Gradient, Pass, StepOptions};
use crate::device::Device;
use crate::error::Result;
use crate::table::{PassRows, Step};

/// Returns false if a bad gradient was skipped.
pub(super) fn apply(
    pass: &Pass,
    device: &mut dyn Device,
    rows: &mut PassRows,
    ledger: &mut Ledger,
    gradients: &[Gradient<'_>],
    options: StepOptions,
) -> Result<bool> {
    let selections: Vec<_> = gradients.iter().map(|gradient| gradient.batch.records()).collect();
    let mut batches: Vec<(&Batch, &Plan)> = Vec::new();
    for &Gradient { batch, .. } in gradients {
        let is_known = batches.iter().any(|&(known, _)| std::ptr::eq(known, batch));
        batches.extend(batch.plan.as_ref().filter(|_| !is_known).map(|plan| (batch, plan)));
    }
    let prepared = Prepared::new(pass, rows.table(), ledger, gradients, &selections, options);
    let mut exchange = Exchange { pass, device, rows, batches };
    let mut push = |prepared: Result<&Prepared<'_>>, flags: Option<&[Vec<bool>]>| {
        let scale = prepared.as_ref().map_or(1.0, |prepared| prepared.scale);
        let step = |survey: Survey| Step {
            scale,
            count: flags.is_some() || !survey.has_old,
            learn: flags.is_none(),
        };
        if !exchange.batches.is_empty() {
            return exchange.step(prepared, step, flags);
        }
        let (pushes, survey) =
            prepared.map(|prepared| (prepared.pushes(flags), prepared.survey))?;
        match exchange.device.push(exchange.rows, &pushes, step(survey))? {
            Some(refusal) => {
                let batch_of = |push: usize| gradients[push].batch;
                refuse(refusal, &pushes, batch_of, scale, exchange.rows.table()).map(|()| None)
            }
            None => Ok(Some(survey)),
        }
    };
    let prepared = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return push(Err(error), None).map(|_| false),
    };
    let Some(survey) = push(Ok(&prepared), None)? else { return Ok(false) };
    // That step counted nothing, so the occurrences that never have get a push of their own: a rule
    // divides by all of a key's occurrences, counted or not.
    if survey.has_old && survey.has_new {
        push(Ok(&prepared), Some(&prepared.new_cells(ledger)))?;
    }
    if survey.has_new {
        prepared.note_as_counted(ledger);
    }
    Ok(true)
}
