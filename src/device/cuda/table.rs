//! One table's [`Device`] on a GPU.

use std::sync::Arc;

use super::Cuda;
use super::queue::Stream;
use super::resident::TableOnGpu;
use super::step::{Stage, stream_of_inputs, stream_of_output};
use crate::device::cpu::HostReducer;
use crate::device::{
    Device, InputArray, Lookup, OutputArray, Push, Reducer, Refusal, SparseFeatures, SumFormat,
};
use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::table::{PassRows, Step};

pub struct CudaTable {
    pub cuda: Arc<Cuda>,
    pub table: usize,
}

impl CudaTable {
    fn step(&self, pushes: &[Push<'_>], step: Step, stage: Stage) -> Result<Option<Refusal>> {
        let stream = stream_of_inputs(pushes.iter().flat_map(Push::inputs));
        self.cuda.on(stream, |state, queue| state.push(queue, self.table, pushes, step, stage))
    }
}

impl Device for CudaTable {
    fn begin_pass(
        &mut self,
        rows: &PassRows,
        features: SparseFeatures<'_>,
        cancel: &Cancel,
    ) -> Result<()> {
        rows.check_pin(features.pin_id())?;
        self.cuda.on(Stream::Own, |state, queue| {
            let staged = state.staged.take_table(self.table);
            let own = &mut state.tables[self.table];
            let pinned = rows.pinned();
            own.pass =
                Some(TableOnGpu::begin(queue, pinned, features, staged, own.unread_keys, cancel)?);
            Ok(())
        })
    }

    fn pull(&self, _: &PassRows, lookup: Lookup<'_>, out: OutputArray<'_>) -> Result<()> {
        let stream = stream_of_output(&out);
        self.cuda.on(stream, |state, queue| state.pull(queue, self.table, lookup, false, out))
    }

    fn check(&mut self, _: &PassRows, pushes: &[Push<'_>], step: Step) -> Result<Option<Refusal>> {
        self.step(pushes, step, Stage::Check)
    }

    fn push(
        &mut self,
        _: &mut PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>> {
        self.step(pushes, step, Stage::Update)
    }

    fn push_sums(
        &mut self,
        _: &mut PassRows,
        sums: &[(Lookup<'_>, InputArray<'_>)],
        format: SumFormat,
        step: Step,
    ) -> Result<Option<Refusal>> {
        let pushes: Vec<_> =
            sums.iter().map(|&(lookup, sums)| Push::of_gradient(lookup, sums)).collect();
        self.step(&pushes, step, Stage::UpdateFromSums(format.header()))
    }

    fn end_pass(&mut self, _: &mut PassRows) -> Result<()> {
        let (state, lane) = &mut *lock(&self.cuda.steps);
        let own = &mut state.tables[self.table];
        lane.capture = None;
        let outcome = own.pass.take().map_or(Ok(()), |pass| pass.end(lane, &self.cuda.background));
        own.grouping.end_pass();
        outcome
    }

    fn draws_admission(&self) -> bool {
        true
    }

    /// For ranks whose transport carries only host memory.
    fn reducer(&self) -> &dyn Reducer {
        &HostReducer
    }
}
