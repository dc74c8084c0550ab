//! A table, its device, and the one pass that may be open on them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock, Weak};

use super::batch::pass_has_ended;
use super::{Batch, Pass};
use crate::device::{self, BadGradient, Device, Push};
use crate::error::{Error, Result, require};
use crate::feed::Records;
use crate::table::{Hold, PassRows, Step, Table};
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

#[derive(Clone, Copy)]
pub struct PushOptions<'a> {
    /// One per record; `None` means no clicks.
    pub clicks: Option<&'a [f32]>,
    /// Numbers of embedded slots; `None` means all.
    pub slots: Option<&'a [u32]>,
    pub count: bool,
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
        let pass = Arc::new(Pass { records: Arc::clone(records), numbers });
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

    /// Writes the sum of each slot's rows for each record.
    pub fn pull(&self, batch: &Batch, slots: Option<&[u32]>, out: &mut [f32]) -> Result<()> {
        let state = read(&self.state);
        let open = state.open.as_ref().filter(|open| open.is(&batch.pass));
        let open = open.ok_or_else(|| foreign(batch))?;
        batch.with_bags(&open.pass, slots, |bags| {
            self.check_pulled_len("out", out.len(), bags.len())?;
            state.device.pull(&open.rows, bags, out)
        })
    }

    /// Applies the gradient of the batch's mean loss with respect to what `pull` gave.
    pub fn push(&self, batch: &Batch, gradient: &[f32], options: PushOptions<'_>) -> Result<()> {
        let State { device, open, .. } = &mut *write(&self.state);
        let open = open.as_mut().filter(|open| open.is(&batch.pass));
        let OpenPass { pass, rows, .. } = open.ok_or_else(|| foreign(batch))?;
        if self.is_testing() {
            return Ok(());
        }
        let no_clicks = vec![0.0; if options.clicks.is_none() { batch.len() } else { 0 }];
        let clicks = options.clicks.unwrap_or(&no_clicks);
        check_clicks(clicks, batch.len())?;
        let all_slots: Vec<_> = (0..pass.records.keys.shape.width() as u32).collect();
        let slots = options.slots.unwrap_or(&all_slots);
        let step = Step { scale: batch.len() as f32, count: options.count };
        let fault = batch.with_bags(pass, options.slots, |bags| {
            self.check_pulled_len("grad", gradient.len(), bags.len())?;
            device.push(rows, &Push { bags, slots, gradient, clicks, step })
        })?;
        let Some(BadGradient(position)) = fault else { return Ok(()) };
        let bag = position / self.table.layout().pulled_width();
        let slot = pass.records.schema.embedded_names().nth(slots[bag % slots.len()] as usize);
        let place = format!(
            "slot '{}' in record {} of the batch, times the batch size,",
            slot.unwrap_or_default(),
            bag / slots.len()
        );
        self.table.refuse_gradient(gradient[position] * step.scale, &place)
    }

    fn check_pulled_len(&self, name: &str, len: usize, bags: usize) -> Result<()> {
        let wanted = bags * self.table.layout().pulled_width();
        require!(len == wanted, "{name} has {len} values, but the batch needs {wanted}");
        Ok(())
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

fn check_clicks(clicks: &[f32], records: usize) -> Result<()> {
    require!(clicks.len() == records, "clicks has {} values for {records} records", clicks.len());
    match clicks.iter().position(|click| !(0.0..=1.0).contains(click)) {
        None => Ok(()),
        Some(record) => Err(Error::Data(format!(
            "clicks must be from 0 to 1, but record {record} of the batch has {}; nothing was \
             updated",
            clicks[record]
        ))),
    }
}
