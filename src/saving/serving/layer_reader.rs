//! Reads a checkpoint's layers as the records of an export: without optimizer state, and with no
//! decay pending.

use std::collections::BTreeMap;
use std::ops::Range;

use super::edit::own_keys;
use crate::error::Result;
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;
use crate::saving::manifest::StoredTable;
use crate::storage::{ExportDtype, Layer, StoredColumn};
use crate::table::{Config, ExportFormat, KeyPartition, MAX_WIDTH, RecordFormat, RecordHeader};

const HEADER_BYTES: usize = size_of::<RecordHeader>();

/// Far more floats than any optimizer keeps for one part of a row.
const MAX_STATE: usize = 16 * MAX_WIDTH;

/// Where the weights lie in the records of one row group.
struct StoredGroup {
    served: ExportFormat,
    record_bytes: usize,
    /// The bytes of embedx and of expand.
    vectors: [Range<usize>; 2],
}

impl StoredGroup {
    /// Also returns the columns that it must have. Only the widths of its optimizer state are taken
    /// from `stored`, so no optimizer need be known.
    fn new(
        served: ExportFormat,
        header: &[StoredColumn],
        stored: &[StoredColumn],
    ) -> (Self, Vec<StoredColumn>) {
        let mut columns = header.to_vec();
        let mut record_bytes = HEADER_BYTES;
        let mut append = |name, dtype: ExportDtype, width| {
            columns.extend((width > 0).then(|| StoredColumn::new(name, dtype.name(), width)));
            let start = record_bytes;
            record_bytes += width * dtype.bytes();
            start..record_bytes
        };
        // Embed_w ends the header.
        let widths = [0, served.embedx_dim, served.expand_dim];
        let [_, vectors @ ..] = [0, 1, 2].map(|part| {
            let [weights, state] = RecordFormat::PART_NAMES[part];
            let bytes = append(weights, served.dtype, widths[part]);
            let column = stored.iter().find(|column| column.name == state);
            append(state, ExportDtype::Float32, column.map_or(0, |own| own.width.min(MAX_STATE)));
            bytes
        });
        (Self { served, record_bytes, vectors }, columns)
    }

    fn convert(&self, stored: &[u8], decays: &[f64], served: &mut [u8]) {
        let header: RecordHeader = bytemuck::pod_read_unaligned(&stored[..HEADER_BYTES]);
        let RecordHeader { key, show, click, slot, embed_w, .. } = header.with_decays(decays);
        let [embedx, expand] = self.vectors.clone();
        let columns: [&[u8]; 7] = [
            &key.to_le_bytes(),
            &show.to_le_bytes(),
            &click.to_le_bytes(),
            &slot.to_le_bytes(),
            &embed_w.to_le_bytes(),
            &stored[embedx],
            &stored[expand],
        ];
        let mut start = 0;
        for column in columns {
            served[start..start + column.len()].copy_from_slice(column);
            start += column.len();
        }
    }
}

/// One task's share of one table.
pub(super) struct LayerReader<'a> {
    pub stored: StoredTable<'a>,
    /// Of the keys with a vector.
    pub format: ExportFormat,
    pub partition: KeyPartition,
    groups: Vec<StoredGroup>,
}

impl<'a> LayerReader<'a> {
    pub fn open(stored: StoredTable<'a>, partition: KeyPartition) -> Result<Self> {
        let entry = stored.entry;
        let (embedx_dim, expand_dim) = (entry.embedx_dim, entry.expand_embed_dim);
        let layout = Config::new(embedx_dim, expand_dim).layout();
        let mut header =
            RecordFormat::new(layout.map_err(|error| stored.refuse(error))?, false).columns();
        header.retain(|column| column.name != RecordFormat::PART_NAMES[0][1]);
        let is_half = entry.has_column_of("float16");
        let dtype = if is_half { ExportDtype::Float16 } else { ExportDtype::Float32 };
        let format = ExportFormat { dtype, embedx_dim, expand_dim };
        let describe = |served: ExportFormat| {
            let found = entry.groups.get(served.group()).map_or(&[][..], Vec::as_slice);
            let (group, columns) = StoredGroup::new(served, &header, found);
            (group, (served.group().to_owned(), columns))
        };
        let (groups, columns): (_, BTreeMap<_, _>) = format.row_groups().map(describe).unzip();
        if entry.groups != columns {
            return Err(stored.refuse("its columns are not those of a checkpoint of its widths"));
        }
        Ok(Self { stored, format, partition, groups })
    }

    /// About how many keys the task gets. The files' sizes are checked, so that memory may be taken
    /// for that many.
    pub fn expected_keys(&self) -> Result<usize> {
        let StoredTable { commit, entry, .. } = self.stored;
        commit.check_sizes_of(entry.layers.iter().flat_map(Layer::files))?;
        let bytes: u64 = entry.layers.iter().map(Layer::bytes).sum();
        let keys = entry.keys.min(bytes / HEADER_BYTES as u64);
        Ok((keys / u64::from(self.partition.count.get())) as usize)
    }

    pub fn removed(&self, layer: &Layer, cancel: &Cancel) -> Result<Buffer<u64>> {
        own_keys(self.stored.commit, &layer.removed, self.partition, cancel)
    }

    /// Gives `take` the layer's rows, some of one format at a time, with the counts that they have
    /// in this checkpoint. Whatever it made of them must be thrown away after an error.
    pub fn rows(
        &self,
        layer: &Layer,
        cancel: &Cancel,
        mut take: impl FnMut(ExportFormat, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let StoredTable { commit, entry, .. } = self.stored;
        let mut own = Buffer::default();
        for group in &self.groups {
            for file in layer.rows.get(group.served.group()).into_iter().flatten() {
                commit.stream(file, group.record_bytes, cancel, |all| {
                    own.clear();
                    for record in all.chunks_exact(group.record_bytes) {
                        if self.partition.owns(ExportFormat::key_of(record)) {
                            let served = own.grow(group.served.record_bytes())?;
                            group.convert(record, &entry.clock.decays, served);
                        }
                    }
                    take(group.served, &own)
                })?;
            }
        }
        Ok(())
    }
}
