//! A step on a GPU: check the gradients, list the occurrences, sort them by row, sum and update.
//!
//! The host does nothing for each key, and reads back one word.

use super::cells::{CellBuffers, ScanBuffers};
use super::params::{
    CHECKS_PER_BLOCK, CheckCounts, CheckGradient, CountDigits, DIGITS, LARGE_PIECE, ListKeys,
    PIECE, PlaceDigits, REFUSED, Runs, SCALARS_BYTES, SORT_TILE, Sort, SumPieces, TERM_BYTES,
    THREADS, Update,
};
use super::queue::Queue;
use super::resident::ResidentPass;
use super::scratch::{ArenaLayout, ArenaOffset, Scratch};
use crate::device::{InputArray, MAX_SHOWS, Push, Refusal};
use crate::error::Result;
use crate::table::{GRADIENT_BOUND, Step, Table};

/// As many as the CPU has, so that a sum over a vector rounds alike on both.
const MAX_LANES: usize = 16;

/// A fault is the position of a value among all of the step's gradients, plus one; or this.
const BAD_COUNTS: u64 = 0;

/// How far a step goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Check,
    Update,
}

/// An input, and room for it if it has to be uploaded.
struct StagedInput<'a> {
    input: Option<InputArray<'a>>,
    room: ArenaOffset,
}

impl<'a> StagedInput<'a> {
    fn new(arena: &mut ArenaLayout, input: Option<InputArray<'a>>) -> Self {
        let len = if let Some(InputArray::Host(values)) = input { values.len() } else { 0 };
        Self { input, room: arena.add::<f32>(len) }
    }

    /// Its address on the GPU, or null.
    fn upload(&self, queue: &mut Queue<'_>, scratch: u64) -> Result<u64> {
        let address = self.room.within(scratch);
        match self.input {
            Some(InputArray::Device(array)) => Ok(array.address),
            Some(InputArray::Host(values)) => queue.upload(address, values).map(|()| address),
            None => Ok(0),
        }
    }
}

struct PushBuffers<'a> {
    push: &'a Push<'a>,
    keys: usize,
    cells: CellBuffers<'a>,
    /// The gradient, the shows, the clicks and the uncounted shows.
    inputs: [StagedInput<'a>; 4],
    to_count: ArenaOffset,
    admits: ArenaOffset,
    record_slots: ArenaOffset,
}

/// What all pushes of a step write to, and how far the earlier ones have got.
struct OccurrenceList {
    rows: u64,
    terms: u64,
    status: u64,
    first_fault: u64,
}

impl<'a> PushBuffers<'a> {
    fn new(arena: &mut ArenaLayout, push: &'a Push<'a>) -> Self {
        Self {
            push,
            keys: push.lookup.key_count(),
            cells: CellBuffers::new(arena, push.lookup, push.is_repeat, true),
            inputs: [
                Some(push.gradient),
                push.shows,
                push.clicks,
                push.record_uncounted.map(InputArray::Host),
            ]
            .map(|input| StagedInput::new(arena, input)),
            // Always, so that a step's second push, which only counts, cannot run out of memory.
            to_count: arena.add::<bool>(push.lookup.cell_count()),
            admits: arena.add::<bool>(push.admits.map_or(0, <[_]>::len)),
            record_slots: arena.add::<u32>(push.record_slots.map_or(0, <[_]>::len)),
        }
    }

    /// Checks the push and lists its occurrences. Returns the address of its gradient.
    fn list(
        &self,
        queue: &mut Queue<'_>,
        pass: &ResidentPass,
        table: &Table,
        step: Step,
        scratch: u64,
        list: &mut OccurrenceList,
    ) -> Result<u64> {
        let push = self.push;
        let cells = self.cells.upload(queue, pass, scratch)?;
        let [gradient, shows, clicks, record_uncounted] =
            self.inputs.each_ref().map(|input| input.upload(queue, scratch));
        let [gradient, shows, clicks] = [gradient?, shows?, clicks?];
        let mut upload_flags = |flags: Option<&[bool]>, room: ArenaOffset| {
            let address = flags.map_or(0, |_| room.within(scratch));
            queue
                .upload::<u8>(address, bytemuck::cast_slice(flags.unwrap_or_default()))
                .map(|()| address)
        };
        let to_count = upload_flags(push.to_count, self.to_count)?;
        let admits = upload_flags(push.admits, self.admits)?;
        let record_slots = push.record_slots.map_or(0, |_| self.record_slots.within(scratch));
        queue.upload(record_slots, push.record_slots.unwrap_or_default())?;

        let OccurrenceList { rows, terms, status, first_fault } = *list;
        let columns = table.layout().columns(push.lookup.spec.has_counts) as u32;
        let ignored = columns - table.layout().columns(false) as u32;
        let values = push.gradient.len();
        let count = values as u64;
        let limit = GRADIENT_BOUND / step.scale;
        let check = CheckGradient {
            cells,
            gradient,
            status,
            count,
            first_fault,
            columns,
            ignored,
            limit,
            padding: 0,
        };
        queue.launch(check, values, CHECKS_PER_BLOCK)?;
        if [push.shows, push.clicks]
            .iter()
            .any(|counts| matches!(counts, Some(InputArray::Device(_))))
        {
            let count = cells.record_count;
            let check = CheckCounts {
                shows,
                clicks,
                status,
                fault: BAD_COUNTS,
                count,
                most_shows: MAX_SHOWS,
            };
            queue.launch(check, count as usize, THREADS)?;
        }
        let job = ListKeys {
            cells,
            firsts: 0,
            rows,
            terms,
            gradient: gradient + 4 * u64::from(ignored),
            shows,
            clicks,
            slot_ids: pass.slot_ids,
            record_slots,
            record_uncounted: record_uncounted?,
            to_count,
            admits,
            columns,
            count: self.keys as u32,
        };
        self.cells.list_keys(queue, job, scratch)?;
        list.rows += 4 * self.keys as u64;
        list.terms += (TERM_BYTES * self.keys) as u64;
        list.first_fault += count;
        Ok(gradient)
    }
}

