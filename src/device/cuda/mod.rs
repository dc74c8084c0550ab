//! An NVIDIA GPU, which trains on a compact copy of the open pass.
//!
//! A wrapper has one [`Cuda`], and each of its tables a [`Device`] that refers to it. `resident/` has
//! the pass in the GPU's memory, and `step/` the work on it.

mod calls;
mod driver;
mod model;
mod params;
mod queue;
mod resident;
mod scores;
mod scratch;
mod step;
mod table;

use std::sync::{Arc, Mutex};

pub use driver::{DriverInfo, GpuInfo, PTX, probe};
pub(crate) use model::{FixedValues, ModelInput, ModelOnGpu, ModelRates, ModelValues};
pub use resident::RowFormat;
pub(crate) use resident::{Carry, StagedPass};

use driver::Owned;
use queue::{Kernels, Lane, Queue, Stream};
use resident::{Background, DenseOnGpu, ResidentOrder, TableOnGpu};
use scores::Scores;
use scratch::{ArenaLayout, Scratch};
use step::{CursorState, Grouping, Selections};

use super::Device;
use crate::error::Result;
use crate::runtime::lock;

struct TableState {
    /// `None` unless a pass is open.
    pass: Option<TableOnGpu>,
    grouping: Grouping,
    /// Whether its latest push was of the kind that grouping serves.
    is_grouped: bool,
    /// See [`TableOnGpu::unread_keys`].
    unread_keys: u64,
}

struct CudaState {
    /// The few words whose addresses never change, so that a graph can have them.
    _fixed: Owned<u64>,
    /// The status of a push that is waited for.
    status: u64,
    cursor: CursorState,
    selections: Selections,
    scratch: Scratch,
    tables: Vec<TableState>,
    dense: Option<DenseOnGpu>,
    order: Option<ResidentOrder>,
    /// For the pass that is about to begin.
    staged: StagedPass,
    /// The address of a float. While it is given, a push waits for nothing: it sets that to 1 if it
    /// is refused, and does nothing if that is not 0.
    gate: Option<u64>,
    scores: Scores,
}

pub(crate) struct Cuda {
    /// Calls share the scratch memory, so this serializes them.
    steps: Mutex<(CudaState, Lane)>,
    background: Arc<Background>,
}

impl Cuda {
    pub fn open(ordinal: u32, tables: usize) -> Result<Arc<Self>> {
        let kernels = Kernels::load(ordinal)?;
        let mut lane = Lane::for_steps(&kernels)?;
        let mut arena = ArenaLayout::default();
        let places = [
            arena.add::<u64>(1 + tables),
            arena.add::<u8>(CursorState::bytes(tables)),
            arena.add::<u8>(Selections::BYTES),
        ];
        let fixed = lane.on(Stream::Own, |queue| {
            let context = queue.context();
            let no_room = || context.out_of_memory("a wrapper", arena.bytes(), "use another GPU");
            context.allocate(arena.bytes())?.ok_or_else(no_room)
        })?;
        let [status, cursor, selections] = places.map(|place| place.within(fixed.handle));
        let table = |number: u64| TableState {
            pass: None,
            grouping: Grouping::default(),
            is_grouped: false,
            unread_keys: status + 8 * number,
        };
        let state = CudaState {
            _fixed: fixed,
            status,
            cursor: CursorState::new(cursor),
            selections: Selections::new(selections),
            scratch: Scratch::default(),
            tables: (1..=tables as u64).map(table).collect(),
            dense: None,
            order: None,
            staged: StagedPass::default(),
            gate: None,
            scores: Scores::default(),
        };
        let background = Background::new(&kernels);
        Ok(Arc::new(Self { steps: Mutex::new((state, lane)), background }))
    }

    pub fn device(self: &Arc<Self>, table: usize) -> Box<dyn Device> {
        Box::new(table::CudaTable { cuda: Arc::clone(self), table })
    }

    /// Queues one operation.
    fn on<R>(
        &self,
        stream: Stream,
        work: impl FnOnce(&mut CudaState, &mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        let (state, lane) = &mut *lock(&self.steps);
        lane.on(stream, |queue| work(state, queue))
    }

    fn own_stream(&self) -> usize {
        lock(&self.steps).1.own_stream()
    }
}
