//! Readers, their settings, and the records that Python supplies or takes.

pub mod arrow;
pub mod cache;
pub mod keys;
pub mod reader;
pub mod settings;
pub mod slot_data;
pub mod sources;
pub mod stream;
