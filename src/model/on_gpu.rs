//! The model's steps on a GPU, which are queued and then waited for together.
//!
//! They only detect a bad record or gradient, and then do nothing. The same step on the host says what
//! is wrong with it.

use super::curves;
use super::dense::{self, DensePart};
use super::interactions::{MEAN_WINDOW, SlotMeans};
use super::{
    FactorizationMachine, Learning, SAMPLED_RECORDS, Scored, WITHOUT_COUNTS, blame_record,
};
use crate::device::cuda::{FixedValues, ModelInput, ModelOnGpu, ModelRates, ModelValues};
use crate::device::{DeviceArray, InputArray, OutputArray, PullSpec};
use crate::error::Result;
use crate::input::{Place, Records};
use crate::pass::{Batch, Gradient, StepOptions, Wrapper};

pub struct QueuedSteps {
    model: ModelOnGpu,
    learning: Learning,
}

/// What the steps before the first refused one have given.
pub struct Taken {
    pub losses: Vec<f64>,
    /// Those of all the steps, one after another. Empty unless asked for.
    pub predictions: Vec<f32>,
}

impl FactorizationMachine {
    /// For up to that many steps and records between two waits, on the batch's pass. `None` unless
    /// the wrapper has a GPU to itself, and the model has learned from records like these.
    pub fn queue_on_gpu(
        &self,
        wrapper: &Wrapper,
        batch: &Batch,
        learning: Learning,
        room: [usize; 2],
    ) -> Result<Option<QueuedSteps>> {
        let Some(gpu) = wrapper.gpu().filter(|_| wrapper.ranks().is_alone()) else {
            return Ok(None);
        };
        let learns = learning != Learning::Nothing;
        let Some(input) = self.input_of(wrapper, batch.pass()?.records(), learns) else {
            return Ok(None);
        };
        let ([bias, seen, sampled], features) = self.dense.state();
        let head = [bias, seen, sampled, self.means.seen as f64];
        let knots = bytemuck::cast_slice(&self.curves.learned).to_vec();
        let values = ModelValues { head, features, means: self.means.values.clone(), knots };
        let segments = self.curves.segments();
        let fixed = FixedValues {
            missed: &self.dense.missed,
            fences: self.curves.fences.as_flattened(),
            curve_features: &self.curves.columns,
            segments: bytemuck::cast_slice(segments.as_flattened()),
            inner_pairs: &self.inner_pairs,
        };
        let rates = ModelRates {
            learning_rate: dense::LEARNING_RATE,
            bias_share: dense::BIAS_SHARE,
            min_bias_curvature: dense::MIN_BIAS_CURVATURE,
            max_bias_curvature: dense::MAX_BIAS_CURVATURE,
            smooth_rate: curves::SMOOTH_RATE * self.curves.damping(),
            spike_rate: curves::SPIKE_RATE * self.curves.damping(),
            significance: curves::SIGNIFICANCE,
            largest_value: super::LARGEST_VALUE,
            stride: curves::STRIDE as u32,
            max_deviations: dense::MAX_DEVIATIONS,
            damping: self.damping,
            mean_window: MEAN_WINDOW as u32,
            sampled_records: SAMPLED_RECORDS as u32,
        };
        let model = ModelOnGpu::upload(&gpu, &values, fixed, rates, input, learns, room)?;
        Ok(Some(QueuedSteps { model, learning }))
    }

    /// Waits for the steps, and takes what they have learned.
    pub fn wait_for(
        &mut self,
        wrapper: &Wrapper,
        steps: &mut QueuedSteps,
        wants_predictions: bool,
    ) -> Result<Taken> {
        let outcome = steps.model.wait(wants_predictions)?;
        wrapper.confirm(outcome.losses.len())?;
        let ModelValues { head: [bias, seen, sampled, observed], features, means, knots } =
            outcome.values;
        bytemuck::cast_slice_mut(&mut self.curves.learned).copy_from_slice(&knots);
        let missed = self.dense.missed.clone();
        self.dense = DensePart::from_state([bias, seen, sampled], &features, missed)?;
        self.means = SlotMeans { values: means, seen: observed as usize };
        Ok(Taken { losses: outcome.losses, predictions: outcome.predictions })
    }

    /// One step that is waited for. `None` if the host has to take it.
    pub(super) fn step_on_gpu(
        &mut self,
        wrapper: &Wrapper,
        batch: &Batch,
        learning: Learning,
    ) -> Result<Option<Scored>> {
        let Some(mut steps) = self.queue_on_gpu(wrapper, batch, learning, [1, batch.len()])? else {
            return Ok(None);
        };
        let queued = steps.add(wrapper, batch);
        let Taken { losses, predictions } = self.wait_for(wrapper, &mut steps, true)?;
        if queued.map(|_| losses.is_empty())? {
            return Ok(None);
        }
        let labels =
            self.read_labels(batch.pass()?.records(), batch.records(), false, blame_record(batch))?;
        Ok(Some(Scored { predictions, labels, is_skipped: false }))
    }

    fn input_of(&self, wrapper: &Wrapper, records: &Records, learns: bool) -> Option<ModelInput> {
        let schema = &records.schema;
        let (float_label, int_label) = match schema.place(&self.label) {
            Place::DenseFloats(cell) if cell.len() == 1 => (Some(cell.start), None),
            Place::DenseInts(cell) if cell.len() == 1 => (None, Some(cell.start)),
            Place::Unused if !learns => (None, None),
            _ => return None,
        };
        let (widths, weight) = (schema.widths(), schema.weight_cell());
        let width = wrapper.table().layout().columns(WITHOUT_COUNTS.has_counts);
        let features =
            (0..widths.dense_floats).filter(|&it| ![float_label, weight].contains(&Some(it)));
        let fits = !self.dense.is_new()
            && features.count() == self.dense.width()
            && [0, self.dense.width()].contains(&self.curves.fences.len())
            && [0, widths.keys].contains(&self.inner_pairs.len())
            && widths.keys * width == self.means.values.len()
            && schema.embedded().all(|slot| slot.table.is_none());
        let (float_width, int_width) = (widths.dense_floats, widths.dense_ints);
        fits.then_some(ModelInput { float_width, int_width, float_label, int_label, weight, width })
    }
}

impl QueuedSteps {
    pub fn gate(&self) -> u64 {
        self.model.gate()
    }

    /// Returns the step's predictions and labels, which last until the next step.
    pub fn add(&mut self, wrapper: &Wrapper, batch: &Batch) -> Result<[DeviceArray; 2]> {
        let arrays = self.model.next_batch(batch.len())?;
        wrapper.gather_dense(batch, arrays.dense)?;
        let spec = PullSpec { is_training: self.learning != Learning::Nothing, ..WITHOUT_COUNTS };
        wrapper.pull(batch, spec, OutputArray::Device(arrays.pooled))?;
        self.model.score(arrays)?;
        if self.learning == Learning::Everything {
            let values = InputArray::Device(arrays.pooled);
            let clicks = Some(InputArray::Device(arrays.labels));
            let gradient = Gradient { batch, spec: WITHOUT_COUNTS, values, shows: None, clicks };
            wrapper
                .push(&[gradient], StepOptions { gate: Some(self.gate()), ..Default::default() })?;
        }
        self.model.learn(arrays)?;
        Ok([arrays.predictions, arrays.labels])
    }
}
