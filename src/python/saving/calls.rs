//! Saves, loads, exports and imports of tables.

use std::path::PathBuf;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

use super::storage::{Commit, Folder, PyExtras};
use crate::error::{Error, Result};
use crate::python::arrays::{optional_values, values};
use crate::python::config::optimizer;
use crate::python::gil::{LONG, interruptible};
use crate::python::table::Table;
use crate::saving::{self, Accessor, BaseOptions, Columns, PaddleFormat};
use crate::storage::ExportDtype;
use crate::table::Config;

/// What one commit wrote, on all ranks.
#[pyclass(module = "boxps._core", frozen, get_all)]
#[derive(Clone, Copy)]
pub struct Written {
    number: u64,
    rows: u64,
    removed: u64,
    bytes: u64,
}

impl From<saving::Written> for Written {
    fn from(saving::Written { number, rows, removed, bytes }: saving::Written) -> Self {
        Self { number, rows, removed, bytes }
    }
}

#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct WrittenBase {
    base: Written,
    checkpoint: Written,
}

/// The fields of the package's `Destination`.
#[derive(FromPyObject)]
pub struct Destination<'py> {
    folder: Bound<'py, Folder>,
    extras: PyExtras<'py>,
}

pub fn dtype_named(name: &str) -> Result<ExportDtype> {
    let found = ExportDtype::ALL.into_iter().find(|dtype| dtype.name() == name);
    found.ok_or_else(|| Error::Argument(format!("there is no dtype named '{name}'")))
}

#[pyfunction]
pub fn save(py: Python<'_>, table: &Table, to: Destination<'_>, keep: u64) -> PyResult<Written> {
    let tables = table.set()?;
    let folder = to.folder.get().core()?;
    let extras = to.extras.core()?;
    interruptible(py, LONG, |cancel| {
        saving::save(tables, &folder, &extras, keep, cancel).map(Written::from)
    })
}

/// Makes the next checkpoint a full one.
#[pyfunction]
pub fn forget_checkpoints(table: &Table) -> PyResult<()> {
    table.set()?.tables().iter().for_each(|table| table.journal().forget_checkpoints());
    Ok(())
}

/// Makes the id of the tables' first export repeatable.
#[pyfunction]
pub fn set_lineage(table: &Table, lineage: u64) -> PyResult<()> {
    table.set()?.tables().iter().for_each(|table| table.journal().lineage = lineage);
    Ok(())
}

#[pyfunction]
pub fn load(py: Python<'_>, table: &Table, commit: &Commit) -> PyResult<()> {
    let tables = table.set()?;
    interruptible(py, LONG, |cancel| saving::load(tables, &commit.0, cancel))
}

#[pyfunction]
pub fn save_base(
    table: &Bound<'_, Table>,
    base: Destination<'_>,
    checkpoint: Destination<'_>,
    date: Option<i32>,
    dtype: &str,
    keep: u64,
) -> PyResult<WrittenBase> {
    let tables = table.get().set()?;
    let folders = [base.folder.get().core()?, checkpoint.folder.get().core()?];
    let extras = [base.extras.core()?, checkpoint.extras.core()?];
    let options = BaseOptions { date, dtype: dtype_named(dtype)?, keep };
    let [base, checkpoint] = interruptible(table.py(), LONG, |cancel| {
        saving::save_base(tables, folders.each_ref(), extras.each_ref(), &options, cancel)
    })?;
    Ok(WrittenBase { base: base.into(), checkpoint: checkpoint.into() })
}

#[pyfunction]
pub fn save_delta(
    py: Python<'_>,
    table: &Table,
    to: Destination<'_>,
    dtype: &str,
) -> PyResult<Written> {
    let tables = table.set()?;
    let folder = to.folder.get().core()?;
    let extras = to.extras.core()?;
    interruptible(py, LONG, |cancel| {
        saving::save_delta(tables, &folder, &extras, dtype_named(dtype)?, cancel).map(Written::from)
    })
}

type Array<'py, T> = Option<PyReadonlyArray1<'py, T>>;

