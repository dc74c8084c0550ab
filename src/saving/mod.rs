//! A table's ways to and from files: checkpoints, serving exports, and other systems' formats.
//!
//! A checkpoint or an export is saved in three steps:
//!
//! 1. **Capture**, under the table's exclusive lock, decides what is written. It borrows nothing.
//! 2. **Write** does the I/O and commits. It sees the table only through [`LiveRows`].
//! 3. **Acknowledge**, under that lock again, notes the commit in the table's journal. An export also
//!    marks its rows as exported.
//!
//! A capture does not copy the rows, so the exclusive lock is kept across all three.

mod checkpoint;
mod export;
mod import;
mod layer;
mod paddle;
mod ranks;
mod restore;
mod serving;
mod serving_record;

pub use checkpoint::save;
pub use export::{BaseOptions, save_base, save_delta};
pub use import::{Columns, import_columns};
pub use paddle::{Accessor, PaddleFormat, export_paddle, import_paddle};
pub use restore::load;
pub use serving::ServingTable;

use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{Commit, Draft, Kind, Manifest, Notes, TableEntry};
use crate::table::{ExclusiveTable, RecordBlock, RecordHeader, TableSet};

/// What is committed along with the rows.
#[derive(Clone, Default)]
pub struct Extras<'a> {
    pub notes: Notes,
    /// A safetensors file, or nothing.
    pub tensors: &'a [u8],
}

/// What one commit wrote.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Written {
    pub number: u64,
    pub rows: u64,
    pub removed: u64,
    pub bytes: u64,
}

/// All that the write step borrows of the table: its rows, to read. They must be as they were at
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

/// Writes the tensors, and returns the manifest that describes the commit.
fn build_manifest(
    draft: &Draft,
    kind: Kind,
    id: String,
    parent: Option<String>,
    table: TableEntry,
    extras: &Extras<'_>,
) -> Result<Manifest> {
    let has_float16 = table.groups.values().flatten().any(|column| column.dtype == "float16");
    let requires = ["layers", "decays"].into_iter().chain(has_float16.then_some("float16"));
    Ok(Manifest {
        kind,
        id,
        parent,
        requires: requires.map(String::from).collect(),
        written_by: concat!("boxps ", env!("CARGO_PKG_VERSION")).into(),
        notes: extras.notes.clone(),
        tensors: draft.write("safetensors", extras.tensors)?,
        tables: [(TableSet::DEFAULT_NAME.into(), table)].into(),
    })
}

fn table_of(commit: &Commit) -> Result<&TableEntry> {
    let name = TableSet::DEFAULT_NAME;
    match commit.manifest.tables.get(name) {
        Some(table) if commit.manifest.tables.len() == 1 => Ok(table),
        _ => Err(commit.refuse(format!("this boxps reads only models of one table, '{name}'"))),
    }
}
