//! `ServingTable`, and the other way to read an export.

use std::num::NonZeroU32;
use std::sync::Arc;

use numpy::{PyReadonlyArray1, PyReadwriteArray2};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::storage::{Commit, Folder};
use crate::error::Result;
use crate::python::arrays::values;
use crate::python::callback::call_back;
use crate::python::config::default_threads;
use crate::python::gil::{LONG, interruptible};
use crate::python::table::Table;
use crate::runtime::{Cancel, Runtime};
use crate::saving::{self, Version};
use crate::simd::Simd;
use crate::table::KeyPartition;

#[pyclass(module = "boxps._core", frozen)]
pub struct ServingTable(saving::ServingTable);

impl ServingTable {
    fn core(&self) -> Result<&saving::ServingTable> {
        self.0.process().check().map(|()| &self.0)
    }

    fn open(
        py: Python<'_>,
        threads: Option<usize>,
        partition: KeyPartition,
        read: impl FnOnce(KeyPartition, Arc<Runtime>, &Cancel) -> Result<saving::ServingTable> + Send,
    ) -> PyResult<Self> {
        let threads = default_threads(threads);
        let simd = Simd::from_env()?;
        interruptible(py, LONG, |cancel| {
            read(partition, Runtime::new(threads, simd)?, cancel).map(Self)
        })
    }
}

/// `function` takes a version's commit, tensors and graph, and raises to refuse it.
fn checking(function: Option<&Py<PyAny>>) -> impl Fn(&Version) -> Result<()> {
    move |Version { commit, tensors, graph }| {
        let Some(function) = function else { return Ok(()) };
        call_back(
            function,
            |py| {
                (Commit(commit.clone()), PyBytes::new(py, tensors), PyBytes::new(py, graph))
                    .into_pyobject(py)
            },
            |_| Ok(()),
        )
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
        Self::open(
            py,
            threads,
            KeyPartition { index: task, count: tasks },
            |partition, runtime, cancel| {
                saving::ServingTable::open(&folder, partition, runtime, cancel)
            },
        )
    }

    /// A checkpoint, or a base without its deltas.
    #[staticmethod]
    fn of_commit(
        py: Python<'_>,
        commit: &Commit,
        threads: Option<usize>,
        task: u32,
        tasks: NonZeroU32,
    ) -> PyResult<Self> {
        Self::open(
            py,
            threads,
            KeyPartition { index: task, count: tasks },
            |partition, runtime, cancel| {
                saving::ServingTable::of_commit(commit.0.clone(), partition, runtime, cancel)
            },
        )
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

    #[pyo3(signature = (folder, check = None))]
    fn apply(&self, py: Python<'_>, folder: &Folder, check: Option<Py<PyAny>>) -> PyResult<bool> {
        let serving = self.core()?;
        let check = checking(check.as_ref());
        interruptible(py, LONG, |cancel| serving.apply_checked(&folder.core()?, &check, cancel))
    }

    fn apply_deltas(
        &self,
        py: Python<'_>,
        deltas: Vec<Py<Commit>>,
        check: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let serving = self.core()?;
        let deltas = deltas.iter().map(|delta| delta.get().0.clone()).collect();
        let check = checking(check.as_ref());
        interruptible(py, LONG, |cancel| serving.apply_deltas(deltas, &check, cancel))
    }

    fn is_like(&self, commit: &Commit) -> PyResult<bool> {
        Ok(self.core()?.is_like(&commit.0)?)
    }

    /// Returns whether some table had to be loaded anew.
    fn apply_checkpoint(
        &self,
        py: Python<'_>,
        commit: &Commit,
        check: Py<PyAny>,
    ) -> PyResult<bool> {
        let serving = self.core()?;
        let check = checking(Some(&check));
        interruptible(py, LONG, |cancel| serving.apply_checkpoint(commit.0.clone(), &check, cancel))
    }

    fn version(&self) -> PyResult<String> {
        Ok(self.core()?.id())
    }

    /// The latest that it has applied.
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
