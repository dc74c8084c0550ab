//! Streaming metrics of predicted click probabilities. Two of a kind can be merged.

mod clicks;
mod filter;
#[cfg(test)]
mod tests;
mod users;

pub use clicks::{ClickMetrics, log_loss};
pub use filter::{CmatchRanks, Filter, Mask, Sample, Variables, check_labels};
pub use users::UserAuc;

use crate::error::Error;

fn bad_state() -> Error {
    Error::Argument("this is not the state of a metric of the same kind".into())
}
