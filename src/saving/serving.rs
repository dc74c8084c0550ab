//! Reads bases and deltas into tables that only answer pulls.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, RwLock};

use super::export_reader::{ExportReader, base_and_deltas, chain};
use super::manifest::{StoredTable, table_names};
use crate::error::{Error, Result};
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, Process, Runtime, lock, read, write};
use crate::storage::{Commit, Folder, Kind};
use crate::table::{ExportFormat, Growth, KeyPartition, ServingRows};

/// All tables of an export. They are numbered as a [`crate::table::TableSet`]'s, and have one version.
pub struct ServingTable {
    names: Vec<String>,
    formats: Vec<ExportFormat>,
    tables: RwLock<Vec<ServingRows>>,
    partition: KeyPartition,
    process: Process,
    /// Locked throughout an `apply`, which pulls wait for only at its very end.
    applied: Mutex<HashSet<String>>,
    version: Mutex<Version>,
}

#[derive(Clone)]
pub struct Version {
    pub commit: Commit,
    /// Those of the latest export that had any.
    pub tensors: Arc<Vec<u8>>,
    /// That of the same export, or nothing.
    pub graph: Arc<Vec<u8>>,
}

impl Version {
    /// `before` is the version that the commit is a delta to.
    fn read(commit: Commit, before: Option<&Self>, cancel: &Cancel) -> Result<Self> {
        if let (None, Some(before)) = (&commit.manifest.tensors, before) {
            return Ok(Self { commit, ..before.clone() });
        }
        let tensors = Arc::new(commit.tensors(cancel)?.unwrap_or_default());
        let graph = Arc::new(commit.graph(cancel)?.unwrap_or_default());
        Ok(Self { commit, tensors, graph })
    }
}

