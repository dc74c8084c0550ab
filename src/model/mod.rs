//! The built-in model: a factorization machine, which on a table without vectors is logistic
//! regression.
//!
//! The logit is a bias, plus a weight for each dense float, plus each key's embed_w, plus the dot
//! product of the pooled vectors of every pair of slots. A trainer's model also has a curve for
//! each dense float, and pairs among the keys of one slot.

mod curves;
mod dense;
mod fused;
#[cfg(test)]
mod fused_tests;
mod interactions;
mod on_gpu;
mod recent_keys;
mod served;
mod sketch;
#[cfg(test)]
mod sketch_tests;
#[cfg(test)]
mod tests;

pub use curves::{Curves, KNOTS, SIGNIFICANCE, SPIKE_RATE, USUAL_CURVES};
pub use on_gpu::QueuedSteps;
pub use recent_keys::RecentKeys;
pub use served::{PulledSlots, keys_to_pull};
pub use sketch::{LARGEST_VALUE, POINTS, Point, Sketch};

use dense::DensePart;
use fused::{Fused, pool_first_records};
use interactions::{Score, SlotMeans};

use crate::device::{InputArray, OutputArray, PullSpec};
use crate::distributed::Op;
use crate::error::{Error, Result, require};
use crate::indices::RecordIndices;
use crate::input::{Place, Records};
use crate::metrics::check_labels;
use crate::pass::{Batch, Blame, Gradient, SlotMemory, StepOptions, Wrapper, at_line};
use crate::simd::Simd;

/// The fewest pulled values that are worth a task.
const GRAIN: usize = 32 << 10;

/// The default rates suit records of up to this many keys, as Criteo's are. All of a record's keys
/// take a step at once, so with more than that the rows are scaled down, or the logit overshoots.
const USUAL_KEYS: f32 = 40.0;

/// The first records of a step, which update the running means and variances.
const SAMPLED_RECORDS: usize = 256;

const WITHOUT_COUNTS: PullSpec<'static> = PullSpec { has_counts: false, ..PullSpec::ALL };

pub struct FactorizationMachine {
    label: String,
    /// Multiplies every pooled row; see [`USUAL_KEYS`].
    damping: f32,
    dense: DensePart,
    curves: Curves,
    means: SlotMeans,
    /// See [`Score::inner_pairs`].
    inner_pairs: Vec<f32>,
    /// The pulled rows, which are then overwritten with their gradient. A fused step has only
    /// those of its sample here.
    pooled: Vec<f32>,
    slots: SlotMemory,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Learning {
    Nothing,
    DensePart,
    Everything,
}

/// All that the model has learned outside the table. The reference on stored formats lists the
/// numbers.
pub struct ModelState {
    pub scalars: [f64; 5],
    pub features: Vec<f64>,
    pub means: Vec<f32>,
    pub missed: Vec<f64>,
    pub curves: Curves,
    pub inner_pairs: Vec<f32>,
}

pub struct Scored {
    pub predictions: Vec<f32>,
    pub labels: Vec<f32>,
    /// A gradient was bad, and the config says to skip such steps.
    pub is_skipped: bool,
}

/// What the sparse part of a step is given, whichever way it is taken.
#[derive(Clone, Copy)]
struct SparseStep<'a> {
    wrapper: &'a Wrapper,
    batch: &'a Batch,
    labels: &'a [f32],
    /// Empty if nothing is learned.
    weights: &'a [f32],
    learning: Learning,
}

impl FactorizationMachine {
    /// `label` names a slot with `dense=1`.
    pub fn new(label: String) -> Self {
        Self {
            label,
            damping: 1.0,
            dense: DensePart::default(),
            curves: Curves::default(),
            means: SlotMeans::default(),
            inner_pairs: Vec::new(),
            pooled: Vec::new(),
            slots: SlotMemory::default(),
        }
    }

