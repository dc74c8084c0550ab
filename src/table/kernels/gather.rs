//! The pull: sums rows, by number, into bags.

use std::ops::Range;

use super::specialize::RowKernel;
use crate::simd::{Intent, Kernel, Lanes, ROW_BURST};
use crate::table::access::ReadToken;
use crate::table::store::rows::Rows;
use crate::table::store::weights::InitialWeights;
use crate::table::{Head, Layout, PULLED_SCALARS};

/// Row numbers in bags. A bag is one slot of one record.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    pub rows: &'a [u32],
    /// Where each bag begins and the last ends, counted from the first entry with wrap-around.
    /// `None` if each bag is one row.
    pub offsets: Option<&'a [u32]>,
    /// A factor for each row.
    pub weights: Option<&'a [f32]>,
}

impl<'a> Bags<'a> {
    pub fn singles(rows: &'a [u32]) -> Self {
        Self { rows, offsets: None, weights: None }
    }

    pub fn len(&self) -> usize {
        self.offsets.map_or(self.rows.len(), |offsets| offsets.len() - 1)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn start(&self, bag: usize) -> usize {
        self.offsets.map_or(bag, |offsets| offsets[bag].wrapping_sub(offsets[0]) as usize)
    }

    #[inline]
    pub fn slice(&self, bags: Range<usize>) -> Self {
        let positions = self.start(bags.start)..self.start(bags.end);
        Self {
            rows: &self.rows[positions.clone()],
            offsets: self.offsets.map(|offsets| &offsets[bags.start..=bags.end]),
            weights: self.weights.map(|weights| &weights[positions]),
        }
    }
}

#[inline(always)]
fn scalars(head: &Head) -> [f32; PULLED_SCALARS] {
    [head.show as f32, head.click as f32, head.embed_w]
}

/// Writes the last `SCALARS` scalars and the vector of each row.
#[inline(always)]
fn copy<V: Lanes, const SCALARS: usize>(
    rows: &Rows<'_>,
    layout: Layout,
    numbers: &[u32],
    out: &mut [f32],
) {
    let width = layout.width();
    let bursts = numbers.chunks(ROW_BURST).zip(out.chunks_mut(ROW_BURST * (SCALARS + width)));
    for (start, (chosen, out)) in (0..).step_by(ROW_BURST).zip(bursts) {
        rows.prefetch_ahead(Intent::Read, start, numbers, layout.weight_words());
        for (pulled, &row) in out.chunks_exact_mut(SCALARS + width).zip(chosen) {
            let (first, weights) = pulled.split_at_mut(SCALARS);
            let vector = rows.vector(row);
            first.copy_from_slice(&scalars(rows.head(row))[PULLED_SCALARS - SCALARS..]);
            V::for_spans(
                width,
                #[inline(always)]
                |span| layout.load_weights::<V>(vector, span.clone()).store(&mut weights[span]),
            );
        }
    }
}

/// As [`copy`], but adds up each bag, with the row at each position times `factor(position)`.
#[inline(always)]
fn add_up<V: Lanes>(
    rows: &Rows<'_>,
    layout: Layout,
    Gather { bags, has_counts, out, .. }: Gather<'_>,
    factor: impl Fn(usize) -> f32,
) {
    let numbers = bags.rows;
    let width = layout.width();
    let mut next_burst = 0;
    for (bag, pulled) in out.chunks_exact_mut(layout.columns(has_counts)).enumerate() {
        let positions = bags.start(bag)..bags.start(bag + 1);
        while next_burst < positions.end {
            rows.prefetch_ahead(Intent::Read, next_burst, numbers, layout.weight_words());
            next_burst += ROW_BURST;
        }
        let (leading, weights) = pulled.split_at_mut(pulled.len() - width);
        // The first lanes are summed along with the scalars; for most tables that is all.
        let (first, rest) = weights.split_at_mut(width.min(V::COUNT));
        let mut sums = [0.0; PULLED_SCALARS];
        let mut sum = V::splat(0.0);
        for position in positions.clone() {
            let row = numbers[position];
            let factor = factor(position);
            let [show, click, embed_w] = scalars(rows.head(row));
            sums = [sums[0] + factor * show, sums[1] + factor * click, sums[2] + factor * embed_w];
            sum = sum + V::splat(factor) * layout.load_weights(rows.vector(row), 0..first.len());
        }
        if has_counts {
            leading[..PULLED_SCALARS].copy_from_slice(&sums);
        } else {
            leading[0] = sums[2];
        }
        sum.store(first);
        V::for_spans(
            rest.len(),
            #[inline(always)]
            |span| {
                let mut sum = V::splat(0.0);
                for position in positions.clone() {
                    let lanes = V::COUNT + span.start..V::COUNT + span.end;
                    let weights = layout.load_weights(rows.vector(numbers[position]), lanes);
                    sum = sum + V::splat(factor(position)) * weights;
                }
                sum.store(&mut rest[span]);
            },
        );
    }
}

/// Writes one pulled row per bag.
pub(in crate::table) struct Gather<'a> {
    pub token: ReadToken<'a>,
    pub bags: Bags<'a>,
    pub has_counts: bool,
    pub out: &'a mut [f32],
}

impl Gather<'_> {
    pub fn run(self) {
        let table = self.token.table();
        match self.bags.weights {
            Some(weights) => table.simd().run(Weighted { gather: self, weights }),
            None => table.layout.run(table.simd(), Unweighted(self)),
        }
    }
}

/// Comes after a [`Gather`], and adds the initial vectors of the rows that have none yet.
pub(in crate::table) struct AddInitialVectors<'a>(pub Gather<'a>);

impl Kernel for AddInitialVectors<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self(Gather { token, bags, has_counts, out }) = self;
        let table = token.table();
        let rows = token.rows();
        let columns = table.layout.columns(has_counts);
        let mut initial = InitialWeights::new(table.layout, table.config.initial_range);
        for (bag, pulled) in out.chunks_exact_mut(columns).enumerate() {
            for position in bags.start(bag)..bags.start(bag + 1) {
                let row = bags.rows[position];
                if !rows.head(row).has_vector() {
                    let factor = bags.weights.map_or(1.0, |weights| weights[position]);
                    let weights = initial.draw(rows.seed(row));
                    let sums = pulled[columns - weights.len()..].iter_mut();
                    sums.zip(weights).for_each(|(sum, weight)| *sum += factor * weight);
                }
            }
        }
    }
}

struct Weighted<'a> {
    gather: Gather<'a>,
    weights: &'a [f32],
}

impl Kernel for Weighted<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { gather, weights } = self;
        let rows = gather.token.rows();
        add_up::<V>(&rows, gather.token.table().layout, gather, |position| weights[position]);
    }
}

struct Unweighted<'a>(Gather<'a>);

impl RowKernel for Unweighted<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self, layout: Layout) {
        let Self(gather) = self;
        let rows = gather.token.rows_with(layout);
        if gather.bags.offsets.is_some() {
            add_up::<V>(&rows, layout, gather, |_| 1.0);
        } else if gather.has_counts {
            copy::<V, PULLED_SCALARS>(&rows, layout, gather.bags.rows, gather.out);
        } else {
            copy::<V, 1>(&rows, layout, gather.bags.rows, gather.out);
        }
    }
}
