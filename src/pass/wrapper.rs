//! A model's tables, their device, and the one pass that may be open on them.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock, Weak};

use super::counted::CountedOccurrences;
use super::gradients::check_len;
use super::{Batch, Gradient, Pass, RankData, StepOptions, exchange, step};
use crate::device::{self, Device, OutputArray, PullSpec};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::runtime::{Cancel, read, write};
use crate::table::{PassRows, PinnedRows, Table, TableSet};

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
    counted: CountedOccurrences,
    pushes: u64,
    rows: PassRows,
}

struct WrapperState {
    device: Box<dyn Device>,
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
        let device = device::open(device)?;
        let ordinal = device.ordinal();
        let state = RwLock::new(WrapperState { device, open: None, date: None });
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

    /// The table that all slots are embedded in.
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

    /// Ends any open pass and refuses further ones. The table stays usable.
    pub fn finalize(&self) -> Result<()> {
        self.is_finalized.store(true, Ordering::Relaxed);
        let mut state = write(&self.state);
        let outcome = state.close(true, self.is_testing());
        // This frees a GPU's memory.
        state.device = device::open("cpu")?;
        outcome
    }

    pub(super) fn check_no_pass_is_open(&self) -> Result<()> {
        read(&self.state).check_no_pass_is_open()
    }

    pub(super) fn is_open(&self, pass: &Weak<Pass>) -> bool {
        read(&self.state).open.as_ref().is_some_and(|open| open.is(pass))
    }

    /// Takes `pinned` only on success. Returns `None` if the pin is stale.
    pub(super) fn begin_pass(
        &self,
        data: &RankData,
        pinned: &mut Option<PinnedRows>,
        date: Option<i32>,
        cancel: &Cancel,
    ) -> Result<Option<Weak<Pass>>> {
        let mut state = write(&self.state);
        self.check_usable()?;
        state.check_no_pass_is_open()?;
        let Some(pin) = pinned else { return Ok(None) };
        let Some(rows) = pin.open_pass()? else { return Ok(None) };
        let pass = self.new_pass(data, pin);
        state.device.begin_pass(&rows, pass.device_features(), cancel)?;
        *pinned = None;
        let handle = Arc::downgrade(&pass);
        let counted = CountedOccurrences::new(&data.records);
        state.open = Some(OpenPass { pass, counted, pushes: 0, rows });
        state.date = date.or(state.date);
        Ok(Some(handle))
    }

    fn new_pass(&self, data: &RankData, pinned: &PinnedRows) -> PassOwner {
        let numbers = Arc::clone(pinned.row_numbers());
        PassOwner(Arc::new(Pass::new(data.clone(), numbers, self.ordinal.is_none())))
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
        data: &RankData,
        pinned: PinnedRows,
    ) -> Result<Weak<Pass>> {
        let state = &mut *write(&self.state);
        let open = state.open.take_if(|open| open.is(pass));
        let mut old = open.ok_or_else(no_open_pass)?;
        let pass = self.new_pass(data, &pinned);
        state.device.end_pass(&mut old.rows)?;
        old.rows.switch_to(pinned)?;
        // Not cancelled, since that too would end the pass.
        let begun = state.device.begin_pass(&old.rows, pass.device_features(), &Cancel::default());
        begun.map_err(|error| {
            Error::Device(format!("{error}; the pass has ended, with its updates kept"))
        })?;
        let handle = Arc::downgrade(&pass);
        let OpenPass { counted, pushes, rows, .. } = old;
        let counted = if pushes == 0 { CountedOccurrences::new(&data.records) } else { counted };
        state.open = Some(OpenPass { pass, counted, pushes, rows });
        Ok(handle)
    }

    pub fn pull(&self, batch: &Batch, spec: PullSpec<'_>, out: OutputArray<'_>) -> Result<()> {
        let state = read(&self.state);
        let open = state.open.as_ref().filter(|open| open.is(&batch.pass));
        let open = open.ok_or_else(|| not_in_open_pass(batch))?;
        let lookup = batch.lookup(&open.pass, spec)?;
        let columns = self.table().layout().columns(spec.has_counts);
        check_len("out", out.len(), lookup.output_rows() * columns)?;
        let Some(plan) = &batch.plan else { return state.device.pull(&open.rows, lookup, out) };
        let rows = exchange::fetch_rows(
            &open.pass,
            &*state.device,
            &open.rows,
            self.ranks(),
            plan,
            open.pushes,
        )?;
        state.device.reducer().pool(self.table(), bytemuck::cast_slice(&rows), lookup, out)
    }

    /// Updates each key once. Returns false if a bad gradient was skipped.
    pub fn push(&self, gradients: &[Gradient<'_>], options: StepOptions) -> Result<bool> {
        let WrapperState { device, open, .. } = &mut *write(&self.state);
        let is_open = |batch: &Batch| open.as_ref().is_some_and(|open| open.is(&batch.pass));
        if let Some(stale) = gradients.iter().find(|gradient| !is_open(gradient.batch)) {
            return Err(not_in_open_pass(stale.batch));
        }
        match open {
            Some(OpenPass { pass, rows, counted, pushes, .. })
                if !(self.is_testing() || gradients.is_empty()) =>
            {
                *pushes += 1;
                step::apply(pass, &mut **device, rows, self.ranks(), counted, gradients, options)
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
fn not_in_open_pass(batch: &Batch) -> Error {
    match batch.pass() {
        Ok(_) => Error::state("this batch belongs to a pass of another BoxWrapper"),
        Err(has_ended) => has_ended,
    }
}
