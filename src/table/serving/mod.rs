//! Rows that are only pulled: their record in an export, and the store that keeps them at that
//! precision.

mod arena;
mod record;
mod rows;

pub use record::ExportFormat;
pub use rows::{Growth, ServingRows};
