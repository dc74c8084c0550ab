//! The parsers, one module per format. Each appends records to a [`Chunk`].
//!
//! To add a text format with one record per line:
//!
//! 1. Implement [`LineParser`] in a new module here. [`cells::SlotWriter`] converts a field to a
//!    label, a number or a key; `pairs` shows its use.
//! 2. Add a variant to [`Format`], and an arm to [`line_parsers`].
//! 3. Name it in `src/python/input/settings.rs` and in `python/boxps/_data/formats.py`.
//! 4. Say where its slots come from, in `python/boxps/_data/schema.py`. If its keys are integers
//!    that are not hashed, name it in `OF_KEYS` in `python/boxps/_data/formats.py` too.
//! 5. Give it a check in `tests/harness`, and call that from `tests/parsers.rs` and from a new
//!    target in `fuzz/`.
//!
//! A columnar format that pyarrow can read needs no parser here. Add it to
//! `python/boxps/_data/sources`, and map its name to [`Format::Table`] in step 3. Its batches arrive
//! in `columnar`.
//!
//! [`Chunk`]: super::records::chunk::Chunk

pub mod arrays;
pub mod cells;
pub mod columnar;
pub mod criteo;
pub mod csv;
mod labels;
pub mod line_parser;
pub mod list_cells;
mod multislot;
mod number;
pub mod pairs;

use std::sync::Arc;

use self::criteo::Criteo;
use self::line_parser::LineParser;
use self::multislot::MultiSlot;
use self::pairs::{Notation, Pairs};
use super::{ReadOptions, Schema};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    MultiSlot,
    Criteo,
    Pairs(Notation),
    /// Named columns: CSV, or Arrow batches.
    Table,
}

/// The format's parser. Criteo may have a second, for files without labels; a table has none.
pub fn line_parsers(
    schema: &Arc<Schema>,
    options: &ReadOptions,
) -> Result<Vec<Arc<dyn LineParser>>> {
    let &ReadOptions { format, drop_padding, ref cells, has_all_slots, simd, .. } = options;
    Ok(match format {
        Format::MultiSlot => vec![Arc::new(MultiSlot::new(schema, drop_padding, cells, simd))],
        Format::Criteo => {
            Criteo::variants(schema)?.into_iter().map(|parser| Arc::new(parser) as _).collect()
        }
        Format::Pairs(notation) => {
            vec![Arc::new(Pairs::new(notation, schema, cells, drop_padding, has_all_slots)?)]
        }
        Format::Table => Vec::new(),
    })
}
