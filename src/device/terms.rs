//! Writes out any step as one flat list of gradients and counts, for the CPU to add up.
//!
//! A term belongs to a bag, or to one occurrence if its rows have weights.

use std::ops::Range;

use super::cpu::cut;
use super::{BadGradient, Push};
use crate::buffer::Buffer;
use crate::error::{Result, require};
use crate::table::{GroupWriter, KeyGradients, Occurrence, RowGroups, Table};

#[derive(Default)]
pub struct Terms {
    values: Buffer<f32>,
    shows: Buffer<f64>,
    clicks: Buffer<f64>,
    slots: Buffer<u32>,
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
}

impl Terms {
    /// Replaces the terms, groups their occurrences, and checks their gradients.
    pub fn collect(
        &mut self,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
        groups: &mut RowGroups,
    ) -> Result<Option<BadGradient>> {
        let width = table.layout().columns(false);
        let total: usize = pushes.iter().map(|push| term_of(push, push.bags.len())).sum();
        let occurrences: usize = pushes.iter().map(|push| push.bags.rows.len()).sum();
        require!(
            total.max(occurrences) < u32::MAX as usize,
            "a step must have fewer than {} keys and bags",
            u32::MAX
        );
        let mut values = self.values.reset(total * width)?;
        let (mut shows, mut clicks) = (self.shows.reset(total)?, self.clicks.reset(total)?);
        let mut slots = self.slots.reset(total)?;
        let mut tasks = Vec::new();
        for (number, push) in pushes.iter().enumerate() {
            let (_, size) = cut(table, push.bags);
            for first in (0..push.bags.len()).step_by(size) {
                let bags = first..push.bags.len().min(first + size);
                let terms = term_of(push, bags.end) - term_of(push, bags.start);
                tasks.push(Task {
                    push: number,
                    bags,
                    first_term: total - slots.len(),
                    values: values.split_off_mut(..terms * width).unwrap_or_default(),
                    shows: shows.split_off_mut(..terms).unwrap_or_default(),
                    clicks: clicks.split_off_mut(..terms).unwrap_or_default(),
                    slots: slots.split_off_mut(..terms).unwrap_or_default(),
                });
            }
        }
        let writers = groups.writers(tasks.len(), occurrences);
        let faults = table.pool().map(tasks.into_iter().zip(writers), |(mut task, writer)| {
            let push = &pushes[task.push];
            task.write(push, width, writer);
            let position = table.find_bad_gradient(task.values, scale)?;
            let term = term_of(push, task.bags.start) + position / width;
            let bag = task.bags.find(|bag| term_of(push, bag + 1) > term)?;
            Some(BadGradient { push: task.push, bag, value: task.values[position] })
        });
        Ok(faults.flatten().next())
    }

    pub fn gradients(&self) -> KeyGradients<'_> {
        KeyGradients {
            values: &self.values,
            shows: Some(&self.shows),
            clicks: Some(&self.clicks),
            slots: Some(&self.slots),
        }
    }
}

/// The number, within the push, of the bag's first term.
fn term_of(push: &Push<'_>, bag: usize) -> usize {
    if push.bags.weights.is_some() { push.bags.start(bag) } else { bag }
}

impl Task<'_> {
    fn write(&mut self, push: &Push<'_>, width: usize, mut writer: GroupWriter<'_>) {
        let columns = push.gradient.len() / push.bags.len();
        let mut term = 0;
        for bag in self.bags.clone() {
            let (record, slot) = push.origin(bag);
            let gradient = &push.gradient[(bag + 1) * columns - width..][..width];
            let (show, click) = match push.is_repeat[slot] {
                true => (0.0, 0.0),
                false => (push.shows.map_or(1.0, |shows| shows[record]), push.clicks[record]),
            };
            let mut add_term = |rows: &[u32], factor: f32| {
                let values = self.values[term * width..][..width].iter_mut();
                values.zip(gradient).for_each(|(value, gradient)| *value = factor * gradient);
                self.shows[term] = show.into();
                self.clicks[term] = click.into();
                self.slots[term] = push.slots[slot];
                let source = (self.first_term + term) as u32;
                rows.iter().for_each(|&row| writer.add(Occurrence { row, source }));
                term += 1;
            };
            let bag = push.bags.slice(bag..bag + 1);
            match bag.weights {
                None => add_term(bag.rows, 1.0),
                Some(weights) => {
                    bag.rows
                        .chunks(1)
                        .zip(weights)
                        .for_each(|(row, &factor)| add_term(row, factor));
                }
            }
        }
    }
}
