//! Visits every row of both tiers as a record, or only those that recent passes have had.

use super::changes::Since;
use super::record::{RecordBlock, RecordFormat, RecordHeader};
use crate::error::Result;
use crate::runtime::{Cancel, read};
use crate::simd::{Intent, ROW_BURST};
use crate::table::ExclusiveTable;
use crate::table::store::rows::Rows;

/// The size from which a block of records is passed on.
pub const BLOCK_WORDS: usize = 64 << 10;

/// Listed rows in one task, and those whose heads are looked at together.
const LIST_GRAIN: usize = 32 << 10;
const LIST_CHUNK: usize = 1024;

impl ExclusiveTable<'_> {
    /// Gives `take`, on all threads and in no order, the record of each row that changed after the
    /// epoch `since` and that `is_wanted`. Their counts have had every decay.
    pub fn scan(
        &self,
        since: u32,
        cancel: &Cancel,
        is_wanted: impl Fn(&RecordHeader) -> bool + Sync,
        take: impl Fn(RecordBlock<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        self.scan_shards(since, &self.table().formats, cancel, &is_wanted, &|format, words| {
            take(RecordBlock { format, words })
        })
    }

    /// As [`Self::scan`], for a save: it may leave out rows that `since` does not ask for, and
    /// `take` may edit the records. Unless `with_state`, they may lack their optimizer state.
    pub fn scan_changes(
        &self,
        since: Since,
        with_state: bool,
        cancel: &Cancel,
        is_wanted: impl Fn(&RecordHeader) -> bool + Sync,
        take: impl Fn(&RecordFormat, &mut [f32]) -> Result<()> + Sync,
    ) -> Result<()> {
        let table = self.table();
        let stateless = table.formats.each_ref().map(RecordFormat::without_state);
        let formats = if with_state { &table.formats } else { &stateless };
        let Some(list) = self.listed_rows(since) else {
            return self.scan_shards(since.epoch(), formats, cancel, &is_wanted, &take);
        };
        let token = self.read_token();
        let decays = &table.decays();
        let is_wanted = |header: &RecordHeader| header.changed > since.epoch() && is_wanted(header);
        let tasks = list.keys.chunks(LIST_GRAIN).zip(list.rows.chunks(LIST_GRAIN));
        table.pool().try_for_each(tasks, |(keys, numbers)| {
            cancel.check()?;
            let rows = token.rows();
            let mut pending = [Vec::new(), Vec::new()];
            for (keys, numbers) in keys.chunks(LIST_CHUNK).zip(numbers.chunks(LIST_CHUNK)) {
                let (headers, chosen) = choose(&rows, keys, numbers, decays, is_wanted);
                encode(formats, &rows, &headers, &chosen, &mut pending, &take)?;
            }
            formats.iter().zip(&mut pending).try_for_each(|(format, rest)| take(format, rest))
        })
    }

    fn scan_shards(
        &self,
        since: u32,
        formats: &[RecordFormat; 2],
        cancel: &Cancel,
        is_wanted: &(impl Fn(&RecordHeader) -> bool + Sync),
        take: &(impl Fn(&RecordFormat, &mut [f32]) -> Result<()> + Sync),
    ) -> Result<()> {
        let table = self.table();
        let token = self.read_token();
        let decays = &table.decays();
        let is_wanted = |header: &RecordHeader| header.changed > since && is_wanted(header);
        table.pool().try_for_each(table.shards.iter(), |shard| {
            let shard = read(shard);
            let rows = token.rows();
            let mut pending = [Vec::new(), Vec::new()];
            shard.for_each_chunk(cancel, |keys, numbers| {
                let (headers, chosen) = choose(&rows, keys, numbers, decays, is_wanted);
                encode(formats, &rows, &headers, &chosen, &mut pending, take)
            })?;
            for (format, words) in formats.iter().zip(&mut pending) {
                take(format, words)?;
            }
            let Some(ssd) = &shard.ssd else { return Ok(()) };
            let words = &mut pending[0];
            ssd.extents_changed_after(since).iter().try_for_each(|extent| {
                cancel.check()?;
                let has_vector = ssd.read(extent, words, |header| {
                    *header = header.with_decays(decays);
                    is_wanted(header)
                })?;
                take(&table.formats[usize::from(has_vector)], words)
            })
        })
    }
}

/// The headers and numbers of those of the rows that exist and are wanted.
fn choose(
    rows: &Rows<'_>,
    keys: &[u64],
    numbers: &[u32],
    decays: &[f64],
    is_wanted: impl Fn(&RecordHeader) -> bool,
) -> (Vec<RecordHeader>, Vec<u32>) {
    let mut headers = Vec::with_capacity(keys.len());
    let mut chosen = Vec::with_capacity(keys.len());
    for (position, (&key, &row)) in keys.iter().zip(numbers).enumerate() {
        if position % ROW_BURST == 0 {
            rows.prefetch_ahead(Intent::Read, position, numbers, 0);
        }
        let header = RecordHeader::of_head(key, rows.head(row), decays);
        if rows.head(row).exists() && is_wanted(&header) {
            headers.push(header);
            chosen.push(row);
        }
    }
    (headers, chosen)
}

/// Appends these rows' records to those without or with a vector, and passes on full blocks.
fn encode(
    formats: &[RecordFormat; 2],
    rows: &Rows<'_>,
    headers: &[RecordHeader],
    numbers: &[u32],
    pending: &mut [Vec<f32>; 2],
    take: impl Fn(&RecordFormat, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let vector_words = formats[1].vector_words();
    for (position, (&header, &row)) in headers.iter().zip(numbers).enumerate() {
        if position % ROW_BURST == 0 {
            rows.prefetch_ahead(Intent::Read, position, numbers, vector_words);
        }
        let group = usize::from(rows.head(row).has_vector());
        let format = &formats[group];
        let words = &mut pending[group];
        format.encode(header, rows, row, words);
        if words.len() >= BLOCK_WORDS {
            take(format, words)?;
            words.clear();
        }
    }
    Ok(())
}
