//! The core of boxps: a reader of input, a sharded embedding table, and passes that train on both.
//!
//! The modules are declared in dependency order; each uses only those before it. Those that
//! only the bindings use are private, so that the compiler finds what is dead in them.

pub mod error;

pub mod runtime;

pub mod random;

pub mod simd;

pub mod distributed;

pub mod optimizer;

pub mod input;

pub mod storage;

pub mod table;

pub mod saving;

pub mod device;

pub mod pass;

#[cfg(feature = "python")]
mod metrics;

#[cfg(feature = "python")]
mod model;

#[cfg(feature = "python")]
mod dump;

#[cfg(feature = "python")]
mod python;
