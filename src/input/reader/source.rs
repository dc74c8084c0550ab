//! One input of a reader: a local file, a remote stream, or a table's batches.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::input::formats::arrays::SourceBatch;
use crate::input::io::file::{DecodeOptions, InputFile, StreamOpener};
use crate::runtime::Cancel;

/// Whether a batch is the last of its section, or of its file.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum BatchEnd {
    #[default]
    Nothing,
    Section,
    File,
}

/// Returns a table's next batch, or `None` if the rest belongs to other ranks. Section `s` of file
/// `f` belongs to rank `(f + s) % ranks`.
pub type Batches = Box<dyn FnMut() -> Result<Option<(SourceBatch, BatchEnd)>> + Send>;

pub(super) enum Content {
    /// Text that has not been opened: a stream if there is an opener, and otherwise a local file.
    Text(Option<StreamOpener>),
    Peeked(InputFile),
    Batches(Batches),
}

pub struct Input {
    /// The path of a local file; for other inputs, the name to use in messages.
    pub(super) name: PathBuf,
    pub(super) content: Content,
}

impl Input {
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self { name: path.into(), content: Content::Text(None) }
    }

    pub fn stream(name: impl Into<PathBuf>, open: StreamOpener) -> Self {
        Self { name: name.into(), content: Content::Text(Some(open)) }
    }

    pub fn batches(name: impl Into<PathBuf>, batches: Batches) -> Self {
        Self { name: name.into(), content: Content::Batches(batches) }
    }

    /// Returns the first bytes. The file stays open, so that even a pipe can be read from its start
    /// afterwards.
    pub fn peek(
        &mut self,
        count: usize,
        decoding: &DecodeOptions,
        cancel: &Cancel,
    ) -> Result<&[u8]> {
        let failed = Error::file(&self.name);
        if let Content::Text(stream) = &self.content {
            let file = InputFile::open(&self.name, stream.as_ref(), decoding, cancel);
            self.content = Content::Peeked(file.map_err(&failed)?);
        }
        match &mut self.content {
            Content::Peeked(file) => file.peek(count, cancel).map_err(failed),
            _ => Ok(&[]),
        }
    }

    /// Finds a missing file at once, and not after hours of training on those before it.
    pub(super) fn check(&self) -> Result<()> {
        let path = &self.name;
        let is_local = matches!(self.content, Content::Text(None));
        // Opening a named pipe would wait for its writer, and closing it would end that.
        let is_ordinary = |info: std::fs::Metadata| info.is_file() || info.is_dir();
        if is_local && path.metadata().map(is_ordinary).map_err(Error::file(path))? {
            File::open(path).and_then(|mut file| file.read(&mut [])).map_err(Error::file(path))?;
        }
        Ok(())
    }
}
