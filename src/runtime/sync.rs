//! The crate's way to take a lock.
//!
//! Poisoning is ignored: a panic is a bug that its caller already sees, and it would be repeated in
//! every destructor.
//!
//! ThreadSanitizer sees only code that was compiled for it, and the standard library's waiting was
//! not. So with the feature `race-check` a thread polls the same lock, in code that is inlined.

use std::sync::{
    Condvar, LockResult, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
    TryLockError, TryLockResult,
};
use std::thread;
use std::time::Duration;

pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    acquire(|| mutex.lock(), || mutex.try_lock())
}

pub fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    acquire(|| lock.read(), || lock.try_read())
}

pub fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    acquire(|| lock.write(), || lock.try_write())
}

/// Unlocks `mutex`, whose guard this is, until a notification or the timeout. It may return early.
pub(super) fn wait<'a, T>(
    condvar: &Condvar,
    mutex: &'a Mutex<T>,
    guard: MutexGuard<'a, T>,
    timeout: Option<Duration>,
) -> MutexGuard<'a, T> {
    if cfg!(feature = "race-check") {
        drop(guard);
        thread::sleep(Duration::from_micros(100));
        return lock(mutex);
    }
    match timeout {
        Some(timeout) => {
            condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
        }
        None => condvar.wait(guard).unwrap_or_else(PoisonError::into_inner),
    }
}

#[inline(always)]
fn acquire<G>(block: impl FnOnce() -> LockResult<G>, poll: impl Fn() -> TryLockResult<G>) -> G {
    if !cfg!(feature = "race-check") {
        return block().unwrap_or_else(PoisonError::into_inner);
    }
    loop {
        match poll() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(guard)) => return guard.into_inner(),
            Err(TryLockError::WouldBlock) => thread::yield_now(),
        }
    }
}
