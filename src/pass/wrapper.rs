//! A model's tables, their device, and the one pass that may be open on them.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, RwLock, Weak};

use super::counted::CountedOccurrences;
use super::exchange::Link;
use super::gradients::check_len;
use super::step::{OpenTable, Unconfirmed};
use super::table_keys::row_numbers;
use super::{Batch, Gradient, Pass, RankData, StepOptions, exchange, step};
use crate::device::cuda::{Cuda, StagedPass};
use crate::device::{self, Device, OutputArray, PullSpec};
use crate::distributed::{GpuTransport, Ranks};
use crate::error::{Error, Result};
use crate::input::Order;
use crate::runtime::{Cancel, read, write};
use crate::table::{PinnedRows, Table, TableSet};

/// The pass ends when this is dropped.
pub(super) struct PassOwner(Arc<Pass>);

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

pub(super) struct OpenPass {
    pub pass: PassOwner,
    pub tables: Vec<OpenTable>,
    /// For each push behind a gate, its tables' parts.
    pub unconfirmed: Vec<Vec<Unconfirmed>>,
}

/// What a pass begins with.
pub(super) struct PassStart<'a> {
    pub data: &'a RankData,
    pub order: Option<&'a Arc<Order>>,
    pub staged: StagedPass,
}

pub(super) struct WrapperState {
    /// By table. All are the CPU, or all are `gpu`.
    devices: Vec<Box<dyn Device>>,
    pub gpu: Option<Arc<Cuda>>,
    pub open: Option<OpenPass>,
    /// Days since 1970.
    date: Option<i32>,
}

pub struct Wrapper {
    tables: Arc<TableSet>,
    ordinal: Option<u32>,
    pub(super) state: RwLock<WrapperState>,
    pub(super) gpu_transport: OnceLock<Box<dyn GpuTransport>>,
    is_testing: AtomicBool,
    is_finalized: AtomicBool,
}

