//! The batch cursor, with which the same launches serve one batch after another, and so can be a graph.
//!
//! The cursor lies in the GPU's memory, and holds every address and number that differs between two
//! steps. A step's first kernel moves it on. Before each step the host works out where it should then
//! be, and uploads it anew only if moving on would not get it there.

use std::hash::{Hash, Hasher};
use std::mem::offset_of;
use std::sync::Arc;

use super::no_pass;
use super::sort::rounds_for;
use crate::device::cuda::CudaState;
use crate::device::cuda::params::{Cursor, DenseSource, Source, Track};
use crate::device::cuda::queue::{Queue, not_in_a_graph};
use crate::device::{BatchPlace, Batches, Lookup, PullSpec};
use crate::error::Result;
use crate::input::Records;

/// What a step at the cursor reads from it.
#[derive(Clone, PartialEq)]
struct Position {
    dense: DenseSource,
    /// With their `first` at this step.
    tracks: Vec<Track>,
}

impl Position {
    /// As `gather_dense` in `kernels/batch.cuh` moves it.
    fn after(mut self, records: usize) -> Self {
        let advance =
            |address: &mut u64, words: u64| *address += 4 * words * u64::from(*address != 0);
        advance(&mut self.dense.records, records as u64);
        self.dense.first_record += records as u64;
        for Track { first, stride, .. } in &mut self.tracks {
            advance(&mut first.records, records as u64);
            let Source { grouped_rows, grouped_order, grouped_cells, grouped_weights, .. } = first;
            for address in [grouped_rows, grouped_order, grouped_cells, grouped_weights] {
                advance(address, *stride);
            }
            first.first_record = first.first_record.wrapping_add(records as u32);
            first.step = first.step.wrapping_add(1);
        }
        self
    }

    /// Without what no kernel reads, so that it cannot force an upload.
    fn reduced(mut self) -> Self {
        self.dense.first_record *= u64::from(self.dense.records == 0);
        for Track { first, .. } in &mut self.tracks {
            first.first_record *= u32::from(first.records == 0);
        }
        self
    }
}

/// The room in the list of a push of some slots, whose number of keys varies.
struct Capacity {
    table: usize,
    slots: Option<Vec<u32>>,
    keys: usize,
}

impl Capacity {
    fn make_room_for(&mut self, keys: usize) {
        let wanted = keys + keys / 4 + 64;
        if !(keys..=2 * wanted).contains(&self.keys) {
            self.keys = wanted;
        }
    }
}

pub struct CursorState {
    address: u64,
    /// Where the GPU's cursor will be in its next step, if that is known.
    next: Option<Position>,
    /// The batch that was last sought, and where the cursor will be after its step.
    sought: Option<(Arc<Batches>, usize, Position)>,
    /// Whether calls now use the cursor, and whether their step has moved it.
    is_entered: bool,
    has_moved: bool,
    capacities: Vec<Capacity>,
}

impl CursorState {
    pub fn bytes(tables: usize) -> usize {
        size_of::<Cursor>() + tables * size_of::<Track>()
    }

    pub fn new(address: u64) -> Self {
        let capacities = Vec::new();
        Self { address, next: None, sought: None, is_entered: false, has_moved: false, capacities }
    }

    /// Until [`Self::leave`], all calls must be on the batch that was sought, and the first must
    /// gather its dense slots.
    pub fn enter(&mut self) {
        (self.is_entered, self.has_moved) = (true, false);
    }

    pub fn leave(&mut self) {
        self.is_entered = false;
    }

    /// Says that the step of the batch that was sought has been queued.
    pub fn note_step(&mut self) {
        self.next = self.sought.take().map(|(_, _, after)| after);
    }

    pub fn end_pass(&mut self) {
        (self.next, self.sought, self.is_entered) = (None, None, false);
    }

    /// The address of a table's current source, or null if the cursor is not in use.
    pub(super) fn source_address(&self, table: usize) -> u64 {
        let offset = Self::bytes(table) + offset_of!(Track, current);
        if self.is_entered { self.address + offset as u64 } else { 0 }
    }

    /// The cursor's address for a step's first kernel, or null if it is not in use.
    pub(super) fn advance(&mut self, place: Option<BatchPlace<'_>>) -> Result<u64> {
        if !self.is_entered {
            return Ok(0);
        }
        if !self.is_at(place) || std::mem::replace(&mut self.has_moved, true) {
            return Err(not_in_a_graph("reads another batch than its own"));
        }
        Ok(self.address)
    }