/// The fields of the package's `ImportedRows`.
#[derive(FromPyObject)]
pub struct ImportedRows<'py> {
    keys: PyReadonlyArray1<'py, u64>,
    has_vector: PyReadonlyArray1<'py, bool>,
    slot: Array<'py, f64>,
    unseen_days: Array<'py, f64>,
    delta_score: Array<'py, f64>,
    show: Array<'py, f64>,
    click: Array<'py, f64>,
    embed_w: Array<'py, f32>,
    embedx: Array<'py, f32>,
    expand: Array<'py, f32>,
    embed_state: Array<'py, f32>,
    embedx_state: Array<'py, f32>,
    expand_state: Array<'py, f32>,
}

#[pyfunction]
pub fn import_columns(table: &Bound<'_, Table>, rows: ImportedRows<'_>) -> PyResult<Imported> {
    let columns = Columns {
        keys: values(&rows.keys)?,
        scalars: [
            optional_values(&rows.slot)?,
            optional_values(&rows.unseen_days)?,
            optional_values(&rows.delta_score)?,
            optional_values(&rows.show)?,
            optional_values(&rows.click)?,
        ],
        has_vector: values(&rows.has_vector)?,
        weights: [
            optional_values(&rows.embed_w)?,
            optional_values(&rows.embedx)?,
            optional_values(&rows.expand)?,
        ],
        states: [
            optional_values(&rows.embed_state)?,
            optional_values(&rows.embedx_state)?,
            optional_values(&rows.expand_state)?,
        ],
    };
    let py = table.py();
    let table = table.get();
    let core = table.core()?;
    let counts = interruptible(py, LONG, |cancel| {
        let _room = table.make_room(columns.keys.len() as u64, cancel)?;
        saving::import_columns(core, &columns, cancel)
    })?;
    Ok(Imported::new(counts, &core.config()))
}

/// The fields of the package's `PaddleFormat`.
#[derive(FromPyObject)]
pub struct Paddle<'py> {
    is_dymf: bool,
    optimizer: Option<Bound<'py, PyAny>>,
    embedx_optimizer: Option<Bound<'py, PyAny>>,
    table_id: u32,
}

#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct Imported {
    rows: u64,
    skipped_lines: u64,
    unservable: u64,
    evictable: u64,
    shows_to_last: f64,
}

impl Imported {
    pub(super) fn new(counts: saving::Imported, config: &Config) -> Self {
        let saving::Imported { rows, skipped_lines, unservable, evictable } = counts;
        Self { rows, skipped_lines, unservable, evictable, shows_to_last: config.shows_to_last() }
    }
}

impl Paddle<'_> {
    fn format(&self, table: &Table) -> PyResult<PaddleFormat> {
        let Self { is_dymf, table_id, .. } = self;
        let rules = [&self.optimizer, &self.embedx_optimizer];
        let own = table.core()?.config().optimizers();
        let rule = |part: usize| rules[part].as_ref().map_or(Ok(own[part]), optimizer);
        let accessor = if *is_dymf { Accessor::Dymf } else { Accessor::Common };
        Ok(PaddleFormat { accessor, optimizers: [rule(0)?, rule(1)?], table_id: *table_id })
    }
}

#[pyfunction]
pub fn import_paddle(
    py: Python<'_>,
    table: &Table,
    model: PathBuf,
    format: Paddle<'_>,
    skip_bad_lines: bool,
) -> PyResult<Imported> {
    let format = format.format(table)?;
    let core = table.core()?;
    let counts = interruptible(py, LONG, |cancel| {
        // The files' keys have not been counted yet.
        let _room = table.make_room(u64::MAX, cancel)?;
        saving::import_paddle(core, &model, &format, skip_bad_lines, cancel)
    })?;
    Ok(Imported::new(counts, &core.config()))
}

#[pyfunction]
pub fn export_paddle(
    py: Python<'_>,
    table: &Table,
    model: PathBuf,
    format: Paddle<'_>,
    shards: usize,
) -> PyResult<u64> {
    let format = format.format(table)?;
    let table = table.core()?;
    interruptible(py, LONG, |cancel| saving::export_paddle(table, &model, &format, shards, cancel))
}
