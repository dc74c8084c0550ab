//! `BoxWrapper`: pull and push on batches.

use std::sync::Arc;

use numpy::{PyArray3, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::arrays::{Outputs, optional_values, values};
use super::batch::Batch;
use super::config::table_config;
use super::table::Table;
use crate::error::{Result, require};
use crate::pass::{PushOptions, Wrapper};
use crate::simd::Simd;
use crate::table;

#[pyclass(module = "boxps._core", frozen)]
pub struct BoxWrapper {
    core: Arc<Wrapper>,
    outputs: Outputs,
}

impl BoxWrapper {
    pub fn core(&self) -> Result<&Arc<Wrapper>> {
        self.core.check_usable().map(|()| &self.core)
    }

    /// The numbers of the named slots, and the shape of their pull.
    fn select(
        &self,
        batch: &Batch,
        names: Option<Vec<String>>,
    ) -> Result<(Option<Vec<u32>>, [usize; 3])> {
        let pass = batch.0.pass()?;
        let schema = &pass.records.schema;
        let number = |name: &String| schema.embedded_index(name).map(|index| index as u32);
        let slots = names.map(|names| names.iter().map(number).collect::<Result<Vec<_>>>());
        let slots = slots.transpose()?;
        let count = slots.as_ref().map_or(schema.widths().keys, Vec::len);
        Ok((slots, [batch.0.len(), count, self.core.table().layout().pulled_width()]))
    }
}

fn check_shape(name: &str, shape: &[usize], wanted: [usize; 3]) -> Result<()> {
    require!(
        shape == wanted,
        "{name} must have shape {wanted:?}, for records, slots and 3 + D + E, not {shape:?}"
    );
    Ok(())
}

#[pymethods]
impl BoxWrapper {
    #[new]
    fn new(
        embedx_dim: usize,
        expand_embed_dim: usize,
        config: &Bound<'_, PyAny>,
        device: &str,
        threads: Option<usize>,
    ) -> PyResult<Self> {
        let config = table_config(embedx_dim, expand_embed_dim, config)?;
        // This follows the process's CPU affinity and its container's quota.
        let threads =
            threads.unwrap_or(std::thread::available_parallelism().map_or(1, usize::from));
        let table = table::Table::new(config, threads, Simd::from_env()?)?;
        Ok(Self { core: Wrapper::new(table, device)?, outputs: Outputs::default() })
    }

    #[getter]
    fn table(&self) -> Table {
        Table(Arc::clone(self.core.table()))
    }

    #[getter]
    fn threads(&self) -> usize {
        self.core.table().pool().threads()
    }

    #[getter]
    fn simd(&self) -> &'static str {
        self.core.table().simd().name()
    }

    #[getter]
    fn date(&self, py: Python<'_>) -> PyResult<Option<i32>> {
        self.core.table().process().check()?;
        Ok(py.detach(|| self.core.date()))
    }

    #[getter]
    fn is_usable(&self) -> bool {
        self.core().is_ok()
    }

    fn check_usable(&self) -> PyResult<()> {
        Ok(self.core.check_usable()?)
    }

    #[getter]
    fn is_testing(&self) -> bool {
        self.core.is_testing()
    }

    fn set_test_mode(&self, is_test: bool) -> PyResult<()> {
        self.core()?.set_test_mode(is_test);
        Ok(())
    }

    fn finalize(&self, py: Python<'_>) -> PyResult<()> {
        self.core.table().process().check()?;
        self.outputs.clear();
        Ok(py.detach(|| self.core.finalize())?)
    }

    fn pull<'py>(
        &self,
        py: Python<'py>,
        batch: &Batch,
        slots: Option<Vec<String>>,
        out: Option<Bound<'py, PyArray3<f32>>>,
    ) -> PyResult<Bound<'py, PyArray3<f32>>> {
        let core = self.core()?;
        let (slots, shape) = self.select(batch, slots)?;
        let pull = |out: &mut [f32]| core.pull(&batch.0, slots.as_deref(), out);
        let Some(out) = out else { return self.outputs.filled(py, shape, pull) };
        check_shape("out", out.shape(), shape)?;
        let unfit = || PyValueError::new_err("out must be writable, C-contiguous and not in use");
        let mut borrowed = out.try_readwrite().map_err(|_| unfit())?;
        let values = borrowed.as_slice_mut().ok().filter(|_| out.is_c_contiguous());
        let values = values.ok_or_else(unfit)?;
        py.detach(|| pull(values))?;
        Ok(out.clone())
    }

    fn push(
        &self,
        py: Python<'_>,
        batch: &Batch,
        grad: PyReadonlyArray3<'_, f32>,
        clicks: Option<PyReadonlyArray1<'_, f32>>,
        slots: Option<Vec<String>>,
        count: bool,
    ) -> PyResult<()> {
        let core = self.core()?;
        let (slots, shape) = self.select(batch, slots)?;
        check_shape("grad", grad.shape(), shape)?;
        let (gradient, clicks) = (values(&grad)?, optional_values(&clicks)?);
        let options = PushOptions { clicks, slots: slots.as_deref(), count };
        Ok(py.detach(|| core.push(&batch.0, gradient, options))?)
    }
}
