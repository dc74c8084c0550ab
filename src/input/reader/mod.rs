//! Turns a list of inputs into a series of passes, from their start or from a bookmark.
//!
//! `chunker` cuts each [`source`] into chunks, `parallel` parses them on the thread pool, and
//! `pass_builder` appends them to the pass in file order. Ranks that share their inputs each parse
//! a part of them, and then redistribute the pass's records.

mod chunker;
mod parallel;
mod pass_builder;
pub mod source;

use std::path::PathBuf;

use self::parallel::ParallelParser;
use self::pass_builder::{PassBuilder, ReadProgress};
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result};
use crate::input::records::chunk::MAX_EXAMPLES;
use crate::input::sharding::chunk_order::ChunkOrder;
use crate::input::sharding::redistribute::{GlobalPositions, redistribute};
use crate::input::{Bookmark, Input, ReadOptions, Records};
use crate::runtime::{Cancel, Pool};

const SKIPPED_AT_ONCE: u64 = 1 << 16;

/// What a load takes its records from: files, or a cache of them.
pub trait PassSource: Send {
    /// As [`Reader::read`].
    fn read(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records>;
}

impl PassSource for Reader {
    fn read(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records> {
        Self::read(self, limit, recycled, pool, cancel)
    }
}

/// Reads one list of inputs, a pass at a time.
pub struct Reader {
    parser: ParallelParser,
    progress: ReadProgress,
    has_started: bool,
    /// The bookmark to begin at, and its file, until it has been reached.
    start: Option<(Bookmark, PathBuf)>,
    ranks: Ranks,
    /// Present if other ranks share the inputs.
    chunk_order: Option<ChunkOrder>,
    /// The buffers that the latest pass was parsed into before it was redistributed, for reuse.
    spare: Option<Records>,
}

impl Reader {
    /// Checks the options. No file is touched before the first [`Self::read`].
    pub fn new(inputs: Vec<Input>, options: ReadOptions) -> Result<Self> {
        let files = options.start.map_or(0, |start| start.files);
        let chunk_order = (options.is_shared && !options.ranks.is_alone()).then(|| {
            let paths = inputs.iter().map(|input| input.name.as_path().into()).collect();
            ChunkOrder::new(options.ranks.clone(), paths, files)
        });
        let inputs: Vec<_> = inputs.into_iter().skip(files).collect();
        let start = options.start.filter(|start| start.records > 0);
        let start = start.zip(inputs.first().map(|input| input.name.clone()));
        let progress = ReadProgress {
            bookmark: Bookmark { files, ..Bookmark::default() },
            has_digest: options.start.is_some(),
            skip_bad_lines: options.skip_bad_lines,
            max_bad_share: options.max_bad_share,
            ..ReadProgress::default()
        };
        let parser = ParallelParser::new(inputs, &options)?;
        let ranks = options.ranks;
        Ok(Self { parser, progress, has_started: false, start, ranks, chunk_order, spare: None })
    }

    /// This rank's part of the next `limit` records, or of all that are left. After an error,
    /// discard the reader.
    ///
    /// The records reuse the buffers of `recycled`, which saves zeroing fresh pages.
    pub fn read(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records> {
        self.skip_to_bookmark(pool, cancel)?;
        if self.ranks.is_alone() {
            return Ok(self.parse(limit, recycled, pool, cancel)?.0);
        }
        let spare = self.spare.take();
        let ranks = self.ranks.clone();
        let (parsed, global_positions) = if self.chunk_order.is_some() {
            self.parse(limit, spare, pool, cancel)?
        } else {
            let limit = limit.map(|limit| limit.div_ceil(ranks.count()));
            let (mut parsed, _) = self.parse(limit, spare, pool, cancel)?;
            sum_load_stats(&mut parsed, &ranks)?;
            if !parsed.schema.prefix().logkey {
                self.spare = recycled;
                return Ok(parsed);
            }
            let global_positions = GlobalPositions::concatenated(&parsed, &ranks)?;
            (parsed, global_positions)
        };
        let local = redistribute(&parsed, &global_positions, None, recycled, &ranks, cancel)?;
        self.spare = limit.map(|_| parsed);
        Ok(local)
    }

    /// Skips to the bookmark by parsing, which is the only way that works for every kind of input.
    fn skip_to_bookmark(&mut self, pool: &Pool, cancel: &Cancel) -> Result<()> {
        let Some((start, path)) = self.start.take() else { return Ok(()) };
        let mut left = start.records;
        let mut skipped = None;
        while left > 0 && self.progress.bookmark.files == start.files {
            let count = left.min(SKIPPED_AT_ONCE);
            skipped = Some(self.parse(Some(count as usize), skipped, pool, cancel)?.0);
            left -= count;
        }
        let digest = self.digest(self.progress.digest)?;
        if digest != start.digest {
            return Err(Error::Data(format!(
                "{} has changed in its first {} records, which have been trained on",
                path.display(),
                start.records
            )));
        }
        Ok(())
    }

    fn digest(&self, own: u64) -> Result<u64> {
        match self.chunk_order {
            Some(_) if self.progress.has_digest => Ok(self
                .ranks
                .all_gather(Op::LOAD_DIGEST, own)?
                .into_iter()
                .fold(0, u64::wrapping_add)),
            _ => Ok(own),
        }
    }

    fn parse(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<(Records, GlobalPositions)> {
        let parser = &self.parser;
        if !std::mem::replace(&mut self.has_started, true) {
            parser.check_files(cancel)?;
        }
        let mut builder = PassBuilder::new(&mut self.progress, &parser.schema, limit, recycled);
        match &mut self.chunk_order {
            Some(chunk_order) => parser.fill_distributed(
                &mut builder,
                chunk_order,
                self.ranks.count(),
                pool,
                cancel,
            )?,
            None => parser.fill(&mut builder, pool, cancel)?,
        }
        let (mut records, global_positions) = builder.finish()?;
        records.end.digest = self.digest(self.progress.digest)?;
        Ok((records, global_positions))
    }
}

/// Sums the byte counts and skipped lines of ranks that read separate inputs.
fn sum_load_stats(records: &mut Records, ranks: &Ranks) -> Result<()> {
    let mut own = std::mem::take(&mut records.skipped);
    // A path that is not UTF-8 could not be sent.
    own.examples.iter_mut().for_each(|line| line.path = line.path.display().to_string().into());
    for (skipped, bytes) in
        ranks.all_gather(Op::LOAD_TOTALS, (own, std::mem::take(&mut records.text_bytes)))?
    {
        records.text_bytes += bytes;
        records.skipped.count += skipped.count;
        records.skipped.examples.extend(skipped.examples);
        records.skipped.garbage.extend(skipped.garbage);
        records.skipped.label_values |= skipped.label_values;
    }
    records.skipped.examples.truncate(MAX_EXAMPLES);
    Ok(())
}
