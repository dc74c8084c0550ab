//! `Table`: rows by key.

use std::collections::BTreeMap;
use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::arrays::{optional_values, values};
use super::gil::{LONG, interruptible};
use super::saving::calls::dtype_named;
use crate::device::cuda::RowFormat;
use crate::error::Result;
use crate::runtime::Cancel;
use crate::saving::CheckpointFormat;
use crate::table::{self, ExportFormat, KeyGradients, RecordFormat, Room, TableSet};

/// A copy of rows, as records of these columns.
#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct Snapshot {
    records: Py<PyArray1<f32>>,
    /// The order that sorts the records by key.
    order: Py<PyArray1<usize>>,
    columns: Vec<SnapshotColumn>,
}

#[pyclass(module = "boxps._core", frozen, get_all)]
#[derive(Clone)]
pub struct SnapshotColumn {
    name: String,
    dtype: String,
    width: usize,
}

#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct SlotUsage {
    keys: u64,
    vectors: u64,
}

/// One table of a set. Saves and loads through it cover the whole set.
#[pyclass(module = "boxps._core", frozen)]
pub struct Table {
    pub tables: Arc<TableSet>,
    pub number: usize,
}

impl Table {
    pub fn core(&self) -> Result<&table::Table> {
        self.set().map(|_| self.unchecked())
    }

    /// For what is safe in a forked child too.
    fn unchecked(&self) -> &table::Table {
        &self.tables.tables()[self.number]
    }

    pub fn set(&self) -> Result<&TableSet> {
        self.tables.runtime().process().check().map(|()| &*self.tables)
    }

    /// For a call that may add that many keys; see [`TableSet::make_room`].
    pub fn make_room(&self, keys: u64, cancel: &Cancel) -> Result<Room<'_>> {
        self.tables.make_room(self.number, keys, cancel)
    }

    /// The size of the work on that many keys, for [`interruptible`].
    fn values_in(&self, keys: usize) -> usize {
        // Any call may have to wait for the disk, or for a preload that does.
        if self.unchecked().has_tier() {
            return LONG;
        }
        keys.saturating_mul(self.unchecked().layout().pulled_width())
    }
}

#[pymethods]
impl Table {
    fn __len__(&self) -> PyResult<usize> {
        Ok(self.core()?.len() as usize)
    }

    #[getter]
    fn embedx_dim(&self) -> usize {
        self.unchecked().layout().embedx_dim
    }

    #[getter]
    fn expand_embed_dim(&self) -> usize {
        self.unchecked().layout().expand_dim
    }

