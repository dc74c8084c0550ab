//! Divides one memory limit among the tables of a set, by what each needs.
//!
//! Each table first gets its index and the rows that are about to be used. The rest is divided in
//! proportion to what each would need beyond that to have all its rows in memory. Lowering a share
//! may take a compaction, so beside an open pass it is put off until the next one begins.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::budget::{Budget, Demand, over_limit};
use super::compact::compact_memory;
use super::{Tier, not_beside_open_pass};
use crate::error::Result;
use crate::runtime::{Cancel, lock};
use crate::table::access::AllRowsToken;
use crate::table::store::bitmap::Bitmap;
use crate::table::{KeyBags, PinnedRows, RowNumbers, Table, TableSet};

/// Shares move only once a table that must spill has less than this fraction of its due.
const FAIR_ENOUGH: f64 = 0.85;
/// The fraction of the limit that a call by key is sure to get for rows. It works in parts.
const FOR_KEY_CALL: f64 = 1.0 / 32.0;

#[derive(Default)]
pub struct Sharing {
    /// Held from a division of the limit to the end of the call that it was made for.
    lock: Mutex<()>,
    /// A preload found the shares unfair while a pass was open.
    is_pending: AtomicBool,
}

/// Keeps the tables' shares as they are.
pub struct Room<'a>(#[expect(dead_code, reason = "only held")] Option<MutexGuard<'a, ()>>);

/// The bytes without which a table cannot do what is asked, and those beyond which it gains nothing.
#[derive(Clone, Copy)]
struct Claim {
    least: f64,
    ample: f64,
}

impl Claim {
    fn new(budget: &Budget, demand: Demand) -> Self {
        let least = budget.least_bytes(demand).iter().sum::<f64>().ceil();
        Self { least, ample: budget.ample_bytes(demand).max(least) }
    }
}

/// The claims' least bytes must fit in `total`.
fn fair_shares(claims: &[Claim], total: u64) -> Vec<u64> {
    let spare = total as f64 - claims.iter().map(|claim| claim.least).sum::<f64>();
    let wanted: f64 = claims.iter().map(|claim| claim.ample - claim.least).sum();
    let share = |claim: &Claim| claim.least + spare * (claim.ample - claim.least) / wanted.max(1.0);
    claims.iter().map(|claim| share(claim) as u64).collect()
}

impl TableSet {
    /// Pins each table's keys, as [`Table::pin_keys`] does. `recycled` may be shorter.
    pub fn pin_keys(
        &self,
        keys: &[&[u64]],
        recycled: Vec<Arc<RowNumbers>>,
        cancel: &Cancel,
    ) -> Result<Vec<PinnedRows>> {
        let Some(_room) = self.make_room_for_rows(keys, cancel)? else {
            return Ok(self.tables().iter().map(Table::stale_pin).collect());
        };
        let mut recycled = recycled.into_iter();
        let pin =
            |(table, keys): (&Arc<Table>, &&[u64])| table.pin_keys(keys, recycled.next(), cancel);
        self.tables().iter().zip(keys).map(pin).collect()
    }

    /// See [`Table::bring_into_memory`].
    pub fn bring_into_memory(&self, table: usize, keys: &[u64], cancel: &Cancel) -> Result<()> {
        let mut by_table = vec![&[][..]; self.tables().len()];
        by_table[table] = keys;
        let _room = self.make_room_for_rows(&by_table, cancel)?.ok_or_else(not_beside_open_pass)?;
        self.tables()[table].bring_into_memory(keys, cancel)
    }

