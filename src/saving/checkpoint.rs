//! Saves checkpoints: a first layer with every row, and then one for each save with what has changed.

use std::borrow::Cow;
use std::sync::Arc;

use super::checkpoint_record::{CheckpointFormat, checkpoint_formats, row_groups};
use super::layer::{LayerWriter, read_keys, write_keys};
use super::layer_buffer::LayerBuffer;
use super::manifest::{Heading, StoredTable};
use super::ranks::{Contribution, align_clocks, merge_across};
use super::{Extras, RowSource, Written};
use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{
    Commit, Draft, ExportDtype, Exports, Folder, Kind, Layer, TableEntry, random_token,
};
use crate::table::{ExclusiveTable, LatestExport, RecordBlock, Since, Table, TableSet};

/// Beyond this, the layers after the first are written anew as one.
const MAX_LAYERS: usize = 64;

/// When a table's layers have grown to this many times its size, it is written in full.
const MAX_GROWTH: u64 = 2;

/// Commits the tables, and retires all but the folder's `keep` latest checkpoints.
pub fn save(
    tables: &TableSet,
    folder: &Arc<dyn Folder>,
    extras: &Extras<'_>,
    keep: u64,
    cancel: &Cancel,
) -> Result<Written> {
    let ranks = tables.ranks();
    ranks.all_or_error(Op::SAVE, || {
        let mut locked = tables.lock_for_save(cancel)?;
        save_locked(tables, &mut locked, begin(ranks, folder)?, extras, keep, cancel)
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

/// `locked` are the locks of `tables`.
pub(super) fn save_locked(
    tables: &TableSet,
    locked: &mut [ExclusiveTable<'_>],
    draft: Draft,
    extras: &Extras<'_>,
    keep: u64,
    cancel: &Cancel,
) -> Result<Written> {
    let mut captured = CapturedCheckpoint::plan(tables, locked, draft, cancel)?;
    for (table, exclusive) in captured.tables.iter_mut().zip(&mut *locked) {
        table.seal(exclusive);
    }
    let rows = locked.iter().map(RowSource::Live);
    let committed = captured.write(rows, tables.ranks(), extras, keep, cancel)?;
    Ok(committed.acknowledge(locked))
}

/// Everything about a checkpoint but its rows.
pub(super) struct CapturedCheckpoint {
    draft: Draft,
    heading: Heading,
    pub tables: Vec<CapturedTable>,
}

/// A checkpoint that is durable, though the tables do not know it yet.
#[must_use]
pub(super) struct CommittedCheckpoint {
    pub id: String,
    /// For each table, the epoch that it ends, and the checkpoint that it replaces in its folder.
    pub epochs_and_parents: Vec<(u32, Option<String>)>,
    pub written: Written,
}

impl CapturedCheckpoint {
    /// Chooses what to build on. Each table must then be sealed.
    pub fn plan(
        tables: &TableSet,
        locked: &mut [ExclusiveTable<'_>],
        draft: Draft,
        cancel: &Cancel,
    ) -> Result<Self> {
        let ranks = tables.ranks();
        align_clocks(locked, ranks)?;
        let captured =
            tables.names().iter().zip(locked).map(|(name, exclusive)| {
                CapturedTable::plan(name, exclusive, &draft, ranks, cancel)
            });
        let captured = captured.collect::<Result<_>>()?;
        Ok(Self { draft, heading: Heading::new(Kind::Checkpoint, tables), tables: captured })
    }

    pub fn write<'a>(
        self,
        rows: impl Iterator<Item = RowSource<'a, LayerBuffer>>,
        ranks: &Ranks,
        extras: &Extras<'_>,
        keep: u64,
        cancel: &Cancel,
    ) -> Result<CommittedCheckpoint> {
        let Self { draft, heading, tables } = self;
        let own = tables.iter().zip(rows).map(|(table, rows)| table.write(rows, &draft, cancel));
        let all = merge_across(own.collect::<Result<_>>()?, ranks, &draft)?;
        let written = Written::of(&all, &draft, extras);
        let epochs_and_parents =
            tables.iter().map(|table| (table.entry.clock.epoch, table.parent_id.clone())).collect();
        let id = ranks.run_on_root(Op::COMMIT_CHECKPOINT, || {
            let entries = tables.into_iter().zip(all).map(|(table, all)| table.into_entry(all));
            let id = format!("{:016x}{:016x}", random_token(), random_token());
            let manifest = heading.into_manifest(&draft, id, None, entries.collect(), extras)?;
            cancel.check()?;
            let oldest_kept = draft.number.saturating_sub(keep.saturating_sub(1));
            draft.commit(&manifest, oldest_kept).map(|()| manifest.id)
        })?;
        Ok(CommittedCheckpoint { id, epochs_and_parents, written })
    }
}

impl CommittedCheckpoint {
    /// Lets the next checkpoint build on this one.
    fn acknowledge(self, locked: &mut [ExclusiveTable<'_>]) -> Written {
        for (exclusive, (epoch, parent_id)) in locked.iter_mut().zip(self.epochs_and_parents) {
            exclusive.journal().record_checkpoint(&self.id, epoch, parent_id.as_deref());
            exclusive.expect_next_save();
        }
        self.written
    }
}

/// One table's part of a checkpoint. Each has layers of its own, so one may be written in full
/// while the others are not.
pub(super) struct CapturedTable {
    /// With this rank's count of keys, and the layers that are inherited. Only rank 0 has those.
    entry: TableEntry,
    formats: Vec<CheckpointFormat>,
    /// The checkpoint that this one replaces in its folder.
    parent_id: Option<String>,
    /// The new layer has the rows that changed after this epoch.
    since: u32,
    removed: Vec<u64>,
    latest_export: Option<LatestExport>,
    withdrawn: Arc<Vec<u64>>,
}

impl CapturedTable {
    fn plan(
        name: &str,
        exclusive: &mut ExclusiveTable<'_>,
        draft: &Draft,
        ranks: &Ranks,
        cancel: &Cancel,
    ) -> Result<Self> {
        let table = exclusive.table();
        let clock = exclusive.clock();
        let formats = checkpoint_formats(table.formats(), table.config().dtype);
        let known = exclusive.journal().known_checkpoints();
        let by_rank = ranks.all_gather(Op::KNOWN_SAVES, (known, full_bytes(table, &formats)))?;
        let is_known = |commit: &&Commit| {
            by_rank.iter().all(|(ids, _)| ids.contains(&commit.manifest.revision_id()))
        };
        let parent = draft.earlier().find(is_known);
        let parent = parent.map(|commit| StoredTable::find(commit, name)).transpose()?;
        let full_bytes = by_rank.iter().map(|(_, bytes)| bytes).sum();
        let Inherited { layers, mut removed } = match parent {
            Some(parent) => inherit(parent, clock.epoch, full_bytes, cancel)?,
            None => Inherited::default(),
        };
        let (since, parent) = ranks.run_on_root(Op::CHOOSE_PARENT, || {
            let parent =
                parent.map(|own| (own.commit.manifest.revision_id(), own.entry.clock.epoch));
            Ok((layers.last().map(|layer| layer.epoch), parent))
        })?;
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
            groups: row_groups(&formats),
            layers,
        };
        Ok(Self {
            entry,
            formats,
            parent_id: parent.map(|(id, _)| id),
            since: since.unwrap_or(0),
            removed,
            latest_export: None,
            withdrawn: Arc::default(),
        })
    }

    /// Takes the clock and the chain of exports as they are now. Returns the epoch that it ends.
    pub fn seal(&mut self, exclusive: &mut ExclusiveTable<'_>) -> u32 {
        self.entry.clock = exclusive.clock();
        // Whether or not this reports success, it may be committed, and later changes are not in it.
        exclusive.end_epoch();
        let journal = exclusive.journal();
        self.latest_export = journal.latest_export.clone();
        self.withdrawn = Arc::clone(&journal.withdrawn);
        self.entry.clock.epoch
    }

    pub fn name_latest_export(&mut self, id: &str) {
        self.latest_export.iter_mut().for_each(|export| export.id = id.to_owned());
    }

    pub fn since(&self) -> Since {
        Since { changed: self.since, ..Since::NEVER }
    }

    pub fn encode<'a>(&self, block: RecordBlock<'a>) -> Cow<'a, [u8]> {
        self.formats[usize::from(block.format.has_vector)].encode(block.words)
    }

    fn write(
        &self,
        rows: RowSource<'_, LayerBuffer>,
        draft: &Draft,
        cancel: &Cancel,
    ) -> Result<Contribution> {
        let writer = match rows {
            RowSource::Copied(buffer) => LayerWriter::of_copy(draft, buffer),
            RowSource::Live(table) => {
                let writer = LayerWriter::new(draft, table.table());
                let take = |format: &_, words: &mut [f32]| {
                    let block = RecordBlock { format, words };
                    writer.append(format.group(), block.records().len(), &self.encode(block))
                };
                table.scan_changes(self.since(), true, cancel, |_| true, take)?;
                writer
            }
        };
        Ok(Contribution {
            keys: self.entry.keys,
            withdrawn: write_keys(draft, &self.withdrawn)?,
            has_unmarked: self.latest_export.as_ref().is_some_and(|export| export.has_unmarked),
            ..writer.finish(self.entry.clock.epoch, &self.removed, cancel)?
        })
    }

    /// `all` is what all ranks have written.
    fn into_entry(self, all: Contribution) -> TableEntry {
        let Self { mut entry, latest_export, .. } = self;
        entry.keys = all.keys;
        entry.layers.push(all.layer);
        entry.exports = latest_export.map(|export| Exports {
            latest: export.id,
            is_float16: export.dtype == ExportDtype::Float16,
            is_int8: export.dtype == ExportDtype::Int8,
            has_unmarked: all.has_unmarked,
            withdrawn: all.withdrawn,
        });
        entry
    }
}

/// What a table takes over from the checkpoint before.
#[derive(Default)]
struct Inherited {
    /// Those that are worth building on.
    layers: Vec<Layer>,
    /// The keys that the other layers removed.
    removed: Vec<u64>,
}

fn inherit(
    parent: StoredTable<'_>,
    epoch: u32,
    full_bytes: u64,
    cancel: &Cancel,
) -> Result<Inherited> {
    let StoredTable { commit, entry, .. } = parent;
    let stored: u64 = entry.layers.iter().map(Layer::bytes).sum();
    // Changes are found by being stamped later than a layer, which needs a clock that is past it.
    let is_ahead = entry.layers.iter().any(|layer| layer.epoch >= epoch);
    let files = entry.layers.iter().flat_map(Layer::files);
    if is_ahead || stored >= MAX_GROWTH * full_bytes || commit.check_sizes_of(files).is_err() {
        return Ok(Inherited::default());
    }
    let kept = if entry.layers.len() < MAX_LAYERS { entry.layers.len() } else { 1 };
    let (kept, merged) = entry.layers.split_at(kept);
    match read_keys(commit, merged.iter().flat_map(|layer| &layer.removed), cancel) {
        Ok(removed) => Ok(Inherited { layers: kept.to_vec(), removed }),
        Err(_) => cancel.check().map(|()| Inherited::default()),
    }
}

/// The size of a layer with every row.
fn full_bytes(table: &Table, formats: &[CheckpointFormat]) -> u64 {
    let stats = table.stats();
    let counts = [stats.keys.saturating_sub(stats.vectors), stats.vectors];
    let widest = formats.len() - 1;
    (0..2).map(|group| counts[group] * formats[group.min(widest)].record_bytes() as u64).sum()
}

pub(super) fn optimizer_names(table: &Table) -> [&'static str; 2] {
    [table.config().optimizer.name(), table.config().embedx_optimizer.name()]
}
