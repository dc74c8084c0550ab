//! `RecordCache`: parsed records on disk, for shuffles and epochs.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;

use super::reader::Reader;
use crate::distributed::{Channel, Op};
use crate::input::{self, Epoch, EpochOptions, Part};
use crate::python::gil::{LONG, interruptible};
use crate::python::pass::wrapper::BoxWrapper;
use crate::runtime::lock;

fn part(is_held_out: bool) -> Part {
    if is_held_out { Part::HeldOut } else { Part::Training }
}

#[pyclass(module = "boxps._core")]
pub struct RecordCache(Arc<input::RecordCache>);

#[pymethods]
impl RecordCache {
    #[new]
    fn new(wrapper: &BoxWrapper, folder: PathBuf, held_out: f64, seed: u64) -> PyResult<Self> {
        let ranks = wrapper.core()?.ranks().on(Channel::Loads);
        Ok(Self(Arc::new(input::RecordCache::new(&folder, held_out, seed, ranks)?)))
    }

    /// Adds the reader's next `limit` records. Returns the bytes of their text, or `None` at its end.
    fn add(
        &mut self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        reader: &Reader,
        limit: usize,
    ) -> PyResult<Option<u64>> {
        let tables = wrapper.core()?.tables();
        let cache = Arc::make_mut(&mut self.0);
        interruptible(py, LONG, |cancel| {
            let ticket = tables.ranks().queue_load();
            ticket.iter().for_each(|ticket| ticket.wait());
            tables.ranks().on(Channel::Loads).all_or_error(Op::LOAD, || {
                let pool = tables.runtime().pool();
                let records = lock(&reader.0).read(Some(limit), None, pool, cancel)?;
                let bytes = records.text_bytes;
                Ok(cache.add(records, cancel)?.then_some(bytes))
            })
        })
    }

    fn records(&self, is_held_out: bool) -> usize {
        self.0.records(part(is_held_out))
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A reader of the passes after the first `skipped`, and how many those are.
    fn epoch(
        &self,
        py: Python<'_>,
        is_held_out: bool,
        seed: Option<u64>,
        is_repeat: bool,
        max_records: usize,
        skipped: usize,
    ) -> PyResult<(Reader, usize)> {
        let options = EpochOptions { part: part(is_held_out), seed, is_repeat, max_records };
        let plan = |cancel: &_| Epoch::new(Arc::clone(&self.0), options, cancel);
        let mut epoch = interruptible(py, self.0.records(options.part), plan)?;
        epoch.skip_passes(skipped);
        let passes = epoch.passes_left();
        Ok((Reader(Arc::new(Mutex::new(epoch))), passes))
    }
}
