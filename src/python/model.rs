//! `Model`: the built-in logistic regression and factorization machine.

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;

use super::batch::Batch;
use super::wrapper::BoxWrapper;
use crate::metrics::log_loss;
use crate::model::{FactorizationMachine, Learning, Scored, State};

type Floats<'py> = Bound<'py, PyArray1<f32>>;

#[pyclass(module = "boxps._core")]
pub struct Model(FactorizationMachine);

#[pymethods]
impl Model {
    #[new]
    fn new(label: String) -> Self {
        Self(FactorizationMachine::new(label))
    }

    /// The predictions, made before any learning, the labels, and their mean log loss. `None` if
    /// the step was skipped.
    fn step<'py>(
        &mut self,
        py: Python<'py>,
        wrapper: &BoxWrapper,
        batch: &Batch,
        update_dense: bool,
        update_sparse: bool,
    ) -> PyResult<Option<(Floats<'py>, Floats<'py>, f64)>> {
        let wrapper = wrapper.core()?;
        let learning = match (update_dense, update_sparse) {
            (false, _) => Learning::Nothing,
            (true, false) => Learning::DensePart,
            (true, true) => Learning::Everything,
        };
        let (loss, scored) = py.detach(|| {
            let scored = self.0.step(wrapper, &batch.0, learning);
            scored.map(|scored| (log_loss(&scored.predictions, &scored.labels), scored))
        })?;
        let loss = loss / batch.0.len() as f64;
        let Scored { predictions, labels, is_skipped } = scored;
        Ok((!is_skipped).then(|| (predictions.into_pyarray(py), labels.into_pyarray(py), loss)))
    }

    fn check_pass(&self, py: Python<'_>, batch: &Batch, learn: bool) -> PyResult<()> {
        Ok(py.detach(|| self.0.check_pass(&batch.0, learn))?)
    }

    fn check_batch(&self, py: Python<'_>, batch: &Batch, learn: bool) -> PyResult<()> {
        Ok(py.detach(|| self.0.check_batch(&batch.0, learn))?)
    }

    fn state(&self) -> ([f64; 5], Vec<f64>, Vec<f32>) {
        let State { scalars, features, means } = self.0.state();
        (scalars, features, means)
    }

    fn restore(&mut self, scalars: [f64; 5], features: Vec<f64>, means: Vec<f32>) -> PyResult<()> {
        Ok(self.0.restore(State { scalars, features, means })?)
    }

    fn dense_parameters(&self) -> (f64, Vec<f64>) {
        self.0.dense_parameters()
    }
}