impl Wrapper {
    pub fn new(tables: Arc<TableSet>, device: &str) -> Result<Arc<Self>> {
        let ordinal = device::ordinal_of(device)?;
        let gpu = ordinal.map(|ordinal| Cuda::open(ordinal, tables.tables().len())).transpose()?;
        let devices = open_devices(&tables, gpu.as_ref());
        let state = RwLock::new(WrapperState { devices, gpu, open: None, date: None });
        Ok(Arc::new(Self {
            tables,
            ordinal,
            state,
            gpu_transport: OnceLock::new(),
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

    /// For each table, whether it has been given a gradient in the open pass. Empty if none is open.
    pub fn pushed_tables(&self) -> Vec<bool> {
        let state = read(&self.state);
        state.open.iter().flat_map(|open| &open.tables).map(|table| table.pushes > 0).collect()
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
        let written = self.tables.tables().iter().map(|table| table.wait_for_write_back());
        let outcome = written.fold(outcome, Result::and);
        // This frees a GPU's memory.
        (state.devices, state.gpu) = (open_devices(&self.tables, None), None);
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
        start: PassStart<'_>,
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
            let counted = counted_before(start.data, number);
            tables.push(OpenTable { rows, counted, pushes: 0, unconfirmed: 0 });
        }
        let mut open =
            OpenPass { pass: self.new_pass(start.data, pinned), tables, unconfirmed: Vec::new() };
        state.begin(&mut open, start, cancel)?;
        pinned.clear();
        let handle = Arc::downgrade(&open.pass);
        state.open = Some(open);
        state.date = date.or(state.date);
        Ok(Some(handle))
    }

    fn new_pass(&self, data: &RankData, pinned: &[PinnedRows]) -> PassOwner {
        let is_on_cpu = self.ordinal.is_none();
        PassOwner(Arc::new(Pass::new(data.clone(), &self.tables, row_numbers(pinned), is_on_cpu)))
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
        start: PassStart<'_>,
        pinned: Vec<PinnedRows>,
    ) -> Result<Weak<Pass>> {
        let data = start.data;
        let state = &mut *write(&self.state);
        let open = state.open.take_if(|open| open.is(pass));
        let mut open = open.ok_or_else(no_open_pass)?;
        open.pass = self.new_pass(data, &pinned);
        state.end(&mut open.tables)?;
        for (number, (table, pinned)) in open.tables.iter_mut().zip(pinned).enumerate() {
            table.rows.switch_to(pinned)?;
            if table.pushes == 0 {
                table.counted = counted_before(data, number);
            }
        }
        // Not cancelled, since that too would end the pass.
        state.begin(&mut open, start, &Cancel::default()).map_err(|error| {
            Error::Device(format!("{error}; the pass has ended, with its updates kept"))
        })?;
        let handle = Arc::downgrade(&open.pass);
        state.open = Some(open);
        Ok(handle)
    }

    pub fn pull(&self, batch: &Batch, spec: PullSpec<'_>, out: OutputArray<'_>) -> Result<()> {
        let state = read(&self.state);
        let open = state.pass_of(batch)?;
        let spec = PullSpec { is_training: spec.is_training && !self.is_testing(), ..spec };
        let lookup = batch.lookup(&open.pass, spec)?;
        let OpenTable { rows, pushes, .. } = &open.tables[spec.table];
        let device = &*state.devices[spec.table];
        let columns = rows.table().layout().columns(spec.has_counts);
        check_len("out", out.len(), lookup.output_rows() * columns)?;
        let Some(plan) = batch.plans.get(spec.table) else { return device.pull(rows, lookup, out) };
        let link = Link::new(self, state.gpu.as_ref());
        let fetched = exchange::fetch_rows(&open.pass, device, rows, link, plan, spec, *pushes)?;
        fetched.pool(device, rows.table(), lookup, out)
    }

    /// Updates each key once, in all tables or in none. Returns false if a bad gradient was skipped.
    pub fn push(&self, gradients: &[Gradient<'_>], options: StepOptions) -> Result<bool> {
        let WrapperState { devices, gpu, open, .. } = &mut *write(&self.state);
        let is_open = |batch: &Batch| open.as_ref().is_some_and(|open| open.is(&batch.pass));
        if let Some(stale) = gradients.iter().find(|gradient| !is_open(gradient.batch)) {
            return Err(not_in_open_pass(stale.batch));
        }
        let Some(OpenPass { pass, tables, unconfirmed }) =
            open.as_mut().filter(|_| !self.is_testing())
        else {
            return Ok(true);
        };
        let link = Link::new(self, gpu.as_ref());
        let mut parts = Vec::new();
        let mut apply = || step::apply(pass, devices, tables, link, gradients, options, &mut parts);
        let Some(gate) = options.gate else { return apply() };
        let gpu = gpu.as_ref().filter(|_| link.ranks.is_alone());
        let gpu = gpu.ok_or_else(|| Error::state("only a GPU without other ranks has a gate"))?;
        let outcome = gpu.behind(gate, apply);
        parts.iter().for_each(|part| tables[part.table].unconfirmed += 1);
        unconfirmed.push(parts);
        outcome
    }
}

impl WrapperState {
    pub fn pass_of(&self, batch: &Batch) -> Result<&OpenPass> {
        self.open
            .as_ref()
            .filter(|open| open.is(&batch.pass))
            .ok_or_else(|| not_in_open_pass(batch))
    }

    /// After an error, no device has the pass.
    fn begin(&mut self, open: &mut OpenPass, start: PassStart<'_>, cancel: &Cancel) -> Result<()> {
        let PassStart { data, order, staged } = start;
        let mut outcome = self.gpu.as_ref().map_or(Ok(()), |gpu| {
            gpu.begin_pass(&data.records, staged)?;
            gpu.set_order(order)
        });
        for (number, (device, table)) in self.devices.iter_mut().zip(&open.tables).enumerate() {
            let features = open.pass.device_features(number);
            outcome = outcome.and_then(|()| device.begin_pass(&table.rows, features, cancel));
        }
        outcome.inspect_err(|_| drop(self.end(&mut open.tables)))
    }

    /// Ends the pass on each device, even after one has failed, and returns the first error.
    fn end(&mut self, tables: &mut [OpenTable]) -> Result<()> {
        let ended = self.devices.iter_mut().zip(tables);
        let outcome =
            ended.map(|(device, table)| device.end_pass(&mut table.rows)).fold(Ok(()), Result::and);
        self.gpu.iter().for_each(|gpu| gpu.end_pass());
        outcome
    }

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
        self.end(&mut open.tables)
    }
}

fn open_devices(tables: &TableSet, gpu: Option<&Arc<Cuda>>) -> Vec<Box<dyn Device>> {
    let open = |table| gpu.map_or_else(device::cpu, |gpu| gpu.device(table));
    (0..tables.tables().len()).map(open).collect()
}

fn counted_before(data: &RankData, table: usize) -> CountedOccurrences {
    let records = &data.records;
    CountedOccurrences::new(
        records.len(),
        data.tables[table].slots.len(),
        records.origins.is_repeat,
    )
}

impl OpenPass {
    pub fn has_pushed(&self) -> bool {
        self.tables.iter().any(|table| table.pushes > 0)
    }

    pub fn is(&self, pass: &Weak<Pass>) -> bool {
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
