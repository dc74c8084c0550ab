//! Checkpoints: a first layer with every row, and then one for each save with what has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Extras, LayerWriter, Written, describe, read_keys, table_of, write_keys};
use crate::error::Result;
use crate::storage::{
    Clock, Column, Commit, Draft, Exports, Folder, Kind, Layer, TableEntry, random_token,
};
use crate::table::{Block, Fields, Published, Table, Whole};
use crate::threads::Cancel;

/// Beyond this, the layers after the first are written anew as one.
const MOST_LAYERS: usize = 64;

/// When the layers have grown to this many times the table's size, it is written in full.
const MOST_GROWTH: u64 = 2;

/// Commits the table, and retires all but the folder's `keep` latest checkpoints.
pub fn save(
    table: &Table,
    folder: &Arc<dyn Folder>,
    extras: &Extras<'_>,
    keep: u64,
    cancel: &Cancel,
) -> Result<Written> {
    write(&table.whole(cancel)?, begin(folder)?, extras, keep, cancel)
}

pub(super) fn begin(folder: &Arc<dyn Folder>) -> Result<Draft> {
    let draft = Draft::begin(folder)?;
    if draft.earlier().any(|commit| commit.manifest.kind != Kind::Checkpoint) {
        return Err(
            draft.refuse("the folder holds serving exports; checkpoints need one of their own")
        );
    }
    Ok(draft)
}

pub(super) fn write(
    whole: &Whole<'_>,
    draft: Draft,
    extras: &Extras<'_>,
    keep: u64,
    cancel: &Cancel,
) -> Result<Written> {
    let (table, clock) = (whole.table, whole.clock());
    let parent = draft.earlier().find(|commit| whole.journal().knows(&commit.manifest.id));
    let (mut layers, removed) = match parent {
        Some(parent) => inherit(whole, parent, cancel)?,
        None => Default::default(),
    };
    let (writer, since) = (LayerWriter::new(&draft), layers.last().map_or(0, |layer| layer.epoch));
    whole.scan(
        since,
        cancel,
        |_| true,
        |block| {
            writer.append(
                block.format.group(),
                block.records().len(),
                bytemuck::cast_slice(block.words),
            )
        },
    )?;
    let (layer, written) = writer.finish(clock.epoch, &removed, extras.tensors)?;
    layers.push(layer);
    let published = whole.journal().published.clone();
    let exports = published.map(|Published { id, is_float16, has_unmarked, .. }| -> Result<_> {
        let withdrawn = write_keys(&draft, &whole.journal().withdrawn)?;
        Ok(Exports { latest: id, is_float16, has_unmarked, withdrawn })
    });
    let entry = TableEntry {
        embedx_dim: table.layout().embedx_dim,
        expand_embed_dim: table.layout().expand_dim,
        optimizers: Some(optimizers(table).map(String::from)),
        keys: table.len(),
        clock: clock.clone(),
        exports: exports.transpose()?,
        groups: groups(table),
        layers,
    };
    let id = format!("{:016x}{:016x}", random_token(), random_token());
    let manifest = describe(&draft, (Kind::Checkpoint, id, None), entry, extras)?;
    let parent = parent.map(|commit| commit.manifest.id.clone());
    cancel.check()?;
    // Before the commit, which may stand even if it reports an error.
    whole.end_epoch();
    let oldest_kept = draft.number.saturating_sub(keep.saturating_sub(1));
    draft.commit(&manifest, oldest_kept)?;
    whole.journal().note_save(&manifest.id, clock.epoch, parent.as_deref());
    Ok(written)
}

/// The parent's layers that are worth building on, and the keys removed since the last of those.
fn inherit(whole: &Whole<'_>, parent: &Commit, cancel: &Cancel) -> Result<(Vec<Layer>, Vec<u64>)> {
    let (table, entry) = (whole.table, table_of(parent)?);
    let (stats, scalars) = (table.stats(), table.formats()[0].words as u64);
    let live =
        4 * (stats.keys * scalars + stats.vectors * (table.widest_format().words as u64 - scalars));
    let stored: u64 = entry.layers.iter().map(Layer::bytes).sum();
    // Changes are found by being stamped later than a layer, which needs a clock that is past it.
    let is_ahead = entry.layers.iter().any(|layer| layer.epoch >= whole.clock().epoch);
    if is_ahead || stored >= MOST_GROWTH * live || parent.check_sizes().is_err() {
        return Ok(Default::default());
    }
    let kept = if entry.layers.len() < MOST_LAYERS { entry.layers.len() } else { 1 };
    let (kept, merged) = entry.layers.split_at(kept);
    let Ok(mut removed) = read_keys(parent, merged.iter().flat_map(|layer| &layer.removed), cancel)
    else {
        return cancel.check().map(|()| Default::default());
    };
    removed.extend(whole.journal().removed_after(entry.clock.epoch));
    Ok((kept.to_vec(), removed))
}

