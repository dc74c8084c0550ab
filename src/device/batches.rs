//! How a sweep divides a pass into batches, so that a device can work ahead of them.

use std::ops::Range;
use std::sync::Arc;

use crate::indices::RecordIndices;
use crate::input::Order;

/// A *position* is a place in the order, or without one a record's number.
pub struct Batches {
    pub order: Option<Arc<Order>>,
    /// The records or the page views of the whole pass, and of a batch.
    pub units: usize,
    pub size: usize,
    pub is_by_page_view: bool,
}

impl Batches {
    pub fn count(&self) -> usize {
        self.units.div_ceil(self.size)
    }

    /// Of the batches with these numbers.
    pub fn positions(&self, numbers: Range<usize>) -> Range<usize> {
        let views = self.order.as_ref().and_then(|order| order.page_views.as_ref());
        let position = |number: usize| {
            let unit = number.saturating_mul(self.size).min(self.units);
            views.filter(|_| self.is_by_page_view).map_or(unit, |bounds| bounds[unit] as usize)
        };
        position(numbers.start)..position(numbers.end)
    }

    pub fn records(&self, numbers: Range<usize>) -> RecordIndices<'_> {
        let positions = self.positions(numbers);
        match &self.order {
            None => RecordIndices::range(positions),
            Some(order) => RecordIndices::Listed(&order.records[positions]),
        }
    }
}

/// Which of a sweep's batches one is.
#[derive(Clone, Copy)]
pub struct BatchPlace<'a> {
    pub batches: &'a Arc<Batches>,
    pub number: usize,
}

impl BatchPlace<'_> {
    pub fn positions(self) -> Range<usize> {
        self.batches.positions(self.number..self.number + 1)
    }

    pub fn is_among(self, batches: &Arc<Batches>, numbers: &Range<usize>) -> bool {
        Arc::ptr_eq(self.batches, batches) && numbers.contains(&self.number)
    }
}
