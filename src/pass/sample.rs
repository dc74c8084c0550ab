//! What the ready-made models read of a sample of a pass, which is the same on any number of ranks.

use super::Pass;
use super::survey::Sample;
use crate::distributed::{Op, Ranks};
use crate::error::Result;

impl Pass {
    /// The dense floats of up to `size` records, record by record. All ranks call it.
    pub fn sample_floats(&self, size: usize, ranks: &Ranks) -> Result<Vec<f32>> {
        let width = self.records().schema.widths().dense_floats;
        let floats = &*self.records().dense_floats.values;
        let mut sample = Vec::new();
        for record in self.sample(size) {
            match record {
                Some(record) => sample.extend_from_slice(&floats[record * width..][..width]),
                None => sample.resize(sample.len() + width, 0.0),
            }
        }
        if ranks.is_alone() || sample.is_empty() {
            return Ok(sample);
        }
        let mut sums: Vec<_> = sample.into_iter().map(f64::from).collect();
        ranks.sum(Op::STATISTICS, &mut sums)?;
        Ok(sums.into_iter().map(|value| value as f32).collect())
    }

    /// For each embedded slot, the mean number of keys in the sampled records that have several,
    /// or 0 if none has. All ranks call it.
    pub fn sample_list_lengths(&self, size: usize, ranks: &Ranks) -> Result<Vec<f64>> {
        let records = self.records();
        let mut sums = vec![[0.0; 2]; records.schema.widths().keys];
        for record in self.sample(size).flatten() {
            for (slot, [keys, lists]) in sums.iter_mut().enumerate() {
                if let len @ 2.. = records.keys.cell(record, slot).len() {
                    (*keys, *lists) = (*keys + len as f64, *lists + 1.0);
                }
            }
        }
        if !sums.is_empty() {
            ranks.sum(Op::STATISTICS, sums.as_flattened_mut())?;
        }
        Ok(sums.into_iter().map(|[keys, lists]| keys / lists.max(1.0)).collect())
    }

    /// `None` stands for a record of another rank.
    fn sample(&self, size: usize) -> impl Iterator<Item = Option<usize>> {
        let sample = Sample { data: &self.data, size: size.min(self.size().records), parts: 1 };
        (0..sample.size).map(move |number| sample.own_record(number))
    }
}
