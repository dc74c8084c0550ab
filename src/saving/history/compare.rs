//! Compares one table of two checkpoints, by slot.
//!
//! It holds only a share of the keys at a time, and reads both checkpoints once for each share.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use half::f16;
use serde::Serialize;

use super::key_set::mix;
use super::records::{KEY_BYTES, RecordLayout, key_of};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::saving::manifest::StoredTable;
use crate::storage::{Commit, Kind, Layer};

/// What a key takes beside its weights, in a map that may be less than half full.
const ENTRY_BYTES: u64 = 48;
/// A smaller limit would save less than the reading itself takes.
const MIN_MEMORY: u64 = 1 << 20;

#[derive(Default, Serialize)]
pub struct SlotChanges {
    pub keys_before: u64,
    pub keys_after: u64,
    pub added: u64,
    pub removed: u64,
    /// The keys of both whose weights differ.
    pub moved: u64,
    /// The farthest first.
    pub moved_most: Vec<MovedKey>,
}

#[derive(Serialize)]
pub struct MovedKey {
    pub key: u64,
    /// Euclidean, over `embed_w` and the vectors. A vector that is not there counts as zeros.
    pub distance: f64,
}

/// By slot number. A key that both have counts for its slot in `after`.
pub fn compare(
    [before, after]: [&Commit; 2],
    table: &str,
    top: usize,
    memory_limit: Option<u64>,
    cancel: &Cancel,
) -> Result<BTreeMap<u32, SlotChanges>> {
    let sides = [StoredTable::find(before, table)?, StoredTable::find(after, table)?];
    let [widths, later] = sides.map(|side| (side.entry.embedx_dim, side.entry.expand_embed_dim));
    if widths != later {
        return Err(
            sides[1].refuse(format!("its dimensions are {later:?}, and no longer {widths:?}"))
        );
    }
    let mut bytes = 0u64;
    for side in sides {
        bytes = bytes.saturating_add(count_keys(side)?.saturating_mul(bytes_per_key(side)));
    }
    let count = memory_limit.map_or(1, |limit| bytes.div_ceil(limit.max(MIN_MEMORY)).max(1));
    let mut slots = BTreeMap::<u32, SlotChanges>::new();
    for index in 0..count {
        let [old, new] = sides.map(|side| Rows::read(side, Share { index, count }, cancel));
        let (old, new) = (old?, new?);
        for (key, row) in &old.places {
            if !new.places.contains_key(key) {
                let changes = slots.entry(row.slot).or_default();
                changes.keys_before += 1;
                changes.removed += 1;
            }
        }
        for (&key, &row) in &new.places {
            let changes = slots.entry(row.slot).or_default();
            changes.keys_after += 1;
            match old.places.get(&key) {
                Some(&earlier) => {
                    changes.note_kept(key, old.weights(earlier), new.weights(row), top)
                }
                None => changes.added += 1,
            }
        }
    }
    Ok(slots)
}

impl SlotChanges {
    fn note_kept(&mut self, key: u64, before: &[f32], after: &[f32], top: usize) {
        self.keys_before += 1;
        let squares =
            before.iter().zip(after).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2));
        // A weight that is no number is the first thing to show.
        let distance = squares.sum::<f64>().sqrt().min(f64::MAX);
        if distance > 0.0 {
            self.moved += 1;
            let is_ahead = |other: &MovedKey| (other.distance, key) > (distance, other.key);
            let place = self.moved_most.partition_point(is_ahead);
            if place < top {
                self.moved_most.insert(place, MovedKey { key, distance });
                self.moved_most.truncate(top);
            }
        }
    }
}

/// Also checks the files' sizes, so that memory may be taken for that many.
fn count_keys(stored: StoredTable<'_>) -> Result<u64> {
    let StoredTable { commit, entry, .. } = stored;
    if commit.manifest.kind != Kind::Checkpoint {
        return Err(commit.refuse("this is a serving export, not a checkpoint"));
    }
    crate::table::Config::new(entry.embedx_dim, entry.expand_embed_dim)
        .layout()
        .map_err(|error| stored.refuse(error))?;
    commit.check_sizes_of(entry.layers.iter().flat_map(Layer::files))?;
    Ok(entry.keys.min(entry.layers.iter().map(Layer::bytes).sum::<u64>() / KEY_BYTES as u64))
}

fn width(stored: StoredTable<'_>) -> usize {
    1 + stored.entry.embedx_dim + stored.entry.expand_embed_dim
}

fn bytes_per_key(stored: StoredTable<'_>) -> u64 {
    ENTRY_BYTES + (width(stored) * size_of::<f32>()) as u64
}

