//! How often a sampled key occurs in the earlier parts of its pass, in any slot.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

use super::sample::{Sample, SampledKeys};
use crate::distributed::{Op, Ranks, cast};
use crate::error::Result;
use crate::random;
use crate::runtime::Pool;

const FILTER_WORDS: usize = 1 << 14;
const TASK_KEYS: usize = 1 << 12;

/// Where each key's counts begin.
type Places = HashMap<u64, usize, BuildHasherDefault<KeyHasher>>;

/// Fills in each slot's `earlier`, which may stop at `enough`. All ranks call it.
///
/// The keys in the first part's sample make up most of a pass, and the sample says well enough how
/// often they occur. Only the others are searched for.
pub(super) fn count(
    sample: &Sample<'_>,
    slots: &mut [SampledKeys],
    enough: u64,
    ranks: &Ranks,
    pool: &Pool,
) -> Result<()> {
    let parts = sample.parts;
    let mut rare = Vec::new();
    for sampled in &*slots {
        let keys = sampled.keys.iter().zip(sampled.occurrences.chunks(parts));
        rare.extend(keys.filter(|(_, by_part)| by_part[0] == 0).map(|(&key, _)| key));
    }
    let searched = search_all_ranks(sample, &rare, enough, ranks, pool)?;
    let mut searched = searched.chunks(parts);
    let stride = (sample.data.size.records / sample.size.max(1)) as u64;
    for SampledKeys { occurrences, earlier, .. } in slots {
        for (in_sample, earlier) in occurrences.chunks(parts).zip(earlier.chunks_mut(parts)) {
            let in_pass = if in_sample[0] == 0 { searched.next() } else { None };
            for part in 1..parts {
                let count = in_pass.map_or(in_sample[part - 1] * stride, |it| it[part - 1]);
                earlier[part] = earlier[part - 1] + count;
            }
        }
    }
    Ok(())
}

fn search_all_ranks(
    sample: &Sample<'_>,
    keys: &[u64],
    enough: u64,
    ranks: &Ranks,
    pool: &Pool,
) -> Result<Vec<u64>> {
    if ranks.is_alone() {
        return Ok(search(sample, keys, enough, pool));
    }
    let own: &[u8] = bytemuck::cast_slice(keys);
    let asked = ranks.all_to_all_bytes(Op::SURVEY_KEYS, &vec![own; ranks.count()])?;
    let asked = asked.iter().map(cast::<u64>).collect::<Result<Vec<_>>>()?;
    let found = search(sample, &asked.concat(), enough, pool);
    let mut rest = &found[..];
    let answer = |keys: &&[u64]| -> &[u8] {
        let own;
        (own, rest) = rest.split_at(keys.len() * sample.parts);
        bytemuck::cast_slice(own)
    };
    let answers: Vec<_> = asked.iter().map(answer).collect();
    let mut sums = vec![0; keys.len() * sample.parts];
    for message in ranks.all_to_all_bytes(Op::SURVEY_COUNTS, &answers)?.iter() {
        sums.iter_mut().zip(cast::<u64>(message)?).for_each(|(sum, count)| *sum += count);
    }
    Ok(sums)
}

/// For each key and part, its occurrences in this rank's records, until it has had `enough`. The
/// last part is not read.
fn search(sample: &Sample<'_>, keys: &[u64], enough: u64, pool: &Pool) -> Vec<u64> {
    let parts = sample.parts;
    let mut wanted: Places = keys.iter().copied().zip((0..).step_by(parts)).collect();
    let places: Vec<_> = keys.iter().map(|key| wanted[key]).collect();
    let counts: Vec<AtomicU64> = bytemuck::zeroed_vec(keys.len() * parts);
    let counts_at =
        |place: usize| counts[place..][..parts].iter().map(|it| it.load(Ordering::Relaxed));
    let column = &sample.data.records.keys;
    for part in 0..parts - 1 {
        wanted.retain(|_, &mut place| counts_at(place).sum::<u64>() < enough);
        if wanted.is_empty() {
            break;
        }
        let filter = Filter::of(wanted.keys().copied());
        let span = column.shape.span(sample.start_of(part)..sample.start_of(part + 1));
        pool.for_each(column.values[span].chunks(TASK_KEYS), |keys| {
            let (mut likely, mut len) = ([0; TASK_KEYS], 0);
            // With no branch to mispredict.
            for &key in keys {
                likely[len] = key;
                len += usize::from(filter.may_have(key));
            }
            for place in likely[..len].iter().filter_map(|key| wanted.get(key)) {
                counts[place + part].fetch_add(1, Ordering::Relaxed);
            }
        });
    }
    places.into_iter().flat_map(counts_at).collect()
}

/// A Bloom filter that stays in a core's cache, and spares most keys the hash map.
struct Filter(Box<[u64; FILTER_WORDS]>);

impl Filter {
    fn of(keys: impl Iterator<Item = u64>) -> Self {
        let mut words = Box::new([0; FILTER_WORDS]);
        keys.map(Self::bits_of).for_each(|(word, bits)| words[word] |= bits);
        Self(words)
    }

    #[inline]
    fn may_have(&self, key: u64) -> bool {
        let (word, bits) = Self::bits_of(key);
        self.0[word] & bits == bits
    }

    /// Keys need not be hashes.
    #[inline]
    fn bits_of(key: u64) -> (usize, u64) {
        let hash = key.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((hash >> 50) as usize % FILTER_WORDS, 1 << (hash >> 44 & 63) | 1 << (hash >> 38 & 63))
    }
}

/// The standard one would take most of the search's time.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = random::mix(self.0 ^ key);
    }
}
