//! `Input`, and the calls by which the core reads through the package's `sources`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use xxhash_rust::xxh3::Xxh3Default;

use super::callback::call_back;
use super::gil::interruptible;
use super::lent::lend;
use super::reader::{Settings, format};
use crate::error::{Error, Result};
use crate::feed::{
    self, Array, Bytes, CsvFile, CsvOpener, Ending, Format, SourceBatch, SourceColumn,
};
use crate::threads::lock;

/// A remote file is asked for this much at a time.
const BLOCK_BYTES: usize = 8 << 20;

/// An error that the package has raised, as one of a file. Its message has no secrets.
pub fn io_error(error: Error) -> io::Error {
    let message = match &error {
        Error::Hook(raised) => raised.to_string(),
        other => other.to_string(),
    };
    match message.split_once(": ") {
        Some(("FileNotFoundError", _)) => io::ErrorKind::NotFound.into(),
        parts => io::Error::new(
            io::ErrorKind::ConnectionAborted,
            parts.map_or(&*message, |(_, text)| text),
        ),
    }
}

/// A function that takes a number of bytes, and returns up to that many.
struct Stream(Py<PyAny>);

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len();
        call_back(
            &self.0,
            |py| (count,).into_pyobject(py),
            |bytes| Ok(bytes.extract::<&[u8]>()?.read(buffer)?),
        )
        .map_err(io_error)
    }
}

pub fn stream(read: Py<PyAny>) -> Bytes {
    Box::new(BufReader::with_capacity(BLOCK_BYTES, Stream(read)))
}

/// Calls a function that opens a file, and gives its `read`.
fn open_stream(open: &Py<PyAny>) -> io::Result<Bytes> {
    call_back(open, |py| Ok(PyTuple::empty(py)), |read| Ok(stream(read.unbind()))).map_err(io_error)
}

type Of<'py, T> = Bound<'py, PyArray1<T>>;

/// The forms that `sources.arrays` gives an Arrow array.
#[derive(FromPyObject)]
enum PyValues<'py> {
    Text(Of<'py, i32>, Of<'py, u8>),
    Floats(Of<'py, f64>, f64),
    Integers(Of<'py, u64>, bool, Of<'py, bool>),
    /// The indices, and one of these forms.
    Dictionary(Of<'py, u32>, Bound<'py, PyTuple>),
}

type PyBatch<'py> = (usize, Vec<(PyValues<'py>, Option<Of<'py, i64>>)>);

fn take_array(values: PyValues<'_>) -> PyResult<Array> {
    Ok(match values {
        PyValues::Text(offsets, bytes) => {
            Array::Text { offsets: lend(offsets)?, bytes: lend(bytes)? }
        }
        PyValues::Floats(values, exact_below) => {
            Array::Floats { values: lend(values)?, exact_below }
        }
        PyValues::Integers(bits, is_signed, is_null) => {
            Array::Integers { bits: lend(bits)?, is_signed, is_null: lend(is_null)? }
        }
        PyValues::Dictionary(indices, values) => {
            Array::dictionary(take_array(values.extract()?)?, lend(indices)?)
        }
    })
}

fn take_batch((rows, columns): PyBatch<'_>) -> PyResult<SourceBatch> {
    let take = |(values, lists): (PyValues<'_>, Option<Of<'_, i64>>)| {
        let lists = lists.map(|lists| lists.to_vec()).transpose()?;
        Ok(SourceColumn { array: take_array(values)?, lists })
    };
    Ok(SourceBatch::new(rows, columns.into_iter().map(take).collect::<PyResult<_>>()?))
}

/// `open` is `sources.delimited.Opener`.
pub fn csv_opener(open: Py<PyAny>) -> CsvOpener {
    Arc::new(move |path, head| {
        let (delimiter, has_quotes, has_empty_records, header_lines, split): (
            _,
            _,
            _,
            _,
            Py<PyAny>,
        ) = call_back(
            &open,
            |py| (path.as_os_str(), PyBytes::new(py, head)).into_pyobject(py),
            |file| file.extract(),
        )?;
        let split = Box::new(move |text: &[u8]| {
            call_back(
                &split,
                |py| (PyBytes::new(py, text),).into_pyobject(py),
                |parts| {
                    let (batch, uneven) = parts.extract()?;
                    Ok((take_batch(batch)?, uneven))
                },
            )
        });
        Ok(CsvFile { delimiter, has_quotes, has_empty_records, header_lines, split })
    })
}

