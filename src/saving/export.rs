//! Saves bases and deltas for serving: counts and weights, with no optimizer state.

use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::layer::LayerWriter;
use super::ranks::{Contribution, align_clocks};
use super::{Extras, LiveRows, Written, build_manifest, checkpoint, serving_record};
use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::storage::{Clock, Draft, Folder, Kind, TableEntry};
use crate::table::{Config, Dtype, ExclusiveTable, LatestExport, RecordHeader, TableSet};

pub struct BaseOptions {
    /// Days since 1970.
    pub date: Option<i32>,
    pub dtype: Dtype,
    /// The checkpoints, and the bases, that each folder keeps.
    pub keep: u64,
}

/// Ages the table to the date, and then writes a base and a checkpoint of that one moment.
/// `extras` are for the base and for the checkpoint, and so are the results.
pub fn save_base(
    tables: &TableSet,
    [serving, checkpoints]: [&Arc<dyn Folder>; 2],
    extras: [&Extras<'_>; 2],
    options: &BaseOptions,
    cancel: &Cancel,
) -> Result<[Written; 2]> {
    let table = tables.default_table();
    let ranks = tables.ranks();
    ranks.all_or_error(Op::SAVE_BASE, || {
        let exclusive = &mut table.lock_exclusive(cancel)?;
        align_clocks(exclusive, ranks)?;
        let base_draft = begin(ranks, serving)?;
        let checkpoint_draft = checkpoint::begin(ranks, checkpoints)?;
        let clock_before = exclusive.clock();
        if let Some(date) = options.date {
            exclusive.advance_to(date);
        }
        let captured = CapturedExport::capture_base(exclusive, base_draft, options);
        let committed = captured.write(LiveRows(exclusive), ranks, extras[0], cancel);
        let committed = committed.inspect_err(|_| exclusive.set_clock(clock_before))?;
        let base = committed.acknowledge(exclusive)?;
        // After the acknowledgement, so that the checkpoint knows which rows are exported.
        let checkpoint = checkpoint::save_locked(
            exclusive,
            checkpoint_draft,
            ranks,
            extras[1],
            options.keep,
            cancel,
        )?;
        Ok([base, checkpoint])
    })
}

/// It has the dtype of the export before it; `first_dtype` is for a table that has had none.
pub fn save_delta(
    tables: &TableSet,
    folder: &Arc<dyn Folder>,
    extras: &Extras<'_>,
    first_dtype: Dtype,
    cancel: &Cancel,
) -> Result<Written> {
    let table = tables.default_table();
    let ranks = tables.ranks();
    ranks.all_or_error(Op::SAVE_DELTA, || {
        let exclusive = &mut table.lock_exclusive(cancel)?;
        align_clocks(exclusive, ranks)?;
        let captured = CapturedExport::capture_delta(exclusive, begin(ranks, folder)?, first_dtype);
        let committed = captured.write(LiveRows(exclusive), ranks, extras, cancel)?;
        committed.acknowledge(exclusive)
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

/// Which rows an export has.
struct RowFilter {
    kind: Kind,
    config: Config,
    clock: Clock,
    /// Only a row that changed after this epoch can belong.
    since: u32,
}

impl RowFilter {
    fn accepts(&self, header: &RecordHeader) -> bool {
        match self.kind {
            Kind::Delta => header.belongs_in_delta(&self.config, &self.clock),
            _ => header.belongs_in_base(&self.config, &self.clock),
        }
    }
}

/// Everything about a base or a delta but its rows.
struct CapturedExport {
    draft: Draft,
    filter: RowFilter,
    dtype: Dtype,
    /// With no keys or layers yet.
    entry: TableEntry,
    /// Sorted and distinct.
    removed: Vec<u64>,
    previous_id: Option<String>,
    lineage: u64,
    /// The folder's commits with lower numbers are retired.
    oldest_kept: u64,
}

/// An export that is durable, though the table does not know it yet.
#[must_use]
struct CommittedExport {
    id: String,
    filter: RowFilter,
    dtype: Dtype,
    written: Written,
}

impl CapturedExport {
    fn capture_base(
        exclusive: &mut ExclusiveTable<'_>,
        draft: Draft,
        options: &BaseOptions,
    ) -> Self {
        let earlier_bases = draft.earlier().filter(|commit| commit.manifest.kind == Kind::Base);
        let oldest_kept = std::iter::once(draft.number)
            .chain(earlier_bases.map(|commit| commit.number))
            .nth(options.keep.saturating_sub(1) as usize)
            .unwrap_or(0);
        Self { oldest_kept, ..Self::capture(exclusive, draft, Kind::Base, options.dtype, 0) }
    }

    fn capture_delta(exclusive: &mut ExclusiveTable<'_>, draft: Draft, first_dtype: Dtype) -> Self {
        let journal = exclusive.journal();
        let dtype = journal.latest_export.as_ref().map_or(first_dtype, |export| export.dtype);
        let since = journal.latest_export.as_ref().map_or(0, |export| export.considered_epoch);
        let mut removed = journal.withdrawn.to_vec();
        drop(journal);
        removed.sort_unstable();
        removed.dedup();
        Self { removed, ..Self::capture(exclusive, draft, Kind::Delta, dtype, since) }
    }

    fn capture(
        exclusive: &mut ExclusiveTable<'_>,
        draft: Draft,
        kind: Kind,
        dtype: Dtype,
        since: u32,
    ) -> Self {
        let table = exclusive.table();
        let filter = RowFilter { kind, config: table.config(), clock: exclusive.clock(), since };
        let entry = TableEntry {
            embedx_dim: table.layout().embedx_dim,
            expand_embed_dim: table.layout().expand_dim,
            optimizers: None,
            keys: 0,
            clock: exclusive.clock(),
            exports: None,
            groups: serving_record::row_groups(table, dtype),
            layers: Vec::new(),
        };
        let journal = exclusive.journal();
        Self {
            draft,
            filter,
            dtype,
            entry,
            removed: Vec::new(),
            previous_id: journal.latest_export.as_ref().map(|export| export.id.clone()),
            lineage: journal.lineage,
            oldest_kept: 0,
        }
    }

    fn write(
        self,
        rows: LiveRows<'_>,
        ranks: &Ranks,
        extras: &Extras<'_>,
        cancel: &Cancel,
    ) -> Result<CommittedExport> {
        let all = self.write_layer(rows, cancel)?.merge_across(ranks, &self.draft)?;
        let id = self.id(&all, extras);
        let mut written = all.written(&self.draft, extras);
        let Self { draft, filter, dtype, entry, previous_id, oldest_kept, .. } = self;
        let (id, written) = ranks.run_on_root(Op::COMMIT_EXPORT, || {
            let entry = TableEntry { keys: all.rows, layers: vec![all.layer], ..entry };
            let parent = previous_id.filter(|_| filter.kind == Kind::Delta);
            let manifest = build_manifest(&draft, filter.kind, id, parent, entry, extras)?;
            cancel.check()?;
            // Work that is repeated after a crash may find its export there already.
            let same = draft.earlier().next().filter(|latest| latest.manifest.id == manifest.id);
            let intact = same.filter(|latest| {
                latest.manifest.files().all(|file| latest.verify(file, cancel).is_ok())
            });
            match intact {
                Some(latest) => draft.sync().map(|()| written.number = latest.number)?,
                None => draft.commit(&manifest, oldest_kept)?,
            }
            Ok((manifest.id, written))
        })?;
        Ok(CommittedExport { id, filter, dtype, written })
    }

    fn write_layer(&self, rows: LiveRows<'_>, cancel: &Cancel) -> Result<Contribution> {
        let Self { draft, filter, dtype, removed, .. } = self;
        let writer = LayerWriter::new(draft);
        let digest = Mutex::new(0u128);
        rows.scan(
            filter.since,
            cancel,
            |header| filter.accepts(header),
            |block| {
                let (bytes, sum) = serving_record::encode(block, *dtype)?;
                writer.append(block.format.group(), block.records().len(), &bytes)?;
                let mut digest = lock(&digest);
                *digest = digest.wrapping_add(sum);
                Ok(())
            },
        )?;
        let removals = removed.iter().map(|key| xxh3_128(&key.to_le_bytes()));
        let digest = removals.fold(*lock(&digest), u128::wrapping_add);
        Ok(Contribution { digest, ..writer.finish(filter.clock.epoch, removed)? })
    }

    /// The id follows from the history and the rows. So work that is repeated after a crash gives the
    /// export that a server may already have, and any other work gives one that it will refuse.
    fn id(&self, all: &Contribution, extras: &Extras<'_>) -> String {
        let RowFilter { kind, clock, .. } = &self.filter;
        let origin = self.previous_id.clone().unwrap_or_else(|| self.lineage.to_string());
        let settings =
            (origin, kind, self.dtype.float16_flag(), clock.date, &clock.decays, all.removed);
        let mut hasher = Xxh3Default::new();
        hasher.update(&serde_json::to_vec(&(settings, &extras.notes.metadata)).unwrap_or_default());
        hasher.update(&all.digest.to_le_bytes());
        hasher.update(extras.tensors);
        format!("{:032x}", hasher.digest128())
    }
}

impl CommittedExport {
    /// Marks the rows as exported, and makes this the export that the next delta follows.
    fn acknowledge(self, exclusive: &mut ExclusiveTable<'_>) -> Result<Written> {
        let Self { id, filter, dtype, written } = self;
        // The export stands even if its rows cannot all be marked, so it is recorded first.
        let considered_epoch = filter.clock.due_epoch.unwrap_or(filter.clock.epoch);
        let previous = {
            let mut journal = exclusive.journal();
            journal.withdrawn = Arc::default();
            journal.latest_export.replace(LatestExport {
                id,
                dtype,
                considered_epoch,
                has_unmarked: true,
            })
        };
        let marked = exclusive
            .rewrite(filter.since, |header| filter.accepts(header) && header.mark_exported());
        exclusive.end_epoch();
        let inherits_unmarked =
            filter.kind == Kind::Delta && previous.is_some_and(|export| export.has_unmarked);
        if let Some(latest) = &mut exclusive.journal().latest_export {
            latest.has_unmarked = marked.is_err() || inherits_unmarked;
        }
        marked.map(|()| written)
    }
}
