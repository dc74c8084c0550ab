//! The CPU, which trains in place on the table's own rows.

mod bags;
mod bfloat16;
mod reducer;
mod sums;
mod terms;

use std::borrow::Cow;
use std::ops::Range;

use bags::LookupBags;
pub(super) use bags::OwnedBags;
use bfloat16::{HostGradient, PooledBfloat16, write_rows};
pub(super) use reducer::HostReducer;
use reducer::SummedGradients;
use sums::UnpackedSums;
use terms::Terms;

use super::{
    BatchCache, Device, InputArray, Lookup, OutputArray, PullSpec, Push, Reducer, Refusal,
    SparseFeatures, SumFormat,
};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::simd::{Intent, prefetch_span};
use crate::table::{Bags, Gradients, GroupWriter, Occurrence, PassRows, RowGroups, Step, Table};

/// The least number of key occurrences that is worth a task.
const GRAIN: usize = 2048;
/// Gradient values that are checked at once. Two such blocks fit the L1 cache.
const CHECK_BLOCK: usize = 1024;

#[derive(Default)]
pub(super) struct Cpu {
    groups: RowGroups,
    terms: Terms,
}

/// A push, with its bags found and its arrays known to be on the host.
struct HostPush<'a> {
    bags: LookupBags<'a>,
    slots: Vec<PushedSlot>,
    /// If each record is one key's sum from another rank: its slot id, and its uncounted shows.
    record_slots: Option<&'a [u32]>,
    record_uncounted: Option<&'a [f32]>,
    gradient: HostGradient<'a>,
    columns: usize,
    shows: Option<&'a [f32]>,
    clicks: Cow<'a, [f32]>,
    is_repeat: &'a [bool],
    to_count: Option<&'a [bool]>,
    admits: Option<&'a [bool]>,
}

#[derive(Clone, Copy)]
struct PushedSlot {
    id: u32,
    /// 1 if its occurrences count, or else 0.
    counted: f32,
}

/// What each occurrence in a cell adds to its row.
#[derive(Clone, Copy)]
struct Counts {
    show: f32,
    click: f32,
    /// See [`Gradients::uncounted`].
    uncounted: f32,
    slot: u32,
}

impl<'a> HostPush<'a> {
    fn new(push: &Push<'a>, table: &Table) -> Result<Self> {
        let Push { lookup, gradient, shows, clicks, .. } = *push;
        let SparseFeatures { slot_ids, is_counted, .. } = lookup.features;
        let pushed =
            |slot: usize| PushedSlot { id: slot_ids[slot], counted: is_counted[slot].into() };
        let clicks = clicks.map(InputArray::on_host).transpose()?;
        Ok(Self {
            bags: lookup.bags(),
            slots: lookup.slots().map(pushed).collect(),
            gradient: HostGradient::new(gradient, table)?,
            columns: table.layout().columns(lookup.spec.has_counts),
            shows: shows.map(InputArray::on_host).transpose()?,
            clicks: clicks.map_or_else(|| vec![0.0; lookup.records.len()].into(), Cow::from),
            record_slots: None,
            record_uncounted: None,
            is_repeat: push.is_repeat,
            to_count: push.to_count,
            admits: push.admits,
        })
    }

    #[inline(always)]
    fn counts(&self, record: usize, slot: usize) -> Counts {
        let to_count = self.to_count.is_none_or(|flags| flags[record * self.slots.len() + slot]);
        let PushedSlot { id, counted } = self.slots[slot];
        let (show, click) = match to_count && !self.is_repeat[slot] {
            true => (self.shows.map_or(1.0, |shows| shows[record]), self.clicks[record]),
            false => (0.0, 0.0),
        };
        let uncounted = (1.0 - counted) * show;
        Counts { show: counted * show, click: counted * click, uncounted, slot: id }
    }

    fn has_uncounted(&self) -> bool {
        self.slots.iter().any(|slot| slot.counted == 0.0)
    }

    /// Adds the occurrences at these positions of its bags, which all have the gradient `source`.
    #[inline(always)]
    fn group(
        &self,
        bags: Bags<'_>,
        positions: Range<usize>,
        source: u32,
        writer: &mut GroupWriter<'_>,
    ) {
        let rows = &bags.rows[positions.clone()];
        let Some(admits) = self.admits else {
            return rows.iter().for_each(|&row| writer.add(Occurrence { row, source }));
        };
        for (&row, &admits) in rows.iter().zip(&admits[positions]) {
            writer
                .add(Occurrence { row, source: source | (Occurrence::ADMITS * u32::from(admits)) });
        }
    }
}

#[allow(unsafe_code)]
impl Device for Cpu {
    fn begin_pass(&mut self, _: &PassRows, _: SparseFeatures<'_>, _: &Cancel) -> Result<()> {
        Ok(())
    }

