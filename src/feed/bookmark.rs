//! A place in a list of files, from which a later run can go on.

use std::ops::Range;

use bytemuck::Pod;
use xxhash_rust::xxh3::Xxh3Default;

use super::chunk::{Cells, Chunk};
use super::schema::Widths;

#[derive(Clone, Copy, Debug, Default)]
pub struct Bookmark {
    /// It lies after this many whole files, and that many records of the next.
    pub files: usize,
    pub records: u64,
    /// Of those records, and not of their text, so the rest of the file may be mended or extended.
    pub digest: u64,
}

/// For each kind of column, the hash of its values and of its cells' lengths. Saved runs have its
/// result, so it must never change.
#[derive(Clone, Default)]
pub(super) struct RecordsDigest([[Xxh3Default; 2]; 6]);

impl RecordsDigest {
    pub fn add(&mut self, chunk: &Chunk, widths: Widths, records: &Range<usize>) {
        let [keys, ints, floats, texts, dense_ints, dense_floats] = &mut self.0;
        let cells = |width: usize| records.start * width..records.end * width;
        add_cells(keys, &chunk.keys, cells(widths.keys));
        add_cells(ints, &chunk.ints, cells(widths.ints));
        add_cells(floats, &chunk.floats, cells(widths.floats));
        add_cells(texts, &chunk.texts, cells(widths.texts));
        add_cells(dense_ints, &chunk.dense_ints, cells(widths.dense_ints));
        add_cells(dense_floats, &chunk.dense_floats, cells(widths.dense_floats));
    }

    pub fn finish(&self) -> u64 {
        let mut all = Xxh3Default::new();
        self.0.iter().flatten().for_each(|part| all.update(&part.digest().to_le_bytes()));
        all.digest()
    }
}

fn add_cells<T: Pod>(
    [values, lengths]: &mut [Xxh3Default; 2],
    column: &Cells<T>,
    cells: Range<usize>,
) {
    let span = column.start(cells.start)..column.start(cells.end);
    values.update(bytemuck::cast_slice(&column.values[span]));
    let low_bytes: Vec<u8> = match column.ends.is_empty() {
        true => vec![1; cells.len()],
        false => cells.map(|cell| column.span(cell).len() as u8).collect(),
    };
    lengths.update(&low_bytes);
}
