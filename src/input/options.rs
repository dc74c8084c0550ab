//! A reader's settings.

use super::formats::criteo::Criteo;
use super::{
    Bookmark, CellOptions, CsvOpener, DecodeOptions, Format, Schema, SchemaOptions, Slot, Transform,
};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::simd::Simd;

#[derive(Clone)]
pub struct ReadOptions {
    pub format: Format,
    /// Criteo's columns are known, so there an empty list means all of them.
    pub slots: Vec<Slot>,
    pub schema: SchemaOptions,
    pub drop_padding: bool,
    pub cells: CellOptions,
    /// In a [`Format::Pairs`], whether an undeclared slot is an error.
    pub has_all_slots: bool,
    pub csv: Option<CsvOpener>,
    pub skip_bad_lines: bool,
    /// The largest fraction of the lines so far that may be skipped.
    pub max_bad_share: f64,
    /// How much text a thread parses at once. With its records it should fit the L2 cache.
    pub chunk_bytes: usize,
    /// The most threads that parse at once.
    pub threads: usize,
    pub simd: Simd,
    pub decoding: DecodeOptions,
    pub transform: Option<Transform>,
    /// Where to resume. Bookmarks get a digest only if this is set.
    pub start: Option<Bookmark>,
    pub ranks: Ranks,
    /// Whether all ranks have the same inputs. If not, each reads all of its own.
    pub is_shared: bool,
}

impl ReadOptions {
    pub fn new(format: Format, slots: Vec<Slot>) -> Self {
        Self {
            format,
            slots,
            schema: SchemaOptions::default(),
            drop_padding: true,
            cells: CellOptions::default(),
            has_all_slots: false,
            csv: None,
            skip_bad_lines: false,
            max_bad_share: 1.0,
            chunk_bytes: 256 << 10,
            threads: usize::MAX,
            simd: Simd::fastest(),
            decoding: DecodeOptions::default(),
            transform: None,
            start: None,
            ranks: Ranks::default(),
            is_shared: true,
        }
    }

    pub fn schema(&self) -> Result<Schema> {
        let mut slots = match self.format {
            Format::Criteo if self.slots.is_empty() => Criteo::slots(),
            _ => self.slots.clone(),
        };
        if self.format == Format::Criteo {
            Criteo::mark_integers(&mut slots);
        }
        Schema::new(slots, self.schema.clone())
    }
}
