//! One sparse step: the gradients of any number of pulls, from any number of batches.

use super::counted::{CountStatus, CountedOccurrences};
use super::exchange::{ExchangePlan, ShardedPush};
use super::gradients::{CheckedStep, refuse};
use super::{Batch, Gradient, Pass, StepOptions};
use crate::device::Device;
use crate::distributed::Ranks;
use crate::error::Result;
use crate::table::{PassRows, Step};

/// Returns false if a bad gradient was skipped.
pub(super) fn apply(
    pass: &Pass,
    device: &mut dyn Device,
    rows: &mut PassRows,
    ranks: &Ranks,
    counted: &mut CountedOccurrences,
    gradients: &[Gradient<'_>],
    options: StepOptions,
) -> Result<bool> {
    let batches = sharded_batches(gradients);
    let checked = CheckedStep::new(pass, rows.table(), counted, gradients, options);
    // With `to_count`, this only adds the shows and clicks of the flagged cells. It takes a
    // failed check too, since the other ranks have to learn of that.
    let mut push = |checked: Result<&CheckedStep<'_>>, to_count: Option<&[Vec<bool>]>| {
        let scale = checked.as_ref().map_or(1.0, |checked| checked.scale);
        let step = |status: CountStatus| Step {
            scale,
            count: to_count.is_some() || !status.has_counted,
            learn: to_count.is_none(),
        };
        if !batches.is_empty() {
            let mut sharded = ShardedPush { pass, device, rows, ranks, batches: &batches };
            return sharded.run(checked, step, to_count);
        }
        let checked = checked?;
        let pushes = checked.pushes(to_count);
        match device.push(rows, &pushes, step(checked.status))? {
            Some(refusal) => {
                let batch_of = |push: usize| gradients[push].batch;
                refuse(refusal, pass, &pushes, batch_of, scale, rows.table()).map(|()| None)
            }
            None => Ok(Some(checked.status)),
        }
    };
    let checked = match checked {
        Ok(checked) => checked,
        Err(error) => return push(Err(error), None).map(|_| false),
    };
    let Some(status) = push(Ok(&checked), None)? else { return Ok(false) };
    // If an earlier sweep has counted some occurrences, the first push only learns, and a second
    // adds the counts of the rest. One push cannot do both: a rule divides by all of a key's
    // occurrences, counted or not.
    if status.has_counted && status.has_uncounted {
        push(Ok(&checked), Some(&checked.uncounted_cells(counted)))?;
    }
    if status.has_uncounted {
        checked.mark_as_counted(counted);
    }
    Ok(true)
}

/// Each of the step's batches once, with its plan. Empty if there are no other ranks.
fn sharded_batches<'a>(gradients: &[Gradient<'a>]) -> Vec<(&'a Batch, &'a ExchangePlan)> {
    let mut batches: Vec<(&Batch, _)> = Vec::new();
    for &Gradient { batch, .. } in gradients {
        let is_known = batches.iter().any(|&(known, _)| std::ptr::eq(known, batch));
        batches.extend(batch.plan.as_ref().filter(|_| !is_known).map(|plan| (batch, plan)));
    }
    batches
}
