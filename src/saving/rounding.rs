//! Float32 weights on their way into a float16 table.

use std::collections::BTreeMap;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::checkpoint_reader::CheckpointReader;
use super::manifest::StoredTable;
use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::ExportDtype;
use crate::table::{Dtype, ExclusiveTable, Head, RecordBlock, RecordHeader, Table};

/// Rounds each weight to the nearest float16, and returns whether that changed any. The error is a
/// weight that is too large.
pub(super) fn round_to_float16(weights: &mut [f32]) -> Result<bool, f32> {
    let mut is_changed = false;
    for weights in weights.chunks_mut(64) {
        let mut halves = [f16::ZERO; 64];
        let mut rounded = [0.0; 64];
        let (halves, rounded) = (&mut halves[..weights.len()], &mut rounded[..weights.len()]);
        halves.convert_from_f32_slice(weights);
        if let Some(at) = halves.iter().position(|half| half.is_infinite()) {
            return Err(weights[at]);
        }
        halves.convert_to_f32_slice(rounded);
        is_changed |= weights != rounded;
        weights.copy_from_slice(rounded);
    }
    Ok(is_changed)
}

/// Fits the rows of a float32 checkpoint to a float16 table. It passes any others on as they are.
pub(super) struct Rounder<'a> {
    stored: StoredTable<'a>,
    is_needed: bool,
    /// If servers have unrounded rows: the delta score with which a row gets into the next delta.
    due_score: Option<f32>,
    words: Vec<f32>,
    /// The keys whose latest row so far has a weight that is too large, and that weight. A later
    /// layer may yet replace or remove the row.
    too_large: BTreeMap<u64, f32>,
}

impl<'a> Rounder<'a> {
    pub fn new(reader: &CheckpointReader<'a>, target: &Table) -> Self {
        let config = target.config();
        let exports = reader.stored.entry.exports.as_ref();
        let serves_unrounded = exports.is_some_and(|all| all.dtype() != ExportDtype::Float16);
        Self {
            stored: reader.stored,
            is_needed: reader.dtype == Dtype::Float32 && config.dtype == Dtype::Float16,
            due_score: serves_unrounded.then_some(config.ageing.delta_threshold),
            words: Vec::new(),
            too_large: BTreeMap::new(),
        }
    }

    /// After the last block, call [`Self::check_none_is_too_large`].
    pub fn round<'b>(&'b mut self, block: RecordBlock<'b>) -> Result<RecordBlock<'b>> {
        if !self.is_needed {
            return Ok(block);
        }
        self.words.clear();
        self.words.try_reserve(block.words.len())?;
        self.words.extend_from_slice(block.words);
        for record in self.words.chunks_exact_mut(block.format.words) {
            let mut header = RecordHeader::of(record);
            self.too_large.remove(&header.key);
            let mut is_changed = false;
            for part in &block.format.parts[1..] {
                let weights = &mut record[part.weights.clone()];
                is_changed |= round_to_float16(weights).unwrap_or_else(|weight| {
                    self.too_large.insert(header.key, weight);
                    weights.fill(0.0);
                    true
                });
            }
            if let Some(score) = self.due_score
                && is_changed
                && header.flags & Head::SERVED != 0
            {
                header.flags |= Head::PENDING | Head::DUE;
                header.delta_score = header.delta_score.max(score);
                header.store(record);
            }
        }
        Ok(RecordBlock { words: &self.words, ..block })
    }

    /// `filled` has had all the layers.
    pub fn check_none_is_too_large(
        &self,
        filled: &ExclusiveTable<'_>,
        cancel: &Cancel,
    ) -> Result<()> {
        if self.too_large.is_empty() {
            return Ok(());
        }
        let is_too_large = |header: &RecordHeader| self.too_large.contains_key(&header.key);
        filled.scan(0, cancel, is_too_large, |block| {
            let Some(record) = block.records().next() else { return Ok(()) };
            let key = RecordHeader::of(record).key;
            Err(self.stored.refuse(format!(
                "key {key} has the weight {}, which is too large for float16; load it into a \
                 float32 table",
                self.too_large[&key]
            )))
        })
    }
}
