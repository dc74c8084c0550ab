//! `Batch`, and the iterator that yields them.

use std::ffi::OsString;
use std::sync::Mutex;

use numpy::{IntoPyArray, PyArray2, PyArrayMethods};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use super::wrapper::BoxWrapper;
use crate::error::{Error, Result, require};
use crate::input::{Place, RankRule};
use crate::pass;
use crate::python::input::slot_data::PySlotData;

/// The lock is only ever reached through `&mut self`; it makes the type `Sync`.
#[pyclass(module = "boxps._core")]
pub struct Sweep(pub Mutex<pass::Sweep>);

#[pymethods]
impl Sweep {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Batch>> {
        let sweep = self.0.get_mut().map_err(|_| Error::Cancelled)?;
        let next = if sweep.may_wait() { py.detach(|| sweep.next()) } else { sweep.next() };
        Ok(next.transpose()?.map(Batch))
    }
}

/// Where a record came from.
#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct Location {
    file: OsString,
    /// `None` for a record that a hook returned.
    line: Option<u64>,
    /// It is a row of a table, which has no lines.
    is_row: bool,
}

/// What made a step fail, as far as that is known.
#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct Blame {
    record: Option<usize>,
    slot: Option<String>,
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Batch(pub pass::Batch);

impl Batch {
    /// The number in the pass of one of its records.
    fn record(&self, at: usize) -> Result<usize> {
        require!(at < self.0.len(), "the batch has no record {at}");
        Ok(self.0.records().get(at))
    }

    /// The named embedded slots, which must be of one table. No names means the default table's.
    pub fn select(&self, names: Option<&[String]>) -> Result<Selection> {
        let pass = self.0.pass()?;
        let Some(names) = names else {
            return Ok(Selection { table: 0, slots: None, count: pass.slots_of(0).len() });
        };
        let located =
            names.iter().map(|name| pass.locate_slot(name)).collect::<Result<Vec<_>>>()?;
        let table = located.first().map_or(0, |&(table, _)| table);
        if let Some(other) = located.iter().position(|&(other, _)| other != table) {
            return Err(Error::Argument(format!(
                "slots '{}' and '{}' are in different tables, and one pull, push or Embedding \
                 takes the slots of one table",
                names[0], names[other]
            )));
        }
        let slots = located.into_iter().map(|(_, slot)| slot).collect();
        Ok(Selection { table, slots: Some(slots), count: names.len() })
    }
}

/// Some slots of one table.
pub struct Selection {
    pub table: usize,
    /// Indices among that table's slots; `None` for all.
    pub slots: Option<Vec<u32>>,
    pub count: usize,
}

#[pymethods]
impl Batch {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    /// The records of its step, on all ranks.
    fn step_len(&self) -> usize {
        self.0.step_len()
    }

    /// Where this rank's records stand among the first `most` of the step.
    fn leading_positions(&self, rank: usize, most: usize) -> Vec<usize> {
        self.0.leading_positions(rank, most)
    }

    fn locate(&self, record: usize) -> PyResult<Option<Location>> {
        let pass = self.0.pass()?;
        let found = pass.records().origins.locate(self.record(record)?);
        Ok(found.map(|at| Location { file: at.path.into(), line: at.line, is_row: at.is_row }))
    }

    /// Says that its step has failed because of its records, or of this one.
    fn blame(&self, record: Option<usize>) {
        drop(self.0.blame(pass::Blame { record, slot: None }));
    }

    /// `None` unless its latest step has failed because of its records.
    fn take_blame(&self) -> Option<Blame> {
        self.0.take_blame().map(|blame| Blame { record: blame.record, slot: blame.slot })
    }

    fn largest_weights(&self, py: Python<'_>) -> PyResult<Vec<f32>> {
        Ok(py.detach(|| self.0.largest_weights())?)
    }

    /// All ranks call it, and those that keep all their records name none.
    fn without(
        &self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        record: Option<usize>,
    ) -> PyResult<Self> {
        let tables = wrapper.core()?.tables();
        Ok(Self(py.detach(|| self.0.without(record, tables))?))
    }

    /// The used slots, in order.
    fn names(&self) -> PyResult<Vec<String>> {
        Ok(self.0.pass()?.records().schema.used().map(|(slot, _)| slot.name.clone()).collect())
    }

    /// The slots of the table with that number.
    fn embedded_names(&self, table: usize) -> PyResult<Vec<String>> {
        Ok(self.0.pass()?.embedded_in(table).map(|slot| slot.name.clone()).collect())
    }

    /// The number of the table that all these slots are in.
    fn table_of(&self, slots: Option<Vec<String>>) -> PyResult<usize> {
        Ok(self.select(slots.as_deref())?.table)
    }

    fn has_slot(&self, name: &str) -> PyResult<bool> {
        Ok(*self.0.pass()?.records().schema.place(name) != Place::Unused)
    }

    /// The values that a record has in a dense slot.
    fn dense_width(&self, name: &str) -> PyResult<usize> {
        Ok(match self.0.pass()?.records().schema.place(name) {
            Place::DenseInts(cells) | Place::DenseFloats(cells) => cells.len(),
            _ => 0,
        })
    }

    /// The dense floats and integers of a record.
    fn dense_widths(&self) -> PyResult<(usize, usize)> {
        let widths = self.0.pass()?.records().schema.widths();
        Ok((widths.dense_floats, widths.dense_ints))
    }

    /// Whether a dense slot is among the integers, and where it begins and ends there.
    fn dense_place(&self, name: &str) -> PyResult<Option<(bool, usize, usize)>> {
        Ok(match self.0.pass()?.records().schema.place(name) {
            Place::DenseFloats(cells) => Some((false, cells.start, cells.end)),
            Place::DenseInts(cells) => Some((true, cells.start, cells.end)),
            _ => None,
        })
    }

    /// Whether any of these slots has weights.
    fn has_weights(&self, slots: Vec<String>) -> PyResult<bool> {
        let pass = self.0.pass()?;
        let schema = &pass.records().schema;
        Ok(schema.weighted().iter().any(|pair| slots.contains(&schema.slots()[pair.slot].name)))
    }

    fn slot_data<'py>(&self, py: Python<'py>, name: &str) -> PyResult<PySlotData<'py>> {
        let pass = self.0.pass()?;
        let place = pass.records().schema.used_place(name);
        let place = place.map_err(|error| PyKeyError::new_err(error.to_string()))?;
        Ok(PySlotData::new(py, py.detach(|| self.0.slot_data(&pass, place))))
    }

    /// The number of keys in each slot of each record.
    fn lengths<'py>(
        &self,
        py: Python<'py>,
        slots: Option<Vec<String>>,
    ) -> PyResult<Bound<'py, PyArray2<i64>>> {
        let Selection { table, slots, count } = self.select(slots.as_deref())?;
        let lengths = py.detach(|| self.0.lengths(table, slots.as_deref()))?;
        lengths.into_pyarray(py).reshape([self.0.len(), count])
    }

    #[getter]
    fn is_of_page_views(&self) -> bool {
        self.0.is_of_page_views()
    }

    fn rank_offset<'py>(
        &self,
        py: Python<'py>,
        cmatches: Vec<u64>,
        max_rank: u8,
    ) -> PyResult<Option<Bound<'py, PyArray2<i32>>>> {
        let rule = RankRule { cmatches, max_rank };
        let matrix = py.detach(|| self.0.rank_offset(&rule))?;
        matrix.map(|rows| rows.into_pyarray(py).reshape([self.0.len(), rule.width()])).transpose()
    }
}
