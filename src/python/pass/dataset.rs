//! `Dataset`: one dataset's passes.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::batch::Sweep;
use super::wrapper::BoxWrapper;
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::input::{self, Grouping};
use crate::pass::{BatchSizes, Dataset, DonorSource, Shuffle};
use crate::python::gil::{SLICE, interruptible};
use crate::python::input::reader::Reader;
use crate::python::input::slot_data::PySlotData;
use crate::table::MAX_WIDTH;

/// The AUC runner's samples of records, which last from pass to pass.
#[pyclass(module = "boxps._core", frozen)]
pub struct Reservoirs(Mutex<input::Reservoirs>);

#[pymethods]
impl Reservoirs {
    #[new]
    fn new(count: usize, capacity: usize, seed: u64) -> PyResult<Self> {
        Ok(Self(Mutex::new(input::Reservoirs::new(count, capacity, seed)?)))
    }
}

/// A place in a stream of passes.
#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct Bookmark {
    /// The files that have been read to their end.
    files: usize,
    /// The records that have been read of the next, and their digest.
    records: u64,
    digest: u64,
}

/// Bytes after a file's last gzip member.
#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct TrailingGarbage {
    file: String,
    size: u64,
}

#[pyclass(module = "boxps._core", name = "Dataset", frozen)]
#[derive(Default)]
pub struct PyDataset(Dataset);

impl Drop for PyDataset {
    fn drop(&mut self) {
        // Giving back rows is real work, and may wait for other calls on the table.
        Python::try_attach(|py| py.detach(|| drop(std::mem::take(&mut self.0))));
    }
}

#[pymethods]
impl PyDataset {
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

    fn end_pass(&self, py: Python<'_>, need_save_delta: bool) -> PyResult<()> {
        Ok(py.detach(|| self.0.end_pass(need_save_delta))?)
    }

    fn has_open_pass(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(py.detach(|| self.0.has_open_pass())?)
    }

    /// `merge_by_sid` is `None` for plain records.
    fn arrange(
        &self,
        py: Python<'_>,
        merge_by_sid: Option<bool>,
        shuffle: bool,
        seed: Option<u64>,
    ) -> PyResult<()> {
        let grouping =
            merge_by_sid.map(|by_id| if by_id { Grouping::SearchId } else { Grouping::EachRecord });
        let shuffle =
            if shuffle { seed.map_or(Shuffle::Next, Shuffle::Seeded) } else { Shuffle::No };
        let records = py.detach(|| self.0.report())?.records;
        interruptible(py, records, |cancel| self.0.arrange(grouping, shuffle, cancel))
    }

    fn scatter(&self, py: Python<'_>) -> PyResult<()> {
        let report = py.detach(|| self.0.report())?;
        interruptible(py, report.keys.max(report.records), |cancel| self.0.scatter(cancel))
    }

    /// Those that this rank has.
    fn records(&self, py: Python<'_>) -> PyResult<usize> {
        let is_empty = py.detach(|| self.0.report())?.records == 0;
        Ok(if is_empty { 0 } else { py.detach(|| self.0.records())?.len() })
    }

    fn page_views(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        Ok(py.detach(|| self.0.page_views())?)
    }

    /// Donors come from the reservoirs; or else from a new one of that capacity; or else from a
    /// permutation.
    fn replace_slots(
        &self,
        py: Python<'_>,
        slots: Vec<String>,
        reservoirs: Option<&Reservoirs>,
        capacity: Option<usize>,
        seed: u64,
    ) -> PyResult<()> {
        let source = match (reservoirs, capacity) {
            (Some(reservoirs), _) => DonorSource::Lasting(&reservoirs.0),
            (None, Some(capacity)) => DonorSource::Reservoir { capacity, seed },
            (None, None) => DonorSource::Permutation { seed },
        };
        let report = py.detach(|| self.0.report())?;
        let values = report.keys.max(report.records);
        interruptible(py, values, |cancel| self.0.replace_slots(&slots, source, cancel))
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        Ok(py.detach(|| self.0.release())?)
    }

    fn sweep(
        &self,
        py: Python<'_>,
        records: usize,
        page_views: Option<usize>,
        looks_ahead: bool,
    ) -> PyResult<Sweep> {
        let sizes = BatchSizes { records, page_views };
        Ok(Sweep(Mutex::new(py.detach(|| self.0.sweep(sizes, looks_ahead))?)))
    }

    fn nearly_unique_slots(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(py.detach(|| self.0.records().map(|records| records.nearly_unique_slots()))?)
    }

    /// How many of this rank's records have that label set, and how many records it has.
    fn count_positives(&self, py: Python<'_>, label: &str) -> PyResult<(usize, usize)> {
        Ok(py.detach(|| self.0.records().map(|it| (it.count_positives(label), it.len())))?)
    }

    /// Those slots of every `step`-th of this rank's records, from `start` up to `end`.
    fn sample<'py>(
        &self,
        py: Python<'py>,
        slots: Vec<String>,
        start: usize,
        end: usize,
        step: NonZeroUsize,
    ) -> PyResult<Vec<PySlotData<'py>>> {
        let sampled = py.detach(|| {
            let records = self.0.records()?;
            let chosen = (start..end.min(records.len())).step_by(step.get());
            let chosen: Vec<_> = chosen.map(|record| record as u32).collect();
            let places = slots.iter().map(|name| records.schema.used_place(name));
            let data =
                places.map(|place| Ok(records.slot_data(place?, RecordIndices::Listed(&chosen))));
            data.collect::<Result<Vec<_>>>()
        })?;
        Ok(sampled.into_iter().map(|data| PySlotData::new(py, data)).collect())
    }

    /// Where the next pass of its stream begins.
    fn bookmark(&self, py: Python<'_>) -> PyResult<Bookmark> {
        let end = py.detach(|| self.0.report())?.end;
        Ok(Bookmark { files: end.files, records: end.records, digest: end.digest })
    }

    /// What the latest load has left unread.
    fn trailing_garbage(&self, py: Python<'_>) -> PyResult<Vec<TrailingGarbage>> {
        let files = py.detach(|| self.0.report())?.skipped.garbage;
        Ok(files.into_iter().map(|(file, size)| TrailingGarbage { file, size }).collect())
    }

    /// Three bits for each label: whether the latest load has read it as -1, as 0 and as 1.
    fn label_values(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(py.detach(|| self.0.report())?.skipped.label_values)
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
        fields.set_item("feed_seconds", report.pin_time.as_secs_f64())?;
        Ok(fields)
    }
}
