//! The work of a step: pulls, pushes, and what they share.

mod cells;
mod cursor;
mod dense;
mod grouping;
mod occurrences;
mod pull;
mod push;
mod ranks;
mod sort;

pub use cells::Selections;
pub use cursor::CursorState;
pub use grouping::Grouping;
pub use push::Stage;

use super::CudaState;
use super::params::Source;
use super::queue::{Queue, Stream};
use super::resident::{RecordList, TableOnGpu};
use crate::device::{InputArray, Lookup, OutputArray};
use crate::error::{Error, Result};

/// A lookup, and where its keys are on the GPU.
#[derive(Clone, Copy)]
struct Located<'a> {
    lookup: Lookup<'a>,
    source: Source,
    records: RecordList<'a>,
    /// The address of what replaces those two, or null.
    at_cursor: u64,
    /// The length of its list of occurrences, which at the cursor is padded.
    keys: usize,
}

fn no_pass() -> Error {
    Error::state("no pass is open on the GPU")
}

impl CudaState {
    pub(super) fn open_table(&mut self, table: usize) -> Result<&mut TableOnGpu> {
        self.tables[table].pass.as_mut().ok_or_else(no_pass)
    }

    /// Brings the lookups' rows to the GPU, if they are not there. Unless `lists_keys`, their keys
    /// are not counted.
    fn locate<'a>(
        &mut self,
        queue: &mut Queue<'_>,
        table: usize,
        lookups: &[Lookup<'a>],
        lists_keys: bool,
    ) -> Result<Vec<Located<'a>>> {
        lookups.iter().try_for_each(|lookup| self.cursor.check(lookup))?;
        let pass = self.tables[table].pass.as_mut().ok_or_else(no_pass)?;
        let lists = pass.locate(queue, lookups, self.order.as_ref())?;
        let source = pass.source();
        let at_cursor = self.cursor.source_address(table);
        let located = |(&lookup, records)| {
            let keys = if lists_keys { self.cursor.padded_keys(table, &lookup) } else { 0 };
            Located { lookup, source, records, at_cursor, keys }
        };
        Ok(lookups.iter().zip(lists).map(located).collect())
    }
}

pub fn stream_of_output(out: &OutputArray<'_>) -> Stream {
    match out {
        OutputArray::Device(array) | OutputArray::DeviceBfloat16(array, _) => {
            Stream::Foreign(array.stream)
        }
        OutputArray::Host(_) | OutputArray::HostBfloat16(..) => Stream::Own,
    }
}

/// That of the first which is on the GPU.
pub fn stream_of_inputs<'a>(inputs: impl IntoIterator<Item = InputArray<'a>>) -> Stream {
    let foreign = inputs.into_iter().find_map(|input| match input {
        InputArray::Device(array) | InputArray::DeviceBfloat16(array, _) => {
            Some(Stream::Foreign(array.stream))
        }
        InputArray::Host(_) | InputArray::HostBfloat16(..) => None,
    });
    foreign.unwrap_or(Stream::Own)
}
