//! Parses one pass and pins its keys, on a thread of its own.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::table_keys::row_numbers;
use super::{Pass, RankData};
use crate::device::cuda::{Carry, StagedPass};
use crate::distributed::{Channel, Op};
use crate::error::{Error, Result};
use crate::input::{Bookmark, PassSource, Records, Skipped};
use crate::runtime::{Cancel, lock};
use crate::table::{PinnedRows, RowNumbers, Table, TableSet};

const CANCEL_TIMEOUT: Duration = Duration::from_millis(500);

/// A reader that several datasets take passes from, one after another.
pub type SharedReader = Arc<Mutex<dyn PassSource>>;

/// What one load has read, summed over all ranks.
#[derive(Clone, Debug, Default)]
pub struct LoadReport {
    pub records: usize,
    /// Key occurrences in embedded slots.
    pub keys: usize,
    pub text_bytes: u64,
    pub skipped: Skipped,
    pub end: Bookmark,
    pub parse_time: Duration,
    /// Spent on resolving keys to rows.
    pub pin_time: Duration,
}

pub(super) struct LoadedPass {
    pub data: RankData,
    /// By table.
    pub pinned: Vec<PinnedRows>,
    /// What a GPU has of it already.
    pub staged: StagedPass,
    pub report: LoadReport,
}

/// The memory of an ended pass, for the next to use.
#[derive(Default)]
pub(super) struct Recycled {
    pub records: Option<Records>,
    pub numbers: Vec<Arc<RowNumbers>>,
}

#[derive(Default)]
enum Progress {
    #[default]
    Running,
    Finished(Box<thread::Result<Result<LoadedPass>>>),
    Taken,
}

#[derive(Default)]
pub(super) struct Load {
    cancel: Cancel,
    progress: Mutex<Progress>,
    finished: Condvar,
}

impl Load {
    /// The thread is never joined: one that is stuck on a dead disk must not block its caller.
    pub fn start(
        tables: Arc<TableSet>,
        reader: SharedReader,
        limit: Option<usize>,
        recycled: Recycled,
        carry: Option<Carry>,
    ) -> Result<Arc<Self>> {
        let load = Arc::<Self>::default();
        let shared = Arc::clone(&load);
        let pending: Vec<_> = tables.tables().iter().map(Table::announce_load).collect();
        let ranks = tables.ranks().on(Channel::Loads);
        let ticket = tables.ranks().queue_load();
        let work = move || {
            ticket.iter().for_each(|ticket| ticket.wait());
            let run = || parse_and_pin(&tables, &reader, limit, recycled, carry, &shared.cancel);
            let outcome = catch_unwind(AssertUnwindSafe(|| ranks.all_or_error(Op::LOAD, run)));
            drop((pending, ticket));
            *lock(&shared.progress) = Progress::Finished(Box::new(outcome));
            shared.finished.notify_all();
        };
        thread::Builder::new().name("boxps-load".into()).spawn(work).map_err(Error::no_thread)?;
        Ok(load)
    }

    /// Cancels it. Unless it is stuck, it has released the table when this returns.
    pub fn abandon(&self) {
        self.cancel.cancel();
        if self.wait(CANCEL_TIMEOUT) {
            let _outcome = std::mem::replace(&mut *lock(&self.progress), Progress::Taken);
        }
    }

    /// Whether it finished within `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let is_running = |progress: &mut Progress| matches!(progress, Progress::Running);
        let waited = self.finished.wait_timeout_while(lock(&self.progress), timeout, is_running);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// The outcome of a load that has finished, once.
    pub fn take(&self) -> Result<LoadedPass> {
        match std::mem::replace(&mut *lock(&self.progress), Progress::Taken) {
            Progress::Finished(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            Progress::Running | Progress::Taken => Err(Error::Cancelled),
        }
    }
}

fn parse_and_pin(
    tables: &TableSet,
    reader: &SharedReader,
    limit: Option<usize>,
    recycled: Recycled,
    carry: Option<Carry>,
    cancel: &Cancel,
) -> Result<LoadedPass> {
    let start = Instant::now();
    let records = lock(reader).read(limit, recycled.records, tables.runtime().pool(), cancel)?;
    let parse_time = start.elapsed();
    let data = RankData::new(records, tables, &tables.ranks().on(Channel::Loads), cancel)?;
    let pinned = data.pin_keys(tables, recycled.numbers, cancel)?;
    let records = &data.records;
    let size = data.size;
    let report = LoadReport {
        records: size.records,
        keys: size.keys,
        text_bytes: records.text_bytes,
        skipped: records.skipped.clone(),
        end: records.end,
        parse_time,
        pin_time: start.elapsed() - parse_time,
    };
    let staged = carry.and_then(|carry| stage(carry, tables, &data, &pinned, cancel));
    Ok(LoadedPass { staged: staged.unwrap_or_default(), data, pinned, report })
}

fn stage(
    carry: Carry,
    tables: &TableSet,
    data: &RankData,
    pinned: &[PinnedRows],
    cancel: &Cancel,
) -> Option<StagedPass> {
    let pass = Pass::new(data.clone(), tables, row_numbers(pinned), false);
    let features = (0..pinned.len()).map(|table| pass.device_features(table));
    carry.stage(pass.records(), &features.zip(pinned).collect::<Vec<_>>(), cancel)
}
