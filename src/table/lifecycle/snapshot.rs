//! Summaries and copies of the whole table at one moment.

use std::collections::BTreeMap;
use std::sync::Mutex;

use xxhash_rust::xxh3::xxh3_128;

use super::record::{HEADER_WORDS, RecordHeader};
use crate::error::Result;
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, lock};
use crate::table::{Head, Table};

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
}

impl Table {
    /// A digest of all keys, counts, weights and optimizer state.
    ///
    /// It is the sum of the rows' digests, so it depends on neither order nor sharding. Slots, ages
    /// and delta scores are left out: exports change the last, and none changes what is learned.
    pub fn fingerprint(&self, cancel: &Cancel) -> Result<u128> {
        let total = Mutex::new(0u128);
        self.lock_exclusive(cancel)?.scan(
            0,
            cancel,
            |_| true,
            |block| {
                let mut sum = 0u128;
                let mut words = Vec::new();
                for record in block.records() {
                    let RecordHeader { key, show, click, .. } = RecordHeader::of(record);
                    words.clear();
                    // Adding zero turns -0 into 0.
                    let counts = [key, (show + 0.0).to_bits(), (click + 0.0).to_bits()];
                    words.extend_from_slice(bytemuck::cast_slice(&counts));
                    words.extend(record[HEADER_WORDS - 1..].iter().map(|value| value + 0.0));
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
        let exclusive = self.lock_exclusive(cancel)?;
        let clock = exclusive.clock();
        let format = &self.formats[1];
        let len = if only.is_some() { 1 } else { self.len() as usize };
        // A copy may well not fit, and aborting would lose the table with it.
        let mut records = Vec::new();
        records.try_reserve_exact(len * format.words)?;
        let copy = Mutex::new(&mut records);
        exclusive.scan(
            0,
            cancel,
            |header| only.is_none_or(|key| key == header.key),
            |block| {
                let mut copy = lock(&copy);
                for record in block.records() {
                    let header = RecordHeader::of(record);
                    // A record that went straight to the SSD has only its row group to say so.
                    let flags =
                        header.flags | (Head::HAS_VECTOR * u16::from(block.format.has_vector));
                    let header = RecordHeader { day: header.unseen_days(&clock), flags, ..header };
                    let new = format.append_zeroed(header, &mut copy);
                    new[HEADER_WORDS..record.len()].copy_from_slice(&record[HEADER_WORDS..]);
                }
                Ok(())
            },
        )?;
        drop(exclusive);
        let mut entries = Buffer::<[u64; 2]>::zeroed(records.len() / format.words)?;
        for (number, (entry, record)) in
            entries.iter_mut().zip(records.chunks(format.words)).enumerate()
        {
            cancel.check_at(number)?;
            *entry = [RecordHeader::of(record).key, number as u64];
        }
        sort(&mut entries, cancel)?;
        let mut order = Vec::new();
        order.try_reserve_exact(entries.len())?;
        order.extend(entries.iter().map(|&[_, number]| number as usize));
        Ok(Snapshot { records, order })
    }

    pub fn usage_by_slot(&self, cancel: &Cancel) -> Result<BTreeMap<u32, SlotUsage>> {
        let slots = Mutex::new(BTreeMap::<u32, SlotUsage>::new());
        self.lock_exclusive(cancel)?.scan(
            0,
            cancel,
            |_| true,
            |block| {
                let mut slots = lock(&slots);
                for record in block.records() {
                    let usage = slots.entry(RecordHeader::of(record).slot).or_default();
                    usage.keys += 1;
                    usage.vectors += u64::from(block.format.has_vector);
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
