//! Work for ThreadSanitizer, which `make test-races` runs: it reports any two accesses to one place
//! that nothing orders, whether or not they collided in this run.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use super::{
    Bags, Config, KeyGradients, KeyPartition, Occurrence, PinnedRows, RowGroups, Step, Table, Tier,
};
use crate::optimizer::{Optimizer, Rule};
use crate::runtime::{Cancel, Pool, Runtime};
use crate::simd::Simd;

const DIM: usize = 24;
const THREADS: usize = 3;
/// Enough for a push to be cut into several groups.
const PASS_KEYS: u64 = 5000;
const PASSES: u64 = 12;

/// Joins each thread by its handle, which the sanitizer sees, unlike the end of a scope.
fn side_by_side(count: usize, work: impl Fn(usize) + Sync) {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

fn new_table(tier: Option<Tier>) -> Arc<Table> {
    let sgd = Optimizer { rule: Rule::Sgd, ..Optimizer::default() };
    let config = Config { optimizer: sgd, embedx_optimizer: sgd, ..Config::new(DIM, 0) };
    Table::new(config, tier, KeyPartition::ALL, &Runtime::new(THREADS, Simd::fastest()).unwrap())
        .unwrap()
}

/// Each pass has some keys of the one before, some of much earlier ones, and some new ones.
fn keys_of(pass: u64) -> Vec<u64> {
    (0..PASS_KEYS).map(|key| (pass * 3500 + key) % 30_000).collect()
}

/// Pushes all but every tenth key, whose reservations must then be freed, and counts the shows.
/// Returns what `once_open` does.
fn train<R>(
    table: &Arc<Table>,
    pinned: PinnedRows,
    keys: &[u64],
    shows: &mut BTreeMap<u64, f32>,
    once_open: impl FnOnce() -> R,
) -> R {
    let mut rows = pinned.open_pass().unwrap().unwrap();
    let result = once_open();
    let numbers = Arc::clone(pinned.row_numbers());
    let pushed = || (0..keys.len()).filter(|position| position % 10 != 0);
    let values = vec![0.5; keys.len() * (1 + DIM)];
    let mut groups = RowGroups::default();
    for _ in 0..4 {
        let mut out = vec![0.0; keys.len() * (3 + DIM)];
        let tasks = numbers.chunks(1000).zip(out.chunks_mut(1000 * (3 + DIM)));
        table.pool().for_each(tasks, |(numbers, out)| {
            // SAFETY: the numbers are those of the pin that the pass was opened on.
            unsafe { rows.gather(Bags::singles(numbers), true, true, out) }
        });
        for (key, pulled) in keys.iter().zip(out.chunks(3 + DIM)) {
            assert_eq!(pulled[0], shows.get(key).copied().unwrap_or(0.0), "key {key}");
        }
        for mut writer in groups.writers(table, 1, keys.len()) {
            pushed().for_each(|at| writer.add(Occurrence { row: numbers[at], source: at as u32 }));
        }
        let gradients = KeyGradients { values: &values, ..Default::default() };
        let step = Step { scale: 1.0, count: true, learn: true, number: 0, has_admission: false };
        // SAFETY: as above.
        unsafe { rows.update(&groups, gradients, step) }.unwrap();
        pushed().for_each(|at| *shows.entry(keys[at]).or_default() += 1.0);
    }
    rows.is_due = Some(true);
    drop(pinned);
    result
}

fn train_beside_preloads(table: &Arc<Table>) {
    let cancel = &Cancel::default();
    let pin = |pass| table.pin_keys(&keys_of(pass), None, cancel).unwrap();
    let mut shows = BTreeMap::new();
    let mut pinned = pin(0);
    for pass in 0..PASSES {
        table.compact_if_pending(cancel).unwrap();
        if pinned.is_stale() {
            pinned = pin(pass);
        }
        pinned = thread::scope(|scope| {
            let preload = || scope.spawn(move || pin(pass + 1));
            train(table, pinned, &keys_of(pass), &mut shows, preload).join().unwrap()
        });
    }
    drop(pinned);
    assert_eq!(table.len(), shows.len() as u64);
    assert_eq!(table.stats().reserved_rows, 0);
}

/// A plain counter, which relies on the pool for its order.
#[derive(Default)]
struct Unsynchronized(Cell<u32>);

// SAFETY: a counter is used by one task of a job, and by the caller between jobs.
unsafe impl Sync for Unsynchronized {}

impl Unsynchronized {
    fn increment(&self) -> u32 {
        self.0.set(self.0.get() + 1);
        self.0.get()
    }
}

#[test]
fn the_pool_orders_its_tasks_before_its_callers() {
    let pool = Pool::new(2 * THREADS).unwrap();
    side_by_side(2, |_| {
        let counts: Vec<_> = (0..64).map(|_| Unsynchronized::default()).collect();
        for round in 1..=300 {
            // `run` itself, since the locks in `map` would order the tasks by themselves.

            pool.run(counts.len(), |index| {
                thread::yield_now();
                counts[index].increment();
            });
            assert!(counts.iter().all(|count| count.increment() == 2 * round));
        }
    });
}

#[test]
fn a_preload_inserts_keys_beside_an_open_pass() {
    train_beside_preloads(&new_table(None));
}

#[test]
fn a_preload_spills_and_fetches_rows_beside_an_open_pass() {
    let folder = tempfile::tempdir().unwrap();
    let table = new_table(Some(Tier::new(2_300_000, folder.path()).unwrap()));
    train_beside_preloads(&table);
    assert!(table.stats().ssd_bytes_read > 0, "nothing was spilled and read back");
}

#[test]
fn pins_are_taken_and_released_beside_calls_by_key() {
    let table = new_table(None);
    let cancel = &Cancel::default();
    let values = vec![0.5; PASS_KEYS as usize * (1 + DIM)];
    side_by_side(4, |role| {
        for keys in (0..PASSES).map(|pass| keys_of(pass % 3)) {
            let gradients = KeyGradients { values: &values, ..Default::default() };
            match role {
                0 => table.push(&keys, gradients, cancel).unwrap(),
                1 => table.pull(&keys, &mut vec![0.0; keys.len() * (3 + DIM)], cancel).unwrap(),
                2 => table.pin_keys(&keys, None, cancel).unwrap().release(),
                _ => {
                    table.remove(&keys, cancel).unwrap();
                    table.lock_exclusive(cancel).unwrap().decay(0.5);
                }
            }
        }
    });
    assert_eq!(table.stats().reserved_rows, 0);
}