    /// Predicts the batch and then, if asked to, learns from it. A step that fails or is skipped
    /// leaves the model as it was.
    pub fn step(&mut self, wrapper: &Wrapper, batch: &Batch, learning: Learning) -> Result<Scored> {
        let pass = batch.pass()?;
        if let Some(slot) = pass.records().schema.embedded().find(|slot| slot.table.is_some()) {
            return Err(Error::Argument(format!(
                "the built-in model has one width and uses only the default table, but slot '{}' \
                 is in another; use a network, such as DeepFM",
                slot.name
            )));
        }
        if let Some(scored) = self.step_on_gpu(wrapper, batch, learning)? {
            return Ok(scored);
        }
        if learning == Learning::Nothing {
            return self.run(wrapper, batch, learning);
        }
        // The running statistics take in a bad record before its gradient is refused.
        let before = (self.damping, self.dense.clone(), self.means.clone());
        let outcome = self.learn(wrapper, batch, learning);
        if !outcome.as_ref().is_ok_and(|scored| !scored.is_skipped) {
            (self.damping, self.dense, self.means) = before;
        }
        outcome
    }

    fn learn(&mut self, wrapper: &Wrapper, batch: &Batch, learning: Learning) -> Result<Scored> {
        if !self.dense.is_new() {
            return self.run(wrapper, batch, learning);
        }
        let pass = batch.pass()?;
        let keys = pass.size().keys as f32 / pass.size().records as f32;
        self.damping = libm::powf(USUAL_KEYS / keys, 0.75).min(1.0);
        // Where clicks are rare, the errors of a first guess of 50% would fill every frequent key's
        // sum of squares, and slow its learning for good.
        let scored = self.run(wrapper, batch, Learning::Nothing)?;
        let weights = read_weights(pass.records(), batch.records(), blame_record(batch))?;
        self.dense.start_from(&scored.labels, &weights, wrapper.ranks())?;
        Ok(Scored { is_skipped: self.run(wrapper, batch, learning)?.is_skipped, ..scored })
    }

    /// Finds any bad label or weight in the batch's pass, before the first step. A rank that found
    /// one during a step would leave the others waiting.
    pub fn check_pass(&self, batch: &Batch, learn: bool) -> Result<()> {
        let pass = batch.pass()?;
        let records = pass.records();
        (0..records.len()).step_by(GRAIN).try_for_each(|start| {
            let chosen = RecordIndices::range(start..records.len().min(start + GRAIN));
            self.check(records, chosen, learn, |at, error| {
                at_line(error, records, start + at, None)
            })
        })
    }

    /// As [`Self::check_pass`], of the batch alone.
    pub fn check_batch(&self, batch: &Batch, learn: bool) -> Result<()> {
        self.check(batch.pass()?.records(), batch.records(), learn, blame_record(batch))
    }

    fn check(
        &self,
        records: &Records,
        chosen: RecordIndices<'_>,
        learn: bool,
        locate: impl Fn(usize, Error) -> Error,
    ) -> Result<()> {
        self.read_labels(records, chosen, learn, &locate)?;
        if learn { read_weights(records, chosen, locate).map(drop) } else { Ok(()) }
    }

    /// Predicts records from their pooled rows of that width, and their dense floats. It overwrites
    /// both.
    pub fn score(
        &self,
        records: usize,
        (pooled, width): (&mut [f32], usize),
        features: &mut [f32],
        simd: Simd,
    ) -> Result<Vec<f32>> {
        let record_len = pooled.len() / records.max(1);
        let zeros = vec![0.0; if self.dense.is_new() { record_len } else { 0 }];
        let means = if self.dense.is_new() { &zeros } else { &self.means.values };
        require!(
            width > 0
                && means.len().is_multiple_of(width)
                && pooled.len() == records * means.len()
                && (records == 0 || self.inner_pairs.len() * width <= means.len())
                && (self.dense.is_new() || features.len() == records * self.dense.width()),
            "the model was trained on other slots than these"
        );
        let positions = self.curves.read(features, records, simd)?;
        let mut predictions = self.dense.logits(features, records);
        self.curves.add_to(&mut predictions, &positions);
        simd.run(Score {
            pooled,
            means,
            inner_pairs: &self.inner_pairs,
            width,
            logits: &mut predictions,
            labels: &vec![0.0; records],
            damping: self.damping,
            gradient_scale: None,
        });
        Ok(predictions)
    }

