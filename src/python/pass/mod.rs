//! Wrappers, datasets and batches.

pub mod batch;
pub mod dataset;
pub mod on_gpu;
pub mod survey;
pub mod wrapper;
