//! Saves, loads, exports and imports of a `Table`, and `ServingTable`.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::arrays::{optional_values, values};
use super::config::{default_threads, optimizer};
use super::gil::{LONG, interruptible};
use super::storage::{Commit, Folder, PyExtras};
use super::table::Table;
use crate::runtime::Runtime;
use crate::saving::{self, Accessor, BaseOptions, Columns, PaddleFormat, Written};
use crate::simd::Simd;
use crate::table::{Dtype, KeyPartition};

/// The commit's number, and its rows, removals and bytes.
type Figures = (u64, u64, u64, u64);

fn figures(Written { number, rows, removed, bytes }: Written) -> Figures {
    (number, rows, removed, bytes)
}

#[pyfunction]
pub fn save(
    py: Python<'_>,
    table: &Table,
    folder: &Folder,
    extras: PyExtras<'_>,
    keep: u64,
    is_full: bool,
) -> PyResult<Figures> {
    let tables = table.set()?;
    let folder = folder.core()?;
    let extras = extras.core()?;
    interruptible(py, LONG, |cancel| {
        if is_full {
            tables.default_table().lock_exclusive(cancel)?.journal().forget_checkpoints();
        }
        saving::save(tables, &folder, &extras, keep, cancel).map(figures)
    })
}

#[pyfunction]
pub fn load(py: Python<'_>, table: &Table, commit: &Commit) -> PyResult<()> {
    let tables = table.set()?;
    interruptible(py, LONG, |cancel| saving::load(tables, &commit.0, cancel))
}

/// Each pair is for the base and for the checkpoint.
#[pyfunction]
pub fn save_base(
    table: &Bound<'_, Table>,
    folders: [Bound<'_, Folder>; 2],
    extras: [PyExtras<'_>; 2],
    date: Option<i32>,
    is_float16: bool,
    keep: u64,
) -> PyResult<[Figures; 2]> {
    let py = table.py();
    let tables = table.get().set()?;
    let folders = [folders[0].get().core()?, folders[1].get().core()?];
    let extras = [extras[0].core()?, extras[1].core()?];
    let options = BaseOptions { date, dtype: Dtype::from_float16_flag(is_float16), keep };
    interruptible(py, LONG, |cancel| {
        Ok(saving::save_base(tables, folders.each_ref(), extras.each_ref(), &options, cancel)?
            .map(figures))
    })
}

/// A `lineage` makes the id of a table's first export repeatable.
#[pyfunction]
pub fn save_delta(
    py: Python<'_>,
    table: &Table,
    folder: &Folder,
    extras: PyExtras<'_>,
    is_float16: bool,
    lineage: Option<u64>,
) -> PyResult<Figures> {
    let tables = table.set()?;
    let folder = folder.core()?;
    let extras = extras.core()?;
    interruptible(py, LONG, |cancel| {
        if let Some(lineage) = lineage {
            tables.default_table().lock_exclusive(cancel)?.journal().lineage = lineage;
        }
        saving::save_delta(tables, &folder, &extras, Dtype::from_float16_flag(is_float16), cancel)
            .map(figures)
    })
}

type Array<'py, T> = Option<PyReadonlyArray1<'py, T>>;

fn slices<'a, T: numpy::Element, const N: usize>(
    arrays: &'a [Array<'_, T>; N],
) -> PyResult<[Option<&'a [T]>; N]> {
    let mut slices = [None; N];
    for (slice, array) in slices.iter_mut().zip(arrays) {
        *slice = optional_values(array)?;
    }
    Ok(slices)
}

#[pyfunction]
pub fn import_columns(
    table: &Bound<'_, Table>,
    keys: PyReadonlyArray1<'_, u64>,
    scalars: [Array<'_, f64>; 5],
    has_vector: PyReadonlyArray1<'_, bool>,
    weights: [Array<'_, f32>; 3],
    states: [Array<'_, f32>; 3],
) -> PyResult<()> {
    let columns = Columns {
        keys: values(&keys)?,
        scalars: slices(&scalars)?,
        has_vector: values(&has_vector)?,
        weights: slices(&weights)?,
        states: slices(&states)?,
    };
    let py = table.py();
    let table = table.get().core()?;
    interruptible(py, LONG, |cancel| saving::import_columns(table, &columns, cancel))
}

/// Whether the accessor is the GPU server's; the two rules, unless they are the table's; its id.
#[derive(FromPyObject)]
pub struct Paddle<'py>(bool, [Option<Bound<'py, PyAny>>; 2], u32);

impl Paddle<'_> {
    fn format(&self, table: &Table) -> PyResult<PaddleFormat> {
        let Self(is_dymf, rules, table_id) = self;
        let own = table.0.default_table().config().optimizers();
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
) -> PyResult<[u64; 2]> {
    let format = format.format(table)?;
    let table = table.core()?;
    interruptible(py, LONG, |cancel| {
        saving::import_paddle(table, &model, &format, skip_bad_lines, cancel)
    })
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

#[pyclass(module = "boxps._core", frozen)]
pub struct ServingTable(saving::ServingTable);

#[pymethods]
impl ServingTable {
    #[new]
    fn new(
        py: Python<'_>,
        folder: &Folder,
        threads: Option<usize>,
        task: u32,
        tasks: NonZeroU32,
    ) -> PyResult<Self> {
        let folder = folder.core()?;
        let threads = default_threads(threads);
        let simd = Simd::from_env()?;
        interruptible(py, LONG, |cancel| {
            saving::ServingTable::open(
                &folder,
                KeyPartition { index: task, count: tasks },
                Runtime::new(threads, simd)?,
                cancel,
            )
            .map(Self)
        })
    }

    #[getter]
    fn table(&self) -> Table {
        Table(Arc::clone(self.0.tables()))
    }

    fn apply(&self, py: Python<'_>, folder: &Folder) -> PyResult<bool> {
        self.0.table().process().check()?;
        interruptible(py, LONG, |cancel| self.0.apply(&folder.core()?, cancel))
    }

    fn version(&self) -> PyResult<String> {
        self.0.table().process().check()?;
        Ok(self.0.id())
    }

    /// The latest export that it has applied.
    fn commit(&self) -> PyResult<Commit> {
        self.0.table().process().check()?;
        Ok(Commit(self.0.version().commit))
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        self.0.table().process().check()?;
        Ok(PyBytes::new(py, &self.0.version().tensors))
    }
}
