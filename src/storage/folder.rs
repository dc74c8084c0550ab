//! The few operations that a commit needs of a folder, and a local disk's version of them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::WriterState;
use super::lock::FolderLock;
use crate::error::{Error, Result};

const UNCACHED_BYTES: u64 = 16 << 20;

/// A large write goes straight to a local disk if its memory and its place in the file are aligned
/// to this. That takes a fraction of the CPU time that the page cache does.
pub const DISK_BLOCK: usize = 4096;
const MIN_DIRECT_BYTES: usize = 1 << 20;

/// A flat set of named files. Until they are synced, a crash may lose any bytes and any names.
pub trait Folder: Send + Sync {
    /// For messages.
    fn path(&self) -> &Path;
    /// A failure is an error, and never an empty or a short list.
    fn list(&self) -> io::Result<Vec<String>>;
    fn size(&self, name: &str) -> io::Result<u64>;
    fn open(&self, name: &str) -> io::Result<Box<dyn Read + Send>>;
    /// Fails if the name is taken.
    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>>;
    /// The new name has the whole file or is absent. Fails if the old one has been removed.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// A rename onto a name that is taken, which then has the old file or the new one.
    fn replace(&self, from: &str, to: &str) -> io::Result<()> {
        self.rename(from, to)
    }
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the names durable.
    fn sync(&self) -> io::Result<()>;
    /// Whether a lock makes it certain that there is no other writer.
    fn is_exclusive(&self) -> bool;
    /// `None` unless it was opened for writing.
    fn writer_state(&self) -> Option<&WriterState>;
}

pub trait NewFile: Write + Send {
    /// Makes the bytes durable.
    fn sync(&mut self) -> io::Result<()>;
}

/// A file that is read or written once, from front to back.
struct Streamed {
    file: File,
    position: u64,
}

impl Streamed {
    /// Writes the whole blocks past the page cache. `None` if the file system does not allow it.
    #[cfg(target_os = "linux")]
    fn write_direct(&mut self, bytes: &[u8]) -> io::Result<Option<usize>> {
        use rustix::fs::{OFlags, fcntl_setfl};
        if fcntl_setfl(&self.file, OFlags::DIRECT).is_err() {
            return Ok(None);
        }
        let written = self.file.write(&bytes[..bytes.len() / DISK_BLOCK * DISK_BLOCK]);
        fcntl_setfl(&self.file, OFlags::empty())?;
        match written {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(None),
            written => written.map(Some),
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn write_direct(&mut self, _: &[u8]) -> io::Result<Option<usize>> {
        Ok(None)
    }

    /// A large file is kept out of the page cache, where it would double a table's memory. For
    /// bytes just written, this sets the disk to work before the sync.
    fn advance(&mut self, bytes: usize) -> usize {
        let before = self.position / UNCACHED_BYTES;
        self.position += bytes as u64;
        #[cfg(target_os = "linux")]
        if self.position / UNCACHED_BYTES > before {
            // Pages that were still on their way to the disk last time are among these.
            let start = self.position.saturating_sub(8 * UNCACHED_BYTES);
            let len = std::num::NonZeroU64::new(self.position - start);
            let _ = rustix::fs::fadvise(&self.file, start, len, rustix::fs::Advice::DontNeed);
        }
        let _ = before;
        bytes
    }
}

impl Read for Streamed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).map(|bytes| self.advance(bytes))
    }
}

impl Write for Streamed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_aligned =
            (bytes.as_ptr().addr() | self.position as usize).is_multiple_of(DISK_BLOCK);
        if is_aligned
            && bytes.len() >= MIN_DIRECT_BYTES
            && let Some(written) = self.write_direct(bytes)?
        {
            self.position += written as u64;
            return Ok(written);
        }
        self.file.write(bytes).map(|bytes| self.advance(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for Streamed {
    fn sync(&mut self) -> io::Result<()> {
        sync_file(&self.file)
    }
}

pub struct LocalFolder {
    path: PathBuf,
    /// Only for writing.
    lock: Option<FolderLock>,
    writer_state: Option<WriterState>,
}

impl LocalFolder {
    pub fn for_reading(path: &Path) -> Result<Self> {
        path.metadata().map_err(Error::file(path))?;
        Ok(Self { path: path.to_owned(), lock: None, writer_state: None })
    }

    /// Creates the folder if need be, and locks out other writers until this is dropped.
    pub fn for_writing(path: &Path) -> Result<Self> {
        let lock = create_folder(path).and_then(|()| FolderLock::acquire(path));
        let lock = lock.map_err(Error::unwritable(path))?;
        if lock.is_none() {
            return Err(Error::checkpoint(path, "the folder is locked by another writer"));
        }
        Ok(Self { path: path.to_owned(), lock, writer_state: Some(WriterState::default()) })
    }
}

impl Folder for LocalFolder {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        fs::read_dir(&self.path)?.map(|entry| entry.map(name)).collect()
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.path.join(name).metadata()?.len())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(Streamed { file: File::open(self.path.join(name))?, position: 0 }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(Streamed { file: File::create_new(self.path.join(name))?, position: 0 }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        // A listing that ran beside another writer's rename may have shown neither of its names.
        if self.path.join(to).try_exists()? {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        self.replace(from, to)
    }

    fn replace(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        sync_folder(&self.path)
    }

    fn is_exclusive(&self) -> bool {
        self.lock.as_ref().is_some_and(FolderLock::is_certain)
    }

    fn writer_state(&self) -> Option<&WriterState> {
        self.writer_state.as_ref()
    }
}

/// On macOS `sync_all` also flushes the drive's cache, which shares and some drives refuse to do.
pub fn sync_file(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOTSUP | Errno::NOTTY | Errno::INVAL) if cfg!(target_os = "macos") => {
            Ok(rustix::fs::fsync(file)?)
        }
        _ => Err(error),
    })
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    sync_file(&File::open(path)?)
}

/// Creates the folder and its missing parents, so that they outlast a crash.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}
