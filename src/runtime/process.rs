//! The guard against use in a forked child.

use crate::error::{Error, Result};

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
