//! Reads spilled rows where they are, without bringing them into memory.

use crate::error::Result;
use crate::runtime::{Cancel, lock, read};
use crate::table::store::shard::Shard;
use crate::table::{Head, PULLED_SCALARS, RecordBlock, RecordHeader, Table};

impl Table {
    /// Writes the pulled rows of those keys at these positions that are on the SSD.
    pub(in crate::table) fn pull_from_ssd(
        &self,
        keys: &[u64],
        positions: &[usize],
        out: &mut [f32],
        cancel: &Cancel,
    ) -> Result<()> {
        let width = self.layout.pulled_width();
        let decays = self.decays();
        let keys = positions.iter().map(|&position| (keys[position], position));
        self.read_from_ssd(keys, cancel, |position, record| {
            let RecordHeader { show, click, embed_w, .. } =
                RecordHeader::of(record.words).with_decays(&decays);
            let (scalars, weights) = out[position * width..][..width].split_at_mut(PULLED_SCALARS);
            scalars.copy_from_slice(&[show as f32, click as f32, embed_w]);
            let parts = record.format.parts[1..].iter();
            let stored = parts.flat_map(|part| &record.words[part.weights.clone()]);
            weights.iter_mut().zip(stored).for_each(|(weight, stored)| *weight = *stored);
        })
    }

    /// Before these keys are removed: journals those on the SSD that the next delta must withdraw.
    pub(in crate::table) fn withdraw_spilled(&self, keys: &[u64], cancel: &Cancel) -> Result<()> {
        if !self.has_tier() || lock(&self.journal).latest_export.is_none() {
            return Ok(());
        }
        let mut served = Vec::new();
        self.read_from_ssd(keys.iter().copied().zip(0..), cancel, |_, record| {
            let RecordHeader { key, flags, .. } = RecordHeader::of(record.words);
            served.extend((flags & Head::SERVED != 0).then_some(key));
        })?;
        lock(&self.journal).withdraw(&served);
        Ok(())
    }

    /// Each key comes with a position, which `visit` is given along with its record.
    fn read_from_ssd(
        &self,
        keys: impl Iterator<Item = (u64, usize)>,
        cancel: &Cancel,
        mut visit: impl FnMut(usize, RecordBlock<'_>),
    ) -> Result<()> {
        let mut by_shard = vec![(Vec::new(), Vec::new()); self.shards.len()];
        keys.for_each(|entry| by_shard[self.shards.number_of(entry.0)].extend([entry]));
        for (shard, (keys, positions)) in self.shards.iter().zip(by_shard) {
            let Shard { ssd: Some(ssd), .. } = &*read(shard) else { continue };
            ssd.fetch(&keys, cancel, |at, record| {
                visit(positions[at], record);
                Ok(())
            })?;
        }
        Ok(())
    }
}
