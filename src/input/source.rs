//! Cuts a file into runs of whole lines.

use std::io;

use super::chunk::{MAX_LINE_BYTES, MAX_SKIPPED_LINE_BYTES, Origin, PADDING};
use super::file::InputFile;
use crate::runtime::Cancel;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Lines {
    file: InputFile,
    /// The start of a line whose end has not been read yet.
    carried: Vec<u8>,
    /// What has been thrown away of a line that is over the limit, until its end comes.
    overlong_bytes: Option<usize>,
    chunk_bytes: usize,
}

impl Lines {
    pub fn new(file: InputFile, chunk_bytes: usize) -> Self {
        Self { file, carried: Vec::new(), overlong_bytes: None, chunk_bytes }
    }

    /// Fills `text` with whole lines, and completes their origin.
    pub fn read(
        &mut self,
        text: &mut Vec<u8>,
        origin: &mut Origin,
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
        origin: &mut Origin,
        cancel: &Cancel,
    ) -> io::Result<bool> {
        text.clear();
        text.append(&mut self.carried);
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
                let whole = memchr::memrchr(b'\n', text).map_or(0, |end| end + 1);
                self.carried.extend(text.drain(whole..));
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
