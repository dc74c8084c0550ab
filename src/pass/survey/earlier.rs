//! How often a sampled key occurs in the earlier parts of its pass, in any slot.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::sample::{Sample, SampledKeys};
use crate::distributed::{Op, Ranks, cast};
use crate::error::Result;
use crate::runtime::Pool;

/// A filter of 128 KiB, which stays in a core's cache, spares most keys the hash map.
const FILTER_BITS: u32 = 20;
const TASK_KEYS: usize = 1 << 16;

/// Fills in each slot's `earlier`. All ranks call it.
///
/// The keys in the first part's sample make up most of a pass, and the sample says well enough how
/// often they occur. Only the others are searched for.
pub(super) fn count(
    sample: &Sample<'_>,
    slots: &mut [SampledKeys],
    ranks: &Ranks,
    pool: &Pool,
) -> Result<()> {
    let parts = sample.parts;
    let mut rare = Vec::new();
    for sampled in &*slots {
        let keys = sampled.keys.iter().zip(sampled.occurrences.chunks(parts));
        rare.extend(keys.filter(|(_, by_part)| by_part[0] == 0).map(|(&key, _)| key));
    }
    let searched = search_all_ranks(sample, &rare, ranks, pool)?;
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
    ranks: &Ranks,
    pool: &Pool,
) -> Result<Vec<u64>> {
    if ranks.is_alone() {
        return Ok(search(sample, keys, pool));
    }
    let own: &[u8] = bytemuck::cast_slice(keys);
    let asked = ranks.all_to_all_bytes(Op::SURVEY_KEYS, &vec![own; ranks.count()])?;
    let asked = asked.iter().map(cast::<u64>).collect::<Result<Vec<_>>>()?;
    let found = search(sample, &asked.concat(), pool);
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

/// For each key and part, its occurrences in this rank's records. The last part is not read.
fn search(sample: &Sample<'_>, keys: &[u64], pool: &Pool) -> Vec<u64> {
    let parts = sample.parts;
    // Keys need not be hashes.
    let bit_of =
        |key: u64| (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - FILTER_BITS)) as usize;
    let mut filter = vec![0u64; 1 << FILTER_BITS >> 6];
    keys.iter().for_each(|&key| filter[bit_of(key) / 64] |= 1 << (bit_of(key) % 64));
    let places: HashMap<u64, usize> = keys.iter().copied().zip((0..).step_by(parts)).collect();
    let counts: Vec<AtomicU64> = bytemuck::zeroed_vec(keys.len() * parts);
    let column = &sample.data.records.keys;
    let tasks = (0..parts - 1).filter(|_| !keys.is_empty()).flat_map(|part| {
        let span = column.shape.span(sample.start_of(part)..sample.start_of(part + 1));
        column.values[span].chunks(TASK_KEYS).map(move |keys| (part, keys))
    });
    pool.for_each(tasks, |(part, keys)| {
        let may_match = |key: &&u64| filter[bit_of(**key) / 64] >> (bit_of(**key) % 64) & 1 == 1;
        for place in keys.iter().filter(may_match).filter_map(|key| places.get(key)) {
            counts[place + part].fetch_add(1, Ordering::Relaxed);
        }
    });
    let of_key = |key| &counts[places[key]..][..parts];
    keys.iter().flat_map(of_key).map(|count| count.load(Ordering::Relaxed)).collect()
}
