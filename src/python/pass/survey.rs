//! `Survey`: what a sample of the open pass has in each slot.

use std::sync::Mutex;

use pyo3::prelude::*;

use super::wrapper::BoxWrapper;
use crate::error::Error;
use crate::pass::Survey;
use crate::runtime::lock;

/// Its name, sampled and filled records, whether all have one value, and its occurrences of keys:
/// all, the known and the distinct.
type Counts = (String, usize, u64, bool, u64, u64, u64);

#[pyclass(module = "boxps._core", name = "Survey", frozen)]
pub struct PySurvey(Mutex<Option<Survey>>);

#[pymethods]
impl PySurvey {
    #[new]
    fn new(py: Python<'_>, wrapper: &BoxWrapper) -> PyResult<Self> {
        let wrapper = wrapper.core()?;
        Ok(Self(Mutex::new(Some(py.detach(|| Survey::begin(wrapper))?))))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Vec<Counts>> {
        let survey = lock(&self.0).take().ok_or_else(|| Error::state("the survey has finished"))?;
        let records = survey.records;
        let slots = py.detach(|| survey.finish())?.into_iter().map(|(name, it)| {
            let (filled, is_constant) = (it.coverage.filled, it.coverage.is_constant());
            (name, records, filled, is_constant, it.keys, it.known_keys, it.distinct_keys)
        });
        Ok(slots.collect())
    }
}
