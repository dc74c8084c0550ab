//! Adds up one group's occurrences by row, in input order.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};

use super::group::{GROUP_SIZE, Occurrence};
use super::numbering::DistinctRows;
use super::specialize::RowKernel;
use crate::simd::{
    CACHE_LINE, Float, Intent, Kernel, Lanes, ROW_BURST, burst_ahead, distance_for, prefetch,
    prefetch_span,
};
use crate::table::Layout;

/// As an occurrence's slot, leaves the row's as it is.
pub const NO_SLOT: u32 = u32::MAX;

/// Where a push finds what each occurrence contributes.
pub trait Gradients: Copy + Sync {
    type Value: Float;
    const HAS_EMBED_W: bool = true;

    /// The gradient of embed_w, if it has one, then of the `width` weights of the vector.
    fn values(&self, source: u32, width: usize) -> &[Self::Value];
    /// Shows, clicks and slot.
    fn counts(&self, source: u32) -> (f64, f64, u32);
    /// For each source, the shows that the row does not count but `show_scale` still divides by.
    /// `None` if there are none.
    fn uncounted(&self) -> Option<impl Fn(u32) -> f32>;
}

/// What one step adds up for a row, apart from its vector's gradient.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub show: f64,
    pub click: f64,
    pub embed: f32,
    /// Complemented, so that this too starts from zero.
    inverted_slot: u32,
}

impl Sum {
    #[inline(always)]
    pub fn lowest_slot(&self) -> Option<u32> {
        Some(!self.inverted_slot).filter(|&slot| slot != NO_SLOT)
    }
}

/// A group's distinct rows, each with its sum and `width` floats of `vectors`.
pub(super) struct Totals<'a> {
    pub rows: &'a [u32],
    pub sums: &'a [Sum],
    pub vectors: &'a [f32],
    /// Each row's sum of [`Gradients::uncounted`], or nothing.
    pub uncounted: &'a [f64],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

/// For each of some rows, its sum and `width` floats of `vectors`.
pub struct RowSums<'a> {
    pub sums: &'a mut [Sum],
    pub vectors: &'a mut [f32],
}

#[derive(Default)]
pub(super) struct SumScratch {
    sums: Vec<Sum>,
    vectors: Vec<CacheLine>,
}

impl SumScratch {
    /// Sums of nothing, as if each row had occurred in that slot.
    #[inline(always)]
    pub fn zeroed(&mut self, rows: usize, width: usize, slot: u32) -> RowSums<'_> {
        let sums = zeroed(&mut self.sums, rows, Sum { inverted_slot: !slot, ..Sum::default() });
        let lines = zeroed(&mut self.vectors, (rows * width).div_ceil(16), Zeroable::zeroed());
        RowSums { sums, vectors: bytemuck::cast_slice_mut(lines) }
    }
}

/// Working memory that one thread reuses from group to group.
#[derive(Default)]
pub(super) struct ReduceScratch {
    pub distinct: DistinctRows,
    /// For each occurrence, the number of its sum and its source.
    terms: Vec<(u32, u32)>,
    pub sums: SumScratch,
    uncounted: Vec<f64>,
}

