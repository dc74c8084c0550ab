//! A dataset's life cycle: loading, loaded, open, ended.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use super::load::{Load, LoadedPass, Recycled};
use super::table_keys::row_numbers;
use super::wrapper::{PassStart, no_open_pass};
use super::{BatchSizes, LoadReport, Pass, RankData, SharedReader, Sweep, Wrapper};
use crate::device::cuda::StagedPass;
use crate::distributed::Op;
use crate::error::{Error, Result};
use crate::input::{Donors, Grouping, Order, Records, Reservoirs, scatter};
use crate::random;
use crate::runtime::{Cancel, Process, lock};
use crate::table::{PinnedRows, RowNumbers, not_beside_open_pass};

#[derive(Clone, Copy)]
pub enum Shuffle {
    No,
    Seeded(u64),
    /// Each such shuffle since the load takes a seed of its own from the table's.
    Next,
}

/// Where the records come from that replaced slots are taken from.
pub enum DonorSource<'a> {
    /// Drawn once for each load.
    Lasting(&'a Mutex<Reservoirs>),
    /// One new reservoir of this capacity.
    Reservoir {
        capacity: usize,
        seed: u64,
    },
    Permutation {
        seed: u64,
    },
}

struct Loaded {
    wrapper: Arc<Wrapper>,
    data: RankData,
    /// What the pass uses in place of `data` while slots are replaced.
    altered: Option<RankData>,
    donors: Option<Arc<Donors>>,
    /// Each table's rows of the records' keys, from the load until their pass begins.
    pinned: Vec<PinnedRows>,
    /// What a GPU has of those. It goes when they do.
    staged: StagedPass,
    /// The row numbers of the latest pass, kept only for their memory.
    numbers: Vec<Arc<RowNumbers>>,
    pass: Weak<Pass>,
    order: Option<Arc<Order>>,
    shuffles: u64,
    report: LoadReport,
}

#[derive(Default)]
enum LoadState {
    #[default]
    Empty,
    Loading(Arc<Wrapper>, Arc<Load>),
    Loaded(Box<Loaded>),
}

pub struct Dataset {
    state: Mutex<LoadState>,
    process: Process,
}

impl Default for Dataset {
    fn default() -> Self {
        Self { state: Mutex::default(), process: Process::current() }
    }
}

impl Dataset {
    /// Drops the records, and starts to load the reader's next `limit` in the background.
    pub fn preload(
        &self,
        wrapper: &Arc<Wrapper>,
        reader: SharedReader,
        limit: Option<usize>,
    ) -> Result<()> {
        let mut state = self.state()?;
        wrapper.check_usable()?;
        if let LoadState::Loading(..) = *state {
            return Err(still_loading());
        }
        // The passes of a stream are alike in size. Any other load may need far less memory.
        let recycled = match state.release()?.filter(|_| limit.is_some()) {
            Some(old) => {
                Recycled { records: Arc::into_inner(old.data.records), numbers: old.numbers }
            }
            None => Recycled::default(),
        };
        let carry = wrapper.gpu().and_then(|gpu| gpu.carry());
        let load = Load::start(Arc::clone(wrapper.tables()), reader, limit, recycled, carry)?;
        *state = LoadState::Loading(Arc::clone(wrapper), load);
        Ok(())
    }

    /// Whether the preload finished within `timeout`. If it failed, the dataset is left empty.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        let not_loading =
            || Error::state("no preload is running; call preload_into_memory() first");
        let (wrapper, load) = match &*self.state()? {
            LoadState::Loading(wrapper, load) => (Arc::clone(wrapper), Arc::clone(load)),
            _ => return Err(not_loading()),
        };
        if !load.wait(timeout) {
            return Ok(false);
        }
        let mut state = self.state()?;
        if !matches!(&*state, LoadState::Loading(_, current) if Arc::ptr_eq(current, &load)) {
            return Err(not_loading());
        }
        *state = LoadState::Empty;
        let LoadedPass { data, pinned, staged, report } = load.take()?;

