//! A batch of Arrow columns, which the package passes as NumPy arrays.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::borrowed::borrow;
use crate::input::{Array, SourceBatch, SourceColumn};

type Of<'py, T> = Bound<'py, PyArray1<T>>;

/// The forms that `sources.arrays` gives an Arrow array.
#[derive(FromPyObject)]
pub enum PyValues<'py> {
    Text(Of<'py, i32>, Of<'py, u8>),
    Floats(Of<'py, f64>, f64),
    Integers(Of<'py, u64>, bool, Of<'py, bool>),
    /// The indices, and one of these forms.
    Dictionary(Of<'py, u32>, Bound<'py, PyTuple>),
}

type PyBatch<'py> = (usize, Vec<(PyValues<'py>, Option<Of<'py, i64>>)>);

fn take_array(values: PyValues<'_>) -> PyResult<Array> {
    Ok(match values {
        PyValues::Text(offsets, bytes) => {
            Array::Text { offsets: borrow(offsets)?, bytes: borrow(bytes)? }
        }
        PyValues::Floats(values, exact_below) => {
            Array::Floats { values: borrow(values)?, exact_below }
        }
        PyValues::Integers(bits, is_signed, is_null) => {
            Array::Integers { bits: borrow(bits)?, is_signed, is_null: borrow(is_null)? }
        }
        PyValues::Dictionary(indices, values) => {
            Array::dictionary(take_array(values.extract()?)?, borrow(indices)?)
        }
    })
}

pub fn take_batch((rows, columns): PyBatch<'_>) -> PyResult<SourceBatch> {
    let take = |(values, lists): (PyValues<'_>, Option<Of<'_, i64>>)| {
        let lists = lists.map(|lists| lists.to_vec()).transpose()?;
        Ok(SourceColumn { array: take_array(values)?, lists })
    };
    Ok(SourceBatch::new(rows, columns.into_iter().map(take).collect::<PyResult<_>>()?))
}
