//! Sorts the occurrences of many batches by row at once, ahead of their steps.
//!
//! That serves the usual step: one pooled pull of all of a table's slots. Any other sorts its own.

use std::ops::Range;
use std::sync::Arc;

use super::Located;
use super::cells::find_firsts;
use super::sort::{ScanBuffers, SortBuffers, rounds_for};
use crate::device::cuda::params::{Cells, ListBatches, SORT_TILE, Source, THREADS};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::resident::TableOnGpu;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset, Scratch};
use crate::device::{BatchPlace, Batches};
use crate::error::Result;

/// The batches that share the dozen launches of a sort.
const BATCHES: usize = 32;
/// Keeps positions, and cells with their mark, within 32 bits.
const MAX_KEYS: usize = 1 << 30;

#[derive(Default)]
pub struct Grouping {
    memory: Scratch,
    group: Option<Group>,
    /// The number of the batch that was last asked for.
    latest: usize,
    /// The keys that a batch has room for. It changes seldom, since a captured graph depends on it.
    capacity: usize,
}

struct Group {
    batches: Arc<Batches>,
    numbers: Range<usize>,
    /// Of the GPU's rows.
    version: u64,
    /// The first batch's rows, order, cells and weights. `None` if there was no room.
    arrays: Option<[u64; 4]>,
}

struct GroupBuffers {
    sort: SortBuffers,
    firsts: ScanBuffers,
    /// The batches' bounds, and each occurrence's cell and weight.
    arrays: [ArenaOffset; 3],
}

impl Grouping {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn end_pass(&mut self) {
        (self.group, self.memory) = Default::default();
    }

    /// The batch's source with its grouped occurrences. `None` unless the steps follow a sweep's
    /// order, and there is room.
    pub(super) fn find(
        &mut self,
        queue: &mut Queue<'_>,
        pass: &TableOnGpu,
        located: &Located<'_>,
    ) -> Result<Option<Source>> {
        let Some(place) = located.lookup.place else { return Ok(None) };
        let is_current = |group: &Group| {
            group.version == pass.version() && place.is_among(&group.batches, &group.numbers)
        };
        let follows = place.number == 0 || place.number == self.latest + 1;
        self.latest = place.number;
        if !self.group.as_ref().is_some_and(is_current) {
            if !follows {
                return Ok(None);
            }
            self.group = None;
            self.group = Some(self.sort_from(queue, pass, located, place)?);
        }
        let Some(Group { numbers, arrays: Some(arrays), .. }) = &self.group else {
            return Ok(None);
        };
        let distance = (4 * self.capacity * (place.number - numbers.start)) as u64;
        let [grouped_rows, grouped_order, grouped_cells, grouped_weights] =
            arrays.map(|first| if first == 0 { 0 } else { first + distance });
        let source = located.source;
        Ok(Some(Source { grouped_rows, grouped_order, grouped_cells, grouped_weights, ..source }))
    }

    fn sort_from(
        &mut self,
        queue: &mut Queue<'_>,
        pass: &TableOnGpu,
        located: &Located<'_>,
        BatchPlace { batches, number: first }: BatchPlace<'_>,
    ) -> Result<Group> {
        let end = batches.count().min(pass.end_of_batches()).min(first + BATCHES);
        let version = pass.version();
        let group =
            |numbers, arrays| Ok(Group { batches: Arc::clone(batches), numbers, version, arrays });
        let Some((records, first_record)) = located.records.on_gpu() else {
            return group(first..end, None);
        };
        let keys = located.lookup.features.rows;
        let keys_of = |number| keys.count_of(batches.records(number..number + 1));
        let most = match keys.offsets {
            Some(_) => pass.table().pool().map(first..end, keys_of).max(),
            None => (first..end).map(keys_of).max(),
        };
        self.make_room_for(most.unwrap_or(0), keys.offsets.is_some() || batches.is_by_page_view);
        let mut count = (end - first).min(MAX_KEYS / self.capacity);
        let (buffers, memory) = loop {
            if count == 0 {
                return group(first..end, None);
            }
            let cells = batches.positions(first..first + count).len() * keys.width;
            let mut arena = ArenaLayout::default();
            let buffers = self.lay_out(&mut arena, located.source, count, cells);
            if cells < MAX_KEYS
                && self.may_take(queue, arena.bytes())?
                && let Some(memory) = self.memory.try_fit(queue, &arena)?
            {
                break (buffers, memory);
            }
            count /= 2;
        };

        let numbers = first..first + count;
        let [bounds, grouped_cells, grouped_weights] = buffers.arrays.map(|it| it.within(memory));
        let cells_before = |number| (batches.positions(first..number).len() * keys.width) as u32;
        queue.upload(bounds, &(first..=numbers.end).map(cells_before).collect::<Vec<_>>())?;
        let cells = Cells {
            source: Source { records, first_record, ..located.source },
            record_count: batches.positions(numbers.clone()).len() as u32,
            slot_count: keys.width as u32,
            count: cells_before(numbers.end),
            ..Cells::default()
        };
        let job = ListBatches {
            cells,
            firsts: find_firsts(queue, cells, &buffers.firsts, memory)?,
            bounds,
            rows: buffers.sort.input(memory),
            grouped_cells,
            grouped_weights,
            capacity: self.capacity as u32,
            count: (count * self.capacity) as u32,
        };
        queue.launch(job, count * self.capacity, THREADS)?;
        let (rows, order) = buffers.sort.run(queue, rounds_for(pass.row_count()), memory)?;
        group(numbers, Some([rows, order, grouped_cells, grouped_weights]))
    }

    fn make_room_for(&mut self, keys: usize, varies: bool) {
        let wanted = (keys + if varies { keys / 8 } else { 0 }).max(1).next_multiple_of(SORT_TILE);
        if !(keys.max(1)..=wanted + wanted / 2).contains(&self.capacity) {
            self.capacity = wanted;
        }
    }

    /// Grouping only saves time, so it takes no more than an eighth of the free memory.
    fn may_take(&self, queue: &Queue<'_>, bytes: usize) -> Result<bool> {
        let own = self.memory.bytes();
        Ok(bytes <= own || bytes <= (queue.context().memory()?.0 + own) / 8)
    }

    fn lay_out(
        &self,
        arena: &mut ArenaLayout,
        source: Source,
        count: usize,
        cells: usize,
    ) -> GroupBuffers {
        let keys_if = |address: u64| if address == 0 { 0 } else { count * self.capacity };
        GroupBuffers {
            sort: SortBuffers::new(arena, count, self.capacity),
            firsts: ScanBuffers::new(arena, if source.starts == 0 { 0 } else { cells + 1 }),
            arrays: [
                arena.add::<u32>(count + 1),
                arena.add::<u32>(keys_if(source.starts | source.admits)),
                arena.add::<f32>(keys_if(source.weights)),
            ],
        }
    }
}
