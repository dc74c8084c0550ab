//! Writes bases and deltas for serving: counts and weights, with no optimizer state.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use half::f16;
use half::slice::HalfFloatSliceExt;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::parts::Part;
use super::{Extras, LayerWriter, Written, checkpoint, describe};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::runtime::{Cancel, lock};
use crate::storage::{Column, Draft, Folder, Kind, TableEntry};
use crate::table::{Block, Fields, Published, Table, Whole};

/// The bytes of a record before its vector.
pub(super) const SCALAR_BYTES: usize = 32;

pub struct BaseOptions {
    /// Days since 1970.
    pub date: Option<i32>,
    pub is_float16: bool,
    /// The checkpoints, and the bases, that each folder keeps.
    pub keep: u64,
}

pub(super) fn groups(table: &Table, is_float16: bool) -> BTreeMap<String, Vec<Column>> {
    let dtype = if is_float16 { "float16" } else { "float32" };
    let groups = table.formats().iter().map(|format| {
        let mut columns = vec![
            Column::new("key", "uint64", 1),
            Column::new("show", "float64", 1),
            Column::new("click", "float64", 1),
            Column::new("slot", "uint32", 1),
            Column::new("embed_w", "float32", 1),
            Column::new("embedx", dtype, format.parts[1].weights.len()),
            Column::new("expand", dtype, format.parts[2].weights.len()),
        ];
        columns.retain(|column| column.width > 0);
        (format.group().into(), columns)
    });
    groups.collect()
}

