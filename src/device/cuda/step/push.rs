//! A push on a GPU: check the gradients, group the occurrences by row, sum and update.
//!
//! The host does nothing for each key. It reads back one word, or behind a gate nothing.

use super::no_pass;
use super::occurrences::StepBuffers;
use super::sort::rounds_for;
use crate::device::cuda::CudaState;
use crate::device::cuda::params::{THREADS, Update, Verdict};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::ArenaLayout;
use crate::device::{Push, Refusal};
use crate::error::Result;
use crate::table::Step;

/// What a push is to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Check,
    Update,
    /// Each record is one key's sum, with a header of that many words. Its rank has checked it.
    UpdateFromSums(usize),
}

impl CudaState {
    pub(in crate::device::cuda) fn push(
        &mut self,
        queue: &mut Queue<'_>,
        table: usize,
        pushes: &[Push<'_>],
        step: Step,
        stage: Stage,
    ) -> Result<Option<Refusal>> {
        let lookups: Vec<_> = pushes.iter().map(|push| push.lookup).collect();
        let mut located = self.locate(queue, table, &lookups, true)?;
        let state = &mut self.tables[table];
        let pass = state.pass.as_mut().ok_or_else(no_pass)?;
        let is_usual = matches!(pushes, [push] if is_usual(push));
        // A step at the cursor must go as the seek before it has expected.
        let expects_usual = located[0].at_cursor == 0 || state.is_grouped;
        if located[0].at_cursor == 0 && step.learn {
            state.is_grouped = is_usual;
        }
        if is_usual
            && expects_usual
            && let Some(source) = state.grouping.find(queue, pass, &located[0])?
        {
            located[0].source = source;
            if located[0].at_cursor != 0 {
                located[0].keys = state.grouping.capacity();
            }
        }
        located[0].source.step = step.number;
        let header = if let Stage::UpdateFromSums(words) = stage { Some(words) } else { None };
        let mut arena = ArenaLayout::default();
        let mut buffers =
            StepBuffers::new(&mut arena, pass.table().layout(), pushes, &located, header);
        let scratch = self.scratch.fit(queue, &arena)?;
        buffers.upload(queue, &mut self.selections, scratch)?;

        let verdict = match self.gate {
            Some(gate) => Verdict { status: pass.unread_keys, gate },
            None => {
                queue.fill(self.status, 0, size_of::<u64>())?;
                Verdict { status: self.status, gate: 0 }
            }
        };
        if header.is_none() && step.learn {
            buffers.check(queue, verdict, step.scale)?;
        }
        if stage != Stage::Check {
            pass.is_changed = true;
            pass.has_unread_keys |= self.gate.is_some();
            let runs = buffers.runs(queue, verdict, rounds_for(pass.row_count()))?;
            let update = Update {
                runs,
                scale: step.scale,
                counts: step.count.into(),
                learns: step.learn.into(),
                has_admission: step.has_admission.into(),
                ..pass.format().update(&pass.table().config())
            };
            queue.launch(update, runs.count as usize, THREADS)?;
        }
        if self.gate.is_some() {
            return Ok(None);
        }
        Ok(buffers.outcome(queue, self.status)?.map(|keys| pass.count_new_keys(keys)).err())
    }
}

/// Whether it can use occurrences that have been grouped ahead.
fn is_usual(push: &Push<'_>) -> bool {
    let spec = push.lookup.spec;
    spec.is_pooled
        && spec.slots.is_none()
        && !push.lookup.features.slot_ids.is_empty()
        && push.to_count.is_none()
        && push.admits.is_none()
}
