//! The files of one layer: its records, and its lists of keys.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::ranks::Contribution;
use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::storage::{Commit, Draft, FileEntry, Layer, Series};

/// Takes the records of a layer from any number of threads.
pub(super) struct LayerWriter<'a> {
    draft: &'a Draft,
    open: Mutex<OpenLayer<'a>>,
}

#[derive(Default)]
struct OpenLayer<'a> {
    /// By row group.
    files: BTreeMap<&'static str, Series<'a>>,
    records: u64,
}

impl<'a> LayerWriter<'a> {
    pub fn new(draft: &'a Draft) -> Self {
        Self { draft, open: Mutex::default() }
    }

    pub fn append(&self, group: &'static str, records: usize, bytes: &[u8]) -> Result<()> {
        if records == 0 {
            return Ok(());
        }
        let mut open = lock(&self.open);
        open.records += records as u64;
        open.files.entry(group).or_insert_with(|| self.draft.series("rows")).append(bytes)
    }

    pub fn finish(self, epoch: u32, removed: &[u64]) -> Result<Contribution> {
        let OpenLayer { files, records } = std::mem::take(&mut *lock(&self.open));
        let rows = files.into_iter().map(|(group, series)| Ok((group.into(), series.finish()?)));
        let rows = rows.collect::<Result<_>>()?;
        let layer = Layer { epoch, rows, removed: write_keys(self.draft, removed)? };
        Ok(Contribution::new(layer, records, removed.len() as u64))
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
