//! The hot loops. A pull is `gather`. A push is `gradient_check`, `group`, `reduce` and `update`.
//! The built-in models go `by_slot` instead, where they can.

pub mod bins;
pub mod by_slot;
pub mod gather;
pub mod gradient_check;
pub mod group;
mod numbering;
pub mod reduce;
mod specialize;
pub mod update;
pub mod vectors;
