//! The sparse optimizers: how a gradient changes a row's weights and their state.

mod rules;

pub use rules::{Moments, Optimizer, Rule, Scale, StateShape, Weights};

pub use crate::table::{COUNTS, Head, Layout, MAX_WIDTH, PULLED_SCALARS};
