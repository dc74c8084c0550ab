//! The thread pool, large arrays, cancellation, and the guard against forked children.

pub mod buffer;
mod pool;
mod team;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

pub use pool::Pool;
pub use team::Team;

use crate::error::{Error, Result};

/// A flag that long work reads between its pieces.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// For a loop of tiny steps: checks at only some of them.
    #[inline]
    pub fn check_at(&self, step: usize) -> Result<()> {
        if step.is_multiple_of(1 << 16) { self.check() } else { Ok(()) }
    }

    /// For a call that cannot be cancelled, as over a network: it runs on a thread of its own, and
    /// after a cancel is left to end there.
    pub fn abandoning<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (report, outcome) = mpsc::channel();
        let started = std::thread::Builder::new().spawn(move || drop(report.send(work())));
        started.map_err(Error::no_thread)?;
        loop {
            match outcome.recv_timeout(Duration::from_millis(20)) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) => self.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::state("a read has panicked"));
                }
            }
        }
    }
}

/// The process that made an object.
///
/// A forked child inherits locks without the threads that hold them, so it must neither use
/// nor clean up what its parent made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        Err(Error::state(
            "this object was made before a fork and cannot be used in the child process; \
             make a new BoxWrapper there, or start the child with 'spawn'",
        ))
    }
}

// A panic is a bug that its caller already sees. Poisoning would repeat it in every destructor.

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}
