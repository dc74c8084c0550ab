//! The built-in model's dense part on a GPU, for a run of steps that nothing waits for.

use std::sync::Arc;

use super::Cuda;
use super::driver::Owned;
use super::params::{
    BIAS_SUMS, KNOT_DOUBLES, KNOTS, MAX_LANES, Model, ModelLearn, ModelObserve, ModelScore,
    ModelSums, NO_COLUMN, SCALING_BYTES, THREADS,
};
use super::queue::{Queue, Stream};
use super::scratch::{ArenaLayout, Scratch, no_room_for_batch};
use crate::device::{DenseArrays, DeviceArray};
use crate::error::{Result, require};

pub use super::params::ModelRates;

/// What the model reads of a record.
#[derive(Clone, Copy)]
pub struct ModelInput {
    pub float_width: usize,
    pub int_width: usize,
    /// Columns among those.
    pub float_label: Option<usize>,
    pub int_label: Option<usize>,
    pub weight: Option<usize>,
    /// Of a pulled row.
    pub width: usize,
}

/// The bias, the records seen and sampled, and the records in the means; four numbers for each
/// feature; the means of a record's rows; and five numbers for each knot of each curve.
pub struct ModelValues {
    pub head: [f64; 4],
    pub features: Vec<f64>,
    pub means: Vec<f32>,
    pub knots: Vec<f64>,
}

/// What no step changes. The kernels' `Model` says what each is, and any may be empty.
#[derive(Clone, Copy)]
pub struct FixedValues<'a> {
    pub missed: &'a [f64],
    pub fences: &'a [f32],
    pub curve_features: &'a [u32],
    pub segments: &'a [f32],
    pub inner_pairs: &'a [f32],
}

/// One step's arrays.
#[derive(Clone, Copy)]
pub struct ModelBatch {
    job: Model,
    pub dense: DenseArrays,
    pub pooled: DeviceArray,
    pub predictions: DeviceArray,
    pub labels: DeviceArray,
}

/// What the steps before the first refused one have given.
pub struct ModelOutcome {
    pub values: ModelValues,
    pub losses: Vec<f64>,
    /// Those of all the steps, one after another. Empty unless asked for.
    pub predictions: Vec<f32>,
}

pub struct ModelOnGpu {
    cuda: Arc<Cuda>,
    _memory: Owned<u64>,
    scratch: Scratch,
    /// With the addresses of the first step's loss and predictions.
    job: Model,
    /// Steps and records: how many have been queued, and how many there is room for.
    queued: [usize; 2],
    room: [usize; 2],
}

impl ModelOnGpu {
    pub fn upload(
        cuda: &Arc<Cuda>,
        values: &ModelValues,
        fixed: FixedValues<'_>,
        rates: ModelRates,
        input: ModelInput,
        learns: bool,
        room @ [steps, records]: [usize; 2],
    ) -> Result<Self> {
        let ModelValues { head, features, means, knots } = values;
        let curves = fixed.curve_features.len();
        let bytes: Vec<u8> = [
            bytemuck::cast_slice(head),
            bytemuck::cast_slice(features),
            bytemuck::cast_slice(means),
        ]
        .concat();
        let features = features.len() / 4;
        let mut arena = ArenaLayout::default();
        let places = [
            arena.add::<u32>(2),
            arena.add::<u8>(bytes.len()),
            arena.add::<u8>(bytes.len()),
            arena.add::<[u8; SCALING_BYTES]>(features),
            arena.add::<f64>(BIAS_SUMS + features + curves * KNOTS),
            arena.add::<f64>(steps),
            arena.add::<f32>(records),
        ];
        let uploads: [&[u8]; 6] = [
            bytemuck::cast_slice(fixed.missed),
            bytemuck::cast_slice(fixed.fences),
            bytemuck::cast_slice(fixed.curve_features),
            bytemuck::cast_slice(fixed.segments),
            bytemuck::cast_slice(fixed.inner_pairs),
            bytemuck::cast_slice(knots),
        ];
        let targets = uploads.map(|bytes| arena.add::<u8>(bytes.len()));
        cuda.on(Stream::Own, |_, queue| {
            let memory = queue.context().allocate(arena.bytes())?;
            let memory = memory.ok_or_else(|| no_room_for_batch(queue, &arena))?;
            let [gate, state, observed, scalings, sums, loss, predictions] =
                places.map(|place| place.within(memory.handle));
            queue.fill(gate, 0, size_of::<[u32; 2]>())?;
            queue.upload(state, &bytes)?;
            let targets = targets.map(|place| place.within(memory.handle));
            targets.iter().zip(uploads).try_for_each(|(&to, bytes)| queue.upload(to, bytes))?;
            let [missed, fences, curve_features, segments, inner_pairs, knots] = targets;
            let column = |column: Option<usize>| column.map_or(NO_COLUMN, |column| column as u32);
            let job = Model {
                rates,
                state,
                observed,
                missed,
                fences,
                curve_features,
                segments,
                inner_pairs,
                knots,
                curves: curves as u32,
                scalings,
                predictions,
                sums,
                loss,
                gate,
                steps: gate + 4,
                float_width: input.float_width as u32,
                int_width: input.int_width as u32,
                features: features as u32,
                width: input.width as u32,
                record_len: means.len() as u32,
                float_label: column(input.float_label),
                int_label: column(input.int_label),
                weight_column: column(input.weight),
                learns: learns.into(),
                lanes: (input.width - 1).next_power_of_two().min(MAX_LANES) as u32,
                ..Model::default()
            };
            let (cuda, scratch) = (Arc::clone(cuda), Scratch::default());
            Ok(Self { cuda, _memory: memory, scratch, job, queued: [0, 0], room })
        })
    }

