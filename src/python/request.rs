//! `RequestParser` and `Request`: the records of one call to a server, as a model's inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use numpy::{
    IntoPyArray, PyArray1, PyArray3, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::arrays::{Outputs, values};
use super::input::arrow::{PyBatch, take_batch};
use super::input::settings::Settings;
use super::pass::survey::to_json;
use crate::input::{self, JsonLayout};
use crate::model::{self, PulledSlots, keys_to_pull};

type Flat<'py, T> = Bound<'py, PyArray1<T>>;

#[pyclass(module = "boxps._core", frozen)]
pub struct RequestParser {
    core: Arc<input::RequestParser>,
    outputs: Arc<Outputs>,
}

#[pymethods]
impl RequestParser {
    #[new]
    fn new(settings: Settings, lists: Vec<String>, has_padding: bool) -> PyResult<Self> {
        let core = Arc::new(input::RequestParser::new(&settings.try_into()?, &lists, has_padding)?);
        Ok(Self { core, outputs: Arc::default() })
    }

    fn parse_json(&self, py: Python<'_>, body: &[u8], max_records: usize) -> PyResult<Request> {
        let (core, layout) = py.detach(|| self.core.parse_json(body, max_records))?;
        Ok(Request { core, layout, outputs: Arc::clone(&self.outputs) })
    }

    fn parse_batches(
        &self,
        py: Python<'_>,
        batches: Vec<PyBatch<'_>>,
        origin: &str,
    ) -> PyResult<Request> {
        let batches = batches.into_iter().map(take_batch).collect::<PyResult<Vec<_>>>()?;
        let core = py.detach(|| self.core.parse_batches(&batches, origin))?;
        Ok(Request { core, layout: JsonLayout::Rows, outputs: Arc::clone(&self.outputs) })
    }
}

/// A method's `rows` are those that were pulled for `keys(table)`.
#[pyclass(module = "boxps._core", frozen)]
pub struct Request {
    core: input::Request,
    layout: JsonLayout,
    outputs: Arc<Outputs>,
}

impl Request {
    fn pulled<'a>(
        &'a self,
        table: &str,
        rows: &'a PyReadonlyArray2<'_, f32>,
    ) -> PyResult<PulledSlots<'a>> {
        Ok(PulledSlots::new(&self.core, table, values(rows)?, rows.shape()[1])?)
    }
}

#[pyclass(module = "boxps._core", frozen)]
pub struct RecentKeys(model::RecentKeys);

#[pymethods]
impl RecentKeys {
    #[new]
    fn new() -> Self {
        Self(model::RecentKeys::default())
    }

    /// `rows` are those of each table.
    fn add(
        &self,
        request: &Request,
        rows: BTreeMap<String, PyReadonlyArray2<'_, f32>>,
    ) -> PyResult<()> {
        let chosen = self.0.choose(request.core.len());
        for (table, rows) in rows.iter().filter(|_| !chosen.is_empty()) {
            self.0.add(&request.pulled(table, rows)?, &chosen);
        }
        Ok(())
    }

    /// Each slot's name and counts, as JSON. `None` if no record has come since the call before.
    fn counts(&self, py: Python<'_>) -> PyResult<Option<String>> {
        py.detach(|| self.0.counts().map(|counts| to_json(&counts)).transpose())
    }
}

#[pymethods]
impl Request {
    fn __len__(&self) -> usize {
        self.core.len()
    }

    fn padded_size(&self) -> usize {
        self.core.padded_size()
    }

    fn slice(&self, py: Python<'_>, start: usize, end: usize) -> PyResult<Self> {
        let core = py.detach(|| self.core.slice(start..end))?;
        Ok(Self { core, layout: self.layout, outputs: Arc::clone(&self.outputs) })
    }

    fn keys<'py>(&self, py: Python<'py>, table: &str) -> Flat<'py, u64> {
        keys_to_pull(&self.core, table).into_pyarray(py)
    }

    /// Two numbers for each slot of the table: its keys, and those that are unknown.
    fn count_unknown<'py>(
        &self,
        table: &str,
        rows: PyReadonlyArray2<'py, f32>,
    ) -> PyResult<Flat<'py, u64>> {
        let counts: Vec<_> = self.pulled(table, &rows)?.count_unknown().flatten().collect();
        Ok(counts.into_pyarray(rows.py()))
    }

    fn pooled<'py>(
        &self,
        table: &str,
        rows: PyReadonlyArray2<'py, f32>,
        slots: Vec<String>,
        has_counts: bool,
    ) -> PyResult<Bound<'py, PyArray3<f32>>> {
        let pulled = self.pulled(table, &rows)?;
        let shape = [self.core.len(), slots.len(), pulled.columns(has_counts)];
        self.outputs.filled(rows.py(), shape, |out| pulled.pool(&slots, has_counts, out))
    }

    fn unpooled<'py>(
        &self,
        table: &str,
        rows: PyReadonlyArray2<'py, f32>,
        slot: &str,
        has_counts: bool,
    ) -> PyResult<Flat<'py, f32>> {
        let (py, pulled) = (rows.py(), self.pulled(table, &rows)?);
        Ok(py.detach(|| pulled.unpooled(slot, has_counts))?.into_pyarray(py))
    }

    fn lengths<'py>(
        &self,
        table: &str,
        rows: PyReadonlyArray2<'py, f32>,
        slots: Vec<String>,
    ) -> PyResult<Flat<'py, i64>> {
        Ok(self.pulled(table, &rows)?.lengths(&slots)?.into_pyarray(rows.py()))
    }

    fn dense_floats<'py>(&self, py: Python<'py>, slots: Vec<String>) -> PyResult<Flat<'py, f32>> {
        Ok(self.core.dense_floats(&slots)?.into_pyarray(py))
    }

    fn dense_ints<'py>(&self, py: Python<'py>, slots: Vec<String>) -> PyResult<Flat<'py, u64>> {
        Ok(self.core.dense_ints(&slots)?.into_pyarray(py))
    }

    /// The body of the reply to a JSON request.
    fn reply<'py>(
        &self,
        predictions: PyReadonlyArray1<'py, f32>,
        labels: Vec<String>,
        version: &str,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let body = input::predictions_json(values(&predictions)?, &labels, self.layout, version);
        let body = body.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(PyBytes::new(predictions.py(), &body))
    }
}
