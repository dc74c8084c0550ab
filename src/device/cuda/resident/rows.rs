//! A GPU's copy of some of a table's rows, with the keys that refer to them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::{HostKeys, KeyBuffers, RowFormat};
use crate::device::cuda::driver::Owned;
use crate::device::cuda::params::{CarryRows, Source, THREADS};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset};
use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::table::{DenseNumbering, PinnedRows, RowTransfer, Table};

/// Where a copy's arrays will be.
pub struct CopyLayout {
    numbering: DenseNumbering,
    format: RowFormat,
    rows: ArenaOffset,
    keys: KeyBuffers,
    earlier_numbers: ArenaOffset,
}

impl CopyLayout {
    pub fn new(
        arena: &mut ArenaLayout,
        pinned: &PinnedRows,
        keys: &HostKeys<'_>,
        earlier: Option<&TableCopy>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let table = pinned.table();
        let earlier = earlier.map(|earlier| &earlier.numbering);
        let numbering = DenseNumbering::new(pinned, keys.rows.values, earlier, cancel)?;
        let format = RowFormat::new(table.layout());
        Ok(Self {
            rows: arena.add::<f32>(numbering.count() * format.stride),
            keys: KeyBuffers::new(arena, keys, table.config().has_admission()),
            earlier_numbers: arena.add::<u32>(numbering.shared().len()),
            numbering,
            format,
        })
    }

    /// All but the rows themselves. `earlier` is the same as for the layout.
    pub fn upload_keys(
        self,
        queue: &mut Queue<'_>,
        memory: Owned<u64>,
        table: &Table,
        keys: &HostKeys<'_>,
        earlier: Option<&TableCopy>,
        cancel: &Cancel,
    ) -> Result<TableCopy> {
        let Self { numbering, format, .. } = self;
        let number_of = |row| numbering.number_of(row);
        let source =
            self.keys.upload(queue, memory.handle, keys, number_of, table.pool(), cancel)?;
        let earlier_numbers = self.earlier_numbers.within(memory.handle);
        if let Some(earlier) = earlier {
            let shared = numbering.shared().iter().map(|&row| earlier.numbering.number_of(row));
            queue.upload(earlier_numbers, &shared.collect::<Vec<_>>())?;
        }
        let source = Source { rows: self.rows.within(memory.handle), ..source };
        Ok(TableCopy { _memory: memory, numbering, format, source, earlier_numbers })
    }
}

pub struct TableCopy {
    _memory: Owned<u64>,
    pub numbering: DenseNumbering,
    pub format: RowFormat,
    /// Only the fields that describe all its records are set.
    pub source: Source,
    /// For each shared row, its number in the earlier pass's copy.
    earlier_numbers: u64,
}

impl TableCopy {
    pub fn upload_rows(
        &self,
        queue: &mut Queue<'_>,
        transfer: &RowTransfer,
        rows: Range<usize>,
        cancel: &Cancel,
    ) -> Result<()> {
        let format = self.format;
        let stride = format.stride;
        queue.upload_with(self.address_of(rows.start), rows.len(), stride, |span, stage| {
            let span = rows.start + span.start..rows.start + span.end;
            transfer.copy_out(&self.numbering, span, stage, |row, out| format.pack(row, out));
            cancel.check()
        })
    }

    /// Copies the shared rows within the GPU.
    pub fn carry_from(&self, queue: &mut Queue<'_>, earlier: &Self) -> Result<()> {
        let count = self.numbering.shared().len();
        let job = CarryRows {
            from: earlier.source.rows,
            to: self.address_of(self.numbering.fresh_count()),
            numbers: self.earlier_numbers,
            count: count as u32,
            stride: self.format.stride as u32,
            flags: self.format.flags() as u32,
            padding: 0,
        };
        queue.launch(job, count * self.format.stride / 4, THREADS)
    }

    /// Writes the changed rows to the table, whose `len` has `new_keys` of them already. It
    /// allocates nothing on the GPU, so it cannot run out of memory there.
    pub fn write_back(
        &self,
        queue: &mut Queue<'_>,
        transfer: &RowTransfer,
        new_keys: u64,
    ) -> Result<()> {
        let format = self.format;
        let created = AtomicU64::new(0);
        let count = self.numbering.count();
        let outcome =
            queue.download_with(self.source.rows, count, format.stride, |span, stage: &[f32]| {
                let changed =
                    |at: usize| format.unpack(&stage[at * format.stride..][..format.stride]);
                transfer.copy_in(&self.numbering, span, changed, &created)
            });
        transfer.table().adjust_len(created.into_inner().wrapping_sub(new_keys).cast_signed());
        outcome
    }

    fn address_of(&self, row: usize) -> u64 {
        self.source.rows + (4 * row * self.format.stride) as u64
    }
}

pub fn after_the_pass(error: Error) -> Error {
    match error {
        Error::Device(cause) => Error::Device(format!(
            "{cause}; the pass has ended, and the rows that did not come back are as they were \
             before it"
        )),
        other => other,
    }
}
