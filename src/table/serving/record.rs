//! A row as an export stores it, and as a serving table keeps it.
//!
//! ```text
//! record:  key  show  click  slot  embed_w  [scale]  vector
//! row:          show  click        embed_w  [scale]  vector, padded to 4 bytes
//! ```
//!
//! Only an int8 vector has a scale. The counts are float64, and float32 beside int8.

use half::f16;
use half::slice::HalfFloatSliceExt;
use xxhash_rust::xxh3::xxh3_128;

use crate::error::{Error, Result};
use crate::simd::Lanes;
use crate::storage::{ExportDtype, StoredColumn};
use crate::table::{PULLED_SCALARS, RecordBlock, RecordFormat, RecordHeader};

const KEY_BYTES: usize = size_of::<u64>();
const WORD: usize = size_of::<f32>();

/// The int8 of a row's largest weight.
const INT8_PEAK: f32 = i8::MAX as f32;

/// The format of one row group of an export. Both widths are 0 for the keys without a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExportFormat {
    pub dtype: ExportDtype,
    pub embedx_dim: usize,
    pub expand_dim: usize,
}

impl ExportFormat {
    /// That of the same keys as a table's own records.
    pub fn of(format: &RecordFormat, dtype: ExportDtype) -> Self {
        let [_, embedx_dim, expand_dim] = format.parts.each_ref().map(|part| part.weights.len());
        Self { dtype, embedx_dim, expand_dim }
    }

    pub fn without_vector(self) -> Self {
        Self { embedx_dim: 0, expand_dim: 0, ..self }
    }

    /// Those of a table whose vectors have this format: without a vector and, if it has any width,
    /// with one.
    pub fn row_groups(self) -> impl Iterator<Item = Self> {
        std::iter::once(self.without_vector()).chain(self.has_vector().then_some(self))
    }

    #[inline(always)]
    pub fn width(self) -> usize {
        self.embedx_dim + self.expand_dim
    }

    pub fn has_vector(self) -> bool {
        self.width() > 0
    }

