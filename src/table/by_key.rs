//! Pull, push and remove by key, from any number of threads.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::access::{KeyCallGuard, NoOpenPass};
use super::kernels::gather::Gather;
use super::kernels::group::{GROUP_SIZE, MAX_GROUPS};
use super::kernels::update::Update;
use super::pins::Reservation;
use super::store::index::NO_ROW;
use super::store::rows::{VectorAllocator, ZERO_ROW};
use super::store::shard::KeyPosition;
use super::{Admission, Bags, Bins, Gradients, Head, NO_SLOT, Occurrence, Step, Table};
use crate::error::{Error, Result, require};
use crate::runtime::{Cancel, lock};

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
    /// See [`Gradients::uncounted`].
    pub uncounted: Option<&'a [f32]>,
}

impl Gradients for KeyGradients<'_> {
    type Value = f32;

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

    fn uncounted(&self) -> Option<impl Fn(u32) -> f32> {
        self.uncounted.map(|shows| |source| shows[source as usize])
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
        let mut guard = self.lock_for_pull(cancel)?;
        let no_pass = guard.no_open_pass();
        let tasks = keys.chunks(GRAIN).zip(out.chunks_mut(GRAIN * width));
        self.pool().try_for_each(tasks, |(keys, out)| {
            cancel.check()?;
            let mut rows = vec![0; keys.len()];
            let mut missing = Vec::new();
            let shards = no_pass.read_all_shards();
            self.look_up_in(shards.iter(), keys, &mut rows, |position| {
                missing.extend(self.has_tier().then_some(position))
            });
            for row in &mut rows {
                *row = if *row == NO_ROW { ZERO_ROW } else { *row };
            }
            Gather {
                token: shards.read_token(),
                bags: Bags::singles(&rows),
                has_counts: true,
                out,
            }
            .run();
            drop(shards);
            if missing.is_empty() {
                Ok(())
            } else {
                self.pull_from_ssd(keys, &missing, out, cancel)
            }
        })
    }

    /// The checks of a push. Returns false if it is to be skipped for a bad gradient.
    pub fn accepts(&self, keys: &[u64], gradients: KeyGradients<'_>) -> Result<bool> {
        let width = 1 + self.layout.width();
        gradients.validate(keys, width)?;
        let faults = self.pool().map(gradients.values.chunks(GRAIN * width).zip(0..), |part| {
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
        let mut guard = self.lock_for_key_call(cancel)?;
        if !self.accepts(keys, gradients)? {
            return Ok(());
        }
        // Under a limit, the rows of a large push come into memory part by part.
        let parts = self.parts_for(keys.len()).next_power_of_two().min(MAX_PARTS);
        let groups = self.group_by_shard(keys, parts, cancel)?;
        let size = groups.bin_count() / parts;
        let number = self.count_step();
        let step = Step { scale: 1.0, count: true, learn: true, number, has_admission: false };
        (0..parts).try_for_each(|part| {
            let chosen = part * size..(part + 1) * size;
            if let KeyCallGuard::Exclusive(exclusive) = &mut guard {
                let entries = chosen.clone().flat_map(|group| groups.bin(group)).flatten();
                let keys: Vec<_> = entries.map(|entry| entry.key).collect();
                exclusive.make_resident(&keys, &Cancel::default())?;
            }
            guard.no_open_pass().update_groups(&groups, chosen, keys.len() / parts, gradients, step)
        })
    }

    /// Removes the keys and returns how many existed. A row that a pass has pinned is reset.
    pub fn remove(&self, keys: &[u64], cancel: &Cancel) -> Result<u64> {
        self.lock_for_key_call(cancel)?.no_open_pass().remove(keys, cancel)
    }

    /// Groups the keys so that group `g` has only keys of shard `g % shards`. Each shard has at
    /// least `parts` groups, which is a power of two.
    fn group_by_shard(
        &self,
        keys: &[u64],
        parts: usize,
        cancel: &Cancel,
    ) -> Result<Bins<KeyPosition>> {
        require!(keys.len() < u32::MAX as usize, "one call takes fewer than {} keys", u32::MAX);
        let wanted = (keys.len() / GROUP_SIZE).next_power_of_two();
        let groups = wanted.min(MAX_GROUPS).max(parts * self.shards.len());
        let tasks = self.pool().task_count(keys.len(), GRAIN);
        let size = keys.len().div_ceil(tasks).max(1);
        let mut bins = Bins::default();
        let parts = keys.chunks(size).zip(bins.reset(tasks, groups)).enumerate();
        self.pool().try_for_each(parts, |(task, (keys, lists))| {
            lists.iter_mut().for_each(|list| list.reserve(keys.len() / groups * 5 / 4 + 4));
            for (position, &key) in (task * size..).zip(keys) {
                cancel.check_at(position)?;
                let group = self.shards.hasher.hash(key) as usize & (groups - 1);
                lists[group].push(KeyPosition { key, position: position as u32 });
            }
            Ok(())
        })?;
        cancel.check().map(|()| bins)
    }
}

impl NoOpenPass<'_> {
    fn update_groups(
        self,
        groups: &Bins<KeyPosition>,
        chosen: Range<usize>,
        keys: usize,
        gradients: KeyGradients<'_>,
        step: Step,
    ) -> Result<()> {
        let table = self.table();
        // A call has no records, so its number is the place. Keys that are turned away get no row.
        let admission = Admission::of(&table.config).map(|admission| admission.at(!step.number));
        let outcomes = table.map_shards(keys, |number| {
            let mut shard = self.lock_shard(number);
            let mut keys = Vec::new();
            let mut rows = Vec::new();
            let mut occurrences = Vec::new();
            let mut admitted = Vec::new();
            for group in chosen.clone().skip(number).step_by(table.shards.len()) {
                keys.clear();
                occurrences.clear();
                let mut add = |list: &[KeyPosition]| {
                    keys.extend(list.iter().map(|entry| entry.key));
                    let unplaced =
                        |entry: &KeyPosition| Occurrence { row: 0, source: entry.position };
                    occurrences.extend(list.iter().map(unplaced));
                };
                if let Some(admission) = admission {
                    admitted.clear();
                    admitted.extend(groups.bin(group).flatten());
                    admission.filter(&mut admitted, &mut shard, gradients);
                    add(&admitted);
                } else {
                    groups.bin(group).for_each(add);
                }
                if keys.is_empty() {
                    continue;
                }
                rows.resize(keys.len(), NO_ROW);
                let mut missing = Vec::new();
                table.look_up_in([&*shard], &keys, &mut rows, |position| {
                    missing.push(KeyPosition { key: keys[position], position: position as u32 });
                });
                if !missing.is_empty() {
                    let found = |entry: KeyPosition, row, _| rows[entry.position as usize] = row;
                    shard.find_or_reserve(table, &missing, found)?;
                    table.prepare_to_write(&Cancel::default())?;
                }
                occurrences.iter_mut().zip(&rows).for_each(|(entry, &row)| entry.row = row);
                let lists = &[&*occurrences];
                Update { token: shard.write_token(), lists, gradients, step }.run()?;
            }
            Ok(())
        });
        outcomes.into_iter().collect()
    }

    pub fn remove(self, keys: &[u64], cancel: &Cancel) -> Result<u64> {
        let table = self.table();
        let groups = table.group_by_shard(keys, 1, cancel)?;
        table.withdraw_spilled(keys, cancel)?;
        // Kept to the end, so that no `pin_keys` starts and picks up a row that is being freed.
        let mut pins = lock(&table.pins);
        let outcomes = table.map_shards(keys.len(), |number| {
            let mut shard = self.lock_shard(number);
            let mut allocator = VectorAllocator::new(&table.store);
            let mut removed = Vec::new();
            let mut served = Vec::new();
            let mut kept = Vec::new();
            let bins = (number..groups.bin_count()).step_by(table.shards.len());
            for &KeyPosition { key, .. } in bins.flat_map(|bin| groups.bin(bin)).flatten() {
                let Some(row) = shard.index.find(key) else {
                    if shard.ssd.as_mut().is_some_and(|ssd| ssd.remove(key)) {
                        removed.push(key);
                    }
                    continue;
                };
                let head = shard.erase(row, &mut allocator);
                if head.exists() {
                    removed.push(key);
                    served.extend((head.flags & Head::SERVED != 0).then_some(key));
                    if pins.is_pinned(table, row) {
                        kept.push(Reservation { key, row });
                    } else {
                        shard.free(key, row);
                    }
                }
            }
            if table.has_tier() {
                shard.return_free_rows(&table.store);
            }
            let count = removed.len() as u64;
            let left = table.len.fetch_sub(count, Ordering::Relaxed);
            let epoch = table.now().epoch;
            lock(&table.journal).record_removals(
                epoch,
                removed,
                &served,
                left.saturating_sub(count),
            );
            (count, kept)
        });
        let (removed, kept): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
        pins.free_later(kept);
        Ok(removed.into_iter().sum())
    }
}
