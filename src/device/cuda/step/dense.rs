//! Gathers a batch's dense slots.

use super::no_pass;
use crate::device::cuda::CudaState;
use crate::device::cuda::params::{DenseSource, GatherDense, THREADS};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::ArenaLayout;
use crate::device::{BatchPlace, DenseArrays};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::input::Records;

impl CudaState {
    pub(in crate::device::cuda) fn gather_dense(
        &mut self,
        queue: &mut Queue<'_>,
        pass: &Records,
        batch: (RecordIndices<'_>, Option<BatchPlace<'_>>),
        out: DenseArrays,
    ) -> Result<()> {
        let dense = self.dense.as_mut().ok_or_else(no_pass)?;
        let widths = pass.schema.widths();
        let mut job = GatherDense {
            cursor: self.cursor.advance(batch.1)?,
            floats: out.floats,
            ints: out.ints,
            records: batch.0.len() as u32,
            float_width: widths.dense_floats as u32,
            int_width: widths.dense_ints as u32,
            tables: self.tables.len() as u32,
            ..GatherDense::default()
        };
        let mut threads = batch.0.len() * (widths.dense_floats + widths.dense_ints);
        if job.cursor == 0 {
            let (source, list) = dense.locate(queue, pass, batch, self.order.as_ref())?;
            let mut arena = ArenaLayout::default();
            let room = list.room(&mut arena);
            let scratch = self.scratch.fit(queue, &arena)?;
            let (records, first) = list.upload(queue, room.within(scratch))?;
            job.source = DenseSource { records, first_record: first.into(), ..source };
        } else {
            threads = threads.max(self.tables.len());
        }
        queue.launch(job, threads, THREADS)
    }
}
