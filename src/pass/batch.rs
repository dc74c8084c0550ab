//! A batch: a view of some records of the open pass.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::exchange::{ExchangePlan, plan_exchanges};
use super::{Blame, Pass};
use crate::device::{BatchCache, BatchPlace, Batches, Lookup, PullSpec};
use crate::distributed::Op;
use crate::error::{Result, require};
use crate::indices::RecordIndices;
use crate::input::{Order, Place, RankRule, SlotData};
use crate::runtime::lock;
use crate::table::TableSet;

/// Some positions of an order, or without one some records.
#[derive(Clone)]
pub(super) struct RecordSpan {
    order: Option<Arc<Order>>,
    positions: Range<usize>,
}

impl RecordSpan {
    pub fn records(&self) -> RecordIndices<'_> {
        match &self.order {
            None => RecordIndices::range(self.positions.clone()),
            Some(order) => RecordIndices::Listed(&order.records[self.positions.clone()]),
        }
    }
}

pub struct Batch {
    pub(super) pass: Weak<Pass>,
    pub(super) span: RecordSpan,
    /// Its sweep, and its number there. `None` with other ranks, or if it has lost a record.
    pub(super) place: Option<(Arc<Batches>, usize)>,
    /// The same records, as whole page views of the order.
    page_views: Option<Range<usize>>,
    /// By table.
    caches: Vec<BatchCache>,
    /// Dense slots that [`Self::prepare`] has gathered, and nobody has asked for yet.
    prepared: Mutex<Vec<(Place, SlotData)>>,
    /// By table; empty unless there are other ranks.
    pub(super) plans: Vec<ExchangePlan>,
    pub(super) blame: Mutex<Option<Blame>>,
}

impl Batch {
    pub(super) fn new(
        pass: Weak<Pass>,
        tables: usize,
        order: Option<Arc<Order>>,
        positions: Range<usize>,
        page_views: Option<Range<usize>>,
    ) -> Self {
        Self {
            pass,
            span: RecordSpan { order, positions },
            place: None,
            page_views,
            caches: (0..tables).map(|_| BatchCache::default()).collect(),
            prepared: Mutex::default(),
            plans: Vec::new(),
            blame: Mutex::default(),
        }
    }

    /// The same step without one of this rank's records. All ranks call it together.
    pub fn without(&self, record: Option<usize>, tables: &TableSet) -> Result<Self> {
        let own = self.records();
        let kept = (0..self.len()).filter(|&at| Some(at) != record).map(|at| own.get(at) as u32);
        let first_rank = self.plans.first().map_or(0, |plan| plan.step.first);
        Self::of_records(&self.pass()?, kept.collect(), first_rank, tables)
    }

    /// A step of these of this rank's records. All ranks call it together.
    pub(super) fn of_records(
        pass: &Arc<Pass>,
        records: Vec<u32>,
        first_rank: usize,
        tables: &TableSet,
    ) -> Result<Self> {
        let positions = 0..records.len();
        let order = Some(Arc::new(Order { records, page_views: None }));
        let batch = Self::new(Arc::downgrade(pass), tables.tables().len(), order, positions, None);
        let ranks = tables.ranks();
        if ranks.is_alone() {
            return Ok(batch);
        }
        let mut batches = [(batch, first_rank)];
        ranks.all_or_error(Op::SWEEP, || {
            plan_exchanges(&mut batches, pass, ranks, tables.runtime().pool())
        })?;
        let [(batch, _)] = batches;
        Ok(batch)
    }

    pub fn len(&self) -> usize {
        self.span.positions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.span.positions.is_empty()
    }

    /// The records of its step, on all ranks.
    pub fn step_len(&self) -> usize {
        self.plans.first().map_or(self.len(), |plan| plan.step.total())
    }

    /// Where this rank's records stand among the first `most` of the step.
    pub fn leading_positions(&self, rank: usize, most: usize) -> Vec<usize> {
        let position = |at| self.plans.first().map_or(at, |plan| plan.step.position(rank, at));
        (0..self.len()).map(position).take_while(|&position| position < most).collect()
    }

    pub fn is_of_page_views(&self) -> bool {
        self.page_views.is_some()
    }

    pub fn pass(&self) -> Result<Arc<Pass>> {
        Pass::if_open(&self.pass)
    }

    pub fn records(&self) -> RecordIndices<'_> {
        self.span.records()
    }

    pub(super) fn place(&self) -> Option<BatchPlace<'_>> {
        self.place.as_ref().map(|(batches, number)| BatchPlace { batches, number: *number })
    }

    /// A copy of one slot.
    pub fn slot_data(&self, pass: &Pass, place: &Place) -> SlotData {
        // Never waits, since in a forked child the lock may never be released.
        if let Ok(mut prepared) = self.prepared.try_lock()
            && let Some(position) = prepared.iter().position(|(other, _)| other == place)
        {
            return prepared.swap_remove(position).1;
        }
        pass.records().slot_data(place, self.records())
    }

    /// `None` unless the batch is made of page views.
    pub fn rank_offset(&self, rule: &RankRule) -> Result<Option<Vec<i32>>> {
        let pass = self.pass()?;
        let (Some(Order { records, page_views: Some(bounds) }), Some(views)) =
            (self.span.order.as_deref(), self.page_views.clone())
        else {
            return Ok(None);
        };
        let views = views.map(|view| &records[bounds[view] as usize..bounds[view + 1] as usize]);
        Ok(Some(rule.rank_offset(pass.records(), views)))
    }

    /// The number of keys in each of these slots of a table, record by record.
    pub fn lengths(&self, table: usize, slots: Option<&[u32]>) -> Result<Vec<i64>> {
        let pass = self.pass()?;
        let lookup = self.lookup(&pass, PullSpec { table, slots, ..PullSpec::ALL })?;
        Ok(lookup.lengths().map(|length| length as i64).collect())
    }

    /// Does in advance the gathering that a step would otherwise wait for.
    pub(super) fn prepare(&self) -> Result<()> {
        let pass = self.pass()?;
        for table in 0..self.caches.len() {
            self.lookup(&pass, PullSpec { table, ..PullSpec::ALL })?.prepare(pass.is_on_cpu);
        }
        if !pass.is_on_cpu {
            return Ok(());
        }
        let places = pass.records().schema.places().iter();
        let dense =
            places.filter(|place| matches!(place, Place::DenseInts(_) | Place::DenseFloats(_)));
        let gather =
            |place: &Place| (place.clone(), pass.records().slot_data(place, self.records()));
        *lock(&self.prepared) = dense.map(gather).collect();
        Ok(())
    }

    /// `pass` must be this batch's.
    pub(super) fn lookup<'a>(&'a self, pass: &'a Pass, spec: PullSpec<'a>) -> Result<Lookup<'a>> {
        require!(spec.table < self.caches.len(), "there is no table {}", spec.table);
        let features = pass.batch_features(spec.table);
        Ok(Lookup::new(features, self.records(), spec, &self.caches[spec.table])?.at(self.place()))
    }
}
