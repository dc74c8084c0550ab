//! Loads, begins and ends passes, and cuts them into batches.

mod batch;
mod blame;
mod dataset;
mod exchange;
mod gradients;
mod ledger;
mod load;
mod plan;
mod routing;
mod step;
mod sweep;
mod wrapper;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

pub use batch::Batch;
pub use blame::{Blame, at_line};
pub use dataset::{Dataset, DonorSource, Shuffle};
pub use gradients::{Counting, Gradient, StepOptions};
pub use load::{LoadReport, SharedReader};
pub use sweep::{BatchSizes, Sweep};
pub use wrapper::Wrapper;

use routing::Routing;

use crate::device::PassData;
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::input::Records;
use crate::runtime::Cancel;
use crate::table::{Hold, RowNumbers, Table};

/// This rank's records and, if there are other ranks, how its keys and theirs are routed.
#[derive(Clone)]
struct Portion {
    records: Arc<Records>,
    routing: Option<Arc<Routing>>,
}

impl Portion {
    fn new(records: Records, table: &Table, ranks: &Ranks, cancel: &Cancel) -> Result<Self> {
        let routing = Routing::new(&records, table, ranks, cancel)?.map(Arc::new);
        Ok(Self { records: Arc::new(records), routing })
    }

    /// The records whose keys need rows in this rank's table.
    fn for_table(&self) -> &Records {
        self.routing.as_ref().map_or(&self.records, |routing| &routing.served)
    }

    fn feed(
        &self,
        table: &Arc<Table>,
        recycled: Option<Arc<RowNumbers>>,
        cancel: &Cancel,
    ) -> Result<Hold> {
        table.feed(&self.for_table().keys.values, recycled, cancel)
    }

    fn size(&self) -> (usize, usize) {
        let own = (self.records.len(), self.records.keys.values.len());
        self.routing.as_ref().map_or(own, |routing| (routing.records, routing.occurrences))
    }
}

/// The data of an open pass. The wrapper owns it; batches refer to it weakly, so that one kept
/// after the pass has ended keeps no memory alive.
pub struct Pass {
    portion: Portion,
    numbers: Arc<RowNumbers>,
    is_on_cpu: bool,
    /// A thread that is preparing a batch can keep the data alive past the end.
    has_ended: AtomicBool,
}

fn pass_has_ended() -> Error {
    Error::state("the pass that this batch belongs to has ended")
}

impl Pass {
    fn if_open(pass: &Weak<Self>) -> Result<Arc<Self>> {
        let is_open = |pass: &Arc<Self>| !pass.has_ended.load(Ordering::Relaxed);
        pass.upgrade().filter(is_open).ok_or_else(pass_has_ended)
    }

    pub fn records(&self) -> &Records {
        &self.portion.records
    }

    /// The records of all ranks, and the key occurrences in them.
    pub fn size(&self) -> (usize, usize) {
        self.portion.size()
    }

    /// What batches are cut from.
    fn data(&self) -> PassData<'_> {
        let routing = self.portion.routing.as_ref();
        let numbers = routing.map_or(&**self.numbers, |routing| &routing.numbers);
        PassData { records: self.records(), numbers }
    }

    /// What the device has rows for.
    fn on_device(&self) -> PassData<'_> {
        PassData { records: self.portion.for_table(), numbers: &self.numbers }
    }
}
