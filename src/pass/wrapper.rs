//! A table, its device, and the one pass that may be open on them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock, Weak};

use super::batch::pass_has_ended;
use super::{Batch, Gradient, Pass, Pick, StepOptions, step};
use crate::device::{self, Device};
use crate::error::{Error, Result};
use crate::feed::Records;
use crate::table::{Hold, PassRows, Table};
use crate::threads::{read, write};

struct OpenPass {
    pass: Arc<Pass>,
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
    state: RwLock<State>,
    is_testing: AtomicBool,
    is_finalized: AtomicBool,
}

impl Wrapper {
    pub fn new(table: Arc<Table>, device: &str) -> Result<Arc<Self>> {
        let state = RwLock::new(State { device: device::open(device)?, open: None, date: None });
        Ok(Arc::new(Self { table, state, is_testing: false.into(), is_finalized: false.into() }))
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
        write(&self.state).close()
    }

    pub(super) fn check_no_pass_is_open(&self) -> Result<()> {
        read(&self.state).check_no_pass_is_open()
    }

    pub(super) fn is_open(&self, pass: &Weak<Pass>) -> bool {
        read(&self.state).open.as_ref().is_some_and(|open| open.is(pass))
    }

    /// Takes the hold only on success.
    pub(super) fn begin_pass(
        &self,
        records: &Arc<Records>,
        hold: &mut Option<Hold>,
        date: Option<i32>,
    ) -> Result<Weak<Pass>> {
        let mut state = write(&self.state);
        self.check_usable()?;
        state.check_no_pass_is_open()?;
        let rows = self.table.open_pass()?;
        let fed = hold.take().ok_or_else(|| Error::state("the pass has not been fed"))?;
        let numbers = Arc::clone(fed.row_numbers());
        if let Err(error) = state.device.begin_pass(&rows, &numbers) {
            *hold = Some(fed);
            return Err(error);
        }
        let pass =
            Arc::new(Pass { records: Arc::clone(records), numbers, has_counted: false.into() });
        let handle = Arc::downgrade(&pass);
        state.open = Some(OpenPass { pass, _hold: fed, rows });
        state.date = date.or(state.date);
        Ok(handle)
    }

    pub(super) fn end_pass(&self, pass: &Weak<Pass>) -> Result<()> {
        let mut state = write(&self.state);
        if !state.open.as_ref().is_some_and(|open| open.is(pass)) {
            return Err(super::dataset::no_open_pass());
        }
        state.close()
    }

    /// Goes on with the open pass, but on other records. If the device fails, the pass ends.
    pub(super) fn replace_records(
        &self,
        pass: &Weak<Pass>,
        records: &Arc<Records>,
        hold: Hold,
    ) -> Result<Weak<Pass>> {
        let state = &mut *write(&self.state);
        let open = state.open.take_if(|open| open.is(pass));
        let OpenPass { pass: old, mut rows, .. } = open.ok_or_else(super::dataset::no_open_pass)?;
        let numbers = Arc::clone(hold.row_numbers());
        state.device.end_pass(&mut rows)?;
        state.device.begin_pass(&rows, &numbers)?;
        let has_counted = old.has_counted.load(Ordering::Relaxed).into();
        let pass = Arc::new(Pass { records: Arc::clone(records), numbers, has_counted });
        let handle = Arc::downgrade(&pass);
        state.open = Some(OpenPass { pass, _hold: hold, rows });
        Ok(handle)
    }

    pub fn pull(&self, batch: &Batch, pick: Pick<'_>, out: &mut [f32]) -> Result<()> {
        let state = read(&self.state);
        let open = state.open.as_ref().filter(|open| open.is(&batch.pass));
        let open = open.ok_or_else(|| foreign(batch))?;
        let bags = batch.pick(&open.pass, pick)?;
        let columns = self.table.layout().columns(pick.has_counts);
        step::check_len("out", out, bags.view().len() * columns)?;
        state.device.pull(&open.rows, bags.view(), pick.has_counts, out)
    }

    /// Updates each key once. Returns false if a bad gradient was skipped.
    pub fn push(&self, gradients: &[Gradient<'_>], options: StepOptions) -> Result<bool> {
        let State { device, open, .. } = &mut *write(&self.state);
        let is_open = |batch: &Batch| open.as_ref().is_some_and(|open| open.is(&batch.pass));
        if let Some(stale) = gradients.iter().find(|gradient| !is_open(gradient.batch)) {
            return Err(foreign(stale.batch));
        }
        match open {
            Some(OpenPass { pass, rows, .. }) if !(self.is_testing() || gradients.is_empty()) => {
                step::apply(pass, &mut **device, rows, gradients, options)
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

    fn close(&mut self) -> Result<()> {
        self.open.take().map_or(Ok(()), |mut open| self.device.end_pass(&mut open.rows))
    }
}

impl OpenPass {
    fn is(&self, pass: &Weak<Pass>) -> bool {
        Arc::as_ptr(&self.pass) == pass.as_ptr()
    }
}

/// Why a batch is not one of the open pass.
fn foreign(batch: &Batch) -> Error {
    match batch.pass() {
        Ok(_) => Error::state("this batch belongs to a pass of another BoxWrapper"),
        Err(_) => pass_has_ended(),
    }
}
