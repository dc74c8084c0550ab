//! A pull on a GPU.

use super::cells::CellsPlan;
use super::params::{Cells, ListKeys, Pull, QUADS_PER_BLOCK};
use super::queue::Queue;
use super::resident::Resident;
use super::scratch::{Plan, Scratch};
use crate::device::{Lookup, Output};
use crate::error::Result;
use crate::optimizer::Layout;

/// Waits for the GPU only if `out` is on the host.
pub fn pull(
    queue: &mut Queue<'_>,
    scratch: &mut Scratch,
    pass: &Resident,
    layout: Layout,
    lookup: Lookup<'_>,
    out: Output<'_>,
) -> Result<()> {
    let (width, columns) = (layout.pulled_width(), layout.columns(lookup.pick.has_counts));
    let (rows, quads) = (out.len() / columns, width.div_ceil(4));
    // A sequence is a pull of cells with one key each, once its keys have been listed.
    let lists_keys = !lookup.pick.is_pooled && pass.cells.starts != 0;
    let mut plan = Plan::default();
    let cells_plan = CellsPlan::new(&mut plan, lookup, &[], lists_keys);
    let listed = plan.add::<u32>(if lists_keys { rows } else { 0 });
    let staged = plan.add::<f32>(if matches!(out, Output::Host(_)) { out.len() } else { 0 });
    let scratch = scratch.fit(queue, &plan)?;

    let mut cells = cells_plan.upload(queue, pass, scratch)?;
    if lists_keys {
        let (numbers, count) = (listed.within(scratch), rows as u32);
        cells_plan.list_keys(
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
    let job = Pull {
        cells,
        rows: pass.rows,
        out: if let Output::Device(array) = out { array.address } else { staged.within(scratch) },
        stride: pass.format.stride as u32,
        skipped: (width - columns) as u32,
        width: width as u32,
        quads: quads as u32,
    };
    queue.launch(job, rows * quads, QUADS_PER_BLOCK)?;
    match out {
        Output::Host(values) => queue.download(job.out, values),
        Output::Device(_) => Ok(()),
    }
}
