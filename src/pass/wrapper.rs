//! A model's tables, their device, and the one pass that may be open on them.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock, Weak};

use super::counted::CountedOccurrences;
use super::gradients::check_len;
use super::step::OpenTable;
use super::table_keys::row_numbers;
use super::{Batch, Gradient, Pass, RankData, StepOptions, exchange, step};
use crate::device::{self, Device, OutputArray, PullSpec};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::runtime::{Cancel, read, write};
use crate::table::{PinnedRows, Table, TableSet};

/// The pass ends when this is dropped.
struct PassOwner(Arc<Pass>);

impl Deref for PassOwner {
    type Target = Arc<Pass>;

    fn deref(&self) -> &Arc<Pass> {
        &self.0
    }
}

impl Drop for PassOwner {
    fn drop(&mut self) {
        self.has_ended.store(true, Ordering::Relaxed);
    }
}

struct OpenPass {
    pass: PassOwner,
    tables: Vec<OpenTable>,
}

struct WrapperState {
    /// By table. All are the same processor.
    devices: Vec<Box<dyn Device>>,
    open: Option<OpenPass>,
    /// Days since 1970.
    date: Option<i32>,
}

pub struct Wrapper {
    tables: Arc<TableSet>,
    ordinal: Option<u32>,
    state: RwLock<WrapperState>,
    is_testing: AtomicBool,
    is_finalized: AtomicBool,
}

impl Wrapper {
    pub fn new(tables: Arc<TableSet>, device: &str) -> Result<Arc<Self>> {
        let devices = open_devices(&tables, device)?;
        let ordinal = devices[0].ordinal();
        let state = RwLock::new(WrapperState { devices, open: None, date: None });
        Ok(Arc::new(Self {
            tables,
            ordinal,
            state,
            is_testing: false.into(),
            is_finalized: false.into(),
        }))
    }

    /// The number of its GPU, if it has one.
    pub fn ordinal(&self) -> Option<u32> {
        self.ordinal
    }

    pub fn tables(&self) -> &Arc<TableSet> {
        &self.tables
    }

    /// The default one.
    pub fn table(&self) -> &Arc<Table> {
        self.tables.default_table()
    }

    pub fn ranks(&self) -> &Ranks {
        self.tables.ranks()
    }

    /// The date of the latest pass that had one.
    pub fn date(&self) -> Option<i32> {
        read(&self.state).date
    }

    pub fn set_test_mode(&self, is_testing: bool) {
        self.is_testing.store(is_testing, Ordering::Relaxed);
    }

    pub fn is_testing(&self) -> bool {
        self.is_testing.load(Ordering::Relaxed)
    }

    /// Fails in a forked child, and once the wrapper is finalized.
    pub fn check_usable(&self) -> Result<()> {
        self.tables.runtime().process().check()?;
        if self.is_finalized.load(Ordering::Relaxed) {
            return Err(Error::state("this BoxWrapper has been finalized"));
        }
        Ok(())
    }

    /// Ends any open pass and refuses further ones. The tables stay usable.
    pub fn finalize(&self) -> Result<()> {
        self.is_finalized.store(true, Ordering::Relaxed);
        let mut state = write(&self.state);
        let outcome = state.close(true, self.is_testing());
        // This frees a GPU's memory.
        state.devices = open_devices(&self.tables, "cpu")?;
        outcome
    }

    pub(super) fn check_no_pass_is_open(&self) -> Result<()> {
        read(&self.state).check_no_pass_is_open()
    }

    pub(super) fn is_open(&self, pass: &Weak<Pass>) -> bool {
        read(&self.state).open.as_ref().is_some_and(|open| open.is(pass))
    }

    /// Takes `pinned` only on success. Returns `None` if a pin is stale.
    pub(super) fn begin_pass(
        &self,
        data: &RankData,
        pinned: &mut Vec<PinnedRows>,
        date: Option<i32>,
        cancel: &Cancel,
    ) -> Result<Option<Weak<Pass>>> {
        let mut state = write(&self.state);
        self.check_usable()?;
        state.check_no_pass_is_open()?;
        let mut tables = Vec::new();
        for (number, pin) in pinned.iter().enumerate() {
            let Some(rows) = pin.open_pass()? else { return Ok(None) };
            tables.push(OpenTable { rows, counted: nothing_counted(data, number), pushes: 0 });
        }
        let mut open = OpenPass { pass: self.new_pass(data, pinned), tables };
        open.begin_on(&mut state.devices, cancel)?;
        pinned.clear();
        let handle = Arc::downgrade(&open.pass);
        state.open = Some(open);
        state.date = date.or(state.date);
        Ok(Some(handle))
    }

    fn new_pass(&self, data: &RankData, pinned: &[PinnedRows]) -> PassOwner {
        PassOwner(Arc::new(Pass::new(data.clone(), row_numbers(pinned), self.ordinal.is_none())))
    }

    /// Whether this is the open pass, and has had a push.
    pub(super) fn has_pushed(&self, pass: &Weak<Pass>) -> bool {
        read(&self.state).open.as_ref().is_some_and(|open| open.is(pass) && open.has_pushed())
    }

    pub(super) fn end_pass(&self, pass: &Weak<Pass>, need_save_delta: bool) -> Result<()> {
        let mut state = write(&self.state);
        if !state.open.as_ref().is_some_and(|open| open.is(pass)) {
            return Err(no_open_pass());
        }
        state.close(need_save_delta, self.is_testing())
    }

