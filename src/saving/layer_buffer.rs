//! A layer's records in memory, in large aligned pieces that a disk can take without another copy.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::runtime::buffer::Buffer;
use crate::runtime::lock;
use crate::storage::DISK_BLOCK;

const PIECE_BYTES: usize = 4 << 20;

/// Pieces that have been written, for the next records. Fresh pages cost as much as the copy itself.
#[derive(Clone, Default)]
pub struct SparePieces(Arc<Mutex<Vec<Buffer<u8>>>>);

impl SparePieces {
    fn take(&self) -> Result<Buffer<u8>> {
        let mut piece = lock(&self.0).pop().unwrap_or_default();
        piece.reset(PIECE_BYTES)?;
        piece.clear();
        Ok(piece)
    }

    pub(super) fn release(&self) {
        lock(&self.0).clear();
    }
}

/// Takes records from any number of threads.
#[derive(Default)]
pub(super) struct LayerBuffer {
    groups: Mutex<BTreeMap<&'static str, Group>>,
    records: AtomicU64,
    spare: SparePieces,
}

#[derive(Default)]
struct Group {
    /// Those of a full piece: whole records, and whole blocks of a disk.
    piece_bytes: usize,
    /// Those with room. A thread takes one out while it appends.
    open: Vec<Buffer<u8>>,
    full: Vec<Buffer<u8>>,
}

impl LayerBuffer {
    pub fn new(spare: &SparePieces) -> Self {
        Self { spare: spare.clone(), ..Self::default() }
    }

    pub fn records(&self) -> u64 {
        self.records.load(Ordering::Relaxed)
    }

    /// For records that are written without passing through it.
    pub fn count(&self, records: usize) {
        self.records.fetch_add(records as u64, Ordering::Relaxed);
    }

    pub fn append(&self, group: &'static str, records: usize, bytes: &[u8]) -> Result<()> {
        let Some(record_bytes) = bytes.len().checked_div(records) else { return Ok(()) };
        self.count(records);
        let unit = DISK_BLOCK * record_bytes;
        self.fill(group, unit * (PIECE_BYTES / unit).max(1), bytes)
    }

    fn fill(&self, name: &'static str, piece_bytes: usize, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let open = lock(&self.groups).get_mut(name).and_then(|group| group.open.pop());
            let mut piece = open.map_or_else(|| self.spare.take(), Ok)?;
            let (now, later) = bytes.split_at(bytes.len().min(piece_bytes - piece.len()));
            piece.extend_from_slice(now)?;
            bytes = later;
            let mut groups = lock(&self.groups);
            let group = groups.entry(name).or_insert(Group { piece_bytes, ..Group::default() });
            if piece.len() == piece_bytes { &mut group.full } else { &mut group.open }.push(piece);
        }
        Ok(())
    }

    /// Gives `write` each full piece, with its row group.
    pub fn drain_full(&self, write: impl Fn(&'static str, &[u8]) -> Result<()>) -> Result<()> {
        let next = || {
            let mut groups = lock(&self.groups);
            groups.iter_mut().find_map(|(&name, group)| Some((name, group.full.pop()?)))
        };
        while let Some((name, piece)) = next() {
            write(name, &piece)?;
            lock(&self.spare.0).push(piece);
        }
        Ok(())
    }

    /// As [`Self::drain_full`], of all pieces. Only a group's last one is short.
    pub fn drain(&self, write: impl Fn(&'static str, &[u8]) -> Result<()>) -> Result<()> {
        let take_open = || -> Vec<_> {
            let take = |(&name, group): (&&'static str, &mut Group)| {
                (name, group.piece_bytes, std::mem::take(&mut group.open))
            };
            lock(&self.groups).iter_mut().map(take).collect()
        };
        for (name, piece_bytes, mut open) in take_open() {
            lock(&self.groups).entry(name).or_default().open.extend(open.pop());
            for piece in open {
                self.fill(name, piece_bytes, &piece)?;
                lock(&self.spare.0).push(piece);
            }
        }
        self.drain_full(&write)?;
        for (name, _, last) in take_open() {
            last.iter().try_for_each(|piece| write(name, piece))?;
            lock(&self.spare.0).extend(last);
        }
        Ok(())
    }
}
