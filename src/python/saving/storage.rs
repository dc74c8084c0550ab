//! `Folder` and `Commit`: where a model is saved, and one save of it.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde_json::value::RawValue;

use super::remote::RemoteFolder;
use crate::error::{Error, Result};
use crate::python::gil::{LONG, interruptible};
use crate::runtime::lock;
use crate::saving::Extras;
use crate::storage::{self, Feature, LocalFolder, Notes, WriterState};

#[pyclass(module = "boxps._core", frozen)]
pub struct Folder(Mutex<Option<Arc<dyn storage::Folder>>>);

impl Folder {
    pub fn core(&self) -> Result<Arc<dyn storage::Folder>> {
        lock(&self.0).clone().ok_or_else(|| Error::state("the folder has been closed"))
    }
}

#[pymethods]
impl Folder {
    /// For writing, it is created if need be, and locked until `close`.
    #[new]
    fn new(py: Python<'_>, path: PathBuf, for_writing: bool) -> PyResult<Self> {
        let open = if for_writing { LocalFolder::for_writing } else { LocalFolder::for_reading };
        Ok(Self(Mutex::new(Some(Arc::new(py.detach(|| open(&path))?)))))
    }

    #[staticmethod]
    fn remote(name: PathBuf, operate: Py<PyAny>, for_writing: bool) -> Self {
        let writer_state = for_writing.then(WriterState::default);
        Self(Mutex::new(Some(Arc::new(RemoteFolder { name, operate, writer_state }))))
    }

    fn close(&self) {
        lock(&self.0).take();
    }

    fn is_exclusive(&self) -> PyResult<bool> {
        Ok(self.core()?.is_exclusive())
    }

    /// Saves through this handle will not retire these commits.
    fn pin(&self, numbers: Vec<u64>) -> PyResult<()> {
        let folder = self.core()?;
        let writer =
            folder.writer_state().ok_or_else(|| Error::state("the folder is read-only"))?;
        writer.pin(&numbers);
        Ok(())
    }

    fn numbers(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        Ok(py.detach(|| storage::Commit::numbers(&*self.core()?))?)
    }

    fn commit(&self, py: Python<'_>, number: Option<u64>) -> PyResult<Commit> {
        Ok(Commit(py.detach(|| storage::Commit::open(&self.core()?, number))?))
    }
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Commit(pub storage::Commit);

#[pymethods]
impl Commit {
    #[getter]
    fn number(&self) -> u64 {
        self.0.number
    }

    #[getter]
    fn path(&self) -> std::ffi::OsString {
        self.0.path().into()
    }

    /// As JSON.
    fn manifest(&self) -> PyResult<String> {
        Ok(serde_json::to_string(&self.0.manifest).map_err(|cause| self.0.refuse(cause))?)
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = interruptible(py, LONG, |cancel| self.0.tensors(cancel))?;
        Ok(PyBytes::new(py, &bytes.unwrap_or_default()))
    }

    fn graph<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = interruptible(py, LONG, |cancel| self.0.graph(cancel))?;
        Ok(PyBytes::new(py, &bytes.unwrap_or_default()))
    }

    /// Reads those of its files that are not among `known`, and returns what is wrong with each.
    fn verify(&self, py: Python<'_>, known: Vec<String>) -> PyResult<Vec<VerifiedFile>> {
        interruptible(py, LONG, |cancel| {
            let files = self.0.manifest.files().filter(|file| !known.contains(&file.name));
            let verify =
                |file: &_| self.0.verify(file, cancel).err().map(|fault| fault.to_string());
            Ok(files
                .map(|file| VerifiedFile { name: file.name.clone(), fault: verify(file) })
                .collect())
        })
    }
}

#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct VerifiedFile {
    name: String,
    /// `None` if it is intact.
    fault: Option<String>,
}

/// The fields of the package's `Extras`: JSON texts, a safetensors file, features' names, a graph.
#[derive(FromPyObject)]
pub struct PyExtras<'py> {
    config: String,
    schema: String,
    trainer: String,
    metadata: String,
    tensors: Bound<'py, PyBytes>,
    requires: Vec<String>,
    graph: Bound<'py, PyBytes>,
}

impl PyExtras<'_> {
    pub fn core(&self) -> PyResult<Extras<'_>> {
        let json = |text: &String| {
            RawValue::from_string(text.clone())
                .map_err(|cause| PyValueError::new_err(cause.to_string()))
        };
        let notes = Notes {
            config: json(&self.config)?,
            schema: json(&self.schema)?,
            trainer: json(&self.trainer)?,
            metadata: json(&self.metadata)?,
        };
        let requires = self.requires.iter().map(|name| {
            let unknown = || PyValueError::new_err(format!("there is no feature named '{name}'"));
            Feature::named(name).ok_or_else(unknown)
        });
        let requires = requires.collect::<PyResult<_>>()?;
        Ok(Extras {
            notes,
            tensors: self.tensors.as_bytes(),
            graph: self.graph.as_bytes(),
            requires,
        })
    }
}
