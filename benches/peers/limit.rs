//! The machine's limit for each job: the memory traffic that the job cannot avoid, and nothing else.
//!
//! Nothing is parsed, hashed, summed or waited for. Each thread has its own half of the keys, and
//! is told beforehand which rows it is to write. It answers as `worker.py` does.

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, stdin};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use boxps::runtime::buffer::Buffer;
use boxps::simd::{CACHE_LINE, prefetch};
use serde_json::json;

const SLOTS: usize = 26;
/// A record's keys, their row numbers, its label and its dense floats.
const RECORD_BYTES: usize = SLOTS * 12 + 14 * 4;
const HEAD_BYTES: usize = 48;
const INDEX_BYTES_PER_KEY: usize = 16;
const WORDS: usize = CACHE_LINE / 4;
/// Far enough to hide the misses of the TLB too.
const AHEAD: usize = 256;
const NPY_HEADER: usize = 128;

#[derive(serde::Deserialize)]
struct Settings {
    dim: usize,
    batch: usize,
    threads: usize,
    batches: usize,
    keys: usize,
}

/// Items of one size, of which one word in each cache line is touched.
struct Items {
    memory: Buffer<u32>,
    words: usize,
}

impl Items {
    fn new(count: usize, bytes: usize) -> Self {
        let mut memory = Buffer::default();
        memory.grow(count * bytes / 4).unwrap();
        Self { memory, words: bytes / 4 }
    }

    fn populate(&self, thread: usize, threads: usize) {
        let part = self.memory.len() / threads / 1024 * 1024;
        self.memory.populate(thread * part..(thread + 1) * part);
    }

    #[allow(unsafe_code)]
    #[inline(always)]
    fn each_line(&self, items: &[u32], touch: impl Fn(&AtomicU32)) {
        // SAFETY: the memory is mapped writable, and is used only through atomics.
        let words = unsafe { &*(std::ptr::from_ref(&*self.memory) as *const [AtomicU32]) };
        let lines = |item: u32| {
            let start = item as usize * self.words;
            (start / WORDS..(start + self.words).div_ceil(WORDS)).map(|line| line * WORDS)
        };
        for (position, &item) in items.iter().enumerate() {
            let later = items.get(position + AHEAD).copied().unwrap_or(item);
            lines(later).for_each(|word| prefetch(words.as_ptr().wrapping_add(word)));
            lines(item).for_each(|word| touch(&words[word]));
        }
    }

    fn read(&self, items: &[u32]) {
        self.each_line(items, |word| _ = black_box(word.load(Relaxed)));
    }

    fn write(&self, items: &[u32]) {
        self.each_line(items, |word| word.store(1, Relaxed));
    }
}

/// One thread's slice of one batch.
struct BatchSlice {
    rows: Vec<u32>,
    buckets: Vec<u32>,
    /// Each once.
    written: Vec<u32>,
}

struct Job {
    folder: PathBuf,
    settings: Settings,
    /// By thread, then by batch.
    slices: Vec<Vec<BatchSlice>>,
    occurrences: usize,
    table_keys: usize,
}

fn array(folder: &Path, name: &str) -> Vec<u32> {
    bytemuck::pod_collect_to_vec(&std::fs::read(folder.join(name)).unwrap()[NPY_HEADER..])
}

impl Job {
    fn new(folder: PathBuf, settings: Settings) -> Self {
        let indices = array(&folder, "indices.npy");
        let lengths = array(&folder, "lengths.npy");
        let distinct = array(&folder, "distinct.npy").len() / 2;
        let table_keys = distinct.max(settings.keys);
        let mut slices: Vec<_> = (0..settings.threads).map(|_| Vec::new()).collect();
        let mut start = 0;
        for sizes in lengths.chunks(settings.batch * SLOTS).take(settings.batches) {
            let batch = &indices[start..][..sizes.iter().sum::<u32>() as usize];
            start += batch.len();
            let spread = |&index: &u32| (index as usize * table_keys / distinct) as u32;
            let rows: Vec<_> = batch.iter().map(spread).collect();
            let mut seen = std::collections::HashSet::new();
            let written: Vec<_> = rows.iter().copied().filter(|&row| seen.insert(row)).collect();
            let parts = rows.chunks(rows.len().div_ceil(settings.threads));
            for (thread, (slices, rows)) in slices.iter_mut().zip(parts).enumerate() {
                let is_own = |row: &u32| *row as usize / 4 % settings.threads == thread;
                let per_bucket = (CACHE_LINE / INDEX_BYTES_PER_KEY) as u32;
                slices.push(BatchSlice {
                    rows: rows.to_vec(),
                    buckets: rows.iter().map(|row| row / per_bucket).collect(),
                    written: written.iter().copied().filter(is_own).collect(),
                });
            }
        }
        Self { folder, settings, slices, occurrences: start, table_keys }
    }

