//! Reads files into the columnar [`Records`] of a pass. Nothing here knows of embedding tables.
//!
//! | Module | Job |
//! |---|---|
//! | `io` | Bytes to lines: pipe commands, decompression, text encodings |
//! | `formats` | Lines or Arrow batches to records. **A new format goes here** |
//! | `records` | The schema, the columns in memory, and their shuffles |
//! | `sharding` | Which rank parses what, and how records move between ranks |
//! | `reader` | Drives those four. Start at [`Reader::read`] |
//! | `cache` | Parsed records on disk, for shuffles and epochs |
//! | `request` | The records of one call to a server, from JSON or Arrow batches |
//! | `options` | The reader's settings |

mod cache;
mod formats;
mod io;
mod options;
mod reader;
mod records;
mod request;
mod sharding;

pub use cache::{Epoch, EpochOptions, Part, RecordCache};
pub use formats::Format;
pub use formats::arrays::{Array, SourceBatch, SourceColumn};
pub use formats::cells::CellOptions;
pub use formats::csv::{CsvFile, CsvOpener};
pub use formats::list_cells::measure_list;
pub use formats::pairs::{FieldIndices, Notation};
pub use io::compression::{Codec, Decompressor};
pub use io::file::{ByteStream, DecodeOptions};
pub use options::ReadOptions;
pub use reader::source::{BatchEnd, Input};
pub use reader::{PassSource, Reader};
pub use records::bookmark::Bookmark;
pub use records::chunk::MAX_VALUES;
pub use records::column::{Column, Shape};
pub use records::coverage::Coverage;
pub use records::donors::{Donors, Reservoirs};
pub use records::keys::KeySpace;
pub use records::order::{Grouping, Order};
pub use records::origins::{Location, Origins};
pub use records::rank_offset::RankRule;
pub use records::schema::{DataType, Place, Prefix, Schema, SchemaOptions, Slot};
pub use records::slot_data::{SlotData, Transform, Values};
pub use records::weight_scale::Exponents;
pub use records::{Records, Skipped};
pub use request::{Bags, JsonLayout, Request, RequestParser, predictions_json};
pub use sharding::redistribute::scatter;
