//! `Model`: the built-in logistic regression and factorization machine.

use numpy::{IntoPyArray, PyArray1, PyReadwriteArray2, PyReadwriteArray3, PyUntypedArrayMethods};
use pyo3::prelude::*;

use super::pass::batch::Batch;
use super::pass::wrapper::BoxWrapper;
use crate::metrics::log_loss;
use crate::model::{self, Curves, FactorizationMachine, Learning};
use crate::simd::Simd;

/// One batch's predictions, made before any learning, its labels, and their mean log loss.
#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct Scored {
    predictions: Py<PyArray1<f32>>,
    labels: Py<PyArray1<f32>>,
    loss: f64,
}

/// All that the model has learned outside the table.
#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct ModelState {
    scalars: [f64; 5],
    features: Vec<f64>,
    means: Vec<f32>,
    missed: Vec<f64>,
    curves: CurveLists,
    inner_pairs: Vec<f32>,
}

/// The fences, the columns that have curves, their knots, and what has been learned at those.
type CurveLists = (Vec<f32>, Vec<u32>, Vec<f32>, Vec<f64>);

#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct DenseParameters {
    bias: f64,
    weights: Vec<f64>,
}

fn learning(update_dense: bool, update_sparse: bool) -> Learning {
    match (update_dense, update_sparse) {
        (false, _) => Learning::Nothing,
        (true, false) => Learning::DensePart,
        (true, true) => Learning::Everything,
    }
}

/// The model's steps on a GPU, between two waits.
#[pyclass(module = "boxps._core")]
pub struct QueuedSteps(model::QueuedSteps);

#[pymethods]
impl QueuedSteps {
    /// Also counts its predictions in the GPU's first `histograms`.
    fn add(
        &mut self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        batch: &Batch,
        histograms: usize,
    ) -> PyResult<()> {
        let wrapper = wrapper.core()?;
        Ok(py.detach(|| {
            let (scores, gpu) = (self.0.add(wrapper, &batch.0)?, wrapper.require_gpu()?);
            (0..histograms).try_for_each(|number| gpu.count_scores(number, scores, self.0.gate()))
        })?)
    }
}

#[pyclass(module = "boxps._core")]
pub struct Model(FactorizationMachine);

#[pymethods]
impl Model {
    #[new]
    fn new(label: String) -> Self {
        Self(FactorizationMachine::new(label))
    }

    /// `None` if the step was skipped.
    fn step(
        &mut self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        batch: &Batch,
        update_dense: bool,
        update_sparse: bool,
    ) -> PyResult<Option<Scored>> {
        let wrapper = wrapper.core()?;
        let learning = learning(update_dense, update_sparse);
        let (loss, scored) = py.detach(|| {
            let scored = self.0.step(wrapper, &batch.0, learning);
            scored.map(|scored| (log_loss(&scored.predictions, &scored.labels), scored))
        })?;
        Ok((!scored.is_skipped).then(|| Scored {
            predictions: scored.predictions.into_pyarray(py).unbind(),
            labels: scored.labels.into_pyarray(py).unbind(),
            loss: loss / batch.0.len() as f64,
        }))
    }

    /// Predicts from pooled rows [B, slots, 1 + D] and dense floats [B, n]. It overwrites both.
    fn score<'py>(
        &self,
        py: Python<'py>,
        mut pooled: PyReadwriteArray3<'_, f32>,
        mut features: PyReadwriteArray2<'_, f32>,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let (records, width) = (pooled.shape()[0], pooled.shape()[2]);
        let (pooled, features) = (pooled.as_slice_mut()?, features.as_slice_mut()?);
        let simd = Simd::from_env()?;
        Ok(py.detach(|| self.0.score(records, (pooled, width), features, simd))?.into_pyarray(py))
    }

    /// For up to `steps` between two waits, on the batch's pass. `None` if they cannot be queued.
    fn queue(
        &self,
        py: Python<'_>,
        wrapper: &BoxWrapper,
        batch: &Batch,
        update_dense: bool,
        update_sparse: bool,
        steps: usize,
    ) -> PyResult<Option<QueuedSteps>> {
        let wrapper = wrapper.core()?;
        let learning = learning(update_dense, update_sparse);
        let room = [steps, batch.0.pass()?.records().len()];
        Ok(py.detach(|| self.0.queue_on_gpu(wrapper, &batch.0, learning, room))?.map(QueuedSteps))
    }

    /// The loss of each step that was taken, and if wanted their predictions, one after another.
    fn wait_for<'py>(
        &mut self,
        py: Python<'py>,
        wrapper: &BoxWrapper,
        steps: &mut QueuedSteps,
        wants_predictions: bool,
    ) -> PyResult<(Vec<f64>, Bound<'py, PyArray1<f32>>)> {
        let wrapper = wrapper.core()?;
        let taken = py.detach(|| self.0.wait_for(wrapper, &mut steps.0, wants_predictions))?;
        Ok((taken.losses, taken.predictions.into_pyarray(py)))
    }

    fn check_pass(&self, py: Python<'_>, batch: &Batch, learn: bool) -> PyResult<()> {
        Ok(py.detach(|| self.0.check_pass(&batch.0, learn))?)
    }

    fn check_batch(&self, py: Python<'_>, batch: &Batch, learn: bool) -> PyResult<()> {
        Ok(py.detach(|| self.0.check_batch(&batch.0, learn))?)
    }

    fn state(&self) -> ModelState {
        let model::ModelState { scalars, features, means, missed, curves, inner_pairs } =
            self.0.state();
        let Curves { fences, columns, knots, learned } = curves;
        let learned = bytemuck::cast_slice(&learned).to_vec();
        let curves = (fences.into_flattened(), columns, knots.into_flattened(), learned);
        ModelState { scalars, features, means, missed, curves, inner_pairs }
    }

    fn restore(
        &mut self,
        scalars: [f64; 5],
        features: Vec<f64>,
        means: Vec<f32>,
        missed: Vec<f64>,
        curves: CurveLists,
        inner_pairs: Vec<f32>,
    ) -> PyResult<()> {
        let (fences, columns, knots, learned) = curves;
        let curves = Curves::new(&fences, &columns, &knots, &learned)?;
        let state = model::ModelState { scalars, features, means, missed, curves, inner_pairs };
        Ok(self.0.restore(state)?)
    }

    /// Where its dense features are among a record's dense floats.
    fn feature_cells(&self, batch: &Batch) -> PyResult<Vec<usize>> {
        Ok(self.0.feature_cells(batch.0.pass()?.records()))
    }

    fn dense_parameters(&self) -> DenseParameters {
        let (bias, weights) = self.0.dense_parameters();
        DenseParameters { bias, weights }
    }
}
