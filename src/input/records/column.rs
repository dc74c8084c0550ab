//! One column of a whole pass: flat values, and how they divide into records and cells.

use std::ops::Range;

use bytemuck::Pod;

use super::chunk::ChunkColumn;
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;

/// How many values and cells [`Column::assemble`] buffers before it appends them.
const STAGING_LIMIT: usize = 1 << 15;

#[derive(Default)]
struct Bounds {
    /// Where each record's values begin, and the last one's end.
    records: Buffer<u64>,
    /// The same for each cell, but only the low 32 bits: no record or batch spans more.
    cells: Buffer<u32>,
}

/// Divides a column's values into `width` cells per record.
pub struct Shape {
    width: usize,
    /// `None` while every cell has exactly one value, as in most tabular data.
    bounds: Option<Bounds>,
}

impl Shape {
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn is_one_per_cell(&self) -> bool {
        self.bounds.is_none()
    }

    /// The range of values that consecutive records cover.
    #[inline]
    pub fn span(&self, records: Range<usize>) -> Range<usize> {
        match &self.bounds {
            None => records.start * self.width..records.end * self.width,
            Some(Bounds { records: starts, .. }) => {
                starts[records.start] as usize..starts[records.end] as usize
            }
        }
    }

    /// The range of values that adjacent cells of one record cover.
    #[inline]
    pub fn cells(&self, record: usize, cells: Range<usize>) -> Range<usize> {
        let first = record * self.width;
        let Some(bounds) = &self.bounds else { return first + cells.start..first + cells.end };
        let start = bounds.records[record];
        let locate = |cell: usize| {
            start as usize + bounds.cells[first + cell].wrapping_sub(start as u32) as usize
        };
        locate(cells.start)..locate(cells.end)
    }

    /// The cell offsets of consecutive records. Subtract the first from each, with wrap-around.
    pub fn offsets(&self, records: Range<usize>) -> Option<&[u32]> {
        let cells = records.start * self.width..=records.end * self.width;
        self.bounds.as_ref().map(|bounds| &bounds.cells[cells])
    }
}

pub struct Column<T> {
    pub values: Buffer<T>,
    pub shape: Shape,
}

impl<T: Pod> Column<T> {
    /// An empty column that reuses the allocation of `old`, if given.
    pub(super) fn new(width: usize, old: Option<&mut Self>) -> Self {
        let mut values = old.map(|old| std::mem::take(&mut old.values)).unwrap_or_default();
        values.clear();
        Self { values, shape: Shape { width, bounds: None } }
    }

    #[inline]
    pub fn cell(&self, record: usize, cell: usize) -> &[T] {
        &self.values[self.shape.cells(record, cell..cell + 1)]
    }

    /// A copy with only these cells of each of its `records` records.
    pub fn select(&self, records: usize, cells: &[usize], cancel: &Cancel) -> Result<Self> {
        let mut selected = Self::new(cells.len(), None);
        selected.assemble(records, |record, at| self.cell(record, cells[at]), cancel)?;
        Ok(selected)
    }

    /// Adds `records` records, each cell copied from wherever `cell_at(record, cell)` finds it.
    pub(super) fn assemble<'a>(
        &mut self,
        records: usize,
        cell_at: impl Fn(usize, usize) -> &'a [T],
        cancel: &Cancel,
    ) -> Result<()> {
        let mut staged = ChunkColumn { values: Vec::new(), ends: Vec::new() };
        let mut first = 0;
        let records = if self.shape.width == 0 { 0 } else { records };
        for record in 0..records {
            (0..self.shape.width).for_each(|cell| staged.push_cell(cell_at(record, cell)));
            if record + 1 == records || staged.values.len() + staged.ends.len() > STAGING_LIMIT {
                cancel.check()?;
                staged.drop_trivial_ends();
                self.append(&staged, 0..record + 1 - first)?;
                staged.truncate(0);
                first = record + 1;
            }
        }
        Ok(())
    }

    pub(super) fn append(&mut self, source: &ChunkColumn<T>, records: Range<usize>) -> Result<()> {
        let width = self.shape.width;
        let cells = records.start * width..records.end * width;
        let values = source.start(cells.start)..source.start(cells.end);
        let old_len = self.values.len();
        if self.shape.bounds.is_none() && !source.ends.is_empty() {
            let mut bounds = Bounds::default();
            fill(bounds.records.grow(old_len / width + 1)?, |record| (record * width) as u64);
            fill(bounds.cells.grow(old_len + 1)?, |cell| cell as u32);
            self.shape.bounds = Some(bounds);
        }
        if let Some(bounds) = &mut self.shape.bounds {
            let after = |count| old_len + source.start(cells.start + count) - values.start;
            fill(bounds.records.grow(records.len())?, |record| after((record + 1) * width) as u64);
            fill(bounds.cells.grow(cells.len())?, |cell| after(cell + 1) as u32);
        }
        self.values.extend_from_slice(&source.values[values])
    }

    /// Concatenates the given cells of each selected record.
    pub fn gather(&self, records: RecordIndices<'_>, cells: Range<usize>) -> Vec<T> {
        let values = &*self.values;
        let mut gathered = Vec::with_capacity(records.len() * cells.len());
        for record in records.iter() {
            match &values[self.shape.cells(record, cells.clone())] {
                [value] => gathered.push(*value),
                several => gathered.extend_from_slice(several),
            }
        }
        gathered
    }

    /// The offsets of the records in the result of [`Self::gather`].
    pub fn gather_offsets(&self, records: RecordIndices<'_>, cell: usize) -> Vec<i64> {
        let ends = records.iter().scan(0, |end, record| {
            *end += self.shape.cells(record, cell..cell + 1).len() as i64;
            Some(*end)
        });
        std::iter::once(0).chain(ends).collect()
    }
}

fn fill<T>(target: &mut [T], value: impl Fn(usize) -> T) {
    for (index, element) in target.iter_mut().enumerate() {
        *element = value(index);
    }
}
