//! Saves bases and deltas for serving: counts and weights, with no optimizer state.

use std::sync::Arc;

use serde_json::json;
use xxhash_rust::xxh3::Xxh3Default;

use super::export_table::{ExportedRows, TableExport};
use super::manifest::Heading;
use super::ranks::{Contribution, align_clocks, merge_across};
use super::{Extras, RowSource, Written, checkpoint};
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::storage::{Draft, ExportDtype, Feature, Folder, Kind};
use crate::table::{ExclusiveTable, TableSet};

pub struct BaseOptions {
    /// Days since 1970.
    pub date: Option<i32>,
    pub dtype: ExportDtype,
    /// The checkpoints, and the bases, that each folder keeps.
    pub keep: u64,
}

/// Ages the tables to the date, and then writes a base and a checkpoint of that one moment.
/// `extras` are for the base and for the checkpoint, and so are the results.
pub fn save_base(
    tables: &TableSet,
    [serving, checkpoints]: [&Arc<dyn Folder>; 2],
    extras: [&Extras<'_>; 2],
    options: &BaseOptions,
    cancel: &Cancel,
) -> Result<[Written; 2]> {
    let ranks = tables.ranks();
    ranks.all_or_error(Op::SAVE_BASE, || {
        let locked = &mut tables.lock_for_save(cancel)?[..];
        align_clocks(locked, ranks)?;
        let base_draft = begin(ranks, serving)?;
        let checkpoint_draft = checkpoint::begin(ranks, checkpoints)?;
        let clocks_before: Vec<_> = locked.iter().map(ExclusiveTable::clock).collect();
        let captured = CapturedExport::capture_base(tables, locked, base_draft, options);
        let committed =
            captured.write(locked.iter().map(RowSource::Live), ranks, extras[0], cancel);
        let committed = committed.inspect_err(|_| {
            locked.iter_mut().zip(clocks_before).for_each(|(table, clock)| table.set_clock(clock));
        })?;
        let base = committed.acknowledge(locked)?;
        // After the acknowledgement, so that the checkpoint knows which rows are exported.
        let checkpoint = checkpoint::save_locked(
            tables,
            locked,
            checkpoint_draft,
            extras[1],
            options.keep,
            cancel,
        )?;
        Ok([base, checkpoint])
    })
}

/// It has the dtype of the export before it; `first_dtype` is for tables that have had none.
pub fn save_delta(
    tables: &TableSet,
    folder: &Arc<dyn Folder>,
    extras: &Extras<'_>,
    first_dtype: ExportDtype,
    cancel: &Cancel,
) -> Result<Written> {
    let ranks = tables.ranks();
    ranks.all_or_error(Op::SAVE_DELTA, || {
        let locked = &mut tables.lock_for_save(cancel)?[..];
        align_clocks(locked, ranks)?;
        let draft = begin(ranks, folder)?;
        let captured = CapturedExport::capture_delta(tables, locked, draft, first_dtype);
        let committed =
            captured.write(locked.iter().map(RowSource::Live), ranks, extras, cancel)?;
        committed.acknowledge(locked)
    })
}

pub(super) fn begin(ranks: &Ranks, folder: &Arc<dyn Folder>) -> Result<Draft> {
    let draft = Draft::among(ranks, folder)?;
    if draft.earlier().any(|commit| commit.manifest.kind == Kind::Checkpoint) {
        return Err(
            draft.refuse("the folder holds checkpoints; serving exports need one of their own")
        );
    }
    Ok(draft)
}

/// Adds the table's name to an error of its data, unless it is the only one.
pub(super) fn naming_table(names: &[String], number: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Data(cause) if names.len() > 1 => {
            Error::Data(format!("table '{}': {cause}", names[number]))
        }
        error => error,
    }
}

/// Everything about a base or a delta but its rows.
pub(super) struct CapturedExport {
    draft: Draft,
    heading: Heading,
    kind: Kind,
    dtype: ExportDtype,
    /// The default first.
    pub tables: Vec<TableExport>,
    previous_id: Option<String>,
    lineage: u64,
    /// The folder's commits with lower numbers are retired.
    oldest_kept: u64,
}

/// An export that is durable, though the tables do not know it yet.
#[must_use]
pub(super) struct CommittedExport {
    pub id: String,
    tables: Vec<TableExport>,
    pub written: Written,
}

