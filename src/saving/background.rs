//! Copies the rows of a save, so that they can be written while the tables go on changing.
//!
//! One scan serves an export and its checkpoint. The checkpoint must know which rows are exported,
//! so the tables take the export for granted at once, and take it back if it fails.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::checkpoint::{CapturedCheckpoint, CapturedTable};
use super::export::CapturedExport;
use super::export_table::{ExportedRows, TableExport};
use super::layer_buffer::{LayerBuffer, SparePieces};
use super::{BaseOptions, Extras, RowSource, Written, checkpoint, export};
use crate::error::{Error, Result};
use crate::runtime::{Cancel, lock};
use crate::storage::{ExportDtype, Folder};
use crate::table::{
    ExclusiveTable, PreviousExport, RecordBlock, RecordHeader, Since, TableSet, Unmarked,
};

pub enum ExportRequest {
    Base(BaseOptions),
    /// See [`super::save_delta`].
    Delta {
        first_dtype: ExportDtype,
    },
}

/// An export, a checkpoint, or both of one moment.
pub struct SaveRequest<'a> {
    pub export: Option<(&'a Arc<dyn Folder>, ExportRequest)>,
    /// With the number of checkpoints that the folder keeps.
    pub checkpoint: Option<(&'a Arc<dyn Folder>, u64)>,
    /// The most bytes that the copy may have.
    pub max_bytes: u64,
    pub spare: SparePieces,
}

/// A save that needs the tables no more. Its export is written first. Whatever is left unwritten
/// when it is dropped counts as failed, and no other save can begin until then.
pub struct CopiedSave {
    tables: Arc<TableSet>,
    export: Option<(CapturedExport, Vec<ExportedRows>)>,
    checkpoint: Option<(CapturedCheckpoint, Vec<LayerBuffer>, u64)>,
    /// For each table; empty once the export is durable.
    undo: Vec<(PreviousExport, Vec<Vec<Unmarked>>)>,
}

/// Returns `None`, with nothing changed, for a save that must be written from the tables: one that
/// is too large, of tables under a memory limit, or on several ranks.
pub fn copy(
    tables: &Arc<TableSet>,
    request: SaveRequest<'_>,
    cancel: &Cancel,
) -> Result<Option<CopiedSave>> {
    let ranks = tables.ranks();
    if !ranks.is_alone() || tables.default_table().has_tier() {
        return Ok(None);
    }
    let locked = &mut tables.lock_for_save(cancel)?[..];
    let clocks_before: Vec<_> = locked.iter().map(ExclusiveTable::clock).collect();
    let mut export = match &request.export {
        Some((folder, kind)) => {
            let draft = export::begin(ranks, folder)?;
            Some(match kind {
                ExportRequest::Base(options) => {
                    CapturedExport::capture_base(tables, locked, draft, options)
                }
                ExportRequest::Delta { first_dtype } => {
                    CapturedExport::capture_delta(tables, locked, draft, *first_dtype)
                }
            })
        }
        None => None,
    };
    let mut copy_all = || {
        let checkpoint = request.checkpoint.map(|(folder, _)| {
            CapturedCheckpoint::plan(tables, locked, checkpoint::begin(ranks, folder)?, cancel)
        });
        let checkpoint = checkpoint.transpose()?;
        let room = Room(request.max_bytes.into());
        let copies = locked.iter().enumerate().map(|(number, table)| {
            let copy = TableCopy::new(&request.spare);
            let export = export.as_ref().map(|export| &export.tables[number]);
            let checkpoint = checkpoint.as_ref().map(|checkpoint| &checkpoint.tables[number]);
            let filled = copy.fill(table, export, checkpoint, &room, cancel);
            filled.map(|()| copy).map_err(export::naming_table(tables.names(), number))
        });
        Ok((copies.collect::<Result<Vec<_>>>()?, checkpoint))
    };
    let outcome = copy_all();
    request.spare.release();
    let (copies, mut checkpoint) = match outcome {
        Ok(copied) => copied,
        Err(error) => {
            locked.iter_mut().zip(clocks_before).for_each(|(table, clock)| table.set_clock(clock));
            return if matches!(error, Error::Exhausted(_)) { Ok(None) } else { Err(error) };
        }
    };

    let mut save =
        CopiedSave { tables: Arc::clone(tables), export: None, checkpoint: None, undo: Vec::new() };
    let (mut exported, mut layers) = (Vec::new(), Vec::new());
    for (number, (table, copy)) in locked.iter_mut().zip(copies).enumerate() {
        if let Some(export) = &export {
            let previous = table.journal().previous_export();
            save.undo.push((previous, std::mem::take(&mut lock(&copy.unmarked))));
            // Its id is known once it has been written.
            export.tables[number].acknowledge(table, "")?;
        }
        if let Some(checkpoint) = &mut checkpoint {
            let epoch = checkpoint.tables[number].seal(table);
            table.journal().expect_checkpoint(epoch);
        }
        table.journal().is_writing = true;
        table.expect_next_save();
        exported.push(copy.export);
        layers.push(copy.checkpoint);
    }
    save.export = export.take().map(|export| (export, exported));
    save.checkpoint =
        checkpoint.zip(request.checkpoint).map(|(own, (_, keep))| (own, layers, keep));
    Ok(Some(save))
}

impl CopiedSave {
    pub fn write_export(&mut self, extras: &Extras<'_>, cancel: &Cancel) -> Result<Written> {
        let (export, rows) = self.export.take().ok_or_else(out_of_order)?;
        let rows = rows.into_iter().map(RowSource::Copied);
        let committed = export.write(rows, self.tables.ranks(), extras, cancel)?;
        self.undo.clear();
        for table in self.tables.tables() {
            table.journal().name_latest_export(&committed.id);
        }
        if let Some((checkpoint, ..)) = &mut self.checkpoint {
            checkpoint.tables.iter_mut().for_each(|table| table.name_latest_export(&committed.id));
        }
        Ok(committed.written)
    }

    pub fn write_checkpoint(&mut self, extras: &Extras<'_>, cancel: &Cancel) -> Result<Written> {
        let next = self.checkpoint.take_if(|_| self.undo.is_empty());
        let (checkpoint, rows, keep) = next.ok_or_else(out_of_order)?;
        let rows = rows.into_iter().map(RowSource::Copied);
        let committed = checkpoint.write(rows, self.tables.ranks(), extras, keep, cancel)?;
        for (table, (_, parent)) in self.tables.tables().iter().zip(&committed.epochs_and_parents) {
            table.journal().settle_checkpoint(Some(&committed.id), parent.as_deref());
        }
        Ok(committed.written)
    }
}

impl Drop for CopiedSave {
    fn drop(&mut self) {
        if !self.tables.runtime().process().is_current() {
            return;
        }
        let mut undo = self.undo.drain(..);
        for table in self.tables.tables() {
            let mut journal = table.journal();
            if let Some((previous, unmarked)) = undo.next() {
                journal.take_back_export(previous, unmarked.concat());
            }
            journal.settle_checkpoint(None, None);
            journal.is_writing = false;
        }
    }
}

fn out_of_order() -> Error {
    Error::state("a save's export is written first, then its checkpoint, and each only once")
}

/// The bytes that the copy may still take.
struct Room(AtomicU64);

impl Room {
    fn take(&self, bytes: usize) -> Result<()> {
        let left = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| {
            left.checked_sub(bytes as u64)
        });
        left.map(drop).map_err(|_| Error::Exhausted("the save is too large to be copied".into()))
    }
}

