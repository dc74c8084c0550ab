//! `ServingTable`, and the other way to read an export.

use std::num::NonZeroU32;
use std::sync::Arc;

use numpy::{PyReadonlyArray1, PyReadwriteArray2};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::storage::{Commit, Folder};
use crate::error::Result;
use crate::python::arrays::values;
use crate::python::config::default_threads;
use crate::python::gil::{LONG, interruptible};
use crate::python::table::Table;
use crate::runtime::Runtime;
use crate::saving;
use crate::simd::Simd;
use crate::table::KeyPartition;

#[pyclass(module = "boxps._core", frozen)]
pub struct ServingTable(saving::ServingTable);

impl ServingTable {
    fn core(&self) -> Result<&saving::ServingTable> {
        self.0.process().check().map(|()| &self.0)
    }
}

#[pymethods]
impl ServingTable {
    #[new]
    fn new(
        py: Python<'_>,
        folder: &Folder,
        threads: Option<usize>,
        task: u32,
        tasks: NonZeroU32,
    ) -> PyResult<Self> {
        let folder = folder.core()?;
        let threads = default_threads(threads);
        let simd = Simd::from_env()?;
        let partition = KeyPartition { index: task, count: tasks };
        interruptible(py, LONG, |cancel| {
            saving::ServingTable::open(&folder, partition, Runtime::new(threads, simd)?, cancel)
                .map(Self)
        })
    }

    /// Each table's name and D + E, by its number.
    fn widths(&self) -> Vec<(String, usize)> {
        let widths = self.0.formats().iter().map(|format| format.width());
        self.0.names().iter().cloned().zip(widths).collect()
    }

    fn key_counts(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        let serving = self.core()?;
        Ok(py.detach(|| serving.key_counts()))
    }

    fn pull(
        &self,
        py: Python<'_>,
        table: usize,
        keys: PyReadonlyArray1<'_, u64>,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let serving = self.core()?;
        let keys = values(&keys)?;
        let out = out.as_slice_mut()?;
        interruptible(py, out.len(), |cancel| serving.pull(table, keys, out, cancel))
    }

    fn apply(&self, py: Python<'_>, folder: &Folder) -> PyResult<bool> {
        let serving = self.core()?;
        interruptible(py, LONG, |cancel| serving.apply(&folder.core()?, cancel))
    }

    fn version(&self) -> PyResult<String> {
        Ok(self.core()?.id())
    }

    /// The latest export that it has applied.
    fn commit(&self) -> PyResult<Commit> {
        Ok(Commit(self.core()?.version().commit))
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.core()?.version().tensors))
    }

    fn graph<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.core()?.version().graph))
    }
}

/// The folder's latest base with its deltas, as tables that can be scanned, and their names.
#[pyfunction]
pub fn widen_export(py: Python<'_>, folder: &Folder) -> PyResult<Vec<(String, Table)>> {
    let folder = folder.core()?;
    let simd = Simd::from_env()?;
    let tables = interruptible(py, LONG, |cancel| {
        saving::widen_export(&folder, Runtime::new(default_threads(None), simd)?, cancel)
    })?;
    let table = |(number, name): (usize, &String)| {
        (name.clone(), Table { tables: Arc::clone(&tables), number })
    };
    Ok(tables.names().iter().enumerate().map(table).collect())
}
