//! A place in a list of files, from which a later run can go on.

use std::ops::Range;

use bytemuck::Pod;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::chunk::{Cells, Chunk};
use super::schema::Widths;
use crate::random::mix;

#[derive(Clone, Copy, Debug, Default)]
pub struct Bookmark {
    /// It lies after this many whole files, and that many records of the next.
    pub files: usize,
    pub records: u64,
    /// Of those records, and not of their text, so the rest of the file may be mended or extended.
    pub digest: u64,
}

/// The sum of the records' hashes, each seeded by its number in the file, so that any rank can add
/// any of them. Saved runs have the result, so it must never change.
pub(super) fn digest(chunk: &Chunk, widths: Widths, records: Range<usize>, first: u64) -> u64 {
    records.zip(first..).fold(0, |sum, (record, number)| {
        let hash = add(number, &chunk.keys, widths.keys, record);
        let hash = add(hash, &chunk.ints, widths.ints, record);
        let hash = add(hash, &chunk.floats, widths.floats, record);
        let hash = add(hash, &chunk.texts, widths.texts, record);
        let hash = add(hash, &chunk.dense_ints, widths.dense_ints, record);
        sum.wrapping_add(add(hash, &chunk.dense_floats, widths.dense_floats, record))
    })
}

#[inline]
fn add<T: Pod>(mut hash: u64, column: &Cells<T>, width: usize, record: usize) -> u64 {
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
