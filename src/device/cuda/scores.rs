//! Histograms of predictions, which stay on the GPU until a sweep has ended.

use super::driver::Owned;
use super::params::{CountScores, THREADS};
use super::queue::Queue;
use crate::device::DeviceArray;
use crate::error::Result;

/// Each has sums of its own, so that no float is added atomically.
const BLOCKS: usize = 64;
const SUMS: usize = 4;
const SUMS_BYTES: usize = BLOCKS * SUMS * size_of::<f64>();

/// The blocks' sums, and then two counts for each bucket.
struct Histogram {
    memory: Owned<u64>,
    buckets: usize,
}

impl Histogram {
    fn bytes(buckets: usize) -> usize {
        SUMS_BYTES + buckets * size_of::<[u32; 2]>()
    }
}

/// By number. They are kept from sweep to sweep, since a graph may have their addresses.
#[derive(Default)]
pub struct Scores(Vec<Histogram>);

impl Scores {
    /// Each one's address and buckets. A new histogram may get the address of the one it replaces.
    pub fn places(&self) -> impl Iterator<Item = (u64, usize)> {
        self.0.iter().map(|histogram| (histogram.memory.handle, histogram.buckets))
    }

    /// Makes the first histograms empty, with these numbers of buckets.
    pub fn begin(&mut self, queue: &mut Queue<'_>, sizes: &[usize]) -> Result<()> {
        for (number, &buckets) in sizes.iter().enumerate() {
            let bytes = Histogram::bytes(buckets);
            if self.0.get(number).is_none_or(|old| old.buckets != buckets) {
                self.0.truncate(number);
                let context = queue.context();
                let no_room = || context.out_of_memory("a metric", bytes, "lower its bucket_size");
                let memory = context.allocate(bytes)?.ok_or_else(no_room)?;
                self.0.push(Histogram { memory, buckets });
            }
            queue.fill(self.0[number].memory.handle, 0, bytes)?;
        }
        Ok(())
    }

    pub fn count(
        &self,
        queue: &mut Queue<'_>,
        number: usize,
        [predictions, labels]: [DeviceArray; 2],
        gate: u64,
    ) -> Result<()> {
        let Histogram { memory, buckets } = &self.0[number];
        let job = CountScores {
            predictions: predictions.address,
            labels: labels.address,
            gate,
            buckets: memory.handle + SUMS_BYTES as u64,
            sums: memory.handle,
            count: labels.len as u32,
            bucket_count: *buckets as u32,
        };
        queue.launch(job, labels.len.min(BLOCKS * THREADS), THREADS)
    }

    /// As [`crate::metrics::ClickMetrics::state`] gives it.
    pub fn read(&self, queue: &mut Queue<'_>, number: usize) -> Result<Vec<u64>> {
        let Histogram { memory, buckets } = &self.0[number];
        let mut by_block = [[0.0_f64; SUMS]; BLOCKS];
        queue.download(memory.handle, &mut by_block)?;
        let total =
            |kind| by_block.iter().map(|sums: &[f64; SUMS]| sums[kind]).sum::<f64>().to_bits();
        let mut state: Vec<_> = (0..SUMS).map(total).collect();
        let counts = memory.handle + SUMS_BYTES as u64;
        queue.download_with(counts, *buckets, 1, |span, counts: &[[u32; 2]]| {
            for (bucket, &[unclicked, clicked]) in span.zip(counts).filter(|(_, it)| **it != [0, 0])
            {
                state.extend([bucket as u64, unclicked.into(), clicked.into()]);
            }
            Ok(())
        })?;
        Ok(state)
    }
}