#[derive(Clone, Copy)]
struct Share {
    index: u64,
    count: u64,
}

impl Share {
    fn has(self, key: u64) -> bool {
        (u128::from(mix(key)) * u128::from(self.count)) >> 64 == u128::from(self.index)
    }
}

#[derive(Clone, Copy)]
struct Row {
    slot: u32,
    number: u32,
}

/// One share of a table, as its last layer leaves it.
struct Rows {
    width: usize,
    places: HashMap<u64, Row>,
    weights: Vec<f32>,
    /// The numbers of rows that a layer has removed.
    free: Vec<u32>,
}

/// A column of weights: its bytes in a record, and its start in a row.
struct Weights {
    bytes: Range<usize>,
    is_half: bool,
    start: usize,
}

impl Rows {
    fn read(stored: StoredTable<'_>, share: Share, cancel: &Cancel) -> Result<Self> {
        let StoredTable { commit, entry, .. } = stored;
        let width = width(stored);
        let mut rows =
            Self { width, places: HashMap::new(), weights: Vec::new(), free: Vec::new() };
        let expected = (count_keys(stored)? / share.count) as usize;
        rows.places.try_reserve(expected + 4 * expected.isqrt())?;
        rows.weights.try_reserve((expected + 4 * expected.isqrt()) * width)?;
        for layer in &entry.layers {
            for file in &layer.removed {
                commit.stream(file, KEY_BYTES, cancel, |piece| {
                    let keys = piece.chunks_exact(KEY_BYTES).map(key_of);
                    rows.free.extend(keys.filter_map(|key| Some(rows.places.remove(&key)?.number)));
                    Ok(())
                })?;
            }
            for (group, files) in &layer.rows {
                let layout = RecordLayout::of(stored, group)?;
                let (slot, columns) = Self::columns(stored, &layout)?;
                for file in files {
                    commit.stream(file, layout.bytes, cancel, |piece| {
                        let records = piece.chunks_exact(layout.bytes);
                        records.filter(|record| share.has(key_of(record))).try_for_each(|record| {
                            let slot = bytemuck::pod_read_unaligned(&record[slot.clone()]);
                            rows.put(stored, record, slot, &columns)
                        })
                    })?;
                }
            }
        }
        Ok(rows)
    }

    /// Where a record has its slot, and its weights.
    fn columns(
        stored: StoredTable<'_>,
        layout: &RecordLayout<'_>,
    ) -> Result<(Range<usize>, Vec<Weights>)> {
        let unknown = || stored.refuse("its columns are not those of a checkpoint of its widths");
        let slot = layout.column("slot").filter(|(_, bytes)| bytes.len() == size_of::<u32>());
        let (embedx, expand) = (stored.entry.embedx_dim, stored.entry.expand_embed_dim);
        let mut columns = Vec::new();
        for (name, start, count) in
            [("embed_w", 0, 1), ("embedx", 1, embedx), ("expand", 1 + embedx, expand)]
        {
            if let Some((dtype, bytes)) = layout.column(name) {
                let is_half = dtype == "float16";
                if bytes.len() != count * if is_half { 2 } else { 4 } {
                    return Err(unknown());
                }
                columns.push(Weights { bytes, is_half, start });
            }
        }
        Ok((slot.ok_or_else(unknown)?.1, columns))
    }

    fn put(
        &mut self,
        stored: StoredTable<'_>,
        record: &[u8],
        slot: u32,
        columns: &[Weights],
    ) -> Result<()> {
        let key = key_of(record);
        let known = self.places.get(&key).map(|row| row.number).or_else(|| self.free.pop());
        let number = match known {
            Some(number) => number,
            None => {
                let number = u32::try_from(self.weights.len() / self.width);
                self.weights.try_reserve(self.width)?;
                self.weights.resize(self.weights.len() + self.width, 0.0);
                number.map_err(|_| stored.refuse("it has too many keys; set a memory limit"))?
            }
        };
        self.places.try_reserve(1)?;
        self.places.insert(key, Row { slot, number });
        let row = &mut self.weights[number as usize * self.width..][..self.width];
        row.fill(0.0);
        for Weights { bytes, is_half, start } in columns {
            let values = record[bytes.clone()].chunks_exact(if *is_half { 2 } else { 4 });
            for (weight, value) in row[*start..].iter_mut().zip(values) {
                *weight = match is_half {
                    true => f16::from_bits(bytemuck::pod_read_unaligned(value)).to_f32(),
                    false => bytemuck::pod_read_unaligned(value),
                };
            }
        }
        Ok(())
    }

    fn weights(&self, row: Row) -> &[f32] {
        &self.weights[row.number as usize * self.width..][..self.width]
    }
}
