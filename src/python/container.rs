//! The watch on a container's memory limit.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::runtime::container;

/// The fields of the package's `MemoryLimit`.
#[derive(FromPyObject)]
pub struct MemoryLimit {
    bytes: u64,
    usage: PathBuf,
    stat: PathBuf,
    cache_entries: Vec<String>,
}

#[pyfunction]
pub fn start_watching_memory(limits: Vec<MemoryLimit>) {
    let convert = |MemoryLimit { bytes, usage, stat, cache_entries }| container::MemoryLimit {
        bytes,
        usage,
        stat,
        cache_entries,
    };
    container::start_watching(limits.into_iter().map(convert).collect());
}

#[pyfunction]
pub fn stop_watching_memory() {
    container::stop_watching();
}
