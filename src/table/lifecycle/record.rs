//! A row on its way to or from a file: a fixed header, and then floats in the order of `to_arrow`.
//! They are float32 whatever the table stores.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::Result;
use crate::storage::StoredColumn;
use crate::table::store::rows::{Rows, RowsMut, VectorAllocator};
use crate::table::{Head, Layout};

/// Records are handled as 4-byte words, so that their floats can be used in place.
pub const HEADER_WORDS: usize = size_of::<RecordHeader>() / 4;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RecordHeader {
    pub key: u64,
    pub show: f64,
    pub click: f64,
    pub slot: u32,
    pub delta_score: f32,
    /// The epoch of its latest change.
    pub changed: u32,
    /// How many of the table's decays the counts have had.
    pub decays: u32,
    /// The table's day at the latest push.
    pub day: u16,
    pub flags: u16,
    pub embed_w: f32,
}

impl RecordHeader {
    #[inline]
    pub fn of(record: &[f32]) -> Self {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&record[..HEADER_WORDS]))
    }

    #[inline]
    pub fn store(&self, record: &mut [f32]) {
        record[..HEADER_WORDS].copy_from_slice(bytemuck::cast_slice(std::slice::from_ref(self)));
    }

    /// Applies the decays that it has missed. One at a time, so that no bit depends on when.
    #[inline]
    pub fn with_decays(mut self, decays: &[f64]) -> Self {
        for rate in decays.get(self.decays as usize..).unwrap_or_default() {
            (self.show, self.click) = (self.show * rate, self.click * rate);
        }
        Self { decays: decays.len() as u32, ..self }
    }

    /// A row in memory has had every decay.
    #[inline]
    pub(in crate::table) fn of_head(key: u64, head: &Head, decays: &[f64]) -> Self {
        let Head { show, click, flags, day, changed, embed_w, delta_score, slot, .. } = *head;
        let decays = decays.len() as u32;
        Self { key, show, click, slot, delta_score, changed, decays, day, flags, embed_w }
    }

    #[inline]
    pub(in crate::table) fn store_in_head(self, head: &mut Head) {
        let Self { show, click, slot, delta_score, changed, day, embed_w, .. } = self;
        let flags = Head::EXISTS | head.flags & Head::HAS_VECTOR | self.flags & Head::EXPORT_FLAGS;
        *head = Head { show, click, flags, day, changed, embed_w, delta_score, slot, ..*head };
    }
}

/// Records that all have a vector, or all have none.
#[derive(Clone, Copy)]
pub struct RecordBlock<'a> {
    pub format: &'a RecordFormat,
    pub words: &'a [f32],
}

impl<'a> RecordBlock<'a> {
    pub fn records(self) -> std::slice::ChunksExact<'a, f32> {
        self.words.chunks_exact(self.format.words)
    }

    pub fn record(self, number: usize) -> &'a [f32] {
        &self.words[number * self.format.words..][..self.format.words]
    }
}

/// Where some weights and their optimizer state lie in a record.
#[derive(Clone, Debug, Default)]
pub struct WeightSpans {
    pub weights: Range<usize>,
    /// Per-weight state, and then shared state.
    pub state: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct RecordFormat {
    pub has_vector: bool,
    pub words: usize,
    /// Embed_w, embedx and expand.
    pub parts: [WeightSpans; 3],
    layout: Layout,
    /// The floats after the header, and where in the row each run of them is from.
    runs: Vec<(Piece, Range<usize>)>,
}

#[derive(Clone, Copy, Debug)]
enum Piece {
    HeadState,
    Weights,
    /// Its runs count the vector's words.
    VectorState,
}

impl RecordFormat {
    pub const PART_NAMES: [[&str; 2]; 3] =
        [["embed_w", "embed_state"], ["embedx", "embedx_state"], ["expand", "expand_state"]];

    pub fn new(layout: Layout, has_vector: bool) -> Self {
        let shared = layout.embed_state.shared;
        let end = layout.embed_state_len();
        let mut runs = vec![(Piece::HeadState, shared..end), (Piece::HeadState, 0..shared)];
        let mut words = HEADER_WORDS + end;
        let embed =
            WeightSpans { weights: HEADER_WORDS - 1..HEADER_WORDS, state: HEADER_WORDS..words };
        let [embedx, expand] = layout.parts().map(|part| {
            if !has_vector {
                return WeightSpans::default();
            }
            let start = words;
            let middle = words + part.weights.len();
            words = middle + part.state_len();
            let first = layout.weight_words();
            runs.extend([
                (Piece::Weights, part.weights),
                (Piece::VectorState, first + part.per_weight.start..first + part.per_weight.end),
                (Piece::HeadState, part.shared),
            ]);
            WeightSpans { weights: start..middle, state: middle..words }
        });
        runs.retain(|(_, run)| !run.is_empty());
        Self { has_vector, words, parts: [embed, embedx, expand], layout, runs }
    }

