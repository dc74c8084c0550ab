//! Bags of raw keys that are looked up once, for a pull and for the push of its gradient.
//!
//! Unlike a pass, this pins nothing and reserves nothing, so any call may come between the two. The
//! push trusts the pull's row numbers only if the table has not changed since.

mod push;

use std::sync::Arc;

pub use push::BagGradients;

use super::access::{KeyCallGuard, NoOpenPass};
use super::kernels::vectors::{Bare, SumVectors};
use super::store::index::NO_ROW;
use super::store::rows::{ZERO_ROW, seed_of};
use super::store::shard::KeyPosition;
use super::store::weights::InitialWeights;
use super::{Bags, Table};
use crate::error::{Result, require};
use crate::runtime::Cancel;

/// The least number of keys that is worth a task.
const GRAIN: usize = 2048;

pub struct KeyBags {
    keys: Vec<u64>,
    /// As in [`Bags`].
    offsets: Option<Vec<u32>>,
    /// This key never learns. It adds nothing to a pooled bag, and otherwise reads its stored row.
    padding: Option<u64>,
    is_pooled: bool,
}

impl KeyBags {
    /// `starts` says where each bag begins. Without it, each key is an output row of its own.
    pub fn new(keys: &[u64], starts: Option<&[i64]>, padding: Option<u64>) -> Result<Self> {
        let count = keys.len().max(starts.map_or(0, <[_]>::len));
        require!(count < 1 << 31, "one call takes fewer than 2^31 ids and bags");
        let is_one_each = |starts: &&[i64]| {
            starts.len() == keys.len()
                && starts.iter().zip(0..).fold(true, |all, (&start, at)| all & (start == at))
        };
        let mut offsets = None;
        if let Some(starts) = starts.filter(|starts| !is_one_each(starts)) {
            require!(
                starts.first().is_none_or(|&first| first == 0)
                    && starts.is_sorted()
                    && starts.last().is_none_or(|&last| last as usize <= keys.len()),
                "offsets must start at 0, never fall, and stay within the {} ids",
                keys.len()
            );
            let end = if starts.is_empty() { 0 } else { keys.len() as u32 };
            offsets = Some(starts.iter().map(|&start| start as u32).chain([end]).collect());
        }
        let keys = if starts.is_some_and(<[_]>::is_empty) { Vec::new() } else { keys.to_vec() };
        Ok(Self { keys, offsets, padding, is_pooled: starts.is_some() })
    }

    pub fn bag_count(&self) -> usize {
        self.offsets.as_ref().map_or(self.keys.len(), |offsets| offsets.len() - 1)
    }

    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    fn key_count(&self) -> usize {
        self.keys.len()
    }

    fn with_rows<'a>(&'a self, rows: &'a [u32]) -> Bags<'a> {
        Bags { rows, offsets: self.offsets.as_deref(), weights: None }
    }

    /// The first bag of each task, and the bags in one.
    fn tasks(&self, table: &Table) -> (impl Iterator<Item = usize> + use<>, usize) {
        let bags = self.bag_count();
        let size = bags.div_ceil(table.pool().task_count(self.keys.len().max(bags), GRAIN)).max(1);
        ((0..bags).step_by(size), size)
    }
}

/// What a pull has found.
pub struct Found {
    table: Arc<Table>,
    bags: KeyBags,
    rows: FoundRows,
    /// The table's at the time. `None` if the rows may move without a trace.
    version: Option<u64>,
}

#[derive(Clone)]
struct FoundRows {
    /// [`ZERO_ROW`] for padding, and for keys that do not exist.
    numbers: Vec<u32>,
    /// The keys that do not exist, each with its position and its bag.
    absent: Vec<(KeyPosition, u32)>,
}

impl Found {
    pub fn bags(&self) -> &KeyBags {
        &self.bags
    }
}

impl Table {
    /// Writes the sum of each bag's vectors. In training, with eager vectors, a key that has none
    /// reads its initial one.
    pub fn pull_bags(
        self: &Arc<Self>,
        bags: KeyBags,
        is_training: bool,
        out: &mut [f32],
        cancel: &Cancel,
    ) -> Result<Found> {
        let (count, width) = (bags.bag_count(), self.layout.width());
        require!(width > 0 && out.len() == count * width, "out must have shape ({count}, {width})");
        // Only under the exclusive lock does the version tell of every change.
        let mut guard = match is_training {
            true => KeyCallGuard::Exclusive(self.lock_exclusive(cancel)?),
            false if self.has_tier() => self.lock_for_key_call(cancel)?,
            false => self.lock_for_pull(cancel)?,
        };
        if let KeyCallGuard::Exclusive(exclusive) = &mut guard {
            exclusive.make_resident(&bags.keys, cancel)?;
        }
        let version = (is_training && !self.has_tier()).then(|| self.version());
        let is_eager = is_training && self.config.eager_vectors;
        let rows = self.find_and_sum(guard.no_open_pass(), &bags, is_eager, out);
        Ok(Found { table: Arc::clone(self), bags, rows, version })
    }

    fn find_and_sum(
        &self,
        no_pass: NoOpenPass<'_>,
        bags: &KeyBags,
        is_eager: bool,
        out: &mut [f32],
    ) -> FoundRows {
        let width = self.layout.width();
        let mut numbers = vec![0; bags.keys.len()];
        let (firsts, size) = bags.tasks(self);
        let bounds = bags.with_rows(&[]);
        let mut rest = &mut *numbers;
        let tasks: Vec<_> = (firsts.zip(out.chunks_mut(size * width)))
            .map(|(first, out)| {
                let len = bounds.start(first + out.len() / width) - bounds.start(first);
                (first, rest.split_off_mut(..len).unwrap_or_default(), out)
            })
            .collect();
        let absent = self.pool().map(tasks, |(first, rows, out)| {
            let start = bounds.start(first);
            let keys = &bags.keys[start..][..rows.len()];
            let drop_padding = |rows: &mut [u32]| {
                let Some(padding) = bags.padding else { return };
                let padded = rows.iter_mut().zip(keys).filter(|(_, key)| **key == padding);
                padded.for_each(|(row, _)| *row = ZERO_ROW);
            };
            let shards = no_pass.read_all_shards();
            self.look_up_in(shards.iter(), keys, rows, drop);
            rows.iter_mut().for_each(|row| *row = if *row == NO_ROW { ZERO_ROW } else { *row });
            if bags.is_pooled {
                drop_padding(rows);
            }
            let offsets = bounds.offsets.map(|all| &all[first..=first + out.len() / width]);
            let own = Bags { rows, offsets, weights: None };
            let bare = SumVectors { token: shards.read_token(), bags: own, out }.run();
            drop(shards);
            drop_padding(rows);

            let mut initial = InitialWeights::new(self.layout, self.config.initial_range);
            let mut absent = Vec::new();
            for Bare { bag, position, exists } in bare {
                let key = keys[position];
                if Some(key) == bags.padding {
                    continue;
                }
                if is_eager {
                    let weights = initial.draw(seed_of(key, self.config.seed));
                    let sums = out[bag * width..].iter_mut();
                    sums.zip(weights).for_each(|(sum, weight)| *sum += weight);
                }
                if !exists {
                    // It may have a row that a pass has reserved, and can give back at any time.
                    rows[position] = ZERO_ROW;
                    let position = (start + position) as u32;
                    absent.push((KeyPosition { key, position }, (first + bag) as u32));
                }
            }
            absent
        });
        let absent = absent.flatten().collect();
        FoundRows { numbers, absent }
    }
}