    fn seconds(&self, work: impl Fn(usize) + Sync) -> f64 {
        let start = Instant::now();
        let work = &work;
        std::thread::scope(|scope| {
            (0..self.settings.threads).for_each(|thread| _ = scope.spawn(move || work(thread)));
        });
        start.elapsed().as_secs_f64()
    }

    fn page_faults(&self, items: &Items) -> f64 {
        self.seconds(|thread| items.populate(thread, self.settings.threads))
    }

    /// Reads each occurrence's row, writes the pull, reads the gradient, and writes each row once.
    fn steps(&self, rows: &Items, dim: usize) -> f64 {
        let values = self.settings.batch * SLOTS * (3 + dim) / self.settings.threads;
        self.seconds(|thread| {
            let mut pooled = vec![1u32; values];
            let gradient = vec![1u32; values];
            for slice in &self.slices[thread] {
                rows.read(&slice.rows);
                black_box(&mut pooled).fill(2);
                black_box(black_box(&gradient).iter().step_by(WORDS).sum::<u32>());
                rows.write(&slice.written);
            }
        })
    }

    fn lookups(&self, index: &Items) -> f64 {
        self.seconds(|thread| self.slices[thread].iter().for_each(|s| index.read(&s.buckets)))
    }

    fn text_file(&self, thread: usize) -> File {
        File::open(self.folder.join(format!("multislot-{thread}.txt"))).unwrap()
    }

    fn read_text(&self) -> f64 {
        self.seconds(|thread| {
            let mut file = self.text_file(thread);
            let mut chunk = vec![0; 256 << 10];
            while file.read(&mut chunk).unwrap() > 0 {}
        })
    }
}

fn main() {
    let [name, folder, settings] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return println!("`make bench-peers` runs this");
    };
    let job = Job::new(folder.into(), serde_json::from_str(settings).unwrap());
    let dim = if name == "regression" { 0 } else { job.settings.dim };
    let index = Items::new(job.table_keys * INDEX_BYTES_PER_KEY / CACHE_LINE + 1, CACHE_LINE);
    let rows = Items::new(job.table_keys, HEAD_BYTES + 4 * dim);
    let records = job.occurrences / SLOTS;
    let millions = job.occurrences as f64 / 1e6;
    for _ in stdin().lines() {
        if name == "load" || name == "regression" {
            // As `warm_up` does.
            job.page_faults(&Items::new(3 << 20, 1024));
        }
        let pinning = job.page_faults(&index) + job.lookups(&index);
        let steps = || job.page_faults(&rows) + job.steps(&rows, dim);
        let figures = match name.as_str() {
            "load" => {
                let files = (0..job.settings.threads).map(|thread| job.text_file(thread));
                let bytes: u64 = files.map(|file| file.metadata().unwrap().len()).sum();
                let storing = job.page_faults(&Items::new(records, RECORD_BYTES));
                json!({"speed": bytes as f64 / 1e6 / (job.read_text() + storing + pinning)})
            }
            "regression" => {
                json!({"speed": records as f64 / 1e3 / (job.read_text() + pinning + steps())})
            }
            "raw" => json!({"speed": millions / (pinning + job.lookups(&index) + steps())}),
            _ => {
                let steps = steps();
                json!({"step": millions / steps, "pass": millions / (pinning + steps)})
            }
        };
        println!("{figures}");
    }
}