/// Ages the table to the date, and then writes a base and a checkpoint of that one moment.
/// `extras` are for the base and for the checkpoint, and so are the results.
pub fn save_base(
    table: &Table,
    [serving, checkpoints]: [&Arc<dyn Folder>; 2],
    extras: [&Extras<'_>; 2],
    options: &BaseOptions,
    cancel: &Cancel,
) -> Result<[Written; 2]> {
    let ranks = table.ranks();
    ranks.together("save_base", || {
        let whole = table.whole(cancel)?;
        checkpoint::align_clocks(&whole)?;
        let (export, checkpoint, before) =
            (begin(ranks, serving)?, checkpoint::begin(ranks, checkpoints)?, whole.clock());
        options.date.into_iter().for_each(|date| whole.advance_to(date));
        let bases = export.earlier().filter(|commit| commit.manifest.kind == Kind::Base);
        let mut bases = [export.number].into_iter().chain(bases.map(|commit| commit.number));
        let oldest_kept = bases.nth(options.keep.saturating_sub(1) as usize).unwrap_or(0);
        drop(bases);
        let plan = Plan { kind: Kind::Base, is_float16: options.is_float16, oldest_kept, since: 0 };
        let (published, base) = write(&whole, export, &plan, extras[0], cancel)
            .inspect_err(|_| whole.set_clock(before))?;
        mark(&whole, &plan, published)?;
        Ok([base, checkpoint::write(&whole, checkpoint, extras[1], options.keep, cancel)?])
    })
}

/// It has the precision of the export before it; `is_float16` is for a table that has had none.
pub fn save_delta(
    table: &Table,
    folder: &Arc<dyn Folder>,
    extras: &Extras<'_>,
    is_float16: bool,
    cancel: &Cancel,
) -> Result<Written> {
    table.ranks().together("save_delta", || {
        let whole = table.whole(cancel)?;
        checkpoint::align_clocks(&whole)?;
        let latest = whole.journal().published.clone();
        let (is_float16, since) =
            latest.map_or((is_float16, 0), |last| (last.is_float16, last.considered));
        let plan = Plan { kind: Kind::Delta, is_float16, oldest_kept: 0, since };
        let (published, written) =
            write(&whole, begin(table.ranks(), folder)?, &plan, extras, cancel)?;
        mark(&whole, &plan, published).map(|()| written)
    })
}

fn begin(ranks: &Ranks, folder: &Arc<dyn Folder>) -> Result<Draft> {
    let draft = Draft::among(ranks, folder)?;
    if draft.earlier().any(|commit| commit.manifest.kind == Kind::Checkpoint) {
        return Err(
            draft.refuse("the folder holds checkpoints; serving exports need one of their own")
        );
    }
    Ok(draft)
}

struct Plan {
    kind: Kind,
    is_float16: bool,
    oldest_kept: u64,
    /// Only a row that changed after this epoch can belong.
    since: u32,
}

impl Plan {
    fn chooser(&self, whole: &Whole<'_>) -> impl Fn(&Fields) -> bool + Sync {
        let (kind, config, clock) = (self.kind, *whole.table.config(), whole.clock());
        move |fields| match kind {
            Kind::Delta => fields.belongs_in_delta(&config, &clock),
            _ => fields.belongs_in_base(&config, &clock),
        }
    }
}

fn write(
    whole: &Whole<'_>,
    draft: Draft,
    plan: &Plan,
    extras: &Extras<'_>,
    cancel: &Cancel,
) -> Result<(Published, Written)> {
    let (table, clock) = (whole.table, whole.clock());
    let (writer, digest) = (LayerWriter::new(&draft), Mutex::new(0u128));
    whole.scan(plan.since, cancel, plan.chooser(whole), |block| {
        let (bytes, sum) = encode(block, plan.is_float16)?;
        writer.append(block.format.group(), block.records().len(), &bytes)?;
        let mut digest = lock(&digest);
        *digest = digest.wrapping_add(sum);
        Ok(())
    })?;
    let mut removed =
        if plan.kind == Kind::Delta { whole.journal().withdrawn.clone() } else { Vec::new() };
    removed.sort_unstable();
    removed.dedup();
    let removals = removed.iter().map(|key| xxh3_128(&key.to_le_bytes()));
    let digest = removals.fold(*lock(&digest), u128::wrapping_add);
    let all =
        Part { digest, ..writer.finish(clock.epoch, &removed)? }.join(table.ranks(), &draft)?;
    let (id, written) = table
        .ranks()
        .decide("the commit of an export", || commit(whole, draft, plan, all, extras, cancel))?;
    let considered = clock.due_epoch.unwrap_or(clock.epoch);
    Ok((Published { id, is_float16: plan.is_float16, considered, has_unmarked: true }, written))
}

/// Returns the export's id.
fn commit(
    whole: &Whole<'_>,
    draft: Draft,
    plan: &Plan,
    all: Part,
    extras: &Extras<'_>,
    cancel: &Cancel,
) -> Result<(String, Written)> {
    let (table, clock, mut written) = (whole.table, whole.clock(), all.written(&draft, extras));
    let (previous, lineage) = {
        let journal = whole.journal();
        (journal.published.as_ref().map(|last| last.id.clone()), journal.lineage)
    };
    // The id follows from the history and the rows, so work that is repeated after a crash gives the
    // export that a server may already have, and any other work gives one that it will refuse.
    let mut hasher = Xxh3Default::new();
    let origin = previous.clone().unwrap_or_else(|| lineage.to_string());
    let settings = (origin, plan.kind, plan.is_float16, clock.date, &clock.decays, written.removed);
    hasher.update(&serde_json::to_vec(&(settings, &extras.notes.metadata)).unwrap_or_default());
    hasher.update(&all.digest.to_le_bytes());
    hasher.update(extras.tensors);
    let id = format!("{:032x}", hasher.digest128());

    let entry = TableEntry {
        embedx_dim: table.layout().embedx_dim,
        expand_embed_dim: table.layout().expand_dim,
        optimizers: None,
        keys: written.rows,
        clock: clock.clone(),
        exports: None,
        groups: groups(table, plan.is_float16),
        layers: vec![all.layer],
    };
    let parent = previous.filter(|_| plan.kind == Kind::Delta);
    let manifest = describe(&draft, (plan.kind, id.clone(), parent), entry, extras)?;
    cancel.check()?;
    let same = draft.earlier().next().filter(|latest| latest.manifest.id == id);
    match same
        .filter(|latest| latest.manifest.files().all(|file| latest.verify(file, cancel).is_ok()))
    {
        Some(latest) => draft.sync().map(|()| written.number = latest.number)?,
        None => draft.commit(&manifest, plan.oldest_kept)?,
    }
    Ok((id, written))
}

/// Tells the table that the export stands.
fn mark(whole: &Whole<'_>, plan: &Plan, published: Published) -> Result<()> {
    let earlier = {
        let mut journal = whole.journal();
        journal.withdrawn = Vec::new();
        journal.published.replace(published)
    };
    let belongs = plan.chooser(whole);
    let outcome = whole.rewrite(plan.since, |fields| belongs(fields) && fields.mark_exported());
    whole.end_epoch();
    let inherits = plan.kind == Kind::Delta && earlier.is_some_and(|last| last.has_unmarked);
    if let Some(published) = &mut whole.journal().published {
        published.has_unmarked = inherits || outcome.is_err();
    }
    outcome
}

/// The records for serving, and the sum of their digests.
fn encode(block: Block<'_>, is_float16: bool) -> Result<(Vec<u8>, u128)> {
    let (mut bytes, mut halves) = (Vec::with_capacity(size_of_val(block.words)), Vec::new());
    let mut sum = 0u128;
    for record in block.records() {
        let (Fields { key, show, click, slot, embed_w, .. }, start) =
            (Fields::of(record), bytes.len());
        bytes.extend_from_slice(bytemuck::cast_slice(&[key, show.to_bits(), click.to_bits()]));
        bytes.extend_from_slice(bytemuck::cast_slice(&[slot, embed_w.to_bits()]));
        for weights in block.format.parts[1..].iter().map(|part| &record[part.weights.clone()]) {
            if !is_float16 {
                bytes.extend_from_slice(bytemuck::cast_slice(weights));
                continue;
            }
            halves.resize(weights.len(), f16::ZERO);
            halves.convert_from_f32_slice(weights);
            if halves.iter().any(|half| half.is_infinite()) {
                let cause =
                    format!("key {key} has a weight too large for float16; export as float32");
                return Err(Error::Data(cause));
            }
            bytes.extend_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
        }
        sum = sum.wrapping_add(xxh3_128(&bytes[start..]));
    }
    Ok((bytes, sum))
}
