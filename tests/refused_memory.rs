//! Refuses each large allocation of a delta's `apply` in turn.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use boxps::error::Error;
use boxps::runtime::{Cancel, Runtime};
use boxps::saving::{self, BaseOptions, Extras, ServingTable};
use boxps::simd::Simd;
use boxps::storage::{Folder, LocalFolder};
use boxps::table::{Config, Dtype, KeyGradients, KeyPartition, Table, TableSet};

const DIM: usize = 2;
const KEYS: u64 = 60_000;

/// Smaller allocations do not grow with the rows, and a refused one ends the process.
const LARGE: usize = 16 << 10;

/// The large allocations so far, and the number of the first to refuse.
static COUNT: AtomicUsize = AtomicUsize::new(0);
static REFUSED_FROM: AtomicUsize = AtomicUsize::new(usize::MAX);

struct Refusing;

// SAFETY: it passes each call on to the system's allocator, or reports a failure.
unsafe impl GlobalAlloc for Refusing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= LARGE && COUNT.fetch_add(1, Relaxed) >= REFUSED_FROM.load(Relaxed) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from the system's allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Refusing = Refusing;

/// Every other key gets a vector.
fn train(table: &Table, keys: Range<u64>) {
    let keys: Vec<_> = keys.clone().chain(keys.step_by(2)).collect();
    let values = vec![0.5; keys.len() * (1 + DIM)];
    let gradients = KeyGradients { values: &values, ..Default::default() };
    table.push(&keys, gradients, &Cancel::default()).unwrap();
}

fn contents(table: &Table) -> (u64, Vec<f32>) {
    let keys = Vec::from_iter(0..KEYS);
    let mut rows = vec![0.0; KEYS as usize * (3 + DIM)];
    table.pull(&keys, &mut rows, &Cancel::default()).unwrap();
    (table.len(), rows)
}

#[test]
fn deltas_are_applied_whole_or_not_at_all() {
    let cancel = &Cancel::default();
    let runtime = Runtime::new(1, Simd::from_env().unwrap()).unwrap();
    let mut config = Config { embedx_threshold: 0.15, ..Config::new(DIM, 0) };
    config.ageing.show_click_decay_rate = 0.5;
    let tables = TableSet::local(config, Arc::clone(&runtime)).unwrap();
    let table = tables.default_table();
    let root = tempfile::tempdir().unwrap();
    let [base, model, deltas] = ["base", "model", "deltas"].map(|name| -> Arc<dyn Folder> {
        Arc::new(LocalFolder::for_writing(&root.path().join(name)).unwrap())
    });
    train(table, 0..30_000);
    let extras = Extras { tensors: b"old", ..Extras::default() };
    let options = BaseOptions { date: None, dtype: Dtype::Float32, keep: 1 };
    saving::save_base(&tables, [&base, &model], [&extras; 2], &options, cancel).unwrap();
    let old = contents(table);
    // The second delta brings back keys that the first removes, some of them without their vectors.
    for (removed, trained) in [(0..20_000, 25_000..KEYS), (50_000..55_000, 10_001..35_000)] {
        table.remove(&Vec::from_iter(removed), cancel).unwrap();
        tables.shrink(cancel).unwrap();
        train(table, trained);
        let extras = Extras { tensors: b"new", ..Extras::default() };
        saving::save_delta(&tables, &deltas, &extras, Dtype::Float32, cancel).unwrap();
    }
    let new = contents(table);

    for refused in 0.. {
        let serving =
            ServingTable::open(&base, KeyPartition::ALL, Arc::clone(&runtime), cancel).unwrap();
        let before = serving.id();
        REFUSED_FROM.store(COUNT.load(Relaxed) + refused, Relaxed);
        let outcome = serving.apply(&deltas, cancel);
        REFUSED_FROM.store(usize::MAX, Relaxed);
        if let Err(error) = &outcome {
            assert!(matches!(error, Error::Exhausted(_)), "{error}");
            assert!(contents(serving.table()) == old, "allocation {refused}");
            assert_eq!((serving.id(), &serving.version().tensors[..]), (before, &b"old"[..]));
            assert!(serving.apply(&deltas, cancel).unwrap());
        }
        assert!(contents(serving.table()) == new, "allocation {refused}");
        assert_eq!(&serving.version().tensors[..], b"new");
        if outcome.is_ok() {
            assert!(refused > 30, "only {refused} allocations");
            println!("{refused} allocations refused");
            break;
        }
    }
}
