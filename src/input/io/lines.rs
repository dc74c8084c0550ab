//! Cuts a file into blocks of complete lines.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::file::InputFile;
use crate::runtime::Cancel;

/// A parser may load this many bytes past the newline that ends its text.
pub const PADDING: usize = 32;

pub const MAX_LINE_BYTES: usize = 64 << 20;

/// A longer line may never end, so it is an error even where bad lines are skipped.
pub const MAX_SKIPPED_LINE_BYTES: usize = 1 << 30;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Where a chunk's text came from.
#[derive(Clone)]
pub struct ChunkOrigin {
    pub path: Arc<Path>,
    /// The index of its file among the inputs.
    pub file: usize,
    pub starts_file: bool,
    pub ends_file: bool,
    /// The next rank has what follows in the file.
    pub ends_section: bool,
    /// The input is a table, so messages speak of rows and not of lines.
    pub has_rows: bool,
    pub bytes: usize,
    /// A line over [`MAX_LINE_BYTES`] came just before the text, and was left out.
    pub is_overlong: bool,
    /// Trailing bytes that were ignored after the file's last gzip member.
    pub garbage_bytes: u64,
}

impl Default for ChunkOrigin {
    fn default() -> Self {
        Self {
            path: Path::new("").into(),
            file: 0,
            starts_file: false,
            ends_section: false,
            ends_file: false,
            has_rows: false,
            bytes: 0,
            is_overlong: false,
            garbage_bytes: 0,
        }
    }
}

pub struct LineReader {
    file: InputFile,
    /// The start of a line whose end has not been read yet.
    partial_line: Vec<u8>,
    /// While a line over the limit is being skipped, how many of its bytes have been discarded.
    overlong_bytes: Option<usize>,
    chunk_bytes: usize,
}

impl LineReader {
    pub fn new(file: InputFile, chunk_bytes: usize) -> Self {
        Self { file, partial_line: Vec::new(), overlong_bytes: None, chunk_bytes }
    }

    /// Fills `text` with complete lines, and updates `origin` to describe them.
    pub fn read(
        &mut self,
        text: &mut Vec<u8>,
        origin: &mut ChunkOrigin,
        cancel: &Cancel,
    ) -> io::Result<()> {
        origin.ends_file = !self.read_lines(text, origin, cancel)?;
        origin.garbage_bytes = if origin.ends_file { self.file.garbage_bytes() } else { 0 };
        if origin.starts_file && text.starts_with(BYTE_ORDER_MARK) {
            text.drain(..BYTE_ORDER_MARK.len());
        }
        Ok(())
    }

    /// Returns whether the file may have more.
    fn read_lines(
        &mut self,
        text: &mut Vec<u8>,
        origin: &mut ChunkOrigin,
        cancel: &Cancel,
    ) -> io::Result<bool> {
        text.clear();
        text.append(&mut self.partial_line);
        loop {
            let old_len = text.len();
            text.reserve(self.chunk_bytes + 1 + PADDING);
            let count = self.file.read(self.chunk_bytes, text, cancel)?;
            origin.bytes += count;
            let has_more = count == self.chunk_bytes;
            let line_end = memchr::memchr(b'\n', &text[old_len..]).map(|end| old_len + end);
            let becomes_overlong = line_end.unwrap_or(text.len()) > MAX_LINE_BYTES;
            if self.overlong_bytes.is_some() || becomes_overlong {
                let len = self.overlong_bytes.unwrap_or(0) + line_end.unwrap_or(text.len());
                if len > MAX_SKIPPED_LINE_BYTES {
                    return Err(endless_line());
                }
                origin.is_overlong = becomes_overlong;
                self.overlong_bytes = line_end.is_none().then_some(len);
                text.drain(..line_end.map_or(text.len(), |end| end + 1));
            } else if has_more && line_end.is_none() {
                continue;
            }
            if has_more {
                let complete = memchr::memrchr(b'\n', text).map_or(0, |end| end + 1);
                self.partial_line.extend(text.drain(complete..));
            } else if text.last().is_some_and(|&last| last != b'\n') {
                text.push(b'\n');
            }
            return Ok(has_more);
        }
    }
}

fn endless_line() -> io::Error {
    let limit = MAX_SKIPPED_LINE_BYTES >> 30;
    let cause = format!("a line has not ended after {limit} GiB, which is too long to skip");
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
