//! Writes a draft's records to as many files as they need, with a checksum of each.

use xxhash_rust::xxh3::Xxh3Default;

use super::manifest::hex;
use super::{Draft, FileEntry, NewFile};
use crate::error::Result;

/// A series starts a new file beyond this, which keeps each within an object store's limits.
const FILE_BYTES: u64 = 1 << 30;

struct OpenFile {
    name: String,
    file: Box<dyn NewFile>,
    bytes: u64,
    hasher: Xxh3Default,
}

/// The files of one kind of record. What is appended at once stays in one file.
pub struct Series<'a> {
    draft: &'a Draft,
    extension: &'static str,
    file_bytes: u64,
    open: Option<OpenFile>,
    finished: Vec<FileEntry>,
}

impl<'a> Series<'a> {
    pub(super) fn new(draft: &'a Draft, extension: &'static str) -> Self {
        Self { draft, extension, file_bytes: FILE_BYTES, open: None, finished: Vec::new() }
    }

    /// For a part of what one file has held.
    pub fn in_one_file(self) -> Self {
        Self { file_bytes: u64::MAX, ..self }
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let open = match &mut self.open {
            Some(open) => open,
            None => self.open.insert(self.create()?),
        };
        open.file.write_all(bytes).map_err(self.draft.failed(&open.name))?;
        open.hasher.update(bytes);
        open.bytes += bytes.len() as u64;
        if open.bytes >= self.file_bytes { self.close() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Vec<FileEntry>> {
        self.close().map(|()| self.finished)
    }

    fn create(&self) -> Result<OpenFile> {
        let (name, file) = self.draft.create(self.extension)?;
        Ok(OpenFile { name, file, bytes: 0, hasher: Xxh3Default::new() })
    }

    fn close(&mut self) -> Result<()> {
        if let Some(OpenFile { name, mut file, bytes, hasher }) = self.open.take() {
            file.sync().map_err(self.draft.failed(&name))?;
            self.finished.push(FileEntry { name, bytes, xxh3: hex(hasher.digest()) });
        }
        Ok(())
    }
}
