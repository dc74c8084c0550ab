//! A table's ways to and from files: checkpoints, serving exports, and other systems' formats.

mod checkpoint;
mod export;
mod import;
mod paddle;
mod parts;
mod serving;

use std::collections::BTreeMap;
use std::sync::Mutex;

pub use checkpoint::{load, save};
pub use export::{BaseOptions, save_base, save_delta};
pub use import::{Columns, import_columns};
pub use paddle::{Accessor, PaddleFormat, export_paddle, import_paddle};
use parts::Part;
pub use serving::ServingTable;

use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::storage::{Commit, Draft, FileEntry, Kind, Layer, Manifest, Notes, Series, TableEntry};

/// The name of the one table that a model has.
const TABLE: &str = "default";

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

/// Takes the records of a layer from any number of threads.
struct LayerWriter<'a> {
    draft: &'a Draft,
    groups: Mutex<(BTreeMap<&'static str, Series<'a>>, u64)>,
}

impl<'a> LayerWriter<'a> {
    fn new(draft: &'a Draft) -> Self {
        Self { draft, groups: Mutex::default() }
    }

    fn append(&self, group: &'static str, records: usize, bytes: &[u8]) -> Result<()> {
        if records == 0 {
            return Ok(());
        }
        let (groups, count) = &mut *lock(&self.groups);
        *count += records as u64;
        groups.entry(group).or_insert_with(|| self.draft.series("rows")).append(bytes)
    }

    fn finish(self, epoch: u32, removed: &[u64]) -> Result<Part> {
        let (groups, count) = std::mem::take(&mut *lock(&self.groups));
        let rows = groups.into_iter().map(|(group, series)| Ok((group.into(), series.finish()?)));
        let rows = rows.collect::<Result<_>>()?;
        let layer = Layer { epoch, rows, removed: write_keys(self.draft, removed)? };
        Ok(Part::new(layer, count, removed.len() as u64))
    }
}

fn write_keys(draft: &Draft, keys: &[u64]) -> Result<Vec<FileEntry>> {
    let mut series = draft.series("keys");
    keys.chunks(1 << 20).try_for_each(|keys| series.append(bytemuck::cast_slice(keys)))?;
    series.finish()
}

fn read_keys<'a>(
    commit: &Commit,
    files: impl IntoIterator<Item = &'a FileEntry>,
    cancel: &Cancel,
) -> Result<Vec<u64>> {
    let mut keys = Vec::new();
    for file in files {
        commit.stream(file, size_of::<u64>(), cancel, |bytes| append_keys(&mut keys, bytes))?;
    }
    Ok(keys)
}

fn append_keys(keys: &mut Vec<u64>, bytes: &[u8]) -> Result<()> {
    keys.try_reserve(bytes.len() / size_of::<u64>())?;
    keys.extend_from_slice(bytemuck::cast_slice(bytes));
    Ok(())
}

/// Writes the tensors, and describes the commit.
fn describe(
    draft: &Draft,
    (kind, id, parent): (Kind, String, Option<String>),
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
        tables: [(TABLE.into(), table)].into(),
    })
}

fn table_of(commit: &Commit) -> Result<&TableEntry> {
    match commit.manifest.tables.get(TABLE) {
        Some(table) if commit.manifest.tables.len() == 1 => Ok(table),
        _ => Err(commit.refuse(format!("this boxps reads only models of one table, '{TABLE}'"))),
    }
}