    fn pull(&self, rows: &PassRows, lookup: Lookup<'_>, out: OutputArray<'_>) -> Result<()> {
        let bags = lookup.bags();
        rows.check_pin(lookup.pin_id())?;
        let bags = bags.view();
        let PullSpec { has_counts, is_training, .. } = lookup.spec;
        let width = rows.table().layout().columns(has_counts);
        // Smaller tasks than a push's: they have no set-up cost, and shorten the wait for the last.
        let (tasks, size) = split_into_tasks(rows.table(), bags);
        let size = if tasks >= 8 { size.div_ceil(4) } else { size };
        write_rows(rows.table(), bags, width, size, out, |bags, out| {
            // SAFETY: their pin has been checked.
            unsafe { rows.gather(bags, has_counts, is_training, out) };
        })
    }

    fn check(
        &mut self,
        rows: &PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>> {
        let table = rows.table();
        // One sweep over all columns nearly always finds nothing, but cannot allow for weights.
        let mut is_suspect = pushes.iter().any(|push| push.lookup.has_weights());
        for push in pushes {
            let (gradient, len) = (HostGradient::new(push.gradient, table)?, push.gradient.len());
            let size = GRAIN * table.layout().pulled_width();
            let mut faults = table.pool().map((0..len).step_by(size), |first| {
                let positions = first..len.min(first + size);
                table.find_bad_gradient(gradient.read(positions, &mut Vec::new()), step.scale)
            });
            is_suspect |= faults.any(|fault| fault.is_some());
        }
        if !is_suspect {
            return Ok(None);
        }
        self.terms.collect(table, &on_host(pushes, table)?, step.scale, &mut self.groups)
    }

    fn push(
        &mut self,
        rows: &mut PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>> {
        let on_host = on_host(pushes, rows.table())?;
        pushes.iter().try_for_each(|push| rows.check_pin(push.lookup.pin_id()))?;
        // SAFETY: the pins have just been checked.
        unsafe { self.apply(rows, &on_host, step) }
    }

    fn push_sums(
        &mut self,
        rows: &mut PassRows,
        sums: &[(Lookup<'_>, InputArray<'_>)],
        format: SumFormat,
        step: Step,
    ) -> Result<Option<Refusal>> {
        let unpacked = UnpackedSums::new(sums, format)?;
        let cache = BatchCache::default();
        let Some(push) = unpacked.push(&cache, step.has_admission)? else { return Ok(None) };
        let on_host = HostPush {
            record_slots: Some(&unpacked.slots),
            record_uncounted: format.has_extras.then_some(&unpacked.uncounted),
            ..HostPush::new(&push, rows.table())?
        };
        rows.check_pin(push.lookup.pin_id())?;
        // SAFETY: the pin has just been checked.
        unsafe { self.apply(rows, &[on_host], step) }
    }

    fn end_pass(&mut self, _: &mut PassRows) -> Result<()> {
        Ok(())
    }

    fn draws_admission(&self) -> bool {
        false
    }

    fn reducer(&self) -> &dyn Reducer {
        &HostReducer
    }
}

#[allow(unsafe_code)]
impl Cpu {
    /// Splits the work twice: by bag to check the gradient and to group its occurrences, then by
    /// row to update. It is never split by slot, since one key may occur in two.
    ///
    /// # Safety
    ///
    /// The pushes' bags must come from a pin that `rows` accepts.
    unsafe fn apply(
        &mut self,
        rows: &mut PassRows,
        on_host: &[HostPush<'_>],
        step: Step,
    ) -> Result<Option<Refusal>> {
        let table = rows.table();
        let Self { groups, terms } = self;
        // These two read the gradient in place.
        let (pooled, summed) = match on_host {
            [push] => (PooledGradients::new(push), SummedGradients::new(push)),
            _ => (None, None),
        };
        let refusal = match pooled.is_some() || summed.is_some() {
            true => check_and_group(table, &on_host[0], step.scale, groups),
            false => terms.collect(table, on_host, step.scale, groups)?,
        };
        if refusal.is_some() {
            return Ok(refusal);
        }
        // SAFETY: the groups have just been filled from bags whose pin has been checked.
        let updated = unsafe {
            match (pooled, summed) {
                (Some(pooled), _) => match on_host[0].gradient {
                    HostGradient::Float32(_) => rows.update(groups, pooled, step),
                    HostGradient::Bfloat16(gradient, spacing, _) => {
                        let gap = spacing.gap();
                        rows.update(groups, PooledBfloat16 { pooled, gradient, gap }, step)
                    }
                },
                (_, Some(summed)) => rows.update(groups, summed, step),
                _ => rows.update(groups, terms.gradients(), step),
            }
        };
        updated.map(|()| None)
    }
}

fn on_host<'a>(pushes: &[Push<'a>], table: &Table) -> Result<Vec<HostPush<'a>>> {
    pushes.iter().map(|push| HostPush::new(push, table)).collect()
}

