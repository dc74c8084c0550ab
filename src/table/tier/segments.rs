//! One shard's rows on the SSD: append-only segments, and an index of where each key's record is.
//!
//! A key is in memory or here, never in both. Each record ends in a checksum of its own, since
//! records are read one by one.

use std::ops::Range;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::storage::{ScratchFile, ScratchFolder};
use crate::table::store::index::{Hasher, Index};
use crate::table::{RecordBlock, RecordFormat, RecordHeader};

/// Records in a full segment. A *place* is a segment's number times this, plus the record's.
const SEGMENT: usize = 1 << 16;
const MAX_SEGMENTS: usize = u32::MAX as usize / SEGMENT;

/// The most that is read at once, and the widest gap between two records that is read along.
const EXTENT_BYTES: usize = 256 << 10;
const GAP_BYTES: usize = 4 << 10;

struct Segment {
    file: ScratchFile,
    has_vector: bool,
    written: usize,
    live: usize,
    /// The latest epoch in which any of its records changed.
    newest: u32,
}

/// Some records of a segment.
pub struct Extent(usize, Range<usize>);

pub struct SsdShard {
    pub index: Index,
    scratch: Arc<ScratchFolder>,
    formats: [RecordFormat; 2],
    segments: Vec<Option<Segment>>,
    /// The segments that take new records, without and with a vector.
    open: [Option<usize>; 2],
}

fn checksum(record: &[f32]) -> u32 {
    xxh3_64(bytemuck::cast_slice(record)) as u32
}

impl Segment {
    fn checked<'a>(&self, stored: &'a [f32]) -> Result<&'a [f32]> {
        match stored.split_last() {
            Some((sum, record)) if sum.to_bits() == checksum(record) => Ok(record),
            _ => Err(Error::checkpoint(
                &self.file.path,
                "a row on the SSD tier is damaged; load the latest checkpoint",
            )),
        }
    }
}

impl SsdShard {
    pub fn new(
        hasher: Hasher,
        scratch: &Arc<ScratchFolder>,
        formats: &[RecordFormat; 2],
    ) -> Result<Self> {
        let scratch = Arc::clone(scratch);
        let formats = formats.clone();
        Ok(Self { index: Index::new(hasher)?, scratch, formats, segments: vec![], open: [None; 2] })
    }

    pub fn vectors(&self) -> u64 {
        let with_vectors = self.segments.iter().flatten().filter(|segment| segment.has_vector);
        with_vectors.map(|segment| segment.live as u64).sum()
    }

    pub fn file_bytes(&self) -> u64 {
        let bytes = |segment: &Segment| 4 * segment.written * (self.format(segment).words + 1);
        self.segments.iter().flatten().map(bytes).sum::<usize>() as u64
    }

    fn format(&self, segment: &Segment) -> &RecordFormat {
        &self.formats[usize::from(segment.has_vector)]
    }

    /// Returns whether the key was here.
    pub fn remove(&mut self, key: u64) -> bool {
        let Some(place) = self.index.remove(key) else { return false };
        if let Some(segment) = &mut self.segments[place as usize / SEGMENT] {
            segment.live -= 1;
        }
        true
    }

    /// Stores all the records or none, and returns how many of their keys were not here yet.
    pub fn append(&mut self, block: RecordBlock<'_>) -> Result<u64> {
        let mut places = Vec::new();
        let mut words = Vec::new();
        let mut records = block.records();
        let stride = 4 * (block.format.words + 1);
        let keys: Vec<_> = block.records().map(|record| RecordHeader::of(record).key).collect();
        // Room for keys that are only stored anew would be memory that no budget has counted.
        let absent = keys.iter().enumerate().filter(|&(position, &key)| {
            self.index.prefetch_ahead(position, &keys);
            self.index.find(key).is_none()
        });
        self.index.reserve(absent.count())?;
        while records.len() > 0 {
            let (number, segment) = self.open_segment(block.format.has_vector)?;
            let count = records.len().min(SEGMENT - segment.written);
            words.clear();
            for record in records.by_ref().take(count) {
                segment.newest = segment.newest.max(RecordHeader::of(record).changed);
                words.extend_from_slice(record);
                words.push(f32::from_bits(checksum(record)));
            }
            segment.file.write_at(segment.written * stride, bytemuck::cast_slice(&words))?;
            places.extend((number * SEGMENT + segment.written..).take(count));
            segment.written += count;
        }
        let mut new_keys = 0;
        for (position, (&key, place)) in keys.iter().zip(places).enumerate() {
            self.index.prefetch_ahead(position, &keys);
            new_keys += u64::from(!self.remove(key));
            self.index.find_or_insert::<f32>(key, || Ok(place as u32))?;
            if let Some(segment) = &mut self.segments[place / SEGMENT] {
                segment.live += 1;
            }
        }
        Ok(new_keys)
    }

