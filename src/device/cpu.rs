//! The CPU, which trains in place on the table's own rows.

use super::{BadGradient, Device, Push};
use crate::error::Result;
use crate::optimizer::PULLED_SCALARS;
use crate::table::{Bags, Gradients, Occurrence, PassRows, RowGroups, Table};

/// The least number of key occurrences that is worth a task.
const GRAIN: usize = 2048;

/// Show's and click's columns, which have no gradient.
const COUNTS: usize = PULLED_SCALARS - 1;

#[derive(Default)]
pub struct Cpu {
    groups: RowGroups,
}

impl Device for Cpu {
    fn begin_pass(&mut self, _: &PassRows, _: &[u32]) -> Result<()> {
        Ok(())
    }

    fn pull(&self, rows: &PassRows, bags: Bags<'_>, out: &mut [f32]) -> Result<()> {
        let width = rows.table().layout().pulled_width();
        // Finer than a push's tasks, since these cost nothing each, and the last one is waited for.
        let (tasks, size) = cut(rows.table(), bags);
        let size = if tasks >= 8 { size.div_ceil(4) } else { size };
        rows.table().pool().for_each(out.chunks_mut(size * width).enumerate(), |(task, out)| {
            rows.gather(bags.slice(task * size..task * size + out.len() / width), out);
        });
        Ok(())
    }

    /// Splits the work twice: by bag to check the gradient and to group its occurrences, then by
    /// row to update. It is never split by slot, since one key may occur in two.
    fn push(&mut self, rows: &mut PassRows, push: &Push<'_>) -> Result<Option<BadGradient>> {
        let (table, bags) = (rows.table(), push.bags);
        let width = table.layout().pulled_width();
        let (tasks, size) = cut(table, bags);
        let writers = self.groups.writers(tasks, bags.rows.len());
        let parts = push.gradient.chunks(size * width).zip(writers).enumerate();
        let faults = table.pool().map(parts, |(task, (gradient, mut writer))| {
            let first = task * size;
            let bags = bags.slice(first..first + gradient.len() / width);
            if bags.offsets.is_none() {
                for (&row, source) in bags.rows.iter().zip(first as u32..) {
                    writer.add(Occurrence { row, source });
                }
            } else {
                for (bag, source) in (0..bags.len()).zip(first as u32..) {
                    for &row in bags.slice(bag..bag + 1).rows {
                        writer.add(Occurrence { row, source });
                    }
                }
            }
            Some(first * width + find_bad(table, gradient, push.step.scale)?)
        });
        if let Some(position) = faults.flatten().next() {
            return Ok(Some(BadGradient(position)));
        }
        rows.update(&self.groups, Pooled::new(push), push.step)?;
        Ok(None)
    }

    fn end_pass(&mut self, _: &mut PassRows) -> Result<()> {
        Ok(())
    }
}

/// The number of tasks, and of bags in each.
fn cut(table: &Table, bags: Bags<'_>) -> (usize, usize) {
    let tasks = table.pool().task_count(bags.rows.len().max(bags.len()), GRAIN);
    (tasks, bags.len().div_ceil(tasks).max(1))
}

fn find_bad(table: &Table, gradient: &[f32], scale: f32) -> Option<usize> {
    let find = |values| table.find_bad_gradient(values, scale);
    // One sweep over all columns is fastest, and nearly always finds nothing.
    find(gradient)?;
    let width = table.layout().pulled_width();
    let mut bags = gradient.chunks(width).enumerate();
    bags.find_map(|(bag, values)| Some(bag * width + COUNTS + find(&values[COUNTS..])?))
}

/// Gives each occurrence the gradient of its bag, one show, and its record's click.
#[derive(Clone, Copy)]
struct Pooled<'a> {
    gradient: &'a [f32],
    clicks: &'a [f32],
    slots: &'a [u32],
    /// Just under 2^64 / slots, which turns the division of a bag's number into a multiplication.
    reciprocal: u64,
}

impl<'a> Pooled<'a> {
    fn new(&Push { gradient, clicks, slots, .. }: &Push<'a>) -> Self {
        Self { gradient, clicks, slots, reciprocal: u64::MAX / slots.len().max(1) as u64 }
    }
}

impl Gradients for Pooled<'_> {
    #[inline(always)]
    fn values(&self, bag: u32, width: usize) -> &[f32] {
        let start = bag as usize * (PULLED_SCALARS + width);
        &self.gradient[start + COUNTS..start + PULLED_SCALARS + width]
    }

    #[inline(always)]
    fn counts(&self, bag: u32) -> (f64, f64, u32) {
        let record = (((u128::from(bag) + 1) * u128::from(self.reciprocal)) >> 64) as usize;
        let slot = bag as usize - record * self.slots.len();
        (1.0, self.clicks[record].into(), self.slots[slot])
    }
}