        let loaded = Loaded {
            wrapper,
            data,
            altered: None,
            donors: None,
            pinned,
            staged,
            numbers: Vec::new(),
            pass: Weak::new(),
            order: None,
            shuffles: 0,
            report,
        };
        *state = LoadState::Loaded(Box::new(loaded));
        Ok(true)
    }

    /// Pins the keys again if an earlier pass over them has ended.
    pub fn begin_pass(&self, date: Option<i32>, cancel: &Cancel) -> Result<()> {
        let mut state = self.state()?;
        let loaded = state.loaded()?;
        let wrapper = Arc::clone(&loaded.wrapper);
        wrapper.check_usable()?;
        wrapper.check_no_pass_is_open()?;
        let outcome = wrapper.ranks().all_or_error(Op::BEGIN_PASS, || loaded.begin(date, cancel));
        if outcome.is_err() && wrapper.is_open(&loaded.pass) {
            wrapper.end_pass(&loaded.pass, false)?;
        }
        outcome
    }

    pub fn end_pass(&self, need_save_delta: bool) -> Result<()> {
        match &mut *self.state()? {
            LoadState::Loaded(loaded) => {
                loaded.wrapper.end_pass(&loaded.pass, need_save_delta)?;
                loaded.altered = None;
                Ok(())
            }
            _ => Err(no_open_pass()),
        }
    }

    pub fn has_open_pass(&self) -> Result<bool> {
        Ok(self.state()?.has_open_pass())
    }

    /// Sets the order of later sweeps.
    pub fn arrange(
        &self,
        grouping: Option<Grouping>,
        shuffle: Shuffle,
        cancel: &Cancel,
    ) -> Result<()> {
        let mut state = self.state()?;
        let loaded = state.loaded()?;
        let seed = match shuffle {
            Shuffle::No => None,
            Shuffle::Seeded(seed) => Some(seed),
            Shuffle::Next => {
                Some(random::draw(loaded.wrapper.table().config().seed, loaded.shuffles))
            }
        };
        loaded.order = match (grouping, seed) {
            (None, None) => None,
            _ => Some(Arc::new(Order::new(&loaded.data.records, grouping, seed, cancel)?)),
        };
        loaded.shuffles += u64::from(seed.is_some());
        let gpu = loaded.wrapper.gpu().filter(|_| loaded.wrapper.is_open(&loaded.pass));
        gpu.map_or(Ok(()), |gpu| gpu.set_order(loaded.order.as_ref()))
    }

    /// `None` unless the records are grouped into page views.
    pub fn page_views(&self) -> Result<Option<usize>> {
        let mut state = self.state()?;
        let order = state.loaded().ok().and_then(|loaded| loaded.order.as_ref());
        Ok(order.and_then(|order| Some(order.page_views.as_ref()?.len() - 1)))
    }

    /// Until the pass ends, gives each record a donor's values in these slots, and its own in all
    /// others. Batches made before this belong to an ended pass.
    pub fn replace_slots(
        &self,
        slots: &[String],
        source: DonorSource<'_>,
        cancel: &Cancel,
    ) -> Result<()> {
        let mut state = self.state()?;
        let loaded = state.loaded()?;
        if slots.is_empty() && loaded.altered.is_none() {
            return loaded.wrapper.check_usable();
        }
        let alter = |loaded: &mut Loaded| match slots {
            [] => Ok(None),
            _ => {
                let donors = loaded.donors(source, cancel)?;
                let records = &loaded.data.records;
                let mut altered = donors.replace(records, slots, cancel)?;
                altered.origins = records.origins.clone();
                Ok(Some(altered))
            }
        };
        loaded.altered = loaded.switch_to(Op::SLOTS_SHUFFLE, alter, cancel)?;
        Ok(())
    }

    /// Sends each record, or page view, to a random rank, and forgets their order. If the pass is
    /// open, batches made before this belong to an ended one.
    pub fn scatter(&self, cancel: &Cancel) -> Result<()> {
        let mut state = self.state()?;
        let loaded = state.loaded()?;
        let wrapper = Arc::clone(&loaded.wrapper);
        if wrapper.ranks().is_alone() {
            return Ok(());
        }
        if loaded.altered.is_some() || loaded.wrapper.has_pushed(&loaded.pass) {
            return Err(Error::state(
                "across ranks, global_shuffle must come before the pass's first push and before \
                 slots_shuffle; call end_pass() first, or use local_shuffle()",
            ));
        }
        let seed = random::draw(!wrapper.table().config().seed, loaded.shuffles);
        let redistribute = |loaded: &mut Loaded| {
            scatter(&loaded.data.records, wrapper.ranks(), seed, cancel).map(Some)
        };
        if let Some(data) = loaded.switch_to(Op::GLOBAL_SHUFFLE, redistribute, cancel)? {
            loaded.data = data;
            loaded.order = None;
            loaded.donors = None;
        }
        Ok(())
    }

    /// Drops the records and their rows, or cancels the preload.
    pub fn release(&self) -> Result<()> {
        self.state()?.release().map(drop)
    }

    /// About the loaded records; all zeros if there are none.
    pub fn report(&self) -> Result<LoadReport> {
        Ok(self.state()?.loaded().map(|loaded| loaded.report.clone()).unwrap_or_default())
    }

    /// Those that this rank has.
    pub fn records(&self) -> Result<Arc<Records>> {
        Ok(Arc::clone(&self.state()?.loaded()?.data.records))
    }

    pub fn sweep(&self, sizes: BatchSizes, looks_ahead: bool) -> Result<Sweep> {
        match &*self.state()? {
            state @ LoadState::Loaded(loaded) if state.has_open_pass() => {
                let pass = loaded.pass.upgrade().ok_or_else(no_open_pass)?;
                Sweep::new(&pass, loaded.wrapper.tables(), loaded.order.clone(), sizes, looks_ahead)
            }
            _ => Err(no_open_pass()),
        }
    }

    fn state(&self) -> Result<MutexGuard<'_, LoadState>> {
        self.process.check()?;
        Ok(lock(&self.state))
    }
}

