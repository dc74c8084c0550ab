//! `BagTable`: a table as `boxps.nn` uses it.

use std::sync::Arc;

use numpy::{PyArray3, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use super::arrays::{Outputs, optional_values, values};
use super::pass::wrapper::PyOmpTeam;
use super::table::Table;
use crate::runtime::{Cancel, OmpTeam};
use crate::table::{self, BagGradients, GRADIENT_BOUND, KeyBags};

/// The rows that a pull has found, for the push of its gradient.
#[pyclass(module = "boxps._core", frozen)]
pub struct Found(table::Found);

#[pyclass(module = "boxps._core", frozen)]
pub struct BagTable {
    table: Py<Table>,
    outputs: Outputs,
}

#[pymethods]
impl BagTable {
    #[new]
    fn new(table: Py<Table>) -> Self {
        Self { table, outputs: Outputs::default() }
    }

    /// The sums have the shape [bags, 1, width].
    fn pull<'py>(
        &self,
        py: Python<'py>,
        keys: PyReadonlyArray1<'py, u64>,
        starts: Option<PyReadonlyArray1<'py, i64>>,
        padding: Option<u64>,
        is_training: bool,
        team: Option<&PyOmpTeam>,
    ) -> PyResult<(Bound<'py, PyArray3<f32>>, Option<Found>)> {
        let handle = self.table.get();
        let table = Arc::clone(&handle.set()?.tables()[handle.number]);
        let (keys, starts) = (values(&keys)?, optional_values(&starts)?);
        let bags = py.detach(|| KeyBags::new(keys, starts, padding))?;
        let shape = [bags.bag_count(), 1, table.layout().width()];
        let mut found = None;
        let sums = self.outputs.filled(py, shape, |out| {
            let cancel = &Cancel::default();
            let _room = handle.tables.make_room_for_step(handle.number, &[&bags], cancel)?;
            let pull = || table.pull_bags(bags, is_training, out, cancel);
            found = Some(Found(OmpTeam::scoped(team.map(|team| team.0), pull)?));
            Ok(())
        })?;
        Ok((sums, found))
    }

    /// The largest magnitude, or NaN if there is one.
    fn largest(
        &self,
        py: Python<'_>,
        gradient: PyReadonlyArray2<'_, f32>,
        team: Option<&PyOmpTeam>,
    ) -> PyResult<f32> {
        let (table, gradient) = (self.table.get().core()?, values(&gradient)?);
        let find = || table.largest_magnitude(gradient);
        Ok(py.detach(|| OmpTeam::scoped(team.map(|team| team.0), find)))
    }

    /// Whether a gradient of that magnitude may be pushed. If not, it raises or counts a skip.
    fn accepts(&self, largest: f32, place: &str) -> PyResult<bool> {
        if largest <= GRADIENT_BOUND {
            return Ok(true);
        }
        Ok(self.table.get().core()?.refuse_gradient(largest, place).map(|()| false)?)
    }

    fn push(
        &self,
        py: Python<'_>,
        pulls: Vec<Bound<'_, Found>>,
        gradient: PyReadonlyArray2<'_, f32>,
        shows: Option<PyReadonlyArray1<'_, f32>>,
        scale: f32,
        team: Option<&PyOmpTeam>,
    ) -> PyResult<()> {
        let handle = self.table.get();
        let table = handle.core()?;
        let pulls: Vec<_> = pulls.iter().map(|found| &found.get().0).collect();
        let gradients =
            BagGradients { values: values(&gradient)?, shows: optional_values(&shows)? };
        Ok(py.detach(|| {
            let cancel = &Cancel::default();
            let bags: Vec<_> = pulls.iter().map(|found| found.bags()).collect();
            let _room = handle.tables.make_room_for_step(handle.number, &bags, cancel)?;
            let push = || table.push_bags(&pulls, gradients, scale, cancel);
            OmpTeam::scoped(team.map(|team| team.0), push)
        })?)
    }

    /// The steps that seed rounding and admission, and the date of the latest base.
    fn progress(&self, py: Python<'_>) -> PyResult<(u64, Option<i32>)> {
        let table = self.table.get().core()?;
        let clock = py.detach(|| table.lock_exclusive(&Cancel::default()).map(|it| it.clock()))?;
        Ok((clock.steps, clock.date))
    }

    fn set_progress(&self, py: Python<'_>, steps: u64, date: Option<i32>) -> PyResult<()> {
        let table = self.table.get().core()?;
        Ok(py.detach(|| {
            table.lock_exclusive(&Cancel::default()).map(|mut exclusive| {
                exclusive.set_clock(crate::storage::Clock { steps, date, ..exclusive.clock() });
            })
        })?)
    }
}
