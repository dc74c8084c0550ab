//! `Dump`: a file of variables as text.

use std::path::PathBuf;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::arrays::values;
use super::gil::interruptible;
use super::pass::batch::Batch;
use super::pass::wrapper::BoxWrapper;
use crate::dump::{self, Field, Numbers, Sampling};

#[derive(FromPyObject)]
enum Array<'py> {
    Floats(PyReadonlyArray1<'py, f64>),
    Unsigned(PyReadonlyArray1<'py, u64>),
    Signed(PyReadonlyArray1<'py, i64>),
}

impl Array<'_> {
    fn numbers(&self) -> PyResult<Numbers<'_>> {
        match self {
            Self::Floats(array) => values(array).map(Numbers::Floats),
            Self::Unsigned(array) => values(array).map(Numbers::Unsigned),
            Self::Signed(array) => values(array).map(Numbers::Signed),
        }
    }
}

/// The fields of the package's `Field`.
#[derive(FromPyObject)]
struct PyField<'py> {
    name: String,
    values: Array<'py>,
    offsets: PyReadonlyArray1<'py, i64>,
}

#[pyclass(module = "boxps._core")]
pub struct Dump(dump::Dump);

#[pymethods]
impl Dump {
    /// Without an interval, every record is written. Without a seed, records are sampled by id.
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        interval: Option<u64>,
        seed: Option<u64>,
    ) -> PyResult<Self> {
        let sampling = match (interval, seed) {
            (None, _) => Sampling::All,
            (Some(interval), None) => Sampling::ById(interval),
            (Some(interval), Some(seed)) => Sampling::AtRandom { interval, seed },
        };
        Ok(Self(py.detach(|| dump::Dump::create(path, sampling))?))
    }

    fn write_fields(
        &mut self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        batch: &Batch,
        fields: Vec<PyField<'_>>,
    ) -> PyResult<()> {
        let pool = wrapper.core()?.table().pool();
        let fields = fields.iter().map(|PyField { name, values: array, offsets }| {
            Ok(Field { name, numbers: array.numbers()?, offsets: values(offsets)? })
        });
        let fields = fields.collect::<PyResult<Vec<_>>>()?;
        let size = fields.iter().map(|field| field.numbers.len()).sum();
        interruptible(py, size, |cancel| self.0.write_fields(&batch.0, &fields, pool, cancel))
    }

    fn write_parameter(
        &mut self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        batch: u64,
        name: &str,
        array: Array<'_>,
    ) -> PyResult<()> {
        let pool = wrapper.core()?.table().pool();
        let numbers = array.numbers()?;
        let write = |cancel: &_| self.0.write_parameter(batch, name, numbers, pool, cancel);
        interruptible(py, numbers.len(), write)
    }
}
