//! Which record of a batch made its step fail, and the file and line that it came from.

use super::Batch;
use crate::error::{BadLine, Error, Result};
use crate::input::Records;
use crate::runtime::lock;

/// What is known of a step that failed, or was skipped, because of its records.
#[derive(Clone, Default)]
pub struct Blame {
    /// Its number in the batch.
    pub record: Option<usize>,
    pub slot: Option<String>,
}

impl Blame {
    pub fn record(record: usize) -> Self {
        Self { record: Some(record), slot: None }
    }
}

/// Gives an [`Error::Data`] the file and line of a record of the pass, if it has any.
pub fn at_line(error: Error, records: &Records, record: usize, slot: Option<String>) -> Error {
    let location = records.origins.locate(record);
    match (error, location.and_then(|at| Some((at.path, at.line?, at.is_row)))) {
        (Error::Data(cause), Some((path, line, is_row))) => {
            Error::Line(Box::new(BadLine { path: path.to_owned(), line, is_row, slot, cause }))
        }
        (error, _) => error,
    }
}

impl Batch {
    /// Stores it for [`Self::take_blame`]. Returns a function that adds the record's line to an
    /// error.
    pub fn blame(&self, blame: Blame) -> impl FnOnce(Error) -> Error {
        *lock(&self.blame) = Some(blame.clone());
        move |error| match (self.pass(), blame.record) {
            (Ok(pass), Some(at)) => {
                at_line(error, pass.records(), self.records().get(at), blame.slot)
            }
            _ => error,
        }
    }

    pub fn take_blame(&self) -> Option<Blame> {
        lock(&self.blame).take()
    }

    /// For each record, the greatest magnitude among its own weight and those of its keys.
    pub fn largest_weights(&self) -> Result<Vec<f32>> {
        let pass = self.pass()?;
        let Records { schema, floats, dense_floats, .. } = pass.records();
        let largest = |record| {
            let of_keys =
                schema.weighted().iter().flat_map(|pair| floats.cell(record, pair.floats));
            let own = schema.weight_cell().map_or(&[][..], |cell| dense_floats.cell(record, cell));
            of_keys.chain(own).fold(0.0, |largest, weight| weight.abs().max(largest))
        };
        Ok(self.records().iter().map(largest).collect())
    }
}
