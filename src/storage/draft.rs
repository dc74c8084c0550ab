//! Writes a commit: its files, each synced; the folder's sync; and last the manifest, by a rename.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::Xxh3Default;

use super::commit::MAX_MANIFEST_BYTES;
use super::manifest::{data_name, hex, is_data_name, manifest_name};
use super::{Commit, FileEntry, Folder, Manifest, NewFile, random_token};
use crate::error::{Error, Result, require};
use crate::ranks::Ranks;
use crate::threads::lock;

/// A series starts a new file beyond this, which keeps each within an object store's limits.
const FILE_BYTES: u64 = 1 << 30;

/// A commit in the making. If it is dropped, its files go with it.
///
/// The caller must be the folder's only writer.
pub struct Draft {
    folder: Arc<dyn Folder>,
    pub number: u64,
    /// Keeps its names apart from those of an attempt that crashed.
    token: u64,
    created: Mutex<Vec<String>>,
    /// The folder's commits, oldest first; `None` for one whose manifest is damaged.
    earlier: Vec<(u64, Option<Commit>)>,
}

impl Draft {
    pub fn begin(folder: &Arc<dyn Folder>) -> Result<Self> {
        let open = |number| Ok((number, Commit::unless_too_new(folder, number)?.ok()));
        let earlier =
            Commit::numbers(&**folder)?.into_iter().map(open).collect::<Result<Vec<_>>>()?;
        let number = earlier.last().map_or(Some(1), |(latest, _)| latest.checked_add(1));
        let draft = Self {
            number: number.ok_or_else(|| Error::checkpoint(folder.path(), "no number is left"))?,
            folder: Arc::clone(folder),
            token: random_token(),
            created: Mutex::default(),
            earlier,
        };
        // What a crash left behind may be the very space that this commit needs. With no commit at
        // all it waits, in case these are the files of a model that has lost its manifest.
        if !draft.earlier.is_empty() {
            let _ = draft.remove_unused(0, None);
        }
        Ok(draft)
    }

    /// Begins on the first rank. The drafts of the others only write files for that one to adopt,
    /// and know of no earlier commit.
    pub fn among(ranks: &Ranks, folder: &Arc<dyn Folder>) -> Result<Self> {
        let own = ranks.is_first().then(|| Self::begin(folder)).transpose()?;
        let number =
            ranks.decide("a commit", || Ok(own.as_ref().map_or(0, |draft| draft.number)))?;
        let (folder, token, (created, earlier)) =
            (Arc::clone(folder), random_token(), Default::default());
        Ok(own.unwrap_or_else(|| Self { folder, number, token, created, earlier }))
    }

    /// Makes its files durable, and gives them up: from now on they may be part of a commit.
    pub fn hand_over(&self) -> Result<()> {
        self.sync().map(|()| lock(&self.created).clear())
    }

    /// Takes over another rank's files, and checks that they are in this very folder.
    pub fn adopt<'a>(&self, rank: usize, files: impl Iterator<Item = &'a FileEntry>) -> Result<()> {
        for file in files {
            lock(&self.created).push(file.name.clone());
            if self.folder.size(&file.name).ok() != Some(file.bytes) {
                return Err(self.refuse(&format!(
                    "rank 0 cannot see what rank {rank} has written; the folder must be one that \
                     all ranks share"
                )));
            }
        }
        Ok(())
    }

    /// The folder's readable commits, newest first.
    pub fn earlier(&self) -> impl Iterator<Item = &Commit> {
        self.earlier.iter().rev().filter_map(|(_, commit)| commit.as_ref())
    }

    pub fn refuse(&self, cause: &str) -> Error {
        Error::checkpoint(self.folder.path(), cause)
    }

    pub fn series(&self, extension: &'static str) -> Series<'_> {
        Series { draft: self, extension, open: None, finished: Vec::new() }
    }

    /// One file, or none if there are no bytes.
    pub fn write(&self, extension: &'static str, bytes: &[u8]) -> Result<Option<FileEntry>> {
        let mut series = self.series(extension);
        series.append(bytes)?;
        Ok(series.finish()?.pop())
    }

    /// Publishes the manifest, and then retires the commits numbered below `oldest_kept`.
    pub fn commit(self, manifest: &Manifest, oldest_kept: u64) -> Result<()> {
        let name = manifest_name(self.number);
        let text = manifest.encode().map_err(|cause| self.failed(&name)(cause.into()))?;
        require!(
            text.len() <= MAX_MANIFEST_BYTES,
            "the metadata is too large for a manifest of {} MiB; store it as tensors",
            MAX_MANIFEST_BYTES >> 20
        );
        let staged = self.write("tmp", text.as_bytes())?.map(|file| file.name).unwrap_or_default();
        self.sync()?;
        // A rename that reports a failure may yet have happened, so the files must stay.
        lock(&self.created).clear();
        self.folder.rename(&staged, &name).map_err(self.failed(&name))?;
        self.sync()?;
        // The commit stands. What cannot be removed now is tried again by the next.
        let _ = self.remove_unused(oldest_kept, Some(manifest));
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.folder.sync().map_err(Error::unwritable(self.folder.path()))
    }

    fn failed(&self, name: &str) -> impl Fn(io::Error) -> Error {
        let path = self.folder.path().join(name);
        move |cause| Error::unwritable(&path)(cause)
    }

    fn remove_unused(&self, oldest_kept: u64, new: Option<&Manifest>) -> io::Result<()> {
        let first_kept = self.earlier.partition_point(|(number, _)| *number < oldest_kept);
        let (retired, kept) = self.earlier.split_at(first_kept);
        for (number, _) in retired {
            self.folder.remove(&manifest_name(*number))?;
        }
        // Nobody can say which files a damaged manifest needs.
        let kept = kept.iter().map(|(_, commit)| Some(&commit.as_ref()?.manifest));
        let Some(kept) = kept.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let used: HashSet<_> =
            kept.into_iter().chain(new).flat_map(Manifest::files).map(|file| &file.name).collect();
        let mut unused = self.folder.list()?;
        unused.retain(|name| is_data_name(name) && !used.contains(name));
        if !unused.is_empty() {
            // Otherwise a crash could bring a retired manifest back without its files.
            self.folder.sync()?;
        }
        unused.iter().try_for_each(|name| self.folder.remove(name))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        for name in lock(&self.created).iter() {
            let _ = self.folder.remove(name);
        }
    }
}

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
    open: Option<OpenFile>,
    finished: Vec<FileEntry>,
}

impl Series<'_> {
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
        if open.bytes >= FILE_BYTES { self.close() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Vec<FileEntry>> {
        self.close().map(|()| self.finished)
    }

    fn create(&self) -> Result<OpenFile> {
        let (draft, mut created) = (self.draft, lock(&self.draft.created));
        let name = data_name(draft.number, draft.token, created.len(), self.extension);
        created.push(name.clone());
        let file = draft.folder.create(&name).map_err(draft.failed(&name))?;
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
