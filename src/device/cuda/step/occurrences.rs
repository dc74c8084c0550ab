//! From a step's gradients to runs of occurrences, one for each row, whose long pieces are summed.

use super::cells::CellBuffers;
use super::sort::SortBuffers;
use super::{Located, Selections};
use crate::device::cuda::params::{
    BFLOAT16, CHECKS_PER_BLOCK, Cells, CheckPush, Gradients, LARGE_PIECE, ListKeys, MAX_LANES,
    PIECE, REFUSED, Runs, SCALARS_BYTES, Source, SumPieces, TERM_BYTES, THREADS, Verdict,
};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset};
use crate::device::memory::not_on_gpu;
use crate::device::{InputArray, MAX_SHOWS, Push, Refusal};
use crate::error::Result;
use crate::simd::{Bfloat16, Float};
use crate::table::{GRADIENT_BOUND, Layout};

/// A fault is this, or one more than the position of a value among all of the step's gradients.
const BAD_COUNTS: u64 = 0;
/// Or a key's sum, which only matters if nothing else is wrong.
pub const BAD_SUM: u64 = REFUSED - 1;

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
            Some(InputArray::DeviceBfloat16(array, _)) => Ok(array.address | BFLOAT16),
            Some(InputArray::HostBfloat16(..)) => Err(not_on_gpu()),
            None => Ok(0),
        }
    }
}

struct PushBuffers<'a> {
    push: &'a Push<'a>,
    cells: CellBuffers<'a>,
    /// The gradient, the shows and the clicks.
    inputs: [StagedInput<'a>; 3],
    to_count: ArenaOffset,
    admits: ArenaOffset,
}

/// A push whose arrays are all on the GPU.
struct Uploaded {
    cells: Cells,
    /// At the first column.
    gradients: Gradients,
    /// The columns before embed_w.
    ignored: usize,
}

impl Uploaded {
    fn at_embed_w(&self) -> Gradients {
        let size = if self.gradients.values & BFLOAT16 == 0 { 4 } else { 2 };
        Gradients { values: self.gradients.values + size * self.ignored as u64, ..self.gradients }
    }

    fn download_value(
        &self,
        queue: &mut Queue<'_>,
        push: &Push<'_>,
        position: usize,
    ) -> Result<f32> {
        if let InputArray::DeviceBfloat16(array, spacing) = push.gradient {
            let mut value = [Bfloat16::round(0.0)];
            queue.download(array.address + 2 * spacing.place_of(position) as u64, &mut value)?;
            return Ok(value[0].widen());
        }
        let mut value = [0.0];
        queue.download(self.gradients.values + 4 * position as u64, &mut value)?;
        Ok(value[0])
    }
}

/// Scratch memory for all pushes of a step on one table.
pub(super) struct StepBuffers<'a> {
    pushes: Vec<PushBuffers<'a>>,
    layout: Layout,
    /// The words before the gradient, if each record is one key's sum from another rank.
    header: Option<usize>,
    is_grouped: bool,
    keys: usize,
    sort: SortBuffers,
    /// The pieces' scalars and vectors, and the terms.
    arrays: [ArenaOffset; 3],
    uploaded: Vec<Uploaded>,
    scratch: u64,
}

impl<'a> StepBuffers<'a> {
    /// The first source has grouped occurrences only if the step may use them.
    pub fn new(
        arena: &mut ArenaLayout,
        layout: Layout,
        pushes: &'a [Push<'a>],
        located: &[Located<'a>],
        header: Option<usize>,
    ) -> Self {
        let is_grouped = located[0].source.grouped_rows != 0;
        let buffers = |(push, &located): (&'a Push<'a>, _)| PushBuffers {
            push,
            cells: CellBuffers::new(arena, located, push.is_repeat, !is_grouped),
            inputs: [Some(push.gradient), push.shows, push.clicks]
                .map(|input| StagedInput::new(arena, input)),
            // Always, so that a step's second push, which only counts, cannot run out of memory.
            to_count: arena.add::<bool>(push.lookup.cell_count()),
            admits: arena.add::<bool>(push.admits.map_or(0, <[_]>::len)),
        };
        let pushes = pushes.iter().zip(located).map(buffers).collect();
        let keys = located.iter().map(|located| located.keys).sum();
        let listed = if is_grouped { 0 } else { keys };
        let pieces = keys / PIECE + keys / LARGE_PIECE;
        Self {
            pushes,
            layout,
            header,
            is_grouped,
            keys,
            sort: SortBuffers::new(arena, 1, listed),
            arrays: [
                arena.add::<[u8; SCALARS_BYTES]>(pieces),
                arena.add::<f32>(pieces * layout.width()),
                arena.add::<[u8; TERM_BYTES]>(listed),
            ],
            uploaded: Vec::new(),
            scratch: 0,
        }
    }

    /// For pushes whose keys have been uploaded into the scratch memory itself.
    pub fn set_source(&mut self, source: Source) {
        self.pushes.iter_mut().for_each(|push| push.cells.located.source = source);
    }

