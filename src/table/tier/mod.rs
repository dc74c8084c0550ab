//! Keeps a table within a limit on its memory, with the rest of its rows on an SSD.
//!
//! A feed first *admits* its keys: it spills the rows that have been idle longest and that no pass
//! holds, and reads its own back. That is safe beside an open pass, so it happens in the background.
//! Spilled rows are reused, not given back to the system. When the index has grown so much that the
//! slabs must shrink, they are *repacked* between two passes, and fed passes look their rows up anew.

mod budget;
mod cold;
mod repack;
mod spill;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use budget::{Budget, Demand};
pub(super) use cold::Cold;

use super::record::{Block, Fields};
use super::rows::VectorSupply;
use super::shard::{Placed, Shard};
use super::{Bitmap, Table};
use crate::error::{Error, Result};
use crate::optimizer::{Head, PULLED_SCALARS};
use crate::runtime::{Cancel, lock, read, write};
use crate::storage::Scratch;

/// Keys in one lookup task.
const GRAIN: usize = 32 << 10;

pub struct Tier {
    pub(super) limit: u64,
    pub(super) scratch: Arc<Scratch>,
    /// A feed found the slabs too large while a pass was open.
    wants_repack: AtomicBool,
}

impl Tier {
    pub fn new(limit: u64, folder: &Path) -> Result<Self> {
        Ok(Self { limit, scratch: Scratch::new(folder)?, wants_repack: false.into() })
    }

    pub(super) fn for_another_table(&self) -> Self {
        Self { limit: self.limit, scratch: Arc::clone(&self.scratch), wants_repack: false.into() }
    }
}

impl Table {
    /// Whether that many more rows would fit in memory with no spill.
    pub(super) fn has_room_for(&self, incoming: usize) -> bool {
        Budget::of(self).is_none_or(|budget| budget.is_roomy(Demand { held: 0, incoming }))
    }

    /// Fails unless the index has room for that many more keys.
    pub(super) fn check_room_for_keys(&self, keys: u64) -> Result<()> {
        let nothing = Demand { held: 0, incoming: 0 };
        Budget::of(self).map_or(Ok(()), |budget| budget.with_more_keys(keys).check_fits(nothing))
    }

    /// Into how many parts to cut a call on that many keys, for each to be a small part of the limit.
    pub(super) fn parts_for(&self, keys: usize) -> usize {
        Budget::of(self).map_or(1, |budget| budget.parts_for(keys))
    }

    /// Brings these keys' rows into memory, and leaves room for those that are new.
    ///
    /// Returns false if they fit only once the open pass has ended. The caller has the turn, and
    /// with `has_gate` also has the gate to itself.
    pub(super) fn admit(&self, keys: &[u64], has_gate: bool, cancel: &Cancel) -> Result<bool> {
        let (Some(tier), Some(budget)) = (&self.tier, Budget::of(self)) else { return Ok(true) };
        let missing = self.missing_keys(keys, &budget, cancel)?;
        let (fed, incoming) = (lock(&self.holds).fed(), missing.len());
        let most_held = keys.len() + fed.iter().map(|pass| pass.len()).sum::<usize>();
        let at_most = Demand { held: most_held, incoming };
        if !budget.is_roomy(at_most) || budget.is_bloated(at_most) {
            let own = self.rows_of(keys, cancel)?;
            let alone = Demand { held: own.count(), incoming };
            budget.check_fits(alone)?;
            let mut held = own.clone();
            fed.iter().for_each(|pass| held.include(pass.bitmap(self)));
            let together = Demand { held: held.count(), incoming };
            let fits = budget.check_fits(together).is_ok();
            if fits {
                self.spill_for(together, &held, cancel)?;
            }
            if !fits || Budget::of(self).is_some_and(|budget| budget.is_bloated(together)) {
                match if has_gate { Ok(None) } else { self.monopolize().map(Some) } {
                    Ok(_gate) => {
                        lock(&self.holds).revoke();
                        if !fits {
                            self.spill_for(alone, &own, cancel)?;
                        }
                        self.repack(tier)?;
                    }
                    Err(_) if fits => tier.wants_repack.store(true, Ordering::Relaxed),
                    Err(_) => return Ok(false),
                }
            }
        }
        self.fetch(&missing, cancel).map(|()| true)
    }

    /// Reads these keys' rows back from the SSD, ahead of their use. It creates none.
    pub fn bring_into_memory(&self, keys: &[u64], cancel: &Cancel) -> Result<()> {
        if !self.has_tier() {
            return Ok(());
        }
        let _turn = self.take_turn(cancel)?;
        self.admit(keys, false, cancel)?.then_some(()).ok_or_else(not_beside_open_pass)
    }

