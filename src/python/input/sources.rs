//! `Input`, and the calls by which the core reads through the package's `_data/sources`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use xxhash_rust::xxh3::Xxh3Default;

use super::arrow::{PyBatch, take_batch};
use super::settings::{Settings, format};
use super::stream::open_stream;
use crate::error::{Error, Result, require};
use crate::input::{self, BatchEnd, CsvFile, CsvOpener, FieldIndices, Format};
use crate::python::callback::call_back;
use crate::python::gil::{LONG, interruptible};
use crate::runtime::lock;

/// The fields of the package's `CsvFile`.
#[derive(FromPyObject)]
struct PyCsvFile {
    delimiter: String,
    has_quotes: bool,
    has_empty_records: bool,
    has_header: bool,
    header_lines: usize,
    header_cells: usize,
    split: Py<PyAny>,
}

/// The fields of the package's `NextBatch`.
#[derive(FromPyObject)]
struct NextBatch<'py> {
    batch: PyBatch<'py>,
    ends_section: bool,
    ends_file: bool,
}

/// `open` is the package's `CsvOpener`.
pub fn csv_opener(open: Py<PyAny>) -> CsvOpener {
    Arc::new(move |path, head| {
        let PyCsvFile {
            delimiter,
            has_quotes,
            has_empty_records,
            has_header,
            header_lines,
            header_cells,
            split,
        } = call_back(
            &open,
            |py| (path.as_os_str(), PyBytes::new(py, head)).into_pyobject(py),
            |file| file.extract(),
        )?;
        let split = Box::new(move |text: &[u8]| {
            call_back(
                &split,
                |py| (PyBytes::new(py, text),).into_pyobject(py),
                |batch| batch.extract::<Option<_>>()?.map(take_batch).transpose(),
            )
        });
        require!(!delimiter.is_empty(), "a delimiter cannot be empty");
        Ok(CsvFile {
            delimiter: delimiter.into_bytes(),
            has_quotes,
            has_empty_records,
            has_header,
            header_lines,
            header_cells,
            split,
        })
    })
}

/// One file or table, until a reader takes it.
#[pyclass(module = "boxps._core", frozen)]
pub struct Input(Mutex<Option<input::Input>>);

impl Input {
    pub fn take(&self) -> Result<input::Input> {
        let input = self.0.try_lock().ok().and_then(|mut input| input.take());
        input.ok_or_else(|| Error::state("this input is being read already"))
    }
}

#[pymethods]
impl Input {
    /// Text: a local file, or else what `open` gives the `read` of.
    #[staticmethod]
    fn text(name: OsString, open: Option<Py<PyAny>>) -> Self {
        Self(Mutex::new(Some(match open {
            Some(open) => input::Input::stream(name, Arc::new(move || open_stream(&open))),
            None => input::Input::local(name),
        })))
    }

    /// A table: `next` gives a `NextBatch`, or `None` at its end.
    #[staticmethod]
    fn batches(name: OsString, next: Py<PyAny>) -> Self {
        let batches = move || {
            call_back(
                &next,
                |py| Ok(PyTuple::empty(py)),
                |parts| {
                    let Some(NextBatch { batch, ends_section, ends_file }) = parts.extract()?
                    else {
                        return Ok(None);
                    };
                    let ending = match (ends_section, ends_file) {
                        (_, true) => BatchEnd::File,
                        (true, false) => BatchEnd::Section,
                        (false, false) => BatchEnd::Nothing,
                    };
                    Ok(Some((take_batch(batch)?, ending)))
                },
            )
        };
        Self(Mutex::new(Some(input::Input::batches(name, Box::new(batches)))))
    }

    fn peek<'py>(
        &self,
        py: Python<'py>,
        count: usize,
        settings: Settings,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let decoding = settings.decoding()?;
        let head = interruptible(py, LONG, |cancel| match &mut *lock(&self.0) {
            Some(input) => input.peek(count, &decoding, cancel).map(<[u8]>::to_vec),
            None => Ok(Vec::new()),
        })?;
        Ok(PyBytes::new(py, &head))
    }
}

/// Empty unless the format is one of pairs.
#[pyfunction]
pub fn slots_in(
    py: Python<'_>,
    name: &str,
    text: &[u8],
    most: usize,
) -> PyResult<BTreeMap<String, usize>> {
    Ok(match format(name)? {
        Format::Pairs(notation) => py.detach(|| notation.slots_in(text, most)),
        _ => BTreeMap::new(),
    })
}

/// For each field of libsvm or libffm, its indices and whether its lines are ragged.
#[pyfunction]
pub fn indices_in(
    py: Python<'_>,
    name: &str,
    text: &[u8],
    fields: Vec<String>,
) -> PyResult<Vec<(BTreeSet<String>, bool)>> {
    let found = match format(name)? {
        Format::Pairs(notation) => py.detach(|| notation.indices_in(text, &fields)),
        _ => Vec::new(),
    };
    Ok(found.into_iter().map(|FieldIndices { indices, is_ragged }| (indices, is_ragged)).collect())
}

/// For the indices of libsvm or libffm that occur `least` times, the most frequent first.
#[pyfunction]
pub fn median_sizes(
    py: Python<'_>,
    name: &str,
    text: &[u8],
    least: usize,
) -> PyResult<Vec<(String, String, f32)>> {
    Ok(match format(name)? {
        Format::Pairs(notation) => py.detach(|| notation.median_sizes(text, least)),
        _ => Vec::new(),
    })
}

/// The length of the list that a cell spells, and whether it is beyond doubt one.
#[pyfunction]
pub fn measure_list(cell: &str) -> Option<(usize, bool)> {
    input::measure_list(cell.as_bytes())
}

/// XXH3-128 of a local file.
#[pyfunction]
pub fn file_digest(py: Python<'_>, name: PathBuf) -> PyResult<String> {
    interruptible(py, LONG, |cancel| {
        let mut file = std::fs::File::open(&name).map_err(Error::file(&name))?;
        let mut hasher = Xxh3Default::new();
        let mut piece = vec![0; 256 << 10];
        loop {
            cancel.check()?;
            match file.read(&mut piece).map_err(Error::file(&name))? {
                0 => return Ok(format!("{:032x}", hasher.digest128())),
                len => hasher.update(&piece[..len]),
            }
        }
    })
}
