//! `Ranks`: the processes of a job, which the package reaches through torch.distributed.

use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::borrowed::borrow;
use super::callback::call_back;
use crate::distributed::{self, Channel, Exception, GpuTransport, GpuWords, Op, Transport};
use crate::error::Result;
use crate::runtime::Process;
use crate::runtime::buffer::Shared;

/// The two methods of the package's `Transport`.
struct PyTransport {
    all_to_all: Py<PyAny>,
    sum: Py<PyAny>,
    process: Process,
}

impl Transport for PyTransport {
    fn all_to_all(
        &self,
        channel: Channel,
        what: &str,
        words: Vec<u32>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<Shared<u32>> {
        self.process.check()?;
        call_back(
            &self.all_to_all,
            |py| {
                (channel as u8, what, words.into_pyarray(py), send_counts, recv_counts)
                    .into_pyobject(py)
            },
            |words| borrow(words.cast_into()?),
        )
    }

    fn sum(&self, what: &str, values: Vec<f64>) -> Result<Vec<f64>> {
        self.process.check()?;
        call_back(
            &self.sum,
            |py| (what, values.into_pyarray(py)).into_pyobject(py),
            |sums| Ok(sums.cast_into::<PyArray1<f64>>()?.to_vec()?),
        )
    }
}

/// Two methods of the package's `Transport`, each of which gives its `GpuWords`.
pub struct PyGpuTransport {
    pub allocate: Py<PyAny>,
    pub all_to_all: Py<PyAny>,
}

fn gpu_words(words: Bound<'_, PyAny>) -> PyResult<GpuWords> {
    let (tensor, address, len, stream): (Py<PyAny>, _, _, _) = words.extract()?;
    Ok(GpuWords { address, len, stream, owner: Box::new(tensor) })
}

impl GpuTransport for PyGpuTransport {
    fn allocate(&self, words: usize) -> Result<GpuWords> {
        call_back(&self.allocate, |py| (words,).into_pyobject(py), gpu_words)
    }

    fn all_to_all(
        &self,
        what: &str,
        words: &GpuWords,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<GpuWords> {
        let tensor = words.owner.downcast_ref::<Py<PyAny>>();
        call_back(
            &self.all_to_all,
            |py| (what, tensor, send_counts, recv_counts).into_pyobject(py),
            gpu_words,
        )
    }
}

/// A member of the package's `Op`.
#[derive(FromPyObject)]
struct PyOp {
    name: String,
    value: String,
}

impl PyOp {
    fn core(&self) -> Op<'_> {
        Op::new(&self.name, &self.value)
    }
}

#[pyclass(module = "boxps._core", frozen)]
pub struct Ranks(pub distributed::Ranks);

#[pymethods]
impl Ranks {
    #[new]
    fn new(rank: usize, count: usize, all_to_all: Py<PyAny>, sum: Py<PyAny>) -> Self {
        let transport = PyTransport { all_to_all, sum, process: Process::current() };
        Self(distributed::Ranks::new(rank, count, Arc::new(transport)))
    }

    /// Sends each rank its part, and returns what each has sent.
    fn exchange<'py>(
        &self,
        py: Python<'py>,
        op: PyOp,
        parts: Vec<Bound<'py, PyBytes>>,
    ) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let parts: Vec<_> = parts.iter().map(|part| part.as_bytes()).collect();
        let op = op.core();
        let messages =
            py.detach(|| self.0.all_or_error(op, || self.0.all_to_all_bytes(op, &parts)))?;
        Ok(messages.iter().map(|message| PyBytes::new(py, message)).collect())
    }

    /// Ends a call that the package has run on every rank, and raises if it failed on another.
    /// `failure` describes this rank's own exception, which the package then raises itself.
    fn finish(&self, py: Python<'_>, op: PyOp, failure: Option<String>) -> PyResult<()> {
        let rank = self.0.rank();
        Ok(py.detach(|| match failure {
            Some(description) => {
                self.0.report_failure(op.core(), &Exception { description, rank }.into())
            }
            None => self.0.all_or_error(op.core(), || Ok(())),
        })?)
    }
}
