//! `BoxWrapper`: pull and push on batches.

use std::num::NonZeroUsize;
use std::sync::Arc;

use numpy::{PyArray1, PyArray3, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::batch::{Batch, Selection};
use super::bfloat16::{Bfloat16Input, Bfloat16Output};
use crate::device::{DeviceArray, InputArray, OutputArray, PullSpec};
use crate::error::{Result, require};
use crate::pass::{Counting, Gradient, StepOptions, Wrapper};
use crate::python::arrays::{Outputs, values};
use crate::python::config::{TableSpec, default_threads, tier};
use crate::python::distributed::{PyGpuTransport, Ranks};
use crate::python::gil::{LONG, interruptible};
use crate::python::table::Table;
use crate::runtime::{OmpTeam, Runtime};
use crate::simd::Simd;
use crate::table::TableSet;

#[pyclass(module = "boxps._core", frozen)]
pub struct BoxWrapper {
    core: Arc<Wrapper>,
    outputs: Outputs,
}

impl BoxWrapper {
    pub fn core(&self) -> Result<&Arc<Wrapper>> {
        self.core.check_usable().map(|()| &self.core)
    }

    /// The slots, and the shape of their pull. Unpooled, it has one slot.
    fn select(&self, pull: &Pull<'_>) -> Result<(Selection, [usize; 3])> {
        let batch = pull.batch.get();
        let slots = batch.select(pull.slots.as_deref())?;
        // Only a batch of another wrapper can lack its table here, and the core refuses that.
        let table = self.core.tables().tables().get(slots.table).unwrap_or(self.core.table());
        let columns = table.layout().columns(pull.has_counts);
        let shape =
            pull.keys.map_or([batch.0.len(), slots.count, columns], |keys| [keys, 1, columns]);
        Ok((slots, shape))
    }
}

/// The fields of the package's `Pull`.
#[derive(FromPyObject)]
struct Pull<'py> {
    batch: Bound<'py, Batch>,
    slots: Option<Vec<String>>,
    /// How many rows an unpooled pull has.
    keys: Option<usize>,
    has_counts: bool,
    is_training: bool,
}

impl Pull<'_> {
    fn spec<'a>(&self, selection: &'a Selection) -> PullSpec<'a> {
        PullSpec {
            table: selection.table,
            slots: selection.slots.as_deref(),
            is_training: self.is_training,
            is_pooled: self.keys.is_none(),
            has_counts: self.has_counts,
        }
    }
}

/// torch's OpenMP threads, for a pull or a push to run on.
#[pyclass(module = "boxps._core", name = "OmpTeam", frozen)]
pub struct PyOmpTeam(pub OmpTeam);

#[pymethods]
impl PyOmpTeam {
    #[new]
    #[allow(unsafe_code)]
    fn new(gomp_parallel: NonZeroUsize) -> Self {
        // SAFETY: the class is private, and the package has looked this address up in torch.
        Self(unsafe { OmpTeam::at(gomp_parallel.get()) })
    }
}

/// The fields of the package's `DeviceArray`. It takes them from a tensor, which it keeps alive.
#[derive(Clone, Copy, FromPyObject)]
pub struct OnDevice {
    pub(super) address: u64,
    pub(super) length: usize,
    pub(super) stream: usize,
}

impl OnDevice {
    pub fn array(self) -> Result<DeviceArray> {
        let Self { address, length: len, stream } = self;
        require!(address.is_multiple_of(4), "an array on a GPU must be aligned");
        Ok(DeviceArray { address, len, stream })
    }
}

#[derive(FromPyObject)]
enum Floats<'py> {
    Host(PyReadonlyArrayDyn<'py, f32>),
    Device(OnDevice),
}

impl Floats<'_> {
    fn input(&self) -> PyResult<InputArray<'_>> {
        match self {
            Self::Host(array) => values(array).map(InputArray::Host),
            Self::Device(array) => Ok(InputArray::Device(array.array()?)),
        }
    }
}

