//! Which cells one pull reads, and the shape of its output.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::cpu::OwnedBags;
use super::{BatchPlace, SparseFeatures};
use crate::error::{Result, require};
use crate::indices::RecordIndices;

/// What a pull takes from a batch.
#[derive(Clone, Copy)]
pub struct PullSpec<'a> {
    /// The table's number in its set.
    pub table: usize,
    /// Indices among that table's slots; `None` means all.
    pub slots: Option<&'a [u32]>,
    /// One output row for each slot of each record, record by record. Otherwise one for each key,
    /// unweighted, slot by slot.
    pub is_pooled: bool,
    /// Whether output rows start with show and click.
    pub has_counts: bool,
    /// Whether, in a table with eager vectors, a key without a vector reads its initial one.
    pub is_training: bool,
}

impl PullSpec<'_> {
    pub const ALL: Self =
        Self { table: 0, slots: None, is_pooled: true, has_counts: true, is_training: false };
}

/// What the pulls and pushes of one batch share, so that it is computed once.
#[derive(Default)]
pub struct BatchCache {
    /// The bags of all slots, if the CPU cannot read them in place.
    pub(super) bags: OnceLock<OwnedBags>,
    /// The number of keys in all slots, if it had to be counted record by record. 0 until then.
    key_count: AtomicUsize,
}

/// A checked [`PullSpec`] on a batch: its slots exist, and it has fewer than 2^32 cells and keys.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub features: SparseFeatures<'a>,
    pub records: RecordIndices<'a>,
    /// Its `slots` are `None` whenever they are all of them, in order.
    pub spec: PullSpec<'a>,
    /// `None` unless the records are one of a sweep's batches.
    pub place: Option<BatchPlace<'a>>,
    pub(super) cache: &'a BatchCache,
}

impl<'a> Lookup<'a> {
    /// `cache` must be used with no other records.
    pub fn new(
        features: SparseFeatures<'a>,
        records: RecordIndices<'a>,
        mut spec: PullSpec<'a>,
        cache: &'a BatchCache,
    ) -> Result<Self> {
        const LIMIT: usize = u32::MAX as usize;
        let width = features.rows.width;
        spec.slots = spec.slots.filter(|slots| !slots.iter().copied().eq(0..width as u32));
        let lookup = Self { features, records, spec, place: None, cache };
        require!(
            lookup.slots().all(|slot| slot < width),
            "the batch has only {width} embedded slots"
        );
        // The CPU gathers all slots of a batch, and a slot may be named more than once.
        let copies = lookup.slot_count().max(1);
        let all = Self { spec: PullSpec::ALL, ..lookup };
        let may_be_too_many = features.rows.values.len().saturating_mul(copies) >= LIMIT;
        require!(
            records.len().saturating_mul(width.max(copies)) < LIMIT
                && !(may_be_too_many && all.key_count().max(lookup.key_count()) >= LIMIT),
            "a batch must have fewer than {LIMIT} keys and bags; use a smaller batch size"
        );
        Ok(lookup)
    }

    /// Another pull on the same batch.
    pub fn with_spec<'b>(&self, spec: PullSpec<'b>) -> Result<Lookup<'b>>
    where
        'a: 'b,
    {
        Lookup::new(self.features, self.records, spec, self.cache).map(|it| it.at(self.place))
    }

    pub fn at(self, place: Option<BatchPlace<'a>>) -> Self {
        Self { place, ..self }
    }

    /// Fills the cache with what a pull or push would otherwise compute first.
    pub fn prepare(&self, is_on_cpu: bool) {
        if is_on_cpu {
            self.all_bags();
        } else {
            self.key_count();
        }
    }

    pub fn slot_count(&self) -> usize {
        self.spec.slots.map_or(self.features.rows.width, <[_]>::len)
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> + Clone + use<'a> {
        let slots = self.spec.slots;
        (0..self.slot_count()).map(move |at| slots.map_or(at, |slots| slots[at] as usize))
    }

    pub fn cell_count(&self) -> usize {
        self.records.len() * self.slot_count()
    }

    /// The number of keys in each cell, record by record.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.records
            .iter()
            .flat_map(move |record| self.slots().map(move |slot| self.length(record, slot)))
    }

    pub fn key_count(&self) -> usize {
        let rows = &self.features.rows;
        match (self.records, self.spec.slots) {
            _ if rows.offsets.is_none() => self.cell_count(),
            (RecordIndices::Range { start, end }, None) => rows.span(start..end).len(),
            (records, None) => match self.cache.key_count.load(Ordering::Relaxed) {
                0 => {
                    let count = rows.count_of(records);
                    self.cache.key_count.store(count, Ordering::Relaxed);
                    count
                }
                count => count,
            },
            _ => self.lengths().sum(),
        }
    }

    pub fn output_rows(&self) -> usize {
        if self.spec.is_pooled { self.cell_count() } else { self.key_count() }
    }

    pub fn has_weights(&self) -> bool {
        let mut weighted = self.features.weighted_slots.iter();
        self.spec.is_pooled && weighted.any(|it| self.slots().any(|slot| slot == it.slot))
    }

    /// The record, counted within the batch, and the slot that one output row is from.
    pub fn origin(&self, row: usize) -> Option<(usize, usize)> {
        if self.spec.is_pooled {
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

    /// The weight of largest magnitude among the keys of one output row; 1 if they have none.
    pub fn largest_weight(&self, row: usize) -> f32 {
        let SparseFeatures { weights, weighted_slots, .. } = self.features;
        let (at, slot) = self.origin(row).unwrap_or_default();
        let weighted = weighted_slots.iter().find(|it| self.spec.is_pooled && it.slot == slot);
        let weights = weighted.map_or(&[][..], |it| weights.cell(self.records.get(at), it.column));
        weights.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(1.0)
    }

    pub fn length(&self, record: usize, slot: usize) -> usize {
        self.features.rows.cell_span(record, slot).len()
    }
}
