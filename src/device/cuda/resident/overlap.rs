//! What runs beside a pass: the upload of the next one, and the write-back of the one before.
//!
//! A load that starts while a pass is open takes a [`Carry`] of that pass's copies. Once it has pinned
//! its keys, it *stages* them, with the rows that the open pass does not have. The others are copied
//! within the GPU when its own pass begins. If the table has changed meanwhile in any other way, as
//! its version tells, all rows are uploaded anew.

use std::sync::{Arc, Mutex};
use std::thread;

use super::rows::{CopyLayout, TableCopy, after_the_pass};
use super::{DenseSlots, HostKeys, allocate_within};
use crate::device::SparseFeatures;
use crate::device::cuda::queue::{Kernels, Lane, Queue, Stream};
use crate::device::cuda::scratch::ArenaLayout;
use crate::error::{Error, Result};
use crate::input::Records;
use crate::runtime::{Cancel, lock};
use crate::table::{PinId, PinnedRows, RowTransfer};

/// Two lanes, each made when it is first needed.
pub struct Background {
    kernels: Arc<Kernels>,
    uploads: Mutex<Option<Lane>>,
    write_backs: Mutex<Option<Lane>>,
}

impl Background {
    pub fn new(kernels: &Arc<Kernels>) -> Arc<Self> {
        let (uploads, write_backs) = Default::default();
        Arc::new(Self { kernels: Arc::clone(kernels), uploads, write_backs })
    }

    /// Returns false if it cannot, for want of pinned memory.
    pub(super) fn prepare_write_back(&self) -> bool {
        self.with(&self.write_backs, |_| Ok(())).is_ok()
    }

    /// All pushes to the copy must have ended.
    pub(super) fn write_back(
        self: &Arc<Self>,
        copy: Arc<TableCopy>,
        transfer: RowTransfer,
        new_keys: u64,
    ) {
        let job = Arc::new(Mutex::new(Some((Arc::clone(self), copy, transfer))));
        let work = move || {
            let Some((background, copy, transfer)) = lock(&job).take() else { return };
            let write_back = |queue: &mut Queue<'_>| copy.write_back(queue, &transfer, new_keys);
            let on_lane = |lane: &mut Lane| lane.on(Stream::Own, write_back);
            if let Err(error) = background.with(&background.write_backs, on_lane) {
                transfer.fail(after_the_pass(error));
            }
            // Whoever waits for the transfer may be waiting for this memory too.
            drop((copy, background));
            drop(transfer);
        };
        if thread::Builder::new().name("boxps-write-back".into()).spawn(work.clone()).is_err() {
            work();
        }
    }

    fn with<R>(
        &self,
        lane: &Mutex<Option<Lane>>,
        work: impl FnOnce(&mut Lane) -> Result<R>,
    ) -> Result<R> {
        let _beside_captures = self.kernels.context.beside_captures()?;
        let mut lane = lock(lane);
        let lane = match &mut *lane {
            Some(lane) => lane,
            absent => absent.insert(Lane::for_background(&self.kernels)?),
        };
        work(lane)
    }
}

/// An open pass's copy of a table, and the version of the table that it makes.
#[derive(Clone)]
pub struct Earlier {
    pub(super) copy: Arc<TableCopy>,
    pub(super) version: u64,
}

/// What a load needs of the pass that is open as it starts.
pub struct Carry {
    pub(in crate::device::cuda) background: Arc<Background>,
    /// The pins keep the rows' numbers from going to other keys.
    pub(in crate::device::cuda) tables: Vec<(Earlier, PinnedRows)>,
}

pub struct StagedTable {
    pub(super) pin: PinId,
    pub(super) copy: TableCopy,
    /// `None` if no rows have been uploaded.
    pub(super) earlier: Option<Earlier>,
}

#[derive(Default)]
pub struct StagedPass {
    tables: Vec<Option<StagedTable>>,
    pub(in crate::device::cuda) dense: Option<DenseSlots>,
}

impl StagedPass {
    pub(in crate::device::cuda) fn take_table(&mut self, table: usize) -> Option<StagedTable> {
        self.tables.get_mut(table)?.take()
    }
}

impl Carry {
    /// `None` if the pass does not fit beside the open one. Whatever else stops it, `begin_pass` will
    /// meet too, and report.
    pub(crate) fn stage(
        self,
        records: &Records,
        tables: &[(SparseFeatures<'_>, &PinnedRows)],
        cancel: &Cancel,
    ) -> Option<StagedPass> {
        let Self { background, tables: earlier } = self;
        let stage = |queue: &mut Queue<'_>| {
            let pairs = tables.iter().zip(earlier);
            let staged = pairs.map(|((features, pinned), earlier)| {
                stage_table(queue, features, pinned, earlier, cancel).map(Some)
            });
            let tables = staged.collect::<Result<_>>()?;
            Ok(StagedPass { tables, dense: DenseSlots::upload_all(queue, records, room(queue)?)? })
        };
        let on_lane = |lane: &mut Lane| {
            let staged = lane.on(Stream::Own, stage)?;
            lane.wait().map(|()| staged)
        };
        background.with(&background.uploads, on_lane).ok()
    }
}

/// The open pass's steps may yet need more memory, so a quarter of the GPU's stays free.
fn room(queue: &Queue<'_>) -> Result<usize> {
    queue.context().memory().map(|(free, all)| free.saturating_sub(all / 4))
}

fn stage_table(
    queue: &mut Queue<'_>,
    features: &SparseFeatures<'_>,
    pinned: &PinnedRows,
    (earlier, its_pins): (Earlier, PinnedRows),
    cancel: &Cancel,
) -> Result<StagedTable> {
    // It also keeps a compaction from renumbering the rows while their numbers are read.
    let transfer = RowTransfer::to_device(pinned, Some(earlier.version)).ok_or(Error::Cancelled)?;
    let table = pinned.table();
    let keys = HostKeys::of_all(features)?;
    let mut arena = ArenaLayout::default();
    let layout = CopyLayout::new(&mut arena, pinned, &keys, Some(&earlier.copy), cancel)?;
    let memory = allocate_within(queue, &arena, room(queue)?)?.ok_or(Error::Cancelled)?;
    let copy = layout.upload_keys(queue, memory, table, &keys, Some(&earlier.copy), cancel)?;
    let earlier = Some(earlier).filter(|it| it.version == table.version() && !its_pins.is_stale());
    if earlier.is_some() {
        copy.upload_rows(queue, &transfer, 0..copy.numbering.fresh_count(), cancel)?;
    }
    Ok(StagedTable { pin: pinned.row_numbers().id(), copy, earlier })
}
