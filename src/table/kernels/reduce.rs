//! Adds up one group's occurrences by row, in input order.

use std::hint::select_unpredictable;

use bytemuck::{Pod, Zeroable};

use super::group::Occurrence;
use super::specialize::RowKernel;
use crate::simd::{
    BURST, CACHE_LINE, Float, Intent, Kernel, Lanes, ROW_BURST, burst_ahead, prefetch,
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
pub(super) struct Sum {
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

/// Working memory that one thread reuses from group to group.
#[derive(Default)]
pub(super) struct ReduceScratch {
    /// An open-addressed map from a row to its place in `rows`, or 0.
    lookup: Vec<u32>,
    /// The distinct rows, from place 1 on.
    rows: Vec<u32>,
    distinct: usize,
    /// For each occurrence, the number of its sum and its source.
    terms: Vec<(u32, u32)>,
    sums: Vec<Sum>,
    vectors: Vec<CacheLine>,
    uncounted: Vec<f64>,
}

impl ReduceScratch {
    pub fn capacity(&self) -> usize {
        self.terms.capacity()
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
        let entries = (4 * count).next_power_of_two().clamp(2, 1 << 32);
        let lookup = zeroed(&mut self.lookup, entries, 0);
        self.rows.resize(count + 1, 0);
        self.terms.resize(count, (0, 0));
        let rows = &mut *self.rows;
        let mut terms = &mut *self.terms;
        let shift = 64 - entries.ilog2();
        let mut distinct = 0;
        for list in lists {
            let (these, rest) = terms.split_at_mut(list.len());
            for (&Occurrence { row, source }, term) in list.iter().zip(these) {
                // Whether a row is new cannot be predicted, so it must not be a branch. A free
                // entry leads to place 0, where this makes it match.
                rows[0] = row;
                let hash = u64::from(row).wrapping_mul(0xd6e8_feb8_6659_fd93);
                let mut entry = (hash >> shift) as usize;
                while rows[lookup[entry] as usize] != row {
                    entry = (entry + 1) & (entries - 1);
                }
                let is_new = lookup[entry] == 0;
                rows[distinct as usize + 1] = row;
                distinct += u32::from(is_new);
                lookup[entry] = select_unpredictable(is_new, distinct, lookup[entry]);
                *term = (lookup[entry] - 1, source);
            }
            terms = rest;
        }
        self.distinct = distinct as usize;
    }

    pub fn distinct_rows(&self) -> &[u32] {
        &self.rows[1..=self.distinct]
    }

    /// Takes [`Occurrence::ADMITS`] off the sources. Returns, for each distinct row, whether any of
    /// its occurrences had that bit, or a click.
    pub fn take_admissions(&mut self, gradients: impl Gradients) -> Vec<bool> {
        let mut is_admitted = vec![false; self.distinct];
        for (number, source) in &mut self.terms {
            let admits = *source & Occurrence::ADMITS != 0;
            *source &= !Occurrence::ADMITS;
            is_admitted[*number as usize] |= admits | (gradients.counts(*source).1 > 0.0);
        }
        is_admitted
    }

    /// Drops the other distinct rows, with their occurrences.
    pub fn retain_rows(&mut self, is_kept: &[bool]) {
        let mut new_numbers = Vec::with_capacity(is_kept.len());
        self.distinct = 0;
        for (number, &is_kept) in is_kept.iter().enumerate() {
            new_numbers.push(self.distinct as u32);
            self.rows[1 + self.distinct] = self.rows[1 + number];
            self.distinct += usize::from(is_kept);
        }
        self.terms.retain_mut(|(number, _)| {
            let old = *number as usize;
            *number = new_numbers[old];
            is_kept[old]
        });
    }

    /// Comes before [`Reduce`], so that its loop need not know of uncounted slots.
    pub fn sum_uncounted(&mut self, gradients: impl Gradients) {
        let Some(shows_of) = gradients.uncounted() else { return self.uncounted.clear() };
        let sums = zeroed(&mut self.uncounted, self.distinct, 0.0);
        for &(number, source) in &self.terms {
            sums[number as usize] += f64::from(shows_of(source));
        }
    }

    #[inline(always)]
    fn reduce<V: Lanes, G: Gradients>(&mut self, gradients: G, width: usize) -> Totals<'_> {
        let terms = &*self.terms;
        let sums = zeroed(&mut self.sums, self.distinct, Sum::default());
        let lines =
            zeroed(&mut self.vectors, (sums.len() * width).div_ceil(16), Zeroable::zeroed());
        let vectors: &mut [f32] = bytemuck::cast_slice_mut(lines);
        for (start, chosen) in (0..).step_by(ROW_BURST).zip(terms.chunks(ROW_BURST)) {
            for &(_, source) in &terms[burst_ahead(start, ROW_BURST, BURST, terms.len())] {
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
        Totals { rows: &self.rows[1..=self.distinct], sums, vectors, uncounted: &self.uncounted }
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
