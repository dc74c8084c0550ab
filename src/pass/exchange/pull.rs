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
    pushes: u64,
) -> Result<Arc<Shared<u32>>> {
    let mut fetched = lock(&plan.fetched);
    if let Some(fetched) = fetched.as_ref().filter(|fetched| fetched.pushes == pushes) {
        return Ok(Arc::clone(&fetched.rows));
    }
    let width = rows.table().layout().pulled_width();
    let mut words = vec![0; plan.send_indices.len() * width];
    if !plan.send_indices.is_empty() {
        let cache = BatchCache::default();
        let keys = RecordIndices::Listed(&plan.send_indices);
        let lookup = Lookup::new(pass.device_features(), keys, PullSpec::ALL, &cache)?;
        device.pull(rows, lookup, OutputArray::Host(bytemuck::cast_slice_mut(&mut words)))?;
    }
    let [send_words, recv_words] = [&plan.send_counts, &plan.recv_counts]
        .map(|counts| counts.iter().map(|keys| keys * width).collect::<Vec<_>>());
    let received = Arc::new(ranks.all_to_all(Op::PULL, words, &send_words, &recv_words)?);
    *fetched = Some(FetchedRows { pushes, rows: Arc::clone(&received) });
    Ok(received)
}
