//! Reads exports and checkpoints into tables that only answer pulls.

mod edit;
mod layer_reader;
mod layers;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, RwLock};

use self::edit::{Edit, append_own};
use self::layer_reader::LayerReader;
use self::layers::ChangedKeys;
use super::export_reader::{ExportReader, base_and_deltas, chain, check_has_no_parent};
use super::history::DigestList;
use super::manifest::{StoredTable, table_names};
use crate::error::{Error, Result};
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, Process, Runtime, lock, read, write};
use crate::storage::{Commit, Folder, Kind};
use crate::table::{ExportFormat, KeyPartition, ServingRows};

/// Sees a version before it is switched to, and may refuse it.
pub type Check<'a> = &'a dyn Fn(&Version) -> Result<()>;

/// All tables of a model. They are numbered as a [`crate::table::TableSet`]'s, and have one version.
pub struct ServingTable {
    names: Vec<String>,
    formats: Vec<ExportFormat>,
    tables: RwLock<Vec<ServingRows>>,
    partition: KeyPartition,
    runtime: Arc<Runtime>,
    /// Locked throughout a change of version, which pulls wait for only at its very end.
    history: Mutex<History>,
    version: Mutex<Version>,
}

/// What has led to the version served.
#[derive(Default)]
struct History {
    /// The ids of the exports.
    applied: HashSet<String>,
    /// For each table of a checkpoint.
    changed: Vec<ChangedKeys>,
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
        let serving = Self::of_commit(base, partition, runtime, cancel)?;
        // Nobody pulls yet, so only one delta at a time need be in memory.
        for delta in deltas {
            serving.apply_deltas(vec![delta], &|_| Ok(()), cancel)?;
        }
        Ok(serving)
    }

    /// Opens a checkpoint, or a base without its deltas.
    pub fn of_commit(
        commit: Commit,
        partition: KeyPartition,
        runtime: Arc<Runtime>,
        cancel: &Cancel,
    ) -> Result<Self> {
        check_has_no_parent(&commit)?;
        // First, since a writer retires these files sooner than any layer.
        let version = Version::read(commit, None, cancel)?;
        let commit = &version.commit;
        let names = table_names(commit);
        let mut history = History::default();
        let mut tables = Vec::new();
        if commit.manifest.kind == Kind::Checkpoint {
            for reader in layer_readers(commit, partition)? {
                let (rows, keys) = layers::load(&reader, &runtime, cancel)?;
                let mut changed = ChangedKeys::default();
                changed.note(keys);
                history.changed.push(changed);
                tables.push(rows);
            }
        } else {
            for reader in ExportReader::open_all(commit, &names)? {
                tables.push(read_base(&reader, partition, &runtime, cancel)?);
            }
            history.applied.insert(commit.manifest.id.clone());
        }
        Ok(Self {
            names,
            formats: tables.iter().map(ServingRows::format).collect(),
            tables: RwLock::new(tables),
            partition,
            runtime,
            history: Mutex::new(history),
            version: Mutex::new(version),
        })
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
        self.runtime.process()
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
        self.apply_checked(folder, &|_| Ok(()), cancel)
    }

    /// [`Self::apply`], which calls `check` once everything has been read.
    pub fn apply_checked(
        &self,
        folder: &Arc<dyn Folder>,
        check: Check<'_>,
        cancel: &Cancel,
    ) -> Result<bool> {
        let applied = &mut lock(&self.history).applied;
        let current = self.version().commit.manifest.id;
        let mut chain = chain(folder, |commit| {
            applied.contains(&commit.manifest.id)
                || commit.manifest.parent.as_ref() == Some(&current)
        })?;
        if chain.len() == 1 && applied.contains(&chain[0].manifest.id) {
            return Ok(false);
        }
        if let Some(parent) = chain[0].manifest.parent.as_ref().filter(|id| **id != current) {
            // A caller that takes each folder once has not seen what was added to the last.
            let between = self.version().commit.later_forgettings().unwrap_or_default();
            if between.last().is_some_and(|last| last.manifest.id == *parent) {
                chain.splice(..0, between);
            }
        }
        let first = &chain[0];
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
        self.switch_to_last(applied, chain, check, cancel).map(|()| true)
    }

    /// [`Self::apply_checked`], for deltas of any folders. Each must follow the one before.
    pub fn apply_deltas(
        &self,
        deltas: Vec<Commit>,
        check: Check<'_>,
        cancel: &Cancel,
    ) -> Result<()> {
        self.switch_to_last(&mut lock(&self.history).applied, deltas, check, cancel)
    }

    /// Whether both are checkpoints, with the same tables, widths and dtypes.
    pub fn is_like(&self, commit: &Commit) -> Result<bool> {
        let kinds = [commit.manifest.kind, lock(&self.version).commit.manifest.kind];
        if kinds != [Kind::Checkpoint; 2] || table_names(commit) != self.names {
            return Ok(false);
        }
        let readers = layer_readers(commit, self.partition)?;
        Ok(readers.iter().map(|reader| &reader.format).eq(&self.formats))
    }

    /// Switches to a checkpoint that it [`Self::is_like`], at one moment. Returns whether some table
    /// had to be loaded anew, beside the old one. After an error nothing has changed.
    pub fn apply_checkpoint(
        &self,
        commit: Commit,
        check: Check<'_>,
        cancel: &Cancel,
    ) -> Result<bool> {
        if !self.is_like(&commit)? {
            return Err(commit.refuse("it is not a checkpoint of the tables that are served"));
        }
        let changed = &mut lock(&self.history).changed;
        let served = self.version().commit;
        let version = Version::read(commit, None, cancel)?;
        // Before the rows, which may be those of a whole table.
        check(&version)?;
        let (mut edits, mut loaded, mut keys) = (Vec::new(), Vec::new(), Vec::new());
        for (table, reader) in layer_readers(&version.commit, self.partition)?.iter().enumerate() {
            let before = StoredTable::find(&served, reader.stored.name)?.entry;
            if let Some((own, change)) =
                layers::read_edits(reader, before, &mut changed[table], cancel)?
            {
                edits.extend(own.into_iter().map(|edit| (table, edit)));
                keys.push(change);
            } else {
                let (rows, change) = layers::load(reader, &self.runtime, cancel)?;
                loaded.push((table, rows));
                keys.push(change);
            }
        }
        self.switch(version, &edits, &mut loaded, cancel)?;
        changed.iter_mut().zip(keys).for_each(|(changed, keys)| changed.note(keys));
        Ok(!loaded.is_empty())
    }

    fn switch_to_last(
        &self,
        applied: &mut HashSet<String>,
        deltas: Vec<Commit>,
        check: Check<'_>,
        cancel: &Cancel,
    ) -> Result<()> {
        let mut version = self.version();
        let mut edits = Vec::new();
        for delta in &deltas {
            let before = &version.commit.manifest.id;
            if delta.manifest.parent.as_ref() != Some(before) {
                return Err(delta.refuse(format!("it is not a delta on export {before}")));
            }
            for (table, reader) in ExportReader::open_all(delta, &self.names)?.iter().enumerate() {
                reader.check_format(self.formats[table])?;
                let before = StoredTable::find(&version.commit, reader.stored.name)?;
                let mut edit = Edit::of_delta(reader, before, self.partition, cancel)?;
                if let Some(list) = DigestList::read(delta, reader.stored.name, cancel)? {
                    edit.removed.extend_from_slice(&self.find_forgotten(&list, table, &edits)?)?;
                }
                edits.push((table, edit));
            }
            version = Version::read(delta.clone(), Some(&version), cancel)?;
        }
        check(&version)?;
        applied.try_reserve(deltas.len())?;
        self.switch(version, &edits, &mut [], cancel)?;
        applied.extend(deltas.into_iter().map(|delta| delta.manifest.id));
        Ok(())
    }

    /// Among the keys that the table has, and those that the `pending` edits will give it.
    fn find_forgotten(
        &self,
        list: &DigestList,
        table: usize,
        pending: &[(usize, Edit)],
    ) -> Result<Vec<u64>> {
        let mut found = read(&self.tables)[table].find_keys(|key| list.contains(key));
        for (_, edit) in pending.iter().filter(|(own, _)| *own == table) {
            let mut keys = Buffer::default();
            edit.list_keys(&mut keys)?;
            found.extend(keys.iter().filter(|&&key| list.contains(key)));
        }
        Ok(found)
    }

    /// Makes all changes or none. Each comes with its table's number. The tables in `loaded` change
    /// places with the served ones, so that no pull waits while those are freed.
    fn switch(
        &self,
        version: Version,
        edits: &[(usize, Edit)],
        loaded: &mut [(usize, ServingRows)],
        cancel: &Cancel,
    ) -> Result<()> {
        // Only the holder of `history` writes, so this plan is still right under the write lock.
        let tables = read(&self.tables);
        let mut growths: Vec<_> = tables.iter().map(ServingRows::no_growth).collect();
        edits.iter().for_each(|(table, edit)| edit.plan(&tables[*table], &mut growths[*table]));
        drop(tables);
        cancel.check()?;

        let mut tables = write(&self.tables);
        tables.iter_mut().zip(&growths).try_for_each(|(rows, growth)| rows.reserve(growth))?;
        // Nothing is left that could fail.
        edits.iter().try_for_each(|(table, edit)| edit.apply(&mut tables[*table]))?;
        loaded.iter_mut().for_each(|(table, rows)| std::mem::swap(&mut tables[*table], rows));
        *lock(&self.version) = version;
        drop(tables);
        Ok(())
    }
}

/// One for each table of a checkpoint, by number.
fn layer_readers(commit: &Commit, partition: KeyPartition) -> Result<Vec<LayerReader<'_>>> {
    let open = |name: &String| LayerReader::open(StoredTable::find(commit, name)?, partition);
    table_names(commit).iter().map(open).collect()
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
