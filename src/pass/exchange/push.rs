//! A step across ranks: each sums its gradients by key, and sends the sums to the keys' owners.
//!
//! An owner adds the sums in the order of the ranks, so a run is repeatable.

use super::ExchangePlan;
use crate::device::{BatchCache, InputArray, Lookup, PullSpec, Push, SumFormat};
use crate::distributed::Op;
use crate::error::{Error, Result};
use crate::indices::RecordIndices;
use crate::pass::counted::CountStatus;
use crate::pass::gradients::{CheckedStep, distinct_batches};
use crate::pass::refusal::refuse;
use crate::pass::step::TableStep;
use crate::pass::{Batch, Blame};
use crate::runtime::buffer::Shared;
use crate::table::{NO_SLOT, Step};

/// The bits of the word that a rank sends ahead of its sums.
const HAS_FAILED: u32 = 1;
const IS_SKIPPED: u32 = 2;
const HAS_COUNTED: u32 = 4;
const HAS_UNCOUNTED: u32 = 8;

/// One table's part of a step.
pub struct ShardedPush<'a, 'step> {
    pub on: &'a mut TableStep<'step>,
    /// The step's batches, each once, with their plans for this table.
    pub batches: Vec<(&'step Batch, &'step ExchangePlan)>,
}

/// What all ranks have sent to this one. None of them has found a fault.
pub struct ReceivedSums {
    words: Shared<u32>,
    /// By rank.
    sizes: Vec<usize>,
    /// Over all ranks.
    pub status: CountStatus,
}

impl ReceivedSums {
    fn messages(&self) -> impl Iterator<Item = &[u32]> {
        let mut rest = &*self.words;
        self.sizes.iter().filter_map(move |&size| rest.split_off(..size))
    }
}

impl<'a, 'step> ShardedPush<'a, 'step> {
    pub fn new(on: &'a mut TableStep<'step>) -> Self {
        let batches = distinct_batches(on.gradients).into_iter();
        Self { batches: batches.map(|batch| (batch, &batch.plans[on.number])).collect(), on }
    }

    /// Changes no row. Returns `None` if the step is skipped. A fault in one rank's gradients is an
    /// error on all.
    pub fn exchange(
        &self,
        checked: Result<&CheckedStep<'_>>,
        to_count: Option<&[Vec<bool>]>,
    ) -> Result<Option<ReceivedSums>> {
        let own = checked.as_ref().map(|checked| checked.status).unwrap_or_default();
        let sums = checked.and_then(|checked| self.sum_by_key(checked, to_count));
        let flags = match &sums {
            Ok(Some(_)) => {
                u32::from(own.has_counted) * HAS_COUNTED
                    + u32::from(own.has_uncounted) * HAS_UNCOUNTED
            }
            Ok(None) => IS_SKIPPED,
            Err(_) => HAS_FAILED,
        };
        let (words, sizes) = self.send(flags, sums.as_ref().ok().and_then(Option::as_deref))?;
        let received = ReceivedSums { words, sizes, status: own };
        let all = received.messages().fold(0, |all, message| all | message[0]);
        if all & HAS_FAILED != 0 {
            return self.on.ranks.all_or_error(Op::PUSH, || sums.map(|_| None));
        }
        if all & IS_SKIPPED != 0 {
            if flags != IS_SKIPPED {
                self.on.rows.table().count_skipped_push();
            }
            return Ok(None);
        }
        let status = CountStatus {
            has_counted: all & HAS_COUNTED != 0,
            has_uncounted: all & HAS_UNCOUNTED != 0,
        };
        Ok(Some(ReceivedSums { status, ..received }))
    }

    fn format(&self) -> SumFormat {
        SumFormat::new(self.on.rows.table(), &self.on.pass.batch_features(self.on.number))
    }

