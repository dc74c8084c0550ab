//! A table, its device, and the one pass that may be open on them.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock, Weak};

use super::gradients::check_len;
use super::ledger::Ledger;
use super::{Batch, Gradient, Pass, Portion, StepOptions, exchange, step};
use crate::device::{self, Cpu, Device, Output, Pick};
use crate::error::{Error, Result};
use crate::runtime::{Cancel, read, write};
use crate::table::{Hold, PassRows, Table};

/// The pass ends when this is dropped.
struct Owner(Arc<Pass>);

impl Deref for Owner {
    type Target = Arc<Pass>;

    fn deref(&self) -> &Arc<Pass> {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.has_ended.store(true, Ordering::Relaxed);
    }
}

struct OpenPass {
    pass: Owner,
    ledger: Ledger,
    pushes: u64,
    // Dropped in this order, so that closing the rows frees what the hold leaves behind.
    _hold: Hold,
    rows: PassRows,
}

struct State {
    device: Box<dyn Device>,
    open: Option<OpenPass>,
    /// Days since 1970.
    date: Option<i32>,
}

pub struct Wrapper {
    table: Arc<Table>,
    ordinal: Option<u32>,
    state: RwLock<State>,
    is_testing: AtomicBool,
    is_finalized: AtomicBool,
}

