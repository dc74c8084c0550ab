//! What the ready-made models read of a pass before they train on it.

use std::sync::{Arc, Weak};

use numpy::{IntoPyArray, PyArray1, PyReadwriteArrayDyn};
use pyo3::prelude::*;

use super::pass::batch::Batch;
use super::pass::wrapper::BoxWrapper;
use crate::error::{Error, Result, require};
use crate::model::{self, KNOTS, POINTS, Point, Sketch};
use crate::pass::Pass;

/// Tells when a model's batches come from another pass. It keeps none alive.
#[pyclass(module = "boxps._core")]
#[derive(Default)]
pub struct PassWatch(Weak<Pass>);

#[pymethods]
impl PassWatch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The pass's records on all ranks, if it is not that of the call before.
    fn records_if_new(&mut self, batch: &Batch) -> PyResult<Option<usize>> {
        let pass = batch.0.pass()?;
        let before = std::mem::replace(&mut self.0, Arc::downgrade(&pass));
        Ok((!before.ptr_eq(&self.0)).then(|| pass.size().records))
    }
}

/// Adds `size` records of the batch's pass to the sketches [n, POINTS, 2] of these dense floats,
/// and updates the knots [m, KNOTS] of those among them that have curves. Returns each one's two
/// fences, mean and variance, one after another.
#[pyfunction]
pub fn sketch_pass<'py>(
    wrapper: PyRef<'py, BoxWrapper>,
    batch: &Batch,
    size: usize,
    cells: Vec<usize>,
    mut sketches: PyReadwriteArrayDyn<'_, f32>,
    curved: Vec<usize>,
    mut knots: PyReadwriteArrayDyn<'_, f32>,
) -> PyResult<Bound<'py, PyArray1<f64>>> {
    let (py, wrapper, pass) = (wrapper.py(), wrapper.core()?, batch.0.pass()?);
    let (sketches, knots) = (sketches.as_slice_mut()?, knots.as_slice_mut()?);
    let summaries = py.detach(|| -> Result<_> {
        let width = pass.records().schema.widths().dense_floats;
        require!(
            sketches.len() == cells.len() * POINTS * 2
                && knots.len() == curved.len() * KNOTS
                && cells.iter().all(|&cell| cell < width),
            "the sketches and knots do not fit these dense floats"
        );
        let sample = pass.sample_floats(size, wrapper.ranks())?;
        let stored = bytemuck::cast_slice_mut::<_, Point>(sketches).chunks_exact_mut(POINTS);
        let sketches = wrapper.table().pool().map(stored.zip(cells), |(stored, cell)| {
            let mut sketch = Sketch::load(stored);
            let values = sample.chunks_exact(width).map(|record| record[cell]);
            sketch.add(values.collect(), pass.size().records);
            sketch.store(stored);
            sketch
        });
        let sketches: Vec<_> = sketches.collect();
        for (knots, column) in knots.as_chunks_mut().0.iter_mut().zip(curved) {
            let missing = || Error::Argument(format!("there is no dense float {column}"));
            sketches.get(column).ok_or_else(missing)?.update_knots(knots);
        }
        let summary = |it: &Sketch| [it.fences().map(f64::from), it.moments()].concat();
        Ok(sketches.iter().flat_map(summary).collect::<Vec<_>>())
    })?;
    Ok(summaries.into_pyarray(py))
}

/// For each embedded slot, the mean length of its lists in a sample of the batch's pass.
#[pyfunction]
pub fn list_lengths(
    py: Python<'_>,
    wrapper: &BoxWrapper,
    batch: &Batch,
    size: usize,
) -> PyResult<Vec<f64>> {
    let (wrapper, pass) = (wrapper.core()?, batch.0.pass()?);
    Ok(py.detach(|| pass.sample_list_lengths(size, wrapper.ranks()))?)
}

/// What the networks' curves have in common with the built-in model's.
#[pyclass(module = "boxps._core", frozen)]
pub struct CurveSettings;

#[pymethods]
impl CurveSettings {
    #[classattr]
    const KNOTS: usize = KNOTS;
    #[classattr]
    const POINTS: usize = POINTS;
    #[classattr]
    const LARGEST_VALUE: f32 = model::LARGEST_VALUE;
    #[classattr]
    const SPIKE_RATE: f64 = model::SPIKE_RATE;
    #[classattr]
    const SIGNIFICANCE: f64 = model::SIGNIFICANCE;
    #[classattr]
    const USUAL_CURVES: usize = model::USUAL_CURVES;
}
