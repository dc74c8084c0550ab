//! One order for the items of all ranks: round-robin over the ranks that have any left.

#[derive(Clone, Debug)]
pub struct Interleaving {
    /// By rank.
    pub counts: Vec<usize>,
    /// The rank that goes first.
    pub first: usize,
}

impl Interleaving {
    pub fn total(&self) -> usize {
        self.counts.iter().sum()
    }

    /// How many of the first `position` items are this rank's.
    pub fn count_before(&self, rank: usize, position: usize) -> usize {
        let mut low = 0;
        let mut high = self.counts[rank];
        while low < high {
            let middle = low + (high - low) / 2;
            if self.position(rank, middle) < position { low = middle + 1 } else { high = middle }
        }
        low
    }

    pub fn position(&self, rank: usize, item: usize) -> usize {
        let place = |rank: usize| (rank + self.counts.len() - self.first) % self.counts.len();
        let earlier = |(other, &count): (usize, &usize)| {
            count.min(item + usize::from(place(other) < place(rank)))
        };
        self.counts.iter().enumerate().map(earlier).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_have_run_out_are_skipped() {
        let order = Interleaving { counts: vec![5, 0, 2], first: 2 };
        let owners = [2, 0, 2, 0, 0, 0, 0];
        for (rank, position) in (0..3).flat_map(|rank| (0..9).map(move |position| (rank, position)))
        {
            let count = owners.iter().take(position).filter(|&&owner| owner == rank).count();
            assert_eq!(order.count_before(rank, position), count);
        }
    }
}
