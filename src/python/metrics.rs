//! `Metric`: a filter, and the totals of the records that have passed it.

use std::sync::Mutex;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::arrays::{optional_values, values};
use super::gil::{LONG, interruptible};
use crate::error::Result;
use crate::metrics::{self, ClickMetrics, CmatchRanks, Filter, Mask, UserAuc, Variables};
use crate::runtime::{Cancel, Process, lock};

enum Totals {
    Clicks(ClickMetrics),
    Users(UserAuc),
}

impl Totals {
    fn new(buckets: Option<usize>) -> Result<Self> {
        match buckets {
            Some(buckets) => ClickMetrics::new(buckets).map(Self::Clicks),
            None => Ok(Self::Users(UserAuc::default())),
        }
    }

    fn figures(&self, cancel: &Cancel) -> Result<Vec<(&'static str, f64)>> {
        Ok(match self {
            Self::Clicks(clicks) => {
                let summary = clicks.summary();
                vec![
                    ("auc", summary.auc),
                    ("bucket_error", summary.bucket_error),
                    ("mae", summary.mae),
                    ("rmse", summary.rmse),
                    ("actual_ctr", summary.actual_ctr),
                    ("predicted_ctr", summary.predicted_ctr),
                    ("copc", summary.copc),
                    ("size", summary.size as f64),
                    ("log_loss", summary.log_loss),
                ]
            }
            Self::Users(users) => {
                let summary = users.summary(cancel)?;
                vec![
                    ("users", summary.users as f64),
                    ("size", summary.records as f64),
                    ("auc_sum", summary.auc_sum),
                    ("weighted_auc_sum", summary.weighted_auc_sum),
                    ("uauc", summary.auc_sum / summary.users as f64),
                    ("wuauc", summary.weighted_auc_sum / summary.records as f64),
                    ("log_loss", summary.log_loss),
                ]
            }
        })
    }
}

/// Checked records, so that a batch can go into all of its metrics or none.
#[pyclass(module = "boxps._core", frozen)]
pub struct Sample(metrics::Sample);

#[pyclass(module = "boxps._core", frozen)]
pub struct Metric {
    filter: Filter,
    /// `None` for the AUC by user.
    buckets: Option<usize>,
    totals: Mutex<Totals>,
    process: Process,
}

impl Metric {
    fn with_totals<R>(&self, work: impl FnOnce(&mut Totals) -> Result<R>) -> Result<R> {
        self.process.check()?;
        work(&mut lock(&self.totals))
    }
}

#[pymethods]
impl Metric {
    #[new]
    fn new(
        buckets: Option<usize>,
        group: Option<&str>,
        ignore_rank: bool,
        mask_must_be_one: bool,
    ) -> PyResult<Self> {
        let positions = group.map(|group| CmatchRanks::parse(group, ignore_rank)).transpose()?;
        let mask = if mask_must_be_one { Mask::EqualsOne } else { Mask::IsNotZero };
        let filter = Filter { positions, mask };
        let totals = Mutex::new(Totals::new(buckets)?);
        Ok(Self { filter, buckets, totals, process: Process::current() })
    }

    fn sample(
        &self,
        py: Python<'_>,
        predictions: Vec<PyReadonlyArray1<'_, f32>>,
        labels: PyReadonlyArray1<'_, f32>,
        cmatch_ranks: Option<PyReadonlyArray1<'_, u64>>,
        masks: Option<PyReadonlyArray1<'_, f32>>,
        users: Option<PyReadonlyArray1<'_, u64>>,
    ) -> PyResult<Sample> {
        let variables = Variables {
            predictions: &predictions.iter().map(values).collect::<PyResult<Vec<_>>>()?,
            labels: values(&labels)?,
            cmatch_ranks: optional_values(&cmatch_ranks)?,
            masks: optional_values(&masks)?,
            users: optional_values(&users)?,
        };
        Ok(Sample(py.detach(|| self.filter.sample(&variables))?))
    }

    fn add(&self, py: Python<'_>, sample: &Sample) -> PyResult<()> {
        let add = |totals: &mut Totals| match totals {
            Totals::Clicks(clicks) => {
                clicks.add(&sample.0);
                Ok(())
            }
            Totals::Users(users) => users.add(&sample.0),
        };
        Ok(py.detach(|| self.with_totals(add))?)
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let state = |totals: &mut Totals| match totals {
            Totals::Clicks(clicks) => Ok(clicks.state()),
            Totals::Users(users) => Ok(users.state()),
        };
        Ok(py.detach(|| self.with_totals(state))?.into_pyarray(py))
    }

    fn merge(&self, py: Python<'_>, state: PyReadonlyArray1<'_, u64>) -> PyResult<()> {
        let state = values(&state)?;
        let merge = |totals: &mut Totals| match totals {
            Totals::Clicks(clicks) => clicks.merge(state),
            Totals::Users(users) => users.merge(state),
        };
        Ok(py.detach(|| self.with_totals(merge))?)
    }

    fn figures<'py>(&self, py: Python<'py>, reset: bool) -> PyResult<Bound<'py, PyDict>> {
        let figures = interruptible(py, self.buckets.unwrap_or(LONG), |cancel| {
            self.with_totals(|totals| {
                let figures = totals.figures(cancel)?;
                cancel.check()?;
                if reset {
                    *totals = Totals::new(self.buckets)?;
                }
                Ok(figures)
            })
        })?;
        figures.into_py_dict(py)
    }
}