    /// The name of its row group.
    pub fn group(self) -> &'static str {
        if self.has_vector() { "vectors" } else { "scalars" }
    }

    pub fn columns(self) -> Vec<StoredColumn> {
        let count = if self.dtype == ExportDtype::Int8 { "float32" } else { "float64" };
        let mut columns = vec![
            StoredColumn::new("key", "uint64", 1),
            StoredColumn::new("show", count, 1),
            StoredColumn::new("click", count, 1),
            StoredColumn::new("slot", "uint32", 1),
            StoredColumn::new("embed_w", "float32", 1),
            StoredColumn::new("scale", "float32", self.has_scale().into()),
            StoredColumn::new("embedx", self.dtype.name(), self.embedx_dim),
            StoredColumn::new("expand", self.dtype.name(), self.expand_dim),
        ];
        columns.retain(|column| column.width > 0);
        columns
    }

    pub fn record_bytes(self) -> usize {
        KEY_BYTES + WORD + self.row_bytes()
    }

    #[inline]
    pub fn key_of(record: &[u8]) -> u64 {
        bytemuck::pod_read_unaligned(&record[..KEY_BYTES])
    }

    /// The records of a table's rows, and the sum of their digests.
    pub fn encode(self, block: RecordBlock<'_>) -> Result<(Vec<u8>, u128)> {
        let mut bytes = Vec::with_capacity(block.records().len() * self.record_bytes());
        let [_, embedx, expand] = &block.format.parts;
        let mut joined = Vec::new();
        let mut halves = vec![f16::ZERO; self.width()];
        for record in block.records() {
            let RecordHeader { key, show, click, slot, embed_w, .. } = RecordHeader::of(record);
            bytes.extend_from_slice(&key.to_le_bytes());
            if self.dtype == ExportDtype::Int8 {
                bytes.extend_from_slice(bytemuck::cast_slice(&[show as f32, click as f32]));
            } else {
                bytes.extend_from_slice(bytemuck::cast_slice(&[show, click]));
            }
            bytes.extend_from_slice(bytemuck::cast_slice(&[slot, embed_w.to_bits()]));
            let mut vector = &record[embedx.weights.clone()];
            if self.expand_dim > 0 {
                joined.clear();
                joined.extend_from_slice(vector);
                joined.extend_from_slice(&record[expand.weights.clone()]);
                vector = &joined;
            }
            if self.has_vector() && !self.append_vector(vector, &mut halves, &mut bytes) {
                return Err(Error::Data(format!(
                    "key {key} has a weight too large for {}; export as float32",
                    self.dtype.name()
                )));
            }
        }
        // Not in that loop, where the hash would wait for the stores of its record.
        let digests = bytes.chunks_exact(self.record_bytes()).map(xxh3_128);
        let sum = digests.fold(0, u128::wrapping_add);
        Ok((bytes, sum))
    }

    /// Appends these records to `words` as those of a table with no optimizer state. Their counts
    /// have had that many `decays`.
    pub fn decode(self, records: &[u8], format: &RecordFormat, decays: u32, words: &mut Vec<f32>) {
        let mut row = vec![0.0; self.row_words()];
        for record in records.chunks_exact(self.record_bytes()) {
            self.copy_to_row(record, &mut row);
            let [show, click] = self.counts(&row);
            let slot = &record[KEY_BYTES + WORD * self.count_words()..][..WORD];
            let header = RecordHeader {
                key: Self::key_of(record),
                show,
                click,
                slot: bytemuck::pod_read_unaligned(slot),
                embed_w: row[self.count_words()],
                decays,
                changed: 1,
                ..RecordHeader::default()
            };
            // With no state between them, the weights are the rest of the record.
            let weights = &mut format.append_zeroed(header, words)[format.parts[0].state.end..];
            if self.has_vector() {
                self.widen_vector::<f32>(&row, weights);
            }
        }
    }

    pub(super) fn row_words(self) -> usize {
        self.row_bytes().div_ceil(WORD)
    }

    #[inline]
    pub(super) fn copy_to_row(self, record: &[u8], row: &mut [f32]) {
        let (counts, from_slot) = record[KEY_BYTES..].split_at(WORD * self.count_words());
        let from_embed_w = &from_slot[WORD..];
        let (own_counts, rest) = bytemuck::cast_slice_mut(row).split_at_mut(counts.len());
        own_counts.copy_from_slice(counts);
        rest[..from_embed_w.len()].copy_from_slice(from_embed_w);
    }

    /// Multiplies the row's counts by each rate in turn, as a table that trains does.
    #[inline]
    pub(super) fn decay(self, row: &mut [f32], rates: &[f64]) {
        let counts = self.counts(row).map(|count| rates.iter().fold(count, |all, rate| all * rate));
        let own = &mut row[..self.count_words()];
        if self.dtype == ExportDtype::Int8 {
            own.copy_from_slice(&counts.map(|count| count as f32));
        } else {
            own.copy_from_slice(bytemuck::cast_slice(&counts));
        }
    }

    /// Show, click and embed_w.
    #[inline(always)]
    pub(super) fn scalars(self, row: &[f32]) -> [f32; PULLED_SCALARS] {
        let [show, click] = self.counts(row);
        [show as f32, click as f32, row[self.count_words()]]
    }

    /// Writes the vector of a row that has one. `out` must have its width.
    #[inline(always)]
    pub(super) fn widen_vector<V: Lanes>(self, row: &[f32], out: &mut [f32]) {
        let stored = &row[self.count_words() + 1..];
        match self.dtype {
            ExportDtype::Float32 => V::for_spans(
                out.len(),
                #[inline(always)]
                |span| V::load(&stored[span.clone()]).store(&mut out[span]),
            ),
            ExportDtype::Float16 => convert(bytemuck::cast_slice(stored), out, widen_half),
            ExportDtype::Int8 => {
                let scale = stored[0];
                convert(
                    bytemuck::cast_slice(&stored[1..]),
                    out,
                    #[inline(always)]
                    |steps: i8| f32::from(steps) * scale,
                );
            }
        }
    }

    /// Of show and click together.
    #[inline(always)]
    pub(super) fn count_words(self) -> usize {
        if self.dtype == ExportDtype::Int8 { 2 } else { 4 }
    }

    #[inline(always)]
    fn counts(self, row: &[f32]) -> [f64; 2] {
        if self.dtype == ExportDtype::Int8 {
            [row[0].into(), row[1].into()]
        } else {
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&row[..4]))
        }
    }

    fn has_scale(self) -> bool {
        self.dtype == ExportDtype::Int8 && self.has_vector()
    }

    fn row_bytes(self) -> usize {
        let scalars = self.count_words() + 1 + usize::from(self.has_scale());
        WORD * scalars + self.width() * self.dtype.bytes()
    }

    /// Returns false if a weight would be read back as infinite.
    #[inline]
    fn append_vector(self, vector: &[f32], halves: &mut [f16], bytes: &mut Vec<u8>) -> bool {
        match self.dtype {
            ExportDtype::Float32 => {
                bytes.extend_from_slice(bytemuck::cast_slice(vector));
                true
            }
            ExportDtype::Float16 => {
                halves.convert_from_f32_slice(vector);
                bytes.extend_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
                !halves.iter().any(|half| half.is_infinite())
            }
            ExportDtype::Int8 => {
                let largest = vector.iter().fold(0.0, |most: f32, weight| most.max(weight.abs()));
                let scale = largest / INT8_PEAK;
                bytes.extend_from_slice(&scale.to_le_bytes());
                let steps = |weight: f32| if scale > 0.0 { weight / scale } else { 0.0 };
                // A subnormal scale is too coarse to keep the quotient in range by itself.
                let rounded = |weight| steps(weight).round_ties_even().clamp(-INT8_PEAK, INT8_PEAK);
                bytes.extend(vector.iter().map(|&weight| (rounded(weight) as i8).cast_unsigned()));
                (scale * INT8_PEAK).is_finite()
            }
        }
    }
}

/// Fills `out` from the first of `values`, in runs of a fixed length, which the compiler vectorizes.
#[inline(always)]
fn convert<T: Copy>(values: &[T], out: &mut [f32], widen: impl Fn(T) -> f32) {
    const RUN: usize = 8;
    let (runs, rest) = values[..out.len()].as_chunks::<RUN>();
    let (out_runs, out_rest) = out.as_chunks_mut::<RUN>();
    for (out, &run) in out_runs.iter_mut().zip(runs) {
        let mut widened = [0.0; RUN];
        for lane in 0..RUN {
            widened[lane] = widen(run[lane]);
        }
        *out = widened;
    }
    for (out, &value) in out_rest.iter_mut().zip(rest) {
        *out = widen(value);
    }
}

/// A finite float16, with no branch and no arithmetic on subnormals, which is slow.
#[inline(always)]
fn widen_half(half: u16) -> f32 {
    const EXPONENT_BIAS: u32 = (127 - 15) << 23;
    const SMALLEST: f32 = 1.0 / (1 << 24) as f32;
    let magnitude = i32::from(half & 0x7fff);
    let normal = (magnitude.cast_unsigned() << 13) + EXPONENT_BIAS;
    let subnormal = (magnitude as f32 * SMALLEST).to_bits();
    let sign = u32::from(half & 0x8000) << 16;
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
}