    fn open_segment(&mut self, has_vector: bool) -> Result<(usize, &mut Segment)> {
        let segments = &mut self.segments;
        let open = &mut self.open[usize::from(has_vector)];
        let has_room =
            |&number: &usize| segments[number].as_ref().is_some_and(|s| s.written < SEGMENT);
        let number = open.filter(has_room).or_else(|| segments.iter().position(Option::is_none));
        let number = number.unwrap_or(segments.len());
        if number >= MAX_SEGMENTS {
            return Err(Error::Exhausted("a shard's part of the SSD tier is full".into()));
        }
        segments.resize_with(segments.len().max(number + 1), || None);
        let segment = match segments[number].take() {
            Some(segment) => segment,
            None => {
                Segment { file: self.scratch.create()?, has_vector, written: 0, live: 0, newest: 0 }
            }
        };
        *open = Some(number);
        Ok((number, segments[number].insert(segment)))
    }

    /// Shows `visit` the record of each of these keys that is here, with the key's position.
    pub fn fetch(
        &self,
        keys: &[u64],
        cancel: &Cancel,
        mut visit: impl FnMut(usize, RecordBlock<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut found = Vec::new();
        for (position, &key) in keys.iter().enumerate() {
            self.index.prefetch_ahead(position, keys);
            found.extend(self.index.find(key).map(|place| (place as usize, position)));
        }
        found.sort_unstable();
        for found in found.chunk_by(|a, b| a.0 / SEGMENT == b.0 / SEGMENT) {
            cancel.check()?;
            let Some(segment) = &self.segments[found[0].0 / SEGMENT] else { continue };
            let format = self.format(segment);
            let stride = 4 * (format.words + 1);
            let offset = |place: usize| place % SEGMENT * stride;
            let is_near = |a: &(usize, usize), b: &(usize, usize)| {
                let (a, b) = (offset(a.0), offset(b.0));
                b - a <= stride + GAP_BYTES && a / EXTENT_BYTES == b / EXTENT_BYTES
            };
            let runs: Vec<_> = found.chunk_by(is_near).collect();
            let span =
                |run: &&[(usize, usize)]| offset(run[0].0)..offset(run[run.len() - 1].0) + stride;
            let spans: Vec<_> = runs.iter().map(span).collect();
            segment.file.read_spans(&spans, |run, words| {
                runs[run].iter().try_for_each(|&(place, position)| {
                    let stored = &words[(offset(place) - spans[run].start) / 4..][..stride / 4];
                    visit(position, RecordBlock { format, words: segment.checked(stored)? })
                })
            })?;
        }
        Ok(())
    }

    /// All records of the segments that may have one that changed after the epoch `since`.
    pub fn extents_changed_after(&self, since: u32) -> Vec<Extent> {
        let is_wanted =
            |&number: &usize| self.segments[number].as_ref().is_some_and(|s| s.newest > since);
        (0..self.segments.len())
            .filter(is_wanted)
            .flat_map(|number| self.extents_of(number))
            .collect()
    }

    fn extents_of(&self, number: usize) -> Vec<Extent> {
        let Some(segment) = self.segments[number].as_ref().filter(|segment| segment.live > 0)
        else {
            return Vec::new();
        };
        let size = EXTENT_BYTES / 4 / (self.format(segment).words + 1);
        let extent = |start: usize| Extent(number, start..segment.written.min(start + size));
        (0..segment.written).step_by(size).map(extent).collect()
    }

    /// Replaces `words` with those of the extent's live records that `keep` accepts, as it leaves
    /// them. Returns whether they have vectors.
    pub fn read(
        &self,
        Extent(number, records): &Extent,
        words: &mut Vec<f32>,
        mut keep: impl FnMut(&mut RecordHeader) -> bool,
    ) -> Result<bool> {
        words.clear();
        let Some(segment) = &self.segments[*number] else { return Ok(false) };
        let stride = self.format(segment).words + 1;
        let span = 4 * stride * records.start..4 * stride * records.end;
        segment.file.read_spans(&[span], |_, stored| {
            let stored = stored.chunks_exact(stride);
            let keys: Vec<_> = stored.clone().map(|record| RecordHeader::of(record).key).collect();
            for (position, stored) in stored.enumerate() {
                self.index.prefetch_ahead(position, &keys);
                let record = segment.checked(stored)?;
                let mut header = RecordHeader::of(record);
                let start = words.len();
                let place = (number * SEGMENT + records.start + position) as u32;
                if self.index.find(header.key) == Some(place) && keep(&mut header) {
                    words.extend_from_slice(record);
                    header.store(&mut words[start..]);
                }
            }
            Ok(())
        })?;
        Ok(segment.has_vector)
    }

    /// Stores anew the records of these extents that `change` accepts.
    pub fn rewrite(
        &mut self,
        extents: &[Extent],
        cancel: &Cancel,
        mut change: impl FnMut(&mut RecordHeader) -> bool,
    ) -> Result<()> {
        let formats = self.formats.clone();
        let mut words = Vec::new();
        for extent in extents {
            cancel.check()?;
            let has_vector = self.read(extent, &mut words, &mut change)?;
            self.append(RecordBlock { format: &formats[usize::from(has_vector)], words: &words })?;
        }
        Ok(())
    }

    /// Empties and deletes each segment that is more than half dead.
    pub fn compact(&mut self, cancel: &Cancel) -> Result<()> {
        for number in 0..self.segments.len() {
            if self.segments[number].as_ref().is_some_and(|s| 2 * s.live < s.written) {
                self.open = self.open.map(|open| open.filter(|&open| open != number));
                self.rewrite(&self.extents_of(number), cancel, |_| true)?;
                self.segments[number] = None;
            }
        }
        Ok(())
    }
}
