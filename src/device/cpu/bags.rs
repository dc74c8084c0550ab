//! Lays a batch's row numbers out as bags: one for each output row of a pull.

use std::ops::Range;

use crate::device::{Lookup, SparseFeatures};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::simd::{BURST, Intent, burst_ahead, prefetch_span};
use crate::table::{Bags, DisjointSlots, PassRows, PinId, SlotRows};

impl<'a> Lookup<'a> {
    /// Lets `change` give the batch's keys other numbers, which all its later lookups then have.
    pub fn renumber<R>(&self, change: impl FnOnce(&mut [u32]) -> R) -> R {
        let mut bags = OwnedBags::gather(&self.features, self.records);
        bags.pin = None;
        let outcome = change(&mut bags.rows);
        self.cache.bags.get_or_init(|| bags);
        outcome
    }

    /// The pin that its bags' row numbers are from, if any. Ask after [`Self::bags`], which may fill
    /// the cache.
    pub(super) fn pin_id(&self) -> Option<PinId> {
        let pin = self.features.pin_id();
        pin.filter(|_| self.cache.bags.get().is_none_or(|cached| cached.pin == pin))
    }

    /// All its slots, as [`PassRows::pull_by_slot`] takes them.
    #[allow(unsafe_code)]
    pub(crate) fn pull_by_slot<'b>(
        &self,
        rows: &'b mut PassRows,
        slots: &'b mut Vec<SlotRows>,
    ) -> Result<Option<DisjointSlots<'b>>> {
        let bags = self.all_bags();
        rows.check_pin(self.pin_id())?;
        // SAFETY: their pin has been checked.
        Ok(unsafe { rows.pull_by_slot(bags, self.features.slot_ids, slots) })
    }

    pub(super) fn bags(&self) -> LookupBags<'a> {
        let mut all = self.all_bags();
        all.weights = all.weights.filter(|_| self.has_weights());
        let width = self.features.rows.width;
        let slots = || self.slots().collect::<Vec<_>>();
        match (self.spec.is_pooled, self.spec.slots) {
            (true, None) => LookupBags::Borrowed(all),
            (true, Some(_)) => LookupBags::Owned(OwnedBags::of_slots(all, width, &slots())),
            (false, _) => LookupBags::Owned(OwnedBags::of_keys(all, width, &slots())),
        }
    }

    /// One for each slot of each record. Consecutive records without weights are read in place.
    pub(in crate::device) fn all_bags(&self) -> Bags<'a> {
        match (self.cache.bags.get(), self.records) {
            (None, RecordIndices::Range { start, end })
                if self.features.weighted_slots.is_empty() =>
            {
                unweighted_bags(&self.features, start..end)
            }
            (_, records) => {
                self.cache.bags.get_or_init(|| OwnedBags::gather(&self.features, records)).view()
            }
        }
    }
}

#[derive(Default)]
pub struct OwnedBags {
    /// Set only on the bags of all slots, which are what is cached.
    pin: Option<PinId>,
    rows: Vec<u32>,
    offsets: Option<Vec<u32>>,
    weights: Option<Vec<f32>>,
    /// Each bag's cell, counted record by record. `None` if bag `n` is cell `n`.
    cells: Option<Vec<u32>>,
}

pub(super) enum LookupBags<'a> {
    Borrowed(Bags<'a>),
    Owned(OwnedBags),
}

impl LookupBags<'_> {
    pub fn view(&self) -> Bags<'_> {
        match self {
            Self::Borrowed(bags) => *bags,
            Self::Owned(bags) => bags.view(),
        }
    }

    pub fn cells(&self) -> Option<&[u32]> {
        match self {
            Self::Borrowed(_) => None,
            Self::Owned(bags) => bags.cells.as_deref(),
        }
    }
}

#[inline]
fn unweighted_bags<'a>(features: &SparseFeatures<'a>, records: Range<usize>) -> Bags<'a> {
    let rows = &features.rows.values[features.rows.span(records.clone())];
    Bags { rows, offsets: features.rows.offsets_of(records), weights: None }
}

/// Prefetches for the records after `position`. Offsets are a burst ahead of the row numbers,
/// whose addresses depend on them.
#[inline]
fn prefetch_records(features: &SparseFeatures<'_>, records: RecordIndices<'_>, position: usize) {
    let prefetch =
        |values: &[u32]| prefetch_span(Intent::Read, values.as_ptr(), size_of_val(values));
    let ahead = |distance| {
        let positions = burst_ahead(position, BURST, distance, records.len());
        positions.map(|at| records.get(at)).map(|record| record..record + 1)
    };
    if features.rows.offsets.is_some() {
        ahead(2 * BURST).filter_map(|record| features.rows.offsets_of(record)).for_each(prefetch);
    }
    ahead(BURST).for_each(|record| prefetch(unweighted_bags(features, record).rows));
}

impl OwnedBags {
    /// Every slot of these records.
    fn gather(features: &SparseFeatures<'_>, records: RecordIndices<'_>) -> Self {
        let SparseFeatures { rows, weighted_slots, .. } = *features;
        if rows.offsets.is_none() && rows.width == 1 && weighted_slots.is_empty() {
            let rows = records.iter().map(|record| rows.values[record]).collect();
            return Self { pin: features.pin_id(), rows, ..Self::default() };
        }
        let mut bags = Self::new(rows.offsets.is_some(), records.len() * rows.width);
        let mut weights = Vec::new();
        for (position, record) in records.iter().enumerate() {
            if position % BURST == 0 {
                prefetch_records(features, records, position);
            }
            let first = bags.rows.len();
            let of_record = unweighted_bags(features, record..record + 1);
            bags.append(of_record);
            for weighted in weighted_slots {
                weights.resize(bags.rows.len(), 1.0);
                let given = features.weights.cell(record, weighted.column);
                let start = first + of_record.start(weighted.slot);
                weights[start..][..given.len()].copy_from_slice(given);
            }
        }
        Self {
            pin: features.pin_id(),
            weights: (!weighted_slots.is_empty()).then_some(weights),
            ..bags
        }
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
        let mut rows = Vec::new();
        let mut cells = Vec::new();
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

    fn view(&self) -> Bags<'_> {
        Bags {
            rows: &self.rows,
            offsets: self.offsets.as_deref(),
            weights: self.weights.as_deref(),
        }
    }
}