    pub(super) fn check(&self, lookup: &Lookup<'_>) -> Result<()> {
        if self.is_entered && !(self.is_at(lookup.place) && self.has_moved) {
            return Err(not_in_a_graph("reads another batch than its own"));
        }
        if self.is_entered && !lookup.spec.is_pooled {
            return Err(not_in_a_graph("pulls unpooled rows, whose number varies"));
        }
        Ok(())
    }

    pub(super) fn padded_keys(&mut self, table: usize, lookup: &Lookup<'_>) -> usize {
        let keys = lookup.key_count();
        if !self.is_entered || lookup.features.rows.offsets.is_none() {
            return keys;
        }
        let slots = lookup.spec.slots;
        let is_same = |it: &Capacity| it.table == table && it.slots.as_deref() == slots;
        let at = self.capacities.iter().position(is_same).unwrap_or_else(|| {
            self.capacities.push(Capacity { table, slots: slots.map(<[_]>::to_vec), keys: 0 });
            self.capacities.len() - 1
        });
        self.capacities[at].make_room_for(keys);
        self.capacities[at].keys
    }

    fn is_at(&self, place: Option<BatchPlace<'_>>) -> bool {
        let both = place.zip(self.sought.as_ref());
        both.is_some_and(|(place, (batches, at, _))| place.is_among(batches, &(*at..at + 1)))
    }
}

impl CudaState {
    /// Makes a batch the cursor's next. Each table has a lookup of all its slots, and its number of
    /// steps if those are counted. Returns false if the batch's place is not on the GPU.
    pub(in crate::device::cuda) fn seek(
        &mut self,
        queue: &mut Queue<'_>,
        pass: &Records,
        tables: &[(Lookup<'_>, Option<u64>)],
    ) -> Result<bool> {
        let next = self.cursor.next.take();
        let Lookup { records, place: Some(place), .. } = tables[0].0 else { return Ok(false) };
        let dense = self.dense.as_mut().ok_or_else(no_pass)?;
        let (dense, list) =
            dense.locate(queue, pass, (records, Some(place)), self.order.as_ref())?;
        let Some((list, first)) = list.on_gpu() else { return Ok(false) };
        let dense = DenseSource { records: list, first_record: first.into(), ..dense };
        let mut position = Position { dense, tracks: Vec::new() };
        for (table, &(lookup, steps)) in tables.iter().enumerate() {
            let located = self.locate(queue, table, &[lookup], false)?[0];
            let Some((records, first_record)) = located.records.on_gpu() else { return Ok(false) };
            let state = &mut self.tables[table];
            let open = state.pass.as_ref().ok_or_else(no_pass)?;
            let grouped = match state.is_grouped && lookup.slot_count() > 0 {
                true => state.grouping.find(queue, open, &located)?,
                false => None,
            };
            // Where steps are not counted, no kernel reads this.
            let unread = next.as_ref().map_or(0, |next| next.tracks[table].first.step);
            let step = steps.unwrap_or(unread);
            let first = Source { records, first_record, step, ..grouped.unwrap_or(located.source) };
            let stride = state.grouping.capacity() as u64;
            position.tracks.push(Track { first, current: Source::default(), stride });
        }
        for capacity in &mut self.cursor.capacities {
            let all = tables[capacity.table].0;
            let spec = PullSpec { slots: capacity.slots.as_deref(), ..all.spec };
            // It may be left from a pass with other slots.
            if let Ok(keys) = all.with_spec(spec).map(|lookup| lookup.key_count()) {
                capacity.make_room_for(keys);
            }
        }
        if next.map(Position::reduced) != Some(position.clone().reduced()) {
            let head = Cursor { first: position.dense, next: 0, arrivals: 0 };
            let bytes =
                [bytemuck::bytes_of(&head), bytemuck::cast_slice(&position.tracks)].concat();
            queue.upload(self.cursor.address, &bytes)?;
        }
        let after = position.after(records.len());
        self.cursor.sought = Some((Arc::clone(place.batches), place.number, after));
        Ok(true)
    }

    /// All that the launches of a step at the cursor depend on, of what the GPU's state has.
    pub(in crate::device::cuda) fn hash_launches(&self, hasher: &mut impl Hasher) {
        (self.scratch.address(), self.scratch.bytes()).hash(hasher);
        self.scores.places().for_each(|place| place.hash(hasher));
        self.cursor.capacities.iter().for_each(|capacity| capacity.keys.hash(hasher));
        let tracks = self.cursor.sought.iter().flat_map(|(_, _, after)| &after.tracks);
        for (state, Track { first, stride, .. }) in self.tables.iter().zip(tracks) {
            let rounds = state.pass.as_ref().map(|pass| rounds_for(pass.row_count()));
            (rounds, stride, first.starts != 0, first.grouped_rows != 0).hash(hasher);
        }
    }
}
