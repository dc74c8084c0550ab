//! Bags of raw keys that are looked up once, for a pull and for the push of its gradient.
//!
//! Unlike a pass, this pins nothing and reserves nothing, so any call may come between the two. The
//! push trusts the pull's row numbers only if the table has not changed since.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

use super::access::KeyCallGuard;
use super::kernels::update::Update;
use super::kernels::vectors::{Bare, SumVectors};
use super::store::index::NO_ROW;
use super::store::rows::{ZERO_ROW, seed_of};
use super::store::shard::KeyPosition;
use super::store::weights::InitialWeights;
use super::{
    Admission, Bags, ExclusiveTable, Gradients, NO_SLOT, Occurrence, RowGroups, Step, Table,
};
use crate::error::{Result, require};
use crate::runtime::{Cancel, lock};

/// The least number of keys that is worth a task.
const GRAIN: usize = 2048;

thread_local! {
    static GROUPS: RefCell<RowGroups> = RefCell::default();
}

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

/// The gradient of each bag of some pulls, one pull after another.
#[derive(Clone, Copy)]
pub struct BagGradients<'a> {
    pub values: &'a [f32],
    /// What each occurrence in a bag counts for; one, if absent.
    pub shows: Option<&'a [f32]>,
}

impl Gradients for BagGradients<'_> {
    const HAS_EMBED_W: bool = false;

    #[inline(always)]
    fn values(&self, bag: u32, width: usize) -> &[f32] {
        &self.values[bag as usize * width..][..width]
    }

    #[inline(always)]
    fn counts(&self, bag: u32) -> (f64, f64, u32) {
        (self.shows.map_or(1.0, |shows| shows[bag as usize].into()), 0.0, NO_SLOT)
    }

    fn uncounted(&self) -> Option<impl Fn(u32) -> f32> {
        None::<fn(u32) -> f32>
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
            false => self.lock_for_key_call(cancel)?,
        };
        if let KeyCallGuard::Exclusive(exclusive) = &mut guard {
            exclusive.make_resident(&bags.keys, cancel)?;
        }
        let version = (is_training && !self.has_tier()).then(|| self.version());
        let is_eager = is_training && self.config.eager_vectors;
        let rows = self.find_and_sum(&mut guard, &bags, is_eager, out);
        Ok(Found { table: Arc::clone(self), bags, rows, version })
    }

    fn find_and_sum(
        &self,
        guard: &mut KeyCallGuard<'_>,
        bags: &KeyBags,
        is_eager: bool,
        out: &mut [f32],
    ) -> FoundRows {
        let no_pass = guard.no_open_pass();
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
        let absent = self.pool().map(tasks.into_iter(), |(first, rows, out)| {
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

    /// Sums each key's gradients, times `scale`, and updates it once. The caller has checked them.
    pub fn push_bags(
        &self,
        pulls: &[&Found],
        gradients: BagGradients<'_>,
        scale: f32,
        cancel: &Cancel,
    ) -> Result<()> {
        let bags: usize = pulls.iter().map(|found| found.bags.bag_count()).sum();
        let keys: usize = pulls.iter().map(|found| found.bags.key_count()).sum();
        require!(bags.max(keys) < 1 << 31, "one step takes fewer than 2^31 ids and bags");
        require!(
            gradients.values.len() == bags * self.layout.width()
                && gradients.shows.is_none_or(|shows| shows.len() == bags)
                && pulls.iter().all(|found| std::ptr::eq(&*found.table, self)),
            "these gradients are not those of this table's pulls"
        );
        let mut guard = KeyCallGuard::Exclusive(self.lock_exclusive(cancel)?);
        let version = Some(self.version());
        if let KeyCallGuard::Exclusive(exclusive) = &mut guard
            && self.has_tier()
        {
            let keys: Vec<_> = pulls.iter().flat_map(|found| &found.bags.keys).copied().collect();
            exclusive.make_resident(&keys, cancel)?;
        }
        let mut rows: Vec<_> = (pulls.iter())
            .map(|&Found { bags, rows, version: then, .. }| {
                if *then == version {
                    return Cow::Borrowed(rows);
                }
                let mut unused = vec![0.0; bags.bag_count() * self.layout.width()];
                Cow::Owned(self.find_and_sum(&mut guard, bags, false, &mut unused))
            })
            .collect();
        let KeyCallGuard::Exclusive(exclusive) = &mut guard else { unreachable!() };
        let number = self.count_step();
        exclusive.reserve_absent(pulls, &mut rows, gradients, number)?;

        let mut groups = GROUPS.take();
        self.group(pulls, &rows, keys, &mut groups);
        let step = Step { scale, count: true, learn: true, number, has_admission: false };
        let token = exclusive.write_token();
        let outcome = self.pool().try_for_each(0..groups.count(), |group| {
            // SAFETY: no row is in two groups.
            #[allow(unsafe_code)]
            let token = unsafe { token.for_task() };
            Update { token, lists: &groups.lists(group), gradients, step }.run()
        });
        GROUPS.set(groups);
        outcome
    }

    /// Each occurrence has its bag as its source.
    fn group(
        &self,
        pulls: &[&Found],
        rows: &[Cow<'_, FoundRows>],
        keys: usize,
        to: &mut RowGroups,
    ) {
        let mut tasks = Vec::new();
        for ((found, rows), earlier) in pulls.iter().zip(rows).zip(bags_before(pulls)) {
            let bags = found.bags.with_rows(&rows.numbers);
            let (firsts, size) = found.bags.tasks(self);
            tasks.extend(firsts.map(|first| {
                (bags.slice(first..bags.len().min(first + size)), earlier + first as u32)
            }));
        }
        let writers = to.writers(self, tasks.len(), keys);
        self.pool().for_each(tasks.into_iter().zip(writers), |((bags, first), mut writer)| {
            let mut add = |row, source| {
                if row != ZERO_ROW {
                    writer.add(Occurrence { row, source });
                }
            };
            if bags.offsets.is_none() {
                return bags.rows.iter().zip(first..).for_each(|(&row, source)| add(row, source));
            }
            for (bag, source) in (0..bags.len()).zip(first..) {
                let rows = &bags.rows[bags.start(bag)..bags.start(bag + 1)];
                rows.iter().for_each(|&row| add(row, source));
            }
        });
    }
}

fn bags_before(pulls: &[&Found]) -> impl Iterator<Item = u32> {
    let counts = pulls.iter().map(|found| found.bags.bag_count() as u32);
    counts.scan(0, |total, count| Some(std::mem::replace(total, *total + count)))
}

/// An occurrence of a key that does not exist.
#[derive(Clone, Copy)]
struct Newcomer {
    entry: KeyPosition,
    pull: u32,
    source: u32,
}

impl ExclusiveTable<'_> {
    /// Gives rows to the absent keys that are admitted.
    fn reserve_absent(
        &mut self,
        pulls: &[&Found],
        rows: &mut [Cow<'_, FoundRows>],
        gradients: BagGradients<'_>,
        step: u64,
    ) -> Result<()> {
        let table = self.table();
        let count = rows.iter().map(|rows| rows.absent.len()).sum();
        if count == 0 {
            return Ok(());
        }
        let mut by_shard: Vec<_> = table.shards.iter().map(|_| Vec::new()).collect();
        for ((rows, earlier), pull) in rows.iter().zip(bags_before(pulls)).zip(0..) {
            for &(entry, bag) in &rows.absent {
                let newcomer = Newcomer { entry, pull, source: earlier + bag };
                by_shard[table.shards.number_of(entry.key)].push(newcomer);
            }
        }
        let by_shard: Vec<_> = by_shard.into_iter().map(std::sync::Mutex::new).collect();
        // As in a push by key, the step's number is the place of the draws.
        let admission = Admission::of(&table.config).map(|admission| admission.at(!step));
        let no_pass = self.no_open_pass();
        let outcomes = table.map_shards(count, |shard| {
            let mut newcomers = std::mem::take(&mut *lock(&by_shard[shard]));
            if let Some(admission) = admission {
                newcomers = admitted(newcomers, admission, gradients);
            }
            let entries: Vec<_> = newcomers.iter().map(|newcomer| newcomer.entry).collect();
            let mut numbers = Vec::with_capacity(entries.len());
            let found = |_, row, _| numbers.push(row);
            no_pass.lock_shard(shard).find_or_reserve(table, &entries, found)?;
            Ok((newcomers, numbers))
        });
        for (newcomers, numbers) in outcomes.into_iter().collect::<Result<Vec<_>>>()? {
            for (Newcomer { entry, pull, .. }, row) in newcomers.into_iter().zip(numbers) {
                rows[pull as usize].to_mut().numbers[entry.position as usize] = row;
            }
        }
        table.prepare_to_write(&Cancel::default())
    }
}

/// A key has one draw for each of its shows in the step, however they were divided among bags.
fn admitted(
    mut newcomers: Vec<Newcomer>,
    admission: Admission,
    gradients: BagGradients<'_>,
) -> Vec<Newcomer> {
    newcomers.sort_unstable_by_key(|newcomer| newcomer.entry.key);
    let is_admitted = |of_key: &&[Newcomer]| {
        let shows: f64 = of_key.iter().map(|newcomer| gradients.counts(newcomer.source).0).sum();
        (0..shows as usize).any(|index| admission.admits(of_key[0].entry.key, index))
    };
    let by_key = newcomers.chunk_by(|a, b| a.entry.key == b.entry.key);
    by_key.filter(is_admitted).flatten().copied().collect()
}