/// The number of tasks, and of bags in each.
fn split_into_tasks(table: &Table, bags: Bags<'_>) -> (usize, usize) {
    let tasks = table.pool().task_count(bags.rows.len().max(bags.len()), GRAIN);
    (tasks, bags.len().div_ceil(tasks).max(1))
}

/// Checks the gradient, and groups the occurrences by row, each with its bag as its source.
fn check_and_group(
    table: &Table,
    push: &HostPush<'_>,
    scale: f32,
    groups: &mut RowGroups,
) -> Option<Refusal> {
    let bags = push.bags.view();
    let width = push.columns;
    let (tasks, size) = split_into_tasks(table, bags);
    let writers = groups.writers(table, tasks, bags.rows.len());
    let block = (CHECK_BLOCK / width).max(1);
    let parts = (0..bags.len()).step_by(size).zip(writers);
    let refusals = table.pool().map(parts, |(first, mut writer)| {
        let last = bags.len().min(first + size);
        let mut room = Vec::new();
        (first..last).step_by(block).find_map(|first| {
            // Grouping is bound by computation and checking by memory, so each block is grouped
            // while the next block's gradient is prefetched.
            let end = last.min(first + block);
            let (mut next, value_size) = push.gradient.address_of(end * width);
            for bag in first..end {
                prefetch_span(Intent::Read, next, width * value_size);
                next = next.wrapping_add(width * value_size);
                let source = bag as u32;
                match (bags.offsets, push.admits) {
                    (None, None) => writer.add(Occurrence { row: bags.rows[bag], source }),
                    _ => {
                        push.group(bags, bags.start(bag)..bags.start(bag + 1), source, &mut writer)
                    }
                }
            }
            let gradient = push.gradient.read(first * width..end * width, &mut room);
            // One sweep over all columns is fastest, and nearly always finds nothing.
            table.find_bad_gradient(gradient, scale)?;
            gradient.chunks(width).zip(first..).find_map(|(values, bag)| {
                let values = &values[width - table.layout().columns(false)..];
                let value = values[table.find_bad_gradient(values, scale)?];
                Some(Refusal::Gradient { push: 0, row: bag, value })
            })
        })
    });
    refusals.flatten().next()
}

/// The usual step, read in place: each occurrence has the gradient of its bag, one show, and its
/// record's click.
#[derive(Clone, Copy)]
struct PooledGradients<'a> {
    gradient: &'a [f32],
    columns: usize,
    clicks: &'a [f32],
    slots: &'a [PushedSlot],
    /// Just under 2^64 / slots, which turns the division of a bag's number into a multiplication.
    reciprocal: u64,
}

impl<'a> PooledGradients<'a> {
    fn new(push: &'a HostPush<'_>) -> Option<Self> {
        let HostPush {
            bags, slots, gradient, columns, clicks, shows: None, to_count: None, ..
        } = push
        else {
            return None;
        };
        let reciprocal = u64::MAX / slots.len().max(1) as u64;
        let is_usual = bags.cells().is_none()
            && bags.view().weights.is_none()
            && push.record_slots.is_none()
            && !push.is_repeat.contains(&true);
        let gradient = gradient.as_float32().unwrap_or_default();
        is_usual.then_some(Self { gradient, columns: *columns, clicks, slots, reciprocal })
    }

    #[inline(always)]
    fn record_of(&self, bag: u32) -> usize {
        (((u128::from(bag) + 1) * u128::from(self.reciprocal)) >> 64) as usize
    }

    #[inline(always)]
    fn record_and_slot(&self, bag: u32) -> (usize, PushedSlot) {
        let record = self.record_of(bag);
        (record, self.slots[bag as usize - record * self.slots.len()])
    }
}

impl Gradients for PooledGradients<'_> {
    type Value = f32;

    #[inline(always)]
    fn values(&self, bag: u32, width: usize) -> &[f32] {
        let end = (bag as usize + 1) * self.columns;
        &self.gradient[end - width - 1..][..1 + width]
    }

    #[inline(always)]
    fn counts(&self, bag: u32) -> (f64, f64, u32) {
        let (record, PushedSlot { id, counted }) = self.record_and_slot(bag);
        (counted.into(), (counted * self.clicks[record]).into(), id)
    }

    fn uncounted(&self) -> Option<impl Fn(u32) -> f32> {
        let has_any = self.slots.iter().any(|slot| slot.counted == 0.0);
        has_any.then_some(|bag| 1.0 - self.record_and_slot(bag).1.counted)
    }
}