/// One table's rows, as the files will have them.
struct TableCopy {
    export: ExportedRows,
    unmarked: Mutex<Vec<Vec<Unmarked>>>,
    checkpoint: LayerBuffer,
}

impl TableCopy {
    fn new(spare: &SparePieces) -> Self {
        Self {
            export: ExportedRows { buffer: LayerBuffer::new(spare), digest: Mutex::default() },
            unmarked: Mutex::default(),
            checkpoint: LayerBuffer::new(spare),
        }
    }

    fn fill(
        &self,
        table: &ExclusiveTable<'_>,
        export: Option<&TableExport>,
        checkpoint: Option<&CapturedTable>,
        room: &Room,
        cancel: &Cancel,
    ) -> Result<()> {
        let layer_since = checkpoint.map_or(Since::NEVER, CapturedTable::since);
        let is_exported = |header: &RecordHeader| export.is_some_and(|it| it.accepts(header));
        let is_in_layer = |header: &RecordHeader| header.changed > layer_since.changed;
        let since = layer_since.or(export.map_or(Since::NEVER, TableExport::since));
        let is_wanted = |header: &RecordHeader| is_in_layer(header) || is_exported(header);
        table.scan_changes(since, checkpoint.is_some(), cancel, is_wanted, |format, words| {
            if let Some(export) = export {
                let taken = records_that(RecordBlock { format, words }, is_exported);
                let block = RecordBlock { format, words: &taken };
                let (group, bytes) = export.encode(block, &self.export.digest)?;
                room.take(bytes.len())?;
                self.export.buffer.append(group, block.records().len(), &bytes)?;
                self.mark(words.chunks_exact_mut(format.words), export, room)?;
            }
            let Some(checkpoint) = checkpoint else { return Ok(()) };
            let taken = records_that(RecordBlock { format, words }, is_in_layer);
            let block = RecordBlock { format, words: &taken };
            let bytes = checkpoint.encode(block);
            room.take(bytes.len())?;
            self.checkpoint.append(format.group(), block.records().len(), &bytes)
        })
    }

    /// Makes the records what their rows will be once the export has marked them.
    fn mark<'a>(
        &self,
        records: impl ExactSizeIterator<Item = &'a mut [f32]>,
        export: &TableExport,
        room: &Room,
    ) -> Result<()> {
        let mut unmarked = Vec::with_capacity(records.len());
        for record in records {
            let mut header = RecordHeader::of(record);
            let before = Unmarked::of(&header);
            if export.accepts(&header) && header.mark_exported() {
                RecordHeader { changed: export.clock().epoch, ..header }.store(record);
                unmarked.push(before);
            }
        }
        room.take(size_of_val(&unmarked[..]))?;
        if !unmarked.is_empty() {
            export.note_unmarked_row();
            unmarked.shrink_to_fit();
            lock(&self.unmarked).push(unmarked);
        }
        Ok(())
    }
}

/// Most often that is all of them.
fn records_that(block: RecordBlock<'_>, test: impl Fn(&RecordHeader) -> bool) -> Cow<'_, [f32]> {
    let passes = |record: &&[f32]| test(&RecordHeader::of(record));
    if block.records().all(|record| passes(&record)) {
        return Cow::Borrowed(block.words);
    }
    Cow::Owned(block.records().filter(passes).collect::<Vec<_>>().concat())
}