impl Wrapper {
    pub fn new(table: Arc<Table>, device: &str) -> Result<Arc<Self>> {
        let device = device::open(device)?;
        let (ordinal, state) =
            (device.ordinal(), RwLock::new(State { device, open: None, date: None }));
        Ok(Arc::new(Self {
            table,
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

    pub fn table(&self) -> &Arc<Table> {
        &self.table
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
        self.table.process().check()?;
        if self.is_finalized.load(Ordering::Relaxed) {
            return Err(Error::state("this BoxWrapper has been finalized"));
        }
        Ok(())
    }

    /// Ends any open pass and refuses further ones. The table stays usable.
    pub fn finalize(&self) -> Result<()> {
        self.is_finalized.store(true, Ordering::Relaxed);
        let mut state = write(&self.state);
        let outcome = state.close(true, self.is_testing());
        // This gives back a GPU's memory.
        state.device = device::open("cpu")?;
        outcome
    }

    pub(super) fn check_no_pass_is_open(&self) -> Result<()> {
        read(&self.state).check_no_pass_is_open()
    }

    pub(super) fn is_open(&self, pass: &Weak<Pass>) -> bool {
        read(&self.state).open.as_ref().is_some_and(|open| open.is(pass))
    }

    /// Takes the hold only on success. Returns `None` if the hold is void.
    pub(super) fn begin_pass(
        &self,
        portion: &Portion,
        hold: &mut Option<Hold>,
        date: Option<i32>,
        cancel: &Cancel,
    ) -> Result<Option<Weak<Pass>>> {
        let mut state = write(&self.state);
        self.check_usable()?;
        state.check_no_pass_is_open()?;
        let rows = self.table.open_pass()?;
        let Some(fed) = hold.take_if(|hold| !hold.is_void()) else { return Ok(None) };
        let pass = self.new_pass(portion, &fed);
        if let Err(error) = state.device.begin_pass(&rows, pass.on_device(), cancel) {
            *hold = Some(fed);
            return Err(error);
        }
        let (handle, ledger) = (Arc::downgrade(&pass), Ledger::new(&portion.records));
        state.open = Some(OpenPass { pass, ledger, pushes: 0, _hold: fed, rows });
        state.date = date.or(state.date);
        Ok(Some(handle))
    }

    fn new_pass(&self, portion: &Portion, hold: &Hold) -> Owner {
        let (portion, numbers) = (portion.clone(), Arc::clone(hold.row_numbers()));
        let is_on_cpu = self.ordinal.is_none();
        Owner(Arc::new(Pass { portion, numbers, is_on_cpu, has_ended: false.into() }))
    }

    /// Whether this is the open pass, and has had a push.
    pub(super) fn has_pushed(&self, pass: &Weak<Pass>) -> bool {
        read(&self.state).open.as_ref().is_some_and(|open| open.is(pass) && open.pushes > 0)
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
        portion: &Portion,
        hold: Hold,
    ) -> Result<Weak<Pass>> {
        let state = &mut *write(&self.state);
        let open = state.open.take_if(|open| open.is(pass));
        let mut old = open.ok_or_else(no_open_pass)?;
        let pass = self.new_pass(portion, &hold);
        state.device.end_pass(&mut old.rows)?;
        // Not cancelled, since that too would end the pass.
        let begun = state.device.begin_pass(&old.rows, pass.on_device(), &Cancel::default());
        begun.map_err(|error| {
            Error::Device(format!("{error}; the pass has ended, with its updates kept"))
        })?;
        let handle = Arc::downgrade(&pass);
        let OpenPass { ledger, pushes, rows, .. } = old;
        let ledger = if pushes == 0 { Ledger::new(&portion.records) } else { ledger };
        state.open = Some(OpenPass { pass, ledger, pushes, _hold: hold, rows });
        Ok(handle)
    }

    pub fn pull(&self, batch: &Batch, pick: Pick<'_>, out: Output<'_>) -> Result<()> {
        let (state, records) = (read(&self.state), batch.records());
        let open = state.open.as_ref().filter(|open| open.is(&batch.pass));
        let open = open.ok_or_else(|| foreign(batch))?;
        let lookup = batch.lookup(&open.pass, &records, pick)?;
        let columns = self.table.layout().columns(pick.has_counts);
        check_len("out", out.len(), lookup.rows() * columns)?;
        let Some(plan) = &batch.plan else { return state.device.pull(&open.rows, lookup, out) };
        let rows = exchange::fetch(&open.pass, &*state.device, &open.rows, plan, open.pushes)?;
        Cpu::pool_fetched(&self.table, bytemuck::cast_slice(&rows), lookup, out.on_host()?);
        Ok(())
    }

    /// Updates each key once. Returns false if a bad gradient was skipped.
    pub fn push(&self, gradients: &[Gradient<'_>], options: StepOptions) -> Result<bool> {
        let State { device, open, .. } = &mut *write(&self.state);
        let is_open = |batch: &Batch| open.as_ref().is_some_and(|open| open.is(&batch.pass));
        if let Some(stale) = gradients.iter().find(|gradient| !is_open(gradient.batch)) {
            return Err(foreign(stale.batch));
        }
        match open {
            Some(OpenPass { pass, rows, ledger, pushes, .. })
                if !(self.is_testing() || gradients.is_empty()) =>
            {
                *pushes += 1;
                step::apply(pass, &mut **device, rows, ledger, gradients, options)
            }
            _ => Ok(true),
        }
    }
}

impl State {
    fn check_no_pass_is_open(&self) -> Result<()> {
        match self.open {
            Some(_) => Err(Error::state("a pass is already open; call end_pass() on it first")),
            None => Ok(()),
        }
    }

    fn close(&mut self, need_save_delta: bool, is_testing: bool) -> Result<()> {
        let Some(mut open) = self.open.take() else { return Ok(()) };
        // Evaluation must not change what the next delta holds.
        open.rows.is_due = (open.pushes > 0 || !is_testing).then_some(need_save_delta);
        self.device.end_pass(&mut open.rows)
    }
}

impl OpenPass {
    fn is(&self, pass: &Weak<Pass>) -> bool {
        Arc::as_ptr(&self.pass) == pass.as_ptr()
    }
}

pub(super) fn no_open_pass() -> Error {
    Error::state("this dataset has no open pass; call begin_pass() first")
}

/// Why a batch is not one of the open pass.
fn foreign(batch: &Batch) -> Error {
    match batch.pass() {
        Ok(_) => Error::state("this batch belongs to a pass of another BoxWrapper"),
        Err(has_ended) => has_ended,
    }
}
