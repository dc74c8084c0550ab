//! `Metrics`: streaming AUC, log loss and calibration.

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::arrays::values;
use crate::metrics::ClickMetrics;

#[pyclass(module = "boxps._core")]
pub struct Metrics(ClickMetrics);

#[pymethods]
impl Metrics {
    #[new]
    fn new(bucket_size: usize) -> PyResult<Self> {
        Ok(Self(ClickMetrics::new(bucket_size)?))
    }

    fn add(
        &mut self,
        py: Python<'_>,
        predictions: PyReadonlyArray1<'_, f32>,
        labels: PyReadonlyArray1<'_, f32>,
    ) -> PyResult<()> {
        let (predictions, labels) = (values(&predictions)?, values(&labels)?);
        Ok(py.detach(|| self.0.add(predictions, labels))?)
    }

    fn summary<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let summary = py.detach(|| self.0.summary());
        let fields = [
            ("auc", summary.auc),
            ("log_loss", summary.log_loss),
            ("bucket_error", summary.bucket_error),
            ("mae", summary.mae),
            ("rmse", summary.rmse),
            ("actual_ctr", summary.actual_ctr),
            ("predicted_ctr", summary.predicted_ctr),
            ("copc", summary.copc),
        ]
        .into_py_dict(py)?;
        fields.set_item("size", summary.size)?;
        Ok(fields)
    }
}
