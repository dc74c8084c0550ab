//! The core of boxps: a reader of input, a sharded embedding table, and passes that train on both.
//!
//! The modules are declared in dependency order; each uses only those before it. Those that
//! only the bindings use are private, so that the compiler finds what is dead in them. Their
//! unit tests need no Python.

pub mod error;

pub mod indices;

pub mod random;

pub mod simd;

pub mod runtime;

pub mod distributed;

pub mod optimizer;

pub mod input;

pub mod storage;

pub mod table;

pub mod saving;

pub mod device;

pub mod pass;

#[cfg(any(feature = "python", test))]
#[cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]
mod metrics;

#[cfg(any(feature = "python", test))]
#[cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]
mod model;

#[cfg(any(feature = "python", test))]
#[cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]
mod dump;

#[cfg(feature = "python")]
mod python;
