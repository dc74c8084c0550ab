//! NumPy arrays that the core's threads read in place, without the GIL.
#![allow(unsafe_code)]

use numpy::{Element, PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::runtime::buffer::Shared;

struct BorrowedArray<T: 'static> {
    values: &'static [T],
    /// Dropped without the GIL, it is released at the next call into Python.
    _owner: Py<PyArray1<T>>,
}

impl<T> AsRef<[T]> for BorrowedArray<T> {
    fn as_ref(&self) -> &[T] {
        self.values
    }
}

/// Only for arrays that nothing writes to: the package's own, or views of a user's data while the
/// user's call waits. A load that outlasts its call is given copies, by `snapshots.py`.
pub fn borrow<T: Element + Sync + 'static>(array: Bound<'_, PyArray1<T>>) -> PyResult<Shared<T>> {
    // SAFETY: nothing writes to such an array, and its owner is kept for as long as the slice, which
    // is only ever handed out for the life of the `BorrowedArray`.
    let values = unsafe { &*std::ptr::from_ref(array.as_slice()?) };
    Ok(Shared(Box::new(BorrowedArray { values, _owner: array.unbind() })))
}
