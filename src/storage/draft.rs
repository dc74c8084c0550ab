//! Writes a commit: its files, each synced; the folder's sync; and last the manifest, by a rename.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::commit::{MAX_MANIFEST_BYTES, read_manifest};
use super::listing::{Listing, data_name, manifest_name};
use super::{Commit, FileEntry, Folder, Manifest, NewFile, Series, random_token};
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result, require};
use crate::runtime::lock;

/// A commit that is being written. If it is dropped, its files are deleted.
///
/// Of several writers' drafts of one commit, at most one becomes it, and the others fail.
pub struct Draft {
    pub(super) folder: Arc<dyn Folder>,
    pub number: u64,
    /// Keeps its names apart from those of any other attempt.
    token: u64,
    next_part: AtomicUsize,
    /// The files to delete if it is dropped.
    created: Mutex<Vec<String>>,
    /// The folder's commits, oldest first; `None` for one whose manifest cannot be read.
    pub(super) earlier: Vec<(u64, Option<Commit>)>,
}

impl Draft {
    pub(super) fn new(
        folder: &Arc<dyn Folder>,
        number: u64,
        earlier: Vec<(u64, Option<Commit>)>,
    ) -> Self {
        Self {
            folder: Arc::clone(folder),
            number,
            token: random_token(),
            next_part: AtomicUsize::default(),
            created: Mutex::default(),
            earlier,
        }
    }

    pub fn begin(folder: &Arc<dyn Folder>) -> Result<Self> {
        let listing = Listing::of(&**folder)?;
        let refuse = |cause: &str| Error::checkpoint(folder.path(), cause);
        // A first commit that crashed leaves only files of its own number.
        if let (0, Some(last @ 2..)) = (listing.latest(), listing.data.values().max()) {
            return Err(refuse(&format!(
                "the folder is damaged: it has data files of commit {last}, but no manifest-*.json \
                 file; restore the manifests, or save to another folder"
            )));
        }
        let open = |&number: &u64| Ok((number, Self::read_earlier(folder, &listing, number)?));
        let earlier = listing.commits.iter().map(open).collect::<Result<_>>()?;
        let number = listing.latest().checked_add(1).ok_or_else(|| refuse("no number is left"))?;
        let draft = Self::new(folder, number, earlier);
        draft.remove_leftovers(&listing);
        Ok(draft)
    }

    fn read_earlier(
        folder: &Arc<dyn Folder>,
        listing: &Listing,
        number: u64,
    ) -> Result<Option<Commit>> {
        let is_latest = number == listing.latest();
        let writer = folder.writer_state().filter(|_| !is_latest);
        let known = writer.and_then(|writer| writer.pinned_manifest(number));
        if let Some(manifest) = known.filter(|manifest| listing.has_files_of(manifest)) {
            return Ok(Some(Commit::new(folder, number, manifest)));
        }
        let commit = match read_manifest(&**folder, number) {
            Ok(bytes) => Commit::decode(folder, number, &bytes)?.ok(),
            // The latest tells what the folder is for, and which version writes to it.
            Err(error) if is_latest => return Err(error),
            Err(_) => None,
        };
        if let (Some(writer), Some(commit)) = (writer, &commit) {
            writer.remember_if_pinned(number, &commit.manifest);
        }
        Ok(commit)
    }

    /// Begins on the first rank. The drafts of the others only write files for that one to adopt,
    /// and know of no earlier commit.
    pub fn among(ranks: &Ranks, folder: &Arc<dyn Folder>) -> Result<Self> {
        let own = ranks.is_root().then(|| Self::begin(folder)).transpose()?;
        let number = ranks
            .run_on_root(Op::BEGIN_COMMIT, || Ok(own.as_ref().map_or(0, |draft| draft.number)))?;
        Ok(own.unwrap_or_else(|| Self::new(folder, number, Vec::new())))
    }

    /// Makes its files durable, and gives them up: from now on they may be part of a commit.
    pub fn release_files(&self) -> Result<()> {
        self.sync().map(|()| self.keep_files())
    }

    /// Takes over another rank's files, and checks that they are in this very folder.
    pub fn adopt<'a>(&self, rank: usize, files: impl Iterator<Item = &'a FileEntry>) -> Result<()> {
        for file in files {
            lock(&self.created).push(file.name.clone());
            match self.folder.size(&file.name) {
                Ok(size) if size == file.bytes => {}
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(self.failed(&file.name)(cause));
                }
                _ => {
                    return Err(self.refuse(&format!(
                        "rank 0 cannot see what rank {rank} has written; the folder must be one \
                         that all ranks share"
                    )));
                }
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
        Series::new(self, extension)
    }

    /// One file, or none if there are no bytes.
    pub fn write(&self, extension: &'static str, bytes: &[u8]) -> Result<Option<FileEntry>> {
        let mut series = self.series(extension);
        series.append(bytes)?;
        Ok(series.finish()?.pop())
    }

    /// Publishes the manifest, and then retires the commits below `oldest_kept` but the pinned.
    pub fn commit(self, manifest: &Manifest, oldest_kept: u64) -> Result<()> {
        let name = manifest_name(self.number);
        let text = manifest.encode().map_err(|cause| self.failed(&name)(cause.into()))?;
        require!(
            text.len() <= MAX_MANIFEST_BYTES,
            "the metadata is too large for a manifest of {} MiB; store it as tensors",
            MAX_MANIFEST_BYTES >> 20
        );
        self.publish(manifest, text.as_bytes())?;
        self.sync()?;
        self.retire(oldest_kept, manifest, text.as_bytes())
    }

    pub fn sync(&self) -> Result<()> {
        self.folder.sync().map_err(Error::unwritable(self.folder.path()))
    }

    pub(super) fn create(&self, extension: &str) -> Result<(String, Box<dyn NewFile>)> {
        let part = self.next_part.fetch_add(1, Ordering::Relaxed);
        let name = data_name(self.number, self.token, part, extension);
        lock(&self.created).push(name.clone());
        let file = self.folder.create(&name).map_err(self.failed(&name))?;
        Ok((name, file))
    }

    /// Those made so far stay, even if it is dropped.
    pub(super) fn keep_files(&self) {
        lock(&self.created).clear();
    }

    pub(super) fn failed(&self, name: &str) -> impl Fn(io::Error) -> Error + use<> {
        let path = self.folder.path().join(name);
        move |cause| Error::unwritable(&path)(cause)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        for name in lock(&self.created).iter() {
            let _ = self.folder.remove(name);
        }
    }
}