/// Returns the number of new keys, unless it refuses the step. It waits for the GPU either way.
pub fn push(
    queue: &mut Queue<'_>,
    scratch: &mut Scratch,
    pass: &ResidentPass,
    table: &Table,
    pushes: &[Push<'_>],
    step: Step,
    until: Stage,
) -> Result<Result<u64, Refusal>> {
    let layout = table.layout();
    let mut arena = ArenaLayout::default();
    let buffers: Vec<_> = pushes.iter().map(|push| PushBuffers::new(&mut arena, push)).collect();
    let keys: usize = buffers.iter().map(|push| push.keys).sum();
    let pieces = keys / PIECE + keys / LARGE_PIECE;
    let places = ScanBuffers::new(&mut arena, DIGITS * keys.div_ceil(SORT_TILE));
    let arrays = [
        arena.add::<u64>(1),
        arena.add::<[u8; SCALARS_BYTES]>(pieces),
        arena.add::<f32>(pieces * layout.width()),
        arena.add::<[u8; TERM_BYTES]>(keys),
    ];
    let lists = [(); 4].map(|()| arena.add::<u32>(keys));
    let scratch = scratch.fit(queue, &arena)?;
    let [status, piece_scalars, piece_vectors, terms] = arrays.map(|place| place.within(scratch));
    let lists = lists.map(|place| place.within(scratch));

    queue.zero(status, size_of::<u64>())?;
    let mut list = OccurrenceList { rows: lists[0], terms, status, first_fault: BAD_COUNTS + 1 };
    let gradients =
        buffers.iter().map(|push| push.list(queue, pass, table, step, scratch, &mut list));
    let gradients = gradients.collect::<Result<Vec<_>>>()?;
    let outcome = |queue: &mut Queue<'_>| {
        let mut word = [0_u64];
        queue.download(status, &mut word)?;
        if word[0] & REFUSED == 0 {
            return Ok(Ok(word[0]));
        }
        explain(queue, !word[0], pushes, &gradients, table).map(Err)
    };
    if until == Stage::Check {
        return outcome(queue);
    }
    let (rows, order) = sort(queue, lists, keys, pass.table_rows.count(), &places, scratch)?;

    let lanes = layout.embedx_dim.max(layout.expand_dim).next_power_of_two().min(MAX_LANES);
    let runs = Runs {
        rows,
        order,
        terms,
        piece_scalars,
        piece_vectors,
        status,
        count: keys as u32,
        first_large_piece: (keys / PIECE) as u32,
        width: layout.width() as u32,
        lanes: lanes as u32,
    };
    for size in [PIECE, LARGE_PIECE] {
        queue.launch(
            SumPieces { runs, size: size as u32, padding: 0 },
            keys / size * lanes,
            THREADS,
        )?;
    }

    let update = Update {
        runs,
        rows: pass.rows,
        scale: step.scale,
        counts: step.count.into(),
        learns: step.learn.into(),
        rounding_salt: step.rounding_salt(),
        has_admission: step.has_admission.into(),
        ..pass.format.update(&table.config())
    };
    queue.launch(update, keys, THREADS)?;

    outcome(queue)
}

/// Sorts the first of the four lists, and returns where it and its order have ended up.
fn sort(
    queue: &mut Queue<'_>,
    [mut rows, mut spare_order, mut sorted_rows, mut sorted_order]: [u64; 4],
    keys: usize,
    pass_rows: usize,
    places: &ScanBuffers,
    scratch: u64,
) -> Result<(u64, u64)> {
    let bits = pass_rows.next_power_of_two().ilog2().max(1);
    let mut order = 0;
    for shift in (0..bits).step_by(DIGITS.ilog2() as usize) {
        let sort = Sort {
            rows,
            order,
            sorted_rows,
            sorted_order,
            places: places.values(scratch),
            count: keys as u32,
            shift,
        };
        queue.launch(CountDigits { sort }, keys, SORT_TILE)?;
        places.run(queue, scratch)?;
        queue.launch(PlaceDigits { sort }, keys, SORT_TILE)?;
        (rows, sorted_rows) = (sorted_rows, rows);
        (order, sorted_order, spare_order) = (sorted_order, spare_order, sorted_order);
    }
    Ok((rows, order))
}

/// Turns the fault in the status word into the push, row and value that caused it.
fn explain(
    queue: &mut Queue<'_>,
    fault: u64,
    pushes: &[Push<'_>],
    gradients: &[u64],
    table: &Table,
) -> Result<Refusal> {
    let mut position = fault.wrapping_sub(BAD_COUNTS + 1) as usize;
    for (number, (push, gradient)) in pushes.iter().zip(gradients).enumerate() {
        if position < push.gradient.len() {
            let mut value = [0.0];
            queue.download(gradient + 4 * position as u64, &mut value)?;
            let row = position / table.layout().columns(push.lookup.spec.has_counts);
            let value = value[0] * push.lookup.largest_weight(row);
            return Ok(Refusal::Gradient { push: number, row, value });
        }
        position -= push.gradient.len();
    }
    Ok(Refusal::Counts)
}
