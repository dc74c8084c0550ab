//! Saves checkpoints: a first layer with every row, and then one for each save with what has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::layer::{LayerWriter, read_keys, write_keys};
use super::ranks::{Contribution, align_clocks};
use super::{Extras, LiveRows, Written, build_manifest, table_of};
use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{
    Commit, Draft, Exports, Folder, Kind, Layer, StoredColumn, TableEntry, random_token,
};
use crate::table::{ExclusiveTable, LatestExport, Table, TableSet};

/// Beyond this, the layers after the first are written anew as one.
const MAX_LAYERS: usize = 64;

/// When the layers have grown to this many times the table's size, it is written in full.
const MAX_GROWTH: u64 = 2;

/// Commits the table, and retires all but the folder's `keep` latest checkpoints.
pub fn save(
    tables: &TableSet,
    folder: &Arc<dyn Folder>,
    extras: &Extras<'_>,
    keep: u64,
    cancel: &Cancel,
) -> Result<Written> {
    let table = tables.default_table();
    let ranks = tables.ranks();
    ranks.all_or_error(Op::SAVE, || {
        let mut exclusive = table.lock_exclusive(cancel)?;
        save_locked(&mut exclusive, begin(ranks, folder)?, ranks, extras, keep, cancel)
    })
}

pub(super) fn begin(ranks: &Ranks, folder: &Arc<dyn Folder>) -> Result<Draft> {
    let draft = Draft::among(ranks, folder)?;
    if draft.earlier().any(|commit| commit.manifest.kind != Kind::Checkpoint) {
        return Err(
            draft.refuse("the folder holds serving exports; checkpoints need one of their own")
        );
    }
    Ok(draft)
}

pub(super) fn save_locked(
    exclusive: &mut ExclusiveTable<'_>,
    draft: Draft,
    ranks: &Ranks,
    extras: &Extras<'_>,
    keep: u64,
    cancel: &Cancel,
) -> Result<Written> {
    let captured = CapturedCheckpoint::capture(exclusive, draft, ranks, cancel)?;
    let committed = captured.write(LiveRows(exclusive), ranks, extras, keep, cancel)?;
    Ok(committed.acknowledge(exclusive))
}

/// Everything about a checkpoint but its rows.
struct CapturedCheckpoint {
    draft: Draft,
    /// With this rank's count of keys, and the layers that are inherited. Only rank 0 has those.
    entry: TableEntry,
    /// The checkpoint that this one replaces in its folder.
    parent_id: Option<String>,
    /// The new layer has the rows that changed after this epoch.
    since: u32,
    removed: Vec<u64>,
    latest_export: Option<LatestExport>,
    withdrawn: Arc<Vec<u64>>,
}

/// A checkpoint that is durable, though the table does not know it yet.
#[must_use]
struct CommittedCheckpoint {
    id: String,
    parent_id: Option<String>,
    epoch: u32,
    written: Written,
}

impl CapturedCheckpoint {
    fn capture(
        exclusive: &mut ExclusiveTable<'_>,
        draft: Draft,
        ranks: &Ranks,
        cancel: &Cancel,
    ) -> Result<Self> {
        align_clocks(exclusive, ranks)?;
        let table = exclusive.table();
        let clock = exclusive.clock();
        let known = exclusive.journal().known_checkpoints();
        let by_rank = ranks.all_gather(Op::KNOWN_SAVES, (known, full_bytes(table)))?;
        let is_known =
            |commit: &&Commit| by_rank.iter().all(|(ids, _)| ids.contains(&commit.manifest.id));
        let parent = draft.earlier().find(is_known);
        let full_bytes = by_rank.iter().map(|(_, bytes)| bytes).sum();
        let Inherited { layers, mut removed } = match parent {
            Some(parent) => inherit(parent, clock.epoch, full_bytes, cancel)?,
            None => Inherited::default(),
        };
        let (since, parent) = ranks.run_on_root(Op::CHOOSE_PARENT, || {
            let id_and_epoch = |commit: &Commit| {
                table_of(commit).map(|entry| (commit.manifest.id.clone(), entry.clock.epoch))
            };
            Ok((layers.last().map(|layer| layer.epoch), parent.map(id_and_epoch).transpose()?))
        })?;
        // Whether or not this reports success, it may be committed, and later changes are not in it.
        exclusive.end_epoch();
        let journal = exclusive.journal();
        if let (Some(_), Some((_, epoch))) = (since, &parent) {
            removed.extend(journal.removed_after(*epoch));
        }
        let entry = TableEntry {
            embedx_dim: table.layout().embedx_dim,
            expand_embed_dim: table.layout().expand_dim,
            optimizers: Some(optimizer_names(table).map(String::from)),
            keys: table.len(),
            clock,
            exports: None,
            groups: row_groups(table),
            layers,
        };
        Ok(Self {
            draft,
            entry,
            parent_id: parent.map(|(id, _)| id),
            since: since.unwrap_or(0),
            removed,
            latest_export: journal.latest_export.clone(),
            withdrawn: Arc::clone(&journal.withdrawn),
        })
    }

