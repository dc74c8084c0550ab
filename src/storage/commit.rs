//! Reads a commit. Nothing in a file is believed before its size and checksum agree.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;

use xxhash_rust::xxh3::Xxh3Default;

use super::listing::{Listing, manifest_name};
use super::manifest::{Unreadable, hex};
use super::{FileEntry, Folder, Manifest};
use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;

pub(super) const MAX_MANIFEST_BYTES: usize = 256 << 20;
const PIECE_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Commit {
    folder: Arc<dyn Folder>,
    pub number: u64,
    pub manifest: Manifest,
}

pub(super) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => Error::checkpoint(path, "the file is missing"),
        _ => Error::unreadable(path)(cause),
    }
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::checkpoint(path, format!("the file is damaged: {cause}"))
}

pub(super) fn read_manifest(folder: &dyn Folder, number: u64) -> Result<Vec<u8>> {
    let name = manifest_name(number);
    let mut bytes = Vec::new();
    let file = folder.open(&name).map(|file| file.take(MAX_MANIFEST_BYTES as u64));
    file.and_then(|mut file| file.read_to_end(&mut bytes))
        .map_err(unreadable(&folder.path().join(name)))?;
    Ok(bytes)
}

impl Commit {
    pub(super) fn new(folder: &Arc<dyn Folder>, number: u64, manifest: Manifest) -> Self {
        Self { folder: Arc::clone(folder), number, manifest }
    }

    /// The numbers of the folder's commits, oldest first.
    pub fn numbers(folder: &dyn Folder) -> Result<Vec<u64>> {
        Listing::of(folder).map(|listing| listing.commits)
    }

    /// The commit of that number, or the latest. A damaged one is never passed over for an older.
    pub fn open(folder: &Arc<dyn Folder>, number: Option<u64>) -> Result<Self> {
        let numbers = Self::numbers(&**folder)?;
        let Some(&latest) = numbers.last() else {
            let cause = "there is no saved model here: the folder has no manifest-*.json file";
            return Err(Error::checkpoint(folder.path(), cause));
        };
        let number = number.unwrap_or(latest);
        if !numbers.contains(&number) {
            let cause = format!("there is no commit {number}; those kept are {numbers:?}");
            return Err(Error::checkpoint(folder.path(), cause));
        }
        Self::decode(folder, number, &read_manifest(&**folder, number)?)?
    }

    /// The outer error says that a newer boxps wrote it, and the inner one that it is damaged.
    pub(super) fn decode(
        folder: &Arc<dyn Folder>,
        number: u64,
        bytes: &[u8],
    ) -> Result<Result<Self>> {
        let path = folder.path().join(manifest_name(number));
        match Manifest::decode(bytes) {
            Ok(manifest) => Ok(Ok(Self::new(folder, number, manifest))),
            Err(Unreadable::Damaged(cause)) => Ok(Err(damaged(&path, cause))),
            Err(Unreadable::TooNew(cause)) => {
                Err(Error::checkpoint(&path, format!("{cause}; upgrade boxps")))
            }
        }
    }

    /// The deltas of `boxps forget` that have followed this export in its folder.
    pub fn later_forgettings(&self) -> Result<Vec<Self>> {
        let mut chain = Vec::<Self>::new();
        for number in Self::numbers(&*self.folder)?.into_iter().filter(|&one| one > self.number) {
            let later = Self::open(&self.folder, Some(number))?;
            let Manifest { parent, forgotten, .. } = &later.manifest;
            if forgotten.is_some()
                && parent.as_ref() == Some(&chain.last().unwrap_or(self).manifest.id)
            {
                chain.push(later);
            }
        }
        Ok(chain)
    }

    /// The manifest's.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(manifest_name(self.number))
    }

    pub fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        Error::checkpoint(&self.path(), cause)
    }

    /// Finds a missing or cut file without reading any.
    pub fn check_sizes(&self) -> Result<()> {
        self.check_sizes_of(self.manifest.files())
    }

    pub fn check_sizes_of<'a>(&self, mut files: impl Iterator<Item = &'a FileEntry>) -> Result<()> {
        files.try_for_each(|file| self.check_size(file).map(drop))
    }

    pub fn verify(&self, file: &FileEntry, cancel: &Cancel) -> Result<()> {
        self.stream(file, 1, cancel, |_| Ok(()))
    }

    /// Its safetensors file.
    pub fn tensors(&self, cancel: &Cancel) -> Result<Option<Vec<u8>>> {
        self.read_whole(self.manifest.tensors.as_ref(), cancel)
    }

    pub fn graph(&self, cancel: &Cancel) -> Result<Option<Vec<u8>>> {
        self.read_whole(self.manifest.graph.as_ref(), cancel)
    }

    fn read_whole(&self, file: Option<&FileEntry>, cancel: &Cancel) -> Result<Option<Vec<u8>>> {
        let Some(file) = file else { return Ok(None) };
        let mut bytes = Vec::new();
        self.stream(file, 1, cancel, |piece| {
            bytes.try_reserve(piece.len())?;
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(Some(bytes))
    }

    /// Gives `take` the file in aligned pieces of whole records. The checksum is known only at the
    /// end, so whatever was made of the pieces must be thrown away after an error.
    pub fn stream(
        &self,
        file: &FileEntry,
        record_bytes: usize,
        cancel: &Cancel,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let path = self.check_size(file)?;
        if !file.bytes.is_multiple_of(record_bytes as u64) {
            return Err(damaged(&path, format!("it is not made of {record_bytes}-byte records")));
        }
        let mut source = self.folder.open(&file.name).map_err(unreadable(&path))?;
        let len = file.bytes as usize;
        let piece = PIECE_BYTES / record_bytes * record_bytes;
        let mut hasher = Xxh3Default::new();
        let failed = &path;
        thread::scope(|scope| {
            // Two buffers go back and forth, so that the next piece is read while one is used.
            let (to_fill, empty) = mpsc::channel();
            let (filled, full) = mpsc::channel();
            for _ in 0..2 {
                let _ = to_fill.send(Buffer::<u8>::default());
            }
            let hasher = &mut hasher;
            let read = move || {
                for (start, mut buffer) in (0..len).step_by(piece).zip(empty) {
                    let outcome = buffer.reset(piece.min(len - start)).and_then(|bytes| {
                        source.read_exact(bytes).map_err(unreadable(failed))?;
                        hasher.update(bytes);
                        Ok(())
                    });
                    let _ = filled.send(outcome.map(|()| buffer));
                }
            };
            thread::Builder::new().spawn_scoped(scope, read).map_err(Error::no_thread)?;
            full.into_iter().try_for_each(|buffer| {
                let buffer = cancel.check().and(buffer)?;
                take(&buffer).map(|()| _ = to_fill.send(buffer))
            })
        })?;
        if hex(hasher.digest()) != file.xxh3 {
            return Err(damaged(&path, "its checksum is wrong"));
        }
        Ok(())
    }

    fn check_size(&self, file: &FileEntry) -> Result<PathBuf> {
        let path = self.folder.path().join(&file.name);
        let size = self.folder.size(&file.name).map_err(unreadable(&path))?;
        if size != file.bytes {
            let manifest = manifest_name(self.number);
            let bytes = file.bytes;
            return Err(damaged(
                &path,
                format!("it has {size} bytes, and {manifest} says {bytes}"),
            ));
        }
        Ok(path)
    }
}
