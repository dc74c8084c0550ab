//! Regroups work between threads without losing its order.

/// A list per task and bin. Each task fills its own lists from one stretch of the input; a bin
/// then reads its list from every task, and so sees its items in input order, however the input
/// was cut.
pub struct Bins<T> {
    lists: Vec<Vec<T>>,
    tasks: usize,
    bins: usize,
}

impl<T> Default for Bins<T> {
    fn default() -> Self {
        Self { lists: Vec::new(), tasks: 0, bins: 0 }
    }
}

impl<T> Bins<T> {
    /// Empties the lists, keeping their memory, and returns each task's.
    pub fn reset(&mut self, tasks: usize, bins: usize) -> impl Iterator<Item = &mut [Vec<T>]> {
        self.tasks = tasks;
        self.bins = bins;
        // The gap keeps two tasks' lengths out of one cache line.
        let stride = self.stride();
        if self.lists.len() < tasks * stride {
            self.lists.resize_with(tasks * stride, Vec::new);
        }
        self.lists[..tasks * stride].iter_mut().for_each(Vec::clear);
        self.lists.chunks_mut(stride).take(tasks).map(move |lists| &mut lists[..bins])
    }

    pub fn bin_count(&self) -> usize {
        self.bins
    }

    pub fn bin(&self, bin: usize) -> impl Iterator<Item = &[T]> + Clone {
        (0..self.tasks).map(move |task| &*self.lists[task * self.stride() + bin])
    }

    fn stride(&self) -> usize {
        self.bins + 3
    }
}
