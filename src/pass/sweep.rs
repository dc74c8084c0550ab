//! Splits a pass into batches, and can prepare them on a thread of its own.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::thread;

use super::exchange::plan_exchanges;
use super::{Batch, Pass};
use crate::device::Batches;
use crate::distributed::{Interleaving, Op};
use crate::error::{Error, Result, require};
use crate::input::Order;
use crate::runtime::Process;
use crate::table::TableSet;

/// The fewest records that are worth waking the prefetching thread for.
const PREFETCH_RECORDS: usize = 4096;

/// One exchange plans about this many records of each rank, in at most this many steps.
const PLANNED_RECORDS: usize = 32 << 10;
const MAX_PLANNED_STEPS: usize = 256;

/// The size of a step, over all ranks.
#[derive(Clone, Copy)]
pub struct BatchSizes {
    pub records: usize,
    /// If the order has page views, batches are of this many of them instead.
    pub page_views: Option<usize>,
}

struct Batcher {
    pass: Weak<Pass>,
    tables: usize,
    /// With other ranks, its units are only this rank's, and its size that of all.
    batches: Arc<Batches>,
    /// The records or page views of all ranks, and those of them that are left.
    units: Interleaving,
    left: Range<usize>,
    rank: usize,
}

impl Iterator for Batcher {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        let Batches { order, size, is_by_page_view, .. } = &*self.batches;
        let step = self.left.start..self.left.start + self.left.len().min(*size);
        self.left.start = step.end;
        let [start, end] = [step.start, step.end].map(|at| self.units.count_before(self.rank, at));
        let bounds = order.as_ref().and_then(|order| order.page_views.as_ref());
        let (positions, views) = match bounds.filter(|_| *is_by_page_view) {
            Some(bounds) => (bounds[start] as usize..bounds[end] as usize, Some(start..end)),
            None => (start..end, None),
        };
        (!step.is_empty()).then(|| {
            let mut batch =
                Batch::new(self.pass.clone(), self.tables, order.clone(), positions, views);
            let is_alone = self.units.counts.len() == 1;
            batch.place = is_alone.then(|| (Arc::clone(&self.batches), step.start / size));
            batch
        })
    }
}

impl Batcher {
    /// The next few batches, each with its plan.
    fn planned(&mut self, tables: &TableSet) -> Result<Vec<Batch>> {
        let ranks = tables.ranks();
        let pass = Pass::if_open(&self.pass)?;
        let count =
            (PLANNED_RECORDS * ranks.count()).div_ceil(self.batches.size).min(MAX_PLANNED_STEPS);
        let with_first = || {
            let first = self.left.start % ranks.count();
            Some((self.next()?, first))
        };
        let mut batches: Vec<_> = std::iter::from_fn(with_first).take(count).collect();
        ranks.all_or_error(Op::SWEEP, || {
            plan_exchanges(&mut batches, &pass, ranks, tables.runtime().pool())
        })?;
        Ok(batches.into_iter().map(|(batch, _)| batch).collect())
    }
}

enum BatchSource {
    OnDemand(Batcher),
    Planned(Batcher, Arc<TableSet>),
    Prefetched(Receiver<Vec<Batch>>),
}

/// The batches of one sweep over a pass. The last may be short.
///
/// Every rank has one for each step, even if none of the step's records are its own.
pub struct Sweep {
    source: BatchSource,
    ready: std::vec::IntoIter<Batch>,
    steps_left: usize,
    process: Process,
}

impl Sweep {
    /// With `looks_ahead`, batches that need gathering are gathered while earlier ones are in use.
    /// Nothing is pulled early, so that never changes a result.
    pub(super) fn new(
        pass: &Arc<Pass>,
        tables: &Arc<TableSet>,
        order: Option<Arc<Order>>,
        sizes: BatchSizes,
        looks_ahead: bool,
    ) -> Result<Self> {
        let views = order.as_ref().and_then(|order| order.page_views.as_ref());
        let by_page_view = views.map(|bounds| bounds.len() - 1).zip(sizes.page_views);
        let (units, size) = by_page_view.unwrap_or((pass.records().len(), sizes.records));
        require!(size > 0, "the batch size must be positive");
        let ranks = tables.ranks();
        let all = ranks.all_or_error(Op::SWEEP, || ranks.all_gather(Op::SWEEP, (units, size)))?;
        require!(
            all.iter().all(|&(_, other)| other == size),
            "the batch size is that of all ranks together, so each must set the same"
        );
        let needs_gathering = order.is_some() || !pass.records().schema.weighted().is_empty();
        // A GPU gathers for itself, and needs only the number of a batch's keys.
        let is_ragged = !pass.records().keys.shape.is_one_per_cell();
        let needs_gathering = needs_gathering && (pass.is_on_cpu || is_ragged);
        let batches = Batches { order, units, size, is_by_page_view: by_page_view.is_some() };
        let units =
            Interleaving { counts: all.iter().map(|&(units, _)| units).collect(), first: 0 };
        let steps_left = units.total().div_ceil(size);
        let batcher = Batcher {
            pass: Arc::downgrade(pass),
            tables: tables.tables().len(),
            batches: Arc::new(batches),
            left: 0..units.total(),
            units,
            rank: ranks.rank(),
        };
        let ready = Vec::new().into_iter();
        let process = Process::current();
        let sweep = |source| Ok(Self { source, ready, steps_left, process });
        if !ranks.is_alone() {
            return sweep(BatchSource::Planned(batcher, Arc::clone(tables)));
        }
        if !(looks_ahead && needs_gathering) {
            return sweep(BatchSource::OnDemand(batcher));
        }
        let (sender, receiver) = mpsc::sync_channel(1);
        let work = move || {
            let mut batcher = batcher;
            loop {
                let batches: Vec<_> =
                    batcher.by_ref().take(PREFETCH_RECORDS.div_ceil(size)).collect();
                // Whoever uses a batch that could not be prepared meets the same error.
                batches.iter().for_each(|batch| drop(batch.prepare()));
                if batches.is_empty() || sender.send(batches).is_err() {
                    return;
                }
            }
        };
        thread::Builder::new()
            .name("boxps-batches".into())
            .spawn(work)
            .map_err(Error::no_thread)?;
        sweep(BatchSource::Prefetched(receiver))
    }

    /// Whether the next batch may have to be waited for.
    pub fn may_wait(&self) -> bool {
        !matches!(self.source, BatchSource::OnDemand(_)) && self.ready.len() == 0
    }

    fn take_batch(&mut self) -> Result<Batch> {
        if self.may_wait() {
            self.process.check()?;
        }
        let batch = match &mut self.source {
            BatchSource::OnDemand(batcher) => batcher.next(),
            _ if self.ready.len() > 0 => self.ready.next(),
            BatchSource::Planned(batcher, tables) => {
                self.ready = batcher.planned(tables)?.into_iter();
                self.ready.next()
            }
            BatchSource::Prefetched(receiver) => {
                self.ready = receiver.recv().unwrap_or_default().into_iter();
                self.ready.next()
            }
        };
        // Were the other thread to die, the sweep must not look complete.
        let batch = batch.ok_or_else(|| Error::state("the sweep has run out of batches early"))?;
        batch.pass()?;
        self.steps_left -= 1;
        Ok(batch)
    }
}

impl Iterator for Sweep {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        (self.steps_left > 0).then(|| self.take_batch())
    }
}
