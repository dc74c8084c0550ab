//! Loads a checkpoint into tables that differ from its own.

use std::collections::BTreeMap;

use pyo3::prelude::*;

use super::calls::Imported;
use super::storage::Commit;
use crate::python::gil::{LONG, interruptible};
use crate::python::table::Table;
use crate::saving;

/// The fields of the package's `Route`.
#[derive(FromPyObject)]
struct Route {
    table: String,
    slot: Option<u32>,
    random_columns: Vec<usize>,
    random_range: f32,
}

/// The fields of the package's `TableRoutes`.
#[derive(FromPyObject)]
pub struct TableRoutes {
    name: String,
    by_slot: BTreeMap<u32, Vec<Route>>,
    of_other_slots: Vec<Route>,
    of_unknown_slot: Option<Vec<Route>>,
    is_retuned: [bool; 2],
}

/// Returns the fields of `Transferred`.
#[pyfunction]
pub fn transfer(
    py: Python<'_>,
    table: &Table,
    commit: &Commit,
    routes: Vec<TableRoutes>,
) -> PyResult<(BTreeMap<u32, u64>, Vec<u64>, u64)> {
    let tables = table.set()?;
    let numbered = |routes: Vec<Route>| -> PyResult<Vec<_>> {
        let convert = |Route { table, slot, random_columns, random_range }| {
            let table = tables.number_of(&table)?;
            Ok(saving::Route { table, slot, random_columns, random_range })
        };
        routes.into_iter().map(convert).collect()
    };
    let convert = |TableRoutes { name, by_slot, of_other_slots, of_unknown_slot, is_retuned }| {
        let by_slot = by_slot.into_iter().map(|(slot, routes)| Ok((slot, numbered(routes)?)));
        let by_slot = by_slot.collect::<PyResult<_>>()?;
        let of_other_slots = numbered(of_other_slots)?;
        let of_unknown_slot = of_unknown_slot.map(numbered).transpose()?;
        Ok(saving::TableRoutes { name, by_slot, of_other_slots, of_unknown_slot, is_retuned })
    };
    let routes = routes.into_iter().map(convert).collect::<PyResult<Vec<_>>>()?;
    let saving::Transferred { dropped, of_unknown_slot, superseded } =
        interruptible(py, LONG, |cancel| saving::transfer(tables, &commit.0, &routes, cancel))?;
    Ok((dropped, of_unknown_slot, superseded))
}

#[pyfunction]
pub fn count_unshown(
    py: Python<'_>,
    table: &Table,
    uncounted_slots: Vec<u32>,
) -> PyResult<Imported> {
    let table = table.core()?;
    let counts =
        interruptible(py, LONG, |cancel| saving::count_unshown(table, &uncounted_slots, cancel))?;
    Ok(Imported::new(counts, &table.config()))
}
