//! A batch: a view of some records of the open pass.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::bags::{OwnedBags, PickedBags};
use super::{Pass, Pick};
use crate::error::{Error, Result, require};
use crate::feed::{Order, Place, RankRule, Selection, SlotData};
use crate::table::Bags;
use crate::threads::lock;

pub(super) fn pass_has_ended() -> Error {
    Error::state("the pass that this batch belongs to has ended")
}

pub struct Batch {
    pub(super) pass: Weak<Pass>,
    order: Option<Arc<Order>>,
    positions: Range<usize>,
    /// The same records, as whole page views of the order.
    page_views: Option<Range<usize>>,
    is_uncounted: bool,
    /// Bags that do not lie together in the pass, gathered once for both the pull and the push.
    gathered: OnceLock<OwnedBags>,
    /// Dense slots that [`Self::prepare`] has gathered, and nobody has asked for yet.
    prepared: Mutex<Vec<(Place, SlotData)>>,
}

impl Batch {
    pub(super) fn new(
        pass: Weak<Pass>,
        order: Option<Arc<Order>>,
        positions: Range<usize>,
        page_views: Option<Range<usize>>,
        is_uncounted: bool,
    ) -> Self {
        let (gathered, prepared) = Default::default();
        Self { pass, order, positions, page_views, is_uncounted, gathered, prepared }
    }

    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// Whether its sweep began before any push of the pass had counted shows.
    pub fn is_uncounted(&self) -> bool {
        self.is_uncounted
    }

    pub fn is_of_page_views(&self) -> bool {
        self.page_views.is_some()
    }

    pub fn pass(&self) -> Result<Arc<Pass>> {
        self.pass.upgrade().ok_or_else(pass_has_ended)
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
        pass.records.slot_data(place, &self.records())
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
        Ok(Some(rule.rank_offset(&pass.records, views)))
    }

    /// The number of keys in each of these slots, record by record.
    pub fn lengths(&self, slots: Option<&[u32]>) -> Result<Vec<i64>> {
        let pass = self.pass()?;
        let picked = self.pick(&pass, Pick { slots, ..Pick::ALL })?;
        let bags = picked.view();
        Ok((0..bags.len()).map(|bag| (bags.start(bag + 1) - bags.start(bag)) as i64).collect())
    }

    /// Does now the gathering that a step would otherwise wait for.
    pub(super) fn prepare(&self) -> Result<()> {
        let pass = self.pass()?;
        self.all_bags(&pass)?;
        let places = pass.records.schema.places().iter();
        let dense =
            places.filter(|place| matches!(place, Place::DenseInts(_) | Place::DenseFloats(_)));
        let gather =
            |place: &Place| (place.clone(), pass.records.slot_data(place, &self.records()));
        *lock(&self.prepared) = dense.map(gather).collect();
        Ok(())
    }

    pub(super) fn pick<'a>(&'a self, pass: &'a Pass, pick: Pick<'_>) -> Result<PickedBags<'a>> {
        let (schema, mut all) = (&pass.records.schema, self.all_bags(pass)?);
        let width = schema.widths().keys;
        let every_slot: Vec<_> = (0..width as u32).collect();
        let slots = pick.slots.unwrap_or(&every_slot);
        require!(
            slots.iter().all(|&slot| (slot as usize) < width),
            "the batch has only {width} embedded slots"
        );
        // A slot may be named more than once.
        let copies = slots.len().div_ceil(width.max(1));
        check_size(all.rows.len().max(all.len()).saturating_mul(copies))?;
        if !schema.weighted().iter().any(|pair| slots.contains(&(pair.keys as u32))) {
            all.weights = None;
        }
        Ok(match pick.is_pooled {
            true if slots == every_slot => PickedBags::All(all),
            true => PickedBags::Some(OwnedBags::of_slots(all, width, slots)),
            false => PickedBags::Some(OwnedBags::of_keys(all, width, slots)),
        })
    }

    fn all_bags<'a>(&'a self, pass: &'a Pass) -> Result<Bags<'a>> {
        let (shape, records) = (&pass.records.keys.shape, self.records());
        check_size(self.len() * shape.width())?;
        if pass.numbers.len() >= u32::MAX as usize {
            check_size(records.iter().map(|record| shape.span(record..record + 1).len()).sum())?;
        }
        Ok(match &records {
            Selection::Run(run) if pass.records.schema.weighted().is_empty() => {
                pass.run_of_bags(run.clone())
            }
            _ => {
                let gather = || OwnedBags::gather(pass, records.len(), |at| records.get(at));
                self.gathered.get_or_init(gather).view()
            }
        })
    }
}

fn check_size(keys_or_bags: usize) -> Result<()> {
    require!(
        keys_or_bags < u32::MAX as usize,
        "a batch must have fewer than {} keys and bags; use a smaller batch size",
        u32::MAX
    );
    Ok(())
}
