//! `Table`: rows by raw key.

use std::sync::Arc;

use numpy::{IntoPyArray, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::arrays::{optional_values, values};
use super::gil::interruptible;
use crate::error::Result;
use crate::table::{self, KeyGradients};

#[pyclass(module = "boxps._core", frozen)]
pub struct Table(pub Arc<table::Table>);

impl Table {
    fn core(&self) -> Result<&table::Table> {
        self.0.process().check().map(|()| &*self.0)
    }

    /// The size of the work on that many keys, for [`interruptible`].
    fn values_in(&self, keys: usize) -> usize {
        keys.saturating_mul(self.0.layout().pulled_width())
    }
}

#[pymethods]
impl Table {
    fn __len__(&self) -> PyResult<usize> {
        Ok(self.core()?.len() as usize)
    }

    #[getter]
    fn embedx_dim(&self) -> usize {
        self.0.layout().embedx_dim
    }

    #[getter]
    fn expand_embed_dim(&self) -> usize {
        self.0.layout().expand_dim
    }

    fn pull(
        &self,
        py: Python<'_>,
        keys: PyReadonlyArray1<'_, u64>,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let (table, keys, out) = (self.core()?, values(&keys)?, out.as_slice_mut()?);
        interruptible(py, out.len(), |cancel| table.pull(keys, out, cancel))
    }

    fn push(
        &self,
        py: Python<'_>,
        keys: PyReadonlyArray1<'_, u64>,
        grads: PyReadonlyArray2<'_, f32>,
        shows: Option<PyReadonlyArray1<'_, f64>>,
        clicks: Option<PyReadonlyArray1<'_, f64>>,
        slots: Option<PyReadonlyArray1<'_, u32>>,
    ) -> PyResult<()> {
        let (table, keys) = (self.core()?, values(&keys)?);
        let gradients = KeyGradients {
            values: values(&grads)?,
            shows: optional_values(&shows)?,
            clicks: optional_values(&clicks)?,
            slots: optional_values(&slots)?,
        };
        interruptible(py, self.values_in(keys.len()), |cancel| table.push(keys, gradients, cancel))
    }

    fn remove(&self, py: Python<'_>, keys: PyReadonlyArray1<'_, u64>) -> PyResult<u64> {
        let (table, keys) = (self.core()?, values(&keys)?);
        interruptible(py, self.values_in(keys.len()), |cancel| table.remove(keys, cancel))
    }

    fn fingerprint(&self, py: Python<'_>) -> PyResult<String> {
        let (table, size) = (self.core()?, self.values_in(self.__len__()?));
        let digest = interruptible(py, size, |cancel| table.fingerprint(cancel))?;
        Ok(format!("{digest:032x}"))
    }

    /// Columns by name. One of width 0 is left out.
    fn snapshot<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (table, size) = (self.core()?, self.values_in(self.__len__()?));
        let copy = interruptible(py, size, |cancel| table.snapshot(cancel))?;
        let ([embedx, expand], [embedx_state, expand_state]) = (copy.weights, copy.states);
        let columns = PyDict::new(py);
        columns.set_item("key", copy.keys.into_pyarray(py))?;
        columns.set_item("slot", copy.slots.into_pyarray(py))?;
        columns.set_item("show", copy.shows.into_pyarray(py))?;
        columns.set_item("click", copy.clicks.into_pyarray(py))?;
        columns.set_item("delta_score", copy.delta_scores.into_pyarray(py))?;
        columns.set_item("embed_w", copy.embed_w.into_pyarray(py))?;
        columns.set_item("has_embedx", copy.has_vector.into_pyarray(py))?;
        let layout = table.layout();
        let [embedx_part, expand_part] = layout.parts();
        for (name, values, width) in [
            ("embedx", embedx, layout.embedx_dim),
            ("expand", expand, layout.expand_dim),
            ("embed_state", copy.embed_state, layout.embed_state_len()),
            ("embedx_state", embedx_state, embedx_part.state_len()),
            ("expand_state", expand_state, expand_part.state_len()),
        ] {
            if let Some(rows) = values.len().checked_div(width) {
                columns.set_item(name, values.into_pyarray(py).reshape([rows, width])?)?;
            }
        }
        Ok(columns)
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let table = self.core()?;
        let stats = py.detach(|| table.stats());
        [
            ("keys", stats.keys),
            ("vectors", stats.vectors),
            ("reserved_rows", stats.reserved_rows),
            ("bytes", stats.bytes),
            ("skipped_pushes", stats.skipped_pushes),
        ]
        .into_py_dict(py)
    }
}
