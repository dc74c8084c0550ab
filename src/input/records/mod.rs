//! Parsed records in memory, stored by column.
//!
//! A [`schema`] assigns each slot to one of six columns. A *cell* is the values of one slot in one
//! record; a dense slot has one cell per value. Parsers fill a small [`chunk`], and chunks are
//! appended to the [`Records`] of a pass. The other modules reorder, copy or describe those.

pub mod bookmark;
pub mod chunk;
pub mod column;
pub mod coverage;
pub mod donors;
pub mod keys;
pub mod order;
pub mod origins;
pub mod packing;
pub mod rank_offset;
pub mod schema;
pub mod slot_data;
pub mod weight_scale;

use std::ops::Range;
use std::sync::Arc;

use self::chunk::Chunk;
use crate::error::{BadLine, Result};
use crate::indices::RecordIndices;
use crate::input::{Bookmark, Column, Origins, Place, Schema, SchemaOptions, Slot};
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;

/// The bad lines that were skipped on request, and other input that was ignored.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Skipped {
    pub count: u64,
    /// The first few.
    pub examples: Vec<BadLine>,
    /// The files that had garbage after their last gzip member, and its size in bytes.
    pub garbage: Vec<(String, u64)>,
    /// The chunks' `label_values`, since the records no longer tell -1 from 0.
    #[serde(default)]
    pub label_values: u64,
}

/// One column for each kind of slot. A record's cells lie together in each, in declared order,
/// which is the order in which a pull reads and writes them.
pub struct Records {
    pub schema: Arc<Schema>,
    pub keys: Column<u64>,
    /// Slots of any number of integers that are not embedded.
    pub ints: Column<u64>,
    pub floats: Column<f32>,
    pub texts: Column<u8>,
    pub dense_ints: Column<u64>,
    pub dense_floats: Column<f32>,
    pub skipped: Skipped,
    pub origins: Origins,
    /// The size of the text they came from, to within a chunk.
    pub text_bytes: u64,
    /// Where the next pass begins.
    pub end: Bookmark,
    len: usize,
}

impl Records {
    /// Shuffles index records with 32 bits.
    pub const MAX_LEN: usize = u32::MAX as usize;

    /// Empty records that reuse the buffers of `old`, if given.
    pub(in crate::input) fn new(schema: Arc<Schema>, mut old: Option<Self>) -> Self {
        let widths = schema.widths();
        macro_rules! column {
            ($name:ident) => {
                Column::new(widths.$name, old.as_mut().map(|old| &mut old.$name))
            };
        }
        Self {
            schema,
            keys: column!(keys),
            ints: column!(ints),
            floats: column!(floats),
            texts: column!(texts),
            dense_ints: column!(dense_ints),
            dense_floats: column!(dense_floats),
            skipped: Skipped::default(),
            origins: Origins::default(),
            text_bytes: 0,
            end: Bookmark::default(),
            len: 0,
        }
    }

    /// One record per key, with no other slot.
    pub fn of_keys(keys: Buffer<u64>) -> Result<Self> {
        let schema = Schema::new(vec![Slot::keys("key")], SchemaOptions::default())?;
        let mut records = Self { len: keys.len(), ..Self::new(Arc::new(schema), None) };
        records.keys.values = keys;
        Ok(records)
    }

    /// `len` new records. `sources(n)` names two old ones: record `n` has the `replaced` slots of
    /// the second, and the other slots of the first.
    fn assemble<'a>(
        schema: &Arc<Schema>,
        len: usize,
        sources: impl Fn(usize) -> [(&'a Self, usize); 2],
        replaced: &[Place],
        cancel: &Cancel,
    ) -> Result<Self> {
        let mut new = Self { len, ..Self::new(Arc::clone(schema), None) };
        macro_rules! assemble {
            ($name:ident, $is_at:expr) => {
                let is_replaced = |cell| replaced.iter().any(|place| $is_at(place, cell));
                let choices: Vec<_> = (0..schema.widths().$name).map(is_replaced).collect();
                let cell_at = |record, cell: usize| {
                    let (records, record) = sources(record)[usize::from(choices[cell])];
                    records.$name.cell(record, cell)
                };
                new.$name.assemble(len, cell_at, cancel)?;
            };
        }
        assemble!(keys, |place, cell| place == &Place::Keys(cell));
        assemble!(ints, |place, cell| place == &Place::Ints(cell));
        assemble!(floats, |place, cell| place == &Place::Floats(cell));
        assemble!(texts, |_, _| false);
        assemble!(dense_ints, |place: &Place, cell| {
            matches!(place, Place::DenseInts(cells) if cells.contains(&cell))
        });
        assemble!(dense_floats, |place: &Place, cell| {
            matches!(place, Place::DenseFloats(cells) if cells.contains(&cell))
        });
        Ok(new)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(in crate::input) fn append(&mut self, chunk: &Chunk, records: Range<usize>) -> Result<()> {
        self.keys.append(&chunk.keys, records.clone())?;
        self.ints.append(&chunk.ints, records.clone())?;
        self.floats.append(&chunk.floats, records.clone())?;
        self.texts.append(&chunk.texts, records.clone())?;
        self.dense_ints.append(&chunk.dense_ints, records.clone())?;
        self.dense_floats.append(&chunk.dense_floats, records.clone())?;
        self.len += records.len();
        Ok(())
    }

    /// The embedded slots in which hardly any key of the first records occurs twice.
    pub fn nearly_unique_slots(&self) -> Vec<String> {
        let is_unique = |cell: usize, records: usize| {
            let mut keys =
                self.keys.gather(RecordIndices::range(0..records.min(self.len)), cell..cell + 1);
            let count = keys.len();
            keys.sort_unstable();
            keys.dedup();
            count >= 100 && 100 * keys.len() >= 98 * count
        };
        let names = self.schema.embedded_names().enumerate();
        // Real ids can look unique in a small sample, so that only spares most slots the large one.
        let unique = names.filter(|&(cell, _)| is_unique(cell, 512) && is_unique(cell, 1 << 16));
        unique.map(|(_, name)| name.to_owned()).collect()
    }
}
