//! NumPy arrays in and out.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Weak};

use numpy::ndarray::{ArrayView3, Dimension};
use numpy::{Element, PyArray3, PyReadonlyArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::Result;
use crate::runtime::buffer::Buffer;

/// A training loop holds one result while it asks for the next; two pulls a step need a few more.
const SPARES: usize = 4;

/// The values of a C-contiguous array. The Python layer converts any other.
pub fn values<'a, T: Element, D: Dimension>(
    array: &'a PyReadonlyArray<'_, T, D>,
) -> PyResult<&'a [T]> {
    let values = array.as_slice().ok().filter(|_| array.is_c_contiguous());
    values.ok_or_else(|| PyValueError::new_err("the array must be aligned and C-contiguous"))
}

pub fn optional_values<'a, T: Element, D: Dimension>(
    array: &'a Option<PyReadonlyArray<'_, T, D>>,
) -> PyResult<Option<&'a [T]>> {
    array.as_ref().map(values).transpose()
}

type Spares = Mutex<Vec<Buffer<f32>>>;

/// Memory for the results of pulls. Touching fresh memory costs more than a pull, so a buffer
/// comes back here when the last array that uses it is gone, and not before.
#[derive(Default)]
pub struct Outputs(Arc<Spares>);

/// The `base` of a result.
#[pyclass(module = "boxps._core", frozen)]
struct Lease {
    buffer: Buffer<f32>,
    home: Weak<Spares>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Never waits, since in a forked child the lock may be held for ever.
        if let Some(home) = self.home.upgrade()
            && let Ok(mut spares) = home.try_lock()
            && spares.len() < SPARES
        {
            spares.push(std::mem::take(&mut self.buffer));
        }
    }
}

impl Outputs {
    /// An array that `fill` writes, in full and without the GIL.
    pub fn filled<'py>(
        &self,
        py: Python<'py>,
        shape: [usize; 3],
        fill: impl FnOnce(&mut [f32]) -> Result<()> + Send,
    ) -> PyResult<Bound<'py, PyArray3<f32>>> {
        let len = shape.iter().product();
        let mut buffer = self.take(len);
        let start = py.detach(|| {
            buffer.grow(len.max(1).saturating_sub(buffer.len()))?;
            fill(&mut buffer[..len]).map(|()| buffer.as_mut_ptr().expose_provenance())
        })?;
        let lease = Bound::new(py, Lease { buffer, home: Arc::downgrade(&self.0) })?;
        // SAFETY: the buffer has `len` values, and the lease, which the array keeps alive, neither
        // moves nor touches them.
        Ok(unsafe {
            let view = ArrayView3::from_shape_ptr(shape, std::ptr::with_exposed_provenance(start));
            PyArray3::borrow_from_array(&view, lease.into_any())
        })
    }

    /// The largest spare that is not far too large: a small result may be kept for a long time.
    fn take(&self, len: usize) -> Buffer<f32> {
        let Ok(mut spares) = self.0.try_lock() else { return Buffer::default() };
        let fitting = (0..spares.len()).filter(|&position| spares[position].len() / 2 <= len);
        match fitting.max_by_key(|&position| spares[position].len()) {
            Some(position) => spares.remove(position),
            None if spares.len() == SPARES => {
                spares.remove(0);
                Buffer::default()
            }
            None => Buffer::default(),
        }
    }

    pub fn clear(&self) {
        if let Ok(mut spares) = self.0.try_lock() {
            spares.clear();
        }
    }
}
