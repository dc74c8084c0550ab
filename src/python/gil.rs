//! Releases the GIL around long work while still obeying Ctrl-C.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::runtime::Cancel;

/// How long a wait goes without looking for a signal.
pub const SLICE: Duration = Duration::from_millis(20);

/// Work on fewer values than this ends too soon to be worth interrupting.
const LONG_WORK: usize = 1 << 22;

/// As a number of values: work whose size is not known, or that may wait for a disk.
pub const LONG: usize = usize::MAX;

/// Runs `work`, which handles about `values` values, without the GIL.
///
/// Long work gets a thread of its own while this one watches for signals. A signal handler is
/// arbitrary Python, so it must not run on the thread that holds the table's locks.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    values: usize,
    work: impl FnOnce(&Cancel) -> Result<T> + Send,
) -> PyResult<T> {
    let cancel = &Cancel::default();
    py.detach(|| {
        if values < LONG_WORK {
            return Ok(work(cancel)?);
        }
        thread::scope(|scope| {
            let (running, has_ended) = mpsc::channel::<()>();
            let run = move || {
                let _running = running;
                work(cancel)
            };
            let worker =
                thread::Builder::new().spawn_scoped(scope, run).map_err(Error::no_thread)?;
            let mut signal = Ok(());
            while signal.is_ok() && has_ended.recv_timeout(SLICE) == Err(RecvTimeoutError::Timeout)
            {
                signal = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
            }
            cancel.cancel();
            let outcome = worker.join().unwrap_or_else(|panic| resume_unwind(panic));
            signal?;
            Ok(outcome?)
        })
    })
}
