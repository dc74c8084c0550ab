//! What only a wrapper on a GPU does: a batch's arrays there, steps that nothing waits for, and graphs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::gradients::check_len;
use super::step::Unconfirmed;
use super::wrapper::{OpenPass, WrapperState, no_open_pass};
use super::{Batch, Wrapper};
use crate::device::cuda::Cuda;
use crate::device::{DenseArrays, DeviceArray, PullSpec};
use crate::distributed::GpuTransport;
use crate::error::{Error, Result};
use crate::runtime::{read, write};

/// What the host has to note for each run of a step at the cursor: its pushes' parts.
pub struct CapturedStep(Vec<Vec<Unconfirmed>>);

impl WrapperState {
    fn require_gpu(&self) -> Result<&Arc<Cuda>> {
        self.gpu.as_ref().ok_or_else(|| Error::state("this wrapper has no GPU"))
    }
}

impl Wrapper {
    pub(crate) fn gpu(&self) -> Option<Arc<Cuda>> {
        read(&self.state).gpu.clone()
    }

    pub(crate) fn require_gpu(&self) -> Result<Arc<Cuda>> {
        read(&self.state).require_gpu().cloned()
    }

    /// From now on, rows and gradients go from GPU to GPU. All ranks must call it, or none.
    pub fn exchange_on_gpus(&self, transport: Box<dyn GpuTransport>) {
        self.gpu_transport.get_or_init(|| transport);
    }

    pub fn exchanges_on_gpus(&self) -> bool {
        self.gpu_transport.get().is_some()
    }

    /// `out` must have room for all of the batch's dense values.
    pub fn gather_dense(&self, batch: &Batch, out: DenseArrays) -> Result<()> {
        let state = read(&self.state);
        let records = state.pass_of(batch)?.pass.records();
        state.require_gpu()?.gather_dense(records, (batch.records(), batch.place()), out)
    }

    /// As [`Batch::lengths`], in 32 bits.
    pub fn lengths_on_gpu(
        &self,
        batch: &Batch,
        spec: PullSpec<'_>,
        out: DeviceArray,
    ) -> Result<()> {
        let state = read(&self.state);
        let lookup = batch.lookup(&state.pass_of(batch)?.pass, spec)?;
        check_len("out", out.len, lookup.cell_count())?;
        state.require_gpu()?.lengths(lookup, out)
    }

    /// The pushes behind a gate since the last [`Self::confirm`].
    pub fn unconfirmed_pushes(&self) -> usize {
        read(&self.state).open.as_ref().map_or(0, |open| open.unconfirmed.len())
    }

    /// Says that only so many of those came before the gate closed. It waits for them.
    pub fn confirm(&self, pushes: usize) -> Result<()> {
        let state = &mut *write(&self.state);
        let Some(OpenPass { tables, unconfirmed, .. }) = &mut state.open else { return Ok(()) };
        tables.iter_mut().for_each(|table| table.unconfirmed = 0);
        for Unconfirmed { table, counted } in unconfirmed.drain(..).take(pushes).flatten() {
            let table = &mut tables[table];
            table.rows.table().count_step();
            counted.iter().for_each(|(span, slots)| table.counted.insert(span.records(), slots));
        }
        state.require_gpu()?.read_new_keys()
    }

    /// Readies the cursor for this batch's step, which must follow on that stream. Returns false if
    /// the step cannot use the cursor.
    pub fn seek(&self, batch: &Batch, stream: usize) -> Result<bool> {
        let state = read(&self.state);
        let OpenPass { pass, tables, .. } = state.pass_of(batch)?;
        let mut parts = Vec::new();
        for (table, open) in tables.iter().enumerate() {
            // Such a step takes two pushes, with flags from the host between them.
            if open
                .counted
                .status_by_slot(batch.records())
                .any(|it| it.has_counted && it.has_uncounted)
            {
                return Ok(false);
            }
            let own = open.rows.table();
            let steps = own.counts_steps().then(|| own.steps().wrapping_add(open.unconfirmed));
            parts.push((batch.lookup(pass, PullSpec { table, ..PullSpec::ALL })?, steps));
        }
        state.require_gpu()?.seek(pass.records(), &parts, stream)
    }

    /// Two steps at the cursor with the same key and the same calls make the same launches.
    pub fn cursor_key(&self, batch: &Batch) -> Result<u64> {
        let state = read(&self.state);
        let OpenPass { pass, tables, .. } = state.pass_of(batch)?;
        let hasher = &mut DefaultHasher::new();
        state.require_gpu()?.hash_launches(hasher);
        (batch.len(), self.is_testing(), pass.schema_digest()).hash(hasher);
        for table in tables {
            table.counted.status_by_slot(batch.records()).for_each(|status| status.hash(hasher));
            table
                .rows
                .table()
                .config()
                .optimizers()
                .map(|it| it.learning_rate.to_bits())
                .hash(hasher);
        }
        Ok(hasher.finish())
    }

    /// Until [`Self::leave_cursor`], calls take their batch from the cursor.
    pub fn enter_cursor(&self, is_captured: bool) -> Result<()> {
        self.require_gpu().map(|gpu| gpu.enter_cursor(is_captured))
    }

    /// Takes back the pushes after the first `earlier`, for [`Self::note_step`] to add at each run.
    pub fn leave_cursor(&self, earlier: usize) -> Result<CapturedStep> {
        let state = &mut *write(&self.state);
        state.require_gpu()?.leave_cursor();
        let OpenPass { tables, unconfirmed, .. } = state.open.as_mut().ok_or_else(no_open_pass)?;
        let pushes = unconfirmed.split_off(earlier.min(unconfirmed.len()));
        pushes.iter().flatten().for_each(|part| tables[part.table].unconfirmed -= 1);
        Ok(CapturedStep(pushes))
    }

    /// Says that the step has been queued on that stream, for the batch that was sought.
    pub fn note_step(&self, step: &CapturedStep, batch: &Batch, stream: usize) -> Result<()> {
        let state = &mut *write(&self.state);
        state.pass_of(batch)?;
        let parts = step.0.iter().flatten();
        state.require_gpu()?.note_step(parts.map(|part| part.table), stream)?;
        let OpenPass { tables, unconfirmed, .. } = state.open.as_mut().ok_or_else(no_open_pass)?;
        for mut parts in step.0.iter().cloned() {
            for Unconfirmed { table, counted } in &mut parts {
                tables[*table].pushes += 1;
                tables[*table].unconfirmed += 1;
                counted.iter_mut().for_each(|(span, _)| *span = batch.span.clone());
            }
            unconfirmed.push(parts);
        }
        Ok(())
    }
}
