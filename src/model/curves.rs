//! A piecewise-linear term of the logit for each dense float, and the fences of their linear terms.
//!
//! A curve has two parts. The smooth one moves several knots at a time, which little data is enough
//! for. A spike belongs to one knot, and stays 0 until the errors there are beyond chance.

use bytemuck::{Pod, Zeroable};

use super::sketch::LARGEST_VALUE;
use crate::error::{Error, Result, require};
use crate::simd::{Kernel, Lanes, Simd};

pub const KNOTS: usize = 33;
/// The smooth part has a weight at every so many knots.
pub const STRIDE: usize = 4;
pub const SMOOTH_RATE: f64 = 0.05;
pub const SPIKE_RATE: f64 = 0.7;
/// The standard deviations by which a knot's summed errors must exceed 0.
pub const SIGNIFICANCE: f64 = 2.5;
/// All curves take a step at once, so with more than this many the rates are scaled down.
pub const USUAL_CURVES: usize = 16;

const SEGMENTS: usize = KNOTS - 1;
/// Records that are located together. Each sum waits for its last term, so several go at once.
const BLOCK: usize = 16 * CHAINS;
const CHAINS: usize = 4;

/// What a curve has learned at one knot. Its height there is the sum of the first two.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Knot {
    smooth: f64,
    spike: f64,
    /// AdaGrad's, at every [`STRIDE`]th knot.
    smooth_g2sum: f64,
    /// FTRL's.
    spike_z: f64,
    spike_g2sum: f64,
}

/// The stretch between two knots.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    start: f32,
    /// One over its length, or 0.
    scale: f32,
}

/// All are empty in a model that only standardizes.
#[derive(Clone, Default)]
pub struct Curves {
    /// For each dense float.
    pub fences: Vec<[f32; 2]>,
    /// The dense floats that have a curve.
    pub columns: Vec<u32>,
    pub knots: Vec<[f32; KNOTS]>,
    pub learned: Vec<Knot>,
}

/// Where each record lies on each curve, curve by curve: 2.5 is halfway from knot 2 to knot 3.
pub struct Positions {
    values: Vec<f32>,
    records: usize,
}

impl Curves {
    pub fn new(fences: &[f32], columns: &[u32], knots: &[f32], learned: &[f64]) -> Result<Self> {
        fn rows<A: Pod, B: Pod>(values: &[A]) -> Result<Vec<B>> {
            let rows = bytemuck::try_cast_slice(values).map(<[B]>::to_vec);
            rows.map_err(|_| Error::Argument("the curves' tensors have the wrong shapes".into()))
        }
        let (fences, learned) = (rows(fences)?, rows(learned)?);
        let (knots, rest) = knots.as_chunks();
        let curves = Self { fences, columns: columns.to_vec(), knots: knots.to_vec(), learned };
        require!(
            knots.len() == columns.len()
                && rest.is_empty()
                && curves.learned.len() == columns.len() * KNOTS
                && columns.iter().all(|&column| (column as usize) < curves.fences.len()),
            "each curve needs a dense float, and {KNOTS} knots"
        );
        Ok(curves)
    }

    pub fn segments(&self) -> Vec<[Segment; SEGMENTS]> {
        let segment = |start: f32, end: f32| {
            let scale = if end > start { (1.0 / (end - start)).min(f32::MAX) } else { 0.0 };
            Segment { start, scale }
        };
        let of_curve =
            |knots: &[f32; KNOTS]| std::array::from_fn(|at| segment(knots[at], knots[at + 1]));
        self.knots.iter().map(of_curve).collect()
    }

    /// Multiplies both rates.
    pub fn damping(&self) -> f64 {
        USUAL_CURVES as f64 / self.columns.len().max(USUAL_CURVES) as f64
    }

    /// Locates the records' dense floats on the curves, and then cuts them off at the fences.
    pub fn read(&self, values: &mut [f32], records: usize, simd: Simd) -> Result<Positions> {
        let mut positions = Positions { values: Vec::new(), records };
        if self.fences.is_empty() || records == 0 {
            return Ok(positions);
        }
        require!(
            values.len() == records * self.fences.len(),
            "the model was trained on {} dense values a record, but this batch has {}",
            self.fences.len(),
            values.len() / records
        );
        positions.values.resize(self.columns.len() * records, 0.0);
        simd.run(Read { curves: self, values, positions: &mut positions });
        Ok(positions)
    }

    pub fn add_to(&self, logits: &mut [f32], positions: &Positions) {
        for (knots, positions) in self.learned.chunks_exact(KNOTS).zip(positions.by_curve()) {
            let height = |at: usize| (knots[at].smooth + knots[at].spike) as f32;
            let lines: [_; SEGMENTS] =
                std::array::from_fn(|at| (height(at), height(at + 1) - height(at)));
            for (logit, &position) in logits.iter_mut().zip(positions) {
                let (segment, fraction) = split(position);
                *logit += lines[segment].0 + fraction * lines[segment].1;
            }
        }
    }

