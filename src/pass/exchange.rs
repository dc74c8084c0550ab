//! A pull and a step across ranks. Each sends a key's row, or its summed gradient, once.
//!
//! The owner adds the ranks' sums in the order of the ranks, so a run is repeatable.

use std::sync::Arc;

use super::gradients::{Prepared, Survey, refuse};
use super::plan::Plan;
use super::{Batch, Blame, Pass};
use crate::device::{Cpu, Device, Gathered, Input, Lookup, Output, Pick, Push, SUM_FIELDS};
use crate::error::{Error, Result};
use crate::input::Selection;
use crate::runtime::buffer::Shared;
use crate::runtime::lock;
use crate::table::{NO_SLOT, PassRows, Step, Table};

/// The bits of the word that a rank sends ahead of its sums.
const HAS_FAILED: u32 = 1;
const IS_SKIPPED: u32 = 2;
const HAS_OLD: u32 = 4;
const HAS_NEW: u32 = 8;

/// The batch's rows, which are asked for only if there has been a push since the last time.
pub(super) fn fetch(
    pass: &Pass,
    device: &dyn Device,
    rows: &PassRows,
    plan: &Plan,
    pushes: u64,
) -> Result<Arc<Shared<u32>>> {
    let mut fetched = lock(&plan.fetched);
    if let Some((_, rows)) = fetched.as_ref().filter(|(when, _)| *when == pushes) {
        return Ok(Arc::clone(rows));
    }
    let (table, width) = (rows.table(), rows.table().layout().pulled_width());
    let (served, gathered) = (Selection::Listed(&plan.served), Gathered::default());
    let mut words = vec![0; served.len() * width];
    if !served.is_empty() {
        let lookup = Lookup::new(pass.on_device(), &served, Pick::ALL, &gathered)?;
        device.pull(rows, lookup, Output::Host(bytemuck::cast_slice_mut(&mut words)))?;
    }
    let [sent, expected] = [&plan.owed, &plan.asked]
        .map(|keys| keys.iter().map(|keys| keys * width).collect::<Vec<_>>());
    let received = Arc::new(table.ranks().trade("a pull", words, &sent, &expected)?);
    *fetched = Some((pushes, Arc::clone(&received)));
    Ok(received)
}

pub(super) struct Exchange<'a> {
    pub pass: &'a Pass,
    pub device: &'a mut dyn Device,
    pub rows: &'a mut PassRows,
    /// The step's batches, each once.
    pub batches: Vec<(&'a Batch, &'a Plan)>,
}

