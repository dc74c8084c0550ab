//! A row as a checkpoint stores it: the table's own record, with the vectors' weights in its dtype.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::storage::StoredColumn;
use crate::table::{Dtype, RecordFormat};

/// The format of one row group of a checkpoint.
#[derive(Clone)]
pub struct CheckpointFormat {
    /// Of the same records in memory, where every weight is a float32.
    pub in_memory: RecordFormat,
    dtype: Dtype,
}

impl CheckpointFormat {
    pub fn new(in_memory: &RecordFormat, dtype: Dtype) -> Self {
        let dtype = if in_memory.has_vector { dtype } else { Dtype::Float32 };
        Self { in_memory: in_memory.clone(), dtype }
    }

    /// Records have no padding, so at an odd float16 width this is no multiple of 4.
    pub fn record_bytes(&self) -> usize {
        let width: usize = self.in_memory.parts[1..].iter().map(|part| part.weights.len()).sum();
        4 * (self.in_memory.words - width) + self.dtype.bytes() * width
    }

    pub fn encode<'a>(&self, words: &'a [f32]) -> Cow<'a, [u8]> {
        if self.dtype == Dtype::Float32 {
            return Cow::Borrowed(bytemuck::cast_slice(words));
        }
        let records = words.chunks_exact(self.in_memory.words);
        let mut bytes = Vec::with_capacity(records.len() * self.record_bytes());
        let mut halves = vec![f16::ZERO; self.in_memory.words];
        let runs = self.runs();
        for record in records {
            for (run, is_half) in &runs {
                let floats = &record[run.clone()];
                bytes.extend_from_slice(if *is_half {
                    let halves = &mut halves[..run.len()];
                    halves.convert_from_f32_slice(floats);
                    bytemuck::cast_slice(halves.reinterpret_cast())
                } else {
                    bytemuck::cast_slice(floats)
                });
            }
        }
        Cow::Owned(bytes)
    }

    /// `bytes` must be whole records, and begin at a multiple of 4.
    pub fn decode<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [f32]> {
        if self.dtype == Dtype::Float32 {
            return Cow::Borrowed(bytemuck::cast_slice(bytes));
        }
        let stored = bytes.chunks_exact(self.record_bytes());
        let mut words = vec![0.0; stored.len() * self.in_memory.words];
        let mut halves = vec![f16::ZERO; self.in_memory.words];
        let runs = self.runs();
        for (mut stored, record) in stored.zip(words.chunks_exact_mut(self.in_memory.words)) {
            for (run, is_half) in &runs {
                let floats = &mut record[run.clone()];
                if *is_half {
                    let halves = &mut halves[..run.len()];
                    take(&mut stored, bytemuck::cast_slice_mut(halves.reinterpret_cast_mut()));
                    halves.convert_to_f32_slice(floats);
                } else {
                    take(&mut stored, bytemuck::cast_slice_mut(floats));
                }
            }
        }
        Cow::Owned(words)
    }

    /// The words of a record in order, and whether each run of them is stored as float16.
    fn runs(&self) -> Vec<(Range<usize>, bool)> {
        let [embed, vectors @ ..] = &self.in_memory.parts;
        let vectors = vectors
            .iter()
            .flat_map(|part| [(part.weights.clone(), true), (part.state.clone(), false)]);
        let runs = std::iter::once((0..embed.state.end, false)).chain(vectors);
        runs.filter(|(run, _)| !run.is_empty()).collect()
    }

    fn columns(&self) -> Vec<StoredColumn> {
        let mut columns = self.in_memory.columns();
        for column in &mut columns {
            if RecordFormat::PART_NAMES[1..].iter().any(|[weights, _]| column.name == *weights) {
                column.dtype = self.dtype.name().into();
            }
        }
        columns
    }
}

/// Fills `to` from the front of `bytes`.
fn take(bytes: &mut &[u8], to: &mut [u8]) {
    let (front, rest) = bytes.split_at(to.len());
    to.copy_from_slice(front);
    *bytes = rest;
}

pub(super) fn checkpoint_formats(
    in_memory: &[RecordFormat],
    dtype: Dtype,
) -> Vec<CheckpointFormat> {
    in_memory.iter().map(|format| CheckpointFormat::new(format, dtype)).collect()
}

/// As a manifest has them.
pub(super) fn row_groups(formats: &[CheckpointFormat]) -> BTreeMap<String, Vec<StoredColumn>> {
    formats.iter().map(|format| (format.in_memory.group().into(), format.columns())).collect()
}