impl ServingTable {
    /// Opens the folder's latest base, and the deltas that follow it there.
    pub fn open(
        folder: &Arc<dyn Folder>,
        partition: KeyPartition,
        runtime: Arc<Runtime>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (base, deltas) = base_and_deltas(folder)?;
        let names = table_names(&base);
        let readers = ExportReader::open_all(&base, &names)?;
        let formats = readers.iter().map(|reader| reader.format).collect();
        let tables = readers.iter().map(|reader| read_base(reader, partition, &runtime, cancel));
        let tables = RwLock::new(tables.collect::<Result<_>>()?);
        let serving = Self {
            names,
            formats,
            tables,
            partition,
            process: runtime.process(),
            applied: Mutex::new([base.manifest.id.clone()].into()),
            version: Mutex::new(Version::read(base, None, cancel)?),
        };
        // Nobody pulls yet, so only one delta at a time need be in memory.
        for delta in deltas {
            serving.apply_deltas(&mut lock(&serving.applied), vec![delta], cancel)?;
        }
        Ok(serving)
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// For each table, the format of its keys with a vector.
    pub fn formats(&self) -> &[ExportFormat] {
        &self.formats
    }

    /// The only process that may use it.
    pub fn process(&self) -> Process {
        self.process
    }

    /// For each table, all of one version.
    pub fn key_counts(&self) -> Vec<u64> {
        read(&self.tables).iter().map(ServingRows::key_count).collect()
    }

    /// Writes one pulled row per key, all of one version; zeros for a key that does not exist.
    pub fn pull(&self, table: usize, keys: &[u64], out: &mut [f32], cancel: &Cancel) -> Result<()> {
        let tables = read(&self.tables);
        let missing = || Error::Argument(format!("there is no table number {table}"));
        tables.get(table).ok_or_else(missing)?.pull(keys, out, cancel)
    }

    /// It changes while no pull runs, so a pull between two equal answers has seen that version.
    pub fn id(&self) -> String {
        lock(&self.version).commit.manifest.id.clone()
    }

    pub fn version(&self) -> Version {
        lock(&self.version).clone()
    }

    /// Applies the folder's deltas, all at once. Returns false if it has had them already. After an
    /// error nothing has changed.
    pub fn apply(&self, folder: &Arc<dyn Folder>, cancel: &Cancel) -> Result<bool> {
        let mut applied = lock(&self.applied);
        let current = self.version().commit.manifest.id;
        let chain = chain(folder, |commit| {
            applied.contains(&commit.manifest.id)
                || commit.manifest.parent.as_ref() == Some(&current)
        })?;
        let first = &chain[0];
        if chain.len() == 1 && applied.contains(&first.manifest.id) {
            return Ok(false);
        }
        if first.manifest.kind == Kind::Base && !applied.contains(&first.manifest.id) {
            return Err(
                first.refuse("this is another base, not a delta; open it with ServingTable")
            );
        }
        if first.manifest.parent.as_ref() != Some(&current) {
            let stray = chain.iter().find(|commit| !applied.contains(&commit.manifest.id));
            let stray = stray.unwrap_or(first);
            let parent = stray.manifest.parent.as_deref().unwrap_or("no export");
            return Err(stray.refuse(format!(
                "the delta follows {parent}, but the table is at {current}: a delta between them is \
                 missing, or this one is of another base or an abandoned history"
            )));
        }
        self.apply_deltas(&mut applied, chain, cancel).map(|()| true)
    }

    fn apply_deltas(
        &self,
        applied: &mut HashSet<String>,
        deltas: Vec<Commit>,
        cancel: &Cancel,
    ) -> Result<()> {
        let mut version = self.version();
        let mut edits = Vec::new();
        for delta in &deltas {
            for (table, reader) in ExportReader::open_all(delta, &self.names)?.iter().enumerate() {
                reader.check_format(self.formats[table])?;
                let before = StoredTable::find(&version.commit, reader.stored.name)?;
                edits.push((table, Edit::read(reader, before, self.partition, cancel)?));
            }
            version = Version::read(delta.clone(), Some(&version), cancel)?;
        }
        applied.try_reserve(deltas.len())?;
        // Only the holder of `applied` writes, so this plan is still right under the write lock.
        let tables = read(&self.tables);
        let mut growths: Vec<_> = tables.iter().map(ServingRows::no_growth).collect();
        edits.iter().for_each(|(table, edit)| edit.plan(&tables[*table], &mut growths[*table]));
        drop(tables);
        cancel.check()?;

        let mut tables = write(&self.tables);
        tables.iter_mut().zip(&growths).try_for_each(|(rows, growth)| rows.reserve(growth))?;
        // Nothing is left that could fail.
        edits.iter().try_for_each(|(table, edit)| edit.apply(&mut tables[*table]))?;
        applied.extend(deltas.into_iter().map(|delta| delta.manifest.id));
        *lock(&self.version) = version;
        drop(tables);
        Ok(())
    }
}

fn read_base(
    reader: &ExportReader<'_>,
    partition: KeyPartition,
    runtime: &Arc<Runtime>,
    cancel: &Cancel,
) -> Result<ServingRows> {
    let mut rows = ServingRows::new(reader.format, runtime)?;
    rows.reserve_index((reader.count_records()? / u64::from(partition.count.get())) as usize)?;
    let mut own = Buffer::default();
    reader.read(cancel, |format, records| {
        if partition.count.get() == 1 {
            return rows.reserve_and_put(format, records);
        }
        own.clear();
        append_own(format, records, partition, &mut own)?;
        rows.reserve_and_put(format, &own)
    })?;
    Ok(rows)
}

fn append_own(
    format: ExportFormat,
    records: &[u8],
    partition: KeyPartition,
    own: &mut Buffer<u8>,
) -> Result<()> {
    let records = records.chunks_exact(format.record_bytes());
    records
        .filter(|record| partition.owns(ExportFormat::key_of(record)))
        .try_for_each(|record| own.extend_from_slice(record))
}

/// What one delta does to one table, read and checked.
struct Edit {
    removed: Vec<u64>,
    decays: Vec<f64>,
    /// The records without a vector, and with one. These buffers return their memory when dropped.
    records: [(ExportFormat, Buffer<u8>); 2],
}

impl Edit {
    /// `before` is the table in the export that the delta follows.
    fn read(
        reader: &ExportReader<'_>,
        before: StoredTable<'_>,
        partition: KeyPartition,
        cancel: &Cancel,
    ) -> Result<Self> {
        let formats = [reader.format.without_vector(), reader.format];
        let mut records = formats.map(|format| (format, Buffer::default()));
        reader.read(cancel, |format, all| {
            append_own(format, all, partition, &mut records[usize::from(format.has_vector())].1)
        })?;
        let decays = reader.decays_after(before.entry.clock.decays.len()).to_vec();
        Ok(Self { removed: reader.removed(cancel)?, decays, records })
    }

    fn plan(&self, rows: &ServingRows, growth: &mut Growth) {
        self.records.iter().for_each(|(format, records)| rows.plan_put(*format, records, growth));
    }

    fn apply(&self, rows: &mut ServingRows) -> Result<()> {
        rows.remove(&self.removed);
        rows.decay(&self.decays);
        self.records.iter().try_for_each(|(format, records)| rows.put(*format, records))
    }
}
