//! One sparse step: the gradients of any number of pulls, from any number of batches.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use super::bags::PickedBags;
use super::{Batch, Pass, Pick};
use crate::device::{BadGradient, Device, Push};
use crate::error::{Error, Result, require};
use crate::table::{PassRows, Step};

/// The most that one occurrence may count.
const MOST_SHOWS: f32 = 1e9;

/// The gradient of the step's mean loss with respect to what one pull gave.
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    pub batch: &'a Batch,
    pub pick: Pick<'a>,
    pub values: &'a [f32],
    /// One per record; `None` means one show each.
    pub shows: Option<&'a [f32]>,
    /// One per record; `None` means no clicks.
    pub clicks: Option<&'a [f32]>,
}

#[derive(Clone, Copy)]
pub struct StepOptions {
    /// Whether shows and clicks are added to the rows.
    pub count: bool,
    /// What the loss was multiplied by.
    pub loss_scale: f32,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self { count: true, loss_scale: 1.0 }
    }
}

/// What a [`Push`] borrows, besides the caller's arrays.
struct Resolved<'a> {
    bags: PickedBags<'a>,
    slots: Vec<u32>,
    slot_ids: Vec<u32>,
    is_repeat: Vec<bool>,
}

/// Returns false if a bad gradient was skipped.
pub(super) fn apply(
    pass: &Pass,
    device: &mut dyn Device,
    rows: &mut PassRows,
    gradients: &[Gradient<'_>],
    StepOptions { count, loss_scale }: StepOptions,
) -> Result<bool> {
    require!(
        loss_scale.is_normal() && loss_scale > 0.0,
        "loss_scale must be positive and finite, not {loss_scale}"
    );
    let (schema, layout) = (&pass.records.schema, rows.table().layout());
    let (mut records, mut pulled_slots) = (0, HashMap::new());
    let mut resolved = Vec::new();
    for gradient @ Gradient { batch, pick, .. } in gradients {
        gradient.check_counts()?;
        let bags = batch.pick(pass, *pick)?;
        check_len("grad", gradient.values, bags.view().len() * layout.columns(pick.has_counts))?;
        let is_pulled = pulled_slots.entry(std::ptr::from_ref(*batch)).or_insert_with(|| {
            records += batch.len();
            vec![false; schema.widths().keys]
        });
        let slots = pick.slots.map_or_else(|| (0..is_pulled.len() as u32).collect(), Vec::from);
        let mark = |&slot: &u32| std::mem::replace(&mut is_pulled[slot as usize], true);
        let is_repeat = slots.iter().map(mark).collect();
        let slot_ids = slots.iter().map(|&slot| schema.slot_ids()[slot as usize]).collect();
        resolved.push(Resolved { bags, slots, slot_ids, is_repeat });
    }
    let unclicked = gradients.iter().filter(|gradient| gradient.clicks.is_none());
    let no_clicks = vec![0.0; unclicked.map(|gradient| gradient.batch.len()).max().unwrap_or(0)];
    let pushes = gradients.iter().zip(&resolved).map(|(gradient, resolved)| Push {
        bags: resolved.bags.view(),
        cells: resolved.bags.cells(),
        slots: &resolved.slot_ids,
        is_repeat: &resolved.is_repeat,
        gradient: gradient.values,
        has_counts: gradient.pick.has_counts,
        shows: gradient.shows,
        clicks: gradient.clicks.unwrap_or_else(|| &no_clicks[..gradient.batch.len()]),
    });
    let pushes: Vec<_> = pushes.collect();
    let step = Step { scale: records as f32 / loss_scale, count };
    let Some(BadGradient { push, bag, value }) = device.push(rows, &pushes, step)? else {
        pass.has_counted.fetch_or(count, Ordering::Relaxed);
        return Ok(true);
    };
    let (record, slot) = pushes[push].origin(bag);
    let slot = schema.embedded_names().nth(resolved[push].slots[slot] as usize).unwrap_or_default();
    let place = format!("slot '{slot}' in record {record} of the batch, times the batch size,");
    rows.table().refuse_gradient(value * step.scale, &place).map(|()| false)
}

pub(super) fn check_len(name: &str, values: &[f32], wanted: usize) -> Result<()> {
    let len = values.len();
    require!(len == wanted, "{name} has {len} values, but the batch needs {wanted}");
    Ok(())
}

impl Gradient<'_> {
    fn check_counts(&self) -> Result<()> {
        let records = self.batch.len();
        for (name, counts) in [("shows", self.shows), ("clicks", self.clicks)] {
            let Some(counts) = counts else { continue };
            require!(
                counts.len() == records,
                "{name} has {} values for {records} records",
                counts.len()
            );
            let most = |record: usize| match name {
                "shows" => MOST_SHOWS,
                _ => self.shows.map_or(1.0, |shows| shows[record]),
            };
            if let Some(record) = (0..records).find(|&at| !(0.0..=most(at)).contains(&counts[at])) {
                return Err(Error::Data(format!(
                    "{name} must be from 0 to {}, but record {record} of the batch has {}; nothing \
                     was updated",
                    most(record),
                    counts[record]
                )));
            }
        }
        Ok(())
    }
}