    /// With no optimizer state, which an export has no use for.
    pub(super) fn without_state(&self) -> Self {
        let mut words = HEADER_WORDS;
        let [mut embed, embedx, expand] = self.parts.clone();
        embed.state = words..words;
        let [embedx, expand] = [embedx, expand].map(|part| {
            let start = words;
            words += part.weights.len();
            WeightSpans { weights: start..words, state: words..words }
        });
        let runs = self.runs.iter().filter(|(piece, _)| matches!(piece, Piece::Weights));
        Self { words, parts: [embed, embedx, expand], runs: runs.cloned().collect(), ..*self }
    }

    /// The words of a row's vector that a record is made from.
    pub(super) fn vector_words(&self) -> usize {
        let has_state = self.runs.iter().any(|(piece, _)| matches!(piece, Piece::VectorState));
        if has_state { self.layout.vector_len() } else { self.layout.weight_words() }
    }

    /// The name of its row group.
    pub fn group(&self) -> &'static str {
        if self.has_vector { "vectors" } else { "scalars" }
    }

    pub fn columns(&self) -> Vec<StoredColumn> {
        let header = [
            ("key", "uint64"),
            ("show", "float64"),
            ("click", "float64"),
            ("slot", "uint32"),
            ("delta_score", "float32"),
            ("changed", "uint32"),
            ("decays", "uint32"),
            ("day", "uint16"),
            ("flags", "uint16"),
        ];
        let floats =
            Self::PART_NAMES.iter().zip(&self.parts).flat_map(|([weights, state], part)| {
                [(weights, part.weights.len()), (state, part.state.len())]
            });
        let floats = floats.map(|(name, width)| StoredColumn::new(name, "float32", width));
        let header = header.into_iter().map(|(name, dtype)| StoredColumn::new(name, dtype, 1));
        header.chain(floats).filter(|column| column.width > 0).collect()
    }

    /// Appends a record of zeros with this header, and returns it.
    pub fn append_zeroed<'a>(
        &self,
        header: RecordHeader,
        words: &'a mut Vec<f32>,
    ) -> &'a mut [f32] {
        let start = words.len();
        words.resize(start + self.words, 0.0);
        header.store(&mut words[start..]);
        &mut words[start..]
    }

    #[inline]
    pub(in crate::table) fn encode(
        &self,
        header: RecordHeader,
        rows: &Rows<'_>,
        row: u32,
        words: &mut Vec<f32>,
    ) {
        words.extend_from_slice(bytemuck::cast_slice(&[header]));
        let state = rows.state(row);
        let vector = rows.vector(row);
        for (piece, run) in &self.runs {
            match piece {
                // Too few for a call of `memcpy`.
                Piece::HeadState => state[run.clone()].iter().for_each(|&word| words.push(word)),
                Piece::Weights => self.layout.append_weights(vector, run.clone(), words),
                Piece::VectorState => words.extend_from_slice(&vector[run.clone()]),
            }
        }
    }

    /// Writes the record into a row of zeros.
    #[inline]
    pub(in crate::table) fn decode(
        &self,
        record: &[f32],
        decays: &[f64],
        rows: &mut RowsMut<'_>,
        row: u32,
        allocator: &mut VectorAllocator<'_>,
    ) -> Result<()> {
        if self.has_vector {
            rows.add_vector(row, allocator)?;
        }
        let row = rows.row_mut(row);
        RecordHeader::of(record).with_decays(decays).store_in_head(row.head);
        let mut floats = &record[HEADER_WORDS..];
        for (piece, run) in &self.runs {
            let (these, rest) = floats.split_at(run.len());
            match piece {
                Piece::HeadState => row.state[run.clone()].copy_from_slice(these),
                Piece::Weights => self.layout.set_weights(row.vector, run.clone(), these),
                Piece::VectorState => row.vector[run.clone()].copy_from_slice(these),
            }
            floats = rest;
        }
        Ok(())
    }
}
