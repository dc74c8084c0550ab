//! Bytes to columnar records. Nothing here knows of tables.

mod bookmark;
mod chunk;
mod column;
mod command;
mod criteo;
mod donors;
mod file;
mod keys;
mod multislot;
mod number;
mod order;
mod prefix;
mod rank_offset;
mod reader;
mod records;
mod schema;
mod slot_data;
mod source;

pub use bookmark::Bookmark;
pub use column::{Column, Selection, Shape};
pub use donors::{Donors, Reservoirs};
pub use keys::KeySpace;
pub use order::{Grouping, Order};
pub use rank_offset::RankRule;
pub use reader::{Format, ReadOptions, Reader};
pub use records::{Records, Skipped};
pub use schema::{DataType, Place, Prefix, Schema, SchemaOptions, Slot};
pub use slot_data::{SlotData, Transform, Values};
