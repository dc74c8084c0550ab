//! The checks that `cargo test` runs on seeded bytes, for libFuzzer to run on its own.

#[path = "../../tests/harness/mod.rs"]
pub mod harness;
#[path = "../../tests/support/mod.rs"]
mod support;
