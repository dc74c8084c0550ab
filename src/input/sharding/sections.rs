//! Cuts a seekable file into sections of complete lines, so that each rank reads only its own.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use crate::input::io::file::InputFile;
use crate::input::io::lines::MAX_SKIPPED_LINE_BYTES;
use crate::runtime::Cancel;

/// Section `n` has the lines that begin in the byte range `n * bytes..(n + 1) * bytes`.
pub struct Sections {
    file: File,
    size: u64,
    bytes: u64,
    next: u64,
    step: u64,
}

pub struct Section {
    pub file: InputFile,
    pub is_first: bool,
    pub is_last: bool,
}

impl Sections {
    /// Yields section `first`, and every `step`-th after that.
    pub fn new(file: File, bytes: usize, first: usize, step: usize) -> io::Result<Self> {
        let size = file.metadata()?.len();
        Ok(Self { file, size, bytes: bytes as u64, next: first as u64, step: step as u64 })
    }

    pub fn next(&mut self, cancel: &Cancel) -> io::Result<Option<Section>> {
        let (start, end) = (self.next * self.bytes, self.size.min((self.next + 1) * self.bytes));
        if start >= self.size {
            return Ok(None);
        }
        self.next += self.step;
        let first = self.line_start(start, end, cancel)?;
        // A longer line fails the load anyway.
        let limit = self.size.min(end + MAX_SKIPPED_LINE_BYTES as u64);
        let len = if first == end { 0 } else { self.line_start(end, limit, cancel)? - first };
        let mut file = self.file.try_clone()?;
        file.seek(SeekFrom::Start(first))?;
        let file = InputFile::of_text(Box::new(file.take(len)));
        Ok(Some(Section { file, is_first: start == 0, is_last: end == self.size }))
    }

    /// Where the first line from `from` on begins, or else `limit`.
    fn line_start(&self, from: u64, limit: u64, cancel: &Cancel) -> io::Result<u64> {
        let Some(mut position) = from.checked_sub(1) else { return Ok(0) };
        let mut block = [0; 4096];
        while position < limit {
            cancel.check()?;
            let len = (limit - position).min(block.len() as u64) as usize;
            self.file.read_exact_at(&mut block[..len], position)?;
            if let Some(end) = memchr::memchr(b'\n', &block[..len]) {
                return Ok(position + end as u64 + 1);
            }
            position += len as u64;
        }
        Ok(limit)
    }
}
