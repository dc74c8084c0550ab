//! AUC, log loss and calibration, from a histogram of predictions.

use bytemuck::{Pod, Zeroable};

use super::{Sample, bad_state};
use crate::error::{Result, require};
use crate::runtime::buffer::Buffer;
use crate::simd::{BURST, prefetch};

const MAX_BUCKETS: usize = 1 << 28;

/// Keeps a prediction of exactly 0 or 1 from making the log loss infinite.
const MIN_PROBABILITY: f64 = f32::EPSILON as f64;

/// Calibration is judged in windows of predictions at most this wide, each as soon as it has
/// enough records for its click rate to be known to this relative error.
const WINDOW_WIDTH: f64 = 0.01;
const WINDOW_ERROR: f64 = 0.05;

/// A histogram of predictions by label, and a few sums. Its size does not grow with the records.
pub struct ClickMetrics {
    /// Records without and with a click, by equal steps of the prediction.
    buckets: Buffer<[u64; 2]>,
    sums: Sums,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Sums {
    predicted: f64,
    absolute_error: f64,
    squared_error: f64,
    log_loss: f64,
}

/// A mean is NaN if there are no records, and so is the AUC unless there are both labels.
#[derive(Clone, Copy, Debug)]
pub struct ClickSummary {
    pub auc: f64,
    pub log_loss: f64,
    /// The mean relative gap between actual and predicted clicks, over windows of predictions.
    pub bucket_error: f64,
    pub mae: f64,
    pub rmse: f64,
    pub actual_ctr: f64,
    pub predicted_ctr: f64,
    /// Clicks over predicted clicks.
    pub copc: f64,
    pub size: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct PairCounts {
    negatives: f64,
    clicks: f64,
    /// Pairs of a negative and a click in which the click has the higher prediction. A tie is half.
    ordered_pairs: f64,
}

impl PairCounts {
    /// From the negatives and clicks at each prediction, in rising order.
    pub fn of(ties: impl Iterator<Item = [u64; 2]>) -> Self {
        let mut pairs = Self::default();
        for [unclicked, clicked] in ties {
            pairs.ordered_pairs += clicked as f64 * (pairs.negatives + unclicked as f64 / 2.0);
            pairs.negatives += unclicked as f64;
            pairs.clicks += clicked as f64;
        }
        pairs
    }

    pub fn auc(self) -> f64 {
        self.ordered_pairs / (self.negatives * self.clicks)
    }
}

/// The sum of the records' log losses.
pub fn log_loss(predictions: &[f32], labels: &[f32]) -> f64 {
    // One logarithm serves many records: a product of this few likelihoods cannot underflow.
    const RUN: usize = 32;
    let likelihood = |(&prediction, &label): (&f32, &f32)| {
        (1.0 - (f64::from(prediction) - f64::from(label)).abs()).max(MIN_PROBABILITY)
    };
    let runs = predictions.chunks(RUN).zip(labels.chunks(RUN));
    runs.map(|(run, labels)| -libm::log(run.iter().zip(labels).map(likelihood).product())).sum()
}

impl ClickMetrics {
    pub fn new(buckets: usize) -> Result<Self> {
        require!(
            (1..=MAX_BUCKETS).contains(&buckets),
            "bucket_size must be from 1 to {MAX_BUCKETS}, not {buckets}"
        );
        Ok(Self { buckets: Buffer::zeroed(buckets)?, sums: Sums::default() })
    }