    /// Takes one step, from [`Positions::gradient_sums`].
    pub fn learn(&mut self, sums: &[f64]) {
        let (smooth_rate, spike_rate) = (SMOOTH_RATE * self.damping(), SPIKE_RATE * self.damping());
        for (knots, sums) in self.learned.chunks_exact_mut(KNOTS).zip(sums.chunks_exact(KNOTS)) {
            for middle in (0..KNOTS).step_by(STRIDE) {
                let near = middle.saturating_sub(STRIDE - 1)..KNOTS.min(middle + STRIDE);
                let share = |at: usize| 1.0 - at.abs_diff(middle) as f64 / STRIDE as f64;
                let gradient: f64 = near.clone().map(|at| share(at) * sums[at]).sum();
                knots[middle].smooth_g2sum += gradient * gradient;
                let step = smooth_rate * gradient / (1.0 + knots[middle].smooth_g2sum.sqrt());
                near.for_each(|at| knots[at].smooth -= share(at) * step);
            }
            for (knot, &gradient) in knots.iter_mut().zip(sums).filter(|(_, sum)| **sum != 0.0) {
                let before = knot.spike_g2sum.sqrt();
                knot.spike_g2sum += gradient * gradient;
                let root = knot.spike_g2sum.sqrt();
                knot.spike_z += gradient - (root - before) / spike_rate * knot.spike;
                let chance = SIGNIFICANCE * (1.0 + knot.spike_g2sum).sqrt();
                let within = knot.spike_z.max(-chance).min(chance);
                knot.spike = (within - knot.spike_z) * spike_rate / (1.0 + root);
            }
        }
    }
}

impl Positions {
    /// The loss's slope in the height of each knot, given its slope in each record's logit.
    pub fn gradient_sums(&self, errors: &[f32]) -> impl Iterator<Item = f64> {
        self.by_curve().flat_map(move |positions| {
            // Each segment's errors, and the part of them that goes to its end.
            let mut sums = [[0f32; 2]; SEGMENTS];
            for (&position, error) in positions.iter().zip(errors) {
                let (segment, fraction) = split(position);
                let [all, upper] = sums[segment];
                sums[segment] = [all + error, upper + error * fraction];
            }
            (0..KNOTS).map(move |at| {
                let from_above = sums.get(at).map_or(0.0, |[all, upper]| all - upper);
                f64::from(from_above + at.checked_sub(1).map_or(0.0, |below| sums[below][1]))
            })
        })
    }

    fn by_curve(&self) -> impl Iterator<Item = &[f32]> {
        self.values.chunks_exact(self.records.max(1))
    }
}

/// The segment of a position, and how far along that it is.
#[inline(always)]
fn split(position: f32) -> (usize, f32) {
    // This sum has no bits for a fraction, so its last bits are the nearest whole number. A cast
    // would saturate, which takes several times the instructions.
    const ROUNDER: f32 = (3 << 22) as f32;
    let rounded = (Lanes::min(position, SEGMENTS as f32 - 0.5) - 0.5) + ROUNDER;
    (rounded.to_bits() as usize % SEGMENTS, position - (rounded - ROUNDER))
}

struct Read<'a> {
    curves: &'a Curves,
    values: &'a mut [f32],
    positions: &'a mut Positions,
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { curves, values, positions } = self;
        let (width, records) = (curves.fences.len(), positions.records);
        let segments = curves.segments();
        // The fences of a whole block, so that a loop over it need not know of records.
        let fences = curves.fences.iter().cycle().take(BLOCK.min(records) * width);
        let (lows, highs): (Vec<_>, Vec<_>) = fences.map(|it| (it[0], it[1])).unzip();
        for (curve, &column) in curves.columns.iter().enumerate() {
            let cells = positions.values[curve * records..][..records].iter_mut();
            for (cell, row) in cells.zip(values.chunks_exact(width)) {
                *cell = row[column as usize];
            }
        }
        for (cells, segments) in positions.values.chunks_exact_mut(records).zip(&segments) {
            let (blocks, rest) = cells.as_chunks_mut();
            for block in blocks {
                locate::<V>(block, segments);
            }
            if !rest.is_empty() {
                let mut block = [0.0; BLOCK];
                block[..rest.len()].copy_from_slice(rest);
                locate::<V>(&mut block, segments);
                rest.copy_from_slice(&block[..rest.len()]);
            }
        }
        for block in values.chunks_mut(lows.len()) {
            for ((value, &low), &high) in block.iter_mut().zip(&lows).zip(&highs) {
                *value = Lanes::min(Lanes::max(*value, low), high);
            }
        }
    }
}

/// Replaces each value by the sum of how much of each segment it has passed.
#[inline(always)]
fn locate<V: Lanes>(block: &mut [f32; BLOCK], segments: &[Segment; SEGMENTS]) {
    let mut values = [V::splat(0.0); CHAINS];
    let mut positions = values;
    for (value, cells) in values.iter_mut().zip(block.chunks_exact(16)) {
        *value = V::load(cells).max(V::splat(-LARGEST_VALUE)).min(V::splat(LARGEST_VALUE));
    }
    for segment in segments {
        for (position, &value) in positions.iter_mut().zip(&values) {
            let passed = (value - V::splat(segment.start)) * V::splat(segment.scale);
            *position = *position + passed.max(V::splat(0.0)).min(V::splat(1.0));
        }
    }
    for (position, cells) in positions.into_iter().zip(block.chunks_exact_mut(16)) {
        position.store(cells);
    }
}