impl CapturedExport {
    pub fn capture_base(
        tables: &TableSet,
        locked: &mut [ExclusiveTable<'_>],
        draft: Draft,
        options: &BaseOptions,
    ) -> Self {
        if let Some(date) = options.date {
            locked.iter_mut().for_each(|table| table.advance_to(date));
        }
        let earlier_bases = draft.earlier().filter(|commit| commit.manifest.kind == Kind::Base);
        let oldest_kept = std::iter::once(draft.number)
            .chain(earlier_bases.map(|commit| commit.number))
            .nth(options.keep.saturating_sub(1) as usize)
            .unwrap_or(0);
        Self { oldest_kept, ..Self::capture(tables, locked, draft, Kind::Base, options.dtype) }
    }

    pub fn capture_delta(
        tables: &TableSet,
        locked: &mut [ExclusiveTable<'_>],
        draft: Draft,
        first_dtype: ExportDtype,
    ) -> Self {
        let latest_dtype = locked[0].journal().latest_export.as_ref().map(|export| export.dtype);
        Self::capture(tables, locked, draft, Kind::Delta, latest_dtype.unwrap_or(first_dtype))
    }

    fn capture(
        tables: &TableSet,
        locked: &mut [ExclusiveTable<'_>],
        draft: Draft,
        kind: Kind,
        dtype: ExportDtype,
    ) -> Self {
        let mut heading = Heading::new(kind, tables);
        if dtype == ExportDtype::Int8 {
            heading.require(Feature::Int8);
        }
        let parts = locked.iter_mut().map(|table| TableExport::capture(table, kind, dtype));
        let tables = parts.collect();
        // All tables have had the same exports, so the default table's journal speaks for them.
        let journal = locked[0].journal();
        Self {
            draft,
            heading,
            kind,
            dtype,
            tables,
            previous_id: journal.latest_export.as_ref().map(|export| export.id.clone()),
            lineage: journal.lineage,
            oldest_kept: 0,
        }
    }

    pub fn write<'a>(
        self,
        rows: impl Iterator<Item = RowSource<'a, ExportedRows>>,
        ranks: &Ranks,
        extras: &Extras<'_>,
        cancel: &Cancel,
    ) -> Result<CommittedExport> {
        let names = self.heading.names();
        let own = self.tables.iter().zip(rows).enumerate().map(|(number, (table, rows))| {
            table.write(rows, &self.draft, cancel).map_err(naming_table(names, number))
        });
        let all = merge_across(own.collect::<Result<_>>()?, ranks, &self.draft)?;
        let id = self.id(&all, extras);
        let mut written = Written::of(&all, &self.draft, extras);
        let Self { draft, heading, kind, tables, previous_id, oldest_kept, .. } = self;
        let (id, written) = ranks.run_on_root(Op::COMMIT_EXPORT, || {
            let entries = tables.iter().zip(all).map(|(table, all)| table.entry(all)).collect();
            let parent = previous_id.filter(|_| kind == Kind::Delta);
            let manifest = heading.into_manifest(&draft, id, parent, entries, extras)?;
            cancel.check()?;
            // Work that is repeated after a crash may find its export there already.
            let same = draft.earlier().next().filter(|latest| latest.manifest.id == manifest.id);
            let intact = same.filter(|latest| {
                // The id does not tell whether there is a graph, or whether keys have been erased.
                (latest.manifest.graph.is_some() || manifest.graph.is_none())
                    && latest.manifest.revision == 0
                    && latest.manifest.files().all(|file| latest.verify(file, cancel).is_ok())
            });
            match intact {
                Some(latest) => draft.sync().map(|()| written.number = latest.number)?,
                None => draft.commit(&manifest, oldest_kept)?,
            }
            Ok((manifest.id, written))
        })?;
        Ok(CommittedExport { id, tables, written })
    }

    /// The id follows from the history and the rows. So work that is repeated after a crash gives the
    /// export that a server may already have, and any other work gives one that it will refuse.
    ///
    /// Servers outlive releases, so what is hashed for a given model must never change.
    fn id(&self, all: &[Contribution], extras: &Extras<'_>) -> String {
        let origin = self.previous_id.clone().unwrap_or_else(|| self.lineage.to_string());
        let dtype = match self.dtype {
            ExportDtype::Float32 => json!(false),
            ExportDtype::Float16 => json!(true),
            ExportDtype::Int8 => json!("int8"),
        };
        let clock = self.tables[0].clock();
        let settings = (origin, self.kind, dtype, clock.date, &clock.decays, all[0].removed);
        let mut hasher = Xxh3Default::new();
        hasher.update(&serde_json::to_vec(&(settings, &extras.notes.metadata)).unwrap_or_default());
        hasher.update(&all[0].digest.to_le_bytes());
        for ((name, table), all) in self.heading.names().iter().zip(&self.tables).zip(all).skip(1) {
            let settings = (name, &table.clock().decays, all.removed);
            hasher.update(&serde_json::to_vec(&settings).unwrap_or_default());
            hasher.update(&all.digest.to_le_bytes());
        }
        hasher.update(extras.tensors);
        format!("{:032x}", hasher.digest128())
    }
}

impl CommittedExport {
    /// Makes this the export that the next delta follows, in every table even if one fails.
    fn acknowledge(self, locked: &mut [ExclusiveTable<'_>]) -> Result<Written> {
        let mut outcome = Ok(self.written);
        for (table, exclusive) in self.tables.iter().zip(locked) {
            let marked = table.acknowledge(exclusive, &self.id);
            exclusive.expect_next_save();
            outcome = outcome.and_then(|written| marked.map(|()| written));
        }
        outcome
    }
}
