//! A batch taken slot by slot: each slot's distinct rows are read once, and updated once.
//!
//! A slot is a ready-made group of a push, unless it shares a row with another. So nothing needs
//! sorting into groups, and a model can work on the copies, with no array of all its cells.

use std::ops::Range;

use super::gather::Bags;
use super::numbering::DistinctRows;
use super::reduce::{ReduceScratch, RowSums, Totals};
use super::specialize::RowKernel;
use super::update::{self, Step};
use crate::error::Result;
use crate::simd::{Intent, Kernel, Lanes, ROW_BURST};
use crate::table::Layout;
use crate::table::access::{ReadToken, WriteToken};

/// The cells that are handed to their slots at a time.
const TILE: usize = 4096;

/// One slot of a batch. Its memory is reused from batch to batch.
#[derive(Default)]
pub struct SlotRows {
    /// Distinct. An index into these is a *place*.
    rows: Vec<u32>,
    /// For each of them, embed_w and the vector.
    pulled: Vec<f32>,
    /// For each occurrence, record by record.
    places: Vec<u32>,
    /// Where each record's occurrences begin, and the last one's end. Empty if each has one.
    offsets: Vec<u32>,
    /// For each occurrence, or empty.
    weights: Vec<f32>,
    id: u32,
    /// The rows that have never been pushed, and whether any other was last pushed in another slot.
    new_rows: Vec<u32>,
    has_foreign_rows: bool,
}

impl SlotRows {
    /// Its cells, with places for row numbers.
    #[inline(always)]
    pub fn bags(&self) -> Bags<'_> {
        Bags {
            rows: &self.places,
            offsets: Some(&*self.offsets).filter(|it| !it.is_empty()),
            weights: Some(&*self.weights).filter(|it| !it.is_empty()),
        }
    }

    /// For each place, embed_w and the vector.
    #[inline(always)]
    pub fn pulled(&self) -> &[f32] {
        &self.pulled
    }

    /// Gives each slot its cells of the bags, which are record by record.
    pub(in crate::table) fn distribute(slots: &mut [Self], bags: Bags<'_>, ids: &[u32]) {
        let width = slots.len();
        let are_single = bags.offsets.is_none() && bags.weights.is_none();
        for (slot, &id) in slots.iter_mut().zip(ids) {
            slot.id = id;
            slot.places.clear();
            slot.weights.clear();
            slot.offsets.clear();
            slot.offsets.extend((!are_single).then_some(0));
        }
        // A few records at a time, which stay in the cache for all slots.
        let size = (TILE / width).max(16) * width;
        for first in (0..bags.len()).step_by(size) {
            let tile = bags.slice(first..bags.len().min(first + size));
            for (number, slot) in slots.iter_mut().enumerate() {
                if are_single {
                    slot.places.extend(tile.rows.chunks_exact(width).map(|record| record[number]));
                } else {
                    let cells = (number..tile.len()).step_by(width);
                    slot.copy_cells(tile, cells.map(|cell| tile.start(cell)..tile.start(cell + 1)));
                }
            }
        }
    }

    /// Comes after [`Self::distribute`].
    pub(in crate::table) fn pull(&mut self, token: ReadToken<'_>) {
        if self.weights.iter().all(|&weight| weight == 1.0) {
            self.weights.clear();
        }
        if self.offsets.iter().zip(0..).all(|(&offset, single)| offset == single) {
            self.offsets.clear();
        }
        ReduceScratch::with(|ReduceScratch { distinct, .. }| {
            token.table().simd().run(Renumber { places: &mut self.places, distinct });
            distinct.rows().clone_into(&mut self.rows);
        });
        let table = token.table();
        table.layout.run(table.simd(), CopyRows { token, slot: self });
    }

    fn copy_cells(&mut self, bags: Bags<'_>, cells: impl Iterator<Item = Range<usize>>) {
        for positions in cells {
            match &bags.rows[positions.clone()] {
                [row] => self.places.push(*row),
                rows => self.places.extend_from_slice(rows),
            }
            if let Some(weights) = bags.weights {
                self.weights.extend(positions.map(|position| weights[position]));
            }
            self.offsets.push(self.places.len() as u32);
        }
    }

    /// Whether no row is in two of the slots.
    pub(in crate::table) fn are_disjoint(slots: &[Self]) -> bool {
        // A row names only one slot, so while all name their own, only the new ones need a look.
        let mut ids: Vec<_> = slots.iter().map(|slot| slot.id).collect();
        ids.sort_unstable();
        let are_marked = ids.windows(2).all(|pair| pair[0] != pair[1])
            && slots.iter().all(|slot| !slot.has_foreign_rows);
        let lists = slots.iter().map(|slot| if are_marked { &slot.new_rows } else { &slot.rows });
        let count = lists.clone().map(Vec::len).sum();
        ReduceScratch::with(|ReduceScratch { distinct, .. }| {
            distinct.refill(count, |numbering| {
                lists.for_each(|rows| rows.iter().for_each(|&row| _ = numbering.number(row)));
            });
            distinct.rows().len() == count
        })
    }

    /// `add_up` is given a sum of nothing for each place.
    pub(in crate::table) fn update(
        &self,
        token: WriteToken<'_>,
        step: Step,
        add_up: impl FnOnce(RowSums<'_>),
    ) -> Result<()> {
        let width = token.table().layout().width();
        ReduceScratch::with(|scratch| {
            let RowSums { sums, vectors } = scratch.sums.zeroed(self.rows.len(), width, self.id);
            add_up(RowSums { sums, vectors });
            update::apply(token, Totals { rows: &self.rows, sums, vectors, uncounted: &[] }, step)
        })
    }
}

/// Turns row numbers into places.
struct Renumber<'a> {
    places: &'a mut [u32],
    distinct: &'a mut DistinctRows,
}

impl Kernel for Renumber<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { places, distinct } = self;
        distinct.refill(
            places.len(),
            #[inline(always)]
            |numbering| places.iter_mut().for_each(|place| *place = numbering.number(*place)),
        );
    }
}

/// Copies the weights of a slot's rows, and notes where those were last pushed.
struct CopyRows<'a> {
    token: ReadToken<'a>,
    slot: &'a mut SlotRows,
}

impl RowKernel for CopyRows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self, layout: Layout) {
        let SlotRows { rows: numbers, pulled, id, new_rows, has_foreign_rows, .. } = self.slot;
        let (rows, width, id) = (self.token.rows_with(layout), layout.width(), *id);
        pulled.resize(numbers.len() * (1 + width), 0.0);
        new_rows.resize(numbers.len(), 0);
        let (numbers, new) = (&numbers[..], &mut new_rows[..]);
        let (mut new_count, mut is_any_foreign) = (0, false);
        for (place, (&row, out)) in
            numbers.iter().zip(pulled.chunks_exact_mut(1 + width)).enumerate()
        {
            if place % ROW_BURST == 0 {
                rows.prefetch_ahead(Intent::Read, place, numbers, layout.weight_words());
            }
            let (head, vector) = (rows.head(row), rows.vector(row));
            out[0] = head.embed_w;
            V::for_spans(
                width,
                #[inline(always)]
                |span| layout.load_weights::<V>(vector, span.clone()).store(&mut out[1..][span]),
            );
            is_any_foreign |= head.exists() & (head.slot != id);
            new[new_count] = row;
            new_count += usize::from(!head.exists());
        }
        new_rows.truncate(new_count);
        *has_foreign_rows = is_any_foreign;
    }
}