    /// The bias, and the weight of each standardized dense float.
    pub fn dense_parameters(&self) -> (f64, Vec<f64>) {
        self.dense.parameters()
    }

    pub fn state(&self) -> ModelState {
        let ([bias, seen, sampled], features) = self.dense.state();
        let scalars = [bias, seen, sampled, self.damping.into(), self.means.seen as f64];
        ModelState {
            scalars,
            features,
            means: self.means.values.clone(),
            missed: self.dense.missed.clone(),
            curves: self.curves.clone(),
            inner_pairs: self.inner_pairs.clone(),
        }
    }

    pub fn restore(
        &mut self,
        ModelState { scalars, features, means, missed, curves, inner_pairs }: ModelState,
    ) -> Result<()> {
        let [bias, seen, sampled, damping, observed] = scalars;
        self.dense = DensePart::from_state([bias, seen, sampled], &features, missed)?;
        (self.curves, self.inner_pairs) = (curves, inner_pairs);
        self.damping = damping as f32;
        self.means = SlotMeans { values: means, seen: (observed as u32) as usize };
        Ok(())
    }

    fn run(&mut self, wrapper: &Wrapper, batch: &Batch, learning: Learning) -> Result<Scored> {
        let learn = learning != Learning::Nothing;
        let pass = batch.pass()?;
        let table = wrapper.table();
        let labels =
            self.read_labels(pass.records(), batch.records(), learn, blame_record(batch))?;
        let (mut features, columns) = self.read_features(pass.records(), batch.records());

        let width = table.layout().columns(WITHOUT_COUNTS.has_counts);
        let record_len = pass.records().schema.widths().keys * width;
        if self.dense.is_new() {
            self.means.values.resize(record_len, 0.0);
        }
        require!(
            record_len == self.means.values.len(),
            "the model was trained on {} embedded slots, but this batch has {}",
            self.means.values.len() / width,
            record_len / width
        );
        require!(
            self.inner_pairs.len() * width <= record_len,
            "the model has pairs for more slots than this batch has"
        );
        self.dense.check_width(columns)?;
        let positions = self.curves.read(&mut features, batch.len(), table.simd())?;
        let weights = if learn {
            read_weights(pass.records(), batch.records(), blame_record(batch))?
        } else {
            Vec::new()
        };
        // It comes between the pull and the scoring, and only once.
        let mut dense_logits = None;
        let mut dense_logits = |model: &mut Self| -> Result<Vec<f32>> {
            if dense_logits.is_none() {
                if learn {
                    model.observe(batch, wrapper, &features, columns)?;
                }
                let logits = dense_logits.insert(model.dense.logits(&mut features, batch.len()));
                model.curves.add_to(logits, &positions);
            }
            Ok(dense_logits.clone().unwrap_or_default())
        };
        let step = SparseStep { wrapper, batch, labels: &labels, weights: &weights, learning };
        let (predictions, is_skipped) = match self.step_fused(step, &mut dense_logits)? {
            Some(predictions) => (predictions, false),
            None => self.step_on_arrays(step, &mut dense_logits)?,
        };
        if learn && !is_skipped {
            let errors = predictions.iter().zip(&labels).zip(&weights);
            let errors: Vec<_> =
                errors.map(|((it, label), weight)| (it - label) * weight).collect();
            let mut sums = self.dense.gradient_sums(&features, &predictions, &errors, &weights);
            let of_weights = sums.len();
            sums.extend(positions.gradient_sums(&errors));
            // A rank may have no record.
            sums.resize(of_weights + self.curves.learned.len(), 0.0);
            wrapper.ranks().sum(Op::DENSE_GRADIENTS, &mut sums)?;
            self.dense.learn(&sums[..of_weights], batch.step_len());
            self.curves.learn(&sums[of_weights..]);
        }
        Ok(Scored { predictions, labels, is_skipped })
    }

