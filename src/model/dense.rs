//! The bias, and a linear weight for each dense float.

use bytemuck::{Pod, Zeroable};

use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result, require};
use crate::simd::Lanes;

/// Standardized features are cut off here, so that one outlier cannot swamp a logit.
pub const MAX_DEVIATIONS: f32 = 5.0;
pub const LEARNING_RATE: f64 = 0.05;

/// The bias takes Newton steps, with the curvature of this share of all records so far at the
/// current predictions. That finds the base rate within a few batches, be it 30% or 0.01%.
pub const BIAS_SHARE: f64 = 0.125;
/// Damps the earliest steps.
pub const MIN_BIAS_CURVATURE: f64 = 1.0;
/// Lets the bias keep up with a click rate that drifts.
pub const MAX_BIAS_CURVATURE: f64 = 2000.0;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Feature {
    mean: f64,
    squared_deviations: f64,
    weight: f64,
    g2sum: f64,
}

#[derive(Clone, Default)]
pub struct DensePart {
    bias: f64,
    features: Vec<Feature>,
    /// Records learned from, and those of them that were sampled.
    seen: f64,
    sampled: f64,
    /// For each feature, the records that were sampled before it was added. Empty if none was.
    pub missed: Vec<f64>,
}

impl DensePart {
    pub fn is_new(&self) -> bool {
        self.seen == 0.0
    }

    pub fn width(&self) -> usize {
        self.features.len()
    }

    pub fn parameters(&self) -> (f64, Vec<f64>) {
        (self.bias, self.features.iter().map(|feature| feature.weight).collect())
    }

    /// The bias and the two counts, and then four numbers for each feature.
    pub fn state(&self) -> ([f64; 3], Vec<f64>) {
        ([self.bias, self.seen, self.sampled], bytemuck::cast_slice(&self.features).to_vec())
    }

    pub fn from_state(
        [bias, seen, sampled]: [f64; 3],
        features: &[f64],
        missed: Vec<f64>,
    ) -> Result<Self> {
        let features = bytemuck::try_cast_slice(features).map(<[Feature]>::to_vec);
        let features =
            features.map_err(|_| Error::Argument("each feature needs 4 numbers".into()))?;
        require!(
            [0, features.len()].contains(&missed.len())
                && missed.iter().all(|count| (0.0..=sampled).contains(count)),
            "each feature needs one count of missed records, from 0 to {sampled}"
        );
        Ok(Self { bias, features, seen, sampled, missed })
    }

    /// Sets the bias to the base rate of these labels.
    pub fn start_from(&mut self, labels: &[f32], weights: &[f32], ranks: &Ranks) -> Result<()> {
        let clicks = labels.iter().zip(weights).map(|(label, weight)| f64::from(label * weight));
        let mut sums = [clicks.sum(), weights.iter().copied().map(f64::from).sum()];
        ranks.sum(Op::BASE_RATE, &mut sums)?;
        let [clicks, records] = sums;
        self.bias = libm::log((clicks + 0.5) / (records - clicks + 0.5));
        Ok(())
    }

    /// Checks the number of a record's dense values. Until the model has learned, any will do.
    pub fn check_width(&mut self, width: usize) -> Result<()> {
        if self.is_new() {
            self.features = vec![Feature::default(); width];
        }
        require!(
            width == self.features.len(),
            "the model was trained on {} dense values a record, but this batch has {width}",
            self.features.len()
        );
        Ok(())
    }

