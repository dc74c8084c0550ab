//! The thread pool, large arrays, a container's limit, locks, cancellation, and the guard against
//! forked children.

pub mod buffer;
mod cancel;
pub mod container;
mod omp_team;
mod pool;
mod process;
mod sync;

use std::sync::Arc;

pub use cancel::Cancel;
pub use omp_team::OmpTeam;
pub use pool::Pool;
pub use process::Process;
pub use sync::{lock, read, write};

use crate::error::Result;
use crate::simd::Simd;

/// What work runs on. Any number of tables can share one.
pub struct Runtime {
    pool: Pool,
    simd: Simd,
}

impl Runtime {
    /// `threads` includes the calling one.
    pub fn new(threads: usize, simd: Simd) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { pool: Pool::new(threads)?, simd }))
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn simd(&self) -> Simd {
        self.simd
    }

    /// The process that has the pool's threads.
    pub fn process(&self) -> Process {
        self.pool.process
    }
}
