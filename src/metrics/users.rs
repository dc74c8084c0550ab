//! The exact AUC of each user, and its mean. Unlike a histogram, this keeps every record.

use super::{Sample, bad_state, log_loss};
use crate::error::Result;
use crate::random;
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;

/// A user's records are all in one part, so that each part is short to sort.
const PARTS: usize = 256;

/// A user, and `prediction.to_bits() << 1 | label`, which sorts as the prediction does.
type Entry = [u64; 2];

#[derive(Default)]
pub struct UserAuc {
    entries: Buffer<Entry>,
}

/// The log loss is over all records. The rest is only over users who have both labels.
#[derive(Clone, Copy, Debug, Default)]
pub struct UserSummary {
    pub users: u64,
    pub records: u64,
    pub auc_sum: f64,
    /// Each user's AUC times that user's records.
    pub weighted_auc_sum: f64,
    pub log_loss: f64,
}

impl UserAuc {
    pub fn add(&mut self, Sample { predictions, labels, users }: &Sample) -> Result<()> {
        for (record, entry) in self.entries.grow(users.len())?.iter_mut().enumerate() {
            let prediction = u64::from(predictions[record].abs().to_bits());
            *entry = [users[record], prediction << 1 | labels[record] as u64];
        }
        Ok(())
    }

    pub fn state(&self) -> Vec<u64> {
        self.entries.as_flattened().to_vec()
    }

    pub fn merge(&mut self, state: &[u64]) -> Result<()> {
        let (entries, []) = state.as_chunks() else { return Err(bad_state()) };
        self.entries.extend_from_slice(entries)
    }

    pub fn summary(&self, cancel: &Cancel) -> Result<UserSummary> {
        let mut parts = vec![Vec::new(); PARTS];
        for (number, entry) in self.entries.iter().enumerate() {
            cancel.check_at(number)?;
            parts[random::below(random::mix(entry[0]), PARTS)].push(*entry);
        }
        let mut summary = UserSummary::default();
        for mut part in parts {
            cancel.check()?;
            part.sort_unstable();
            for entries in part.chunk_by(|a, b| a[0] == b[0]) {
                let Some(auc) = auc(entries) else { continue };
                summary.users += 1;
                summary.records += entries.len() as u64;
                summary.auc_sum += auc;
                summary.weighted_auc_sum += auc * entries.len() as f64;
            }
            let unpack = |[_, bits]: Entry| (f32::from_bits((bits >> 1) as u32), (bits & 1) as f32);
            let (predictions, labels): (Vec<_>, Vec<_>) = part.into_iter().map(unpack).unzip();
            summary.log_loss += log_loss(&predictions, &labels);
        }
        summary.log_loss /= self.entries.len() as f64;
        Ok(summary)
    }
}

/// Of one user's sorted entries; `None` unless they have both labels.
fn auc(entries: &[Entry]) -> Option<f64> {
    let ties = entries.chunk_by(|a, b| a[1] >> 1 == b[1] >> 1).map(|tied| {
        let clicked: u64 = tied.iter().map(|entry| entry[1] & 1).sum();
        [tied.len() as u64 - clicked, clicked]
    });
    Some(super::clicks::PairCounts::of(ties).auc()).filter(|auc| !auc.is_nan())
}
