//! The whole table at one moment: its fingerprint, and a copy in columns.
#![allow(unsafe_code)]

use xxhash_rust::xxh3::xxh3_128;

use super::Table;
use super::index::Index;
use super::rows::Rows;
use crate::error::Result;
use crate::optimizer::Layout;
use crate::simd::{Intent, ROW_BURST};
use crate::threads::{Cancel, read};

/// Rows between two looks at the cancel flag.
const GRAIN: usize = 16 << 10;

/// Every key that exists, in rising order. A missing vector reads as zeros.
pub struct Snapshot {
    pub keys: Vec<u64>,
    pub slots: Vec<u32>,
    pub shows: Vec<f64>,
    pub clicks: Vec<f64>,
    pub delta_scores: Vec<f32>,
    pub embed_w: Vec<f32>,
    pub embed_state: Vec<f32>,
    pub has_vector: Vec<bool>,
    /// Of embedx and of expand.
    pub weights: [Vec<f32>; 2],
    /// Likewise; each row's per-weight state comes before its shared state.
    pub states: [Vec<f32>; 2],
}

impl Snapshot {
    fn with_room(rows: usize, layout: Layout) -> Result<Self> {
        let [embedx, expand] = layout.parts();
        Ok(Self {
            keys: room_for(rows)?,
            slots: room_for(rows)?,
            shows: room_for(rows)?,
            clicks: room_for(rows)?,
            delta_scores: room_for(rows)?,
            embed_w: room_for(rows)?,
            embed_state: room_for(rows * layout.embed_state_len())?,
            has_vector: room_for(rows)?,
            weights: [room_for(rows * layout.embedx_dim)?, room_for(rows * layout.expand_dim)?],
            states: [room_for(rows * embedx.state_len())?, room_for(rows * expand.state_len())?],
        })
    }
}

impl Table {
    /// A digest of all keys, counts, weights and optimizer state.
    ///
    /// It is the sum of the rows' digests, so it depends on neither order nor sharding. Slots, ages
    /// and delta scores are left out: exports change the last, and none changes what is learned.
    pub fn fingerprint(&self, cancel: &Cancel) -> Result<u128> {
        let _gate = self.monopolize()?;
        let mut digests = self.pool.map(self.shards.iter(), |shard| {
            let mut entries = Vec::new();
            append_entries(&read(shard).index, &mut entries)?;
            let (mut total, mut bytes) = (0u128, Vec::new());
            self.visit(&entries, cancel, |rows, key, row| {
                let head = rows.head(row);
                let vector = if head.has_vector() { rows.vector(row) } else { &[] };
                bytes.clear();
                for word in [key, head.show.to_bits(), head.click.to_bits()] {
                    bytes.extend(word.to_le_bytes());
                }
                for values in [&[head.embed_w], rows.state(row), vector] {
                    // Adding zero turns -0 into 0.
                    bytes.extend(values.iter().flat_map(|value| (value + 0.0).to_le_bytes()));
                }
                total = total.wrapping_add(xxh3_128(&bytes));
            })?;
            Ok(total)
        });
        digests.try_fold(0u128, |total, digest: Result<u128>| Ok(total.wrapping_add(digest?)))
    }

    pub fn snapshot(&self, cancel: &Cancel) -> Result<Snapshot> {
        let _gate = self.monopolize()?;
        let mut entries = room_for(self.len() as usize)?;
        for shard in self.shards.iter() {
            cancel.check()?;
            append_entries(&read(shard).index, &mut entries)?;
        }
        sort(&mut entries, cancel)?;
        let mut copy = Snapshot::with_room(self.len() as usize, self.layout)?;
        self.visit(&entries, cancel, |rows, key, row| {
            let (head, state) = (rows.head(row), rows.state(row));
            copy.keys.push(key);
            copy.slots.push(head.slot);
            copy.shows.push(head.show);
            copy.clicks.push(head.click);
            copy.delta_scores.push(head.delta_score);
            copy.embed_w.push(head.embed_w);
            let (shared, per_weight) =
                state[..self.layout.embed_state_len()].split_at(self.layout.embed_state.shared);
            copy.embed_state.extend(per_weight.iter().chain(shared));
            copy.has_vector.push(head.has_vector());
            let (weights, vector_state) = rows.vector(row).split_at(self.layout.width());
            for (number, part) in self.layout.parts().into_iter().enumerate() {
                copy.weights[number].extend_from_slice(&weights[part.weights]);
                copy.states[number].extend_from_slice(&vector_state[part.per_weight]);
                copy.states[number].extend_from_slice(&state[part.shared]);
            }
        })?;
        Ok(copy)
    }

    /// Calls `visitor` on the entries whose keys exist. The caller has the gate to itself.
    fn visit(
        &self,
        entries: &[(u64, u32)],
        cancel: &Cancel,
        mut visitor: impl FnMut(&Rows<'_>, u64, u32),
    ) -> Result<()> {
        // SAFETY: with the gate taken, rows that are in the index are neither written nor freed.
        let rows = unsafe { self.store.access(self.layout) };
        for entries in entries.chunks(GRAIN) {
            cancel.check()?;
            let numbers: Vec<_> = entries.iter().map(|&(_, row)| row).collect();
            for (position, &(key, row)) in entries.iter().enumerate() {
                if position % ROW_BURST == 0 {
                    rows.look_ahead(Intent::Read, position, &numbers, self.layout.vector_len());
                }
                if rows.head(row).exists() {
                    visitor(&rows, key, row);
                }
            }
        }
        Ok(())
    }
}

/// A copy may well not fit, and aborting would lose the table with it.
fn room_for<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len)?;
    Ok(values)
}

fn append_entries(index: &Index, entries: &mut Vec<(u64, u32)>) -> Result<()> {
    entries.try_reserve_exact(index.len())?;
    entries.extend(index.entries());
    Ok(())
}

/// Sorts in pieces, so that a large table can be cancelled on the way.
fn sort(entries: &mut [(u64, u32)], cancel: &Cancel) -> Result<()> {
    cancel.check()?;
    if entries.len() <= 1 << 22 {
        entries.sort_unstable_by_key(|&(key, _)| key);
        return Ok(());
    }
    let (low, _, high) = entries.select_nth_unstable_by_key(entries.len() / 2, |&(key, _)| key);
    sort(low, cancel)?;
    sort(high, cancel)
}
