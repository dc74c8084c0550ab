//! The pull: sums rows, by number, into bags.

use std::ops::Range;

use super::Table;
use super::rows::Rows;
use crate::optimizer::{Layout, PULLED_SCALARS};
use crate::simd::{BURST, Intent, Kernel, Lanes};

/// Row numbers in bags. A bag is one slot of one record.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    pub rows: &'a [u32],
    /// Where each bag begins and the last ends, counted from the first entry with wrap-around.
    /// `None` if each bag is one row.
    pub offsets: Option<&'a [u32]>,
}

impl Bags<'_> {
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

    pub fn slice(&self, bags: Range<usize>) -> Self {
        Self {
            rows: &self.rows[self.start(bags.start)..self.start(bags.end)],
            offsets: self.offsets.map(|offsets| &offsets[bags.start..=bags.end]),
        }
    }
}

/// Writes one pulled row per bag.
#[inline(always)]
fn gather<V: Lanes>(rows: &Rows<'_>, layout: Layout, bags: Bags<'_>, out: &mut [f32]) {
    let (numbers, width) = (bags.rows, layout.width());
    if bags.offsets.is_none() {
        let bursts = numbers.chunks(BURST).zip(out.chunks_mut(BURST * layout.pulled_width()));
        for (start, (chosen, out)) in (0..).step_by(BURST).zip(bursts) {
            rows.look_ahead(
                Intent::Read,
                start,
                numbers.len(),
                |position| numbers[position],
                width,
            );
            for (pulled, &row) in out.chunks_exact_mut(layout.pulled_width()).zip(chosen) {
                let (scalars, weights) = pulled.split_at_mut(PULLED_SCALARS);
                let (head, vector) = (rows.head(row), rows.vector(row));
                scalars.copy_from_slice(&[head.show as f32, head.click as f32, head.embed_w]);
                V::for_spans(
                    width,
                    #[inline(always)]
                    |span| V::load(&vector[span.clone()]).store(&mut weights[span]),
                );
            }
        }
        return;
    }
    let mut next_burst = 0;
    let pulled = out.chunks_exact_mut(layout.pulled_width());
    for (bag, pulled) in pulled.enumerate() {
        let positions = bags.start(bag)..bags.start(bag + 1);
        while next_burst < positions.end {
            rows.look_ahead(
                Intent::Read,
                next_burst,
                numbers.len(),
                |position| numbers[position],
                width,
            );
            next_burst += BURST;
        }
        let (scalars, weights) = pulled.split_at_mut(PULLED_SCALARS);
        // The first lanes are summed along with the scalars; for most tables that is all.
        let (first, rest) = weights.split_at_mut(width.min(V::COUNT));
        let (mut sums, mut sum) = ([0.0; PULLED_SCALARS], V::splat(0.0));
        for position in positions.clone() {
            let (head, vector) = (rows.head(numbers[position]), rows.vector(numbers[position]));
            sums =
                [sums[0] + head.show as f32, sums[1] + head.click as f32, sums[2] + head.embed_w];
            sum = sum + V::load(&vector[..first.len()]);
        }
        scalars.copy_from_slice(&sums);
        sum.store(first);
        V::for_spans(
            rest.len(),
            #[inline(always)]
            |span| {
                let mut sum = V::splat(0.0);
                for &row in &numbers[positions.clone()] {
                    sum = sum + V::load(&rows.vector(row)[V::COUNT..][span.clone()]);
                }
                sum.store(&mut rest[span]);
            },
        );
    }
}

/// [`gather`] as a kernel. Whoever builds one must have the right to read the rows.
pub(super) struct Gather<'a> {
    pub table: &'a Table,
    pub bags: Bags<'a>,
    pub out: &'a mut [f32],
}

impl Kernel for Gather<'_> {
    type Output = ();

    #[inline(always)]
    #[allow(unsafe_code)]
    fn run<V: Lanes>(self) {
        self.table.layout.specialize(
            #[inline(always)]
            |layout| {
                // SAFETY: the layout equals the table's, and the kernel's maker may read the rows.
                let rows = unsafe { self.table.store.access(layout) };
                gather::<V>(&rows, layout, self.bags, self.out);
            },
        );
    }
}
