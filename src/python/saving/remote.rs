//! A folder of commits on a remote file system, which the package reaches through pyarrow.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::python::callback::call_back;
use crate::python::input::stream::{io_error, stream};
use crate::storage::{Folder, NewFile, WriterState};

/// `operate` is `sources.folder.RemoteFolder`: it takes the name of an operation, and two of files.
pub struct RemoteFolder {
    pub name: PathBuf,
    pub operate: Py<PyAny>,
    pub writer_state: Option<WriterState>,
}

impl RemoteFolder {
    fn ask<T>(
        &self,
        operation: &str,
        names: [&str; 2],
        take: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
    ) -> io::Result<T> {
        call_back(&self.operate, |py| (operation, names[0], names[1]).into_pyobject(py), take)
            .map_err(io_error)
    }
}

impl Folder for RemoteFolder {
    fn path(&self) -> &Path {
        &self.name
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.ask("list", ["", ""], |names| names.extract())
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        self.ask("size", [name, ""], |size| size.extract())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read + Send>> {
        self.ask("open", [name, ""], |read| Ok(stream(read.unbind())))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        let write = self.ask("create", [name, ""], |write| Ok(write.unbind()))?;
        Ok(Box::new(Upload { write, is_open: true }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.ask("rename", [from, to], |_| Ok(()))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.ask("remove", [name, ""], |_| Ok(()))
    }

    /// A name there is as durable as its file.
    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn is_exclusive(&self) -> bool {
        false
    }

    fn writer_state(&self) -> Option<&WriterState> {
        self.writer_state.as_ref()
    }
}

struct Upload {
    /// A function that writes bytes, and given none closes the file.
    write: Py<PyAny>,
    is_open: bool,
}

impl Upload {
    fn send(&self, bytes: Option<&[u8]>) -> io::Result<()> {
        call_back(
            &self.write,
            |py| (bytes.map(|bytes| PyBytes::new(py, bytes)),).into_pyobject(py),
            |_| Ok(()),
        )
        .map_err(io_error)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Some(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for Upload {
    fn sync(&mut self) -> io::Result<()> {
        self.is_open = false;
        self.send(None)
    }
}

impl Drop for Upload {
    /// pyarrow cannot abort one. Its destructor would finish it later, with the GIL held, and after
    /// the draft had tried to remove the file.
    fn drop(&mut self) {
        if self.is_open {
            let _ = self.send(None);
        }
    }
}
