//! What a row holds, and how a gradient changes it.

mod layout;
mod rules;
mod specialize;

pub use layout::{COUNTS, Head, Layout, MAX_WIDTH, Now, PULLED_SCALARS, Part, StateShape};
pub use rules::{Moments, Optimizer, Rule, Scale, Weights};
pub use specialize::RowKernel;
