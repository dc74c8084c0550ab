//! Loads a checkpoint into empty tables, which then replace the real ones' contents.

use std::sync::Arc;

use super::checkpoint_reader::{CheckpointReader, check_checkpoint};
use super::manifest::{StoredTable, check_table_names};
use super::rounding::Rounder;
use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{Clock, Commit, Exports};
use crate::table::{ExclusiveTable, LatestExport, Table, TableSet};

/// Replaces the contents of all tables with the checkpoint's, or changes nothing.
pub fn load(tables: &TableSet, commit: &Commit, cancel: &Cancel) -> Result<()> {
    let ranks = tables.ranks();
    let staged = ranks.all_or_error(Op::RESTORE, || {
        check_no_pass_is_loaded(&tables.lock_exclusive(cancel)?)?;
        check_checkpoint(commit, ranks)?;
        let readers = open_readers(tables, commit)?;
        let keys: Vec<_> = readers.iter().map(CheckpointReader::expected_keys).collect();
        let staged = tables.empty_like(&keys)?;
        let outcome = staged.iter().zip(&readers).try_for_each(|(table, reader)| {
            fill(&mut table.lock_exclusive(cancel)?, reader, ranks, cancel)
        });
        let mut locked = tables.lock_exclusive(cancel)?;
        if outcome.is_err() {
            // A file may have proved damaged, and later checkpoints must not build on it.
            locked.iter_mut().for_each(|table| table.journal().forget_checkpoints());
        }
        outcome.map(|()| staged)
    })?;
    // Past this point no rank may back out.
    replace_all(tables, staged)
}

/// Gives each table the contents of its like in `staged`, or none of them.
pub(super) fn replace_all(tables: &TableSet, staged: Vec<Table>) -> Result<()> {
    let mut locked = tables.lock_exclusive(&Cancel::default())?;
    check_no_pass_is_loaded(&locked)?;
    locked.iter_mut().zip(staged).try_for_each(|(table, staged)| table.replace(staged))
}

pub(super) fn check_no_pass_is_loaded(locked: &[ExclusiveTable<'_>]) -> Result<()> {
    locked.iter().try_for_each(ExclusiveTable::check_no_pass_is_loaded)
}

/// One for each table, which must be as the checkpoint has it, but for its dtype.
fn open_readers<'a>(tables: &'a TableSet, commit: &'a Commit) -> Result<Vec<CheckpointReader<'a>>> {
    check_table_names(commit, tables.names(), "this wrapper")?;
    let latest_export = |stored: StoredTable<'a>| {
        stored.entry.exports.as_ref().map(|exports| (&exports.latest, exports.dtype()))
    };
    let default = StoredTable::find(commit, TableSet::DEFAULT_NAME)?;
    let open = |(name, table): (&String, &Arc<Table>)| {
        let stored = StoredTable::find(commit, name)?;
        let theirs = (stored.entry.embedx_dim, stored.entry.expand_embed_dim);
        let ours = (table.layout().embedx_dim, table.layout().expand_dim);
        if theirs != ours {
            return Err(stored.refuse(format!(
                "the model's embedx and expand dimensions are {theirs:?}, and this wrapper's are {ours:?}"
            )));
        }
        if latest_export(stored) != latest_export(default) {
            return Err(stored.refuse("its latest export is not that of the default table"));
        }
        CheckpointReader::open(stored, table, tables.ranks())
    };
    tables.names().iter().zip(tables.tables()).map(open).collect()
}

fn fill(
    exclusive: &mut ExclusiveTable<'_>,
    reader: &CheckpointReader<'_>,
    ranks: &Ranks,
    cancel: &Cancel,
) -> Result<()> {
    let StoredTable { commit, entry, .. } = reader.stored;
    let table = exclusive.table();
    exclusive
        .set_clock(Clock { epoch: entry.clock.epoch.saturating_add(1), ..entry.clock.clone() });
    exclusive.reserve_index(reader.expected_keys())?;
    let mut rounder = Rounder::new(reader, table);
    for layer in &entry.layers {
        exclusive.remove(&reader.own_keys(&layer.removed, cancel)?, cancel)?;
        reader.own_rows(layer, cancel, |block| exclusive.put(rounder.round(block)?))?;
    }
    rounder.check_none_is_too_large(exclusive, cancel)?;
    let keys: u64 = ranks.all_gather(Op::COUNT_KEYS, table.len())?.iter().sum();
    if keys != entry.keys {
        let cause = format!("it lists {} keys, and its files have {keys}", entry.keys);
        return Err(reader.stored.refuse(cause));
    }
    let mut journal = exclusive.journal();
    // The layers of another dtype have other columns, and perhaps other values.
    if reader.dtype == table.config().dtype || table.layout().width() == 0 {
        journal.record_checkpoint(&commit.manifest.revision_id(), entry.clock.epoch, None);
    }
    if let Some(exports @ Exports { latest, has_unmarked, withdrawn, .. }) = &entry.exports {
        journal.latest_export = Some(LatestExport {
            id: latest.clone(),
            dtype: exports.dtype(),
            considered_epoch: 0,
            has_unmarked: *has_unmarked,
        });
        journal.withdrawn = Arc::new(reader.own_keys(withdrawn, cancel)?);
    }
    Ok(())
}
