//! Compares checkpoints, and erases keys from stored commits.

use std::collections::BTreeMap;
use std::sync::Mutex;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::storage::{Commit, Folder};
use crate::python::arrays::values;
use crate::python::gil::{LONG, interruptible};
use crate::runtime::lock;
use crate::saving::history;

/// What an eraser has read of one folder.
#[pyclass(module = "boxps._core", frozen)]
pub struct Findings(Mutex<history::Findings>);

#[pymethods]
impl Findings {
    fn keys(&self) -> Vec<u64> {
        lock(&self.0).keys().into_iter().collect()
    }
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Eraser(history::Eraser);

#[pymethods]
impl Eraser {
    /// `common` are the keys to erase from every table.
    #[new]
    fn new(
        common: PyReadonlyArray1<'_, u64>,
        by_table: BTreeMap<String, Vec<u64>>,
    ) -> PyResult<Self> {
        Ok(Self(history::Eraser::new(values(&common)?, &by_table)?))
    }

    fn search(&self, py: Python<'_>, folder: &Folder) -> PyResult<Findings> {
        let folder = folder.core()?;
        let mut findings = history::Findings::default();
        interruptible(py, LONG, |cancel| self.0.search(&folder, &mut findings, cancel).map(drop))?;
        Ok(Findings(Mutex::new(findings)))
    }

    fn publish(&self, py: Python<'_>, folder: &Folder) -> PyResult<String> {
        let folder = folder.core()?;
        interruptible(py, LONG, |_| self.0.publish(&folder))
    }

    /// Returns how many commits have changed, and how many files have a key.
    fn rewrite(
        &self,
        py: Python<'_>,
        folder: &Folder,
        findings: &Findings,
    ) -> PyResult<(u64, u64)> {
        let folder = folder.core()?;
        let erased = interruptible(py, LONG, |cancel| {
            self.0.rewrite(&folder, &mut lock(&findings.0), cancel)
        })?;
        Ok((erased.commits, erased.files))
    }

    #[staticmethod]
    fn remove_files(py: Python<'_>, folder: &Folder, findings: &Findings) -> PyResult<()> {
        let folder = folder.core()?;
        interruptible(py, LONG, |_| history::Eraser::remove_files(&folder, &lock(&findings.0)))
    }
}

#[pyfunction]
pub fn repeat_checkpoint(py: Python<'_>, folder: &Folder, export: Option<&str>) -> PyResult<u64> {
    let folder = folder.core()?;
    interruptible(py, LONG, |_| history::repeat_checkpoint(&folder, export))
}

/// As JSON, by slot number.
#[pyfunction]
pub fn compare(
    py: Python<'_>,
    before: &Commit,
    after: &Commit,
    table: &str,
    top: usize,
    memory_limit: Option<u64>,
) -> PyResult<String> {
    interruptible(py, LONG, |cancel| {
        let slots = history::compare([&before.0, &after.0], table, top, memory_limit, cancel)?;
        serde_json::to_string(&slots).map_err(|cause| after.0.refuse(cause))
    })
}
