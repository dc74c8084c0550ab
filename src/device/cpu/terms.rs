//! Writes out any step as one flat list of gradients and counts, for the CPU to add up.
//!
//! A term belongs to a bag, or to one occurrence if its rows have weights.

use std::ops::Range;

use super::{Counts, HostPush, split_into_tasks};
use crate::device::Refusal;
use crate::error::Result;
use crate::runtime::buffer::Buffer;
use crate::table::{GroupWriter, KeyGradients, RowGroups, Table};

#[derive(Default)]
pub struct Terms {
    values: Buffer<f32>,
    shows: Buffer<f64>,
    clicks: Buffer<f64>,
    slots: Buffer<u32>,
    /// Empty unless some slot is uncounted.
    uncounted: Buffer<f32>,
}

/// Some bags of one push, and the room for their terms.
struct Task<'a> {
    push: usize,
    bags: Range<usize>,
    first_term: usize,
    values: &'a mut [f32],
    shows: &'a mut [f64],
    clicks: &'a mut [f64],
    slots: &'a mut [u32],
    uncounted: &'a mut [f32],
}

impl Terms {
    /// Replaces the terms, groups their occurrences, and checks their gradients.
    pub(super) fn collect(
        &mut self,
        table: &Table,
        pushes: &[HostPush<'_>],
        scale: f32,
        groups: &mut RowGroups,
    ) -> Result<Option<Refusal>> {
        let width = table.layout().columns(false);
        let total: usize = pushes.iter().map(|push| term_of(push, push.bags.view().len())).sum();
        let occurrences: usize = pushes.iter().map(|push| push.bags.view().rows.len()).sum();
        let mut values = self.values.reset(total * width)?;
        let mut shows = self.shows.reset(total)?;
        let mut clicks = self.clicks.reset(total)?;
        let mut slots = self.slots.reset(total)?;
        let has_uncounted = pushes.iter().any(HostPush::has_uncounted);
        let mut uncounted = self.uncounted.reset(if has_uncounted { total } else { 0 })?;
        let mut tasks = Vec::new();
        for (number, push) in pushes.iter().enumerate() {
            let (_, size) = split_into_tasks(table, push.bags.view());
            for first in (0..push.bags.view().len()).step_by(size) {
                let bags = first..push.bags.view().len().min(first + size);
                let terms = term_of(push, bags.end) - term_of(push, bags.start);
                tasks.push(Task {
                    push: number,
                    bags,
                    first_term: total - slots.len(),
                    values: values.split_off_mut(..terms * width).unwrap_or_default(),
                    shows: shows.split_off_mut(..terms).unwrap_or_default(),
                    clicks: clicks.split_off_mut(..terms).unwrap_or_default(),
                    slots: slots.split_off_mut(..terms).unwrap_or_default(),
                    uncounted: uncounted.split_off_mut(..terms).unwrap_or_default(),
                });
            }
        }
        let writers = groups.writers(table, tasks.len(), occurrences);
        let refusals = table.pool().map(tasks.into_iter().zip(writers), |(mut task, writer)| {
            let push = &pushes[task.push];
            task.write(push, width, writer);
            let position = table.find_bad_gradient(task.values, scale)?;
            let term = term_of(push, task.bags.start) + position / width;
            let bag = task.bags.find(|bag| term_of(push, bag + 1) > term)?;
            Some(Refusal::Gradient { push: task.push, row: bag, value: task.values[position] })
        });
        Ok(refusals.flatten().next())
    }

    pub fn gradients(&self) -> KeyGradients<'_> {
        KeyGradients {
            values: &self.values,
            shows: Some(&self.shows),
            clicks: Some(&self.clicks),
            slots: Some(&self.slots),
            uncounted: Some(&*self.uncounted).filter(|shows| !shows.is_empty()),
        }
    }
}

/// The number, within the push, of the bag's first term.
fn term_of(push: &HostPush<'_>, bag: usize) -> usize {
    if push.bags.view().weights.is_some() { push.bags.view().start(bag) } else { bag }
}

impl Task<'_> {
    fn write(&mut self, push: &HostPush<'_>, width: usize, mut writer: GroupWriter<'_>) {
        let bags = push.bags.view();
        let cells = push.bags.cells();
        let slots = push.slots.len() as u32;
        let mut term = 0;
        let mut room = Vec::new();
        for bag in self.bags.clone() {
            let cell = cells.map_or(bag as u32, |cells| cells[bag]);
            let (record, slot) = ((cell / slots) as usize, (cell % slots) as usize);
            let end = (bag + 1) * push.columns;
            let gradient = push.gradient.read(end - width..end, &mut room);
            let Counts { show, click, uncounted, slot: id } = push.counts(record, slot);
            let mut add_term = |positions: Range<usize>, factor: f32| {
                let values = self.values[term * width..][..width].iter_mut();
                values.zip(gradient).for_each(|(value, gradient)| *value = factor * gradient);
                self.shows[term] = show.into();
                self.clicks[term] = click.into();
                self.slots[term] = id;
                if let Some(shows) = self.uncounted.get_mut(term) {
                    *shows = uncounted;
                }
                push.group(bags, positions, (self.first_term + term) as u32, &mut writer);
                term += 1;
            };
            let positions = bags.start(bag)..bags.start(bag + 1);
            match bags.weights {
                None => add_term(positions, 1.0),
                Some(weights) => positions.for_each(|at| add_term(at..at + 1, weights[at])),
            }
        }
    }
}