    pub fn upload(
        &mut self,
        queue: &mut Queue<'_>,
        selections: &mut Selections,
        scratch: u64,
    ) -> Result<()> {
        self.scratch = scratch;
        let width = self.layout.columns(false);
        for PushBuffers { push, cells, inputs, .. } in &self.pushes {
            let [values, shows, clicks] =
                inputs.each_ref().map(|input| input.upload(queue, scratch));
            let ignored =
                self.header.unwrap_or(self.layout.columns(push.lookup.spec.has_counts) - width);
            let columns = (ignored + width) as u32;
            let gap = match push.gradient {
                // The check divides by a record's width if there is a gap.
                InputArray::DeviceBfloat16(_, spacing) if spacing.width > 0 => spacing.gap() as u32,
                _ => 0,
            };
            let gradients =
                Gradients { values: values?, shows: shows?, clicks: clicks?, columns, gap };
            let cells = cells.upload(queue, selections, scratch)?;
            self.uploaded.push(Uploaded { cells, gradients, ignored });
        }
        Ok(())
    }

    /// `scale` will multiply the gradients.
    pub fn check(&self, queue: &mut Queue<'_>, verdict: Verdict, scale: f32) -> Result<()> {
        let mut first_fault = BAD_COUNTS + 1;
        for (buffers, &Uploaded { cells, gradients, ignored }) in
            self.pushes.iter().zip(&self.uploaded)
        {
            let count = buffers.push.gradient.len();
            let job = CheckPush {
                cells,
                gradients,
                verdict,
                count: count as u64,
                first_fault,
                fault_of_counts: BAD_COUNTS,
                ignored: ignored as u32,
                limit: GRADIENT_BOUND / scale,
                most_shows: MAX_SHOWS,
                padding: 0,
            };
            let for_records = cells.record_count as usize * (CHECKS_PER_BLOCK / THREADS);
            queue.launch(job, count.max(for_records), CHECKS_PER_BLOCK)?;
            first_fault += count as u64;
        }
        Ok(())
    }

    /// Unless they have been grouped, lists the occurrences and sorts them in that many rounds.
    pub fn runs(&self, queue: &mut Queue<'_>, verdict: Verdict, rounds: u32) -> Result<Runs> {
        let [piece_scalars, piece_vectors, terms] = self.arrays.map(|it| it.within(self.scratch));
        let (mut rows, mut order) = (0, 0);
        if !self.is_grouped {
            self.list(queue, terms)?;
            (rows, order) = self.sort.run(queue, rounds, self.scratch)?;
        }
        let Layout { embedx_dim, expand_dim, .. } = self.layout;
        let lanes = embedx_dim.max(expand_dim).next_power_of_two().min(MAX_LANES);
        let runs = Runs {
            cells: self.uploaded[0].cells,
            rows,
            order,
            terms,
            gradients: self.uploaded[0].at_embed_w(),
            piece_scalars,
            piece_vectors,
            verdict,
            count: self.keys as u32,
            first_large_piece: (self.keys / PIECE) as u32,
            width: self.layout.width() as u32,
            lanes: lanes as u32,
        };
        for size in [PIECE, LARGE_PIECE] {
            let job = SumPieces { runs, size: size as u32, padding: 0 };
            queue.launch(job, self.keys / size * lanes, THREADS)?;
        }
        Ok(runs)
    }

    fn list(&self, queue: &mut Queue<'_>, terms: u64) -> Result<()> {
        let mut listed = 0;
        for (buffers, uploaded) in self.pushes.iter().zip(&self.uploaded) {
            let mut upload = |flags: Option<&[bool]>, room: ArenaOffset| {
                let address = flags.map_or(0, |_| room.within(self.scratch));
                let bytes: &[u8] = bytemuck::cast_slice(flags.unwrap_or_default());
                queue.upload(address, bytes).map(|()| address)
            };
            let keys = buffers.cells.located.keys;
            let job = ListKeys {
                cells: uploaded.cells,
                firsts: 0,
                rows: self.sort.input(self.scratch) + 4 * listed,
                terms: terms + TERM_BYTES as u64 * listed,
                gradients: uploaded.at_embed_w(),
                to_count: upload(buffers.push.to_count, buffers.to_count)?,
                admits: upload(buffers.push.admits, buffers.admits)?,
                header: self.header.unwrap_or(0) as u32,
                count: keys as u32,
            };
            buffers.cells.list_keys(queue, job, self.scratch)?;
            listed += keys as u64;
        }
        Ok(())
    }

    /// Waits for the GPU. Returns the number of new keys, unless the step has been refused.
    pub fn outcome(&self, queue: &mut Queue<'_>, status: u64) -> Result<Result<u64, Refusal>> {
        let mut word = [0_u64];
        queue.download(status, &mut word)?;
        match (word[0] & REFUSED, !word[0]) {
            (0, _) => Ok(Ok(word[0])),
            (_, BAD_COUNTS) => Ok(Err(Refusal::Counts)),
            (_, fault) => self.explain(queue, (fault - BAD_COUNTS - 1) as usize).map(Err),
        }
    }

    /// Finds the push, row and value at that position among the gradients.
    fn explain(&self, queue: &mut Queue<'_>, mut position: usize) -> Result<Refusal> {
        for (number, (buffers, uploaded)) in self.pushes.iter().zip(&self.uploaded).enumerate() {
            let push = buffers.push;
            if position < push.gradient.len() {
                let value = uploaded.download_value(queue, push, position)?;
                let row = position / uploaded.gradients.columns as usize;
                let value = value * push.lookup.largest_weight(row);
                return Ok(Refusal::Gradient { push: number, row, value });
            }
            position -= push.gradient.len();
        }
        Ok(Refusal::Sum)
    }
}