    pub fn gate(&self) -> u64 {
        self.job.gate
    }

    /// Room for the next step. Its dense slots and rows must be brought there before [`Self::score`].
    pub fn next_batch(&mut self, records: usize) -> Result<ModelBatch> {
        let [step, first] = self.queued;
        require!(
            step < self.room[0] && first + records <= self.room[1],
            "too many steps are queued"
        );
        let job = self.job;
        let mut arena = ArenaLayout::default();
        let places = [
            arena.add::<f32>(records * job.float_width as usize),
            arena.add::<u64>(records * job.int_width as usize),
            arena.add::<f32>(records * job.record_len as usize),
            arena.add::<f32>(records),
            arena.add::<f32>(records * job.curves as usize),
        ];
        let scratch = self.cuda.on(Stream::Own, |_, queue| self.scratch.fit(queue, &arena))?;
        let [floats, ints, pooled, labels, positions] = places.map(|place| place.within(scratch));
        let (loss, predictions) = (job.loss + 8 * step as u64, job.predictions + 4 * first as u64);
        let stream = self.cuda.own_stream();
        let array = |address, len| DeviceArray { address, len, stream };
        Ok(ModelBatch {
            job: Model {
                floats,
                ints,
                pooled,
                predictions,
                labels,
                positions,
                loss,
                records: records as u32,
                ..job
            },
            dense: DenseArrays { floats, ints, stream },
            pooled: array(pooled, records * job.record_len as usize),
            predictions: array(predictions, records),
            labels: array(labels, records),
        })
    }

    /// Predicts and, if the model learns, overwrites the rows with their gradient.
    pub fn score(&self, ModelBatch { job: model, .. }: ModelBatch) -> Result<()> {
        let gradients = model.features as usize + model.curves as usize * KNOTS;
        let sums = if model.learns == 0 { 1 } else { BIAS_SUMS + gradients };
        self.cuda.on(Stream::Own, |_, queue| {
            queue.launch(ModelObserve { model }, self.state_threads(), THREADS)?;
            queue.launch(
                ModelScore { model },
                model.records as usize * model.lanes as usize,
                THREADS,
            )?;
            queue.launch(ModelSums { model }, sums, 1)
        })
    }

    /// Ends the step, after its push.
    pub fn learn(&mut self, ModelBatch { job: model, .. }: ModelBatch) -> Result<()> {
        let threads = self.state_threads() + model.curves as usize;
        self.cuda
            .on(Stream::Own, |_, queue| queue.launch(ModelLearn { model }, threads, THREADS))?;
        self.queued = [self.queued[0] + 1, self.queued[1] + model.records as usize];
        Ok(())
    }

    /// Waits for the steps. Further ones go on from the state that it returns.
    pub fn wait(&mut self, wants_predictions: bool) -> Result<ModelOutcome> {
        let job = self.job;
        let [_, records] = std::mem::take(&mut self.queued);
        self.cuda.on(Stream::Own, |_, queue| {
            let steps = read::<u32>(queue, job.steps, 1)?[0] as usize;
            let doubles = 4 + 4 * job.features as usize;
            let mut features = read::<f64>(queue, job.state, doubles)?;
            let head = std::array::from_fn(|at| features[at]);
            features.drain(..4);
            let means = read(queue, job.state + 8 * doubles as u64, job.record_len as usize)?;
            let knots = read(queue, job.knots, job.curves as usize * KNOTS * KNOT_DOUBLES)?;
            let outcome = ModelOutcome {
                values: ModelValues { head, features, means, knots },
                losses: read(queue, job.loss, steps)?,
                predictions: read(
                    queue,
                    job.predictions,
                    records * usize::from(wants_predictions),
                )?,
            };
            queue.fill(job.gate, 0, size_of::<[u32; 2]>()).map(|()| outcome)
        })
    }

    fn state_threads(&self) -> usize {
        1 + self.job.features as usize + self.job.record_len as usize
    }
}

fn read<T: bytemuck::Pod>(queue: &mut Queue<'_>, address: u64, len: usize) -> Result<Vec<T>> {
    let mut values = bytemuck::zeroed_vec(len);
    queue.download(address, &mut values).map(|()| values)
}