impl Loaded {
    fn begin(&mut self, date: Option<i32>, cancel: &Cancel) -> Result<()> {
        let Self { wrapper, data, altered, pinned, staged, numbers, pass, order, .. } = self;
        let data = altered.as_ref().unwrap_or(data);
        let tables = wrapper.tables();
        if tables.finish_preload(cancel)? {
            pinned.clear();
        }
        loop {
            if pinned.is_empty() || pinned.iter().any(PinnedRows::is_stale) {
                pinned.clear();
                *staged = StagedPass::default();
                *pinned = data.pin_keys(tables, std::mem::take(numbers), cancel)?;
            }
            *numbers = row_numbers(pinned);
            // Rows that are only read share the system's page of zeros.
            if !wrapper.is_testing() {
                tables.tables().iter().try_for_each(|table| table.prepare_to_write(cancel))?;
            }
            cancel.check()?;
            // Under a memory limit, another thread's load may have spilled the rows meanwhile.
            let start = PassStart { data, order: order.as_ref(), staged: std::mem::take(staged) };
            if let Some(begun) = wrapper.begin_pass(start, pinned, date, cancel)? {
                *pass = begun;
                return Ok(());
            }
        }
    }

    /// Routes the records from `make_records`, and moves an open pass onto them. `None` stands for
    /// the loaded records.
    fn switch_to(
        &mut self,
        op: Op<'_>,
        make_records: impl FnOnce(&mut Self) -> Result<Option<Records>>,
        cancel: &Cancel,
    ) -> Result<Option<RankData>> {
        let wrapper = Arc::clone(&self.wrapper);
        let tables = wrapper.tables();
        let is_open = wrapper.is_open(&self.pass);
        wrapper.check_usable()?;
        let (new, pinned) = wrapper.ranks().all_or_error(op, || {
            let route = |records| RankData::new(records, tables, wrapper.ranks(), cancel);
            let new = make_records(self)?.map(route).transpose()?;
            let data = new.as_ref().unwrap_or(&self.data);
            match is_open.then(|| data.pin_keys(tables, Vec::new(), cancel)).transpose()? {
                Some(pinned) if pinned.iter().any(PinnedRows::is_stale) => {
                    Err(not_beside_open_pass())
                }
                pinned => Ok((new, pinned)),
            }
        })?;
        if let Some(pinned) = pinned {
            self.numbers = row_numbers(&pinned);
            let data = new.as_ref().unwrap_or(&self.data);
            let start =
                PassStart { data, order: self.order.as_ref(), staged: StagedPass::default() };
            self.pass = wrapper.replace_records(&self.pass, start, pinned)?;
        }
        self.pinned.clear();
        self.staged = StagedPass::default();
        Ok(new)
    }

    fn donors(&mut self, source: DonorSource<'_>, cancel: &Cancel) -> Result<Arc<Donors>> {
        let records = &self.data.records;
        Ok(match (source, &self.donors) {
            (DonorSource::Lasting(_), Some(donors)) => Arc::clone(donors),
            (DonorSource::Lasting(reservoirs), None) => {
                let donors = lock(reservoirs).draw(records, cancel)?;
                Arc::clone(self.donors.insert(Arc::new(donors)))
            }
            (DonorSource::Reservoir { capacity, seed }, _) => {
                Arc::new(Reservoirs::new(1, capacity, seed)?.draw(records, cancel)?)
            }
            (DonorSource::Permutation { seed }, _) => {
                Arc::new(Donors::permutation(records.len(), seed, cancel)?)
            }
        })
    }
}

impl LoadState {
    fn loaded(&mut self) -> Result<&mut Loaded> {
        match self {
            Self::Loaded(loaded) => Ok(loaded),
            Self::Loading(..) => Err(still_loading()),
            Self::Empty => {
                Err(Error::state("no records are loaded; call load_into_memory() first"))
            }
        }
    }

    fn has_open_pass(&self) -> bool {
        matches!(self, Self::Loaded(loaded) if loaded.wrapper.is_open(&loaded.pass))
    }

    /// Leaves the state empty, and returns what was loaded.
    fn release(&mut self) -> Result<Option<Box<Loaded>>> {
        if self.has_open_pass() {
            return Err(Error::state("this dataset's pass is open; call end_pass() first"));
        }
        match std::mem::take(self) {
            Self::Loaded(loaded) => return Ok(Some(loaded)),
            Self::Loading(_, load) => load.abandon(),
            Self::Empty => {}
        }
        Ok(None)
    }
}

fn still_loading() -> Error {
    Error::state("this dataset is preloading; call wait_preload_done() first")
}

impl Drop for Dataset {
    fn drop(&mut self) {
        // Both fail harmlessly if there is nothing to do, or in a forked child.
        let _ = self.end_pass(true);
        let _ = self.release();
    }
}
