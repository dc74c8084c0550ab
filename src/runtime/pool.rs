//! A fork-join pool for steps that last well under a millisecond.
//!
//! The caller works too, and waits only for tasks that a worker has already begun. So a step
//! never waits for a thread to wake up, nor behind a preload that is using the same workers.
//! A work-stealing pool such as rayon's gives neither guarantee to a caller outside it.
//!
//! Callers count towards the number of threads, so a worker sleeps while a preload runs beside
//! training. Were it to lose its core in the middle of a task, the step would wait a time slice.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use super::sync::wait;
use super::{OmpTeam, Process, lock};
use crate::error::{Error, Result, require};

const MAX_THREADS: usize = 1024;

/// Long enough to bridge the gap between a pull and its push, short enough to leave the cores
/// to a dense model.
const SPIN: Duration = Duration::from_micros(100);

/// A caller still counts for this long after a job: it is probably preparing the next.
const LINGER: Duration = Duration::from_millis(2);

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    /// Dangles once all tasks have finished; read only after claiming one.
    task: *const Task<'static>,
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    caller: Thread,
}

// SAFETY: the pointer is to a `Sync` closure, and every other field is `Send` and `Sync`.
unsafe impl Send for Job {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job {}

impl Job {
    /// Runs one task; false if none was left.
    fn run_next(&self) -> bool {
        let index = self.claimed.fetch_add(1, Ordering::Relaxed);
        if index >= self.count {
            return false;
        }
        // SAFETY: `Pool::run` keeps the closure alive until this task is counted as finished.
        let task = unsafe { &*self.task };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(index))) {
            *lock(&self.panic) = Some(panic);
        }
        if self.finished.fetch_add(1, Ordering::Release) + 1 == self.count {
            self.caller.unpark();
        }
        true
    }

    fn has_tasks(&self) -> bool {
        self.claimed.load(Ordering::Relaxed) < self.count
    }

    fn is_finished(&self) -> bool {
        self.finished.load(Ordering::Acquire) == self.count
    }
}

#[derive(Default)]
struct JobQueue {
    jobs: Vec<Arc<Job>>,
    /// Callers between jobs, and when their last one ended.
    recent_callers: Vec<(ThreadId, Instant)>,
    threads: usize,
    /// Workers that are not asleep.
    awake: usize,
    closed: bool,
}

impl JobQueue {
    /// How many workers the callers leave room for.
    fn worker_limit(&mut self) -> usize {
        self.recent_callers.retain(|(_, since)| since.elapsed() < LINGER);
        self.threads.saturating_sub(self.jobs.len() + self.recent_callers.len())
    }
}

#[derive(Default)]
struct Workers {
    queue: Mutex<JobQueue>,
    wake: Condvar,
    /// Counts jobs posted, so that a worker can watch for one without the lock.
    posted: AtomicUsize,
}

impl Workers {
    fn work(&self) {
        let mut has_spun = false;
        let mut queue = lock(&self.queue);
        while !queue.closed {
            let posted = self.posted.load(Ordering::Relaxed);
            let has_new_job = || self.posted.load(Ordering::Relaxed) != posted;
            let has_room = queue.awake <= queue.worker_limit();
            // Newest first: a training step overtakes the long jobs of a preload.
            let job = queue.jobs.iter().rfind(|job| job.has_tasks()).cloned();
            match job {
                Some(job) if has_room => {
                    drop(queue);
                    while job.run_next() && !has_new_job() {}
                    has_spun = false;
                    queue = lock(&self.queue);
                }
                None if has_room && !has_spun => {
                    drop(queue);
                    has_spun = !spin_until(has_new_job);
                    queue = lock(&self.queue);
                }
                _ => {
                    queue.awake -= 1;
                    // Nobody announces that a recent caller has stopped counting.
                    let timeout = (!queue.jobs.is_empty()).then_some(2 * LINGER);
                    queue = wait(&self.wake, &self.queue, queue, timeout);
                    queue.awake += 1;
                    has_spun = false;
                }
            }
        }
    }
}

/// Waits up to [`SPIN`] for the condition, giving way to any thread that wants this core.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..32 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
    false
}

pub struct Pool {
    workers: Arc<Workers>,
    threads: usize,
    pub(super) process: Process,
}

