//! A batch: a view of some records of the open pass.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::Pass;
use super::plan::Plan;
use crate::device::{Gathered, Lookup, Pick};
use crate::error::Result;
use crate::feed::{Order, Place, RankRule, Selection, SlotData};
use crate::threads::lock;

pub struct Batch {
    pub(super) pass: Weak<Pass>,
    order: Option<Arc<Order>>,
    positions: Range<usize>,
    /// The same records, as whole page views of the order.
    page_views: Option<Range<usize>>,
    gathered: Gathered,
    /// Dense slots that [`Self::prepare`] has gathered, and nobody has asked for yet.
    prepared: Mutex<Vec<(Place, SlotData)>>,
    /// Present if there are other ranks.
    pub(super) plan: Option<Plan>,
}

impl Batch {
    pub(super) fn new(
        pass: Weak<Pass>,
        order: Option<Arc<Order>>,
        positions: Range<usize>,
        page_views: Option<Range<usize>>,
    ) -> Self {
        let (gathered, prepared) = Default::default();
        Self { pass, order, positions, page_views, gathered, prepared, plan: None }
    }

    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// The records of its step, on all ranks.
    pub fn step_len(&self) -> usize {
        self.plan.as_ref().map_or(self.len(), |plan| plan.step.total())
    }

    /// Where this rank's records stand among the first `most` of the step.
    pub fn leading_positions(&self, rank: usize, most: usize) -> Vec<usize> {
        let position = |at| self.plan.as_ref().map_or(at, |plan| plan.step.position(rank, at));
        (0..self.len()).map(position).take_while(|&position| position < most).collect()
    }

    pub fn is_of_page_views(&self) -> bool {
        self.page_views.is_some()
    }

    pub fn pass(&self) -> Result<Arc<Pass>> {
        Pass::if_open(&self.pass)
    }

    pub fn records(&self) -> Selection<'_> {
        match &self.order {
            None => Selection::Run(self.positions.clone()),
            Some(order) => Selection::Listed(&order.records[self.positions.clone()]),
        }
    }

    /// A copy of one slot.
    pub fn slot_data(&self, pass: &Pass, place: &Place) -> SlotData {
        // Never waits, since in a forked child the lock may be held for ever.
        if let Ok(mut prepared) = self.prepared.try_lock()
            && let Some(position) = prepared.iter().position(|(other, _)| other == place)
        {
            return prepared.swap_remove(position).1;
        }
        pass.records().slot_data(place, &self.records())
    }

    /// `None` unless the batch is made of page views.
    pub fn rank_offset(&self, rule: &RankRule) -> Result<Option<Vec<i32>>> {
        let (pass, order) = (self.pass()?, self.order.as_deref());
        let (Some(Order { records, page_views: Some(bounds) }), Some(views)) =
            (order, self.page_views.clone())
        else {
            return Ok(None);
        };
        let views = views.map(|view| &records[bounds[view] as usize..bounds[view + 1] as usize]);
        Ok(Some(rule.rank_offset(pass.records(), views)))
    }

    /// The number of keys in each of these slots, record by record.
    pub fn lengths(&self, slots: Option<&[u32]>) -> Result<Vec<i64>> {
        let (pass, records) = (self.pass()?, self.records());
        let lookup = self.lookup(&pass, &records, Pick { slots, ..Pick::ALL })?;
        Ok(lookup.lengths().map(|length| length as i64).collect())
    }

    /// Does now the gathering that a step would otherwise wait for.
    pub(super) fn prepare(&self) -> Result<()> {
        let pass = self.pass()?;
        if pass.is_on_cpu {
            self.lookup(&pass, &self.records(), Pick::ALL)?.prepare_for_cpu();
        }
        let places = pass.records().schema.places().iter();
        let dense =
            places.filter(|place| matches!(place, Place::DenseInts(_) | Place::DenseFloats(_)));
        let gather =
            |place: &Place| (place.clone(), pass.records().slot_data(place, &self.records()));
        *lock(&self.prepared) = dense.map(gather).collect();
        Ok(())
    }

    /// `records` must be this batch's.
    pub(super) fn lookup<'a>(
        &'a self,
        pass: &'a Pass,
        records: &'a Selection<'a>,
        pick: Pick<'a>,
    ) -> Result<Lookup<'a>> {
        Lookup::new(pass.data(), records, pick, &self.gathered)
    }
}
