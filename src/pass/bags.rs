//! The row numbers of some records, laid out as a pull wants them.

use std::ops::Range;

use super::Pass;
use crate::simd::{BURST, Intent, burst_ahead, prefetch_span};
use crate::table::Bags;

/// What a pull takes from a batch.
#[derive(Clone, Copy)]
pub struct Pick<'a> {
    /// Numbers of embedded slots; `None` means all.
    pub slots: Option<&'a [u32]>,
    /// One row for each slot of each record, record by record. Otherwise one for each key,
    /// unweighted, slot by slot.
    pub is_pooled: bool,
    /// Whether rows start with show and click.
    pub has_counts: bool,
}

impl Pick<'_> {
    pub const ALL: Self = Self { slots: None, is_pooled: true, has_counts: true };
}

#[derive(Default)]
pub(super) struct OwnedBags {
    rows: Vec<u32>,
    offsets: Option<Vec<u32>>,
    weights: Option<Vec<f32>>,
    /// As in [`crate::device::Push`].
    cells: Option<Vec<u32>>,
}

pub(super) enum PickedBags<'a> {
    All(Bags<'a>),
    Some(OwnedBags),
}

impl PickedBags<'_> {
    pub fn view(&self) -> Bags<'_> {
        match self {
            Self::All(bags) => *bags,
            Self::Some(bags) => bags.view(),
        }
    }

    pub fn cells(&self) -> Option<&[u32]> {
        match self {
            Self::All(_) => None,
            Self::Some(bags) => bags.cells.as_deref(),
        }
    }
}

impl Pass {
    /// Neighbouring records' bags, as they lie, and so without their weights.
    pub(super) fn run_of_bags(&self, records: Range<usize>) -> Bags<'_> {
        let shape = &self.records.keys.shape;
        let rows = &self.numbers[shape.span(records.clone())];
        Bags { rows, offsets: shape.offsets(records), weights: None }
    }
}

impl OwnedBags {
    /// Every embedded slot of `len` records.
    pub fn gather(pass: &Pass, len: usize, record_at: impl Fn(usize) -> usize) -> Self {
        let (records, shape) = (&pass.records, &pass.records.keys.shape);
        let record_bags = |position| pass.run_of_bags(record_at(position)..record_at(position) + 1);
        let mut bags = Self::new(!shape.is_one_per_cell(), len * shape.width());
        let (pairs, mut weights) = (records.schema.weighted(), Vec::new());
        for position in 0..len {
            if position % BURST == 0 {
                for Bags { rows, offsets, .. } in burst_ahead(position, 1, len).map(record_bags) {
                    for values in std::iter::once(rows).chain(offsets) {
                        prefetch_span(Intent::Read, values.as_ptr(), size_of_val(values));
                    }
                }
            }
            let (own, first) = (record_bags(position), bags.rows.len());
            bags.append(own);
            for pair in pairs {
                weights.resize(bags.rows.len(), 1.0);
                let given = records.floats.cell(record_at(position), pair.floats);
                weights[first + own.start(pair.keys)..][..given.len()].copy_from_slice(given);
            }
        }
        Self { weights: (!pairs.is_empty()).then_some(weights), ..bags }
    }

    /// Some slots of records that have `width` bags each.
    pub fn of_slots(all: Bags<'_>, width: usize, slots: &[u32]) -> Self {
        let records = all.len().checked_div(width).unwrap_or(0);
        let mut chosen = Self::new(all.offsets.is_some(), records * slots.len());
        chosen.weights = all.weights.map(|_| Vec::new());
        for first in (0..records).map(|record| record * width) {
            for bag in slots.iter().map(|&slot| first + slot as usize) {
                chosen.append(all.slice(bag..bag + 1));
            }
        }
        chosen
    }

    /// As [`Self::of_slots`], but slot by slot, and with each key as a bag of its own.
    pub fn of_keys(all: Bags<'_>, width: usize, slots: &[u32]) -> Self {
        let (mut rows, mut cells) = (Vec::new(), Vec::new());
        for (position, &slot) in slots.iter().enumerate() {
            for (record, bag) in (slot as usize..all.len()).step_by(width).enumerate() {
                rows.extend(all.slice(bag..bag + 1).rows);
                cells.resize(rows.len(), (record * slots.len() + position) as u32);
            }
        }
        Self { rows, cells: Some(cells), ..Self::default() }
    }

    fn new(has_offsets: bool, bags: usize) -> Self {
        let offsets = has_offsets.then(|| vec![0]);
        Self { rows: Vec::with_capacity(bags), offsets, ..Self::default() }
    }

    #[inline]
    fn append(&mut self, bags: Bags<'_>) {
        if let Some(offsets) = &mut self.offsets {
            let start = self.rows.len();
            offsets.extend((1..=bags.len()).map(|bag| (start + bags.start(bag)) as u32));
        }
        if let (Some(weights), Some(more)) = (&mut self.weights, bags.weights) {
            weights.extend_from_slice(more);
        }
        match bags.rows {
            [row] => self.rows.push(*row),
            rows => self.rows.extend_from_slice(rows),
        }
    }

    pub fn view(&self) -> Bags<'_> {
        Bags {
            rows: &self.rows,
            offsets: self.offsets.as_deref(),
            weights: self.weights.as_deref(),
        }
    }
}
