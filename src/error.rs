//! The crate's one error type.

use std::collections::TryReserveError;
use std::path::{Path, PathBuf};
use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument that no state of the program would make right.
    #[error("{0}")]
    Argument(String),
    /// Bad values that no one line is to blame for, such as a NaN gradient or a damaged gzip.
    #[error("{0}")]
    Data(String),
    #[error("{0}")]
    Line(Box<BadLine>),
    /// A call out of order.
    #[error("{0}")]
    State(String),
    #[error("{0}")]
    Device(String),
    #[error("{}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
    /// A saved model, or a file of the SSD tier, cannot be written or read.
    #[error("{}: {cause}", path.display())]
    Checkpoint { path: PathBuf, cause: String },
    /// A table's own limit on its memory would be broken.
    #[error("{0}")]
    OverLimit(String),
    /// The system refused memory or a thread, or a fixed capacity is used up.
    #[error("{0}")]
    Exhausted(String),
    /// What a user's function or one of the package's raised, on its way back to Python.
    #[error("a hook failed")]
    Hook(Box<dyn std::error::Error + Send + Sync>),
    /// Another rank has failed, or is out of step.
    #[error("{0}")]
    Rank(String),
    #[error("the call was cancelled")]
    Cancelled,
}

impl Error {
    pub fn state(message: &str) -> Self {
        Self::State(message.to_owned())
    }

    /// What an error in the use of a user's file means.
    pub fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| match source.downcast::<Self>() {
            Ok(own) => own,
            Err(source) if source.kind() == io::ErrorKind::InvalidData => {
                Self::Data(format!("{}: {source}", path.display()))
            }
            Err(source) => Self::File { path: path.to_owned(), source },
        }
    }

    pub fn checkpoint(path: &Path, cause: impl fmt::Display) -> Self {
        Self::Checkpoint { path: path.to_owned(), cause: cause.to_string() }
    }

    pub fn unreadable(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::checkpoint(path, format!("cannot be read: {cause}"))
    }

    pub fn unwritable(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| {
            Self::checkpoint(path, format!("cannot be written: {cause}; earlier saves are whole"))
        }
    }

    pub fn no_thread(cause: io::Error) -> Self {
        Self::Exhausted(format!("cannot start a thread: {cause}"))
    }
}

impl From<TryReserveError> for Error {
    fn from(error: TryReserveError) -> Self {
        Self::Exhausted(error.to_string())
    }
}

/// Carries an error through layers of [`io::Read`], for [`Error::file`] to take out again.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// An input line that is not a record.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct BadLine {
    pub path: PathBuf,
    /// Counted from 1, blank lines included.
    pub line: u64,
    /// It is a row of a table, which has no lines.
    pub is_row: bool,
    pub slot: Option<String>,
    pub cause: String,
}

impl fmt::Display for BadLine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.is_row { "row" } else { "line" };
        write!(out, "{}, {unit} {}", self.path.display(), self.line)?;
        if let Some(slot) = &self.slot {
            write!(out, ", slot '{slot}'")?;
        }
        write!(out, ": {}", self.cause)
    }
}

/// Returns [`Error::Argument`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let is_met: bool = $condition;
        if !is_met {
            return Err($crate::error::Error::Argument(format!($($message)+)));
        }
    };
}
pub(crate) use require;
