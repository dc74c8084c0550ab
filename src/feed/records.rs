//! The records of one pass.

use std::ops::Range;
use std::sync::Arc;

use super::chunk::Chunk;
use super::{Column, Schema};
use crate::error::{BadLine, Result};

/// The bad lines that were passed over on request.
#[derive(Clone, Debug, Default)]
pub struct Skipped {
    pub count: u64,
    /// The first few.
    pub examples: Vec<BadLine>,
}

/// One column for each kind of slot. A record's cells lie together in each, in declared order,
/// which is the order in which a pull reads and writes them.
pub struct Records {
    pub schema: Arc<Schema>,
    pub keys: Column<u64>,
    pub floats: Column<f32>,
    pub dense_ints: Column<u64>,
    pub dense_floats: Column<f32>,
    pub skipped: Skipped,
    /// The size of the text they came from, to within a chunk.
    pub text_bytes: u64,
    len: usize,
}

impl Records {
    /// Shuffles number records with 32 bits.
    pub const MAX_LEN: usize = u32::MAX as usize;

    /// No records yet, in the memory of `old` if there is one.
    pub(super) fn new(schema: Arc<Schema>, old: Option<Self>) -> Self {
        let widths = schema.widths();
        let (sparse, dense) =
            old.map(|old| ((old.keys, old.floats), (old.dense_ints, old.dense_floats))).unzip();
        let ((keys, floats), (dense_ints, dense_floats)) = (sparse.unzip(), dense.unzip());
        Self {
            schema,
            keys: Column::new(widths.keys, keys),
            floats: Column::new(widths.floats, floats),
            dense_ints: Column::new(widths.dense_ints, dense_ints),
            dense_floats: Column::new(widths.dense_floats, dense_floats),
            skipped: Skipped::default(),
            text_bytes: 0,
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn append(&mut self, chunk: &Chunk, records: Range<usize>) -> Result<()> {
        self.keys.append(&chunk.keys, records.clone())?;
        self.floats.append(&chunk.floats, records.clone())?;
        self.dense_ints.append(&chunk.dense_ints, records.clone())?;
        self.dense_floats.append(&chunk.dense_floats, records.clone())?;
        self.len += records.len();
        Ok(())
    }
}
