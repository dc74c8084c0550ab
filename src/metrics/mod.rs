//! Streaming metrics of predicted click probabilities.

use crate::buffer::Buffer;
use crate::error::{Error, Result, require};
use crate::simd::{BURST, prefetch};

const MAX_BUCKETS: usize = 1 << 28;

/// Keeps a prediction of exactly 0 or 1 from making the log loss infinite.
const LEAST_PROBABILITY: f64 = f32::EPSILON as f64;

/// Calibration is judged in windows of predictions at most this wide, each as soon as it has
/// enough records for its click rate to be known to this relative error.
const WINDOW_WIDTH: f64 = 0.01;
const WINDOW_ERROR: f64 = 0.05;

/// A histogram of predictions by label, and a few sums. Its size does not grow with the records.
pub struct ClickMetrics {
    /// Records without and with a click, by equal steps of the prediction.
    buckets: Buffer<[u64; 2]>,
    predicted: f64,
    absolute_error: f64,
    squared_error: f64,
    log_loss: f64,
}

/// A mean is NaN if there are no records, and so is the AUC unless there are both labels.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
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

pub fn check_labels(labels: &[f32]) -> Result<()> {
    match labels.iter().find(|&&label| label != 0.0 && label != 1.0) {
        Some(label) => Err(Error::Data(format!("a label must be 0 or 1, not {label}"))),
        None => Ok(()),
    }
}

impl ClickMetrics {
    pub fn new(buckets: usize) -> Result<Self> {
        require!(
            (1..=MAX_BUCKETS).contains(&buckets),
            "bucket_size must be from 1 to {MAX_BUCKETS}, not {buckets}"
        );
        Ok(Self {
            buckets: Buffer::zeroed(buckets)?,
            predicted: 0.0,
            absolute_error: 0.0,
            squared_error: 0.0,
            log_loss: 0.0,
        })
    }

    /// Adds all the records, or none if one is bad.
    pub fn add(&mut self, predictions: &[f32], labels: &[f32]) -> Result<()> {
        require!(
            predictions.len() == labels.len(),
            "there are {} predictions for {} labels",
            predictions.len(),
            labels.len()
        );
        check_labels(labels)?;
        if let Some(bad) = predictions.iter().find(|value| !(0.0..=1.0).contains(*value)) {
            return Err(Error::Data(format!("a prediction must be from 0 to 1, not {bad}")));
        }
        let buckets = &mut *self.buckets;
        let count = buckets.len();
        let bucket =
            |prediction: f32| ((f64::from(prediction) * count as f64) as usize).min(count - 1);
        // One logarithm serves many records: a product of this few likelihoods cannot underflow.
        const { assert!(BURST <= 40) };
        let mut ahead = predictions.chunks(BURST).skip(1);
        for (predictions, labels) in predictions.chunks(BURST).zip(labels.chunks(BURST)) {
            for &prediction in ahead.next().unwrap_or_default() {
                prefetch(&buckets[bucket(prediction)]);
            }
            let mut likelihood = 1.0;
            for (&prediction, &label) in predictions.iter().zip(labels) {
                buckets[bucket(prediction)][usize::from(label == 1.0)] += 1;
                let error = (f64::from(prediction) - f64::from(label)).abs();
                self.predicted += f64::from(prediction);
                self.absolute_error += error;
                self.squared_error += error * error;
                likelihood *= (1.0 - error).max(LEAST_PROBABILITY);
            }
            self.log_loss -= libm::log(likelihood);
        }
        Ok(())
    }

    pub fn summary(&self) -> Summary {
        let (mut misses, mut clicks, mut ordered_pairs) = (0.0, 0.0, 0.0);
        for &[missed, clicked] in self.buckets.iter() {
            // A tie counts as half a pair.
            ordered_pairs += clicked as f64 * (misses + missed as f64 / 2.0);
            misses += missed as f64;
            clicks += clicked as f64;
        }
        let size = misses + clicks;
        Summary {
            auc: ordered_pairs / (misses * clicks),
            log_loss: self.log_loss / size,
            bucket_error: self.bucket_error(),
            mae: self.absolute_error / size,
            rmse: (self.squared_error / size).sqrt(),
            actual_ctr: clicks / size,
            predicted_ctr: self.predicted / size,
            copc: clicks / self.predicted,
            size: size as u64,
        }
    }

    fn bucket_error(&self) -> f64 {
        let (mut error, mut weight) = (0.0, 0.0);
        let mut start = f64::NEG_INFINITY;
        let (mut records, mut clicks, mut expected) = (0.0, 0.0, 0.0);
        for (index, &[missed, clicked]) in self.buckets.iter().enumerate() {
            let prediction = index as f64 / self.buckets.len() as f64;
            if prediction - start > WINDOW_WIDTH {
                (start, records, clicks, expected) = (prediction, 0.0, 0.0, 0.0);
            }
            let count = (missed + clicked) as f64;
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
