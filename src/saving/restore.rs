//! Loads a checkpoint into an empty table, which then replaces the real one's contents.

use std::sync::Arc;

use super::checkpoint::{optimizer_names, row_groups};
use super::layer::append_keys;
use super::ranks::read_own_records;
use super::table_of;
use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{Clock, Commit, Exports, FileEntry, Kind, Layer, TableEntry};
use crate::table::{
    Dtype, ExclusiveTable, LatestExport, RecordBlock, RecordHeader, Table, TableSet,
};

/// Replaces the table's contents with the checkpoint's, or changes nothing.
pub fn load(tables: &TableSet, commit: &Commit, cancel: &Cancel) -> Result<()> {
    let table = tables.default_table();
    let ranks = tables.ranks();
    let staged = ranks.all_or_error(Op::RESTORE, || {
        table.lock_exclusive(cancel)?.check_no_pass_is_loaded()?;
        let entry = check_compatible(table, commit)?;
        let id = ranks.run_on_root(Op::CHOOSE_COMMIT, || {
            commit.check_sizes().map(|()| commit.manifest.id.clone())
        })?;
        if id != commit.manifest.id {
            return Err(commit.refuse("this is not the commit that rank 0 has opened"));
        }
        let staged = tables.empty_like(&[entry.keys])?.remove(0);
        let outcome = fill(&mut staged.lock_exclusive(cancel)?, commit, entry, ranks, cancel);
        let mut exclusive = table.lock_exclusive(cancel)?;
        // A file has proved damaged, and later checkpoints must not build on it.
        outcome.inspect_err(|_| exclusive.journal().forget_checkpoints()).map(|()| staged)
    })?;
    // Past this point no rank may back out.
    table.lock_exclusive(&Cancel::default())?.replace(staged)
}

fn check_compatible<'a>(table: &Table, commit: &'a Commit) -> Result<&'a TableEntry> {
    let entry = table_of(commit)?;
    let layout = table.layout();
    let (Kind::Checkpoint, Some(stored)) = (commit.manifest.kind, &entry.optimizers) else {
        return Err(
            commit.refuse("this is a serving export, not a checkpoint; open it with ServingTable")
        );
    };
    let theirs = (entry.embedx_dim, entry.expand_embed_dim);
    let ours = (layout.embedx_dim, layout.expand_dim);
    if theirs != ours {
        return Err(commit.refuse(format!(
            "the model's embedx and expand dimensions are {theirs:?}, and this wrapper's are {ours:?}"
        )));
    }
    let rules = stored.iter().zip(optimizer_names(table)).zip(["embed_w", "vectors"]);
    // Without vectors, their rule has left no state.
    if let Some(((theirs, ours), part)) =
        rules.take(table.formats().len()).find(|((a, b), _)| a != b)
    {
        let cause =
            format!("the model's optimizer for {part} is {theirs}, and this wrapper's is {ours}");
        return Err(commit.refuse(cause));
    }
    if entry.groups != row_groups(table) {
        return Err(
            commit.refuse("its row groups do not have the columns of its optimizer and widths")
        );
    }
    Ok(entry)
}

fn fill(
    exclusive: &mut ExclusiveTable<'_>,
    commit: &Commit,
    entry: &TableEntry,
    ranks: &Ranks,
    cancel: &Cancel,
) -> Result<()> {
    exclusive
        .set_clock(Clock { epoch: entry.clock.epoch.saturating_add(1), ..entry.clock.clone() });
    // The files' sizes have been checked, and the count of keys has not.
    let bytes: u64 = entry.layers.iter().map(Layer::bytes).sum();

    exclusive.reserve_index(
        entry.keys.min(bytes / size_of::<RecordHeader>() as u64) / ranks.count() as u64,
    )?;
    let own_keys = |files: &[FileEntry]| {
        let mut keys = Vec::new();
        read_own_records(commit, files, size_of::<u64>(), ranks, cancel, |bytes| {
            append_keys(&mut keys, bytes)
        })
        .map(|()| keys)
    };
    for layer in &entry.layers {
        exclusive.remove(&own_keys(&layer.removed)?, cancel)?;
        for format in exclusive.table().formats() {
            let files = layer.rows.get(format.group()).map_or(&[][..], Vec::as_slice);
            read_own_records(commit, files, 4 * format.words, ranks, cancel, |bytes| {
                exclusive.put(RecordBlock { format, words: bytemuck::cast_slice(bytes) })
            })?;
        }
    }
    let keys: u64 = ranks.all_gather(Op::COUNT_KEYS, exclusive.table().len())?.iter().sum();
    if keys != entry.keys {
        return Err(
            commit.refuse(format!("it lists {} keys, and its files have {keys}", entry.keys))
        );
    }
    let mut journal = exclusive.journal();
    journal.record_checkpoint(&commit.manifest.id, entry.clock.epoch, None);
    if let Some(Exports { latest, is_float16, has_unmarked, withdrawn }) = entry.exports.clone() {
        let dtype = Dtype::from_float16_flag(is_float16);
        journal.latest_export =
            Some(LatestExport { id: latest, dtype, considered_epoch: 0, has_unmarked });
        journal.withdrawn = Arc::new(own_keys(&withdrawn)?);
    }
    Ok(())
}