    fn pull(
        &self,
        py: Python<'_>,
        keys: PyReadonlyArray1<'_, u64>,
        mut out: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<()> {
        let table = self.core()?;
        let keys = values(&keys)?;
        let out = out.as_slice_mut()?;
        interruptible(py, self.values_in(keys.len()), |cancel| table.pull(keys, out, cancel))
    }

    fn accepts(&self, py: Python<'_>, update: KeyPush<'_>) -> PyResult<bool> {
        let table = self.core()?;
        let (keys, gradients) = update.core()?;
        Ok(py.detach(|| table.accepts(keys, gradients))?)
    }

    fn push(&self, py: Python<'_>, update: KeyPush<'_>) -> PyResult<()> {
        let table = self.core()?;
        let (keys, gradients) = update.core()?;
        interruptible(py, self.values_in(keys.len()), |cancel| {
            let _room = self.make_room(keys.len() as u64, cancel)?;
            table.push(keys, gradients, cancel)
        })
    }

    fn remove(&self, py: Python<'_>, keys: PyReadonlyArray1<'_, u64>) -> PyResult<u64> {
        let table = self.core()?;
        let keys = values(&keys)?;
        interruptible(py, self.values_in(keys.len()), |cancel| table.remove(keys, cancel))
    }

    fn fingerprint(&self, py: Python<'_>) -> PyResult<String> {
        let table = self.core()?;
        let size = self.values_in(self.__len__()?);
        let digest = interruptible(py, size, |cancel| table.fingerprint(cancel))?;
        Ok(format!("{digest:032x}"))
    }

    fn snapshot(&self, py: Python<'_>, only: Option<u64>) -> PyResult<Snapshot> {
        let table = self.core()?;
        let size = self.values_in(self.__len__()?);
        let copy = interruptible(py, size, |cancel| table.snapshot(only, cancel))?;
        let columns = table.widest_format().columns().into_iter();
        let columns = columns.map(|column| SnapshotColumn {
            name: column.name,
            dtype: column.dtype,
            width: column.width,
        });
        Ok(Snapshot {
            records: copy.records.into_pyarray(py).unbind(),
            order: copy.order.into_pyarray(py).unbind(),
            columns: columns.collect(),
        })
    }

    fn usage_by_slot(&self, py: Python<'_>) -> PyResult<BTreeMap<u32, SlotUsage>> {
        let table = self.core()?;
        let size = self.values_in(self.__len__()?);
        let slots = interruptible(py, size, |cancel| table.usage_by_slot(cancel))?.into_iter();
        Ok(slots
            .map(|(slot, usage)| (slot, SlotUsage { keys: usage.keys, vectors: usage.vectors }))
            .collect())
    }

    fn bring_into_memory(&self, py: Python<'_>, keys: PyReadonlyArray1<'_, u64>) -> PyResult<()> {
        let tables = self.set()?;
        let keys = values(&keys)?;
        let bring = |cancel: &Cancel| tables.bring_into_memory(self.number, keys, cancel);
        interruptible(py, self.values_in(0), bring)
    }

    /// Of embed_w, and of the vectors.
    fn set_learning_rates(&self, rates: [f32; 2]) -> PyResult<()> {
        Ok(self.core()?.set_learning_rates(rates)?)
    }

    /// The bytes of one row in each place that it can be: without its vector, and with it.
    fn row_sizes(&self, export_dtype: &str) -> PyResult<BTreeMap<&'static str, [usize; 2]>> {
        let layout = self.core()?.layout();
        let dtype = dtype_named(export_dtype)?;
        let records = [false, true].map(|has_vector| RecordFormat::new(layout, has_vector));
        let apart = if layout.is_vector_inline { 0 } else { 4 * layout.vector_len() };
        let checkpoint = |record| CheckpointFormat::new(record, layout.dtype).record_bytes();
        let export = |record| ExportFormat::of(record, dtype).record_bytes();
        Ok(BTreeMap::from([
            ("ram", [layout.row_bytes(), layout.row_bytes() + apart]),
            ("index", [table::MEAN_INDEX_BYTES_PER_KEY; 2]),
            ("gpu", [4 * RowFormat::new(layout).stride; 2]),
            ("checkpoint", records.each_ref().map(checkpoint)),
            ("export", records.each_ref().map(export)),
        ]))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let table = self.core()?;
        let stats = py.detach(|| table.wait_for_write_back().map(|()| table.stats()))?;
        [
            ("keys", stats.keys),
            ("vectors", stats.vectors),
            ("reserved_rows", stats.reserved_rows),
            ("bytes", stats.ram_bytes + stats.ssd_bytes),
            ("ram_keys", stats.keys.saturating_sub(stats.ssd_keys)),
            ("ram_bytes", stats.ram_bytes),
            ("ssd_keys", stats.ssd_keys),
            ("ssd_bytes", stats.ssd_bytes),
            ("ssd_bytes_read", stats.ssd_bytes_read),
            ("ssd_bytes_written", stats.ssd_bytes_written),
            ("skipped_pushes", stats.skipped_pushes),
        ]
        .into_py_dict(py)
    }
}

/// The fields of the package's `Update`.
#[derive(FromPyObject)]
struct KeyPush<'py> {
    keys: PyReadonlyArray1<'py, u64>,
    grads: PyReadonlyArray2<'py, f32>,
    shows: Option<PyReadonlyArray1<'py, f64>>,
    clicks: Option<PyReadonlyArray1<'py, f64>>,
    slots: Option<PyReadonlyArray1<'py, u32>>,
}

impl KeyPush<'_> {
    fn core(&self) -> PyResult<(&[u64], KeyGradients<'_>)> {
        let Self { keys, grads, shows, clicks, slots } = self;
        let gradients = KeyGradients {
            values: values(grads)?,
            shows: optional_values(shows)?,
            clicks: optional_values(clicks)?,
            slots: optional_values(slots)?,
            uncounted: None,
        };
        Ok((values(keys)?, gradients))
    }
}
