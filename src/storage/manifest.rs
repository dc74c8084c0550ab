//! The manifest, which describes one commit. The field names here are the stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64;

use super::Feature;
use super::listing::data_number;

const FORMAT: &str = "boxps";
const VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Checkpoint,
    Base,
    Delta,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub kind: Kind,
    pub id: String,
    /// The export that a delta applies to; none if that is the empty table.
    pub parent: Option<String>,
    pub requires: Vec<String>,
    pub written_by: String,
    pub notes: Notes,
    pub tensors: Option<FileEntry>,
    /// The network that the tensors belong to. A reader that has no use for it may ignore it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graph: Option<FileEntry>,
    pub tables: BTreeMap<String, TableEntry>,
    /// How many times keys have been erased from it since it was committed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub revision: u64,
    /// The salt of the last such erasure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erased_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forgotten: Option<Forgotten>,
}

/// The keys that a delta drops, though it must not hold them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forgotten {
    pub salt: String,
    /// By table.
    pub digests: BTreeMap<String, FileEntry>,
}

/// JSON that the core carries for the package, and never reads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Notes {
    pub config: Box<RawValue>,
    pub schema: Box<RawValue>,
    pub trainer: Box<RawValue>,
    pub metadata: Box<RawValue>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableEntry {
    pub embedx_dim: usize,
    pub expand_embed_dim: usize,
    /// The rules of embed_w and of the vectors. An export has no state, and so none.
    pub optimizers: Option<[String; 2]>,
    /// The table's keys in a checkpoint, and the rows written in an export.
    pub keys: u64,
    pub clock: Clock,
    pub exports: Option<Exports>,
    /// The columns of a record of each row group.
    pub groups: BTreeMap<String, Vec<StoredColumn>>,
    /// Applied in order.
    pub layers: Vec<Layer>,
}

/// The counters that a row's ages and changes are measured against.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    /// Counts the days that have been added, modulo 2^16.
    pub day: u16,
    /// The latest date of a base, in days since 1970.
    pub date: Option<i32>,
    /// The rate of each shrink that had one other than 1.
    pub decays: Vec<f64>,
    /// What a change is stamped with. Each pass, save and export ends one epoch.
    pub epoch: u32,
    /// Changes up to this epoch are due for a delta. Until a pass has ended, all are.
    pub due_epoch: Option<u32>,
    /// The steps taken, and the records of the passes trained. They seed stochastic rounding and
    /// admission, and only a table that has either counts them.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub steps: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub records: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// Where a checkpoint's table stands in its chain of exports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exports {
    pub latest: String,
    /// These two say the dtype of the latest export's vectors.
    pub is_float16: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_int8: bool,
    /// Some exported rows may lack the flag that says so.
    pub has_unmarked: bool,
    /// Exported keys that have been removed since.
    pub withdrawn: Vec<FileEntry>,
}

/// The number types in which an export can store a vector's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportDtype {
    Float32,
    Float16,
    /// With a scale for each row.
    Int8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub dtype: String,
    pub width: usize,
}

/// Removes its keys, and then puts in its rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// It has the changes up to this epoch.
    pub epoch: u32,
    pub removed: Vec<FileEntry>,
    /// By row group.
    pub rows: BTreeMap<String, Vec<FileEntry>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    pub name: String,
    pub bytes: u64,
    pub xxh3: String,
}

impl TableEntry {
    pub fn has_column_of(&self, dtype: &str) -> bool {
        self.groups.values().flatten().any(|column| column.dtype == dtype)
    }
}

impl Exports {
    pub fn dtype(&self) -> ExportDtype {
        match self {
            Self { is_int8: true, .. } => ExportDtype::Int8,
            Self { is_float16: true, .. } => ExportDtype::Float16,
            _ => ExportDtype::Float32,
        }
    }
}

impl ExportDtype {
    pub const ALL: [Self; 3] = [Self::Float32, Self::Float16, Self::Int8];

    /// As the type of a column.
    pub fn name(self) -> &'static str {
        match self {
            Self::Float32 => "float32",
            Self::Float16 => "float16",
            Self::Int8 => "int8",
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Float16 => 2,
            Self::Int8 => 1,
        }
    }
}

impl StoredColumn {
    pub fn new(name: &str, dtype: &str, width: usize) -> Self {
        Self { name: name.into(), dtype: dtype.into(), width }
    }
}

impl Layer {
    pub fn files(&self) -> impl Iterator<Item = &FileEntry> {
        self.removed.iter().chain(self.rows.values().flatten())
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(|file| file.bytes).fold(0, u64::saturating_add)
    }
}

/// All that any version promises to have, so that a newer one can be named as such.
#[derive(Deserialize)]
struct Versioned {
    format: String,
    version: u64,
}

#[derive(Deserialize)]
struct Sealed<'a> {
    xxh3: String,
    #[serde(borrow)]
    commit: &'a RawValue,
}

#[derive(Deserialize)]
struct Required {
    requires: Vec<String>,
}

pub(super) enum Unreadable {
    Damaged(String),
    TooNew(String),
}

impl From<serde_json::Error> for Unreadable {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

pub(super) fn hex(checksum: u64) -> String {
    format!("{checksum:016x}")
}

impl Manifest {
    /// Unlike the id, it changes when keys are erased. A table that still has those keys must not
    /// take the commit for one that it can build on.
    pub fn revision_id(&self) -> String {
        match self.revision {
            0 => self.id.clone(),
            revision => format!("{}.{revision}", self.id),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &FileEntry> {
        let of_tables = self.tables.values().flat_map(|table| {
            let withdrawn = table.exports.iter().flat_map(|exports| &exports.withdrawn);
            table.layers.iter().flat_map(Layer::files).chain(withdrawn)
        });
        let digests = self.forgotten.iter().flat_map(|forgotten| forgotten.digests.values());
        of_tables.chain(&self.tensors).chain(&self.graph).chain(digests)
    }

    pub(super) fn encode(&self) -> serde_json::Result<String> {
        let commit = serde_json::to_string_pretty(self)?;
        let checksum = hex(xxh3_64(commit.as_bytes()));
        Ok(format!(
            r#"{{"format":"{FORMAT}","version":{VERSION},"xxh3":"{checksum}","commit":{commit}}}"#
        ))
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let Versioned { format, version } = serde_json::from_slice(bytes)?;
        if format != FORMAT || version == 0 {
            return Err(Unreadable::Damaged("it is not a boxps manifest".into()));
        }
        if version > VERSION {
            let cause = format!("has format version {version}, and this boxps reads {VERSION}");
            return Err(Unreadable::TooNew(cause));
        }
        let Sealed { xxh3, commit } = serde_json::from_slice(bytes)?;
        if xxh3 != hex(xxh3_64(commit.get().as_bytes())) {
            return Err(Unreadable::Damaged("its checksum is wrong".into()));
        }
        let Required { requires } = serde_json::from_str(commit.get())?;
        if let Some(unknown) = requires.iter().find(|name| Feature::named(name).is_none()) {
            let cause = format!("requires the feature {unknown:?}, which this boxps lacks");
            return Err(Unreadable::TooNew(cause));
        }
        let manifest: Self = serde_json::from_str(commit.get())?;
        // This also keeps a manifest from naming anything outside its folder.
        if let Some(file) = manifest.files().find(|file| data_number(&file.name).is_none()) {
            return Err(Unreadable::Damaged(format!("{:?} is not a data file's name", file.name)));
        }
        Ok(manifest)
    }
}