    /// For each batch, the sums of its distinct keys. `None` if a bad gradient is to be skipped.
    fn sum_by_key(
        &self,
        checked: &CheckedStep<'_>,
        to_count: Option<&[Vec<bool>]>,
    ) -> Result<Option<Vec<Vec<u32>>>> {
        let table = self.on.rows.table();
        let format = self.format();
        let reducer = self.on.device.reducer();
        let mut all = Vec::new();
        for &(batch, plan) in &self.batches {
            let pushes = checked.pushes(to_count).into_iter().zip(checked.gradients);
            let pushes = pushes.filter(|(_, gradient)| std::ptr::eq(gradient.batch, batch));
            let pushes: Vec<_> = pushes.map(|(push, _)| push).collect();
            let mut sums = vec![0; plan.recv_counts.iter().sum::<usize>() * format.words()];
            reducer.sum_by_key(table, &pushes, checked.scale, format, &mut sums)?;
            // An owner must find nothing to refuse, since the others would have gone ahead. The
            // fast scan includes slot ids and counts, which seldom look like bad gradients.
            let floats: &[f32] = bytemuck::cast_slice(&sums);
            let suspects =
                if table.find_bad_gradient(floats, 1.0).is_some() { floats } else { &[] };
            for sum in suspects.chunks(format.words()).map(|sum| &sum[format.header()..]) {
                if let Some(bad) = table.find_bad_gradient(sum, 1.0) {
                    if let Some(refusal) = reducer.find_refusal(table, &pushes, checked.scale)? {
                        return refuse(refusal, self.on, &pushes, |_| batch, checked.scale)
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
    fn send(&self, flags: u32, sums: Option<&[Vec<u32>]>) -> Result<(Shared<u32>, Vec<usize>)> {
        let ranks = self.on.ranks;
        let width = self.format().words();
        let sizes = |keys: fn(&ExchangePlan) -> &[usize]| -> Vec<usize> {
            let size = |rank| self.batches.iter().map(|(_, plan)| keys(plan)[rank]).sum::<usize>();
            (0..ranks.count()).map(|rank| 1 + size(rank) * width).collect()
        };
        // Gradients go back to where the rows came from.
        let send_words = sizes(|plan| &plan.recv_counts);
        let recv_words = sizes(|plan| &plan.send_counts);
        let mut words = Vec::with_capacity(send_words.iter().sum());
        let mut unsent: Vec<_> = sums.unwrap_or_default().iter().map(Vec::as_slice).collect();
        for (rank, size) in send_words.iter().enumerate() {
            let end = words.len() + size;
            words.push(flags);
            for (sums, (_, plan)) in unsent.iter_mut().zip(&self.batches) {
                words.extend_from_slice(
                    sums.split_off(..plan.recv_counts[rank] * width).unwrap_or_default(),
                );
            }
            words.resize(end, 0);
        }
        Ok((ranks.all_to_all(Op::PUSH, words, &send_words, &recv_words)?, recv_words))
    }

    /// One step on this rank's device, in which each sum is a record of one key.
    pub fn apply(&mut self, received: &ReceivedSums, step: Step) -> Result<()> {
        let format = self.format();
        let width = format.words();
        let most = received.words.len() / width;
        let [mut keys, mut slots, mut shows, mut clicks] =
            [(); 4].map(|()| Vec::with_capacity(most));
        let mut uncounted = Vec::new();
        let mut admits = Vec::new();
        let mut values = Vec::with_capacity(most * format.width);
        let mut unread: Vec<_> = self.batches.iter().map(|(_, plan)| &*plan.send_indices).collect();
        for (rank, message) in received.messages().enumerate() {
            let of_rank = unread
                .iter_mut()
                .zip(&self.batches)
                .filter_map(|(indices, (_, plan))| indices.split_off(..plan.send_counts[rank]));
            for (&key, sum) in of_rank.flatten().zip(message[1..].chunks_exact(width)) {
                // The batch may have the key only in slots that were not pushed.
                let (header, gradient) = sum.split_at(format.header());
                if let [slot, show, click, ref extras @ ..] = *header
                    && slot != NO_SLOT
                {
                    keys.push(key);
                    slots.push(slot);
                    shows.push(show);
                    clicks.push(click);
                    if let [uncounted_shows, admitting] = *extras {
                        uncounted.push(f32::from_bits(uncounted_shows));
                        admits.push(admitting != 0);
                    }
                    values.extend_from_slice(gradient);
                }
            }
        }
        if keys.is_empty() {
            return Ok(());
        }
        let cache = BatchCache::default();
        let spec = PullSpec { has_counts: false, ..PullSpec::ALL };
        let [gradient, shows, clicks] =
            [&values, &shows, &clicks].map(|words| InputArray::Host(bytemuck::cast_slice(words)));
        let push = Push {
            lookup: Lookup::new(
                self.on.pass.device_features(self.on.number),
                RecordIndices::Listed(&keys),
                spec,
                &cache,
            )?,
            gradient,
            shows: Some(shows),
            clicks: Some(clicks),
            record_slots: Some(&slots),
            record_uncounted: format.has_extras.then_some(&uncounted),
            is_repeat: &[false],
            to_count: None,
            admits: step.has_admission.then_some(&admits),
        };
        match self.on.device.push(self.on.rows, &[push], Step { scale: 1.0, ..step })? {
            None => Ok(()),
            Some(_) => Err(Error::Rank(
                "received invalid gradients; the ranks called push in different orders".into(),
            )),
        }
    }
}
