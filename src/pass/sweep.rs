//! Cuts a pass into batches, and can prepare them on a thread of its own.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::thread;

use super::plan::plan;
use super::{Batch, Pass};
use crate::distributed::Interleaving;
use crate::error::{Error, Result, require};
use crate::input::Order;
use crate::runtime::Process;
use crate::table::Table;

/// The least records that are worth waking the other thread for.
const HANDFUL: usize = 4096;

/// The records of a rank, and the most steps, that are planned in one exchange.
const PLANNED: (usize, usize) = (32 << 10, 256);

/// Those of a step, over all ranks.
#[derive(Clone, Copy)]
pub struct BatchSizes {
    pub records: usize,
    /// If the order has page views, batches are of this many of them instead.
    pub page_views: Option<usize>,
}

struct Cutter {
    pass: Weak<Pass>,
    order: Option<Arc<Order>>,
    /// The records or page views of all ranks, and those of them that are left.
    units: Interleaving,
    left: Range<usize>,
    rank: usize,
    size: usize,
    is_by_page_view: bool,
}

impl Iterator for Cutter {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        let step = self.left.start..self.left.start + self.size.min(self.left.len());
        self.left.start = step.end;
        let [start, end] = [step.start, step.end].map(|at| self.units.count_before(self.rank, at));
        let bounds = self.order.as_ref().and_then(|order| order.page_views.as_ref());
        let (positions, views) = match bounds.filter(|_| self.is_by_page_view) {
            Some(bounds) => (bounds[start] as usize..bounds[end] as usize, Some(start..end)),
            None => (start..end, None),
        };
        let (pass, order) = (self.pass.clone(), self.order.clone());
        (!step.is_empty()).then(|| Batch::new(pass, order, positions, views))
    }
}

impl Cutter {
    /// The next few batches, each with its plan.
    fn planned(&mut self, table: &Table) -> Result<Vec<Batch>> {
        let (ranks, pass) = (table.ranks(), Pass::if_open(&self.pass)?);
        let count = (PLANNED.0 * ranks.count()).div_ceil(self.size).min(PLANNED.1);
        let with_first = || {
            let first = self.left.start % ranks.count();
            Some((self.next()?, first))
        };
        let mut batches: Vec<_> = std::iter::from_fn(with_first).take(count).collect();
        if let Some(routing) = &pass.portion.routing {
            ranks
                .together("a sweep", || plan(&mut batches, &pass, routing, ranks, table.pool()))?;
        }
        Ok(batches.into_iter().map(|(batch, _)| batch).collect())
    }
}

enum Supply {
    OnDemand(Cutter),
    Planned(Cutter, Arc<Table>),
    Ahead(Receiver<Vec<Batch>>),
}

/// The batches of one sweep over a pass. The last may be short.
///
/// Every rank has one for each step, even if none of the step's records are its own.
pub struct Sweep {
    supply: Supply,
    at_hand: std::vec::IntoIter<Batch>,
    steps_left: usize,
    process: Process,
}

impl Sweep {
    /// With `looks_ahead`, batches that need gathering are gathered while earlier ones are in use.
    /// Nothing is pulled early, so that never changes a result.
    pub(super) fn new(
        pass: &Arc<Pass>,
        table: &Arc<Table>,
        order: Option<Arc<Order>>,
        sizes: BatchSizes,
        looks_ahead: bool,
    ) -> Result<Self> {
        let views = order.as_ref().and_then(|order| order.page_views.as_ref());
        let by_page_view = views.map(|bounds| bounds.len() - 1).zip(sizes.page_views);
        let (units, size) = by_page_view.unwrap_or((pass.records().len(), sizes.records));
        require!(size > 0, "the batch size must be positive");
        let ranks = table.ranks();
        let all = ranks.together("a sweep", || ranks.gather("a sweep", (units, size)))?;
        require!(
            all.iter().all(|&(_, other)| other == size),
            "the batch size is that of all ranks together, so each must set the same"
        );
        let units =
            Interleaving { counts: all.iter().map(|&(units, _)| units).collect(), first: 0 };
        let needs_gathering = order.is_some() || !pass.records().schema.weighted().is_empty();
        let steps_left = units.total().div_ceil(size);
        let cutter = Cutter {
            pass: Arc::downgrade(pass),
            order,
            left: 0..units.total(),
            units,
            rank: ranks.rank(),
            size,
            is_by_page_view: by_page_view.is_some(),
        };
        let (at_hand, process) = (Vec::new().into_iter(), Process::current());
        let sweep = |supply| Ok(Self { supply, at_hand, steps_left, process });
        if !ranks.is_alone() {
            return sweep(Supply::Planned(cutter, Arc::clone(table)));
        }
        if !(looks_ahead && needs_gathering) {
            return sweep(Supply::OnDemand(cutter));
        }
        let (sender, handfuls) = mpsc::sync_channel(1);
        let work = move || {
            let mut cutter = cutter;
            loop {
                let handful: Vec<_> = cutter.by_ref().take(HANDFUL.div_ceil(size)).collect();
                // Whoever uses a batch that could not be prepared meets the same error.
                handful.iter().for_each(|batch| drop(batch.prepare()));
                if handful.is_empty() || sender.send(handful).is_err() {
                    return;
                }
            }
        };
        thread::Builder::new()
            .name("boxps-batches".into())
            .spawn(work)
            .map_err(Error::no_thread)?;
        sweep(Supply::Ahead(handfuls))
    }

    /// Whether the next batch may have to be waited for.
    pub fn may_wait(&self) -> bool {
        !matches!(self.supply, Supply::OnDemand(_)) && self.at_hand.len() == 0
    }

    fn take_batch(&mut self) -> Result<Batch> {
        if self.may_wait() {
            self.process.check()?;
        }
        let batch = match &mut self.supply {
            Supply::OnDemand(cutter) => cutter.next(),
            _ if self.at_hand.len() > 0 => self.at_hand.next(),
            Supply::Planned(cutter, table) => {
                self.at_hand = cutter.planned(table)?.into_iter();
                self.at_hand.next()
            }
            Supply::Ahead(handfuls) => {
                self.at_hand = handfuls.recv().unwrap_or_default().into_iter();
                self.at_hand.next()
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