/// One file or table, until a reader takes it.
#[pyclass(module = "boxps._core", frozen)]
pub struct Input(Mutex<Option<feed::Input>>);

impl Input {
    pub fn take(&self) -> Result<feed::Input> {
        let input = self.0.try_lock().ok().and_then(|mut input| input.take());
        input.ok_or_else(|| Error::state("this input is being read already"))
    }
}

#[pymethods]
impl Input {
    /// Text: a local file, or else what `open` gives the `read` of.
    #[staticmethod]
    fn text(name: OsString, open: Option<Py<PyAny>>) -> Self {
        Self(Mutex::new(Some(match open {
            Some(open) => feed::Input::stream(name, Arc::new(move || open_stream(&open))),
            None => feed::Input::local(name),
        })))
    }

    /// A table: `next` gives a batch, and whether it ends its section and its file; or `None`.
    #[staticmethod]
    fn batches(name: OsString, next: Py<PyAny>) -> Self {
        let batches = move || {
            call_back(
                &next,
                |py| Ok(PyTuple::empty(py)),
                |parts| {
                    let Some((batch, ends_section, ends_file)) = parts.extract()? else {
                        return Ok(None);
                    };
                    let ending = match (ends_section, ends_file) {
                        (_, true) => Ending::File,
                        (true, false) => Ending::Section,
                        (false, false) => Ending::Nothing,
                    };
                    Ok(Some((take_batch(batch)?, ending)))
                },
            )
        };
        Self(Mutex::new(Some(feed::Input::batches(name, Box::new(batches)))))
    }

    fn peek<'py>(
        &self,
        py: Python<'py>,
        count: usize,
        settings: Settings,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let transport = settings.transport()?;
        let head = interruptible(py, usize::MAX, |cancel| match &mut *lock(&self.0) {
            Some(input) => input.peek(count, &transport, cancel).map(<[u8]>::to_vec),
            None => Ok(Vec::new()),
        })?;
        Ok(PyBytes::new(py, &head))
    }
}

/// For a format of pairs: each slot in these lines, and how many values it has where it first occurs.
#[pyfunction]
pub fn slots_in(py: Python<'_>, name: &str, text: &[u8]) -> PyResult<BTreeMap<String, usize>> {
    let (Format::Pairs(notation), mut slots) = (format(name)?, BTreeMap::new()) else {
        return Ok(BTreeMap::new());
    };
    py.detach(|| {
        for (number, line) in text.split(|&byte| byte == b'\n').enumerate() {
            // A line that will be refused must not add a slot.
            for (slot, ..) in
                notation.tokens(line).collect::<Result<Vec<_>, _>>().unwrap_or_default()
            {
                let (first, count) = slots.entry(slot).or_insert((number, 0));
                *count += usize::from(*first == number);
            }
        }
    });
    Ok(slots
        .into_iter()
        .map(|(slot, (_, count))| (String::from_utf8_lossy(slot).into(), count))
        .collect())
}

/// XXH3-128 of a local file.
#[pyfunction]
pub fn file_digest(py: Python<'_>, name: PathBuf) -> PyResult<String> {
    interruptible(py, usize::MAX, |cancel| {
        let mut file = std::fs::File::open(&name).map_err(Error::file(&name))?;
        let (mut hasher, mut piece) = (Xxh3Default::new(), vec![0; 256 << 10]);
        loop {
            cancel.check()?;
            match file.read(&mut piece).map_err(Error::file(&name))? {
                0 => return Ok(format!("{:032x}", hasher.digest128())),
                len => hasher.update(&piece[..len]),
            }
        }
    })
}
