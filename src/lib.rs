//! The core of boxps: a file feed, a sharded embedding table, and passes that train on both.
//!
//! The modules are declared in dependency order; each uses only those before it. Those that
//! only the bindings use are private, so that the compiler finds what is dead in them.

pub mod error;

pub mod threads;

pub mod buffer;

pub mod random;

pub mod simd;

pub mod ranks;

pub mod optimizer;

pub mod feed;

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
