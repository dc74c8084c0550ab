//! `Reader`: files, and how to read them.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;

use super::settings::Settings;
use super::sources::{Input, csv_opener};
use crate::distributed::Channel;
use crate::input::{self, Bookmark, Format, ReadOptions};
use crate::pass::SharedReader;
use crate::python::callback::transform;
use crate::python::distributed::Ranks;

/// Calling Python costs so much that it is given more records at a time than fit a cache.
const PYTHON_CHUNK_BYTES: usize = 2 << 20;

/// The fields of the package's `Bookmark`.
#[derive(FromPyObject)]
struct Start {
    files: usize,
    records: u64,
    digest: u64,
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Reader(pub SharedReader);

#[pymethods]
impl Reader {
    #[new]
    fn new(
        inputs: Vec<Bound<'_, Input>>,
        settings: Settings,
        csv: Py<PyAny>,
        hook: Option<Py<PyAny>>,
        start: Option<Start>,
        ranks: Option<&Ranks>,
        is_shared: bool,
    ) -> PyResult<Self> {
        let start =
            start.map(|Start { files, records, digest }| Bookmark { files, records, digest });
        let ranks = ranks.map(|ranks| ranks.0.on(Channel::Loads)).unwrap_or_default();
        let mut options = ReadOptions {
            start,
            ranks,
            is_shared,
            csv: Some(csv_opener(csv)),
            ..settings.try_into()?
        };
        if options.format == Format::Table {
            options.chunk_bytes = PYTHON_CHUNK_BYTES;
        }
        let inputs = inputs.iter().map(|input| input.get().take()).collect::<Result<_, _>>()?;
        if let Some(hook) = hook {
            options.transform = Some(transform(hook));
            options.chunk_bytes = PYTHON_CHUNK_BYTES;
        }
        Ok(Self(Arc::new(Mutex::new(input::Reader::new(inputs, options)?))))
    }
}