    /// Goes on with the open pass, but on other records. If the device fails, the pass ends.
    pub(super) fn replace_records(
        &self,
        pass: &Weak<Pass>,
        data: &RankData,
        pinned: Vec<PinnedRows>,
    ) -> Result<Weak<Pass>> {
        let state = &mut *write(&self.state);
        let open = state.open.take_if(|open| open.is(pass));
        let mut open = open.ok_or_else(no_open_pass)?;
        open.pass = self.new_pass(data, &pinned);
        end_on(&mut state.devices, &mut open.tables)?;
        for (number, (table, pinned)) in open.tables.iter_mut().zip(pinned).enumerate() {
            table.rows.switch_to(pinned)?;
            if table.pushes == 0 {
                table.counted = nothing_counted(data, number);
            }
        }
        // Not cancelled, since that too would end the pass.
        open.begin_on(&mut state.devices, &Cancel::default()).map_err(|error| {
            Error::Device(format!("{error}; the pass has ended, with its updates kept"))
        })?;
        let handle = Arc::downgrade(&open.pass);
        state.open = Some(open);
        Ok(handle)
    }

    pub fn pull(&self, batch: &Batch, spec: PullSpec<'_>, out: OutputArray<'_>) -> Result<()> {
        let state = read(&self.state);
        let open = state.open.as_ref().filter(|open| open.is(&batch.pass));
        let open = open.ok_or_else(|| not_in_open_pass(batch))?;
        let spec = PullSpec { is_training: spec.is_training && !self.is_testing(), ..spec };
        let lookup = batch.lookup(&open.pass, spec)?;
        let OpenTable { rows, pushes, .. } = &open.tables[spec.table];
        let device = &*state.devices[spec.table];
        let columns = rows.table().layout().columns(spec.has_counts);
        check_len("out", out.len(), lookup.output_rows() * columns)?;
        let Some(plan) = batch.plans.get(spec.table) else { return device.pull(rows, lookup, out) };
        let fetched =
            exchange::fetch_rows(&open.pass, device, rows, self.ranks(), plan, spec, *pushes)?;
        device.reducer().pool(rows.table(), bytemuck::cast_slice(&fetched), lookup, out)
    }

    /// Updates each key once, in all tables or in none. Returns false if a bad gradient was skipped.
    pub fn push(&self, gradients: &[Gradient<'_>], options: StepOptions) -> Result<bool> {
        let WrapperState { devices, open, .. } = &mut *write(&self.state);
        let is_open = |batch: &Batch| open.as_ref().is_some_and(|open| open.is(&batch.pass));
        if let Some(stale) = gradients.iter().find(|gradient| !is_open(gradient.batch)) {
            return Err(not_in_open_pass(stale.batch));
        }
        match open {
            Some(OpenPass { pass, tables }) if !self.is_testing() => {
                step::apply(pass, devices, tables, self.ranks(), gradients, options)
            }
            _ => Ok(true),
        }
    }
}

impl WrapperState {
    fn check_no_pass_is_open(&self) -> Result<()> {
        match self.open {
            Some(_) => Err(Error::state("a pass is already open; call end_pass() on it first")),
            None => Ok(()),
        }
    }

    fn close(&mut self, need_save_delta: bool, is_testing: bool) -> Result<()> {
        let Some(mut open) = self.open.take() else { return Ok(()) };
        // Evaluation must not change what the next delta contains.
        let is_due = (open.has_pushed() || !is_testing).then_some(need_save_delta);
        for OpenTable { rows, pushes, .. } in &mut open.tables {
            rows.is_due = is_due;
            if *pushes > 0 {
                rows.table().count_records(open.pass.size().records);
            }
        }
        end_on(&mut self.devices, &mut open.tables)
    }
}

fn open_devices(tables: &TableSet, name: &str) -> Result<Vec<Box<dyn Device>>> {
    tables.tables().iter().map(|_| device::open(name)).collect()
}

fn nothing_counted(data: &RankData, table: usize) -> CountedOccurrences {
    CountedOccurrences::new(data.records.len(), data.tables[table].slots.len())
}

/// Ends the pass on each of these devices, even after one has failed, and returns the first error.
fn end_on(devices: &mut [Box<dyn Device>], tables: &mut [OpenTable]) -> Result<()> {
    let mut outcome = Ok(());
    for (device, table) in devices.iter_mut().zip(tables) {
        outcome = outcome.and(device.end_pass(&mut table.rows));
    }
    outcome
}

impl OpenPass {
    /// After an error, no device has the pass.
    fn begin_on(&mut self, devices: &mut [Box<dyn Device>], cancel: &Cancel) -> Result<()> {
        for number in 0..devices.len() {
            let features = self.pass.device_features(number);
            let begun = devices[number].begin_pass(&self.tables[number].rows, features, cancel);
            if begun.is_err() {
                return begun.and(end_on(&mut devices[..number], &mut self.tables));
            }
        }
        Ok(())
    }

    fn has_pushed(&self) -> bool {
        self.tables.iter().any(|table| table.pushes > 0)
    }

    fn is(&self, pass: &Weak<Pass>) -> bool {
        Arc::as_ptr(&self.pass) == pass.as_ptr()
    }
}

pub(super) fn no_open_pass() -> Error {
    Error::state("this dataset has no open pass; call begin_pass() first")
}

/// Why a batch is not one of the open pass.
fn not_in_open_pass(batch: &Batch) -> Error {
    match batch.pass() {
        Ok(_) => Error::state("this batch belongs to a pass of another BoxWrapper"),
        Err(has_ended) => has_ended,
    }
}
