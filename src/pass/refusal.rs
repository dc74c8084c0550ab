//! What to say of a gradient that a device has refused.

use super::step::TableStep;
use super::{Batch, Blame};
use crate::device::{Lookup, MAX_SHOWS, OutputArray, PullSpec, Push, Refusal};
use crate::error::{Error, Result};

const NEW_KEY_HINT: &str = "Its keys are new, and a new key's vector reads as zeros in its first \
    step, which a cosine or a normalization cannot take; set Config(eager_vectors=True)";

/// Turns a device's refusal into an error that names the record, or into `Ok` if the config says to
/// skip such steps.
pub(super) fn refuse<'a>(
    refusal: Refusal,
    on: &TableStep<'_>,
    pushes: &[Push<'_>],
    batch_of: impl Fn(usize) -> &'a Batch,
    scale: f32,
) -> Result<()> {
    let (push, row, value) = match refusal {
        Refusal::Gradient { push, row, value } => (push, row, value),
        Refusal::Sum => return refuse_sum(on, batch_of(0), f32::INFINITY),
        Refusal::Counts => {
            return Err(Error::Data(format!(
                "a record's clicks must be from 0 to its shows, and those at most {MAX_SHOWS:e}; \
                 nothing was updated"
            )));
        }
    };
    let batch = batch_of(push);
    let lookup = pushes[push].lookup;
    let (record, slot) = lookup.origin(row).unwrap_or_default();
    let has_keys = lookup.length(lookup.records.get(record), slot) > 0;
    let slot = on.pass.embedded_in(on.number).nth(slot).map_or("", |slot| &slot.name);
    let place = format!("slot '{slot}' in record {record} of the batch, times the batch size,");
    let at_line = batch.blame(Blame { record: Some(record), slot: Some(slot.to_owned()) });
    on.rows.table().refuse_gradient(value * scale, &place).map_err(|error| {
        match has_keys && has_read_zeros(on, batch, lookup, row) {
            true => at_line(Error::Data(format!("{error}. {NEW_KEY_HINT}"))),
            false => at_line(error),
        }
    })
}

/// As [`refuse`], of a key's sum that was to go to another rank.
pub(super) fn refuse_sum(on: &TableStep<'_>, batch: &Batch, sum: f32) -> Result<()> {
    let blame = batch.blame(Blame::default());
    on.rows.table().refuse_gradient(sum, "a key, summed over the batch,").map_err(blame)
}

/// Whether that row of the pull had a vector of zeros, which eager vectors would change.
fn has_read_zeros(on: &TableStep<'_>, batch: &Batch, mut lookup: Lookup<'_>, row: usize) -> bool {
    let table = on.rows.table();
    if table.config().eager_vectors || table.layout().width() == 0 {
        return false;
    }
    lookup.spec = PullSpec { has_counts: false, ..lookup.spec };
    let columns = table.layout().columns(false);
    let mut pulled = vec![0.0; lookup.output_rows() * columns];
    let out = OutputArray::Host(&mut pulled);
    let outcome = match batch.plans.get(on.number).map(|plan| plan.fetched_rows()) {
        None => on.device.pull(on.rows, lookup, out),
        Some(Some(rows)) => rows.pool(&*on.device, table, lookup, out),
        Some(None) => return false,
    };
    outcome.is_ok() && pulled[row * columns..][1..columns].iter().all(|&weight| weight == 0.0)
}
