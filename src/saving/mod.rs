//! The tables' ways to and from files: checkpoints, serving exports, and other systems' formats.
//!
//! A checkpoint or an export is saved in three steps:
//!
//! 1. **Capture**, under every table's lock, decides what is written. It borrows nothing.
//! 2. **Write** does the I/O and commits. It has a table's rows from a [`RowSource`].
//! 3. **Acknowledge** notes the commit in each table's journal. An export also marks its rows as
//!    exported.
//!
//! A blocking save copies no rows, and keeps the locks across all three, which let only pulls go on.
//! `background` copies the rows and acknowledges first, so that its write needs no lock.

mod background;
mod checkpoint;
mod checkpoint_reader;
mod checkpoint_record;
mod export;
mod export_reader;
mod export_table;
pub mod history;
mod import;
mod layer;
mod layer_buffer;
mod manifest;
mod paddle;
mod ranks;
mod restore;
mod rounding;
mod serving;
mod transfer;
mod widen;

pub use background::{CopiedSave, ExportRequest, SaveRequest, copy};
pub use checkpoint::save;
pub use checkpoint_record::CheckpointFormat;
pub use export::{BaseOptions, save_base, save_delta};
pub use import::{Columns, Imported, import_columns};
pub use layer_buffer::SparePieces;
pub use paddle::{Accessor, PaddleFormat, export_paddle, import_paddle};
pub use restore::load;
pub use serving::{Check, ServingTable, Version};
pub use transfer::{Route, TableRoutes, Transferred, count_unshown, transfer};
pub use widen::widen_export;

use crate::storage::{Feature, Notes};
use crate::table::ExclusiveTable;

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

/// Where the write step has a table's rows from.
enum RowSource<'a, T> {
    /// It must be as it was at the capture.
    Live(&'a ExclusiveTable<'a>),
    Copied(T),
}
