//! Loads, begins and ends passes, and cuts them into batches.

mod bags;
mod batch;
mod dataset;
mod load;
mod step;
mod sweep;
mod wrapper;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use bags::Pick;
pub use batch::Batch;
pub use dataset::{Dataset, DonorSource, Shuffle};
pub use load::{LoadReport, SharedReader};
pub use step::{Gradient, StepOptions};
pub use sweep::{BatchSizes, Sweep};
pub use wrapper::Wrapper;

use crate::feed::Records;
use crate::table::RowNumbers;

/// The data of an open pass. The wrapper owns it; batches refer to it weakly, so that one kept
/// after the pass has ended keeps no memory alive.
pub struct Pass {
    pub records: Arc<Records>,
    numbers: Arc<RowNumbers>,
    /// Whether any push has counted shows since the pass began.
    has_counted: AtomicBool,
}
