//! The SSD tier's files. They matter only while their process lives, so they are never synced.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::lock::FolderLock;
use super::random_token;
use crate::error::{Error, Result};
use crate::runtime::{Process, lock};

const PREFIX: &str = "boxps-tier-";
const EXTENSION: &str = "spill";

/// A private folder within the user's, which several tables and processes may share.
pub struct ScratchFolder {
    path: PathBuf,
    lock: Mutex<Option<FolderLock>>,
    process: Process,
    files: AtomicU64,
    pub bytes_read: AtomicU64,
    pub bytes_written: AtomicU64,
}

impl ScratchFolder {
    /// Also clears away the folders of processes that were killed.
    pub fn new(parent: &Path) -> Result<Arc<Self>> {
        let create = || -> io::Result<_> {
            fs::create_dir_all(parent)?;
            for entry in fs::read_dir(parent)?.flatten() {
                if entry.file_name().to_string_lossy().starts_with(PREFIX) {
                    let _ = remove_if_abandoned(&entry.path());
                }
            }
            let path =
                std::path::absolute(parent)?.join(format!("{PREFIX}{:016x}", random_token()));
            create_locked(&path).map(|lock| (path, Some(lock).into()))
        };
        let (path, lock) = create().map_err(Error::file(parent))?;
        let [files, bytes_read, bytes_written] = Default::default();
        let process = Process::current();
        Ok(Arc::new(Self { path, lock, process, files, bytes_read, bytes_written }))
    }

    pub fn create(self: &Arc<Self>) -> Result<ScratchFile> {
        // A load must be able to replace a table whose folder has been wiped.
        let mut handle = lock(&self.lock);
        if !self.path.exists() {
            *handle = None;
            *handle = Some(create_locked(&self.path).map_err(Error::file(&self.path))?);
        }
        let number = self.files.fetch_add(1, Ordering::Relaxed);
        let path = self.path.join(format!("{number}.{EXTENSION}"));
        File::create_new(&path).map_err(Error::file(&path))?;
        Ok(ScratchFile { scratch: Arc::clone(self), path })
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        if self.process.is_current() {
            *lock(&self.lock) = None;
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn create_locked(folder: &Path) -> io::Result<FolderLock> {
    fs::create_dir_all(folder)?;
    FolderLock::acquire(folder)?.ok_or(io::ErrorKind::ResourceBusy.into())
}

fn remove_if_abandoned(folder: &Path) -> io::Result<()> {
    let spill_files = || -> io::Result<Vec<PathBuf>> {
        let files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        Ok(files.filter(|file| file.extension().is_some_and(|it| it == EXTENSION)).collect())
    };
    // An empty one may be so new that its owner has yet to lock it.
    let age = folder.metadata()?.modified()?.elapsed().unwrap_or_default();
    if age < Duration::from_secs(60) && spill_files()?.is_empty() {
        return Ok(());
    }
    // On a share, its owner may be alive on another machine.
    let Some(lock) = FolderLock::acquire(folder)?.filter(FolderLock::is_certain) else {
        return Ok(());
    };
    spill_files()?.iter().try_for_each(fs::remove_file)?;
    drop(lock);
    fs::remove_dir(folder)
}

/// Opened anew for each call, since a large table has more files than a process may keep open.
pub struct ScratchFile {
    scratch: Arc<ScratchFolder>,
    pub path: PathBuf,
}

impl ScratchFile {
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let file = File::options().write(true).open(&self.path);
        file.and_then(|file| file.write_all_at(bytes, offset as u64))
            .map_err(Error::file(&self.path))?;
        self.scratch.bytes_written.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Ok(())
    }

    /// Gives `take` each span of the file with its position in `spans`, as 4-byte words.
    pub fn read_spans(
        &self,
        spans: &[Range<usize>],
        mut take: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let failed = &Error::unreadable(&self.path);
        let file = File::open(&self.path).map_err(failed)?;
        // Announcing every span first lets the disk work on all of them at once.
        #[cfg(target_os = "linux")]
        for span in spans {
            let len = std::num::NonZeroU64::new(span.len() as u64);
            let _ =
                rustix::fs::fadvise(&file, span.start as u64, len, rustix::fs::Advice::WillNeed);
        }
        let mut words = vec![0f32; spans.iter().map(Range::len).max().unwrap_or(0) / 4];
        for (position, span) in spans.iter().enumerate() {
            let words = &mut words[..span.len() / 4];
            file.read_exact_at(bytemuck::cast_slice_mut(words), span.start as u64)
                .map_err(failed)?;
            self.scratch.bytes_read.fetch_add(span.len() as u64, Ordering::Relaxed);
            take(position, words)?;
        }
        Ok(())
    }
}

impl Drop for ScratchFile {
    fn drop(&mut self) {
        if self.scratch.process.is_current() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
