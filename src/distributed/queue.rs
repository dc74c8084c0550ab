//! Lets threads go one at a time, in the order in which their places were taken.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex};

use crate::runtime::lock;

#[derive(Default)]
pub(super) struct TicketQueue {
    waiting: Mutex<BTreeSet<u64>>,
    has_moved: Condvar,
}

/// A place in the queue, until it is dropped.
pub struct Ticket {
    queue: Arc<TicketQueue>,
    number: u64,
}

impl TicketQueue {
    pub fn join(self: &Arc<Self>) -> Ticket {
        let mut waiting = lock(&self.waiting);
        let number = waiting.last().map_or(0, |last| last + 1);
        waiting.insert(number);
        Ticket { queue: Arc::clone(self), number }
    }
}

impl Ticket {
    pub fn wait(&self) {
        let is_behind = |waiting: &mut BTreeSet<u64>| waiting.first() != Some(&self.number);
        drop(self.queue.has_moved.wait_while(lock(&self.queue.waiting), is_behind));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.queue.waiting).remove(&self.number);
        self.queue.has_moved.notify_all();
    }
}
