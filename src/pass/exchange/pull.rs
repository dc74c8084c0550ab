//! The all-to-all that brings a batch's rows from their owners.

use std::sync::Arc;

use super::ExchangePlan;
use super::plan::FetchedRows;
use crate::device::{BatchCache, Device, Lookup, OutputArray, PullSpec};
use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::pass::Pass;
use crate::runtime::buffer::Shared;
use crate::runtime::lock;
use crate::table::PassRows;

/// The rows of the batch's distinct keys. They are fetched again only after a push; `pushes` is the
/// number of those in the pass so far.
pub fn fetch_rows(
    pass: &Pass,
    device: &dyn Device,
    rows: &PassRows,
    ranks: &Ranks,
    plan: &ExchangePlan,
    PullSpec { table, is_training, .. }: PullSpec<'_>,
    pushes: u64,
) -> Result<Arc<Shared<u32>>> {
    let mut fetched = lock(&plan.fetched);
    let has_initial_vectors = is_training && rows.table().config().eager_vectors;
    let is_current = |fetched: &&FetchedRows| {
        fetched.pushes == pushes && fetched.has_initial_vectors == has_initial_vectors
    };
    if let Some(fetched) = fetched.as_ref().filter(is_current) {
        return Ok(Arc::clone(&fetched.rows));
    }
    let width = rows.table().layout().pulled_width();
    let mut words = vec![0; plan.send_indices.len() * width];
    if !plan.send_indices.is_empty() {
        let cache = BatchCache::default();
        let keys = RecordIndices::Listed(&plan.send_indices);
        let spec = PullSpec { is_training, ..PullSpec::ALL };
        let lookup = Lookup::new(pass.device_features(table), keys, spec, &cache)?;
        device.pull(rows, lookup, OutputArray::Host(bytemuck::cast_slice_mut(&mut words)))?;
    }
    let [send_words, recv_words] = [&plan.send_counts, &plan.recv_counts]
        .map(|counts| counts.iter().map(|keys| keys * width).collect::<Vec<_>>());
    let received = Arc::new(ranks.all_to_all(Op::PULL, words, &send_words, &recv_words)?);
    *fetched = Some(FetchedRows { pushes, has_initial_vectors, rows: Arc::clone(&received) });
    Ok(received)
}

impl ExchangePlan {
    /// What [`fetch_rows`] last gave, without calling the other ranks.
    pub fn fetched_rows(&self) -> Option<Arc<Shared<u32>>> {
        lock(&self.fetched).as_ref().map(|fetched| Arc::clone(&fetched.rows))
    }
}
