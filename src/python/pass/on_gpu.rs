//! `GpuSteps`: what the training loop asks of a wrapper on a GPU.

use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;

use super::batch::Batch;
use super::wrapper::{BoxWrapper, OnDevice};
use crate::device::{DenseArrays, PullSpec};
use crate::error::{Result, require};
use crate::pass::{self, Wrapper};

#[pyclass(module = "boxps._core", frozen)]
pub struct CapturedStep(pass::CapturedStep);

/// `src/pass/on_gpu.rs` describes the calls.
#[pyclass(module = "boxps._core", frozen)]
pub struct GpuSteps(Arc<Wrapper>);

impl GpuSteps {
    fn detached<R: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Wrapper) -> Result<R> + Send,
    ) -> PyResult<R> {
        self.0.check_usable()?;
        Ok(py.detach(|| call(&self.0))?)
    }
}

#[pymethods]
impl GpuSteps {
    #[new]
    fn new(wrapper: &BoxWrapper) -> PyResult<Self> {
        Ok(Self(Arc::clone(wrapper.core()?)))
    }

    /// The two arrays have the widths of `Batch.dense_widths`.
    fn gather_dense(
        &self,
        py: Python<'_>,
        batch: &Batch,
        floats: OnDevice,
        ints: OnDevice,
    ) -> PyResult<()> {
        let (floats, ints) = (floats.array()?, ints.array()?);
        self.detached(py, |core| {
            let (widths, records) = (batch.0.pass()?.records().schema.widths(), batch.0.len());
            let wanted = [records * widths.dense_floats, records * widths.dense_ints];
            require!([floats.len, ints.len] == wanted, "the dense slots need {wanted:?} values");
            let out =
                DenseArrays { floats: floats.address, ints: ints.address, stream: floats.stream };
            core.gather_dense(&batch.0, out)
        })
    }

    fn lengths(
        &self,
        py: Python<'_>,
        batch: &Batch,
        slots: Option<Vec<String>>,
        out: OnDevice,
    ) -> PyResult<()> {
        let selection = batch.select(slots.as_deref())?;
        let spec =
            PullSpec { table: selection.table, slots: selection.slots.as_deref(), ..PullSpec::ALL };
        self.detached(py, |core| core.lengths_on_gpu(&batch.0, spec, out.array()?))
    }

    fn unconfirmed_pushes(&self, py: Python<'_>) -> PyResult<usize> {
        self.detached(py, |core| Ok(core.unconfirmed_pushes()))
    }

    fn confirm(&self, py: Python<'_>, pushes: usize) -> PyResult<()> {
        self.detached(py, |core| core.confirm(pushes))
    }

    /// Makes an empty histogram for each number of buckets.
    fn begin_scores(&self, py: Python<'_>, buckets: Vec<usize>) -> PyResult<()> {
        self.detached(py, |core| core.require_gpu()?.begin_scores(&buckets))
    }

    fn count_scores(
        &self,
        py: Python<'_>,
        histogram: usize,
        predictions: OnDevice,
        labels: OnDevice,
        gate: u64,
    ) -> PyResult<()> {
        let scores = [predictions.array()?, labels.array()?];
        self.detached(py, |core| {
            require!(scores[0].len == scores[1].len, "a metric needs a label for each prediction");
            core.require_gpu()?.count_scores(histogram, scores, gate)
        })
    }

    /// As `Metric.state` gives it.
    fn read_scores<'py>(
        &self,
        py: Python<'py>,
        histogram: usize,
    ) -> PyResult<Bound<'py, PyArray1<u64>>> {
        Ok(self.detached(py, |core| core.require_gpu()?.read_scores(histogram))?.into_pyarray(py))
    }

    fn seek(&self, py: Python<'_>, batch: &Batch, stream: usize) -> PyResult<bool> {
        self.detached(py, |core| core.seek(&batch.0, stream))
    }

    fn cursor_key(&self, py: Python<'_>, batch: &Batch) -> PyResult<u64> {
        self.detached(py, |core| core.cursor_key(&batch.0))
    }

    fn enter_cursor(&self, py: Python<'_>, is_captured: bool) -> PyResult<()> {
        self.detached(py, |core| core.enter_cursor(is_captured))
    }

    fn leave_cursor(&self, py: Python<'_>, earlier: usize) -> PyResult<CapturedStep> {
        self.detached(py, |core| core.leave_cursor(earlier)).map(CapturedStep)
    }

    fn note_step(
        &self,
        py: Python<'_>,
        step: &CapturedStep,
        batch: &Batch,
        stream: usize,
    ) -> PyResult<()> {
        self.detached(py, |core| core.note_step(&step.0, &batch.0, stream))
    }
}
