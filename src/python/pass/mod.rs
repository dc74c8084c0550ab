//! Wrappers, datasets and batches.

pub mod batch;
pub mod bfloat16;
pub mod dataset;
pub mod on_gpu;
pub mod survey;
pub mod wrapper;
