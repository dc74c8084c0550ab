//! Numbers the distinct keys of a pass, so that a rank asks another for each key only once.

use std::sync::atomic::Ordering;

use super::Bins;
use super::store::index::{Hasher, Index};
use super::store::lookup::{IndexLookup, KEYS_PER_TASK, keys_per_round};
use super::store::shard::KeyPosition;
use crate::error::{Error, Result};
use crate::runtime::buffer::{Buffer, as_atomics};
use crate::runtime::{Cancel, Runtime};
use crate::simd::{BURST, Kernel, Lanes, burst_ahead};
use crate::storage::random_token;

pub struct DistinctKeys {
    /// For each occurrence, the number of its key. A few numbers are not used.
    pub numbers: Buffer<u32>,
    /// Above every number.
    pub limit: usize,
    /// Each key with its number, by rising number.
    pub keys: Vec<(u64, u32)>,
}

/// The keys whose hashes end in the same bits. Of `n` parts, part `p` gives out the numbers `p`,
/// `p + n`, `p + 2n` and so on, so the parts can insert side by side.
struct HashPart {
    index: Index,
    keys: Vec<u64>,
}

impl DistinctKeys {
    pub fn find(keys: &[u64], runtime: &Runtime, cancel: &Cancel) -> Result<Self> {
        let pool = runtime.pool();
        let hasher = Hasher { salt: random_token() };
        let count = (4 * pool.threads()).next_power_of_two().clamp(8, 256);
        let new_part = |_| Ok(HashPart { index: Index::new(hasher)?, keys: Vec::new() });
        let mut parts = (0..count).map(new_part).collect::<Result<Vec<_>>>()?;
        let mut numbers = Buffer::zeroed(keys.len())?;
        let mut missing = Bins::default();
        // Most occurrences are repeats, which a read-only lookup on all threads answers.
        let round = keys_per_round(pool);
        for (keys, numbers) in keys.chunks(round).zip(numbers.chunks_mut(round)) {
            cancel.check()?;
            let indexes = &parts.iter().map(|part| part.index.buckets()).collect::<Vec<_>>();
            let tasks = keys.chunks(KEYS_PER_TASK).zip(numbers.chunks_mut(KEYS_PER_TASK));
            let tasks = tasks.zip(missing.reset(round / KEYS_PER_TASK, count));
            pool.for_each(tasks.enumerate(), |(task, ((keys, rows), lists))| {
                let missing = |position: usize| {
                    let key = keys[position];
                    let position = (task * KEYS_PER_TASK + position) as u32;
                    lists[hasher.hash(key) as usize & (count - 1)]
                        .push(KeyPosition { key, position });
                };
                runtime.simd().run(IndexLookup { indexes, hasher, keys, rows, missing });
            });
            let numbers = as_atomics(numbers);
            pool.try_for_each(parts.iter_mut().enumerate(), |(first, part)| {
                missing.bin(first).try_for_each(|keys| {
                    let found = |position: u32, number| {
                        numbers[position as usize].store(number, Ordering::Relaxed);
                    };
                    runtime.simd().run(Insert { part, first, stride: count, keys, found })
                })
            })?;
        }
        let parts: Vec<_> = parts.into_iter().map(|part| part.keys).collect();
        let longest = parts.iter().map(Vec::len).max().unwrap_or(0);
        let mut keys = Vec::with_capacity(parts.iter().map(Vec::len).sum());
        for place in 0..longest {
            let numbered = parts.iter().zip(place * count..);
            keys.extend(
                numbered.filter_map(|(part, number)| Some((*part.get(place)?, number as u32))),
            );
        }
        Ok(Self { numbers, limit: longest * count, keys })
    }
}

/// Calls `found(position, number)` for each key, and gives a new key the part's next number.
struct Insert<'a, F> {
    part: &'a mut HashPart,
    first: usize,
    stride: usize,
    keys: &'a [KeyPosition],
    found: F,
}

impl<F: Fn(u32, u32)> Kernel for Insert<'_, F> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Result<()> {
        let Self { part, first, stride, keys, found } = self;
        for (at, &KeyPosition { key, position }) in keys.iter().enumerate() {
            if at % BURST == 0 {
                let ahead = &keys[burst_ahead(at, BURST, BURST, keys.len())];
                ahead.iter().for_each(|entry| part.index.prefetch(entry.key));
            }
            let number = part.index.find_or_insert::<V>(key, || {
                let number = first + part.keys.len() * stride;
                if number >= u32::MAX as usize {
                    return Err(Error::Exhausted("a pass has too many distinct keys".into()));
                }
                part.keys.push(key);
                Ok(number as u32)
            })?;
            found(position, number);
        }
        Ok(())
    }
}
