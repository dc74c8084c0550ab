//! A pull on a GPU.

use super::cells::CellBuffers;
use super::{Located, Selections};
use crate::device::cuda::CudaState;
use crate::device::cuda::params::{
    BFLOAT16, Cells, CountKeys, ListKeys, Pull, QUADS_PER_BLOCK, Source, THREADS,
};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset};
use crate::device::memory::not_on_gpu;
use crate::device::{DeviceArray, Lookup, OutputArray};
use crate::error::Result;

/// In floats: how far apart rows are, and which of their columns are wanted.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    pub stride: usize,
    pub skipped: usize,
    pub width: usize,
    /// See [`Pull`].
    pub flags: usize,
}

pub(super) struct PullBuffers<'a> {
    cells: CellBuffers<'a>,
    /// An unpooled pull is a pull of cells with one key each, once its keys have been listed.
    listed: Option<ArenaOffset>,
    staged: ArenaOffset,
}

impl<'a> PullBuffers<'a> {
    pub fn new(arena: &mut ArenaLayout, located: Located<'a>, out: &OutputArray<'_>) -> Self {
        let lookup = located.lookup;
        let lists_keys = !lookup.spec.is_pooled && lookup.features.rows.offsets.is_some();
        let staged = if matches!(out, OutputArray::Host(_)) { out.len() } else { 0 };
        Self {
            cells: CellBuffers::new(arena, located, &[], lists_keys),
            listed: lists_keys.then(|| arena.add::<u32>(lookup.key_count())),
            staged: arena.add::<f32>(staged),
        }
    }

    pub fn set_source(&mut self, source: Source) {
        self.cells.located.source = source;
    }

    /// Waits for the GPU only if `out` is on the host.
    pub fn pull(
        &self,
        queue: &mut Queue<'_>,
        selections: &mut Selections,
        scratch: u64,
        Columns { stride, skipped, width, flags }: Columns,
        out: OutputArray<'_>,
    ) -> Result<()> {
        let rows = out.len() / (width - skipped);
        let quads = width.div_ceil(4);
        let mut cells = self.cells.upload(queue, selections, scratch)?;
        if let Some(listed) = self.listed {
            let numbers = listed.within(scratch);
            let count = rows as u32;
            let job = ListKeys { cells, rows: numbers, count, ..ListKeys::default() };
            self.cells.list_keys(queue, job, scratch)?;
            let source =
                Source { rows: cells.source.rows, numbers, pass_slots: 1, ..Source::default() };
            cells = Cells { source, count, record_count: count, slot_count: 1, ..Cells::default() };
        }
        let (address, gap) = match out {
            OutputArray::Device(array) => (array.address, 0),
            OutputArray::Host(_) => (self.staged.within(scratch), 0),
            OutputArray::DeviceBfloat16(array, spacing) => {
                (array.address | BFLOAT16, spacing.gap())
            }
            OutputArray::HostBfloat16(..) => return Err(not_on_gpu()),
        };
        let job = Pull {
            cells,
            out: address,
            stride: stride as u32,
            skipped: skipped as u32,
            width: width as u32,
            quads: quads as u32,
            flags: flags as u32,
            gap: gap as u32,
        };
        queue.launch(job, rows * quads, QUADS_PER_BLOCK)?;
        match out {
            OutputArray::Host(values) => queue.download(job.out, values),
            _ => Ok(()),
        }
    }
}

impl CudaState {
    /// With `is_padded`, each output row has zeros up to a multiple of four columns.
    pub(in crate::device::cuda) fn pull(
        &mut self,
        queue: &mut Queue<'_>,
        table: usize,
        lookup: Lookup<'_>,
        is_padded: bool,
        out: OutputArray<'_>,
    ) -> Result<()> {
        let located = self.locate(queue, table, &[lookup], false)?[0];
        let pass = self.open_table(table)?;
        let layout = pass.table().layout();
        let hides_initial = pass.table().config().eager_vectors && !lookup.spec.is_training;
        let columns = Columns {
            stride: pass.format().stride,
            skipped: layout.pulled_width() - layout.columns(lookup.spec.has_counts),
            width: layout.pulled_width().next_multiple_of(if is_padded { 4 } else { 1 }),
            flags: if hides_initial { pass.format().flags() } else { 0 },
        };
        let mut arena = ArenaLayout::default();
        let buffers = PullBuffers::new(&mut arena, located, &out);
        let scratch = self.scratch.fit(queue, &arena)?;
        buffers.pull(queue, &mut self.selections, scratch, columns, out)
    }

    /// The number of keys in each cell, as 32-bit integers.
    pub(in crate::device::cuda) fn lengths(
        &mut self,
        queue: &mut Queue<'_>,
        table: usize,
        lookup: Lookup<'_>,
        out: DeviceArray,
    ) -> Result<()> {
        let located = self.locate(queue, table, &[lookup], false)?[0];
        let mut arena = ArenaLayout::default();
        let buffers = CellBuffers::new(&mut arena, located, &[], false);
        let scratch = self.scratch.fit(queue, &arena)?;
        let cells = buffers.upload(queue, &mut self.selections, scratch)?;
        queue.launch(
            CountKeys { cells, lengths: out.address, count: out.len as u64 },
            out.len,
            THREADS,
        )
    }
}
