//! The rules for keys and their owners, on whole arrays.

use std::num::NonZeroU32;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::error::Error;
use crate::input::KeySpace;
use crate::python::arrays::values;
use crate::python::gil::interruptible;
use crate::table::owner;

/// Hashes the cells of an Arrow large-binary array, given its two buffers.
#[pyfunction]
pub fn hash_texts<'py>(
    py: Python<'py>,
    key_space: &str,
    offsets: PyReadonlyArray1<'_, i64>,
    data: PyReadonlyArray1<'_, u8>,
) -> PyResult<Bound<'py, PyArray1<u64>>> {
    let space = KeySpace::new(key_space);
    let offsets = values(&offsets)?;
    let data = values(&data)?;
    let keys = interruptible(py, offsets.len(), |cancel| {
        let mut keys = Vec::with_capacity(offsets.len());
        for bounds in offsets.windows(2) {
            cancel.check()?;
            let cell = data.get(bounds[0] as usize..bounds[1] as usize);
            let cell = cell.ok_or_else(|| Error::Argument("an offset is out of range".into()))?;
            keys.push(space.key(cell));
        }
        Ok(keys)
    })?;
    Ok(keys.into_pyarray(py))
}

/// The task that each key belongs to.
#[pyfunction]
pub fn owners<'py>(
    py: Python<'py>,
    keys: PyReadonlyArray1<'_, u64>,
    tasks: NonZeroU32,
) -> PyResult<Bound<'py, PyArray1<u32>>> {
    let keys = values(&keys)?;
    let owners: Vec<_> = py.detach(|| keys.iter().map(|&key| owner(key, tasks)).collect());
    Ok(owners.into_pyarray(py))
}
