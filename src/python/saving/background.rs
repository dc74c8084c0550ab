//! A save in two steps: the copy of its rows, and their writing on another thread.

use std::sync::Mutex;

use pyo3::prelude::*;

use super::calls::{Written, dtype_named};
use super::storage::{Folder, PyExtras};
use crate::error::{Error, Result};
use crate::python::gil::{LONG, interruptible};
use crate::python::table::Table;
use crate::runtime::{Cancel, lock};
use crate::saving::{self, BaseOptions, ExportRequest, Extras, SaveRequest};

/// Keeps the memory of one copy for the next.
#[pyclass(module = "boxps._core", frozen)]
#[derive(Default)]
pub struct SparePieces(saving::SparePieces);

#[pymethods]
impl SparePieces {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

/// The fields of the package's `Export`.
#[derive(FromPyObject)]
pub struct Export<'py> {
    folder: Bound<'py, Folder>,
    is_base: bool,
    dtype: String,
    days: Option<i32>,
}

#[pyclass(module = "boxps._core", frozen)]
pub struct CopiedSave(Mutex<Option<saving::CopiedSave>>);

impl CopiedSave {
    fn write(
        &self,
        py: Python<'_>,
        extras: &PyExtras<'_>,
        write: fn(&mut saving::CopiedSave, &Extras<'_>, &Cancel) -> Result<saving::Written>,
    ) -> PyResult<Written> {
        let extras = extras.core()?;
        interruptible(py, LONG, |cancel| {
            // Taken out, so that a child that is forked meanwhile has no files to clean up.
            let save = lock(&self.0).take();
            let mut save = save.ok_or_else(|| Error::state("the save has ended"))?;
            let written = write(&mut save, &extras, cancel)?;
            *lock(&self.0) = Some(save);
            Ok(written.into())
        })
    }
}

#[pymethods]
impl CopiedSave {
    fn write_export(&self, py: Python<'_>, extras: PyExtras<'_>) -> PyResult<Written> {
        self.write(py, &extras, saving::CopiedSave::write_export)
    }

    fn write_checkpoint(&self, py: Python<'_>, extras: PyExtras<'_>) -> PyResult<Written> {
        self.write(py, &extras, saving::CopiedSave::write_checkpoint)
    }

    /// Gives up what has not been written, and lets the next save begin.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(lock(&self.0).take()));
    }
}

/// `None` if the save must be written from the tables instead.
#[pyfunction]
pub fn copy_save(
    table: &Bound<'_, Table>,
    export: Option<Export<'_>>,
    checkpoint: Option<&Folder>,
    keep: u64,
    max_bytes: u64,
    spare: &SparePieces,
) -> PyResult<Option<CopiedSave>> {
    table.get().set()?;
    let tables = &table.get().tables;
    let export = export.map(|Export { folder, is_base, dtype, days }| -> Result<_> {
        let dtype = dtype_named(&dtype)?;
        let kind = match is_base {
            true => ExportRequest::Base(BaseOptions { date: days, dtype, keep }),
            false => ExportRequest::Delta { first_dtype: dtype },
        };
        Ok((folder.get().core()?, kind))
    });
    let (export_folder, kind) = export.transpose()?.unzip();
    let checkpoint = checkpoint.map(Folder::core).transpose()?;
    let request = SaveRequest {
        export: export_folder.as_ref().zip(kind),
        checkpoint: checkpoint.as_ref().map(|folder| (folder, keep)),
        max_bytes,
        spare: spare.0.clone(),
    };
    let copied = interruptible(table.py(), LONG, |cancel| saving::copy(tables, request, cancel))?;
    Ok(copied.map(|save| CopiedSave(Mutex::new(Some(save)))))
}
