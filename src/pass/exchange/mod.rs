//! Pull and push on a table that is sharded over ranks.
//!
//! The ranks exchange keys once for a pass (`routing`), and indices of those keys once for many
//! batches (`plan`). A step then sends only each distinct key's row, and its summed gradient.

mod link;
mod plan;
mod pull;
mod push;
mod routing;

pub(super) use link::Link;
pub(super) use plan::{ExchangePlan, plan_exchanges};
pub(super) use pull::fetch_rows;
pub(super) use push::{ReceivedSums, ShardedPush};
pub(super) use routing::Routing;
