//! The matrix that tells each ad of a batch where the others of its page view are.

use crate::input::{Prefix, Records};

/// A record is ranked if it has one of these cmatch values, and a rank from 1 to `max_rank`.
pub struct RankRule {
    pub cmatches: Vec<u64>,
    pub max_rank: u8,
}

impl RankRule {
    pub fn width(&self) -> usize {
        1 + 2 * usize::from(self.max_rank)
    }

    /// A row-major matrix with one row per record, filled with -1. A ranked record's row starts
    /// with its rank; then, for each rank in its page view, come that rank and its row index.
    pub fn rank_offset<'a>(
        &self,
        records: &Records,
        page_views: impl Iterator<Item = &'a [u32]>,
    ) -> Vec<i32> {
        let rank_of = |record: u32| {
            let field = |cell| records.dense_ints.cell(record as usize, cell)[0];
            let is_ranked = self.cmatches.contains(&field(Prefix::CMATCH))
                && (1..=self.max_rank.into()).contains(&field(Prefix::RANK));
            is_ranked.then(|| field(Prefix::RANK) as usize)
        };
        let mut matrix = Vec::new();
        let mut shared = vec![-1; self.width()];
        for view in page_views {
            shared.fill(-1);
            for (row, &record) in (matrix.len() / self.width()..).zip(view) {
                if let Some(rank) = rank_of(record) {
                    shared[2 * rank - 1..=2 * rank].copy_from_slice(&[rank as i32, row as i32]);
                }
            }
            for &record in view {
                match rank_of(record) {
                    Some(rank) => matrix.extend([rank as i32].iter().chain(&shared[1..])),
                    None => matrix.resize(matrix.len() + self.width(), -1),
                }
            }
        }
        matrix
    }
}
