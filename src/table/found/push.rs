//! Updates the rows that pulls have found, and creates those that they lacked.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Mutex;

use super::{Found, FoundRows};
use crate::error::{Result, require};
use crate::runtime::{Cancel, lock};
use crate::table::kernels::update::Update;
use crate::table::store::rows::ZERO_ROW;
use crate::table::store::shard::KeyPosition;
use crate::table::{
    Admission, ExclusiveTable, Gradients, NO_SLOT, Occurrence, RowGroups, Step, Table,
};

thread_local! {
    static GROUPS: RefCell<RowGroups> = RefCell::default();
}

/// The gradient of each bag of some pulls, one pull after another.
#[derive(Clone, Copy)]
pub struct BagGradients<'a> {
    pub values: &'a [f32],
    /// What each occurrence in a bag counts for; one, if absent.
    pub shows: Option<&'a [f32]>,
}

impl Gradients for BagGradients<'_> {
    type Value = f32;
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
        let mut exclusive = self.lock_exclusive(cancel)?;
        let version = Some(self.version());
        if self.has_tier() {
            let keys: Vec<_> = pulls.iter().flat_map(|found| &found.bags.keys).copied().collect();
            exclusive.make_resident(&keys, cancel)?;
        }
        let mut rows: Vec<_> = (pulls.iter())
            .map(|&Found { bags, rows, version: then, .. }| {
                if *then == version {
                    return Cow::Borrowed(rows);
                }
                let mut unused = vec![0.0; bags.bag_count() * self.layout.width()];
                Cow::Owned(self.find_and_sum(exclusive.no_open_pass(), bags, false, &mut unused))
            })
            .collect();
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
        let by_shard: Vec<_> = by_shard.into_iter().map(Mutex::new).collect();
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
