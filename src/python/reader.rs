//! `Reader`: files, and how to read them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::callback::transform;
use crate::feed::{self, Bookmark, DataType, Format, Place, Prefix, ReadOptions, SchemaOptions};
use crate::pass::SharedReader;

/// Calling a hook costs so much that it is given more records at a time than fit a cache.
const HOOKED_CHUNK_BYTES: usize = 2 << 20;

/// The fields of `boxps.Slot`.
#[derive(FromPyObject)]
struct Slot {
    name: String,
    dtype: String,
    dense: Option<usize>,
    used: bool,
    key_space: Option<String>,
    weight: Option<String>,
}

impl From<Slot> for feed::Slot {
    fn from(Slot { name, dtype, dense, used, key_space, weight }: Slot) -> Self {
        let dtype = if dtype == "float32" { DataType::Float32 } else { DataType::Uint64 };
        Self { name, dtype, dense, used, key_space, weight }
    }
}

/// The fields of the package's `ReadSettings`.
#[derive(FromPyObject)]
pub struct Settings {
    format: String,
    slots: Vec<Slot>,
    drop_padding: bool,
    skip_bad_lines: bool,
    parse_ins_id: bool,
    parse_content: bool,
    parse_logkey: bool,
    threads: Option<usize>,
    pipe_command: Option<String>,
    omitted: Vec<String>,
    slot_ids: Vec<u32>,
}

impl TryFrom<Settings> for ReadOptions {
    type Error = PyErr;

    fn try_from(settings: Settings) -> PyResult<Self> {
        let format = match &*settings.format {
            "multislot" => Format::MultiSlot,
            "criteo" => Format::Criteo,
            other => return Err(PyValueError::new_err(format!("unknown format '{other}'"))),
        };
        let prefix = Prefix {
            ins_id: settings.parse_ins_id,
            content: settings.parse_content,
            logkey: settings.parse_logkey,
        };
        Ok(Self {
            schema: SchemaOptions {
                prefix,
                omitted: settings.omitted,
                slot_ids: settings.slot_ids,
            },
            drop_padding: settings.drop_padding,
            skip_bad_lines: settings.skip_bad_lines,
            threads: settings.threads.unwrap_or(usize::MAX),
            command: settings.pipe_command,
            ..Self::new(format, settings.slots.into_iter().map(Into::into).collect())
        })
    }
}

/// A slot's name, dtype and `dense`, and whether it is embedded.
type Description = (String, &'static str, Option<usize>, bool);

/// The slots that records read with these settings have.
#[pyfunction]
pub fn used_slots(settings: Settings) -> PyResult<Vec<Description>> {
    let schema = ReadOptions::try_from(settings)?.schema()?;
    let describe = |(slot, place): (&feed::Slot, &Place)| {
        let dtype = match slot.dtype {
            DataType::Uint64 => "uint64",
            DataType::Float32 => "float32",
            DataType::Text => "text",
        };
        (slot.name.clone(), dtype, slot.dense, matches!(place, Place::Keys(_)))
    };
    Ok(schema.used().map(describe).collect())
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Reader(pub SharedReader);

#[pymethods]
impl Reader {
    #[new]
    fn new(
        paths: Vec<PathBuf>,
        settings: Settings,
        hook: Option<Py<PyAny>>,
        start: Option<(usize, u64, u64)>,
    ) -> PyResult<Self> {
        let start = start.map(|(files, records, digest)| Bookmark { files, records, digest });
        let mut options = ReadOptions { start, ..settings.try_into()? };
        if let Some(hook) = hook {
            (options.transform, options.chunk_bytes) = (Some(transform(hook)), HOOKED_CHUNK_BYTES);
        }
        Ok(Self(Arc::new(Mutex::new(feed::Reader::new(paths, options)?))))
    }
}
