//! The open pass in a GPU's memory: its rows, and which of them each cell has.

use std::sync::atomic::AtomicU64;

use super::driver::Owned;
use super::params::{Cells, UNCOUNTED};
use super::queue::Queue;
use super::row::RowFormat;
use super::scratch::ArenaLayout;
use crate::device::{Jagged, SparseFeatures};
use crate::error::Result;
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, Pool};
use crate::table::{DenseNumbering, DistinctRows, PassRows};

/// The least values that are worth a task.
const GRAIN: usize = 16 << 10;

pub struct ResidentPass {
    _memory: Owned<u64>,
    pub format: RowFormat,
    pub rows: u64,
    pub slot_ids: u64,
    /// Only the fields that describe the whole pass are set.
    pub cells: Cells,
    /// The table's number for each of the rows.
    pub table_rows: DistinctRows,
    /// Keys that steps have created. The table's `len` has them already.
    pub new_keys: u64,
    pub is_changed: bool,
}

impl ResidentPass {
    /// The rows are read now, and not at the load, so they have every earlier pass's updates.
    pub fn upload(
        queue: &mut Queue<'_>,
        rows: &PassRows,
        features: SparseFeatures<'_>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let Jagged { values: numbers, width, offsets, .. } = features.rows;
        let pool = rows.table().pool();
        let numbering = DenseNumbering::new(rows, cancel)?;
        let format = RowFormat::new(rows.table().layout());
        let starts = offsets.map_or(0, <[_]>::len);
        let weights = weights(&features)?;

        let mut arena = ArenaLayout::default();
        let places = [
            arena.add::<f32>(numbering.rows.count() * format.stride),
            arena.add::<u32>(numbers.len()),
            arena.add::<f32>(weights.len()),
            arena.add::<u64>(starts),
            arena.add::<u32>(width),
        ];
        let advice = "cut the pass into smaller ones, with fewer files or --pass-rows";
        let memory = queue.context().allocate(arena.bytes())?;
        let memory = memory
            .ok_or_else(|| queue.context().out_of_memory("this pass", arena.bytes(), advice))?;
        let [at_rows, at_numbers, at_weights, at_starts, slot_ids] =
            places.map(|place| place.within(memory.handle));

        queue.upload_with(at_rows, numbering.rows.count(), format.stride, |span, stage| {
            in_parallel(pool, stage, format.stride, |first, stage| {
                let start = span.start + first;
                rows.copy_out(
                    &numbering.rows,
                    start..start + stage.len() / format.stride,
                    |at, row| format.pack(row, &mut stage[at * format.stride..][..format.stride]),
                );
            });
            cancel.check()
        })?;
        queue.upload_with(at_numbers, numbers.len(), 1, |span, stage| {
            in_parallel(pool, stage, 1, |first, stage| {
                let pairs = stage.iter_mut().zip(&numbers[span.start + first..]);
                pairs.for_each(|(compact, &row)| *compact = numbering.number_of(row));
            });
            cancel.check()
        })?;
        queue.upload(at_weights, &weights)?;
        queue.upload_with(at_starts, starts, 1, |span, stage| {
            in_parallel(pool, stage, 1, |first, stage| {
                for (start, cell) in stage.iter_mut().zip(span.start + first..) {
                    *start = features.rows.start(cell) as u64;
                }
            });
            cancel.check()
        })?;
        let marked = features.slot_ids.iter().zip(features.is_counted);
        let marked = marked.map(|(&id, &is_counted)| if is_counted { id } else { id | UNCOUNTED });
        queue.upload(slot_ids, &marked.collect::<Vec<_>>())?;

        let cells = Cells {
            numbers: at_numbers,
            weights: at_weights,
            starts: at_starts,
            pass_slots: width as u32,
            ..Cells::default()
        };
        let table_rows = numbering.rows;
        Ok(Self {
            _memory: memory,
            format,
            rows: at_rows,
            slot_ids,
            cells,
            table_rows,
            new_keys: 0,
            is_changed: false,
        })
    }

    /// Writes the changed rows to the table, and counts the keys that this creates. It allocates
    /// nothing on the GPU, so it cannot run out of memory there.
    pub fn download(
        &self,
        queue: &mut Queue<'_>,
        rows: &mut PassRows,
        created: &AtomicU64,
    ) -> Result<()> {
        let format = self.format;
        let count = if self.is_changed { self.table_rows.count() } else { 0 };
        queue.download_with(self.rows, count, format.stride, |span, stage: &[f32]| {
            let changed = |at: usize| format.unpack(&stage[at * format.stride..][..format.stride]);
            rows.copy_in(&self.table_rows, span, changed, created)
        })
    }
}

/// One for each key of the pass, or none if no slot has any.
fn weights(features: &SparseFeatures<'_>) -> Result<Buffer<f32>> {
    let SparseFeatures { rows, weighted_slots, .. } = *features;
    let mut weights =
        Buffer::zeroed(if weighted_slots.is_empty() { 0 } else { rows.values.len() })?;
    weights.fill(1.0);
    for weighted in weighted_slots {
        for record in 0..features.record_count {
            let keys = rows.cell_span(record, weighted.slot);
            weights[keys].copy_from_slice(features.weights.cell(record, weighted.column));
        }
    }
    Ok(weights)
}

/// Splits items of `width` values among the threads. `fill` also gets the number of its first.
fn in_parallel<T: Send>(
    pool: &Pool,
    values: &mut [T],
    width: usize,
    fill: impl Fn(usize, &mut [T]) + Sync,
) {
    let items = (values.len() / width).div_ceil(pool.task_count(values.len(), GRAIN)).max(1);
    let parts = (0..).step_by(items).zip(values.chunks_mut(items * width));
    pool.for_each(parts, |(first, values)| fill(first, values));
}
