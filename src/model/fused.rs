//! The sparse part of a step, with no array of pooled rows or of their gradients.
//!
//! Records are scored from their slots' distinct rows. What a cell's gradient depends on is small:
//! its own rows, and its record's slope and sum of vectors. So it is worked out as it is added to
//! its rows' sums. The arithmetic is that of `Score`, to the bit.

use std::ops::Range;

use super::interactions::prediction;
use crate::error::Result;
use crate::pass::SlotStep;
use crate::simd::{BURST, Intent, Kernel, Lanes, prefetch_span};
use crate::table::{Bags, GRADIENT_BOUND, RowSums, SlotRows, Table};

/// The records that are scored by one task. Their running sums stay in the L1 cache.
const TASK_RECORDS: usize = 256;

/// The sparse part of a model. The fields are those of `Score`.
#[derive(Clone, Copy)]
pub struct Fused<'a> {
    pub table: &'a Table,
    pub means: &'a [f32],
    pub inner_pairs: &'a [f32],
    pub width: usize,
    pub damping: f32,
}

/// What all of a record's cells share.
#[derive(Clone, Copy)]
struct RecordTerm {
    show: f64,
    click: f64,
    /// The gradient of each embed_w.
    embed: f32,
    /// Multiplies the other vectors, to give the gradient of one. Then `weight` does.
    factor: f32,
    weight: f32,
}

impl Fused<'_> {
    /// Turns the dense part's logits into predictions, and updates the rows. Returns false, with the
    /// table unchanged, if some gradient might be beyond the bound.
    pub fn step(
        self,
        step: SlotStep<'_>,
        logits: &mut [f32],
        labels: &[f32],
        weights: &[f32],
    ) -> Result<bool> {
        let Self { table, width, damping, .. } = self;
        let (slots, records) = (step.slots(), logits.len());
        let mut totals = vec![0.0; records * (width - 1)];
        let mut parts = totals.chunks_mut((TASK_RECORDS * (width - 1)).max(1));
        let parts = logits.chunks_mut(TASK_RECORDS).enumerate().map(|(number, logits)| {
            let (first, totals) = (number * TASK_RECORDS, parts.next().unwrap_or_default());
            Forward { model: self, slots, first, logits, totals }
        });
        table.pool().for_each(parts, |part| table.simd().run(part));

        let scale = 1.0 / records as f32;
        let term = |((prediction, &label), &weight): ((&f32, &f32), &f32)| {
            let slope = (prediction - label) * scale * damping;
            let (embed, factor) = (slope * weight, slope * damping);
            RecordTerm { show: 1.0, click: label.into(), embed, factor, weight }
        };
        let terms: Vec<_> = logits.iter().zip(labels).zip(weights).map(term).collect();
        let slopes: Vec<_> = terms.iter().map(|term| term.embed).collect();
        let most = table.largest_magnitude(&slopes) * self.largest_multiple(slots) * step.scale();
        if most.is_nan() || most > GRADIENT_BOUND {
            return Ok(false);
        }
        step.push(|slot, sums| {
            let (rows, terms, totals) = (&slots[slot], &terms[..], &totals[..]);
            table.simd().run(Backward { model: self, slot, rows, terms, totals, sums });
        })?;
        Ok(true)
    }

    /// No occurrence has a gradient beyond this many times its record's.
    fn largest_multiple(self, slots: &[SlotRows]) -> f32 {
        let largest = |values: &[f32]| self.table.largest_magnitude(values);
        let (mut weight, mut all_vectors, mean) = (1f32, 0.0, largest(self.means));
        for slot in slots {
            let bags = slot.bags();
            let own_weight = bags.weights.map_or(1.0, largest);
            weight = weight.max(own_weight);
            if self.width > 1 {
                let lengths = bags.offsets.unwrap_or_default().windows(2).map(|it| it[1] - it[0]);
                let pooled =
                    lengths.max().unwrap_or(1) as f32 * own_weight * largest(slot.pulled());
                all_vectors += pooled + mean;
            }
        }
        // Twice, to allow for rounding.
        2.0 * weight * (1.0 + self.damping * (1.0 + largest(self.inner_pairs)) * all_vectors)
    }
}

