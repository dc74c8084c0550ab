//! An error on its way to the other ranks, where it is of the same kind.

use std::io;

use serde::{Deserialize, Serialize};

use crate::error::{BadLine, Error};

/// An exception of the package's own code, which only the package can describe and raise again.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{description} (on rank {rank})")]
pub struct Exception {
    pub description: String,
    pub rank: usize,
}

impl From<Exception> for Error {
    fn from(exception: Exception) -> Self {
        Self::Hook(Box::new(exception))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Failure {
    Argument(String),
    Data(String),
    Line(BadLine),
    State(String),
    File { path: String, errno: i32 },
    Checkpoint { path: String, cause: String },
    OverLimit(String),
    Cancelled(usize),
    Exception(Exception),
    Other(String),
}

impl Failure {
    pub fn new(error: &Error, rank: usize) -> Self {
        if let Error::Hook(raised) = error
            && let Some(exception) = raised.downcast_ref::<Exception>()
        {
            return Self::Exception(exception.clone());
        }
        // One that has come from another rank says so already.
        let with_rank = |text: &str| match text.contains(" (on rank ") {
            true => text.to_owned(),
            false => format!("{text} (on rank {rank})"),
        };
        let message = with_rank(&error.to_string());
        match error {
            Error::Argument(_) => Self::Argument(message),
            Error::Data(_) => Self::Data(message),
            Error::Line(line) => {
                let path = line.path.to_string_lossy().as_ref().into();
                Self::Line(BadLine { path, ..(**line).clone() })
            }
            Error::State(_) => Self::State(message),
            Error::File { path, source } => match source.raw_os_error() {
                Some(errno) => Self::File { path: path.display().to_string(), errno },
                None => Self::Other(message),
            },
            Error::Checkpoint { path, cause } => {
                Self::Checkpoint { path: path.display().to_string(), cause: with_rank(cause) }
            }
            Error::OverLimit(_) => Self::OverLimit(message),
            Error::Cancelled => Self::Cancelled(rank),
            // The package's readers of tables raise through a hook.
            Error::Hook(raised) => match with_rank(&raised.to_string()) {
                text if text.starts_with("DataError: ") => {
                    Self::Data(text.replacen("DataError: ", "", 1))
                }
                text => Self::Other(text),
            },
            Error::Device(_) | Error::Exhausted(_) | Error::Rank(_) => Self::Other(message),
        }
    }

    pub fn is_cancel(&self) -> bool {
        matches!(self, Self::Cancelled(_))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Argument(message) => Self::Argument(message),
            Failure::Data(message) => Self::Data(message),
            Failure::Line(line) => Self::Line(Box::new(line)),
            Failure::State(message) => Self::State(message),
            Failure::File { path, errno } => {
                Self::File { path: path.into(), source: io::Error::from_raw_os_error(errno) }
            }
            Failure::Checkpoint { path, cause } => Self::Checkpoint { path: path.into(), cause },
            Failure::OverLimit(message) => Self::OverLimit(message),
            Failure::Cancelled(rank) => {
                Self::Rank(format!("the call was cancelled (on rank {rank})"))
            }
            Failure::Exception(exception) => exception.into(),
            Failure::Other(message) => Self::Rank(message),
        }
    }
}
