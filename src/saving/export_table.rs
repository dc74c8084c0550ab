//! One table's part of a base or a delta.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::xxh3_128;

use super::RowSource;
use super::export_reader::row_groups;
use super::layer::LayerWriter;
use super::layer_buffer::LayerBuffer;
use super::ranks::Contribution;
use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::storage::{Clock, Draft, ExportDtype, Kind, TableEntry};
use crate::table::{
    Config, ExclusiveTable, ExportFormat, LatestExport, RecordBlock, RecordHeader, Since,
};

/// A copy of a table's part.
pub(super) struct ExportedRows {
    pub buffer: LayerBuffer,
    /// The sum of the records' digests.
    pub digest: Mutex<u128>,
}

pub(super) struct TableExport {
    kind: Kind,
    config: Config,
    clock: Clock,
    /// Of the keys with a vector.
    format: ExportFormat,
    /// Only a row that changed after this epoch can belong.
    since: u32,
    /// Sorted and distinct.
    removed: Vec<u64>,
    /// Whether any of its rows is not marked as exported yet. In a base after a delta, few are.
    has_rows_to_mark: AtomicBool,
}

impl TableExport {
    pub fn capture(exclusive: &mut ExclusiveTable<'_>, kind: Kind, dtype: ExportDtype) -> Self {
        let table = exclusive.table();
        let mut export = Self {
            kind,
            config: table.config(),
            clock: exclusive.clock(),
            format: ExportFormat::of(table.widest_format(), dtype),
            since: 0,
            removed: Vec::new(),
            has_rows_to_mark: false.into(),
        };
        if kind == Kind::Delta {
            let journal = exclusive.journal();
            export.since = journal.latest_export.as_ref().map_or(0, |last| last.considered_epoch);
            export.removed = journal.withdrawn.to_vec();
        }
        export.removed.sort_unstable();
        export.removed.dedup();
        export
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn since(&self) -> Since {
        match self.kind {
            Kind::Delta => Since { pending: self.since, ..Since::NEVER },
            _ => Since { changed: self.since, ..Since::NEVER },
        }
    }

    #[inline]
    pub fn note_unmarked_row(&self) {
        // A store each time would make the threads fight over its cache line.
        if !self.has_rows_to_mark.load(Ordering::Relaxed) {
            self.has_rows_to_mark.store(true, Ordering::Relaxed);
        }
    }

    /// The row group and the bytes of these records, whose digests it adds to `digest`.
    pub fn encode(
        &self,
        block: RecordBlock<'_>,
        digest: &Mutex<u128>,
    ) -> Result<(&'static str, Vec<u8>)> {
        let format = ExportFormat::of(block.format, self.format.dtype);
        let (bytes, sum) = format.encode(block)?;
        let mut digest = lock(digest);
        *digest = digest.wrapping_add(sum);
        Ok((format.group(), bytes))
    }

    pub fn write(
        &self,
        rows: RowSource<'_, ExportedRows>,
        draft: &Draft,
        cancel: &Cancel,
    ) -> Result<Contribution> {
        let (writer, digest) = match rows {
            RowSource::Copied(copy) => (LayerWriter::of_copy(draft, copy.buffer), copy.digest),
            RowSource::Live(table) => {
                let writer = LayerWriter::new(draft, table.table());
                let digest = Mutex::default();
                let accepts = |header: &RecordHeader| {
                    let is_accepted = self.accepts(header);
                    if is_accepted && { *header }.mark_exported() {
                        self.note_unmarked_row();
                    }
                    is_accepted
                };
                table.scan_changes(self.since(), false, cancel, accepts, |format, words| {
                    let block = RecordBlock { format, words };
                    let (group, bytes) = self.encode(block, &digest)?;
                    writer.append(group, block.records().len(), &bytes)
                })?;
                (writer, digest)
            }
        };
        let removals = self.removed.iter().map(|key| xxh3_128(&key.to_le_bytes()));
        let digest = removals.fold(*lock(&digest), u128::wrapping_add);
        Ok(Contribution { digest, ..writer.finish(self.clock.epoch, &self.removed, cancel)? })
    }

    /// `all` is what all ranks have written.
    pub fn entry(&self, all: Contribution) -> TableEntry {
        TableEntry {
            embedx_dim: self.format.embedx_dim,
            expand_embed_dim: self.format.expand_dim,
            optimizers: None,
            keys: all.rows,
            clock: self.clock.clone(),
            exports: None,
            groups: row_groups(self.format),
            layers: vec![all.layer],
        }
    }

    /// Marks the rows as exported, and makes `id` the export that the next delta follows.
    pub fn acknowledge(&self, exclusive: &mut ExclusiveTable<'_>, id: &str) -> Result<()> {
        // The export stands even if its rows cannot all be marked, so it is recorded first.
        let previous = {
            let mut journal = exclusive.journal();
            journal.withdrawn = Arc::default();
            journal.latest_export.replace(LatestExport {
                id: id.to_owned(),
                dtype: self.format.dtype,
                considered_epoch: self.clock.due_epoch.unwrap_or(self.clock.epoch),
                has_unmarked: true,
            })
        };
        let marked = match self.has_rows_to_mark.load(Ordering::Relaxed) {
            true => exclusive.mark_exported(self.since(), |header| self.accepts(header)),
            false => Ok(()),
        };
        exclusive.end_epoch();
        let inherits_unmarked =
            self.kind == Kind::Delta && previous.is_some_and(|export| export.has_unmarked);
        if let Some(latest) = &mut exclusive.journal().latest_export {
            latest.has_unmarked = marked.is_err() || inherits_unmarked;
        }
        marked
    }

    #[inline]
    pub fn accepts(&self, header: &RecordHeader) -> bool {
        match self.kind {
            _ if header.changed <= self.since => false,
            Kind::Delta => header.belongs_in_delta(&self.config, &self.clock),
            _ => header.belongs_in_base(&self.config, &self.clock),
        }
    }
}
