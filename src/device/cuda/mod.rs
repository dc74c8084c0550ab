//! An NVIDIA GPU, which trains on a compact copy of the open pass's rows.

mod cells;
mod driver;
mod params;
mod pull;
mod push;
mod queue;
mod resident;
mod row;
mod scratch;

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

pub use driver::{DriverInfo, GpuInfo, PTX, probe};
use push::Stage;
use queue::{Gpu, Stream};
use resident::ResidentPass;
use scratch::Scratch;

use super::cpu::HostReducer;
use super::{Device, InputArray, Lookup, OutputArray, Push, Reducer, Refusal, SparseFeatures};
use crate::error::{Error, Result};
use crate::runtime::{Cancel, lock};
use crate::table::{PassRows, Step};

struct CudaState {
    gpu: Gpu,
    scratch: Scratch,
    pass: Option<ResidentPass>,
}

/// Pulls share the scratch memory, so a mutex serializes them.
pub(super) struct Cuda(Mutex<CudaState>);

impl Cuda {
    pub fn open(ordinal: u32) -> Result<Self> {
        Ok(Self(Mutex::new(CudaState {
            gpu: Gpu::open(ordinal)?,
            scratch: Scratch::default(),
            pass: None,
        })))
    }
}

impl CudaState {
    /// Returns the number of new keys, unless it refuses the step.
    fn step(
        &mut self,
        rows: &PassRows,
        pushes: &[Push<'_>],
        step: Step,
        until: Stage,
    ) -> Result<Result<u64, Refusal>> {
        let Self { gpu, scratch, pass } = self;
        let pass = pass.as_mut().ok_or_else(no_pass)?;
        pushes.iter().try_for_each(|push| rows.check_pin(push.lookup.features.pin_id()))?;
        let mut inputs =
            pushes.iter().flat_map(|push| [Some(push.gradient), push.shows, push.clicks]);
        let foreign = inputs.find_map(|input| match input? {
            InputArray::Device(array) => Some(Stream::Foreign(array.stream)),
            InputArray::Host(_) => None,
        });
        pass.is_changed |= until == Stage::Update;
        let outcome = gpu.on(foreign.unwrap_or(Stream::Work), |queue| {
            push::push(queue, scratch, pass, rows.table(), pushes, step, until)
        })?;
        Ok(outcome.inspect(|new_keys| pass.new_keys += new_keys))
    }
}

fn no_pass() -> Error {
    Error::state("no pass is open on the GPU")
}

impl Device for Cuda {
    fn ordinal(&self) -> Option<u32> {
        Some(lock(&self.0).gpu.context.ordinal)
    }

    fn begin_pass(
        &mut self,
        rows: &PassRows,
        features: SparseFeatures<'_>,
        cancel: &Cancel,
    ) -> Result<()> {
        rows.check_pin(features.pin_id())?;
        let CudaState { gpu, pass, .. } = &mut *lock(&self.0);
        *pass =
            Some(gpu.on(Stream::Transfer, |queue| {
                ResidentPass::upload(queue, rows, features, cancel)
            })?);
        Ok(())
    }

    fn pull(&self, rows: &PassRows, lookup: Lookup<'_>, out: OutputArray<'_>) -> Result<()> {
        let CudaState { gpu, scratch, pass } = &mut *lock(&self.0);
        let pass = pass.as_ref().ok_or_else(no_pass)?;
        rows.check_pin(lookup.features.pin_id())?;
        let stream = if let OutputArray::Device(array) = out {
            Stream::Foreign(array.stream)
        } else {
            Stream::Work
        };
        gpu.on(stream, |queue| pull::pull(queue, scratch, pass, rows.table(), lookup, out))
    }

    fn check(
        &mut self,
        rows: &PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>> {
        Ok(lock(&self.0).step(rows, pushes, step, Stage::Check)?.err())
    }

    fn push(
        &mut self,
        rows: &mut PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>> {
        let outcome = lock(&self.0).step(rows, pushes, step, Stage::Update)?;
        Ok(outcome.map(|new_keys| rows.adjust_len(new_keys.cast_signed())).err())
    }

    fn end_pass(&mut self, rows: &mut PassRows) -> Result<()> {
        let CudaState { gpu, pass, .. } = &mut *lock(&self.0);
        let pass = pass.take().ok_or_else(no_pass)?;
        let created = AtomicU64::new(0);
        let outcome = gpu.on(Stream::Transfer, |queue| pass.download(queue, rows, &created));
        rows.adjust_len(created.into_inner().wrapping_sub(pass.new_keys).cast_signed());
        outcome.map_err(|error| match error {
            Error::Device(cause) => Error::Device(format!(
                "{cause}; the pass has ended, and the rows that did not come back are as they were \
                 before it"
            )),
            other => other,
        })
    }

    /// The transport between ranks carries host memory, so the CPU pools and sums.
    fn reducer(&self) -> &dyn Reducer {
        &HostReducer
    }
}