impl Pool {
    /// A pool of `threads` threads, the calling one included.
    pub fn new(threads: usize) -> Result<Self> {
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        let pool = Self { workers: Arc::default(), threads, process: Process::current() };
        *lock(&pool.workers.queue) =
            JobQueue { threads, awake: threads - 1, ..JobQueue::default() };
        for _ in 1..threads {
            let workers = Arc::clone(&pool.workers);
            thread::Builder::new()
                .name("boxps-worker".into())
                .spawn(move || workers.work())
                .map_err(Error::no_thread)?;
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// How many tasks to cut `work` into: a few per thread, none smaller than `grain`.
    pub fn task_count(&self, work: usize, grain: usize) -> usize {
        let most = if self.threads == 1 { 1 } else { 4 * self.threads };
        (work / grain).clamp(1, most)
    }

    /// Calls `task(0)` to `task(count - 1)`, in parallel, and returns when all have.
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        if count <= 1 || self.threads == 1 {
            return (0..count).for_each(task);
        }
        let task: *const Task<'_> = &task;
        let job = Arc::new(Job {
            // SAFETY: only the lifetime changes. Tasks cannot unwind through this function, and
            // it returns only after the last one has finished.
            task: unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) },
            count,
            claimed: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            panic: Mutex::new(None),
            caller: thread::current(),
        });
        match OmpTeam::current() {
            Some(team) => {
                let members = AtomicUsize::new(0);
                team.run(&|| {
                    let has_room = members.fetch_add(1, Ordering::Relaxed) < self.threads;
                    while has_room && job.run_next() {}
                });
            }
            None => self.run_with_workers(&job),
        }
        if let Some(panic) = lock(&job.panic).take() {
            resume_unwind(panic);
        }
    }

    /// Works on the job along with the workers, until it is finished.
    fn run_with_workers(&self, job: &Arc<Job>) {
        let wanted = {
            let mut queue = lock(&self.workers.queue);
            queue.recent_callers.retain(|(caller, _)| *caller != job.caller.id());
            queue.jobs.push(Arc::clone(job));
            queue.worker_limit().min(job.count - 1).saturating_sub(queue.awake)
        };
        self.workers.posted.fetch_add(1, Ordering::Relaxed);
        for _ in 0..wanted {
            self.workers.wake.notify_one();
        }
        while job.run_next() {}
        {
            let mut queue = lock(&self.workers.queue);
            queue.jobs.retain(|other| !Arc::ptr_eq(other, job));
            queue.recent_callers.push((job.caller.id(), Instant::now()));
        }
        if !spin_until(|| job.is_finished()) {
            while !job.is_finished() {
                thread::park();
            }
        }
    }

    /// Maps the items in parallel. The results keep the items' order.
    pub fn map<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        task: impl Fn(T) -> R + Sync,
    ) -> impl Iterator<Item = R> {
        let cells: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
        self.run(cells.len(), |index| {
            let mut cell = lock(&cells[index]);
            cell.1 = cell.0.take().map(&task);
        });
        cells.into_iter().filter_map(|cell| lock(&cell).1.take())
    }

    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) + Sync) {
        self.map(items, task).for_each(drop);
    }

    /// Runs every task, and returns the error of the earliest item that had one.
    pub fn try_for_each<T: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        task: impl Fn(T) -> Result<()> + Sync,
    ) -> Result<()> {
        self.map(items, task).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.process.is_current() {
            lock(&self.workers.queue).closed = true;
            self.workers.wake.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn concurrent_callers_each_get_their_own_results_in_order() {
        let pool = Pool::new(3).unwrap();
        thread::scope(|scope| {
            for caller in 0..4 {
                let pool = &pool;
                scope.spawn(move || {
                    for count in 0..200 {
                        let results = pool.map(0..count, |item| item * 4 + caller);
                        assert!(results.eq((0..count).map(|item| item * 4 + caller)));
                    }
                });
            }
        });
    }

    #[test]
    fn sleeping_workers_wake_up_and_run_side_by_side() {
        let pool = Pool::new(3).unwrap();
        thread::sleep(SPIN * 100);
        let barrier = Barrier::new(3);
        let leaders = pool.map(0..3, |_| barrier.wait().is_leader());
        assert_eq!(leaders.filter(|&is_leader| is_leader).count(), 1);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(2).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| pool.run(8, |index| assert_ne!(index, 5))));
        assert!(outcome.is_err());
        assert_eq!(pool.map(0..8, |item| item).sum::<i32>(), 28);
    }
}
