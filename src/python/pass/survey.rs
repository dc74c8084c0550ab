//! `Survey` and `KeySurvey`: what a sample of the open pass has in each slot.

use std::sync::Mutex;

use pyo3::prelude::*;
use serde::Serialize;

use super::wrapper::BoxWrapper;
use crate::error::Error;
use crate::pass::{Survey, SurveyPlan};
use crate::runtime::lock;

/// Its name, sampled and filled records, whether all have one value, and its occurrences of keys:
/// all, the known and the distinct.
type Counts = (String, usize, u64, bool, u64, u64, u64);

struct Unfinished(Mutex<Option<Survey>>);

impl Unfinished {
    fn begin(py: Python<'_>, wrapper: &BoxWrapper, plan: &SurveyPlan) -> PyResult<Self> {
        let wrapper = wrapper.core()?;
        Ok(Self(Mutex::new(Some(py.detach(|| Survey::begin(wrapper, plan))?))))
    }

    fn take(&self) -> PyResult<Survey> {
        Ok(lock(&self.0).take().ok_or_else(|| Error::state("the survey has finished"))?)
    }
}

#[pyclass(module = "boxps._core", name = "Survey", frozen)]
pub struct PySurvey(Unfinished);

#[pymethods]
impl PySurvey {
    #[new]
    fn new(py: Python<'_>, wrapper: &BoxWrapper) -> PyResult<Self> {
        Unfinished::begin(py, wrapper, &SurveyPlan::Gate).map(Self)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Vec<Counts>> {
        let survey = self.0.take()?;
        let records = survey.records;
        let slots = py.detach(|| survey.finish())?.into_iter().map(|(name, mut it)| {
            let (filled, is_constant) = (it.coverage.filled, it.coverage.is_constant());
            let own = it.parts.pop().unwrap_or_default();
            (name, records, filled, is_constant, own.keys, own.keys - own.unknown, own.distinct)
        });
        Ok(slots.collect())
    }
}

#[pyclass(module = "boxps._core", frozen)]
pub struct KeySurvey(Unfinished);

#[pymethods]
impl KeySurvey {
    #[new]
    fn new(
        py: Python<'_>,
        wrapper: &BoxWrapper,
        records: usize,
        parts: usize,
        label: Option<String>,
    ) -> PyResult<Self> {
        Unfinished::begin(py, wrapper, &SurveyPlan::Keys { records, parts, label }).map(Self)
    }

    /// As JSON, each embedded slot's name, the counts of its parts, and whether it was learned.
    fn finish(&self, py: Python<'_>) -> PyResult<String> {
        let survey = self.0.take()?;
        let slots = py.detach(|| survey.finish())?;
        let embedded = slots.iter().filter(|(_, it)| !it.parts.is_empty());
        to_json(&embedded.map(|(name, it)| (name, &it.parts, it.is_learned)).collect::<Vec<_>>())
    }
}

pub(in crate::python) fn to_json(counts: &impl Serialize) -> PyResult<String> {
    Ok(serde_json::to_string(counts).map_err(|error| Error::State(error.to_string()))?)
}
