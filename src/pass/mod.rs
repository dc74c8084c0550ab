//! Loads, begins and ends passes, and cuts them into batches.

mod batch;
mod dataset;
mod load;
mod wrapper;

use std::sync::Arc;

pub use batch::{Batch, Batches};
pub use dataset::Dataset;
pub use load::{LoadReport, SharedReader};
pub use wrapper::{PushOptions, Wrapper};

use crate::feed::Records;
use crate::table::RowNumbers;

/// The data of an open pass. The wrapper owns it; batches refer to it weakly, so that one kept
/// after the pass has ended keeps no memory alive.
pub struct Pass {
    pub records: Arc<Records>,
    numbers: Arc<RowNumbers>,
}
