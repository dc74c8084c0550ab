//! A slot's values as NumPy arrays, in both directions.

use numpy::{IntoPyArray, PyArray1, PyArrayMethods};
use pyo3::prelude::*;

use crate::input::{SlotData, Values};

#[derive(FromPyObject, IntoPyObject)]
enum PyValues<'py> {
    Ints(Bound<'py, PyArray1<u64>>),
    Floats(Bound<'py, PyArray1<f32>>),
    Text(Bound<'py, PyArray1<u8>>),
}

/// A pair of flat values and their offsets, which a dense slot does not have.
#[derive(FromPyObject, IntoPyObject)]
pub struct PySlotData<'py>(PyValues<'py>, Option<Bound<'py, PyArray1<i64>>>);

impl<'py> PySlotData<'py> {
    pub fn new(py: Python<'py>, SlotData { values, offsets }: SlotData) -> Self {
        let values = match values {
            Values::Ints(values) => PyValues::Ints(values.into_pyarray(py)),
            Values::Floats(values) => PyValues::Floats(values.into_pyarray(py)),
            Values::Text(bytes) => PyValues::Text(bytes.into_pyarray(py)),
        };
        Self(values, offsets.map(|offsets| offsets.into_pyarray(py)))
    }

    pub fn copy(&self) -> PyResult<SlotData> {
        let values = match &self.0 {
            PyValues::Ints(values) => Values::Ints(values.to_vec()?),
            PyValues::Floats(values) => Values::Floats(values.to_vec()?),
            PyValues::Text(bytes) => Values::Text(bytes.to_vec()?),
        };
        Ok(SlotData { values, offsets: self.1.as_ref().map(|ends| ends.to_vec()).transpose()? })
    }
}
