//! Which cells of a pass a pull takes. A cell is one slot of one record.

use super::Gathered;
use crate::error::{Result, require};
use crate::input::{Records, Selection};

#[derive(Clone, Copy)]
pub struct PassData<'a> {
    pub records: &'a Records,
    /// The table's row for each of their keys.
    pub numbers: &'a [u32],
}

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

/// Its slots exist, and it has fewer than 2^32 cells and keys.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub data: PassData<'a>,
    pub records: &'a Selection<'a>,
    /// Its `slots` are `None` whenever they are all of them, in order.
    pub pick: Pick<'a>,
    pub(super) gathered: &'a Gathered,
}

impl<'a> Lookup<'a> {
    /// `gathered` must be used with no other records.
    pub fn new(
        data: PassData<'a>,
        records: &'a Selection<'a>,
        mut pick: Pick<'a>,
        gathered: &'a Gathered,
    ) -> Result<Self> {
        let width = data.records.keys.shape.width();
        pick.slots = pick.slots.filter(|slots| !slots.iter().copied().eq(0..width as u32));
        let lookup = Self { data, records, pick, gathered };
        require!(
            lookup.slots().all(|slot| slot < width),
            "the batch has only {width} embedded slots"
        );
        // The CPU gathers all slots of a batch, and a slot may be named more than once.
        let (most, copies) = (u32::MAX as usize, lookup.slot_count().max(1));
        let all = Self { pick: Pick::ALL, ..lookup };
        let may_be_too_many = data.numbers.len().saturating_mul(copies) >= most;
        require!(
            records.len().saturating_mul(width.max(copies)) < most
                && !(may_be_too_many && all.keys().max(lookup.keys()) >= most),
            "a batch must have fewer than {most} keys and bags; use a smaller batch size"
        );
        Ok(lookup)
    }

    pub fn slot_count(&self) -> usize {
        self.pick.slots.map_or(self.data.records.keys.shape.width(), <[_]>::len)
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> + Clone + use<'a> {
        let slots = self.pick.slots;
        (0..self.slot_count()).map(move |at| slots.map_or(at, |slots| slots[at] as usize))
    }

    pub fn cells(&self) -> usize {
        self.records.len() * self.slot_count()
    }

    /// The number of keys in each cell, record by record.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.records
            .iter()
            .flat_map(move |record| self.slots().map(move |slot| self.length(record, slot)))
    }

    pub fn keys(&self) -> usize {
        let shape = &self.data.records.keys.shape;
        match (self.records, self.pick.slots) {
            _ if shape.is_one_per_cell() => self.cells(),
            (Selection::Run(run), None) => shape.span(run.clone()).len(),
            (records, None) => {
                records.iter().map(|record| shape.span(record..record + 1).len()).sum()
            }
            _ => self.lengths().sum(),
        }
    }

    /// The rows that the pull gives.
    pub fn rows(&self) -> usize {
        if self.pick.is_pooled { self.cells() } else { self.keys() }
    }

    pub fn has_weights(&self) -> bool {
        let mut pairs = self.data.records.schema.weighted().iter();
        self.pick.is_pooled && pairs.any(|pair| self.slots().any(|slot| slot == pair.keys))
    }

    /// The record, counted within the batch, and the slot that one row of the pull is from.
    pub fn origin(&self, row: usize) -> Option<(usize, usize)> {
        if self.pick.is_pooled {
            return Some((row / self.slot_count(), self.slots().nth(row % self.slot_count())?));
        }
        let mut end = 0;
        let mut cells =
            self.slots().flat_map(|slot| (0..self.records.len()).map(move |at| (at, slot)));
        cells.find(|&(at, slot)| {
            end += self.length(self.records.get(at), slot);
            end > row
        })
    }

    /// Of the keys in one row of the pull, by magnitude; 1 if they have none.
    pub fn largest_weight(&self, row: usize) -> f32 {
        let (records, (at, slot)) = (self.data.records, self.origin(row).unwrap_or_default());
        let mut pairs = records.schema.weighted().iter().filter(|_| self.pick.is_pooled);
        let pair = pairs.find(|pair| pair.keys == slot);
        let weights =
            pair.map_or(&[][..], |pair| records.floats.cell(self.records.get(at), pair.floats));
        weights.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(1.0)
    }

    fn length(&self, record: usize, slot: usize) -> usize {
        self.data.records.keys.shape.cells(record, slot..slot + 1).len()
    }
}
