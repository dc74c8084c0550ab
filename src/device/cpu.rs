//! The CPU, which trains in place on the table's own rows.

use super::terms::Terms;
use super::{BadGradient, Device, Push};
use crate::error::Result;
use crate::table::{Bags, Gradients, Occurrence, PassRows, RowGroups, Step, Table};

/// The least number of key occurrences that is worth a task.
const GRAIN: usize = 2048;

#[derive(Default)]
pub struct Cpu {
    groups: RowGroups,
    terms: Terms,
}

impl Device for Cpu {
    fn begin_pass(&mut self, _: &PassRows, _: &[u32]) -> Result<()> {
        Ok(())
    }

    fn pull(
        &self,
        rows: &PassRows,
        bags: Bags<'_>,
        has_counts: bool,
        out: &mut [f32],
    ) -> Result<()> {
        let width = rows.table().layout().columns(has_counts);
        // Finer than a push's tasks, since these cost nothing each, and the last one is waited for.
        let (tasks, size) = cut(rows.table(), bags);
        let size = if tasks >= 8 { size.div_ceil(4) } else { size };
        rows.table().pool().for_each(out.chunks_mut(size * width).enumerate(), |(task, out)| {
            rows.gather(bags.slice(task * size..task * size + out.len() / width), has_counts, out);
        });
        Ok(())
    }

    /// Splits the work twice: by bag to check the gradient and to group its occurrences, then by
    /// row to update. It is never split by slot, since one key may occur in two.
    fn push(
        &mut self,
        rows: &mut PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<BadGradient>> {
        let table = rows.table();
        if let [push] = pushes
            && let Some(pooled) = Pooled::new(push, table)
        {
            let fault = group(table, push, step.scale, &mut self.groups);
            if fault.is_none() {
                rows.update(&self.groups, pooled, step)?;
            }
            return Ok(fault);
        }
        let fault = self.terms.collect(table, pushes, step.scale, &mut self.groups)?;
        if fault.is_none() {
            rows.update(&self.groups, self.terms.gradients(), step)?;
        }
        Ok(fault)
    }

    fn end_pass(&mut self, _: &mut PassRows) -> Result<()> {
        Ok(())
    }
}

/// The number of tasks, and of bags in each.
pub(super) fn cut(table: &Table, bags: Bags<'_>) -> (usize, usize) {
    let tasks = table.pool().task_count(bags.rows.len().max(bags.len()), GRAIN);
    (tasks, bags.len().div_ceil(tasks).max(1))
}

/// Groups the occurrences, each with its bag as its source, and checks the gradient.
fn group(
    table: &Table,
    push: &Push<'_>,
    scale: f32,
    groups: &mut RowGroups,
) -> Option<BadGradient> {
    let (bags, width) = (push.bags, table.layout().columns(push.has_counts));
    let (tasks, size) = cut(table, bags);
    let parts = push.gradient.chunks(size * width).zip(groups.writers(tasks, bags.rows.len()));
    let faults = table.pool().map(parts.enumerate(), |(task, (gradient, mut writer))| {
        let first = task * size;
        let bags = bags.slice(first..first + gradient.len() / width);
        if bags.offsets.is_none() {
            for (&row, source) in bags.rows.iter().zip(first as u32..) {
                writer.add(Occurrence { row, source });
            }
        } else {
            for (bag, source) in (0..bags.len()).zip(first as u32..) {
                for &row in &bags.rows[bags.start(bag)..bags.start(bag + 1)] {
                    writer.add(Occurrence { row, source });
                }
            }
        }
        // One sweep over all columns is fastest, and nearly always finds nothing.
        table.find_bad_gradient(gradient, scale)?;
        gradient.chunks(width).zip(first..).find_map(|(values, bag)| {
            let values = &values[width - table.layout().columns(false)..];
            let value = values[table.find_bad_gradient(values, scale)?];
            Some(BadGradient { push: 0, bag, value })
        })
    });
    faults.flatten().next()
}

/// The usual step, read in place: each occurrence has the gradient of its bag, one show, and its
/// record's click.
#[derive(Clone, Copy)]
struct Pooled<'a> {
    gradient: &'a [f32],
    columns: usize,
    clicks: &'a [f32],
    slots: &'a [u32],
    /// Just under 2^64 / slots, which turns the division of a bag's number into a multiplication.
    reciprocal: u64,
}

impl<'a> Pooled<'a> {
    fn new(push: &Push<'a>, table: &Table) -> Option<Self> {
        let Push { bags, cells: None, shows: None, gradient, clicks, slots, .. } = *push else {
            return None;
        };
        let columns = table.layout().columns(push.has_counts);
        let reciprocal = u64::MAX / slots.len().max(1) as u64;
        let is_usual = bags.weights.is_none() && !push.is_repeat.contains(&true);
        is_usual.then_some(Self { gradient, columns, clicks, slots, reciprocal })
    }
}

impl Gradients for Pooled<'_> {
    #[inline(always)]
    fn values(&self, bag: u32, width: usize) -> &[f32] {
        let end = (bag as usize + 1) * self.columns;
        &self.gradient[end - width - 1..][..1 + width]
    }

    #[inline(always)]
    fn counts(&self, bag: u32) -> (f64, f64, u32) {
        let record = (((u128::from(bag) + 1) * u128::from(self.reciprocal)) >> 64) as usize;
        let slot = bag as usize - record * self.slots.len();
        (1.0, self.clicks[record].into(), self.slots[slot])
    }
}
