//! One task's share of a delta or of a checkpoint's layer, read and checked, but not yet applied.

use crate::error::Result;
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;
use crate::saving::export_reader::ExportReader;
use crate::saving::manifest::StoredTable;
use crate::storage::{Commit, FileEntry};
use crate::table::{ExportFormat, Growth, KeyPartition, ServingRows};

/// What it does to one table. These buffers return their memory when dropped.
pub(super) struct Edit {
    pub removed: Buffer<u64>,
    /// For the rows that are there before it.
    pub decays: Vec<f64>,
    /// The records without a vector, and with one.
    records: [(ExportFormat, Buffer<u8>); 2],
}

impl Edit {
    /// `format` is that of the keys with a vector.
    pub fn removing(removed: Buffer<u64>, format: ExportFormat) -> Self {
        let records = [format.without_vector(), format].map(|format| (format, Buffer::default()));
        Self { removed, decays: Vec::new(), records }
    }

    /// `before` is the table in the export that the delta follows.
    pub fn of_delta(
        reader: &ExportReader<'_>,
        before: StoredTable<'_>,
        partition: KeyPartition,
        cancel: &Cancel,
    ) -> Result<Self> {
        let StoredTable { commit, entry, .. } = reader.stored;
        let files = entry.layers.iter().flat_map(|layer| &layer.removed);
        let mut edit = Self::removing(own_keys(commit, files, partition, cancel)?, reader.format);
        edit.decays = reader.decays_after(before.entry.clock.decays.len()).to_vec();
        reader
            .read(cancel, |format, all| append_own(format, all, partition, edit.records(format)))?;
        Ok(edit)
    }

    pub fn records(&mut self, format: ExportFormat) -> &mut Buffer<u8> {
        &mut self.records[usize::from(format.has_vector())].1
    }

    /// Appends every key that it removes or puts.
    pub fn list_keys(&self, keys: &mut Buffer<u64>) -> Result<()> {
        keys.extend_from_slice(&self.removed)?;
        self.records.iter().try_for_each(|(format, records)| list_keys(*format, records, keys))
    }

    pub fn plan(&self, rows: &ServingRows, growth: &mut Growth) {
        self.records.iter().for_each(|(format, records)| rows.plan_put(*format, records, growth));
    }

    pub fn apply(&self, rows: &mut ServingRows) -> Result<()> {
        rows.remove(&self.removed);
        rows.decay(&self.decays);
        self.records.iter().try_for_each(|(format, records)| rows.put(*format, records))
    }
}

pub(super) fn list_keys(
    format: ExportFormat,
    records: &[u8],
    keys: &mut Buffer<u64>,
) -> Result<()> {
    let records = records.chunks_exact(format.record_bytes());
    for (key, record) in keys.grow(records.len())?.iter_mut().zip(records) {
        *key = ExportFormat::key_of(record);
    }
    Ok(())
}

pub(super) fn append_own(
    format: ExportFormat,
    records: &[u8],
    partition: KeyPartition,
    own: &mut Buffer<u8>,
) -> Result<()> {
    let records = records.chunks_exact(format.record_bytes());
    records
        .filter(|record| partition.owns(ExportFormat::key_of(record)))
        .try_for_each(|record| own.extend_from_slice(record))
}

/// The partition's part of some files of keys.
pub(super) fn own_keys<'a>(
    commit: &Commit,
    files: impl IntoIterator<Item = &'a FileEntry>,
    partition: KeyPartition,
    cancel: &Cancel,
) -> Result<Buffer<u64>> {
    let mut own = Buffer::default();
    for file in files {
        commit.stream(file, size_of::<u64>(), cancel, |bytes| {
            let keys = bytemuck::cast_slice::<_, u64>(bytes).iter();
            keys.filter(|&&key| partition.owns(key))
                .try_for_each(|&key| own.extend_from_slice(&[key]))
        })?;
    }
    Ok(own)
}
