//! The hot loops. A pull is `gather`. A push is `gradient_check`, `group`, `reduce` and `update`.

pub mod bins;
pub mod gather;
pub mod gradient_check;
pub mod group;
pub mod reduce;
mod specialize;
pub mod update;
pub mod vectors;
