//! What `boxps doctor` says about GPUs.

use pyo3::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::device::cuda::{self, DriverInfo, GpuInfo};

/// A GPU's name, compute capability and bytes of memory.
type Gpu = (String, (i32, i32), usize);

/// The driver's CUDA version, and its GPUs.
#[pyfunction]
pub fn probe_cuda(py: Python<'_>) -> PyResult<(String, Vec<Gpu>)> {
    let DriverInfo { version, gpus } = py.detach(cuda::probe)?;
    let describe = |GpuInfo { name, capability, bytes }| (name, capability, bytes);
    Ok((version, gpus.into_iter().map(describe).collect()))
}

/// Names the kernels that this build has.
#[pyfunction]
pub fn ptx_hash() -> String {
    format!("{:016x}", xxh3_64(cuda::PTX.as_bytes()))
}
