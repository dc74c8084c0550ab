//! Checkpoints: a first layer with every row, and then one for each save with what has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::parts::{Part, route};
use super::{Extras, LayerWriter, Written, append_keys, describe, read_keys, table_of, write_keys};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::storage::{
    Clock, Column, Commit, Draft, Exports, FileEntry, Folder, Kind, Layer, TableEntry, random_token,
};
use crate::table::{Block, Fields, Published, Table, Whole};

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
    let ranks = table.ranks();
    ranks.together("a save", || {
        write(&table.whole(cancel)?, begin(ranks, folder)?, extras, keep, cancel)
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

pub(super) fn write(
    whole: &Whole<'_>,
    draft: Draft,
    extras: &Extras<'_>,
    keep: u64,
    cancel: &Cancel,
) -> Result<Written> {
    align_clocks(whole)?;
    let (table, clock, ranks) = (whole.table, whole.clock(), whole.table.ranks());
    let (stats, scalars) = (table.stats(), table.formats()[0].words as u64);
    let live =
        4 * (stats.keys * scalars + stats.vectors * (table.widest_format().words as u64 - scalars));
    let known = whole.journal().known_saves();
    let tables = ranks.gather("the saves that are known", (known, live))?;
    let is_known =
        |commit: &&Commit| tables.iter().all(|(ids, _)| ids.contains(&commit.manifest.id));
    let (parent, live) = (draft.earlier().find(is_known), tables.iter().map(|table| table.1).sum());
    let (mut layers, mut removed) = match parent {
        Some(parent) => inherit(whole, parent, live, cancel)?,
        None => Default::default(),
    };
    let (since, parent) = ranks.decide("the checkpoint to build on", || {
        let facts = |commit: &Commit| {
            table_of(commit).map(|entry| (commit.manifest.id.clone(), entry.clock.epoch))
        };
        Ok((layers.last().map(|layer| layer.epoch), parent.map(facts).transpose()?))
    })?;
    if let (Some(_), Some((_, epoch))) = (since, &parent) {
        removed.extend(whole.journal().removed_after(*epoch));
    }
    let writer = LayerWriter::new(&draft);
    whole.scan(
        since.unwrap_or(0),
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
    let published = whole.journal().published.clone();
    let own = Part {
        keys: table.len(),
        withdrawn: write_keys(&draft, &whole.journal().withdrawn)?,
        has_unmarked: published.as_ref().is_some_and(|last| last.has_unmarked),
        ..writer.finish(clock.epoch, &removed)?
    };
    let all = own.join(ranks, &draft);
    // Before the commit, which may stand even if it reports an error.
    whole.end_epoch();
    let all = all?;
    let written = all.written(&draft, extras);
    let id = ranks.decide("the commit of a checkpoint", || {
        let Part { layer, keys, withdrawn, has_unmarked, .. } = all;
        let exports = |last: Published| Exports {
            latest: last.id,
            is_float16: last.is_float16,
            has_unmarked,
            withdrawn,
        };
        layers.push(layer);
        let entry = TableEntry {
            embedx_dim: table.layout().embedx_dim,
            expand_embed_dim: table.layout().expand_dim,
            optimizers: Some(optimizers(table).map(String::from)),
            keys,
            clock: clock.clone(),
            exports: published.map(exports),
            groups: groups(table),
            layers,
        };
        let id = format!("{:016x}{:016x}", random_token(), random_token());
        let manifest = describe(&draft, (Kind::Checkpoint, id, None), entry, extras)?;
        cancel.check()?;
        let oldest_kept = draft.number.saturating_sub(keep.saturating_sub(1));
        draft.commit(&manifest, oldest_kept).map(|()| manifest.id)
    })?;
    whole.journal().note_save(&id, clock.epoch, parent.as_ref().map(|(id, _)| id.as_str()));
    Ok(written)
}

/// A commit has one clock, against which all ranks' rows are read. An error on some ranks can leave
/// their epochs apart, and it does no harm to skip some.
pub(super) fn align_clocks(whole: &Whole<'_>) -> Result<()> {
    let clocks = whole.table.ranks().gather("a comparison of clocks", whole.clock())?;
    let Some(epoch) = clocks.iter().map(|clock| clock.epoch).max() else { return Ok(()) };
    let due = clocks.iter().map(|clock| clock.due_epoch).max().flatten();
    if clocks.iter().any(|clock| (clock.day, &clock.decays) != (clocks[0].day, &clocks[0].decays)) {
        return Err(Error::state("the ranks' tables have not had the same shrinks and bases"));
    }
    whole.set_clock(Clock { epoch, due_epoch: due, ..whole.clock() });
    Ok(())
}

/// The parent's layers that are worth building on, and the keys that the others removed. `live` is
/// the size of a full checkpoint.
fn inherit(
    whole: &Whole<'_>,
    parent: &Commit,
    live: u64,
    cancel: &Cancel,
) -> Result<(Vec<Layer>, Vec<u64>)> {
    let entry = table_of(parent)?;
    let stored: u64 = entry.layers.iter().map(Layer::bytes).sum();
    // Changes are found by being stamped later than a layer, which needs a clock that is past it.
    let is_ahead = entry.layers.iter().any(|layer| layer.epoch >= whole.clock().epoch);
    if is_ahead || stored >= MOST_GROWTH * live || parent.check_sizes().is_err() {
        return Ok(Default::default());
    }
    let kept = if entry.layers.len() < MOST_LAYERS { entry.layers.len() } else { 1 };
    let (kept, merged) = entry.layers.split_at(kept);
    match read_keys(parent, merged.iter().flat_map(|layer| &layer.removed), cancel) {
        Ok(removed) => Ok((kept.to_vec(), removed)),
        Err(_) => cancel.check().map(|()| Default::default()),
    }
}

fn optimizers(table: &Table) -> [&'static str; 2] {
    [table.config().optimizer.name(), table.config().embedx_optimizer.name()]
}

fn groups(table: &Table) -> BTreeMap<String, Vec<Column>> {
    table.formats().iter().map(|format| (format.group().into(), format.columns())).collect()
}

/// Replaces the table's contents with the checkpoint's, or changes nothing.
pub fn load(table: &Table, commit: &Commit, cancel: &Cancel) -> Result<()> {
    let ranks = table.ranks();
    let staged = ranks.together("the load of a model", || {
        table.whole(cancel)?.check_nothing_is_fed()?;
        let entry = check_fit(table, commit)?;
        let id = ranks.decide("the choice of a commit", || {
            commit.check_sizes().map(|()| commit.manifest.id.clone())
        })?;
        if id != commit.manifest.id {
            return Err(commit.refuse("this is not the commit that rank 0 has opened"));
        }
        let staged = table.blank()?;
        let outcome = fill(&staged.whole(cancel)?, commit, entry, cancel);
        let whole = table.whole(cancel)?;
        // A file has proved damaged, and later checkpoints must not build on it.
        outcome.inspect_err(|_| whole.journal().forget_saves()).map(|()| staged)
    })?;
    // Past this point no rank may back out.
    table.whole(&Cancel::default())?.replace(staged)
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
    let ranks = whole.table.ranks();
    whole.expect_keys(entry.keys.min(bytes / size_of::<Fields>() as u64) / ranks.count() as u64)?;
    let own_keys = |files: &[FileEntry]| {
        let mut keys = Vec::new();
        route(commit, files, size_of::<u64>(), ranks, cancel, |bytes| append_keys(&mut keys, bytes))
            .map(|()| keys)
    };
    for layer in &entry.layers {
        whole.remove(&own_keys(&layer.removed)?, cancel)?;
        for format in whole.table.formats() {
            let files = layer.rows.get(format.group()).map_or(&[][..], Vec::as_slice);
            route(commit, files, 4 * format.words, ranks, cancel, |bytes| {
                whole.put(Block { format, words: bytemuck::cast_slice(bytes) })
            })?;
        }
    }
    let keys: u64 = ranks.gather("a count of keys", whole.table.len())?.iter().sum();
    if keys != entry.keys {
        return Err(
            commit.refuse(format!("it lists {} keys, and its files have {keys}", entry.keys))
        );
    }
    let mut journal = whole.journal();
    journal.note_save(&commit.manifest.id, entry.clock.epoch, None);
    if let Some(Exports { latest, is_float16, has_unmarked, withdrawn }) = entry.exports.clone() {
        journal.published = Some(Published { id: latest, is_float16, considered: 0, has_unmarked });
        journal.withdrawn = own_keys(&withdrawn)?;
    }
    Ok(())
}
