//! A step across ranks: each sums its gradients by key, and sends the sums to the keys' owners.
//!
//! An owner adds the sums in the order of the ranks, so a run is repeatable.

use super::ExchangePlan;
use super::link::{array_of, per_rank};
use crate::device::{BatchCache, InputArray, Lookup, PullSpec, Push, SumFormat};
use crate::distributed::{GpuWords, Op};
use crate::error::{Error, Result};
use crate::indices::RecordIndices;
use crate::pass::Batch;
use crate::pass::counted::CountStatus;
use crate::pass::gradients::{CheckedStep, distinct_batches};
use crate::pass::refusal::{refuse, refuse_sum};
use crate::pass::step::TableStep;
use crate::runtime::buffer::Shared;
use crate::table::Step;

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

/// For each batch, the sums of its distinct keys. One of the two is empty.
#[derive(Default)]
struct Sums {
    on_host: Vec<Vec<u32>>,
    on_gpu: Vec<GpuWords>,
}

/// What all ranks have sent to this one. None of them has found a fault.
pub struct ReceivedSums {
    words: Shared<u32>,
    /// By rank.
    sizes: Vec<usize>,
    /// By batch. If there are any, the messages have nothing but their flags.
    on_gpu: Vec<GpuWords>,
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
        let (words, sizes) =
            self.send(flags, sums.as_ref().ok().and_then(|sums| Some(&*sums.as_ref()?.on_host)))?;
        let received = ReceivedSums { words, sizes, on_gpu: Vec::new(), status: own };
        let all = received.messages().fold(0, |all, message| all | message[0]);
        if all & HAS_FAILED != 0 {
            return self.on.link.ranks.all_or_error(Op::PUSH, || sums.map(|_| None));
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
        let on_gpu = self.send_from_gpu(&sums?.unwrap_or_default().on_gpu)?;
        Ok(Some(ReceivedSums { status, on_gpu, ..received }))
    }

    fn format(&self) -> SumFormat {
        SumFormat::new(self.on.rows.table(), &self.on.pass.batch_features(self.on.number))
    }

    /// `None` if a bad gradient is to be skipped.
    fn sum_by_key(
        &self,
        checked: &CheckedStep<'_>,
        to_count: Option<&[Vec<bool>]>,
    ) -> Result<Option<Sums>> {
        let table = self.on.rows.table();
        let format = self.format();
        let mut all = Sums::default();
        for &(batch, plan) in &self.batches {
            let pushes = checked.pushes(to_count).into_iter().zip(checked.gradients);
            let pushes = pushes.filter(|(_, gradient)| std::ptr::eq(gradient.batch, batch));
            let pushes: Vec<_> = pushes.map(|(push, _)| push).collect();
            let words = plan.recv_counts.iter().sum::<usize>() * format.words();
            // An owner must find nothing to refuse, since the others would have gone ahead.
            if let Some((gpu, transport)) = self.on.link.gpus {
                let sums = transport.allocate(words)?;
                if let Some(refusal) =
                    gpu.sum_by_key(table, &pushes, checked.scale, format, array_of(&sums))?
                {
                    return refuse(refusal, self.on, &pushes, |_| batch, checked.scale)
                        .map(|()| None);
                }
                all.on_gpu.push(sums);
            } else {
                let mut sums = vec![0; words];
                self.on.device.reducer().sum_by_key(
                    table,
                    &pushes,
                    checked.scale,
                    format,
                    &mut sums,
                )?;
                if !self.accepts(bytemuck::cast_slice(&sums), batch, &pushes, checked.scale)? {
                    return Ok(None);
                }
                all.on_host.push(sums);
            }
        }
        Ok(Some(all))
    }

    /// Of sums on the host. Returns false if a bad gradient is to be skipped.
    fn accepts(
        &self,
        sums: &[f32],
        batch: &Batch,
        pushes: &[Push<'_>],
        scale: f32,
    ) -> Result<bool> {
        let table = self.on.rows.table();
        let format = self.format();
        // The fast scan includes slot ids and counts, which seldom look like bad gradients.
        let suspects = if table.find_bad_gradient(sums, 1.0).is_some() { sums } else { &[] };
        let mut gradients = suspects.chunks(format.words()).map(|sum| &sum[format.header()..]);
        let Some(bad) = gradients.find_map(|sum| Some(sum[table.find_bad_gradient(sum, 1.0)?]))
        else {
            return Ok(true);
        };
        match self.on.device.reducer().find_refusal(table, pushes, scale)? {
            Some(refusal) => refuse(refusal, self.on, pushes, |_| batch, scale),
            None => refuse_sum(self.on, batch, bad),
        }
        .map(|()| false)
    }

    /// Gradients go back to where the rows came from.
    fn send_from_gpu(&self, sums: &[GpuWords]) -> Result<Vec<GpuWords>> {
        let Some((_, transport)) = self.on.link.gpus else { return Ok(Vec::new()) };
        let width = self.format().words();
        let send = |(sums, (_, plan)): (_, &(_, &ExchangePlan))| {
            let [send, recv] = [&plan.recv_counts, &plan.send_counts].map(|it| per_rank(it, width));
            transport.all_to_all(&Op::PUSH.to_string(), sums, &send, &recv)
        };
        sums.iter().zip(&self.batches).map(send).collect()
    }

    /// Without sums it sends as many zeros. Returns the ranks' messages, and their sizes.
    fn send(&self, flags: u32, sums: Option<&[Vec<u32>]>) -> Result<(Shared<u32>, Vec<usize>)> {
        let ranks = self.on.link.ranks;
        let width = if self.on.link.gpus.is_some() { 0 } else { self.format().words() };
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
        let mut parts = Vec::new();
        let mut unread: Vec<_> = self.batches.iter().map(|(_, plan)| &*plan.send_indices).collect();
        for (&keys, words) in unread.iter().zip(&received.on_gpu) {
            parts.push((keys, InputArray::Device(array_of(words))));
        }
        for (rank, message) in
            received.messages().enumerate().filter(|_| received.on_gpu.is_empty())
        {
            let mut sums: &[f32] = bytemuck::cast_slice(&message[1..]);
            for (indices, (_, plan)) in unread.iter_mut().zip(&self.batches) {
                let keys = indices.split_off(..plan.send_counts[rank]).unwrap_or_default();
                let sums = sums.split_off(..keys.len() * format.words()).unwrap_or_default();
                parts.push((keys, InputArray::Host(sums)));
            }
        }
        parts.retain(|(keys, _)| !keys.is_empty());
        if parts.is_empty() {
            return Ok(());
        }
        let features = self.on.pass.device_features(self.on.number);
        let spec = PullSpec { has_counts: false, ..PullSpec::ALL };
        let caches: Vec<_> = parts.iter().map(|_| BatchCache::default()).collect();
        let sums = parts.into_iter().zip(&caches).map(|((keys, sums), cache)| {
            Ok((Lookup::new(features, RecordIndices::Listed(keys), spec, cache)?, sums))
        });
        let sums = sums.collect::<Result<Vec<_>>>()?;
        match self.on.device.push_sums(self.on.rows, &sums, format, Step { scale: 1.0, ..step })? {
            None => Ok(()),
            Some(_) => Err(Error::Rank(
                "received invalid gradients; the ranks called push in different orders".into(),
            )),
        }
    }
}
