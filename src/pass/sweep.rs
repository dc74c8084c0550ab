//! Cuts a pass into batches, and can prepare them on a thread of its own.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::thread;

use super::{Batch, Pass};
use crate::error::{Error, Result, require};
use crate::feed::Order;
use crate::threads::Process;

/// The least records that are worth waking the other thread for.
const HANDFUL: usize = 4096;

#[derive(Clone, Copy)]
pub struct BatchSizes {
    pub records: usize,
    /// If the order has page views, batches are of this many of them instead.
    pub page_views: Option<usize>,
}

struct Cutter {
    pass: Weak<Pass>,
    order: Option<Arc<Order>>,
    /// Records, or page views.
    left: Range<usize>,
    size: usize,
    is_by_page_view: bool,
}

impl Iterator for Cutter {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        let units = self.left.start..self.left.start + self.size.min(self.left.len());
        self.left.start = units.end;
        let bounds = self.order.as_ref().and_then(|order| order.page_views.as_ref());
        let (positions, views) = match bounds.filter(|_| self.is_by_page_view) {
            Some(bounds) => (bounds[units.start] as usize..bounds[units.end] as usize, Some(units)),
            None => (units, None),
        };
        let (pass, order) = (self.pass.clone(), self.order.clone());
        Some(Batch::new(pass, order, positions, views)).filter(|batch| !batch.is_empty())
    }
}

enum Supply {
    OnDemand(Cutter),
    Ahead { handfuls: Receiver<Vec<Batch>>, at_hand: std::vec::IntoIter<Batch>, process: Process },
}

/// The batches of one sweep over a pass. The last may be short.
pub struct Sweep {
    supply: Supply,
    records_left: usize,
}

impl Sweep {
    /// With `looks_ahead`, batches that need gathering are gathered while earlier ones are in use.
    /// Nothing is pulled early, so that never changes a result.
    pub(super) fn new(
        pass: &Arc<Pass>,
        order: Option<Arc<Order>>,
        sizes: BatchSizes,
        looks_ahead: bool,
    ) -> Result<Self> {
        let views = order.as_ref().and_then(|order| order.page_views.as_ref());
        let by_page_view = views.map(|bounds| bounds.len() - 1).zip(sizes.page_views);
        let (units, size) = by_page_view.unwrap_or((pass.records.len(), sizes.records));
        require!(size > 0, "the batch size must be positive");
        let needs_gathering = order.is_some() || !pass.records.schema.weighted().is_empty();
        let cutter = Cutter {
            pass: Arc::downgrade(pass),
            order,
            left: 0..units,
            size,
            is_by_page_view: by_page_view.is_some(),
        };
        let records_left = pass.records.len();
        if !(looks_ahead && needs_gathering) {
            return Ok(Self { supply: Supply::OnDemand(cutter), records_left });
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
        let at_hand = Vec::new().into_iter();
        let supply = Supply::Ahead { handfuls, at_hand, process: Process::current() };
        Ok(Self { supply, records_left })
    }

    /// Whether the next batch may have to be waited for.
    pub fn may_wait(&self) -> bool {
        matches!(&self.supply, Supply::Ahead { at_hand, .. } if at_hand.len() == 0)
    }

    fn take_batch(&mut self) -> Result<Batch> {
        let batch = match &mut self.supply {
            Supply::OnDemand(cutter) => cutter.next(),
            Supply::Ahead { handfuls, at_hand, process } => {
                if at_hand.len() == 0 {
                    process.check()?;
                    *at_hand = handfuls.recv().unwrap_or_default().into_iter();
                }
                at_hand.next()
            }
        };
        // Were the other thread to die, the sweep must not look complete.
        let batch = batch.ok_or_else(|| Error::state("the sweep has run out of batches early"))?;
        batch.pass()?;
        self.records_left -= batch.len();
        Ok(batch)
    }
}

impl Iterator for Sweep {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        (self.records_left > 0).then(|| self.take_batch())
    }
}
