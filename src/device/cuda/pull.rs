//! A pull on a GPU.

use super::cells::CellBuffers;
use super::params::{Cells, ListKeys, Pull, QUADS_PER_BLOCK};
use super::queue::Queue;
use super::resident::ResidentPass;
use super::scratch::{ArenaLayout, Scratch};
use crate::device::{Lookup, OutputArray};
use crate::error::Result;
use crate::table::Table;

/// Waits for the GPU only if `out` is on the host.
pub fn pull(
    queue: &mut Queue<'_>,
    scratch: &mut Scratch,
    pass: &ResidentPass,
    table: &Table,
    lookup: Lookup<'_>,
    out: OutputArray<'_>,
) -> Result<()> {
    let layout = table.layout();
    let width = layout.pulled_width();
    let columns = layout.columns(lookup.spec.has_counts);
    let rows = out.len() / columns;
    let quads = width.div_ceil(4);
    // An unpooled pull is a pull of cells with one key each, once its keys have been listed.
    let lists_keys = !lookup.spec.is_pooled && pass.cells.starts != 0;
    let mut arena = ArenaLayout::default();
    let cell_buffers = CellBuffers::new(&mut arena, lookup, &[], lists_keys);
    let listed = arena.add::<u32>(if lists_keys { rows } else { 0 });
    let staged = arena.add::<f32>(if matches!(out, OutputArray::Host(_)) { out.len() } else { 0 });
    let scratch = scratch.fit(queue, &arena)?;

    let mut cells = cell_buffers.upload(queue, pass, scratch)?;
    if lists_keys {
        let numbers = listed.within(scratch);
        let count = rows as u32;
        cell_buffers.list_keys(
            queue,
            ListKeys { cells, rows: numbers, count, ..ListKeys::default() },
            scratch,
        )?;
        cells = Cells {
            numbers,
            count,
            record_count: count,
            slot_count: 1,
            pass_slots: 1,
            ..Cells::default()
        };
    }
    let hides_initial = table.config().eager_vectors && !lookup.spec.is_training;
    let job = Pull {
        cells,
        rows: pass.rows,
        out: if let OutputArray::Device(array) = out {
            array.address
        } else {
            staged.within(scratch)
        },
        stride: pass.format.stride as u32,
        skipped: (width - columns) as u32,
        width: width as u32,
        quads: quads as u32,
        flags: if hides_initial { pass.format.flags() as u32 } else { 0 },
        padding: 0,
    };
    queue.launch(job, rows * quads, QUADS_PER_BLOCK)?;
    match out {
        OutputArray::Host(values) => queue.download(job.out, values),
        OutputArray::Device(_) => Ok(()),
    }
}