fn optimizers(table: &Table) -> [&'static str; 2] {
    [table.config().optimizer.name(), table.config().embedx_optimizer.name()]
}

fn groups(table: &Table) -> BTreeMap<String, Vec<Column>> {
    table.formats().iter().map(|format| (format.group().into(), format.columns())).collect()
}

/// Replaces the table's contents with the checkpoint's, or changes nothing.
pub fn load(table: &Table, commit: &Commit, cancel: &Cancel) -> Result<()> {
    table.whole(cancel)?.check_nothing_is_fed()?;
    let entry = check_fit(table, commit)?;
    commit.check_sizes()?;
    let staged = table.blank()?;
    let outcome = fill(&staged.whole(cancel)?, commit, entry, cancel);
    let whole = table.whole(cancel)?;
    // A file has proved damaged, and later checkpoints must not build on it.
    outcome.inspect_err(|_| whole.journal().forget_saves())?;
    whole.replace(staged)
}

fn check_fit<'a>(table: &Table, commit: &'a Commit) -> Result<&'a TableEntry> {
    let (entry, layout) = (table_of(commit)?, table.layout());
    let (Kind::Checkpoint, Some(stored)) = (commit.manifest.kind, &entry.optimizers) else {
        return Err(
            commit.refuse("this is a serving export, not a checkpoint; open it with ServingTable")
        );
    };
    let (theirs, ours) =
        ((entry.embedx_dim, entry.expand_embed_dim), (layout.embedx_dim, layout.expand_dim));
    if theirs != ours {
        return Err(commit.refuse(format!(
            "the model's embedx and expand dimensions are {theirs:?}, and this wrapper's are {ours:?}"
        )));
    }
    let rules = stored.iter().zip(optimizers(table)).zip(["embed_w", "vectors"]);
    // Without vectors, their rule has left no state.
    if let Some(((theirs, ours), part)) =
        rules.take(table.formats().len()).find(|((a, b), _)| a != b)
    {
        let cause =
            format!("the model's optimizer for {part} is {theirs}, and this wrapper's is {ours}");
        return Err(commit.refuse(cause));
    }
    if entry.groups != groups(table) {
        return Err(
            commit.refuse("its row groups do not have the columns of its optimizer and widths")
        );
    }
    Ok(entry)
}

fn fill(whole: &Whole<'_>, commit: &Commit, entry: &TableEntry, cancel: &Cancel) -> Result<()> {
    whole.set_clock(Clock { epoch: entry.clock.epoch.saturating_add(1), ..entry.clock.clone() });
    // The files' sizes have been checked, and the count of keys has not.
    let bytes: u64 = entry.layers.iter().map(Layer::bytes).sum();
    whole.expect_keys(entry.keys.min(bytes / size_of::<Fields>() as u64))?;
    for layer in &entry.layers {
        whole.remove(&read_keys(commit, &layer.removed, cancel)?, cancel)?;
        for format in whole.table.formats() {
            for file in layer.rows.get(format.group()).into_iter().flatten() {
                commit.stream(file, 4 * format.words, cancel, |bytes| {
                    whole.put(Block { format, words: bytemuck::cast_slice(bytes) })
                })?;
            }
        }
    }
    if whole.table.len() != entry.keys {
        let cause =
            format!("it lists {} keys, and its files have {}", entry.keys, whole.table.len());
        return Err(commit.refuse(cause));
    }
    let mut journal = whole.journal();
    journal.note_save(&commit.manifest.id, entry.clock.epoch, None);
    if let Some(Exports { latest, is_float16, has_unmarked, withdrawn }) = entry.exports.clone() {
        journal.published = Some(Published { id: latest, is_float16, considered: 0, has_unmarked });
        journal.withdrawn = read_keys(commit, &withdrawn, cancel)?;
    }
    Ok(())
}
