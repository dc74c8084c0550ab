//! The table, the parsers, pull and push, on two threads and a Zipf-like stream of keys.
//!
//! These show whether a change helps. `make bench-peers` gives the figures to quote.

use std::fmt::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use boxps::device::{InputArray, OutputArray, PullSpec};
use boxps::input::{self, Format, ReadOptions, Reader, Slot};
use boxps::pass::{Batch, BatchSizes, Dataset, Gradient, StepOptions, Wrapper};
use boxps::random::{draw, mix};
use boxps::runtime::{Cancel, Pool, Runtime};
use boxps::simd::Simd;
use boxps::table::{Config, KeyGradients, Table, TableSet};
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use tempfile::TempDir;

const THREADS: usize = 2;
const RECORDS: usize = 1 << 18;
const SLOTS: usize = 26;
const BATCH: usize = 4096;
const DIM: usize = 16;

/// Ranks are log-uniform, in vocabularies of 10^2 to 10^7.
fn keys() -> Vec<u64> {
    let key = |position: usize| {
        let slot = position % SLOTS;
        let uniform = draw(0, position as u64) as f64 / u64::MAX as f64;
        let rank = 10f64.powf(uniform * (2 + slot % 6) as f64) as u64;
        mix((slot as u64) << 32 | rank)
    };
    (0..RECORDS * SLOTS).map(key).collect()
}

fn new_tables() -> Arc<TableSet> {
    let runtime = Runtime::new(THREADS, Simd::from_env().unwrap()).unwrap();
    TableSet::local(Config::new(DIM, 0), runtime).unwrap()
}

fn new_table() -> Arc<Table> {
    Arc::clone(new_tables().default_table())
}

fn write_text(folder: &TempDir, format: Format) -> (PathBuf, ReadOptions) {
    let mut text = String::new();
    let mut slots = Vec::new();
    for record in keys().chunks(SLOTS) {
        let numbers = record[..13].iter().map(|key| key % 10_000);
        if format == Format::MultiSlot {
            text.push_str("1 0 13");
            numbers.for_each(|number| write!(text, " 0.{number:04}").unwrap());
            record.iter().for_each(|key| write!(text, " 1 {key}").unwrap());
        } else {
            text.push('0');
            numbers.for_each(|number| write!(text, "\t{number}").unwrap());
            record.iter().for_each(|&key| write!(text, "\t{:08x}", key as u32).unwrap());
        }
        text.push('\n');
    }
    if format == Format::MultiSlot {
        slots.extend([Slot::dense_floats("label", 1), Slot::dense_floats("dense", 13)]);
        slots.extend((0..SLOTS).map(|slot| Slot::keys(&slot.to_string())));
    }
    let path = folder.path().join(format!("{format:?}"));
    std::fs::write(&path, text).unwrap();
    (path, ReadOptions::new(format, slots))
}

fn table(criterion: &mut Criterion) {
    let keys = keys();
    let table = new_table();
    let cancel = &Cancel::default();
    let values = vec![1e-3; BATCH * SLOTS * (1 + DIM)];
    let gradients = KeyGradients { values: &values, ..Default::default() };
    let batches = keys.chunks(BATCH * SLOTS);
    let push_all = || batches.clone().try_for_each(|keys| table.push(keys, gradients, cancel));
    push_all().unwrap();

    let mut group = criterion.benchmark_group("table");
    group.throughput(Throughput::Elements(keys.len() as u64));
    group.bench_function("push by key", |bencher| bencher.iter(|| push_all().unwrap()));
    let mut out = vec![0.0; BATCH * SLOTS * (3 + DIM)];
    group.bench_function("pull by key", |bencher| {
        bencher
            .iter(|| batches.clone().for_each(|keys| table.pull(keys, &mut out, cancel).unwrap()));
    });
    group.bench_function("pin known keys", |bencher| {
        bencher.iter(|| table.pin_keys(&keys, None, cancel).unwrap());
    });
    group.bench_function("pin new keys", |bencher| {
        let pin = |table: Arc<Table>| table.pin_keys(&keys, None, cancel).unwrap();
        bencher.iter_batched(new_table, pin, BatchSize::PerIteration);
    });
}

fn parser(criterion: &mut Criterion) {
    let folder = TempDir::new().unwrap();
    let pool = Pool::new(THREADS).unwrap();
    let mut group = criterion.benchmark_group("parser");
    for format in [Format::MultiSlot, Format::Criteo] {
        let (path, options) = write_text(&folder, format);
        group.throughput(Throughput::BytesDecimal(path.metadata().unwrap().len()));
        group.bench_function(format!("{format:?}"), |bencher| {
            bencher.iter(|| {
                let mut reader =
                    Reader::new(vec![input::Input::local(&path)], options.clone()).unwrap();
                reader.read(None, None, &pool, &Cancel::default()).unwrap()
            });
        });
    }
}

fn pass(criterion: &mut Criterion) {
    let folder = TempDir::new().unwrap();
    let (path, options) = write_text(&folder, Format::MultiSlot);
    let wrapper = Wrapper::new(new_tables(), "cpu").unwrap();
    let dataset = Dataset::default();
    let reader =
        Arc::new(Mutex::new(Reader::new(vec![input::Input::local(path)], options).unwrap()));
    dataset.preload(&wrapper, reader, None).unwrap();
    while !dataset.wait(Duration::from_secs(1)).unwrap() {}
    dataset.begin_pass(None, &Cancel::default()).unwrap();
    let sizes = BatchSizes { records: BATCH, page_views: None };
    let batches: Vec<Batch> = dataset.sweep(sizes, false).unwrap().map(Result::unwrap).collect();

    let mut group = criterion.benchmark_group("pass");
    group.throughput(Throughput::Elements((RECORDS * SLOTS) as u64));
    let mut values = vec![1e-6; BATCH * SLOTS * (3 + DIM)];
    let push_all = || {
        for batch in &batches {
            let gradient = Gradient {
                batch,
                spec: PullSpec::ALL,
                values: InputArray::Host(&values),
                shows: None,
                clicks: None,
            };
            wrapper.push(&[gradient], StepOptions::default()).unwrap();
        }
    };
    push_all();
    group.bench_function("push", |bencher| bencher.iter(push_all));
    group.bench_function("pull", |bencher| {
        bencher.iter(|| {
            batches.iter().for_each(|batch| {
                wrapper.pull(batch, PullSpec::ALL, OutputArray::Host(&mut values)).unwrap()
            });
        });
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_secs(1));
    targets = table, parser, pass
}
criterion_main!(benches);
