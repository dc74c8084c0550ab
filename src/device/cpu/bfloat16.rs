//! Pulls that write bfloat16, and pushes that read it. Rows and sums stay float32.

use std::ops::Range;

use super::PooledGradients;
use crate::device::{InputArray, OutputArray, Spacing};
use crate::error::Result;
use crate::simd::{Bfloat16, Narrow, Simd, Widen};
use crate::table::{Bags, Gradients, Table};

/// The sums that wait to be rounded. They stay in the L2 cache, and yet are enough rows for their
/// prefetches to get ahead.
const BLOCK: usize = 1 << 14;

/// Has `pool` write the bags' rows, on all threads, in tasks of about `size` bags.
pub fn write_rows(
    table: &Table,
    bags: Bags<'_>,
    columns: usize,
    size: usize,
    out: OutputArray<'_>,
    pool: impl Fn(Bags<'_>, &mut [f32]) + Sync,
) -> Result<()> {
    let OutputArray::HostBfloat16(out, Spacing { records, width, stride }) = out else {
        let tasks = out.on_host()?.chunks_mut(size * columns).zip((0..).step_by(size));
        table.pool().for_each(tasks, |(out, first)| {
            pool(bags.slice(first..first + out.len() / columns), out);
        });
        return Ok(());
    };
    if width == 0 {
        return Ok(());
    }
    let slots = width / columns;
    let size = size.div_ceil(slots);
    let block = (BLOCK / width).clamp(1, size);
    let tasks = out.chunks_mut(size * stride).zip((0..records).step_by(size));
    table.pool().for_each(tasks, |(out, first)| {
        let mut sums = vec![0.0; block * width];
        for (out, first) in out.chunks_mut(block * stride).zip((first..records).step_by(block)) {
            let count = out.len().div_ceil(stride).min(records - first);
            let sums = &mut sums[..count * width];
            pool(bags.slice(first * slots..(first + count) * slots), sums);
            for (sums, out) in sums.chunks(width).zip(out.chunks_mut(stride)) {
                table.simd().run(Narrow(sums, out));
            }
        }
    });
    Ok(())
}

/// A push's gradient, for the loops that go through it in order.
#[derive(Clone, Copy)]
pub enum HostGradient<'a> {
    Float32(&'a [f32]),
    Bfloat16(&'a [Bfloat16], Spacing, Simd),
}

impl<'a> HostGradient<'a> {
    pub fn new(gradient: InputArray<'a>, table: &Table) -> Result<Self> {
        match gradient {
            InputArray::HostBfloat16(values, spacing) => {
                Ok(Self::Bfloat16(values, spacing, table.simd()))
            }
            _ => gradient.on_host().map(Self::Float32),
        }
    }

    pub fn as_float32(self) -> Option<&'a [f32]> {
        if let Self::Float32(values) = self { Some(values) } else { None }
    }

    /// Some values, counted without the gaps. Bfloat16s are widened into `room`.
    #[inline(always)]
    pub fn read<'b>(self, positions: Range<usize>, room: &'b mut Vec<f32>) -> &'b [f32]
    where
        'a: 'b,
    {
        match self {
            Self::Float32(values) => &values[positions],
            Self::Bfloat16(values, spacing, simd) => {
                room.resize(positions.len(), 0.0);
                widen(values, spacing, simd, positions.start, room);
                room
            }
        }
    }

    /// Where the value at that position would be, and its size. It is only for a prefetch.
    #[inline(always)]
    pub fn address_of(self, position: usize) -> (*const u8, usize) {
        match self {
            Self::Float32(values) => (values.as_ptr().wrapping_add(position).cast(), 4),
            Self::Bfloat16(values, spacing, _) => {
                (values.as_ptr().wrapping_add(spacing.place_of(position)).cast(), 2)
            }
        }
    }
}

fn widen(values: &[Bfloat16], spacing: Spacing, simd: Simd, first: usize, mut out: &mut [f32]) {
    let (mut record, mut within) = (first / spacing.width, first % spacing.width);
    while !out.is_empty() {
        let (part, rest) = out.split_at_mut(out.len().min(spacing.width - within));
        simd.run(Widen(&values[record * spacing.stride + within..][..part.len()], part));
        (record, within, out) = (record + 1, 0, rest);
    }
}

/// The usual step, read in place.
#[derive(Clone, Copy)]
pub(super) struct PooledBfloat16<'a> {
    /// For the counts. Its own gradient is empty.
    pub pooled: PooledGradients<'a>,
    pub gradient: &'a [Bfloat16],
    pub gap: usize,
}

impl Gradients for PooledBfloat16<'_> {
    type Value = Bfloat16;

    #[inline(always)]
    fn values(&self, bag: u32, width: usize) -> &[Bfloat16] {
        let gaps = self.pooled.record_of(bag) * self.gap;
        let end = (bag as usize + 1) * self.pooled.columns + gaps;
        &self.gradient[end - width - 1..][..1 + width]
    }

    #[inline(always)]
    fn counts(&self, bag: u32) -> (f64, f64, u32) {
        self.pooled.counts(bag)
    }

    fn uncounted(&self) -> Option<impl Fn(u32) -> f32> {
        self.pooled.uncounted()
    }
}
