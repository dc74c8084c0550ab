//! What `boxps doctor` says about GPUs.

use pyo3::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::device::cuda::{self, DriverInfo, GpuInfo};

#[pyclass(module = "boxps._core", frozen, get_all)]
#[derive(Clone)]
pub struct Gpu {
    name: String,
    /// With `minor`, its compute capability.
    major: i32,
    minor: i32,
    bytes: usize,
}

#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct Driver {
    /// The latest version of CUDA that it supports.
    version: String,
    gpus: Vec<Gpu>,
}

#[pyfunction]
pub fn probe_cuda(py: Python<'_>) -> PyResult<Driver> {
    let DriverInfo { version, gpus } = py.detach(cuda::probe)?;
    let describe =
        |GpuInfo { name, capability: (major, minor), bytes }| Gpu { name, major, minor, bytes };
    Ok(Driver { version, gpus: gpus.into_iter().map(describe).collect() })
}

/// Names the kernels that this build has.
#[pyfunction]
pub fn ptx_hash() -> String {
    format!("{:016x}", xxh3_64(cuda::PTX.as_bytes()))
}
