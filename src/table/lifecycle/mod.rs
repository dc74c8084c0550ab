//! What happens to rows between passes: ageing and eviction, and their way to and from records.

pub mod ageing;
pub mod changes;
pub mod journal;
pub mod marks;
pub mod outlook;
pub mod record;
pub mod scan;
mod snapshot;