    /// Standardizes `values` in place, so that their units do not matter, and returns the logits.
    pub fn logits(&self, values: &mut [f32], records: usize) -> Vec<f32> {
        let width = self.features.len();
        let each = |value: &dyn Fn(&Feature) -> f64| -> Vec<f32> {
            self.features.iter().map(|feature| value(feature) as f32).collect()
        };
        let means = each(&|feature| feature.mean);
        let weights = each(&|feature| feature.weight);
        let scales = each(&|feature| match feature.squared_deviations {
            0.0 => 0.0,
            squares => (self.sampled / squares).sqrt().min(f32::MAX.into()),
        });
        let mut logits = vec![self.bias as f32; records];
        for (logit, values) in logits.iter_mut().zip(values.chunks_exact_mut(width.max(1))) {
            for ((value, mean), scale) in values.iter_mut().zip(&means).zip(&scales) {
                // Unlike `clamp`, this also bounds the NaN of an infinite difference times 0.
                let deviations = Lanes::max((*value - mean) * scale, -MAX_DEVIATIONS);
                *value = Lanes::min(deviations, MAX_DEVIATIONS);
            }
            *logit +=
                values.iter().zip(&weights).map(|(value, weight)| value * weight).sum::<f32>();
        }
        logits
    }

    /// The loss's slope and curvature in the bias, and then its slope in each weight, given the
    /// standardized values and the weighted errors.
    pub fn gradient_sums(
        &self,
        values: &[f32],
        predictions: &[f32],
        errors: &[f32],
        weights: &[f32],
    ) -> Vec<f64> {
        let width = self.features.len();
        let mut gradients = vec![0f32; width];
        let (mut slope, mut curvature) = (0.0, 0.0);
        for (record, (&prediction, &error)) in predictions.iter().zip(errors).enumerate() {
            slope += f64::from(error);
            curvature += f64::from(prediction * (1.0 - prediction) * weights[record]);
            for (gradient, value) in gradients.iter_mut().zip(&values[record * width..]) {
                *gradient += error * value;
            }
        }
        [slope, curvature].into_iter().chain(gradients.into_iter().map(f64::from)).collect()
    }

    /// Takes one step, from the [`Self::gradient_sums`] of that many records.
    pub fn learn(&mut self, sums: &[f64], records: usize) {
        let slope = sums[0];
        let curvature = sums[1];
        let gradients = &sums[2..];
        let earlier = curvature * BIAS_SHARE * self.seen / records as f64;
        let curvature = curvature + earlier.clamp(MIN_BIAS_CURVATURE, MAX_BIAS_CURVATURE);
        self.bias -= (slope / curvature).clamp(-1.0, 1.0);
        for (feature, gradient) in self.features.iter_mut().zip(gradients) {
            feature.g2sum += gradient * gradient;
            feature.weight -= LEARNING_RATE * gradient / (1.0 + feature.g2sum.sqrt());
        }
    }

    /// Folds a sample of a step's records into the running means and variances.
    pub fn observe(&mut self, values: &[f64], sampled: usize, records: usize) {
        let mut sums = vec![(0.0, 0.0); self.features.len()];
        let mut rows = values.chunks_exact(sums.len().max(1)).peekable();
        let missed = |feature: usize| self.missed.get(feature).copied().unwrap_or(0.0);
        let first = rows.peek().copied().unwrap_or_default();
        for (number, (feature, &value)) in self.features.iter_mut().zip(first).enumerate() {
            // Deviations from a real value lose no precision to a large offset.
            if self.sampled == missed(number) {
                feature.mean = value;
            }
        }
        for row in rows {
            for ((sum, &value), feature) in sums.iter_mut().zip(row).zip(&self.features) {
                let deviation = value - feature.mean;
                *sum = (sum.0 + deviation, sum.1 + deviation * deviation);
            }
        }
        let before = self.sampled;
        self.sampled += sampled as f64;
        self.seen += records as f64;
        for (number, (feature, (sum, squares))) in self.features.iter_mut().zip(sums).enumerate() {
            let count = self.sampled - missed(number);
            feature.mean += sum / count;
            let added = (squares - sum * sum / count).max(0.0);
            if missed(number) == 0.0 {
                feature.squared_deviations += added;
            } else {
                // Kept as if over all sampled records, so that scoring needs no count of its own.
                let earlier = feature.squared_deviations * (before - missed(number)) / before;
                feature.squared_deviations = (earlier + added) * self.sampled / count;
            }
        }
    }
}
