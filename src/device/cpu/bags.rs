//! The row numbers of some records, laid out as a pull wants them.

use std::ops::Range;
use std::sync::OnceLock;

use crate::device::{Lookup, PassData};
use crate::input::Selection;
use crate::simd::{BURST, Intent, burst_ahead, prefetch_span};
use crate::table::Bags;

/// A batch's bags, if they do not lie together in the pass: gathered once for its whole step.
#[derive(Default)]
pub struct Gathered(OnceLock<OwnedBags>);

impl<'a> Lookup<'a> {
    /// Does now the gathering that a pull on the CPU would otherwise start with.
    pub fn prepare_for_cpu(&self) {
        self.all_bags();
    }

    /// Lets `change` give the batch's keys other numbers, which all its later lookups then have.
    pub fn renumber<R>(&self, change: impl FnOnce(&mut [u32]) -> R) -> R {
        let mut bags = OwnedBags::gather(self.data, self.records.len(), |at| self.records.get(at));
        let outcome = change(&mut bags.rows);
        self.gathered.0.get_or_init(|| bags);
        outcome
    }

    pub(super) fn bags(&self) -> PickedBags<'a> {
        let (mut all, width) = (self.all_bags(), self.data.records.keys.shape.width());
        all.weights = all.weights.filter(|_| self.has_weights());
        let slots = || self.slots().collect::<Vec<_>>();
        match (self.pick.is_pooled, self.pick.slots) {
            (true, None) => PickedBags::All(all),
            (true, Some(_)) => PickedBags::Some(OwnedBags::of_slots(all, width, &slots())),
            (false, _) => PickedBags::Some(OwnedBags::of_keys(all, width, &slots())),
        }
    }

    fn all_bags(&self) -> Bags<'a> {
        match (self.gathered.0.get(), self.records) {
            (None, Selection::Run(run)) if self.data.records.schema.weighted().is_empty() => {
                self.data.run_of_bags(run.clone())
            }
            (_, records) => {
                let gather = || OwnedBags::gather(self.data, records.len(), |at| records.get(at));
                self.gathered.0.get_or_init(gather).view()
            }
        }
    }
}

#[derive(Default)]
pub(super) struct OwnedBags {
    rows: Vec<u32>,
    offsets: Option<Vec<u32>>,
    weights: Option<Vec<f32>>,
    /// Each bag's cell, counted record by record. `None` if bag `n` is cell `n`.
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

impl<'a> PassData<'a> {
    /// Neighbouring records' bags, as they lie, and so without their weights.
    fn run_of_bags(self, records: Range<usize>) -> Bags<'a> {
        let shape = &self.records.keys.shape;
        let rows = &self.numbers[shape.span(records.clone())];
        Bags { rows, offsets: shape.offsets(records), weights: None }
    }
}

impl OwnedBags {
    /// Every embedded slot of `len` records.
    fn gather(pass: PassData<'_>, len: usize, record_at: impl Fn(usize) -> usize) -> Self {
        let (records, shape) = (&pass.records, &pass.records.keys.shape);
        if shape.is_one_per_cell() && shape.width() == 1 && records.schema.weighted().is_empty() {
            let rows = (0..len).map(|position| pass.numbers[record_at(position)]).collect();
            return Self { rows, ..Self::default() };
        }
        let record_bags = |position| pass.run_of_bags(record_at(position)..record_at(position) + 1);
        let mut bags = Self::new(!shape.is_one_per_cell(), len * shape.width());
        let (pairs, mut weights) = (records.schema.weighted(), Vec::new());
        for position in 0..len {
            if position % BURST == 0 {
                for Bags { rows, offsets, .. } in
                    burst_ahead(position, BURST, BURST, len).map(record_bags)
                {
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
    fn of_slots(all: Bags<'_>, width: usize, slots: &[usize]) -> Self {
        let records = all.len().checked_div(width).unwrap_or(0);
        let mut chosen = Self::new(all.offsets.is_some(), records * slots.len());
        chosen.weights = all.weights.map(|_| Vec::new());
        for first in (0..records).map(|record| record * width) {
            for bag in slots.iter().map(|&slot| first + slot) {
                chosen.append(all.slice(bag..bag + 1));
            }
        }
        chosen
    }

    /// As [`Self::of_slots`], but slot by slot, and with each key as a bag of its own.
    fn of_keys(all: Bags<'_>, width: usize, slots: &[usize]) -> Self {
        let (mut rows, mut cells) = (Vec::new(), Vec::new());
        for (position, &slot) in slots.iter().enumerate() {
            for (record, bag) in (slot..all.len()).step_by(width).enumerate() {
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
