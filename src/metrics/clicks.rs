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
    /// A bit for each bucket that has any. A small pass leaves nearly all of them empty.
    is_used: Vec<u64>,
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
        let is_used = vec![0; buckets.div_ceil(64)];
        Ok(Self { buckets: Buffer::zeroed(buckets)?, is_used, sums: Sums::default() })
    }

    pub fn add(&mut self, Sample { predictions, labels, .. }: &Sample) {
        let buckets = &mut *self.buckets;
        let (is_used, sums) = (&mut *self.is_used, &mut self.sums);
        let count = buckets.len();
        let bucket =
            |prediction: f32| ((f64::from(prediction) * count as f64) as usize).min(count - 1);
        let mut ahead = predictions.chunks(BURST).skip(3);
        for (predictions, labels) in predictions.chunks(BURST).zip(labels.chunks(BURST)) {
            for &prediction in ahead.next().unwrap_or_default() {
                prefetch(&buckets[bucket(prediction)]);
            }
            for (&prediction, &label) in predictions.iter().zip(labels) {
                let at = bucket(prediction);
                buckets[at][usize::from(label == 1.0)] += 1;
                is_used[at / 64] |= 1 << (at % 64);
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
        let used: u32 = self.is_used.iter().map(|word| word.count_ones()).sum();
        let mut state = Vec::with_capacity(4 + 3 * used as usize);
        state.extend(bytemuck::cast::<_, [u64; 4]>(self.sums));
        for (bucket, [unclicked, clicked]) in self.used() {
            state.extend([bucket as u64, unclicked, clicked]);
        }
        state
    }

    /// The buckets that have any records, in rising order.
    fn used(&self) -> impl Iterator<Item = (usize, [u64; 2])> {
        let numbers = self.is_used.iter().zip((0..).step_by(64)).flat_map(|(&word, first)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |it| first + it.trailing_zeros() as usize)
        });
        numbers.map(|number| (number, self.buckets[number]))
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
            self.is_used[bucket as usize / 64] |=
                u64::from(unclicked | clicked != 0) << (bucket % 64);
        }
        let own: &mut [f64; 4] = bytemuck::cast_mut(&mut self.sums);
        own.iter_mut().zip(sums).for_each(|(own, &other)| *own += f64::from_bits(other));
        Ok(())
    }

    pub fn summary(&self) -> ClickSummary {
        let pairs @ PairCounts { negatives, clicks, .. } =
            PairCounts::of(self.used().map(|(_, counts)| counts));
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
        let (len, mut next) = (self.buckets.len() as f64, 0);
        for (index, [unclicked, clicked]) in self.used() {
            // A window may also start at an empty bucket, but none does before its width is past.
            while next <= index {
                let prediction = next as f64 / len;
                if prediction - start > WINDOW_WIDTH {
                    (start, records, clicks, expected) = (prediction, 0.0, 0.0, 0.0);
                }
                let near_end = ((start + WINDOW_WIDTH) * len) as usize;
                next = near_end.saturating_sub(1).min(index).max(next + 1);
            }
            let prediction = index as f64 / len;
            let count = unclicked as f64 + clicked as f64;
            records += count;
            clicks += clicked as f64;
            expected += count * prediction;
            if ((1.0 - expected / records) / expected).sqrt() < WINDOW_ERROR {
                error += (clicks / expected - 1.0).abs() * records;
                weight += records;
                start = f64::NEG_INFINITY;
            }
        }
        if weight > 0.0 { error / weight } else { 0.0 }
    }
}
