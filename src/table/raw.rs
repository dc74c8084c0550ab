//! Pull, push and remove by raw key, from any number of threads.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::gather::Gather;
use super::groups::{GROUP_SIZE, MAX_GROUPS};
use super::hold::Reservation;
use super::index::NO_ROW;
use super::rows::{VectorSupply, ZERO_ROW};
use super::shard::Placed;
use super::sums::NO_SLOT;
use super::update::Update;
use super::{Bags, Bins, Gradients, Occurrence, Step, Table};
use crate::error::{Error, Result, require};
use crate::optimizer::Head;
use crate::runtime::{Cancel, lock, write};

/// Keys in one task.
const GRAIN: usize = 8192;
const MAX_PARTS: usize = 1024;

/// One gradient row per key, with its counts.
#[derive(Clone, Copy, Default)]
pub struct KeyGradients<'a> {
    /// Embed_w's gradient and then the vector's, for each key.
    pub values: &'a [f32],
    /// One each, if absent.
    pub shows: Option<&'a [f64]>,
    pub clicks: Option<&'a [f64]>,
    pub slots: Option<&'a [u32]>,
}

impl Gradients for KeyGradients<'_> {
    #[inline(always)]
    fn values(&self, source: u32, width: usize) -> &[f32] {
        &self.values[source as usize * (1 + width)..][..1 + width]
    }

    #[inline(always)]
    fn counts(&self, source: u32) -> (f64, f64, u32) {
        let source = source as usize;
        (
            self.shows.map_or(1.0, |shows| shows[source]),
            self.clicks.map_or(0.0, |clicks| clicks[source]),
            self.slots.map_or(NO_SLOT, |slots| slots[source]),
        )
    }
}

impl KeyGradients<'_> {
    fn validate(&self, keys: &[u64], width: usize) -> Result<()> {
        require!(
            self.values.len() == keys.len() * width,
            "grads must have shape ({}, {width})",
            keys.len()
        );
        for (name, len) in [
            ("shows", self.shows.map(<[_]>::len)),
            ("clicks", self.clicks.map(<[_]>::len)),
            ("slots", self.slots.map(<[_]>::len)),
        ] {
            let len = len.unwrap_or(keys.len());
            require!(len == keys.len(), "{name} has {len} values for {} keys", keys.len());
        }
        for (name, counts) in [("shows", self.shows), ("clicks", self.clicks)] {
            let mut counts = counts.unwrap_or_default().iter().zip(keys);
            if let Some((count, key)) = counts.find(|(count, _)| !(0.0..=1e18).contains(*count)) {
                return Err(Error::Data(format!(
                    "{name} must be from 0 to 1e18, but key {key} has {count}; nothing was updated"
                )));
            }
        }
        Ok(())
    }
}

impl Table {
    /// Writes one pulled row per key; zeros for a key that does not exist.
    pub fn pull(&self, keys: &[u64], out: &mut [f32], cancel: &Cancel) -> Result<()> {
        let width = self.layout.pulled_width();
        require!(out.len() == keys.len() * width, "out must have shape ({}, {width})", keys.len());
        let _entry = self.enter(cancel)?;
        self.pool.try_for_each(keys.chunks(GRAIN).zip(out.chunks_mut(GRAIN * width)), |part| {
            cancel.check()?;
            let ((keys, out), mut missing) = (part, Vec::new());
            let note_missing = |position| missing.extend(self.has_tier().then_some(position));
            self.look_up(keys, &mut vec![0; keys.len()], note_missing, |rows| {
                for row in rows.iter_mut() {
                    *row = if *row == NO_ROW { ZERO_ROW } else { *row };
                }
                // With no pass open, the shards' read locks cover their rows.
                Gather { table: self, bags: Bags::singles(rows), has_counts: true, out }.run();
            });
            if missing.is_empty() { Ok(()) } else { self.pull_cold(keys, &missing, out, cancel) }
        })
    }

    /// The checks of a push. Returns false if it is to be skipped for a bad gradient.
    pub fn accepts(&self, keys: &[u64], gradients: KeyGradients<'_>) -> Result<bool> {
        let width = 1 + self.layout.width();
        gradients.validate(keys, width)?;
        let faults = self.pool.map(gradients.values.chunks(GRAIN * width).zip(0..), |part| {
            let (values, task): (_, usize) = part;
            Some(task * GRAIN * width + self.find_bad_gradient(values, 1.0)?)
        });
        let Some(position) = faults.flatten().next() else { return Ok(true) };
        let slot = gradients.slots.map(|slots| format!(" in slot {}", slots[position / width]));
        let place = format!("key {}{}", keys[position / width], slot.unwrap_or_default());
        self.refuse_gradient(gradients.values[position], &place).map(|()| false)
    }

    /// Sums each key's gradients and updates it once. Once it has begun to write, it finishes.
    pub fn push(&self, keys: &[u64], gradients: KeyGradients<'_>, cancel: &Cancel) -> Result<()> {
        let _entry = self.enter(cancel)?;
        if !self.accepts(keys, gradients)? {
            return Ok(());
        }
        // Under a limit, the rows of a large push come into memory part by part.
        let parts = self.parts_for(keys.len()).next_power_of_two().min(MAX_PARTS);
        let groups = self.group_by_shard(keys, parts, cancel)?;
        let size = groups.bin_count() / parts;
        (0..parts).try_for_each(|part| {
            let chosen = part * size..(part + 1) * size;
            if self.has_tier() {
                let entries = chosen.clone().flat_map(|group| groups.bin(group)).flatten();
                let keys: Vec<_> = entries.map(|entry| entry.key).collect();
                self.admit(&keys, true, &Cancel::default())?;
            }
            self.update_groups(&groups, chosen, keys.len() / parts, gradients)
        })
    }

