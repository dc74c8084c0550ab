//! The tables' ways to and from files: checkpoints, serving exports, and other systems' formats.
//!
//! A checkpoint or an export is saved in three steps:
//!
//! 1. **Capture**, under every table's exclusive lock, decides what is written. It borrows nothing.
//! 2. **Write** does the I/O and commits. It sees a table only through [`LiveRows`].
//! 3. **Acknowledge**, under those locks again, notes the commit in each table's journal. An export
//!    also marks its rows as exported.
//!
//! A capture does not copy the rows, so the locks are kept across all three.

mod checkpoint;
mod checkpoint_reader;
mod checkpoint_record;
mod export;
mod export_reader;
mod export_table;
mod import;
mod layer;
mod manifest;
mod paddle;
mod ranks;
mod restore;
mod rounding;
mod serving;
mod transfer;
mod widen;

pub use checkpoint::save;
pub use export::{BaseOptions, save_base, save_delta};
pub use import::{Columns, Imported, import_columns};
pub use paddle::{Accessor, PaddleFormat, export_paddle, import_paddle};
pub use restore::load;
pub use serving::{Check, ServingTable, Version};
pub use transfer::{Route, TableRoutes, Transferred, count_unshown, transfer};
pub use widen::widen_export;

use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{Feature, Notes};
use crate::table::{ExclusiveTable, RecordBlock, RecordHeader};

/// What is committed along with the rows.
#[derive(Clone, Default)]
pub struct Extras<'a> {
    pub notes: Notes,
    /// A safetensors file, or nothing.
    pub tensors: &'a [u8],
    /// The stored graph of their network, or nothing.
    pub graph: &'a [u8],
    /// What a reader must know to understand the notes.
    pub requires: Vec<Feature>,
}

/// What one commit wrote, over all tables.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Written {
    pub number: u64,
    pub rows: u64,
    pub removed: u64,
    pub bytes: u64,
}

/// All that the write step borrows of a table: its rows, to read. They must be as they were at
/// the capture.
#[derive(Clone, Copy)]
struct LiveRows<'a>(&'a ExclusiveTable<'a>);

impl LiveRows<'_> {
    /// See [`ExclusiveTable::scan`].
    fn scan(
        self,
        since: u32,
        cancel: &Cancel,
        is_wanted: impl Fn(&RecordHeader) -> bool + Sync,
        take: impl Fn(RecordBlock<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        self.0.scan(since, cancel, is_wanted, take)
    }
}
