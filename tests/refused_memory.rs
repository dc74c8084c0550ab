//! Refuses each large allocation of a delta's `apply` in turn: those of the allocator, and those
//! that are mapped straight from the system.
#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use boxps::distributed::Ranks;
use boxps::error::Error;
use boxps::runtime::{Cancel, Runtime};
use boxps::saving::{self, BaseOptions, Extras, ServingTable};
use boxps::simd::Simd;
use boxps::storage::{ExportDtype, Folder, LocalFolder};
use boxps::table::{Config, KeyGradients, KeyPartition, Table, TableSet};

const KEYS: u64 = 60_000;

/// Smaller allocations do not grow with the rows, and a refused one ends the process.
const LARGE: usize = 16 << 10;

/// The large allocations so far, and the number of the first to refuse.
static COUNT: AtomicUsize = AtomicUsize::new(0);
static REFUSED_FROM: AtomicUsize = AtomicUsize::new(usize::MAX);

fn is_refused(bytes: usize) -> bool {
    bytes >= LARGE && COUNT.fetch_add(1, Relaxed) >= REFUSED_FROM.load(Relaxed)
}

/// The linker prefers these to the C library's functions of the same names.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod mapping {
    use libc::{c_int, c_long, c_void};

    fn refuse() -> *mut c_void {
        // SAFETY: the address is that of this thread's `errno`.
        unsafe { *libc::__errno_location() = libc::ENOMEM };
        libc::MAP_FAILED
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn mmap64(
        at: *mut c_void,
        len: usize,
        access: c_int,
        flags: c_int,
        file: c_int,
        offset: i64,
    ) -> *mut c_void {
        // A thread that is refused its signal stack ends the process.
        if flags & libc::MAP_STACK == 0 && super::is_refused(len) {
            return refuse();
        }
        let [access, flags, file] = [access, flags, file].map(c_long::from);
        // SAFETY: the caller's promises are the same.
        unsafe {
            libc::syscall(libc::SYS_mmap, at, len, access, flags, file, offset) as *mut c_void
        }
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn mremap(
        at: *mut c_void,
        old: usize,
        len: usize,
        flags: c_int,
    ) -> *mut c_void {
        if super::is_refused(len) {
            return refuse();
        }
        // SAFETY: the caller's promises are the same.
        unsafe { libc::syscall(libc::SYS_mremap, at, old, len, c_long::from(flags)) as *mut c_void }
    }
}

struct Refusing;

// SAFETY: it passes each call on to the system's allocator, or reports a failure.
unsafe impl GlobalAlloc for Refusing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_refused(layout.size()) {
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
    let values = vec![0.5; keys.len() * (1 + table.layout().width())];
    let gradients = KeyGradients { values: &values, ..Default::default() };
    table.push(&keys, gradients, &Cancel::default()).unwrap();
}

/// Each table's number of keys, and its rows.
type Contents = Vec<(u64, Vec<f32>)>;

fn trained(tables: &TableSet) -> Contents {
    tables.tables().iter().map(|table| (table.len(), support::pulled(table, 0..KEYS))).collect()
}

fn served(serving: &ServingTable) -> Contents {
    let counts = serving.key_counts().into_iter().enumerate();
    counts.map(|(table, len)| (len, support::served(serving, table, 0..KEYS))).collect()
}

#[test]
fn deltas_are_applied_whole_or_not_at_all() {
    let cancel = &Cancel::default();
    let runtime = Runtime::new(1, Simd::from_env().unwrap()).unwrap();
    let mut config = Config { embedx_threshold: 0.15, ..Config::new(2, 0) };
    config.ageing.show_click_decay_rate = 0.5;
    let configs =
        vec![("default".into(), config), ("ads".into(), Config { embedx_dim: 3, ..config })];
    let tables = TableSet::new(configs, None, Arc::clone(&runtime), Ranks::default()).unwrap();
    let train_all =
        |keys: Range<u64>| tables.tables().iter().for_each(|table| train(table, keys.clone()));
    let root = tempfile::tempdir().unwrap();
    let [base, model, deltas] = ["base", "model", "deltas"].map(|name| -> Arc<dyn Folder> {
        Arc::new(LocalFolder::for_writing(&root.path().join(name)).unwrap())
    });
    train_all(0..30_000);
    let extras = Extras { tensors: b"old", ..Extras::default() };
    let options = BaseOptions { date: None, dtype: ExportDtype::Float32, keep: 1 };
    saving::save_base(&tables, [&base, &model], [&extras; 2], &options, cancel).unwrap();
    let old = trained(&tables);
    // The second delta brings back keys that the first removes, some of them without their vectors.
    for (removed, pushed) in [(0..20_000, 25_000..KEYS), (50_000..55_000, 10_001..35_000)] {
        for table in tables.tables() {
            table.remove(&Vec::from_iter(removed.clone()), cancel).unwrap();
        }
        tables.shrink(cancel).unwrap();
        train_all(pushed);
        let extras = Extras { tensors: b"new", ..Extras::default() };
        saving::save_delta(&tables, &deltas, &extras, ExportDtype::Float32, cancel).unwrap();
    }
    let new = trained(&tables);

    for refused in 0.. {
        let serving =
            ServingTable::open(&base, KeyPartition::ALL, Arc::clone(&runtime), cancel).unwrap();
        let before = serving.id();
        REFUSED_FROM.store(COUNT.load(Relaxed) + refused, Relaxed);
        let outcome = serving.apply(&deltas, cancel);
        REFUSED_FROM.store(usize::MAX, Relaxed);
        if let Err(error) = &outcome {
            assert!(matches!(error, Error::Exhausted(_)), "{error}");
            assert!(served(&serving) == old, "allocation {refused}");
            assert_eq!((serving.id(), &serving.version().tensors[..]), (before, &b"old"[..]));
            assert!(serving.apply(&deltas, cancel).unwrap());
        }
        assert!(served(&serving) == new, "allocation {refused}");
        assert_eq!(&serving.version().tensors[..], b"new");
        if outcome.is_ok() {
            assert!(refused > 30, "only {refused} allocations");
            println!("{refused} allocations refused");
            break;
        }
    }
}
