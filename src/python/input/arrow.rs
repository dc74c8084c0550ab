//! A batch of Arrow columns, which the package passes as NumPy arrays.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::input::{Array, SourceBatch, SourceColumn};
use crate::python::borrowed::borrow;

type Of<'py, T> = Bound<'py, PyArray1<T>>;

/// The forms that the package gives an Arrow array, told apart by the names of their fields.
#[derive(FromPyObject)]
enum PyValues<'py> {
    Texts {
        offsets: Of<'py, i32>,
        data: Of<'py, u8>,
    },
    Floats {
        floats: Of<'py, f64>,
        exact_below: f64,
    },
    Integers {
        bits: Of<'py, u64>,
        is_signed: bool,
        is_null: Of<'py, bool>,
    },
    /// Its entries have one of these forms.
    Dictionary {
        indices: Of<'py, u32>,
        entries: Bound<'py, PyAny>,
    },
}

#[derive(FromPyObject)]
struct PyColumn<'py> {
    values: PyValues<'py>,
    list_offsets: Option<Of<'py, i64>>,
}

#[derive(FromPyObject)]
pub struct PyBatch<'py> {
    rows: usize,
    columns: Vec<PyColumn<'py>>,
}

fn take_array(values: PyValues<'_>) -> PyResult<Array> {
    Ok(match values {
        PyValues::Texts { offsets, data } => {
            Array::Text { offsets: borrow(offsets)?, bytes: borrow(data)? }
        }
        PyValues::Floats { floats, exact_below } => {
            Array::Floats { values: borrow(floats)?, exact_below }
        }
        PyValues::Integers { bits, is_signed, is_null } => {
            Array::Integers { bits: borrow(bits)?, is_signed, is_null: borrow(is_null)? }
        }
        PyValues::Dictionary { indices, entries } => {
            Array::dictionary(take_array(entries.extract()?)?, borrow(indices)?)
        }
    })
}

pub fn take_batch(PyBatch { rows, columns }: PyBatch<'_>) -> PyResult<SourceBatch> {
    let take = |PyColumn { values, list_offsets }: PyColumn<'_>| {
        let lists = list_offsets.map(|offsets| offsets.to_vec()).transpose()?;
        Ok(SourceColumn { array: take_array(values)?, lists })
    };
    Ok(SourceBatch::new(rows, columns.into_iter().map(take).collect::<PyResult<_>>()?))
}
