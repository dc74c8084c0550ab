//! Refuses large allocations shortly before a container's memory limit, where the kernel would
//! grant them and then kill the process.

use std::path::PathBuf;
use std::sync::RwLock;
use std::sync::atomic::{AtomicI64, Ordering};

use super::{read, write};
use crate::error::{Error, Result};

/// The most that is claimed between two readings of the usage.
const INTERVAL_BYTES: i64 = 8 << 20;

/// The limits that are watched, for each of those who watch.
static WATCHES: RwLock<Vec<Vec<MemoryLimit>>> = RwLock::new(Vec::new());
static UNCHECKED_BYTES: AtomicI64 = AtomicI64::new(i64::MAX);

/// That of one cgroup.
pub struct MemoryLimit {
    pub bytes: u64,
    /// The file with its usage.
    pub usage: PathBuf,
    /// The file `memory.stat`, and its entries for the page cache, which the kernel can drop.
    pub stat: PathBuf,
    pub cache_entries: Vec<String>,
}

impl MemoryLimit {
    /// `None` if it cannot be read, which is no reason to stop.
    fn used(&self) -> Option<u64> {
        let usage: u64 = std::fs::read_to_string(&self.usage).ok()?.trim().parse().ok()?;
        let stat = std::fs::read_to_string(&self.stat).ok()?;
        let entries = stat.lines().filter_map(|line| line.split_once(' '));
        let cache = entries.filter(|(name, _)| self.cache_entries.iter().any(|it| it == name));
        Some(usage.saturating_sub(cache.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()))
    }

    /// What is left for small allocations, and for those of Python and torch.
    fn margin(&self) -> u64 {
        (48 << 20) + self.bytes / 50
    }
}

/// Until the matching [`stop_watching`].
pub fn start_watching(limits: Vec<MemoryLimit>) {
    write(&WATCHES).push(limits);
    UNCHECKED_BYTES.store(0, Ordering::Relaxed);
}

pub fn stop_watching() {
    write(&WATCHES).pop();
}

/// Call it before that much fresh memory is touched.
#[inline]
pub fn claim(bytes: usize) -> Result<()> {
    let bytes = bytes.min(1 << 48) as i64;
    match UNCHECKED_BYTES.fetch_sub(bytes, Ordering::Relaxed) >= bytes {
        true => Ok(()),
        false => check(bytes as u64),
    }
}

#[cold]
fn check(bytes: u64) -> Result<()> {
    let watches = read(&WATCHES);
    for limit in watches.last().into_iter().flatten() {
        if let Some(used) = limit.used().filter(|used| used + bytes + limit.margin() > limit.bytes)
        {
            UNCHECKED_BYTES.store(0, Ordering::Relaxed);
            let [used, limit, wanted] = [used, limit.bytes, bytes].map(|it| it.div_ceil(1 << 20));
            return Err(Error::Exhausted(format!(
                "the container uses {used} MiB of its memory limit of {limit} MiB, and {wanted} \
                 MiB more would come too close to that"
            )));
        }
    }
    UNCHECKED_BYTES
        .store(if watches.is_empty() { i64::MAX } else { INTERVAL_BYTES }, Ordering::Relaxed);
    Ok(())
}
