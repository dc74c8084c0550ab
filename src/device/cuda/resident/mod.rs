//! The open pass in a GPU's memory.
//!
//! Each table's keys and rows are there, and so are the dense slots and the order of the records. A
//! part that does not fit is *cut*: it has only a `segment` of the batches at a time.

mod dense;
mod format;
mod keys;
mod overlap;
mod rows;
mod segment;
mod table;

use std::sync::Arc;

pub use dense::{DenseOnGpu, DenseSlots};
pub use format::RowFormat;
pub use keys::{HostKeys, KeyBuffers};
pub use overlap::{Background, Carry, StagedPass};
pub use table::TableOnGpu;

use super::driver::Owned;
use super::queue::Queue;
use super::scratch::{ArenaLayout, ArenaOffset};
use crate::device::BatchPlace;
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::input::Order;

/// The most that a whole part of a pass may take, which leaves the rest to steps and to torch.
fn room_for_whole(queue: &Queue<'_>) -> Result<usize> {
    Ok(queue.context().memory()?.0 / 4 * 3)
}

fn allocate_within(
    queue: &Queue<'_>,
    arena: &ArenaLayout,
    room: usize,
) -> Result<Option<Owned<u64>>> {
    if arena.bytes() <= room { queue.context().allocate(arena.bytes()) } else { Ok(None) }
}

pub struct ResidentOrder {
    order: Arc<Order>,
    memory: Owned<u64>,
}

impl ResidentOrder {
    /// `None` if there is no room, and each batch must then bring its own records' numbers.
    pub fn upload(queue: &mut Queue<'_>, order: &Arc<Order>) -> Result<Option<Self>> {
        let mut arena = ArenaLayout::default();
        arena.add::<u32>(order.records.len());
        let Some(memory) = allocate_within(queue, &arena, room_for_whole(queue)? / 8)? else {
            return Ok(None);
        };
        queue.upload(memory.handle, &order.records)?;
        Ok(Some(Self { order: Arc::clone(order), memory }))
    }
}

/// Where a GPU finds the numbers of a batch's records.
#[derive(Clone, Copy)]
pub enum RecordList<'a> {
    /// They are consecutive.
    From(u32),
    At(u64),
    OnHost(&'a [u32]),
}

impl<'a> RecordList<'a> {
    /// Among the records of a whole pass.
    fn of(
        records: RecordIndices<'a>,
        place: Option<BatchPlace<'_>>,
        resident: Option<&ResidentOrder>,
    ) -> Self {
        let listed = match records {
            RecordIndices::Range { start, .. } => return Self::From(start as u32),
            RecordIndices::Listed(listed) => listed,
        };
        let address = || {
            let (place, resident) = place.zip(resident)?;
            let is_resident = Arc::ptr_eq(place.batches.order.as_ref()?, &resident.order);
            is_resident.then(|| resident.memory.handle + 4 * place.positions().start as u64)
        };
        address().map_or(Self::OnHost(listed), Self::At)
    }

    pub fn room(self, arena: &mut ArenaLayout) -> ArenaOffset {
        arena.add::<u32>(if let Self::OnHost(listed) = self { listed.len() } else { 0 })
    }

    /// The list's address or null, and the first record. `None` if it needs an upload.
    pub fn on_gpu(self) -> Option<(u64, u32)> {
        match self {
            Self::From(first) => Some((0, first)),
            Self::At(address) => Some((address, 0)),
            Self::OnHost(_) => None,
        }
    }

    pub fn upload(self, queue: &mut Queue<'_>, room: u64) -> Result<(u64, u32)> {
        if let Self::OnHost(listed) = self {
            queue.upload(room, listed)?;
        }
        Ok(self.on_gpu().unwrap_or((room, 0)))
    }
}