    pub fn add(&mut self, Sample { predictions, labels, .. }: &Sample) {
        let buckets = &mut *self.buckets;
        let sums = &mut self.sums;
        let count = buckets.len();
        let bucket =
            |prediction: f32| ((f64::from(prediction) * count as f64) as usize).min(count - 1);
        let mut ahead = predictions.chunks(BURST).skip(1);
        for (predictions, labels) in predictions.chunks(BURST).zip(labels.chunks(BURST)) {
            for &prediction in ahead.next().unwrap_or_default() {
                prefetch(&buckets[bucket(prediction)]);
            }
            for (&prediction, &label) in predictions.iter().zip(labels) {
                buckets[bucket(prediction)][usize::from(label == 1.0)] += 1;
                let error = (f64::from(prediction) - f64::from(label)).abs();
                sums.predicted += f64::from(prediction);
                sums.absolute_error += error;
                sums.squared_error += error * error;
            }
        }
        sums.log_loss += log_loss(predictions, labels);
    }

    /// The bits of the sums; then the number and the two counts of each bucket that has any.
    pub fn state(&self) -> Vec<u64> {
        let used = self.buckets.iter().filter(|[unclicked, clicked]| unclicked | clicked != 0);
        let len = 4 + 3 * used.count();
        // Every bucket is written, and an unused one overwritten: no branch could be predicted.
        let mut state = vec![0; len + 3];
        state[..4].copy_from_slice(&bytemuck::cast::<_, [u64; 4]>(self.sums));
        let mut end = 4;
        for (&[unclicked, clicked], bucket) in self.buckets.iter().zip(0..) {
            state[end..end + 3].copy_from_slice(&[bucket, unclicked, clicked]);
            end += 3 * usize::from(unclicked | clicked != 0);
        }
        state.truncate(len);
        state
    }

    /// Adds the state of another with as many buckets.
    pub fn merge(&mut self, state: &[u64]) -> Result<()> {
        let (sums, used) = state.split_first_chunk::<4>().ok_or_else(bad_state)?;
        let (used, []) = used.as_chunks::<3>() else { return Err(bad_state()) };
        if used.iter().any(|&[bucket, ..]| bucket >= self.buckets.len() as u64) {
            return Err(bad_state());
        }
        for &[bucket, unclicked, clicked] in used {
            let [negatives, clicks] = &mut self.buckets[bucket as usize];
            *negatives = negatives.saturating_add(unclicked);
            *clicks = clicks.saturating_add(clicked);
        }
        let own: &mut [f64; 4] = bytemuck::cast_mut(&mut self.sums);
        own.iter_mut().zip(sums).for_each(|(own, &other)| *own += f64::from_bits(other));
        Ok(())
    }

    pub fn summary(&self) -> ClickSummary {
        let pairs @ PairCounts { negatives, clicks, .. } =
            PairCounts::of(self.buckets.iter().copied());
        let size = negatives + clicks;
        ClickSummary {
            auc: pairs.auc(),
            log_loss: self.sums.log_loss / size,
            bucket_error: self.bucket_error(),
            mae: self.sums.absolute_error / size,
            rmse: (self.sums.squared_error / size).sqrt(),
            actual_ctr: clicks / size,
            predicted_ctr: self.sums.predicted / size,
            copc: clicks / self.sums.predicted,
            size: size as u64,
        }
    }

    fn bucket_error(&self) -> f64 {
        let (mut error, mut weight) = (0.0, 0.0);
        let mut start = f64::NEG_INFINITY;
        let (mut records, mut clicks, mut expected) = (0.0, 0.0, 0.0);
        for (index, &[unclicked, clicked]) in self.buckets.iter().enumerate() {
            let prediction = index as f64 / self.buckets.len() as f64;
            if prediction - start > WINDOW_WIDTH {
                (start, records, clicks, expected) = (prediction, 0.0, 0.0, 0.0);
            }
            let count = unclicked as f64 + clicked as f64;
            records += count;
            clicks += clicked as f64;
            expected += count * prediction;
            if count > 0.0 && ((1.0 - expected / records) / expected).sqrt() < WINDOW_ERROR {
                error += (clicks / expected - 1.0).abs() * records;
                weight += records;
                start = f64::NEG_INFINITY;
            }
        }
        if weight > 0.0 { error / weight } else { 0.0 }
    }
}
