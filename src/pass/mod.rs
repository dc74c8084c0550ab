//! Loads, begins and ends passes, and cuts them into batches.

mod batch;
mod dataset;
mod ledger;
mod load;
mod step;
mod sweep;
mod wrapper;

use std::sync::Arc;

pub use batch::Batch;
pub use dataset::{Dataset, DonorSource, Shuffle};
pub use load::{LoadReport, SharedReader};
pub use step::{Counting, Gradient, StepOptions};
pub use sweep::{BatchSizes, Sweep};
pub use wrapper::Wrapper;

use crate::device::PassData;
use crate::feed::Records;
use crate::table::RowNumbers;

/// The data of an open pass. The wrapper owns it; batches refer to it weakly, so that one kept
/// after the pass has ended keeps no memory alive.
pub struct Pass {
    pub records: Arc<Records>,
    numbers: Arc<RowNumbers>,
    is_on_cpu: bool,
}

impl Pass {
    fn data(&self) -> PassData<'_> {
        PassData { records: &self.records, numbers: &self.numbers }
    }
}
