//! Batches: views of some records of the open pass.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use super::Pass;
use crate::error::{Error, Result, require};
use crate::feed::Selection;
use crate::simd::{BURST, Intent, burst_ahead, prefetch_span};
use crate::table::Bags;

pub(super) fn pass_has_ended() -> Error {
    Error::state("the pass that this batch belongs to has ended")
}

/// The batches of one sweep over a pass. The last may be short.
pub struct Batches {
    pub(super) pass: Weak<Pass>,
    pub(super) order: Option<Arc<Vec<u32>>>,
    pub(super) left: Range<usize>,
    pub(super) size: usize,
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        if self.left.is_empty() {
            return None;
        }
        if self.pass.strong_count() == 0 {
            return Some(Err(pass_has_ended()));
        }
        let positions = self.left.start..self.left.start + self.size.min(self.left.len());
        self.left.start = positions.end;
        let (pass, order) = (self.pass.clone(), self.order.clone());
        Some(Ok(Batch { pass, order, positions, shuffled: OnceLock::new() }))
    }
}

pub struct Batch {
    pub(super) pass: Weak<Pass>,
    order: Option<Arc<Vec<u32>>>,
    positions: Range<usize>,
    /// A shuffled batch's bags, gathered once for both its pull and its push.
    shuffled: OnceLock<OwnedBags>,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    pub fn pass(&self) -> Result<Arc<Pass>> {
        self.pass.upgrade().ok_or_else(pass_has_ended)
    }

    pub fn records(&self) -> Selection<'_> {
        match &self.order {
            None => Selection::Run(self.positions.clone()),
            Some(order) => Selection::Listed(&order[self.positions.clone()]),
        }
    }

    /// Calls `body` with the bags of the given embedded slots, or of all.
    pub(super) fn with_bags<R>(
        &self,
        pass: &Pass,
        slots: Option<&[u32]>,
        body: impl FnOnce(Bags<'_>) -> Result<R>,
    ) -> Result<R> {
        let shape = &pass.records.keys.shape;
        let width = shape.width();
        let most = u32::MAX as usize;
        let keys = match self.records() {
            Selection::Listed(records) if pass.numbers.len() >= most => {
                records.iter().map(|&record| shape.cells(record as usize, 0..width).len()).sum()
            }
            Selection::Listed(_) => 0,
            Selection::Run(run) => shape.span(run).len(),
        };
        require!(
            keys.max(self.len() * width) < most,
            "a batch must have fewer than {most} keys and bags; use a smaller batch size"
        );
        let all = match self.records() {
            Selection::Run(run) => run_of_bags(pass, run),
            Selection::Listed(records) => {
                self.shuffled.get_or_init(|| gather_records(pass, records)).view()
            }
        };
        let Some(slots) = slots else { return body(all) };
        require!(
            slots.iter().all(|&slot| (slot as usize) < width),
            "the batch has only {width} embedded slots"
        );
        let mut chosen = OwnedBags::new(all.offsets.is_some(), self.len() * slots.len());
        for first in (0..self.len()).map(|record| record * width) {
            for bag in slots.iter().map(|&slot| first + slot as usize) {
                chosen.append(all.slice(bag..bag + 1));
            }
        }
        body(chosen.view())
    }
}

fn run_of_bags(pass: &Pass, records: Range<usize>) -> Bags<'_> {
    let shape = &pass.records.keys.shape;
    Bags { rows: &pass.numbers[shape.span(records.clone())], offsets: shape.offsets(records) }
}

fn gather_records(pass: &Pass, records: &[u32]) -> OwnedBags {
    let shape = &pass.records.keys.shape;
    let record_bags = |record: u32| run_of_bags(pass, record as usize..record as usize + 1);
    let mut bags = OwnedBags::new(!shape.is_one_per_cell(), records.len() * shape.width());
    for (position, &record) in records.iter().enumerate() {
        if position % BURST == 0 {
            for &ahead in &records[burst_ahead(position, 1, records.len())] {
                let Bags { rows, offsets } = record_bags(ahead);
                for values in std::iter::once(rows).chain(offsets) {
                    prefetch_span(Intent::Read, values.as_ptr(), size_of_val(values));
                }
            }
        }
        bags.append(record_bags(record));
    }
    bags
}

struct OwnedBags {
    rows: Vec<u32>,
    offsets: Option<Vec<u32>>,
}

impl OwnedBags {
    fn new(has_offsets: bool, bags: usize) -> Self {
        Self { rows: Vec::with_capacity(bags), offsets: has_offsets.then(|| vec![0]) }
    }

    #[inline]
    fn append(&mut self, bags: Bags<'_>) {
        if let Some(offsets) = &mut self.offsets {
            let start = self.rows.len();
            offsets.extend((1..=bags.len()).map(|bag| (start + bags.start(bag)) as u32));
        }
        match bags.rows {
            [row] => self.rows.push(*row),
            rows => self.rows.extend_from_slice(rows),
        }
    }

    fn view(&self) -> Bags<'_> {
        Bags { rows: &self.rows, offsets: self.offsets.as_deref() }
    }
}