impl ReduceScratch {
    /// Lends `work` this thread's.
    pub fn with<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        thread_local! {
            static SCRATCH: Cell<ReduceScratch> = Cell::default();
        }
        let mut scratch = SCRATCH.take();
        let outcome = work(&mut scratch);
        // One huge group should not keep its memory for ever.
        if scratch.distinct.capacity().max(scratch.sums.sums.capacity()) <= 64 * GROUP_SIZE {
            SCRATCH.set(scratch);
        }
        outcome
    }

    /// Starts a group by finding its distinct rows.
    #[inline(always)]
    fn find_distinct_rows(&mut self, lists: &[&[Occurrence]]) {
        let mut count = 0;
        for list in lists {
            count += list.len();
            let lines = list.chunks(CACHE_LINE / size_of::<Occurrence>());
            lines.for_each(|line| prefetch(line.as_ptr()));
        }
        self.terms.resize(count, (0, 0));
        let mut terms = &mut *self.terms;
        self.distinct.refill(
            count,
            #[inline(always)]
            |numbering| {
                for list in lists {
                    let these = terms.split_off_mut(..list.len()).unwrap_or_default();
                    for (&Occurrence { row, source }, term) in list.iter().zip(these) {
                        *term = (numbering.number(row), source);
                    }
                }
            },
        );
    }

    /// Takes [`Occurrence::ADMITS`] off the sources. Returns, for each distinct row, whether any of
    /// its occurrences had that bit, or a click.
    pub fn take_admissions(&mut self, gradients: impl Gradients) -> Vec<bool> {
        let mut is_admitted = vec![false; self.distinct.rows().len()];
        for (number, source) in &mut self.terms {
            let admits = *source & Occurrence::ADMITS != 0;
            *source &= !Occurrence::ADMITS;
            is_admitted[*number as usize] |= admits | (gradients.counts(*source).1 > 0.0);
        }
        is_admitted
    }

    /// Drops the other distinct rows, with their occurrences.
    pub fn retain_rows(&mut self, is_kept: &[bool]) {
        let new_numbers = self.distinct.retain(is_kept);
        self.terms.retain_mut(|(number, _)| {
            let old = *number as usize;
            *number = new_numbers[old];
            is_kept[old]
        });
    }

    /// Comes before [`Reduce`], so that its loop need not know of uncounted slots.
    pub fn sum_uncounted(&mut self, gradients: impl Gradients) {
        let Some(shows_of) = gradients.uncounted() else { return self.uncounted.clear() };
        let sums = zeroed(&mut self.uncounted, self.distinct.rows().len(), 0.0);
        for &(number, source) in &self.terms {
            sums[number as usize] += f64::from(shows_of(source));
        }
    }

    #[inline(always)]
    fn reduce<V: Lanes, G: Gradients>(&mut self, gradients: G, width: usize) -> Totals<'_> {
        let terms = &*self.terms;
        let rows = self.distinct.rows();
        let RowSums { sums, vectors } = self.sums.zeroed(rows.len(), width, NO_SLOT);
        let distance = distance_for(4 * (1 + width)) / 2;
        for (start, chosen) in (0..).step_by(ROW_BURST).zip(terms.chunks(ROW_BURST)) {
            for &(_, source) in &terms[burst_ahead(start, ROW_BURST, distance, terms.len())] {
                let values = gradients.values(source, width);
                prefetch_span(Intent::Read, values.as_ptr(), size_of_val(values));
            }
            for &(number, source) in chosen {
                let values = gradients.values(source, width);
                let (show, click, slot) = gradients.counts(source);
                let sum = &mut sums[number as usize];
                sum.show += show;
                sum.click += click;
                if G::HAS_EMBED_W {
                    sum.embed += values[0].widen();
                }
                sum.inverted_slot = sum.inverted_slot.max(!slot);
                let vector = &mut vectors[number as usize * width..][..width];
                V::for_spans(
                    width,
                    #[inline(always)]
                    |span| {
                        let term: V =
                            Float::load(&values[usize::from(G::HAS_EMBED_W)..][span.clone()]);
                        (V::load(&vector[span.clone()]) + term).store(&mut vector[span]);
                    },
                );
            }
        }
        Totals { rows, sums, vectors, uncounted: &self.uncounted }
    }
}

pub(super) struct FindDistinctRows<'a> {
    pub scratch: &'a mut ReduceScratch,
    pub lists: &'a [&'a [Occurrence]],
}

impl Kernel for FindDistinctRows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        self.scratch.find_distinct_rows(self.lists);
    }
}

/// Comes after [`FindDistinctRows`].
pub(super) struct Reduce<'a, G> {
    pub scratch: &'a mut ReduceScratch,
    pub gradients: G,
}

impl<'a, G: Gradients> RowKernel for Reduce<'a, G> {
    type Output = Totals<'a>;

    #[inline(always)]
    fn run<V: Lanes>(self, layout: Layout) -> Totals<'a> {
        self.scratch.reduce::<V, G>(self.gradients, layout.width())
    }
}

#[inline(always)]
fn zeroed<T: Clone>(values: &mut Vec<T>, len: usize, zero: T) -> &mut [T] {
    values.clear();
    values.resize(len, zero);
    values
}
