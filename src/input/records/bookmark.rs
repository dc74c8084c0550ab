//! A position in a list of files, from which a later run can resume.

use std::ops::Range;

use bytemuck::Pod;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::chunk::{Chunk, ChunkColumn};
use super::schema::Widths;
use crate::random::mix;

#[derive(Clone, Copy, Debug, Default)]
pub struct Bookmark {
    /// The number of files that have been read to their end.
    pub files: usize,
    /// The number of records that have been read from the next file.
    pub records: u64,
    /// A hash of those records, not of their text, so the rest of the file may be fixed or
    /// extended.
    pub digest: u64,
}

/// The sum of the records' hashes, each seeded by its index in the file, so that ranks can sum
/// their parts in any order. Checkpoints store the result, so it must never change.
pub fn digest(chunk: &Chunk, widths: Widths, records: Range<usize>, first: u64) -> u64 {
    records.zip(first..).fold(0, |sum, (record, number)| {
        let hash = hash_cells(number, &chunk.keys, widths.keys, record);
        let hash = hash_cells(hash, &chunk.ints, widths.ints, record);
        let hash = hash_cells(hash, &chunk.floats, widths.floats, record);
        let hash = hash_cells(hash, &chunk.texts, widths.texts, record);
        let hash = hash_cells(hash, &chunk.dense_ints, widths.dense_ints, record);
        sum.wrapping_add(hash_cells(hash, &chunk.dense_floats, widths.dense_floats, record))
    })
}

#[inline]
fn hash_cells<T: Pod>(mut hash: u64, column: &ChunkColumn<T>, width: usize, record: usize) -> u64 {
    let first = record * width;
    for cell in 0..if column.ends.is_empty() { 0 } else { width } {
        let len = column.span(first + cell).len() as u64;
        hash = if len == 1 { hash } else { mix(hash ^ ((cell as u64) << 32 | len)) };
    }
    match &column.values[column.start(first)..column.start(first + width)] {
        [] => hash,
        values => xxh3_64_with_seed(bytemuck::cast_slice(values), hash),
    }
}
