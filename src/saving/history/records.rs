//! Finds things in stored records by the manifest's columns alone.

use std::ops::Range;

use crate::error::Result;
use crate::saving::manifest::StoredTable;
use crate::storage::StoredColumn;

pub(super) const KEY_BYTES: usize = size_of::<u64>();

/// Far above any row's size, and below that of the pieces in which a file is read.
const MAX_RECORD_BYTES: usize = 4 << 20;

/// The records of one row group. Each begins with its key.
pub(super) struct RecordLayout<'a> {
    columns: Vec<(&'a StoredColumn, Range<usize>)>,
    pub bytes: usize,
}

impl<'a> RecordLayout<'a> {
    pub fn of(stored: StoredTable<'a>, group: &str) -> Result<Self> {
        let unknown = || stored.refuse(format!("the columns of its group '{group}' are unknown"));
        let all = stored.entry.groups.get(group).ok_or_else(unknown)?;
        if all.first() != Some(&StoredColumn::new("key", "uint64", 1)) {
            return Err(unknown());
        }
        let mut layout = Self { columns: Vec::new(), bytes: 0 };
        for column in all {
            let size = match column.dtype.as_str() {
                "int8" => 1,
                "uint16" | "float16" => 2,
                "uint32" | "float32" => 4,
                "uint64" | "float64" => 8,
                _ => return Err(unknown()),
            };
            let end = layout.bytes.saturating_add(column.width.saturating_mul(size));
            layout.columns.push((column, layout.bytes..end));
            layout.bytes = end;
        }
        if layout.bytes > MAX_RECORD_BYTES { Err(unknown()) } else { Ok(layout) }
    }

    /// The column's type, and its bytes in a record.
    pub fn column(&self, name: &str) -> Option<(&'a str, Range<usize>)> {
        let (column, bytes) = self.columns.iter().find(|(column, _)| column.name == name)?;
        Some((&column.dtype, bytes.clone()))
    }
}

pub(super) fn key_of(record: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&record[..KEY_BYTES])
}
