//! The open pass in a GPU's memory: its rows, and which of them each cell has.

use std::sync::atomic::AtomicU64;

use super::driver::Owned;
use super::params::Cells;
use super::queue::Queue;
use super::row::RowFormat;
use super::scratch::Plan;
use crate::device::PassData;
use crate::error::Result;
use crate::input::Records;
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, Pool};
use crate::table::{Compaction, PassRows};

/// The least values that are worth a task.
const GRAIN: usize = 16 << 10;

pub struct Resident {
    _memory: Owned<u64>,
    pub format: RowFormat,
    pub rows: u64,
    pub slot_ids: u64,
    /// Its three arrays of the whole pass, and `pass_slots`.
    pub cells: Cells,
    /// The table's number for each of the rows.
    pub table_rows: Vec<u32>,
    /// Keys that steps have created. The table's `len` has them already.
    pub new_keys: u64,
    pub is_changed: bool,
}

impl Resident {
    /// The rows are read now, and not at the feed, so they have every earlier pass's updates.
    pub fn upload(
        queue: &mut Queue<'_>,
        rows: &PassRows,
        data: PassData<'_>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let (PassData { records, numbers }, pool) = (data, rows.table().pool());
        let (shape, schema) = (&records.keys.shape, &records.schema);
        let (compaction, format) =
            (Compaction::new(rows, numbers, cancel)?, RowFormat::new(rows.table().layout()));
        let starts = if shape.is_one_per_cell() { 0 } else { records.len() * shape.width() + 1 };
        let weights = weights(records)?;

        let mut plan = Plan::default();
        let places = [
            plan.add::<f32>(compaction.rows.len() * format.stride),
            plan.add::<u32>(numbers.len()),
            plan.add::<f32>(weights.len()),
            plan.add::<u64>(starts),
            plan.add::<u32>(shape.width()),
        ];
        let advice = "cut the pass into smaller ones, with fewer files or --pass-rows";
        let memory = queue.context().allocate(plan.bytes())?;
        let memory = memory
            .ok_or_else(|| queue.context().out_of_memory("this pass", plan.bytes(), advice))?;
        let [at_rows, at_numbers, at_weights, at_starts, slot_ids] =
            places.map(|place| place.within(memory.handle));

        queue.upload_with(at_rows, compaction.rows.len(), format.stride, |span, stage| {
            in_parallel(pool, stage, format.stride, |first, stage| {
                let numbers = &compaction.rows[span.start + first..][..stage.len() / format.stride];
                rows.copy_out(numbers, |at, row| {
                    format.pack(row, &mut stage[at * format.stride..][..format.stride])
                });
            });
            cancel.check()
        })?;
        queue.upload_with(at_numbers, numbers.len(), 1, |span, stage| {
            in_parallel(pool, stage, 1, |first, stage| {
                let pairs = stage.iter_mut().zip(&numbers[span.start + first..]);
                pairs.for_each(|(compact, &row)| *compact = compaction.number_of(row));
            });
            cancel.check()
        })?;
        queue.upload(at_weights, &weights)?;
        queue.upload_with(at_starts, starts, 1, |span, stage| {
            in_parallel(pool, stage, 1, |first, stage| {
                for (start, cell) in stage.iter_mut().zip(span.start + first..) {
                    let (record, slot) = (cell / shape.width(), cell % shape.width());
                    *start = shape.cells(record, slot..slot).start as u64;
                }
            });
            cancel.check()
        })?;
        queue.upload(slot_ids, schema.slot_ids())?;

        let cells = Cells {
            numbers: at_numbers,
            weights: at_weights,
            starts: at_starts,
            pass_slots: shape.width() as u32,
            ..Cells::default()
        };
        let table_rows = compaction.rows;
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
        let (format, count) =
            (self.format, if self.is_changed { self.table_rows.len() } else { 0 });
        queue.download_with(self.rows, count, format.stride, |span, stage: &[f32]| {
            let changed = |at: usize| format.unpack(&stage[at * format.stride..][..format.stride]);
            rows.copy_in(&self.table_rows[span], changed, created)
        })
    }
}

/// One for each key of the pass, or none if no slot has any.
fn weights(records: &Records) -> Result<Buffer<f32>> {
    let pairs = records.schema.weighted();
    let mut weights = Buffer::zeroed(if pairs.is_empty() { 0 } else { records.keys.values.len() })?;
    weights.fill(1.0);
    for pair in pairs {
        for record in 0..records.len() {
            let keys = records.keys.shape.cells(record, pair.keys..pair.keys + 1);
            weights[keys].copy_from_slice(records.floats.cell(record, pair.floats));
        }
    }
    Ok(weights)
}

/// Cuts items of `width` values among the threads. `fill` also gets the number of its first.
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
