//! The core of boxps: a file feed, a sharded embedding table, and passes that train on both.
//!
//! The modules are declared in dependency order; each uses only those before it.

pub mod error;

pub mod threads;

pub mod buffer;

pub mod random;

pub mod ranks;

pub mod simd;

pub mod optimizer;

pub mod feed;

pub mod storage;

pub mod table;

pub mod saving;

pub mod device;

pub mod pass;

pub mod metrics;

pub mod model;

pub mod dump;

#[cfg(feature = "python")]
mod python;