    /// The predictions, or `None` if the step is left to [`Self::step_on_arrays`].
    fn step_fused(
        &mut self,
        SparseStep { wrapper, batch, labels, weights, learning }: SparseStep<'_>,
        dense_logits: impl FnOnce(&mut Self) -> Result<Vec<f32>>,
    ) -> Result<Option<Vec<f32>>> {
        if learning != Learning::Everything {
            return Ok(None);
        }
        let table = &**wrapper.table();
        let width = table.layout().columns(WITHOUT_COUNTS.has_counts);
        let mut memory = std::mem::take(&mut self.slots);
        let outcome = wrapper.step_by_slot(batch, &mut memory, |step| {
            self.pooled.resize(batch.len().min(SAMPLED_RECORDS) * self.means.values.len(), 0.0);
            if width > 1 {
                pool_first_records(step.slots(), width, &mut self.pooled);
            }
            let mut logits = dense_logits(self)?;
            let (means, inner_pairs) = (&self.means.values[..], &self.inner_pairs[..]);
            let model = Fused { table, means, inner_pairs, width, damping: self.damping };
            Ok(model.step(step, &mut logits, labels, weights)?.then_some(logits))
        });
        self.slots = memory;
        outcome.map(Option::flatten)
    }

    /// With a pull and a push, which suit any device, ranks and table. Returns the predictions, and
    /// whether a bad gradient was skipped.
    fn step_on_arrays(
        &mut self,
        SparseStep { wrapper, batch, labels, weights, learning }: SparseStep<'_>,
        dense_logits: impl FnOnce(&mut Self) -> Result<Vec<f32>>,
    ) -> Result<(Vec<f32>, bool)> {
        let learn = learning != Learning::Nothing;
        let (table, record_len) = (wrapper.table(), self.means.values.len());
        self.pooled.resize(batch.len() * record_len, 0.0);
        let spec = PullSpec { is_training: learn, ..WITHOUT_COUNTS };
        wrapper.pull(batch, spec, OutputArray::Host(&mut self.pooled))?;
        let mut predictions = dense_logits(self)?;
        let size = batch.len().div_ceil(table.pool().task_count(self.pooled.len(), GRAIN)).max(1);
        let mut pooled = self.pooled.chunks_mut((size * record_len).max(1));
        let parts = predictions.chunks_mut(size).zip(labels.chunks(size));
        let parts = parts.map(|(logits, labels)| Score {
            pooled: pooled.next().unwrap_or_default(),
            means: &self.means.values,
            inner_pairs: &self.inner_pairs,
            width: table.layout().columns(WITHOUT_COUNTS.has_counts),
            logits,
            labels,
            damping: self.damping,
            gradient_scale: learn.then_some(1.0 / batch.len() as f32),
        });
        table.pool().for_each(parts, |part| table.simd().run(part));
        if learning != Learning::Everything {
            return Ok((predictions, false));
        }
        if batch.pass()?.records().schema.weight_cell().is_some() {
            for (gradient, weight) in self.pooled.chunks_mut(record_len.max(1)).zip(weights) {
                gradient.iter_mut().for_each(|value| *value *= weight);
            }
        }
        let values = InputArray::Host(&self.pooled);
        let clicks = Some(InputArray::Host(labels));
        let gradient = Gradient { batch, spec: WITHOUT_COUNTS, values, shows: None, clicks };
        Ok((predictions, !wrapper.push(&[gradient], StepOptions::default())?))
    }