    /// For the moment before a pass opens: does the repack that its feed had to put off.
    pub fn settle(&self, cancel: &Cancel) -> Result<()> {
        match &self.tier {
            Some(tier) if tier.wants_repack.load(Ordering::Relaxed) => {
                let _whole = self.whole(cancel)?;
                lock(&self.holds).revoke();
                self.repack(tier)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn compact_files(&self, cancel: &Cancel) -> Result<()> {
        self.shards.iter().try_for_each(|shard| {
            write(shard).cold.as_mut().map_or(Ok(()), |cold| cold.compact(cancel))
        })
    }

    /// The distinct keys that are not in memory.
    fn missing_keys(&self, keys: &[u64], budget: &Budget, cancel: &Cancel) -> Result<Vec<u64>> {
        let (mut missing, mut distinct) = (Vec::new(), 0);
        let mut rounds = keys.chunks(GRAIN * self.pool.threads()).peekable();
        while let Some(keys) = rounds.next() {
            cancel.check()?;
            let lists = self.pool.map(keys.chunks(GRAIN), |keys| {
                let mut list = Vec::new();
                self.look_up(keys, &mut vec![0; keys.len()], |at| list.push(keys[at]), |_| ());
                list.sort_unstable();
                list.dedup();
                list
            });
            lists.for_each(|list| missing.extend(list));
            if missing.len() > 2 * distinct || rounds.peek().is_none() {
                // This sort merges the runs that are in order already.
                missing.sort();
                missing.dedup();
                distinct = missing.len();
                budget.check_fits(Demand { held: 0, incoming: distinct })?;
            }
        }
        Ok(missing)
    }

    /// The rows of those keys that are in memory.
    fn rows_of(&self, keys: &[u64], cancel: &Cancel) -> Result<Bitmap> {
        let (mut bitmap, mut rows) = (Bitmap::new(self.store.row_limit()), vec![0; GRAIN]);
        for keys in keys.chunks(GRAIN) {
            cancel.check()?;
            self.look_up(keys, &mut rows[..keys.len()], drop, |rows| {
                let found = rows.iter().filter(|&&row| row != super::index::NO_ROW);
                found.for_each(|&row| bitmap.insert(row));
            });
        }
        Ok(bitmap)
    }

    /// Each shard's share of the keys, and their positions.
    fn by_shard(&self, keys: impl Iterator<Item = (u64, usize)>) -> Vec<(Vec<u64>, Vec<usize>)> {
        let mut shares = vec![(Vec::new(), Vec::new()); self.shards.len()];
        keys.for_each(|entry| shares[self.shards.number_of(entry.0)].extend([entry]));
        shares
    }

    /// Moves into memory those of these keys that are on the SSD. None is in memory yet.
    #[allow(unsafe_code)]
    fn fetch(&self, keys: &[u64], cancel: &Cancel) -> Result<()> {
        let (shares, decays) = (self.by_shard(keys.iter().copied().zip(0..)), self.decays());
        let outcomes = self.map_shards(keys.len(), |number| {
            let (mut shard, keys) = (write(&self.shards[number]), &shares[number].0);
            let Some(cold) = shard.cold.take() else { return Ok(()) };
            // SAFETY: only rows that have just been reserved are touched, under their shard's lock.
            let mut rows = unsafe { self.store.access(self.layout) };
            let (mut supply, mut moved) = (VectorSupply::new(&self.store), Vec::new());
            let outcome = cold.fetch(keys, cancel, |position, record| {
                let (key, mut row) = (keys[position], 0);
                shard
                    .find_or_reserve(self, &[Placed { key, position: 0 }], |_, new, _| row = new)?;
                let decoded =
                    record.format.decode(record.words, &decays, (&mut rows, row), &mut supply);
                decoded.map(|()| moved.push(key)).inspect_err(|_| shard.free(key, row))
            });
            let cold = shard.cold.insert(cold);
            moved.into_iter().for_each(|key| _ = cold.remove(key));
            outcome
        });
        outcomes.into_iter().collect()
    }

    /// Writes the pulled rows of the keys at these positions that are on the SSD, and leaves them there.
    pub(super) fn pull_cold(
        &self,
        keys: &[u64],
        positions: &[usize],
        out: &mut [f32],
        cancel: &Cancel,
    ) -> Result<()> {
        let (width, decays) = (self.layout.pulled_width(), self.decays());
        self.read_cold(positions.iter().map(|&at| (keys[at], at)), cancel, |position, record| {
            let Fields { show, click, embed_w, .. } = Fields::of(record.words).caught_up(&decays);
            let (scalars, weights) = out[position * width..][..width].split_at_mut(PULLED_SCALARS);
            scalars.copy_from_slice(&[show as f32, click as f32, embed_w]);
            let parts = record.format.parts[1..].iter();
            let stored = parts.flat_map(|part| &record.words[part.weights.clone()]);
            weights.iter_mut().zip(stored).for_each(|(weight, stored)| *weight = *stored);
        })
    }

    /// Before these keys are removed: notes those on the SSD that serving must hear of.
    pub(super) fn withdraw_cold(&self, keys: &[u64], cancel: &Cancel) -> Result<()> {
        if !self.has_tier() || lock(&self.journal).published.is_none() {
            return Ok(());
        }
        let mut served = Vec::new();
        self.read_cold(keys.iter().copied().zip(0..), cancel, |_, record| {
            let Fields { key, flags, .. } = Fields::of(record.words);
            served.extend((flags & Head::SERVED != 0).then_some(key));
        })?;
        lock(&self.journal).withdrawn.extend(served);
        Ok(())
    }

    fn read_cold(
        &self,
        keys: impl Iterator<Item = (u64, usize)>,
        cancel: &Cancel,
        mut visit: impl FnMut(usize, Block<'_>),
    ) -> Result<()> {
        for (shard, (keys, positions)) in self.shards.iter().zip(self.by_shard(keys)) {
            let Shard { cold: Some(cold), .. } = &*read(shard) else { continue };
            cold.fetch(&keys, cancel, |at, record| {
                visit(positions[at], record);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn decays(&self) -> Vec<f64> {
        read(&self.clock).decays.clone()
    }
}

pub(crate) fn not_beside_open_pass() -> Error {
    Error::OverLimit("these keys do not fit in memory_limit beside those of the open pass".into())
}
