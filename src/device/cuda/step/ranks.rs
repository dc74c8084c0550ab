//! A GPU's part in a sharded pull and push, on a batch's distinct keys, numbered from 0.

use super::Located;
use super::occurrences::{BAD_SUM, StepBuffers};
use super::pull::{Columns, PullBuffers};
use super::sort::rounds_for;
use crate::device::cuda::CudaState;
use crate::device::cuda::params::{Source, THREADS, Verdict, WriteSums};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::resident::{HostKeys, KeyBuffers, RecordList};
use crate::device::cuda::scratch::ArenaLayout;
use crate::device::{DeviceArray, Lookup, OutputArray, Push, Refusal, SumFormat};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::table::{GRADIENT_BOUND, Table};

/// Its keys' numbers are yet to be uploaded.
fn alone(lookup: Lookup<'_>, keys: usize) -> Located<'_> {
    Located { lookup, source: Source::default(), records: RecordList::From(0), at_cursor: 0, keys }
}

impl CudaState {
    /// `fetched` has each key's row as a padded pull with counts gives it.
    pub(in crate::device::cuda) fn pool_fetched(
        &mut self,
        queue: &mut Queue<'_>,
        table: &Table,
        fetched: DeviceArray,
        lookup: Lookup<'_>,
        out: OutputArray<'_>,
    ) -> Result<()> {
        let mut arena = ArenaLayout::default();
        let keys = HostKeys::of_batch(&lookup);
        let room = KeyBuffers::new(&mut arena, &keys, false);
        let mut buffers = PullBuffers::new(&mut arena, alone(lookup, 0), &out);
        let scratch = self.scratch.fit(queue, &arena)?;
        let source =
            room.upload(queue, scratch, &keys, |key| key, table.pool(), &Cancel::default())?;
        buffers.set_source(Source { rows: fetched.address, ..source });
        let width = table.layout().pulled_width();
        let skipped = width - table.layout().columns(lookup.spec.has_counts);
        let columns = Columns { stride: width.next_multiple_of(4), skipped, width, flags: 0 };
        buffers.pull(queue, &mut self.selections, scratch, columns, out)
    }

    /// As [`crate::device::Reducer::sum_by_key`], and it waits to learn whether they can be sent.
    pub(in crate::device::cuda) fn sum_by_key(
        &mut self,
        queue: &mut Queue<'_>,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
        format: SumFormat,
        sums: DeviceArray,
    ) -> Result<Option<Refusal>> {
        let mut arena = ArenaLayout::default();
        let keys = HostKeys::of_batch(&pushes[0].lookup);
        let room = KeyBuffers::new(&mut arena, &keys, false);
        let located: Vec<_> =
            pushes.iter().map(|it| alone(it.lookup, it.lookup.key_count())).collect();
        let mut buffers = StepBuffers::new(&mut arena, table.layout(), pushes, &located, None);
        let scratch = self.scratch.fit(queue, &arena)?;
        let source =
            room.upload(queue, scratch, &keys, |key| key, table.pool(), &Cancel::default())?;
        buffers.set_source(source);
        buffers.upload(queue, &mut self.selections, scratch)?;

        let verdict = Verdict { status: self.status, gate: 0 };
        queue.fill(self.status, 0, size_of::<u64>())?;
        // A key that no push has keeps the slot id `NO_SLOT`.
        queue.fill(sums.address, u8::MAX, 4 * sums.len)?;
        buffers.check(queue, verdict, scale)?;
        let runs = buffers.runs(queue, verdict, rounds_for(sums.len / format.words()))?;
        let job = WriteSums {
            runs,
            sums: sums.address,
            fault: BAD_SUM,
            header: format.header() as u32,
            scale,
            limit: GRADIENT_BOUND,
            padding: 0,
        };
        queue.launch(job, runs.count as usize, THREADS)?;
        Ok(buffers.outcome(queue, self.status)?.err())
    }
}
