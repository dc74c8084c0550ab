//! Summaries and copies of the whole table at one moment.

use std::collections::BTreeMap;
use std::sync::Mutex;

use xxhash_rust::xxh3::xxh3_128;

use super::Table;
use super::record::{FIELD_WORDS, Fields};
use crate::error::Result;
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, lock};

/// Records in the format of those with a vector, which reads as zeros where a key has none.
/// Their `day` holds their unseen days.
pub struct Snapshot {
    pub records: Vec<f32>,
    /// The records' numbers, by rising key.
    pub order: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SlotUsage {
    pub keys: u64,
    pub vectors: u64,
    /// Of their records in a checkpoint.
    pub bytes: u64,
}

impl Table {
    /// A digest of all keys, counts, weights and optimizer state.
    ///
    /// It is the sum of the rows' digests, so it depends on neither order nor sharding. Slots, ages
    /// and delta scores are left out: exports change the last, and none changes what is learned.
    pub fn fingerprint(&self, cancel: &Cancel) -> Result<u128> {
        let total = Mutex::new(0u128);
        self.whole(cancel)?.scan(
            0,
            cancel,
            |_| true,
            |block| {
                let (mut sum, mut words) = (0u128, Vec::new());
                for record in block.records() {
                    let Fields { key, show, click, .. } = Fields::of(record);
                    words.clear();
                    // Adding zero turns -0 into 0.
                    let counts = [key, (show + 0.0).to_bits(), (click + 0.0).to_bits()];
                    words.extend_from_slice(bytemuck::cast_slice(&counts));
                    words.extend(record[FIELD_WORDS - 1..].iter().map(|value| value + 0.0));
                    sum = sum.wrapping_add(xxh3_128(bytemuck::cast_slice::<f32, u8>(&words)));
                }
                let mut total = lock(&total);
                *total = total.wrapping_add(sum);
                Ok(())
            },
        )?;
        Ok(*lock(&total))
    }

    /// Of every key, or of only one.
    pub fn snapshot(&self, only: Option<u64>, cancel: &Cancel) -> Result<Snapshot> {
        let whole = self.whole(cancel)?;
        let (clock, format) = (whole.clock(), &self.formats[1]);
        let len = if only.is_some() { 1 } else { self.len() as usize };
        // A copy may well not fit, and aborting would lose the table with it.
        let mut records = Vec::new();
        records.try_reserve_exact(len * format.words)?;
        let copy = Mutex::new(&mut records);
        whole.scan(
            0,
            cancel,
            |fields| only.is_none_or(|key| key == fields.key),
            |block| {
                let mut copy = lock(&copy);
                for record in block.records() {
                    let fields = Fields::of(record);
                    let fields = Fields { day: fields.unseen_days(&clock), ..fields };
                    let new = format.append_blank(fields, &mut copy);
                    new[FIELD_WORDS..record.len()].copy_from_slice(&record[FIELD_WORDS..]);
                }
                Ok(())
            },
        )?;
        drop(whole);
        let mut entries = Buffer::<[u64; 2]>::zeroed(records.len() / format.words)?;
        for (number, (entry, record)) in
            entries.iter_mut().zip(records.chunks(format.words)).enumerate()
        {
            cancel.check_at(number)?;
            *entry = [Fields::of(record).key, number as u64];
        }
        sort(&mut entries, cancel)?;
        let mut order = Vec::new();
        order.try_reserve_exact(entries.len())?;
        order.extend(entries.iter().map(|&[_, number]| number as usize));
        Ok(Snapshot { records, order })
    }

    pub fn usage_by_slot(&self, cancel: &Cancel) -> Result<BTreeMap<u32, SlotUsage>> {
        let slots = Mutex::new(BTreeMap::<u32, SlotUsage>::new());
        self.whole(cancel)?.scan(
            0,
            cancel,
            |_| true,
            |block| {
                let mut slots = lock(&slots);
                for record in block.records() {
                    let usage = slots.entry(Fields::of(record).slot).or_default();
                    usage.keys += 1;
                    usage.vectors += u64::from(block.format.has_vector);
                    usage.bytes += size_of_val(record) as u64;
                }
                Ok(())
            },
        )?;
        Ok(std::mem::take(&mut lock(&slots)))
    }
}

/// Sorts in pieces, so that a large table can be cancelled on the way.
fn sort(entries: &mut [[u64; 2]], cancel: &Cancel) -> Result<()> {
    cancel.check()?;
    if entries.len() <= 1 << 22 {
        entries.sort_unstable_by_key(|&[key, _]| key);
        return Ok(());
    }
    let (low, _, high) = entries.select_nth_unstable_by_key(entries.len() / 2, |&[key, _]| key);
    sort(low, cancel)?;
    sort(high, cancel)
}
