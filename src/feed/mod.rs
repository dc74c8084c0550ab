//! Bytes to columnar records. Nothing here knows of tables.

mod chunk;
mod column;
mod criteo;
mod file;
mod keys;
mod multislot;
mod number;
mod reader;
mod records;
mod schema;
mod shuffle;
mod source;

pub use column::{Column, Selection, Shape};
pub use keys::KeySpace;
pub use reader::{Format, ReadOptions, Reader};
pub use records::{Records, Skipped};
pub use schema::{DataType, Place, Schema, Slot};
pub use shuffle::shuffled_order;
