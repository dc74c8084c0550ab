//! A sample of the keys in a server's latest requests, slot by slot.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::PulledSlots;
use super::served::is_unknown;
use crate::input::Bags;
use crate::pass::{KeyCounts, Spellings};
use crate::random;
use crate::runtime::lock;

/// The records that are kept of each slot.
const WINDOW: usize = 4096;
/// The most that one request gives. Its candidates share a user, who must not fill the window.
const PER_REQUEST: usize = 128;
const PER_CONSTANT_SLOT: usize = 32;
const PER_CONTEXT: usize = 8;
/// Between two calls of `counts`, ever fewer requests are sampled once they have given so many.
const QUOTA: usize = 1024;

/// One key of a record's list, which stands for all of them.
#[derive(Clone, Copy, Default)]
struct Cell {
    key: u64,
    /// 0 if it is empty.
    len: u32,
    is_unknown: bool,
}

#[derive(Clone)]
struct SlotWindow {
    spellings: Spellings,
    empty_key: u64,
    cells: VecDeque<Cell>,
}

/// Any number of threads may share it. Adding never waits.
#[derive(Default)]
pub struct RecentKeys {
    slots: Mutex<HashMap<String, SlotWindow>>,
    has_changed: AtomicBool,
    /// The records that have been offered: ever, and since the latest `counts`.
    offered: AtomicUsize,
    lately: AtomicUsize,
    /// The same, between the two calls before.
    earlier: AtomicUsize,
}

impl RecentKeys {
    /// Which of the next request's records to add. Under load, mostly none.
    pub fn choose(&self, records: usize) -> Vec<usize> {
        let count = records.min(PER_REQUEST);
        let first = self.offered.fetch_add(count, Ordering::Relaxed);
        let lately = self.lately.fetch_add(count, Ordering::Relaxed);
        let stride = lately.max(self.earlier.load(Ordering::Relaxed)) / QUOTA + 1;
        let draw = |number: usize| random::draw(first as u64, number as u64);
        if random::below(draw(count), stride) > 0 {
            return Vec::new();
        }
        let record = |number| {
            let (start, end) = (number * records / count, (number + 1) * records / count);
            start + random::below(draw(number), end - start)
        };
        (0..count).map(record).collect()
    }

    pub fn add(&self, pulled: &PulledSlots<'_>, chosen: &[usize]) {
        let Ok(mut slots) = self.slots.try_lock() else { return };
        self.has_changed.store(true, Ordering::Relaxed);
        let seed = self.offered.load(Ordering::Relaxed) as u64;
        for (bags, rows) in pulled.slots() {
            let name = &bags.slot.name;
            if !slots.contains_key(name) {
                let (spellings, cells) = (Spellings::of(bags.slot), VecDeque::new());
                slots.insert(
                    name.clone(),
                    SlotWindow { spellings, empty_key: bags.slot.empty_key(), cells },
                );
            }
            let Some(SlotWindow { cells, empty_key, .. }) = slots.get_mut(name) else { continue };
            let chosen = &chosen[..chosen.len().min(limit_of(bags, chosen))];
            cells.drain(..(cells.len() + chosen.len()).saturating_sub(WINDOW));
            cells.extend(chosen.iter().map(|&record| {
                let span = bags.span(record);
                let at = match span.len() {
                    0 | 1 => span.start,
                    len => span.start + random::below(random::draw(seed, record as u64), len),
                };
                match bags.keys.get(at) {
                    Some(&key) if !span.is_empty() && key != *empty_key => {
                        let row = &rows[at * pulled.width()..][..pulled.width()];
                        Cell { key, len: span.len() as u32, is_unknown: is_unknown(row) }
                    }
                    _ => Cell::default(),
                }
            }));
        }
    }

    /// Those of each slot, or `None` if no record has come since the call before.
    pub fn counts(&self) -> Option<Vec<(String, KeyCounts)>> {
        self.earlier.store(self.lately.swap(0, Ordering::Relaxed), Ordering::Relaxed);
        let has_changed = self.has_changed.swap(false, Ordering::Relaxed);
        let slots = has_changed.then(|| lock(&self.slots).clone())?;
        Some(slots.into_iter().map(|(name, window)| (name, window.counts())).collect())
    }
}

fn limit_of(bags: &Bags<'_>, chosen: &[usize]) -> usize {
    let keys = |&record: &usize| &bags.keys[bags.span(record)];
    if bags.is_shared {
        PER_CONTEXT
    } else if chosen.iter().all(|record| keys(record) == keys(&chosen[0])) {
        PER_CONSTANT_SLOT
    } else {
        PER_REQUEST
    }
}

impl SlotWindow {
    fn counts(self) -> KeyCounts {
        let mut cells = Vec::from(self.cells);
        let mut counts =
            KeyCounts::of_records(cells.iter().map(|it| (it.len > 0).then_some(it.key)));
        cells.retain(|cell| cell.len > 0);
        cells.sort_unstable_by_key(|cell| cell.key);
        let (mut all, mut unknown) = (0, 0);
        for same in cells.chunk_by(|one, other| one.key == other.key) {
            // A key that a later version knows is no longer a fault.
            let is_known = same.iter().any(|cell| !cell.is_unknown);
            counts.add_key(same[0].key, same.len() as u64, is_known, &self.spellings);
            let len = same.iter().map(|cell| u64::from(cell.len)).sum::<u64>();
            (all, unknown) = (all + len, unknown + if is_known { 0 } else { len });
        }
        // A long list counts for more, as it does in a pass.
        counts.unknown = (unknown * counts.keys + all / 2) / all.max(1);
        counts
    }
}