    /// Folds the step's sample into the running statistics. Each rank has zeros for the others'
    /// records. The means are linear in those, so the sum over ranks is what one process would get.
    fn observe(
        &mut self,
        batch: &Batch,
        wrapper: &Wrapper,
        features: &[f32],
        columns: usize,
    ) -> Result<()> {
        let ranks = wrapper.ranks();
        let len = batch.step_len().min(SAMPLED_RECORDS);
        let record_len = self.means.values.len();
        let has_means = wrapper.table().layout().width() > 0;
        let mut sums = vec![0.0; len * columns];
        let zeros = vec![0.0; record_len];
        let mut rows = vec![&*zeros; len];
        for (record, position) in batch.leading_positions(ranks.rank(), len).into_iter().enumerate()
        {
            let values = sums[position * columns..][..columns].iter_mut();
            values.zip(&features[record * columns..]).for_each(|(to, &from)| *to = from.into());
            rows[position] = &self.pooled[record * record_len..][..record_len];
        }
        if has_means {
            if !ranks.is_root() {
                self.means.values.fill(0.0);
            }
            rows.into_iter().for_each(|row| self.means.observe(row));
            sums.extend(self.means.values.iter().copied().map(f64::from));
        }
        if !sums.is_empty() {
            ranks.sum(Op::STATISTICS, &mut sums)?;
        }
        let (sample, means) = sums.split_at(len * columns);
        self.means.values.iter_mut().zip(means).for_each(|(to, &from)| *to = from as f32);
        self.dense.observe(sample, len, batch.step_len());
        Ok(())
    }

    /// Without a label slot, records that are only scored count as not clicked.
    fn read_labels(
        &self,
        records: &Records,
        chosen: RecordIndices<'_>,
        learn: bool,
        locate: impl Fn(usize, Error) -> Error,
    ) -> Result<Vec<f32>> {
        let labels = match records.schema.place(&self.label) {
            Place::DenseInts(cell) if cell.len() == 1 => {
                let labels = records.dense_ints.gather(chosen, cell.clone());
                labels.iter().map(|label| label.cast_signed() as f32).collect()
            }
            Place::DenseFloats(cell) if cell.len() == 1 => {
                records.dense_floats.gather(chosen, cell.clone())
            }
            Place::Unused if !learn => vec![0.0; chosen.len()],
            _ => {
                let message = format!("the label needs a slot '{}' with dense=1", self.label);
                return Err(Error::Argument(message));
            }
        };
        let first_bad = || labels.iter().position(|&label| check_labels(&[label]).is_err());
        check_labels(&labels).map_err(|error| locate(first_bad().unwrap_or(0), error))?;
        Ok(labels)
    }

    /// Where its dense features are among a record's dense floats.
    pub fn feature_cells(&self, records: &Records) -> Vec<usize> {
        let label = records.schema.place(&self.label);
        let weight = records.schema.weight_cell();
        let is_feature =
            |&cell: &usize| *label != Place::DenseFloats(cell..cell + 1) && weight != Some(cell);
        (0..records.schema.widths().dense_floats).filter(is_feature).collect()
    }

    /// The dense features record by record, and how many of those a record has.
    fn read_features(&self, records: &Records, chosen: RecordIndices<'_>) -> (Vec<f32>, usize) {
        let (width, cells) = (records.schema.widths().dense_floats, self.feature_cells(records));
        let values = &*records.dense_floats.values;
        let mut features = vec![0.0; chosen.len() * cells.len()];
        for (to, record) in features.chunks_exact_mut(cells.len().max(1)).zip(chosen.iter()) {
            let record = &values[record * width..][..width];
            to.iter_mut().zip(&cells).for_each(|(to, &cell)| *to = record[cell]);
        }
        (features, cells.len())
    }
}

/// Returns a function that blames one of the batch's records, and adds its line to the error.
fn blame_record(batch: &Batch) -> impl Fn(usize, Error) -> Error {
    |record, error| batch.blame(Blame::record(record))(error)
}

fn read_weights(
    records: &Records,
    chosen: RecordIndices<'_>,
    locate: impl Fn(usize, Error) -> Error,
) -> Result<Vec<f32>> {
    let Some(cell) = records.schema.weight_cell() else { return Ok(vec![1.0; chosen.len()]) };
    let weights = records.dense_floats.gather(chosen, cell..cell + 1);
    match weights.iter().position(|&weight| weight < 0.0) {
        Some(at) => {
            Err(locate(at, Error::Data(format!("a weight must be 0 or more, not {}", weights[at]))))
        }
        None => Ok(weights),
    }
}
