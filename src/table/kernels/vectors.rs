//! The pull of `boxps.nn`: sums rows' vectors into bags, without their counts or embed_w.

use super::gather::Bags;
use super::specialize::RowKernel;
use crate::simd::{Intent, Lanes, ROW_BURST};
use crate::table::Layout;
use crate::table::access::ReadToken;

/// Writes one sum for each bag. The bags have no weights.
pub(in crate::table) struct SumVectors<'a> {
    pub token: ReadToken<'a>,
    pub bags: Bags<'a>,
    pub out: &'a mut [f32],
}

/// An occurrence whose row has no vector, and so has added nothing.
pub(in crate::table) struct Bare {
    pub bag: usize,
    pub position: usize,
    pub exists: bool,
}

impl SumVectors<'_> {
    pub fn run(self) -> Vec<Bare> {
        let table = self.token.table();
        table.layout.run(table.simd(), self)
    }
}

impl RowKernel for SumVectors<'_> {
    type Output = Vec<Bare>;

    #[inline(always)]
    fn run<V: Lanes>(self, layout: Layout) -> Vec<Bare> {
        let Self { token, bags, out } = self;
        let rows = token.rows_with(layout);
        let numbers = bags.rows;
        // The table's width, which is not 0. One of the common layouts has none.
        let width = layout.width().max(1);
        let mut bare = Vec::new();
        let mut next_burst = 0;
        for (bag, sums) in out.chunks_exact_mut(width).enumerate() {
            let positions = bags.start(bag)..bags.start(bag + 1);
            while next_burst < positions.end {
                rows.prefetch_ahead(Intent::Read, next_burst, numbers, layout.weight_words());
                next_burst += ROW_BURST;
            }
            for position in positions.clone() {
                let head = rows.head(numbers[position]);
                if !head.has_vector() {
                    bare.push(Bare { bag, position, exists: head.exists() });
                }
            }
            V::for_spans(
                width,
                #[inline(always)]
                |span| {
                    let mut sum = V::splat(0.0);
                    for &row in &numbers[positions.clone()] {
                        sum = sum + layout.load_weights(rows.vector(row), span.clone());
                    }
                    sum.store(&mut sums[span]);
                },
            );
        }
        bare
    }
}
