//! The all-to-all that brings a batch's rows from their owners.

use std::sync::{Arc, Weak};

use super::link::{array_of, per_rank};
use super::plan::FetchedRows;
use super::{ExchangePlan, Link};
use crate::device::cuda::Cuda;
use crate::device::{BatchCache, Device, Lookup, OutputArray, PullSpec};
use crate::distributed::{GpuWords, Op};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::pass::Pass;
use crate::runtime::buffer::Shared;
use crate::runtime::lock;
use crate::table::{PassRows, Table};

/// The row of each of a batch's distinct keys.
pub enum Fetched {
    OnHost(Shared<u32>),
    /// A batch that outlives its wrapper must not keep the GPU open.
    OnGpu(GpuWords, Weak<Cuda>),
}

impl Fetched {
    pub fn pool(
        &self,
        device: &dyn Device,
        table: &Table,
        lookup: Lookup<'_>,
        out: OutputArray<'_>,
    ) -> Result<()> {
        match self {
            Self::OnHost(rows) => {
                device.reducer().pool(table, bytemuck::cast_slice(rows), lookup, out)
            }
            Self::OnGpu(rows, gpu) => {
                let gpu = gpu.upgrade().ok_or_else(crate::pass::pass_has_ended)?;
                gpu.pool_fetched(table, array_of(rows), lookup, out)
            }
        }
    }
}

/// The rows of the batch's distinct keys. They are fetched again only after a push; `pushes` is the
/// number of those in the pass so far.
pub fn fetch_rows(
    pass: &Pass,
    device: &dyn Device,
    rows: &PassRows,
    link: Link<'_>,
    plan: &ExchangePlan,
    PullSpec { table, is_training, .. }: PullSpec<'_>,
    pushes: u64,
) -> Result<Arc<Fetched>> {
    let mut fetched = lock(&plan.fetched);
    let has_initial_vectors = is_training && rows.table().config().eager_vectors;
    let is_current = |fetched: &&FetchedRows| {
        fetched.pushes == pushes && fetched.has_initial_vectors == has_initial_vectors
    };
    if let Some(fetched) = fetched.as_ref().filter(is_current) {
        return Ok(Arc::clone(&fetched.rows));
    }
    let width = rows.table().layout().pulled_width();
    let cache = BatchCache::default();
    let keys = RecordIndices::Listed(&plan.send_indices);
    let spec = PullSpec { is_training, ..PullSpec::ALL };
    let lookup = Lookup::new(pass.device_features(table), keys, spec, &cache)?;
    let received = Arc::new(match link.gpus {
        Some((gpu, transport)) => {
            // So that the rows can be read 16 bytes at a time where they arrive.
            let width = width.next_multiple_of(4);
            let words = transport.allocate(keys.len() * width)?;
            if !keys.is_empty() {
                gpu.pull_padded(table, lookup, array_of(&words))?;
            }
            let [send, recv] = [&plan.send_counts, &plan.recv_counts].map(|it| per_rank(it, width));
            let words = transport.all_to_all(&Op::PULL.to_string(), &words, &send, &recv)?;
            Fetched::OnGpu(words, Arc::downgrade(gpu))
        }
        None => {
            let mut words = vec![0; keys.len() * width];
            if !keys.is_empty() {
                device.pull(
                    rows,
                    lookup,
                    OutputArray::Host(bytemuck::cast_slice_mut(&mut words)),
                )?;
            }
            let [send, recv] = [&plan.send_counts, &plan.recv_counts].map(|it| per_rank(it, width));
            Fetched::OnHost(link.ranks.all_to_all(Op::PULL, words, &send, &recv)?)
        }
    });
    *fetched = Some(FetchedRows { pushes, has_initial_vectors, rows: Arc::clone(&received) });
    Ok(received)
}

impl ExchangePlan {
    /// What [`fetch_rows`] last gave, without calling the other ranks.
    pub fn fetched_rows(&self) -> Option<Arc<Fetched>> {
        lock(&self.fetched).as_ref().map(|fetched| Arc::clone(&fetched.rows))
    }
}
