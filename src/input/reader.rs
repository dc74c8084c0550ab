//! Turns a list of files into a series of passes, from their start or from a bookmark.
//!
//! Ranks that share their inputs each parse a part of them, and then deal the pass's records out.

use std::path::PathBuf;

use super::chunk::EXAMPLES;
use super::deal::{Standing, deal};
use super::output::{Output, Position};
use super::parsing::Parsing;
use super::relay::Relay;
use super::{Bookmark, Input, ReadOptions, Records};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::runtime::{Cancel, Pool};

const SKIPPED_AT_ONCE: u64 = 1 << 16;

pub struct Reader {
    parsing: Parsing,
    position: Position,
    has_started: bool,
    /// The bookmark to begin at, and its file, until it has been reached.
    start: Option<(Bookmark, PathBuf)>,
    ranks: Ranks,
    /// Present if other ranks share the inputs.
    relay: Option<Relay>,
    /// The memory that the latest pass was parsed into, before it was dealt.
    spare: Option<Records>,
}

impl Reader {
    /// Checks the options. No file is touched before the first [`Self::read`].
    pub fn new(inputs: Vec<Input>, options: ReadOptions) -> Result<Self> {
        let files = options.start.map_or(0, |start| start.files);
        let relay = (options.is_shared && !options.ranks.is_alone()).then(|| {
            let paths = inputs.iter().map(|input| input.name.as_path().into()).collect();
            Relay::new(options.ranks.clone(), paths, files)
        });
        let inputs: Vec<_> = inputs.into_iter().skip(files).collect();
        let start = options.start.filter(|start| start.records > 0);
        let start = start.zip(inputs.first().map(|input| input.name.clone()));
        let position = Position {
            bookmark: Bookmark { files, ..Bookmark::default() },
            has_digest: options.start.is_some(),
            skip_bad_lines: options.skip_bad_lines,
            max_bad_share: options.max_bad_share,
            ..Position::default()
        };
        let parsing = Parsing::new(inputs, &options)?;
        let (ranks, spare) = (options.ranks, None);
        Ok(Self { parsing, position, has_started: false, start, ranks, relay, spare })
    }

    /// This rank's part of the next `limit` records, or of all that are left. After an error,
    /// discard the reader.
    ///
    /// They go into the memory of `recycled`, which saves clearing fresh pages.
    pub fn read(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<Records> {
        self.go_to_start(pool, cancel)?;
        if self.ranks.is_alone() {
            return Ok(self.parse(limit, recycled, pool, cancel)?.0);
        }
        let (spare, ranks) = (self.spare.take(), self.ranks.clone());
        let (parsed, standing) = if self.relay.is_some() {
            self.parse(limit, spare, pool, cancel)?
        } else {
            let limit = limit.map(|limit| limit.div_ceil(ranks.count()));
            let (mut parsed, _) = self.parse(limit, spare, pool, cancel)?;
            add_up_reports(&mut parsed, &ranks)?;
            if !parsed.schema.prefix().logkey {
                self.spare = recycled;
                return Ok(parsed);
            }
            let standing = Standing::by_rank(&parsed, &ranks)?;
            (parsed, standing)
        };
        let dealt = deal(&parsed, &standing, None, recycled, &ranks, cancel)?;
        self.spare = limit.map(|_| parsed);
        Ok(dealt)
    }

    /// Parsing is the one way to find a record that works for every kind of input.
    fn go_to_start(&mut self, pool: &Pool, cancel: &Cancel) -> Result<()> {
        let Some((start, path)) = self.start.take() else { return Ok(()) };
        let (mut left, mut skipped) = (start.records, None);
        while left > 0 && self.position.bookmark.files == start.files {
            let count = left.min(SKIPPED_AT_ONCE);
            skipped = Some(self.parse(Some(count as usize), skipped, pool, cancel)?.0);
            left -= count;
        }
        let digest = self.digest(self.position.digest)?;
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
        match self.relay {
            Some(_) if self.position.has_digest => {
                Ok(self.ranks.gather("a digest", own)?.into_iter().fold(0, u64::wrapping_add))
            }
            _ => Ok(own),
        }
    }

    fn parse(
        &mut self,
        limit: Option<usize>,
        recycled: Option<Records>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<(Records, Standing)> {
        let parsing = &self.parsing;
        if !std::mem::replace(&mut self.has_started, true) {
            parsing.check_files(cancel)?;
        }
        let mut output = Output::new(&mut self.position, &parsing.schema, limit, recycled);
        match &mut self.relay {
            Some(relay) => {
                parsing.fill_together(&mut output, relay, self.ranks.count(), pool, cancel)?
            }
            None => parsing.fill(&mut output, pool, cancel)?,
        }
        let (mut records, standing) = output.finish()?;
        records.end.digest = self.digest(self.position.digest)?;
        Ok((records, standing))
    }
}

/// Makes the figures of a rank's own inputs those of all ranks.
fn add_up_reports(records: &mut Records, ranks: &Ranks) -> Result<()> {
    let mut own = std::mem::take(&mut records.skipped);
    // A path that is not UTF-8 could not be sent.
    own.examples.iter_mut().for_each(|line| line.path = line.path.display().to_string().into());
    for (skipped, bytes) in
        ranks.gather("a load", (own, std::mem::take(&mut records.text_bytes)))?
    {
        records.text_bytes += bytes;
        records.skipped.count += skipped.count;
        records.skipped.examples.extend(skipped.examples);
        records.skipped.garbage.extend(skipped.garbage);
    }
    records.skipped.examples.truncate(EXAMPLES);
    Ok(())
}
