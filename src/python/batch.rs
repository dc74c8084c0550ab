//! `Batch`, and the iterator that yields them.

use bytemuck::Pod;
use numpy::{Element, IntoPyArray, PyArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::feed::{Column, Place};
use crate::pass;

#[pyclass(module = "boxps._core")]
pub struct Batches(pub pass::Batches);

#[pymethods]
impl Batches {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self) -> PyResult<Option<Batch>> {
        Ok(self.0.next().transpose()?.map(Batch))
    }
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Batch(pub pass::Batch);

impl Batch {
    fn dense<'py, T: Element + Pod>(
        &self,
        py: Python<'py>,
        column: &Column<T>,
        cells: &std::ops::Range<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let values = py.detach(|| column.gather(&self.0.records(), cells.clone()));
        Ok(values.into_pyarray(py).reshape([self.0.len(), cells.len()])?.into_any())
    }

    fn ragged<'py, T: Element + Pod>(
        &self,
        py: Python<'py>,
        column: &Column<T>,
        cell: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let records = self.0.records();
        let (values, offsets) = py.detach(|| {
            (column.gather(&records, cell..cell + 1), column.gather_offsets(&records, cell))
        });
        (values.into_pyarray(py), offsets.into_pyarray(py)).into_bound_py_any(py)
    }
}

#[pymethods]
impl Batch {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    /// The used slots, in declared order.
    fn names(&self) -> PyResult<Vec<String>> {
        let pass = self.0.pass()?;
        let used = pass.records.schema.slots().iter().filter(|slot| slot.used);
        Ok(used.map(|slot| slot.name.clone()).collect())
    }

    /// A copy of one slot: a matrix if it is dense, else its values and offsets.
    fn column<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        let pass = self.0.pass()?;
        let records = &pass.records;
        match records.schema.place(name) {
            Place::Keys(cell) => self.ragged(py, &records.keys, *cell),
            Place::Floats(cell) => self.ragged(py, &records.floats, *cell),
            Place::DenseInts(cells) => self.dense(py, &records.dense_ints, cells),
            Place::DenseFloats(cells) => self.dense(py, &records.dense_floats, cells),
            Place::Unused => Err(PyKeyError::new_err(format!(
                "'{name}' is not a used slot; those are: {}",
                self.names()?.join(", ")
            ))),
        }
    }
}
