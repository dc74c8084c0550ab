//! The files of one layer: its records, and its lists of keys.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::layer_buffer::LayerBuffer;
use super::ranks::Contribution;
use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::storage::{Commit, Draft, FileEntry, Layer, Series};
use crate::table::Table;

/// Takes the records of a layer from any number of threads.
pub(super) struct LayerWriter<'a> {
    draft: &'a Draft,
    /// By row group.
    files: Mutex<BTreeMap<&'static str, Series<'a>>>,
    buffer: LayerBuffer,
    is_buffered: bool,
}

impl<'a> LayerWriter<'a> {
    /// A table under a memory limit has no room for a buffer.
    pub fn new(draft: &'a Draft, table: &Table) -> Self {
        Self { is_buffered: !table.has_tier(), ..Self::of_copy(draft, LayerBuffer::default()) }
    }

    pub fn of_copy(draft: &'a Draft, buffer: LayerBuffer) -> Self {
        Self { draft, files: Mutex::default(), buffer, is_buffered: true }
    }

    pub fn append(&self, group: &'static str, records: usize, bytes: &[u8]) -> Result<()> {
        if !self.is_buffered && records > 0 {
            self.buffer.count(records);
            return self.write(group, bytes);
        }
        self.buffer.append(group, records, bytes)?;
        self.buffer.drain_full(|group, piece| self.write(group, piece))
    }

    fn write(&self, group: &'static str, bytes: &[u8]) -> Result<()> {
        lock(&self.files).entry(group).or_insert_with(|| self.draft.series("rows")).append(bytes)
    }

    pub fn finish(self, epoch: u32, removed: &[u64], cancel: &Cancel) -> Result<Contribution> {
        self.buffer.drain(|group, piece| cancel.check().and_then(|()| self.write(group, piece)))?;
        let files = std::mem::take(&mut *lock(&self.files));
        let rows = files.into_iter().map(|(group, series)| Ok((group.into(), series.finish()?)));
        let rows = rows.collect::<Result<_>>()?;
        let layer = Layer { epoch, rows, removed: write_keys(self.draft, removed)? };
        Ok(Contribution::new(layer, self.buffer.records(), removed.len() as u64))
    }
}

pub(super) fn write_keys(draft: &Draft, keys: &[u64]) -> Result<Vec<FileEntry>> {
    let mut series = draft.series("keys");
    keys.chunks(1 << 20).try_for_each(|keys| series.append(bytemuck::cast_slice(keys)))?;
    series.finish()
}

pub(super) fn read_keys<'a>(
    commit: &Commit,
    files: impl IntoIterator<Item = &'a FileEntry>,
    cancel: &Cancel,
) -> Result<Vec<u64>> {
    let mut keys = Vec::new();
    for file in files {
        commit.stream(file, size_of::<u64>(), cancel, |bytes| append_keys(&mut keys, bytes))?;
    }
    Ok(keys)
}

pub(super) fn append_keys(keys: &mut Vec<u64>, bytes: &[u8]) -> Result<()> {
    keys.try_reserve(bytes.len() / size_of::<u64>())?;
    keys.extend_from_slice(bytemuck::cast_slice(bytes));
    Ok(())
}
