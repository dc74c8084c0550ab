//! A lock on a local folder, which ends with its process whatever children that has forked.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once};

use crate::runtime::{Process, lock};

const LOCK_FILE: &str = ".boxps.lock";

type Handles = BTreeMap<RawFd, Vec<File>>;

/// The open files of all locks. An `flock` lasts while any process has its file open, so a forked
/// child closes them at once.
static HANDLES: Mutex<Handles> = Mutex::new(BTreeMap::new());

thread_local! {
    static DURING_FORK: Cell<Option<MutexGuard<'static, Handles>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    let _ = DURING_FORK.try_with(|held| held.set(Some(lock(&HANDLES))));
}

extern "C" fn after_fork_in_parent() {
    let _ = DURING_FORK.try_with(Cell::take);
}

extern "C" fn after_fork_in_child() {
    if let Ok(Some(mut handles)) = DURING_FORK.try_with(Cell::take) {
        handles.values_mut().for_each(Vec::clear);
    }
}

/// Two `flock`s. The one on the folder itself is all that the first release takes, and NFS keeps it
/// within one machine. The one on a file in the folder goes to the server.
pub struct FolderLock {
    key: RawFd,
    /// `None` if there is no lock to be had on it.
    file: Option<PathBuf>,
    is_certain: bool,
    owner: Process,
}

impl FolderLock {
    /// `None` if another has it. On a file system without locks, it excludes nobody.
    pub fn acquire(folder: &Path) -> io::Result<Option<Self>> {
        static REGISTERED: Once = Once::new();
        REGISTERED.call_once(|| {
            let (before, parent, child) = (before_fork, after_fork_in_parent, after_fork_in_child);
            // SAFETY: the handlers live as long as the process, and do not unwind. The child's only
            // closes files, and unlocks a mutex that its own thread has locked.
            unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
        });
        // Held from the opening on, so that no fork gets a handle that it does not know of.
        let mut handles = lock(&HANDLES);
        let directory = File::open(folder)?;
        let is_certain = match directory.try_lock() {
            Ok(()) => is_local_disk(&directory),
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(_)) => false,
        };
        let path = std::path::absolute(folder)?.join(LOCK_FILE);
        let file = match lock_file(&path) {
            Ok(file) => Some(file),
            Err(TryLockError::WouldBlock) => return Ok(None),
            // A full disk is among the causes, and the writer may be about to make room.
            Err(TryLockError::Error(_)) => None,
        };
        let key = directory.as_raw_fd();
        let path = file.is_some().then_some(path);
        handles.insert(key, file.into_iter().chain([directory]).collect());
        Ok(Some(Self { key, file: path, is_certain, owner: Process::current() }))
    }

    /// Whether there can be no other holder. A share may be mounted with locks that do not leave
    /// the machine, and nothing reports that.
    pub fn is_certain(&self) -> bool {
        self.is_certain && self.owner.is_current()
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            return;
        }
        let _ = self.file.as_ref().map(fs::remove_file);
        // Closing is not enough while a child that is about to `exec` has the handles too.
        for handle in lock(&HANDLES).remove(&self.key).unwrap_or_default() {
            let _ = handle.unlock();
        }
    }
}

fn lock_file(path: &Path) -> Result<File, TryLockError> {
    // NFS grants an exclusive lock only on a file that is open for writing.
    let file = match File::create_new(path) {
        Ok(file) => {
            // So another user who may write to the folder must be able to open it too.
            let _ = file.set_permissions(Permissions::from_mode(0o666));
            Ok(file)
        }
        Err(_) => File::options().write(true).create(true).truncate(false).open(path),
    };
    let file = file.map_err(TryLockError::Error)?;
    file.try_lock()?;
    // A holder removes the file as it leaves, and may have done so since it was opened here.
    let locked = file.metadata().map_err(TryLockError::Error)?;
    let is_current = path.metadata().is_ok_and(|named| named.ino() == locked.ino());
    if is_current { Ok(file) } else { Err(TryLockError::WouldBlock) }
}

#[cfg(target_os = "linux")]
fn is_local_disk(folder: &File) -> bool {
    // As statfs(2) names ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs. Any other may be shared.
    const LOCAL: [u32; 7] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0x0102_1994, 0x794c_7630];
    rustix::fs::fstatfs(folder).is_ok_and(|disk| LOCAL.contains(&(disk.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_local_disk(folder: &File) -> bool {
    rustix::fs::fstatfs(folder).is_ok_and(|disk| disk.f_flags & libc::MNT_LOCAL as u32 != 0)
}