    /// Gives a table the share that it needs to have all these keys in memory at once.
    pub fn make_room_for_step(
        &self,
        table: usize,
        bags: &[&KeyBags],
        cancel: &Cancel,
    ) -> Result<Room<'_>> {
        if self.shared_limit().is_none() {
            return Ok(Room(None));
        }
        let keys: Vec<_> = bags.iter().flat_map(|bags| bags.keys()).copied().collect();
        let mut by_table = vec![&[][..]; self.tables().len()];
        by_table[table] = &keys;
        self.make_room_for_rows(&by_table, cancel)?.ok_or_else(not_beside_open_pass)
    }

    /// For the moment before a pass opens: does the compactions that its preload had to put off.
    /// Returns whether its keys should be pinned again, so that the limit is divided anew.
    pub fn finish_preload(&self, cancel: &Cancel) -> Result<bool> {
        self.tables().iter().try_for_each(|table| table.compact_if_pending(cancel))?;
        Ok(self.sharing.is_pending.swap(false, Ordering::Relaxed))
    }

    /// Gives a table what share it can for a push or an import of at most that many new keys. If
    /// they do not fit, that call says so.
    pub fn make_room(&self, table: usize, keys: u64, cancel: &Cancel) -> Result<Room<'_>> {
        let Some(total) = self.shared_limit() else { return Ok(Room(None)) };
        let room = Room(Some(cancel.lock(&self.sharing.lock)?));
        let mut growth = vec![0; self.tables().len()];
        growth[table] = keys;
        self.divide(&claims_for_growth(self.budgets(), &growth, total), total, cancel)?;
        Ok(room)
    }

    /// A tier for each of as many new tables, which will get these numbers of keys.
    pub(in crate::table) fn tiers_for(&self, keys: &[u64]) -> Vec<Option<Tier>> {
        let Some(tier) = &self.default_table().tier else {
            return keys.iter().map(|_| None).collect();
        };
        let shares = match self.shared_limit() {
            None => vec![tier.total],
            Some(total) => {
                let empty = self.budgets().into_iter().map(Budget::emptied).collect();
                fair_shares(&claims_for_growth(empty, keys, total), total)
            }
        };
        shares.into_iter().map(|share| Some(tier.for_another_table(share))).collect()
    }

    /// `None` unless several tables have one.
    fn shared_limit(&self) -> Option<u64> {
        self.default_table()
            .tier
            .as_ref()
            .filter(|_| self.tables().len() > 1)
            .map(|tier| tier.total)
    }

    fn budgets(&self) -> Vec<Budget> {
        self.tables().iter().filter_map(|table| Budget::of(table)).collect()
    }

    /// `None` if the rows of these keys fit only once the open pass has ended.
    fn make_room_for_rows(&self, keys: &[&[u64]], cancel: &Cancel) -> Result<Option<Room<'_>>> {
        let Some(total) = self.shared_limit() else { return Ok(Some(Room(None))) };
        let room = Room(Some(cancel.lock(&self.sharing.lock)?));
        // An upper bound is free, and while memory is plentiful it spares counting the distinct keys.
        let at_most = |keys: &[u64]| Demand { pinned: keys.len(), incoming: keys.len() };
        if self.budgets().iter().zip(keys).all(|(budget, keys)| budget.has_room(at_most(keys))) {
            return Ok(Some(room));
        }
        let demands =
            self.tables().iter().zip(keys).map(|(table, keys)| table.demand_of(keys, cancel));
        let demands = demands.collect::<Result<Vec<_>>>()?;
        let budgets = self.budgets();
        let pairs = budgets.iter().zip(demands.iter().copied());
        let claims: Vec<_> =
            pairs.clone().map(|(budget, demand)| Claim::new(budget, demand)).collect();
        if claims.iter().map(|claim| claim.least).sum::<f64>() > total as f64 {
            let bytes =
                |kind: usize| pairs.clone().map(|(of, demand)| of.least_bytes(demand)[kind]).sum();
            let keys = demands.iter().map(|demand| demand.pinned + demand.incoming).sum();
            return Err(over_limit(total as f64, [bytes(0), bytes(1)], keys));
        }
        Ok(self.divide(&claims, total, cancel)?.then_some(room))
    }

    /// Moves the shares as near to fair ones as it can. Returns whether each has its least bytes.
    fn divide(&self, claims: &[Claim], total: u64, cancel: &Cancel) -> Result<bool> {
        let tiers: Vec<_> = self.tables().iter().filter_map(|table| table.tier.as_ref()).collect();
        let fair = fair_shares(claims, total);
        let each_has = |bytes: &dyn Fn(usize) -> f64| {
            tiers.iter().enumerate().all(|(table, tier)| tier.share() as f64 >= bytes(table))
        };
        let least = |table: usize| claims[table].least;
        let enough = |table: usize| {
            claims[table].ample.min(FAIR_ENOUGH * fair[table] as f64).max(least(table))
        };
        if each_has(&enough) {
            return Ok(true);
        }
        for (table, &share) in self.tables().iter().zip(&fair) {
            table.lower_share(share, cancel)?;
        }
        let mut free = total.saturating_sub(tiers.iter().map(|tier| tier.share()).sum());
        // No table gets more than it must have while another lacks that.
        for goals in [claims.iter().map(|claim| claim.least as u64).collect(), fair.clone()] {
            for (tier, goal) in tiers.iter().zip(goals) {
                let more = goal.saturating_sub(tier.share()).min(free);
                tier.set_share(tier.share() + more);
                free -= more;
            }
        }
        self.sharing.is_pending.store(!each_has(&enough), Ordering::Relaxed);
        Ok(each_has(&least))
    }
}

/// For tables that may gain these numbers of keys. What they ask beyond the total is cut alike.
fn claims_for_growth(budgets: Vec<Budget>, keys: &[u64], total: u64) -> Vec<Claim> {
    let now: Vec<_> = budgets.iter().map(|budget| Claim::new(budget, Demand::default())).collect();
    let grown = budgets.into_iter().zip(keys).map(|(budget, &keys)| {
        // No limit has room for more keys than it has bytes.
        let keys = keys.min(total);
        let rows = budget.bytes_of_rows(keys as usize).min(FOR_KEY_CALL * total as f64);
        let Claim { least, ample } = Claim::new(&budget.with_more_keys(keys), Demand::default());
        Claim { least: least + rows, ample: ample + rows }
    });
    let grown: Vec<_> = grown.collect();
    let least = |claims: &[Claim]| claims.iter().map(|claim| claim.least).sum::<f64>();
    let granted =
        ((total as f64 - least(&now)) / (least(&grown) - least(&now)).max(1.0)).clamp(0.0, 1.0);
    let cut = |(now, grown): (&Claim, &Claim)| Claim {
        least: (now.least + granted * (grown.least - now.least)).floor(),
        ample: grown.ample,
    };
    now.iter().zip(&grown).map(cut).collect()
}

impl Table {
    /// Lowers its share to `bytes` or, while a pass is open, as far as it can with no compaction.
    fn lower_share(&self, bytes: u64, cancel: &Cancel) -> Result<()> {
        let Some(tier) = self.tier.as_ref().filter(|tier| tier.share() > bytes) else {
            return Ok(());
        };
        let mut residency = self.lock_residency(cancel)?;
        let committed = Budget::of(self).map_or(0, |budget| budget.committed_bytes().ceil() as u64);
        let without_compaction = committed.clamp(bytes, tier.share().max(bytes));
        tier.set_share(without_compaction);
        let access = (without_compaction > bytes).then(|| self.lock_access().ok());
        let Some(mut access) = access.flatten() else { return Ok(()) };
        tier.set_share(bytes);
        lock(&self.pins).revoke_all();
        let spilled = residency.spill_for(Demand::default(), &Bitmap::new(0), cancel);
        let compacted = compact_memory(AllRowsToken::new(&mut residency, &mut access));
        spilled.and(compacted).inspect_err(|_| tier.set_share(without_compaction))
    }
}
