//! Divides the reading among ranks, so that together they read the passes that one process would.
//!
//! Each rank parses its own files, or its own [`sections`] of a large file. [`chunk_order`] lets all
//! ranks agree on where a pass ends, and [`redistribute`] then balances its records among them.

pub mod chunk_order;
pub mod redistribute;
pub mod sections;
