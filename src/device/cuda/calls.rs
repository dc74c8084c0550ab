//! What a wrapper asks of its GPU as a whole, and not of one table.

use std::hash::Hasher;
use std::sync::Arc;

use super::driver::Capture;
use super::queue::Stream;
use super::resident::{DenseOnGpu, ResidentOrder};
use super::step::{stream_of_inputs, stream_of_output};
use super::{Carry, Cuda, StagedPass};
use crate::device::{
    BatchPlace, DenseArrays, DeviceArray, InputArray, Lookup, OutputArray, Push, Refusal, SumFormat,
};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::input::{Order, Records};
use crate::runtime::lock;
use crate::table::Table;

/// The pass.
impl Cuda {
    /// For a load that starts now. `None` unless a whole pass is open.
    pub fn carry(&self) -> Option<Carry> {
        let (state, _) = &*lock(&self.steps);
        let tables = state.tables.iter().map(|table| table.pass.as_ref()?.carry());
        Some(Carry {
            background: Arc::clone(&self.background),
            tables: tables.collect::<Option<_>>()?,
        })
    }

    /// Comes before the tables begin their parts. [`Self::end_pass`] must follow, even after an error.
    pub fn begin_pass(&self, records: &Records, mut staged: StagedPass) -> Result<()> {
        self.on(Stream::Own, |state, queue| {
            state.dense = Some(DenseOnGpu::begin(queue, records, staged.dense.take())?);
            state.staged = staged;
            Ok(())
        })
    }

    pub fn end_pass(&self) {
        let (state, _) = &mut *lock(&self.steps);
        state.cursor.end_pass();
        (state.dense, state.order, state.staged) = Default::default();
    }

    /// That of the sweeps to come.
    pub fn set_order(&self, order: Option<&Arc<Order>>) -> Result<()> {
        self.on(Stream::Own, |state, queue| {
            state.order = None;
            state.order = order.map(|it| ResidentOrder::upload(queue, it)).transpose()?.flatten();
            Ok(())
        })
    }

    pub fn gather_dense(
        &self,
        pass: &Records,
        batch: (RecordIndices<'_>, Option<BatchPlace<'_>>),
        out: DenseArrays,
    ) -> Result<()> {
        self.on(Stream::Foreign(out.stream), |state, queue| {
            state.gather_dense(queue, pass, batch, out)
        })
    }

    pub fn lengths(&self, lookup: Lookup<'_>, out: DeviceArray) -> Result<()> {
        let table = lookup.spec.table;
        self.on(Stream::Foreign(out.stream), |state, queue| {
            state.lengths(queue, table, lookup, out)
        })
    }
}

/// Steps that are not waited for.
impl Cuda {
    /// Runs pushes behind a gate: see `CudaState::gate`.
    pub fn behind<R>(&self, gate: u64, pushes: impl FnOnce() -> R) -> R {
        lock(&self.steps).0.gate = Some(gate);
        let outcome = pushes();
        lock(&self.steps).0.gate = None;
        outcome
    }

    /// Adds the keys that such pushes have created to their tables' counts. It waits for them.
    pub fn read_new_keys(&self) -> Result<()> {
        self.on(Stream::Own, |state, queue| {
            let mut open = state.tables.iter_mut().filter_map(|table| table.pass.as_mut());
            open.try_for_each(|pass| pass.read_new_keys(queue))
        })
    }

    pub fn begin_scores(&self, buckets: &[usize]) -> Result<()> {
        self.on(Stream::Own, |state, queue| state.scores.begin(queue, buckets))
    }

    /// `scores` are the predictions and the labels.
    pub fn count_scores(&self, number: usize, scores: [DeviceArray; 2], gate: u64) -> Result<()> {
        let stream = Stream::Foreign(scores[0].stream);
        self.on(stream, |state, queue| state.scores.count(queue, number, scores, gate))
    }

    pub fn read_scores(&self, number: usize) -> Result<Vec<u64>> {
        self.on(Stream::Own, |state, queue| state.scores.read(queue, number))
    }
}

/// Graphs: see `step/cursor.rs`.
impl Cuda {
    /// The step must then go on that stream, which this orders after all earlier work.
    pub fn seek(
        &self,
        pass: &Records,
        tables: &[(Lookup<'_>, Option<u64>)],
        stream: usize,
    ) -> Result<bool> {
        self.on(Stream::Foreign(stream), |state, queue| state.seek(queue, pass, tables))
    }

    pub fn hash_launches(&self, hasher: &mut impl Hasher) {
        lock(&self.steps).0.hash_launches(hasher);
    }

    pub fn enter_cursor(&self, is_captured: bool) {
        let (state, lane) = &mut *lock(&self.steps);
        state.cursor.enter();
        lane.capture = is_captured.then(Capture::begin);
    }

    pub fn leave_cursor(&self) {
        let (state, lane) = &mut *lock(&self.steps);
        state.cursor.leave();
        lane.capture = None;
    }

    /// The step that was sought is on that stream, and pushes to these tables. Later work follows it.
    pub fn note_step(&self, pushed: impl Iterator<Item = usize>, stream: usize) -> Result<()> {
        self.on(Stream::Foreign(stream), |state, queue| {
            queue.context().note_work();
            state.cursor.note_step();
            for table in pushed {
                let pass = state.open_table(table)?;
                (pass.is_changed, pass.has_unread_keys) = (true, true);
            }
            Ok(())
        })
    }
}

/// Ranks. An array from another rank belongs to its own stream, which may reuse it as soon as it is
/// dropped. So that stream is ordered both before and after the work.
impl Cuda {
    /// The rows that other ranks have requested, each with zeros up to a multiple of four columns.
    pub fn pull_padded(&self, table: usize, lookup: Lookup<'_>, out: DeviceArray) -> Result<()> {
        let stream = Stream::Foreign(out.stream);
        self.on(stream, |state, queue| {
            state.pull(queue, table, lookup, true, OutputArray::Device(out))
        })
    }

    pub fn pool_fetched(
        &self,
        table: &Table,
        fetched: DeviceArray,
        lookup: Lookup<'_>,
        out: OutputArray<'_>,
    ) -> Result<()> {
        let stream = stream_of_output(&out);
        self.using(fetched, || {
            self.on(stream, |state, queue| state.pool_fetched(queue, table, fetched, lookup, out))
        })
    }

    pub fn sum_by_key(
        &self,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
        format: SumFormat,
        sums: DeviceArray,
    ) -> Result<Option<Refusal>> {
        let inputs = pushes.iter().flat_map(Push::inputs).chain([InputArray::Device(sums)]);
        let stream = stream_of_inputs(inputs);
        self.using(sums, || {
            self.on(stream, |state, queue| {
                state.sum_by_key(queue, table, pushes, scale, format, sums)
            })
        })
    }

    fn using<R>(&self, array: DeviceArray, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let join = || self.on(Stream::Foreign(array.stream), |_, _| Ok(()));
        join()?;
        let outcome = work();
        join().and(outcome)
    }
}