    fn update_groups(
        &self,
        groups: &Bins<Placed>,
        chosen: Range<usize>,
        keys: usize,
        gradients: KeyGradients<'_>,
    ) -> Result<()> {
        let step = Step { scale: 1.0, count: true, learn: true };
        let outcomes = self.map_shards(keys, |number| {
            let mut shard = write(&self.shards[number]);
            let (mut keys, mut rows, mut occurrences) = (Vec::new(), Vec::new(), Vec::new());
            for group in chosen.clone().skip(number).step_by(self.shards.len()) {
                keys.clear();
                occurrences.clear();
                for list in groups.bin(group) {
                    keys.extend(list.iter().map(|entry| entry.key));
                    let unplaced = |entry: &Placed| Occurrence { row: 0, source: entry.position };
                    occurrences.extend(list.iter().map(unplaced));
                }
                if keys.is_empty() {
                    continue;
                }
                rows.resize(keys.len(), NO_ROW);
                let mut missing = Vec::new();
                self.look_up_in(&shard, &keys, &mut rows, |position| {
                    missing.push(Placed { key: keys[position], position: position as u32 });
                });
                if !missing.is_empty() {
                    let found = |entry: Placed, row, _| rows[entry.position as usize] = row;
                    shard.find_or_reserve(self, &missing, found)?;
                    self.prepare_to_write(&Cancel::default())?;
                }
                occurrences.iter_mut().zip(&rows).for_each(|(entry, &row)| entry.row = row);
                let lists = &[&*occurrences];
                // With no pass open, the shard's write lock covers its rows.
                Update { table: self, lists, gradients, step }.run()?;
            }
            Ok(())
        });
        outcomes.into_iter().collect()
    }

    /// Removes the keys and returns how many existed. A row that a fed pass holds is reset.
    pub fn remove(&self, keys: &[u64], cancel: &Cancel) -> Result<u64> {
        let _entry = self.enter(cancel)?;
        self.remove_keys(keys, cancel)
    }

    pub(super) fn remove_keys(&self, keys: &[u64], cancel: &Cancel) -> Result<u64> {
        let groups = self.group_by_shard(keys, 1, cancel)?;
        self.withdraw_cold(keys, cancel)?;
        // Kept to the end, so that no feed starts and picks up a row that is being freed.
        let mut holds = lock(&self.holds);
        let held = holds.held_rows(self);
        let outcomes = self.map_shards(keys.len(), |number| {
            let mut shard = write(&self.shards[number]);
            let mut supply = VectorSupply::new(&self.store);
            let (mut removed, mut served, mut kept) = (Vec::new(), Vec::new(), Vec::new());
            let bins = (number..groups.bin_count()).step_by(self.shards.len());
            for &Placed { key, .. } in bins.flat_map(|bin| groups.bin(bin)).flatten() {
                let Some(row) = shard.index.find(key) else {
                    if shard.cold.as_mut().is_some_and(|cold| cold.remove(key)) {
                        removed.push(key);
                    }
                    continue;
                };
                let head = shard.erase(self, row, &mut supply);
                if head.exists() {
                    removed.push(key);
                    served.extend((head.flags & Head::SERVED != 0).then_some(key));
                    if held.contains(row) {
                        kept.push(Reservation { key, row });
                    } else {
                        shard.free(key, row);
                    }
                }
            }
            if self.has_tier() {
                shard.share_free_rows(&self.store);
            }
            let count = removed.len() as u64;
            let (left, epoch) = (self.len.fetch_sub(count, Ordering::Relaxed), self.now().epoch);
            lock(&self.journal).note_removals(epoch, removed, &served, left.saturating_sub(count));
            (count, kept)
        });
        let (removed, kept): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
        holds.add_leftovers(kept);
        Ok(removed.into_iter().sum())
    }

    /// Groups the keys so that group `g` has only keys of shard `g % shards`. Each shard has at
    /// least `parts` groups, which is a power of two.
    fn group_by_shard(&self, keys: &[u64], parts: usize, cancel: &Cancel) -> Result<Bins<Placed>> {
        require!(keys.len() < u32::MAX as usize, "one call takes fewer than {} keys", u32::MAX);
        let wanted = (keys.len() / GROUP_SIZE).next_power_of_two();
        let groups = wanted.min(MAX_GROUPS).max(parts * self.shards.len());
        let tasks = self.pool.task_count(keys.len(), GRAIN);
        let size = keys.len().div_ceil(tasks).max(1);
        let mut bins = Bins::default();
        let parts = keys.chunks(size).zip(bins.reset(tasks, groups)).enumerate();
        self.pool.try_for_each(parts, |(task, (keys, lists))| {
            lists.iter_mut().for_each(|list| list.reserve(keys.len() / groups * 5 / 4 + 4));
            for (position, &key) in (task * size..).zip(keys) {
                cancel.check_at(position)?;
                let group = self.shards.hasher.hash(key) as usize & (groups - 1);
                lists[group].push(Placed { key, position: position as u32 });
            }
            Ok(())
        })?;
        cancel.check().map(|()| bins)
    }

    /// Runs `task` on each shard's number, in parallel if that many keys are worth it.
    pub(super) fn map_shards<R: Send>(
        &self,
        keys: usize,
        task: impl Fn(usize) -> R + Sync,
    ) -> Vec<R> {
        let numbers = 0..self.shards.len();
        if keys < GRAIN {
            numbers.map(task).collect()
        } else {
            self.pool.map(numbers, task).collect()
        }
    }
}
