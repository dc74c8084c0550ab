//! The sparse optimizers: how a gradient changes a row's weights and their state.

mod rules;

pub use rules::{Moments, Optimizer, Rule, Scale, StateShape, Weights};
