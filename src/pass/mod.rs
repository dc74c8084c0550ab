//! Loads, begins and ends passes, and splits them into batches.
//!
//! A *pass* is a set of records that are loaded together, with their keys resolved to row numbers.
//! A *sweep* is one iteration over its batches.

mod batch;
mod blame;
mod counted;
mod dataset;
mod exchange;
mod features;
mod gradients;
mod load;
mod step;
mod sweep;
#[cfg(test)]
pub(crate) mod testing;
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

use exchange::Routing;
use features::FeatureLayout;

use crate::device::SparseFeatures;
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::input::Records;
use crate::runtime::{Cancel, Runtime};
use crate::table::{PinnedRows, RowNumbers, Table};

/// This rank's records and, if there are other ranks, how its keys and theirs are routed.
#[derive(Clone)]
struct RankData {
    records: Arc<Records>,
    routing: Option<Arc<Routing>>,
}

impl RankData {
    fn new(records: Records, runtime: &Runtime, ranks: &Ranks, cancel: &Cancel) -> Result<Self> {
        let routing = Routing::new(&records, runtime, ranks, cancel)?.map(Arc::new);
        Ok(Self { records: Arc::new(records), routing })
    }

    /// The records whose keys need rows in this rank's table.
    fn table_records(&self) -> &Records {
        self.routing.as_ref().map_or(&self.records, |routing| &routing.requested)
    }

    fn pin_keys(
        &self,
        table: &Arc<Table>,
        recycled: Option<Arc<RowNumbers>>,
        cancel: &Cancel,
    ) -> Result<PinnedRows> {
        table.pin_keys(&self.table_records().keys.values, recycled, cancel)
    }

    fn size(&self) -> PassSize {
        let own = PassSize { records: self.records.len(), keys: self.records.keys.values.len() };
        self.routing.as_ref().map_or(own, |routing| routing.size)
    }
}

/// Totals over all ranks.
#[derive(Clone, Copy)]
pub struct PassSize {
    pub records: usize,
    /// Key occurrences in embedded slots.
    pub keys: usize,
}

/// The data of an open pass. The wrapper owns it; batches refer to it weakly, so that one kept
/// after the pass has ended keeps no memory alive.
pub struct Pass {
    data: RankData,
    /// The table's row for each key of `data.table_records()`.
    numbers: Arc<RowNumbers>,
    batch_layout: FeatureLayout,
    device_layout: FeatureLayout,
    is_on_cpu: bool,
    /// A thread that is preparing a batch can keep the data alive past the end.
    has_ended: AtomicBool,
}

fn pass_has_ended() -> Error {
    Error::state("the pass that this batch belongs to has ended")
}

impl Pass {
    fn new(data: RankData, numbers: Arc<RowNumbers>, is_on_cpu: bool) -> Self {
        Self {
            batch_layout: FeatureLayout::new(&data.records),
            device_layout: FeatureLayout::new(data.table_records()),
            data,
            numbers,
            is_on_cpu,
            has_ended: false.into(),
        }
    }

    fn if_open(pass: &Weak<Self>) -> Result<Arc<Self>> {
        let is_open = |pass: &Arc<Self>| !pass.has_ended.load(Ordering::Relaxed);
        pass.upgrade().filter(is_open).ok_or_else(pass_has_ended)
    }

    pub fn records(&self) -> &Records {
        &self.data.records
    }

    pub fn size(&self) -> PassSize {
        self.data.size()
    }

    /// This rank's records. With other ranks, their numbers index the routing and not the table.
    fn batch_features(&self) -> SparseFeatures<'_> {
        match &self.data.routing {
            Some(routing) => self.batch_layout.features(self.records(), &routing.numbers, None),
            None => self.batch_layout.features(self.records(), &self.numbers, Some(&self.numbers)),
        }
    }

    /// What the device has rows for. With other ranks, the keys that they request from this one.
    fn device_features(&self) -> SparseFeatures<'_> {
        self.device_layout.features(self.data.table_records(), &self.numbers, Some(&self.numbers))
    }
}
