//! Reads files in order and cuts them into runs of whole lines.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::chunk::{MAX_LINE_BYTES, Origin, PADDING};
use super::file::InputFile;
use crate::error::{Error, Result};
use crate::threads::Cancel;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

struct OpenFile {
    file: InputFile,
    path: Arc<Path>,
    is_at_start: bool,
    /// The rest of a line that was over the limit is still to be thrown away.
    is_in_overlong_line: bool,
}

pub struct Source {
    paths: std::vec::IntoIter<PathBuf>,
    open: Option<OpenFile>,
    /// The start of a line whose end has not been read yet.
    carried: Vec<u8>,
    chunk_bytes: usize,
    /// A shell command that each file goes through.
    command: Option<String>,
}

impl Source {
    pub fn new(paths: Vec<PathBuf>, chunk_bytes: usize, command: Option<String>) -> Self {
        Self { paths: paths.into_iter(), open: None, carried: Vec::new(), chunk_bytes, command }
    }

    /// Finds a missing file at once, and not after hours of training on those before it.
    pub fn check_files(&self, cancel: &Cancel) -> Result<()> {
        self.paths.as_slice().iter().try_for_each(|path| {
            cancel.check()?;
            // Opening a named pipe would wait for its writer, and closing it would end that.
            let is_ordinary = |info: std::fs::Metadata| info.is_file() || info.is_dir();
            if path.metadata().map(is_ordinary).map_err(Error::file(path))? {
                File::open(path)
                    .and_then(|mut file| file.read(&mut []))
                    .map_err(Error::file(path))?;
            }
            Ok(())
        })
    }

    pub fn is_finished(&self) -> bool {
        self.open.is_none() && self.paths.len() == 0
    }

    /// Fills `text` with whole lines of one file and the padding, or returns `None` at the end.
    pub fn read(&mut self, text: &mut Vec<u8>, cancel: &Cancel) -> Result<Option<Origin>> {
        let mut open = match self.open.take() {
            Some(open) => open,
            None => {
                let Some(path) = self.paths.next() else { return Ok(None) };
                let file = InputFile::open(&path, self.command.as_deref(), cancel)
                    .map_err(Error::file(&path))?;
                OpenFile { file, path: path.into(), is_at_start: true, is_in_overlong_line: false }
            }
        };
        let mut origin = Origin {
            path: Arc::clone(&open.path),
            starts_file: std::mem::take(&mut open.is_at_start),
            ends_file: false,
            bytes: 0,
            is_overlong: false,
        };
        let has_more = self
            .read_lines(&mut open, text, &mut origin, cancel)
            .map_err(Error::file(&origin.path))?;
        (self.open, origin.ends_file) = (has_more.then_some(open), !has_more);
        if origin.starts_file && text.starts_with(BYTE_ORDER_MARK) {
            text.drain(..BYTE_ORDER_MARK.len());
        }
        text.extend_from_slice(&[b'\n'; PADDING]);
        Ok(Some(origin))
    }

    /// Returns whether the file may have more.
    fn read_lines(
        &mut self,
        open: &mut OpenFile,
        text: &mut Vec<u8>,
        origin: &mut Origin,
        cancel: &Cancel,
    ) -> io::Result<bool> {
        text.clear();
        text.append(&mut self.carried);
        loop {
            let old_len = text.len();
            text.reserve(self.chunk_bytes + 1 + PADDING);
            let count = open.file.read(self.chunk_bytes, text, cancel)?;
            origin.bytes += count;
            let has_more = count == self.chunk_bytes;
            let line_end = memchr::memchr(b'\n', &text[old_len..]).map(|end| old_len + end);
            let becomes_overlong = line_end.unwrap_or(text.len()) > MAX_LINE_BYTES;
            if open.is_in_overlong_line || becomes_overlong {
                origin.is_overlong = becomes_overlong;
                open.is_in_overlong_line = line_end.is_none();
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