impl Exchange<'_> {
    /// Returns what all ranks together have counted before, or `None` if the step is skipped. What
    /// is wrong with one rank's gradients is an error on all, and none then changes a row.
    pub fn step(
        &mut self,
        prepared: Result<&Prepared<'_>>,
        step: impl Fn(Survey) -> Step,
        is_counted: Option<&[Vec<bool>]>,
    ) -> Result<Option<Survey>> {
        let own = prepared.as_ref().map(|prepared| prepared.survey).unwrap_or_default();
        let sums = prepared.and_then(|prepared| self.add_up(prepared, is_counted));
        let status = match &sums {
            Ok(Some(_)) => u32::from(own.has_old) * HAS_OLD + u32::from(own.has_new) * HAS_NEW,
            Ok(None) => IS_SKIPPED,
            Err(_) => HAS_FAILED,
        };
        let (received, sizes) = self.send(status, sums.as_ref().ok().and_then(Option::as_deref))?;
        let mut rest = &*received;
        let messages: Vec<_> = sizes.iter().filter_map(|&size| rest.split_off(..size)).collect();
        let all = messages.iter().fold(0, |all, message| all | message[0]);
        if all & HAS_FAILED != 0 {
            return self.rows.table().ranks().together("a push", || sums.map(|_| None));
        }
        if all & IS_SKIPPED != 0 {
            if status != IS_SKIPPED {
                self.rows.table().count_skipped_push();
            }
            return Ok(None);
        }
        let survey = Survey { has_old: all & HAS_OLD != 0, has_new: all & HAS_NEW != 0 };
        self.apply(&messages, Step { scale: 1.0, ..step(survey) }).map(|()| Some(survey))
    }

    /// For each batch, the sums of its distinct keys. `None` if a bad gradient is to be skipped.
    fn add_up(
        &self,
        prepared: &Prepared<'_>,
        is_counted: Option<&[Vec<bool>]>,
    ) -> Result<Option<Vec<Vec<u32>>>> {
        let (table, mut all) = (self.rows.table(), Vec::new());
        for &(batch, plan) in &self.batches {
            let pushes = prepared.pushes(is_counted).into_iter().zip(prepared.gradients);
            let pushes = pushes.filter(|(_, gradient)| std::ptr::eq(gradient.batch, batch));
            let pushes: Vec<_> = pushes.map(|(push, _)| push).collect();
            let mut sums = vec![0; plan.asked.iter().sum::<usize>() * sum_words(table)];
            Cpu::add_up(table, &pushes, prepared.scale, &mut sums)?;
            // An owner must find nothing to refuse, since the others would have gone ahead. Slots
            // and counts are no gradients, and seldom look like bad ones.
            let floats: &[f32] = bytemuck::cast_slice(&sums);
            let suspects =
                if table.find_bad_gradient(floats, 1.0).is_some() { floats } else { &[] };
            for sum in suspects.chunks(sum_words(table)).map(|sum| &sum[SUM_FIELDS..]) {
                if let Some(bad) = table.find_bad_gradient(sum, 1.0) {
                    if let Some(refusal) = Cpu::find_refusal(table, &pushes, prepared.scale)? {
                        return refuse(refusal, &pushes, |_| batch, prepared.scale, table)
                            .map(|()| None);
                    }
                    let error = batch.blame(Blame::default());
                    return table
                        .refuse_gradient(sum[bad], "a key, summed over the batch,")
                        .map_err(error)
                        .map(|()| None);
                }
            }
            all.push(sums);
        }
        Ok(Some(all))
    }

    /// Without sums it sends as many zeros. Returns the ranks' messages, and their sizes.
    fn send(&self, status: u32, sums: Option<&[Vec<u32>]>) -> Result<(Shared<u32>, Vec<usize>)> {
        let table = self.rows.table();
        let (ranks, width) = (table.ranks(), sum_words(table));
        let sizes = |keys: fn(&Plan) -> &[usize]| -> Vec<usize> {
            let size = |rank| self.batches.iter().map(|(_, plan)| keys(plan)[rank]).sum::<usize>();
            (0..ranks.count()).map(|rank| 1 + size(rank) * width).collect()
        };
        let (sent, expected) = (sizes(|plan| &plan.asked), sizes(|plan| &plan.owed));
        let mut words = Vec::with_capacity(sent.iter().sum());
        let mut unsent: Vec<_> = sums.unwrap_or_default().iter().map(Vec::as_slice).collect();
        for (rank, size) in sent.iter().enumerate() {
            let end = words.len() + size;
            words.push(status);
            for (sums, (_, plan)) in unsent.iter_mut().zip(&self.batches) {
                words.extend_from_slice(
                    sums.split_off(..plan.asked[rank] * width).unwrap_or_default(),
                );
            }
            words.resize(end, 0);
        }
        Ok((ranks.trade("a push", words, &sent, &expected)?, expected))
    }

    /// One step on this rank's device, in which each sum is a record of one key.
    fn apply(&mut self, messages: &[&[u32]], step: Step) -> Result<()> {
        let width = sum_words(self.rows.table());
        let most = messages.iter().map(|message| message.len() / width).sum();
        let [mut keys, mut slots, mut shows, mut clicks] =
            [(); 4].map(|()| Vec::with_capacity(most));
        let mut values = Vec::with_capacity(most * (width - SUM_FIELDS));
        let mut served: Vec<_> = self.batches.iter().map(|(_, plan)| &*plan.served).collect();
        for (rank, message) in messages.iter().enumerate() {
            let owed = served.iter_mut().zip(&self.batches);
            let owed = owed.filter_map(|(served, (_, plan))| served.split_off(..plan.owed[rank]));
            for (&key, sum) in owed.flatten().zip(message[1..].chunks_exact(width)) {
                // The batch may have the key only in slots that were not pushed.
                if let [slot, show, click, ref gradient @ ..] = *sum
                    && slot != NO_SLOT
                {
                    keys.push(key);
                    slots.push(slot);
                    shows.push(show);
                    clicks.push(click);
                    values.extend_from_slice(gradient);
                }
            }
        }
        if keys.is_empty() {
            return Ok(());
        }
        let (keys, gathered) = (Selection::Listed(&keys), Gathered::default());
        let pick = Pick { has_counts: false, ..Pick::ALL };
        let [gradient, shows, clicks] =
            [&values, &shows, &clicks].map(|words| Input::Host(bytemuck::cast_slice(words)));
        let push = Push {
            lookup: Lookup::new(self.pass.on_device(), &keys, pick, &gathered)?,
            gradient,
            shows: Some(shows),
            clicks: Some(clicks),
            record_slots: Some(&slots),
            is_repeat: &[false],
            is_counted: None,
        };
        match self.device.push(self.rows, &[push], step)? {
            None => Ok(()),
            Some(_) => Err(Error::Rank("the ranks are out of step: these are no gradients".into())),
        }
    }
}

fn sum_words(table: &Table) -> usize {
    SUM_FIELDS + table.layout().columns(false)
}