    fn write(
        self,
        rows: LiveRows<'_>,
        ranks: &Ranks,
        extras: &Extras<'_>,
        keep: u64,
        cancel: &Cancel,
    ) -> Result<CommittedCheckpoint> {
        let Self { draft, mut entry, parent_id, since, removed, latest_export, withdrawn } = self;
        let epoch = entry.clock.epoch;
        let writer = LayerWriter::new(&draft);
        rows.scan(
            since,
            cancel,
            |_| true,
            |block| {
                let bytes = bytemuck::cast_slice(block.words);
                writer.append(block.format.group(), block.records().len(), bytes)
            },
        )?;
        let own = Contribution {
            keys: entry.keys,
            withdrawn: write_keys(&draft, &withdrawn)?,
            has_unmarked: latest_export.as_ref().is_some_and(|export| export.has_unmarked),
            ..writer.finish(epoch, &removed)?
        };
        let all = own.merge_across(ranks, &draft)?;
        let written = all.written(&draft, extras);
        let id = ranks.run_on_root(Op::COMMIT_CHECKPOINT, || {
            entry.keys = all.keys;
            entry.layers.push(all.layer);
            entry.exports = latest_export.map(|export| Exports {
                latest: export.id,
                is_float16: export.dtype.float16_flag(),
                has_unmarked: all.has_unmarked,
                withdrawn: all.withdrawn,
            });
            let id = format!("{:016x}{:016x}", random_token(), random_token());
            let manifest = build_manifest(&draft, Kind::Checkpoint, id, None, entry, extras)?;
            cancel.check()?;
            let oldest_kept = draft.number.saturating_sub(keep.saturating_sub(1));
            draft.commit(&manifest, oldest_kept).map(|()| manifest.id)
        })?;
        Ok(CommittedCheckpoint { id, parent_id, epoch, written })
    }
}

impl CommittedCheckpoint {
    /// Lets the next checkpoint build on this one.
    fn acknowledge(self, exclusive: &mut ExclusiveTable<'_>) -> Written {
        exclusive.journal().record_checkpoint(&self.id, self.epoch, self.parent_id.as_deref());
        self.written
    }
}

/// What a checkpoint takes over from its parent.
#[derive(Default)]
struct Inherited {
    /// Those that are worth building on.
    layers: Vec<Layer>,
    /// The keys that the other layers removed.
    removed: Vec<u64>,
}

fn inherit(parent: &Commit, epoch: u32, full_bytes: u64, cancel: &Cancel) -> Result<Inherited> {
    let entry = table_of(parent)?;
    let stored: u64 = entry.layers.iter().map(Layer::bytes).sum();
    // Changes are found by being stamped later than a layer, which needs a clock that is past it.
    let is_ahead = entry.layers.iter().any(|layer| layer.epoch >= epoch);
    if is_ahead || stored >= MAX_GROWTH * full_bytes || parent.check_sizes().is_err() {
        return Ok(Inherited::default());
    }
    let kept = if entry.layers.len() < MAX_LAYERS { entry.layers.len() } else { 1 };
    let (kept, merged) = entry.layers.split_at(kept);
    match read_keys(parent, merged.iter().flat_map(|layer| &layer.removed), cancel) {
        Ok(removed) => Ok(Inherited { layers: kept.to_vec(), removed }),
        Err(_) => cancel.check().map(|()| Inherited::default()),
    }
}

/// The size of a layer with every row.
fn full_bytes(table: &Table) -> u64 {
    let stats = table.stats();
    let scalar_words = table.formats()[0].words as u64;
    let vector_words = table.widest_format().words as u64 - scalar_words;
    4 * (stats.keys * scalar_words + stats.vectors * vector_words)
}

pub(super) fn optimizer_names(table: &Table) -> [&'static str; 2] {
    [table.config().optimizer.name(), table.config().embedx_optimizer.name()]
}

pub(super) fn row_groups(table: &Table) -> BTreeMap<String, Vec<StoredColumn>> {
    table.formats().iter().map(|format| (format.group().into(), format.columns())).collect()
}