#[derive(FromPyObject)]
enum GradientValues<'py> {
    Float32(Floats<'py>),
    Bfloat16(Bfloat16Input<'py>),
}

/// The fields of the package's `Gradient`.
#[derive(FromPyObject)]
struct PyGradient<'py> {
    pull: Pull<'py>,
    values: GradientValues<'py>,
    shows: Option<Floats<'py>>,
    clicks: Option<Floats<'py>>,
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
        py: Python<'_>,
        specs: Vec<(String, TableSpec<'_>)>,
        device: &str,
        threads: Option<usize>,
        ranks: Option<&Ranks>,
    ) -> PyResult<Self> {
        let tier = specs.first().map(|(_, default)| tier(&default.config)).transpose()?.flatten();
        let configs = specs.into_iter().map(|(name, spec)| Ok((name, spec.core()?)));
        let configs = configs.collect::<PyResult<_>>()?;
        let threads = default_threads(threads);
        let simd = Simd::from_env()?;
        let ranks = ranks.map(|ranks| ranks.0.clone()).unwrap_or_default();
        let tables = TableSet::new(configs, tier, Runtime::new(threads, simd)?, ranks)?;
        Ok(Self { core: py.detach(|| Wrapper::new(tables, device))?, outputs: Outputs::default() })
    }

    fn table(&self, name: &str) -> PyResult<Table> {
        let tables = Arc::clone(self.core.tables());
        Ok(Table { number: tables.number_of(name)?, tables })
    }

    /// Shrinks every table, and returns how many keys they have lost.
    fn shrink(&self, py: Python<'_>) -> PyResult<u64> {
        let tables = self.core()?.tables();
        interruptible(py, LONG, |cancel| tables.shrink(cancel))
    }

    #[getter]
    fn threads(&self) -> usize {
        self.core.table().pool().threads()
    }

    /// The number of its GPU, if it has one.
    #[getter]
    fn ordinal(&self) -> Option<u32> {
        self.core.ordinal()
    }

    /// All ranks must call it, or none.
    fn exchange_on_gpus(&self, allocate: Py<PyAny>, all_to_all: Py<PyAny>) {
        self.core.exchange_on_gpus(Box::new(PyGpuTransport { allocate, all_to_all }));
    }

    #[getter]
    fn exchanges_on_gpus(&self) -> bool {
        self.core.exchanges_on_gpus()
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

    fn pushed_tables(&self, py: Python<'_>) -> PyResult<Vec<bool>> {
        let core = self.core()?;
        Ok(py.detach(|| core.pushed_tables()))
    }

    /// The sample, how many records each of its own stands for, and the count of the rarest label.
    fn sample_by_label<'py>(
        &self,
        py: Python<'py>,
        labels: Vec<String>,
        per_stratum: f64,
    ) -> PyResult<(Vec<Batch>, Bound<'py, PyArray1<f64>>, f64)> {
        let wrapper = self.core()?;
        let sample = py.detach(|| wrapper.sample_by_label(&labels, per_stratum))?;
        let batches = sample.batches.into_iter().map(Batch).collect();
        Ok((batches, PyArray1::from_vec(py, sample.multiples), sample.rarest))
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
        what: Pull<'py>,
        out: Option<Bound<'py, PyArray3<f32>>>,
        team: Option<&PyOmpTeam>,
    ) -> PyResult<Bound<'py, PyArray3<f32>>> {
        let core = self.core()?;
        let (slots, shape) = self.select(&what)?;
        let batch = &what.batch.get().0;
        let spec = what.spec(&slots);
        let pull = |out: &mut [f32]| {
            OmpTeam::scoped(team.map(|team| team.0), || {
                core.pull(batch, spec, OutputArray::Host(out))
            })
        };
        let Some(out) = out else { return self.outputs.filled(py, shape, pull) };
        check_shape("out", out.shape(), shape)?;
        let unfit = || PyValueError::new_err("out must be writable, C-contiguous and not in use");
        let mut borrowed = out.try_readwrite().map_err(|_| unfit())?;
        let values = borrowed.as_slice_mut().ok().filter(|_| out.is_c_contiguous());
        let values = values.ok_or_else(unfit)?;
        py.detach(|| pull(values))?;
        Ok(out.clone())
    }

    /// Only queues the pull.
    fn pull_on_device(&self, py: Python<'_>, what: Pull<'_>, out: OnDevice) -> PyResult<()> {
        let core = self.core()?;
        let (slots, _) = self.select(&what)?;
        let out = out.array()?;
        let batch = &what.batch.get().0;
        let spec = what.spec(&slots);
        Ok(py.detach(|| core.pull(batch, spec, OutputArray::Device(out)))?)
    }

    /// On a GPU, it only queues the pull.
    fn pull_bfloat16(
        &self,
        py: Python<'_>,
        what: Pull<'_>,
        mut out: Bfloat16Output<'_>,
        team: Option<&PyOmpTeam>,
    ) -> PyResult<()> {
        let core = self.core()?;
        let (slots, shape) = self.select(&what)?;
        let batch = &what.batch.get().0;
        let spec = what.spec(&slots);
        let out = out.array(shape, spec.is_pooled)?;
        Ok(py.detach(|| OmpTeam::scoped(team.map(|team| team.0), || core.pull(batch, spec, out)))?)
    }

    /// Returns false if a bad gradient was skipped. A `count` of `None` counts what this pass has
    /// not counted yet.
    #[pyo3(signature = (gradients, count, loss_scale, team, gate=None))]
    fn push(
        &self,
        py: Python<'_>,
        gradients: Vec<PyGradient<'_>>,
        count: Option<bool>,
        loss_scale: f32,
        team: Option<&PyOmpTeam>,
        gate: Option<u64>,
    ) -> PyResult<bool> {
        let core = self.core()?;
        let selected =
            gradients.iter().map(|one| self.select(&one.pull)).collect::<Result<Vec<_>>>()?;
        let mut checked = Vec::new();
        for (gradient, (slots, shape)) in gradients.iter().zip(&selected) {
            let PyGradient { pull, values, shows, clicks } = gradient;
            if let GradientValues::Float32(Floats::Host(array)) = values {
                check_shape("grad", array.shape(), *shape)?;
            }
            checked.push(Gradient {
                batch: &pull.batch.get().0,
                spec: pull.spec(slots),
                values: match values {
                    GradientValues::Float32(values) => values.input()?,
                    GradientValues::Bfloat16(values) => {
                        values.array(*shape, pull.keys.is_none())?
                    }
                },
                shows: shows.as_ref().map(Floats::input).transpose()?,
                clicks: clicks.as_ref().map(Floats::input).transpose()?,
            });
        }
        let counting =
            count.map_or(Counting::Once, |all| if all { Counting::All } else { Counting::None });
        let push = || core.push(&checked, StepOptions { counting, loss_scale, gate });
        Ok(py.detach(|| OmpTeam::scoped(team.map(|team| team.0), push))?)
    }
}