/// Fills `pooled` as a pull of the batch's first records would.
pub fn pool_first_records(slots: &[SlotRows], width: usize, pooled: &mut [f32]) {
    for (number, slot) in slots.iter().enumerate() {
        Cells::new(slot, width).specialized(|cells| {
            let width = cells.width;
            for (record, rows) in pooled.chunks_exact_mut(slots.len() * width).enumerate() {
                let sums = &mut rows[number * width..][..width];
                let row = |place: usize| &cells.pulled[place * width..][..width];
                if cells.are_single() {
                    sums.copy_from_slice(row(cells.bags.rows[record] as usize));
                    continue;
                }
                sums.fill(0.0);
                cells.for_each_key(record, |place, weight| {
                    sums.iter_mut().zip(row(place)).for_each(|(sum, value)| *sum += weight * value);
                });
            }
        });
    }
}

/// One slot's cells.
#[derive(Clone, Copy)]
struct Cells<'a> {
    bags: Bags<'a>,
    pulled: &'a [f32],
    width: usize,
}

impl<'a> Cells<'a> {
    #[inline(always)]
    fn new(slot: &'a SlotRows, width: usize) -> Self {
        Self { bags: slot.bags(), pulled: slot.pulled(), width }
    }

    /// Calls `body` with itself. The usual cases get a copy of that, in which the width and the
    /// kind of bags are constant.
    #[inline(always)]
    fn specialized(self, mut body: impl FnMut(Self)) {
        let bags = Bags::singles(self.bags.rows);
        match (self.width, self.are_single()) {
            (1, true) => body(Self { bags, width: 1, ..self }),
            (9, true) => body(Self { bags, width: 9, ..self }),
            _ => body(self),
        }
    }

    #[inline(always)]
    fn are_single(self) -> bool {
        self.bags.offsets.is_none() && self.bags.weights.is_none()
    }

    /// Calls `visit` with the place and the weight of each of a record's keys.
    #[inline(always)]
    fn for_each_key(self, record: usize, mut visit: impl FnMut(usize, f32)) {
        let bags = self.bags;
        for position in bags.start(record)..bags.start(record + 1) {
            visit(bags.rows[position] as usize, bags.weights.map_or(1.0, |all| all[position]));
        }
    }

    /// The copies have been made by any thread, so many are in no cache of this one.
    #[inline(always)]
    fn prefetch(self, record: usize) {
        if self.are_single()
            && let Some(&place) = self.bags.rows.get(record)
        {
            let row = self.pulled.as_ptr().wrapping_add(place as usize * self.width);
            prefetch_span(Intent::Read, row, 4 * self.width);
        }
    }

    #[inline(always)]
    fn vector<V: Lanes>(self, record: usize, span: Range<usize>) -> V {
        self.pooled(record, span.start + 1..span.end + 1)
    }

    #[inline(always)]
    fn pooled<V: Lanes>(self, record: usize, columns: Range<usize>) -> V {
        let (pulled, width) = (self.pulled, self.width);
        if self.are_single() {
            return V::load(&pulled[self.bags.rows[record] as usize * width..][..width][columns]);
        }
        let mut sum = V::splat(0.0);
        self.for_each_key(
            record,
            #[inline(always)]
            |place, weight| {
                let row = V::load(&pulled[place * width..][..width][columns.clone()]);
                sum = sum + V::splat(weight) * row;
            },
        );
        sum
    }
}

/// Scores the records from `first` on.
struct Forward<'a> {
    model: Fused<'a>,
    slots: &'a [SlotRows],
    first: usize,
    logits: &'a mut [f32],
    /// Zeros, which become the sum of each record's centred vectors.
    totals: &'a mut [f32],
}

