//! Reads bases and deltas into a table that only answers pulls.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use super::layer::read_keys;
use super::{serving_record, table_of};
use crate::error::Result;
use crate::optimizer::{Optimizer, Rule};
use crate::runtime::{Cancel, Runtime, lock};

use crate::storage::{Commit, Folder, Kind};
use crate::table::{Config, Dtype, KeyPartition, Patch, RecordBlock, Table, TableSet};

pub struct ServingTable {
    tables: Arc<TableSet>,
    partition: KeyPartition,
    /// Locked throughout an `apply`, which pulls wait for only at its very end.
    applied: Mutex<HashSet<String>>,
    version: Mutex<Version>,
}

#[derive(Clone)]
pub struct Version {
    pub commit: Commit,
    /// Those of the latest export that had any.
    pub tensors: Arc<Vec<u8>>,
}

/// An export that has been read and checked.
struct Changes {
    removed: Vec<u64>,
    decays: Vec<f64>,
    /// The records of each of the table's formats.
    records: Vec<Vec<f32>>,
}

impl ServingTable {
    /// Opens the folder's latest base, and the deltas that follow it there.
    pub fn open(
        folder: &Arc<dyn Folder>,
        partition: KeyPartition,
        runtime: Arc<Runtime>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let mut chain = chain(folder, |commit| commit.manifest.parent.is_none())?;
        let base = chain.remove(0);
        if let Some(parent) = &base.manifest.parent {
            let cause = format!("this is a delta on export {parent}; open the base, and apply it");
            return Err(base.refuse(cause));
        }
        let entry = table_of(&base)?;
        // This rule has no state, and any threshold keeps vectors apart from their heads.
        let optimizer = Optimizer { rule: Rule::Sgd, ..Optimizer::default() };
        let config = Config {
            optimizer,
            embedx_optimizer: optimizer,
            embedx_threshold: f32::INFINITY,
            ..Config::new(entry.embedx_dim, entry.expand_embed_dim)
        };
        config.layout().map_err(|error| base.refuse(error))?;
        let tables = TableSet::local(config, runtime)?;
        let table = tables.default_table();
        let mut exclusive = table.lock_exclusive(cancel)?;
        entry.clock.decays.iter().for_each(|&rate| exclusive.decay(rate));
        read_rows(table, &base, partition, cancel, |block| exclusive.put(block))?;
        drop(exclusive);
        let tensors = Arc::new(base.tensors(cancel)?.unwrap_or_default());
        let applied = Mutex::new([base.manifest.id.clone()].into());
        let serving = Self {
            tables,
            partition,
            applied,
            version: Mutex::new(Version { commit: base, tensors }),
        };
        serving.apply_deltas(&mut lock(&serving.applied), chain, cancel)?;
        Ok(serving)
    }

    pub fn tables(&self) -> &Arc<TableSet> {
        &self.tables
    }

    pub fn table(&self) -> &Table {
        self.tables.default_table()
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
        let table = self.table();
        let mut version = self.version();
        let mut all = Vec::new();
        for delta in &deltas {
            let entry = table_of(delta)?;
            let mut records = vec![Vec::new(); table.formats().len()];
            read_rows(table, delta, self.partition, cancel, |block| {
                let records = &mut records[usize::from(block.format.has_vector)];
                records.try_reserve(block.words.len())?;
                records.extend_from_slice(block.words);
                Ok(())
            })?;
            let removed =
                read_keys(delta, entry.layers.iter().flat_map(|layer| &layer.removed), cancel)?;
            let known = table_of(&version.commit)?.clock.decays.len();
            let decays = entry.clock.decays.get(known..).unwrap_or_default().to_vec();
            all.push(Changes { removed, decays, records });
            let tensors = delta.tensors(cancel)?.map_or(version.tensors, Arc::new);
            version = Version { commit: delta.clone(), tensors };
        }
        let mut patch = Patch::new(table);
        for Changes { removed, decays, records } in &all {
            patch.remove(removed)?;
            patch.decay(decays);
            for (format, words) in table.formats().iter().zip(records) {
                patch.put(RecordBlock { format, words })?;
            }
        }
        applied.try_reserve(deltas.len())?;
        let mut exclusive = table.lock_exclusive(cancel)?;
        exclusive.apply(&patch)?;
        applied.extend(deltas.into_iter().map(|delta| delta.manifest.id));
        *lock(&self.version) = version;
        Ok(())
    }
}

/// The folder's latest export and its ancestors there, oldest first, back to one that `is_first`.
fn chain(folder: &Arc<dyn Folder>, is_first: impl Fn(&Commit) -> bool) -> Result<Vec<Commit>> {
    let mut oldest = Commit::open(folder, None)?;
    if oldest.manifest.kind == Kind::Checkpoint {
        return Err(oldest.refuse("this is a checkpoint, not a serving export; see save_base()"));
    }
    let mut chain = Vec::new();
    for number in Commit::numbers(&**folder)?.into_iter().rev() {
        if is_first(&oldest) || oldest.manifest.parent.is_none() {
            break;
        }
        if number < oldest.number {
            let earlier = Commit::open(folder, Some(number))?;
            if oldest.manifest.parent.as_ref() == Some(&earlier.manifest.id) {
                chain.push(std::mem::replace(&mut oldest, earlier));
            }
        }
    }
    chain.push(oldest);
    chain.reverse();
    Ok(chain)
}

fn read_rows(
    table: &Table,
    commit: &Commit,
    partition: KeyPartition,
    cancel: &Cancel,
    mut take: impl FnMut(RecordBlock<'_>) -> Result<()>,
) -> Result<()> {
    let entry = table_of(commit)?;
    let is_stored = |&dtype: &Dtype| entry.groups == serving_record::row_groups(table, dtype);
    let dtype = Dtype::ALL.into_iter().find(is_stored);
    let dtype = dtype.ok_or_else(|| commit.refuse("its columns are not those of the base"))?;
    let decays = entry.clock.decays.len() as u32;
    let mut words = Vec::new();
    for (layer, format) in
        entry.layers.iter().flat_map(|layer| table.formats().iter().map(move |f| (layer, f)))
    {
        let size = serving_record::bytes(format, dtype);
        for file in layer.rows.get(format.group()).into_iter().flatten() {
            commit.stream(file, size, cancel, |bytes| {
                words.clear();
                words.try_reserve(bytes.len() / size * format.words)?;
                let is_own =
                    |stored: &&[u8]| partition.owns(bytemuck::pod_read_unaligned(&stored[..8]));
                for stored in bytes.chunks_exact(size).filter(is_own) {
                    serving_record::decode(stored, dtype, format, decays, &mut words);
                }
                take(RecordBlock { format, words: &words })
            })?;
        }
    }
    Ok(())
}
