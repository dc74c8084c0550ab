//! A remote file's bytes, which the package reads through pyarrow.

use std::io::{self, BufReader, Read};

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::Error;
use crate::input::ByteStream;
use crate::python::callback::call_back;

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

pub fn stream(read: Py<PyAny>) -> ByteStream {
    Box::new(BufReader::with_capacity(BLOCK_BYTES, Stream(read)))
}

/// Calls a function that opens a file, and gives its `read`.
pub fn open_stream(open: &Py<PyAny>) -> io::Result<ByteStream> {
    call_back(open, |py| Ok(PyTuple::empty(py)), |read| Ok(stream(read.unbind()))).map_err(io_error)
}