impl Kernel for Forward<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { model, slots, first, logits, totals } = self;
        let Fused { means, inner_pairs, width, damping, .. } = model;
        let records = first..first + logits.len();
        let mut linear = [0.0; TASK_RECORDS];
        let mut products = [V::splat(0.0); TASK_RECORDS];
        // Even without vectors there is one span, along with which embed_w is added up.
        for start in (0..(width - 1).max(1)).step_by(V::COUNT) {
            for (slot, mean) in slots.iter().zip(means.chunks_exact(width)) {
                Cells::new(slot, width).specialized(
                    #[inline(always)]
                    |cells| {
                        let dim = cells.width - 1;
                        let start = if dim <= V::COUNT { 0 } else { start };
                        let span = start..dim.min(start + V::COUNT);
                        let mean = V::load(&mean[1..][span.clone()]);
                        let sums = linear.iter_mut().zip(&mut products);
                        for (at, (record, (linear, product))) in
                            records.clone().zip(sums).enumerate()
                        {
                            if start == 0 {
                                *linear += cells.pooled::<f32>(record, 0..1);
                            }
                            if dim > 0 {
                                cells.prefetch(record + BURST);
                                let vector = cells.vector::<V>(record, span.clone()) - mean;
                                let total = &mut totals[at * dim..][..dim][span.clone()];
                                *product = *product + V::load(total) * vector;
                                (V::load(total) + vector).store(total);
                            }
                        }
                    },
                );
            }
        }
        let lists = slots.iter().zip(means.chunks_exact(width)).zip(inner_pairs);
        let lists: Vec<_> = lists.filter(|(_, factor)| **factor != 0.0).collect();
        for (((record, logit), linear), products) in records.zip(logits).zip(linear).zip(&products)
        {
            let mut products = if width > 1 { products.sum() } else { 0.0 };
            for &((slot, mean), factor) in &lists {
                let mut squares = V::splat(0.0);
                V::for_spans(
                    width - 1,
                    #[inline(always)]
                    |span| {
                        let vector = Cells::new(slot, width).vector::<V>(record, span.clone())
                            - V::load(&mean[1..][span]);
                        squares = squares + vector * vector;
                    },
                );
                products += factor * (squares.sum() / 2.0);
            }
            *logit = prediction(*logit, linear, products, damping);
        }
    }
}

/// Adds up one slot's gradients, shows and clicks.
struct Backward<'a> {
    model: Fused<'a>,
    slot: usize,
    rows: &'a SlotRows,
    terms: &'a [RecordTerm],
    totals: &'a [f32],
    sums: RowSums<'a>,
}

impl Kernel for Backward<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(mut self) {
        Cells::new(self.rows, self.model.width).specialized(
            #[inline(always)]
            |cells| self.add_up::<V>(cells),
        );
    }
}

impl Backward<'_> {
    #[inline(always)]
    fn add_up<V: Lanes>(&mut self, cells: Cells<'_>) {
        let Self { model, slot, terms, totals, .. } = *self;
        let (sums, vectors) = (&mut *self.sums.sums, &mut *self.sums.vectors);
        let dim = cells.width - 1;
        let mean = &model.means[slot * cells.width + 1..][..dim];
        let inner = model.inner_pairs.get(slot).copied().unwrap_or(0.0);
        for (record, term) in terms.iter().enumerate() {
            cells.for_each_key(
                record,
                #[inline(always)]
                |place, weight| {
                    let sum = &mut sums[place];
                    (sum.show, sum.click) = (sum.show + term.show, sum.click + term.click);
                    sum.embed += weight * term.embed;
                },
            );
            V::for_spans(
                dim,
                #[inline(always)]
                |span| {
                    let own =
                        cells.vector::<V>(record, span.clone()) - V::load(&mean[span.clone()]);
                    let others = V::load(&totals[record * dim..][..dim][span.clone()]) - own;
                    let mut gradient = V::splat(term.factor) * others;
                    if inner != 0.0 {
                        gradient = gradient + V::splat(term.factor * inner) * own;
                    }
                    let gradient = gradient * V::splat(term.weight);
                    cells.for_each_key(
                        record,
                        #[inline(always)]
                        |place, weight| {
                            let sum = &mut vectors[place * dim..][..dim][span.clone()];
                            (V::load(sum) + V::splat(weight) * gradient).store(sum);
                        },
                    );
                },
            );
        }
    }
}
