//! The one conversion from the core's errors to Python's.

use pyo3::exceptions::{PyMemoryError, PyOSError, PyValueError};
use pyo3::prelude::*;

use crate::distributed::Exception;
use crate::error::Error;

pyo3::import_exception!(boxps.errors, CheckpointError);
pyo3::import_exception!(boxps.errors, DataError);
pyo3::import_exception!(boxps.errors, DeviceError);
pyo3::import_exception!(boxps.errors, MemoryLimitError);
pyo3::import_exception!(boxps.errors, RankError);
pyo3::import_exception!(boxps.errors, StateError);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Argument(_) => PyValueError::new_err(message),
            Error::Data(_) => DataError::new_err(message),
            Error::Line(bad) => {
                DataError::new_err((message, bad.path.into_os_string(), bad.line, bad.slot))
            }
            Error::State(_) | Error::Cancelled => StateError::new_err(message),
            Error::Rank(_) => RankError::new_err(message),
            Error::Device(_) => DeviceError::new_err(message),
            Error::Checkpoint { .. } => CheckpointError::new_err(message),
            Error::OverLimit(_) => MemoryLimitError::new_err(message),
            Error::Exhausted(_) => PyMemoryError::new_err(message),
            Error::Hook(raised) => match raised.downcast::<Self>() {
                Ok(raised) => *raised,
                Err(other) => match other.downcast::<Exception>() {
                    Ok(exception) => from_another_rank(&exception),
                    Err(_) => StateError::new_err(message),
                },
            },
            // Given an errno, `OSError` picks the subclass, such as `FileNotFoundError`.
            Error::File { path, source } => match source.raw_os_error() {
                Some(errno) => {
                    let cause = source.to_string().replace(&format!(" (os error {errno})"), "");
                    PyOSError::new_err((errno, cause, path.into_os_string()))
                }
                None => PyOSError::new_err(message),
            },
        }
    }
}

fn from_another_rank(Exception { description, rank }: &Exception) -> PyErr {
    Python::attach(|py| {
        let revived = py
            .import("boxps._failures")
            .and_then(|failures| failures.call_method1("from_another_rank", (description, rank)));
        revived.map_or_else(|error| error, PyErr::from_value)
    })
}
