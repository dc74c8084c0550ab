//! `Model`: the built-in logistic regression and factorization machine.

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;

use super::batch::Batch;
use super::wrapper::BoxWrapper;
use crate::model::FactorizationMachine;

type Floats<'py> = Bound<'py, PyArray1<f32>>;

#[pyclass(module = "boxps._core")]
pub struct Model(FactorizationMachine);

#[pymethods]
impl Model {
    #[new]
    fn new(label: String) -> Self {
        Self(FactorizationMachine::new(label))
    }

    /// The predictions, made before any learning, and the labels.
    fn step<'py>(
        &mut self,
        py: Python<'py>,
        wrapper: &BoxWrapper,
        batch: &Batch,
        learn: bool,
    ) -> PyResult<(Floats<'py>, Floats<'py>)> {
        let wrapper = wrapper.core()?;
        let scored = py.detach(|| self.0.step(wrapper, &batch.0, learn))?;
        Ok((scored.predictions.into_pyarray(py), scored.labels.into_pyarray(py)))
    }
}
