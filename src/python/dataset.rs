//! `Reader` and `BoxPS`: files, and one dataset's passes over them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::batch::Batches;
use super::gil::{SLICE, interruptible};
use super::wrapper::BoxWrapper;
use crate::feed::{self, DataType, Format, ReadOptions};
use crate::optimizer::MAX_WIDTH;
use crate::pass::{Dataset, SharedReader};

/// The fields of `boxps.Slot`.
#[derive(FromPyObject)]
struct Slot {
    name: String,
    dtype: String,
    dense: Option<usize>,
    used: bool,
    key_space: Option<String>,
}

impl From<Slot> for feed::Slot {
    fn from(Slot { name, dtype, dense, used, key_space }: Slot) -> Self {
        let dtype = if dtype == "float32" { DataType::Float32 } else { DataType::Uint64 };
        Self { name, dtype, dense, used, key_space }
    }
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Reader(SharedReader);

#[pymethods]
impl Reader {
    #[new]
    fn new(
        paths: Vec<PathBuf>,
        format: &str,
        slots: Vec<Slot>,
        drop_padding: bool,
        skip_bad_lines: bool,
    ) -> PyResult<Self> {
        let format = match format {
            "multislot" => Format::MultiSlot,
            "criteo" => Format::Criteo,
            _ => return Err(PyValueError::new_err(format!("unknown format '{format}'"))),
        };
        let defaults = ReadOptions::new(format, slots.into_iter().map(Into::into).collect());
        let options = ReadOptions { drop_padding, skip_bad_lines, ..defaults };
        Ok(Self(Arc::new(Mutex::new(feed::Reader::new(paths, options)?))))
    }
}

#[pyclass(module = "boxps._core", name = "BoxPS", frozen)]
#[derive(Default)]
pub struct BoxPs(Dataset);

impl Drop for BoxPs {
    fn drop(&mut self) {
        // Giving back rows is real work, and may wait for other calls on the table.
        Python::try_attach(|py| py.detach(|| drop(std::mem::take(&mut self.0))));
    }
}

#[pymethods]
impl BoxPs {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn preload(
        &self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        reader: &Reader,
        limit: Option<usize>,
    ) -> PyResult<()> {
        let wrapper = wrapper.core()?;
        Ok(py.detach(|| self.0.preload(wrapper, Arc::clone(&reader.0), limit))?)
    }

    /// Ctrl-C ends the wait, and leaves the preload running.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        while !py.detach(|| self.0.wait(SLICE))? {
            py.check_signals()?;
        }
        Ok(())
    }

    fn begin_pass(&self, py: Python<'_>, date: Option<i32>) -> PyResult<()> {
        let keys = py.detach(|| self.0.report())?.keys;
        // Each key may bring a new row of up to this size, which is then touched.
        let values = keys.saturating_mul(MAX_WIDTH);
        interruptible(py, values, |cancel| self.0.begin_pass(date, cancel))
    }

    fn end_pass(&self, py: Python<'_>) -> PyResult<()> {
        Ok(py.detach(|| self.0.end_pass())?)
    }

    fn has_open_pass(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(py.detach(|| self.0.has_open_pass())?)
    }

    fn shuffle(&self, py: Python<'_>, seed: Option<u64>) -> PyResult<()> {
        let records = py.detach(|| self.0.report())?.records;
        interruptible(py, records, |cancel| self.0.shuffle(seed, cancel))
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        Ok(py.detach(|| self.0.release())?)
    }

    fn batches(&self, py: Python<'_>, size: usize) -> PyResult<Batches> {
        Ok(Batches(py.detach(|| self.0.batches(size))?))
    }

    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let report = py.detach(|| self.0.report())?;
        let examples = report.skipped.examples.iter().map(ToString::to_string);
        let fields = PyDict::new(py);
        fields.set_item("records", report.records)?;
        fields.set_item("keys", report.keys)?;
        fields.set_item("text_bytes", report.text_bytes)?;
        fields.set_item("skipped_lines", report.skipped.count)?;
        fields.set_item("skipped_examples", examples.collect::<Vec<_>>())?;
        fields.set_item("parse_seconds", report.parse_time.as_secs_f64())?;
        fields.set_item("feed_seconds", report.feed_time.as_secs_f64())?;
        Ok(fields)
    }
}
