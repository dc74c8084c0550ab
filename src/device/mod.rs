//! Pull and push on row numbers, behind one trait for every kind of device.

mod cpu;

use crate::error::{Error, Result};
use crate::table::{Bags, PassRows, Step};

/// The gradient of a pooled pull.
pub struct Push<'a> {
    /// Record after record, one bag for each entry of `slots`.
    pub bags: Bags<'a>,
    /// The number that rows store for each slot.
    pub slots: &'a [u32],
    /// One pulled row per bag. Show's and click's columns are ignored.
    pub gradient: &'a [f32],
    /// One per record.
    pub clicks: &'a [f32],
    pub step: Step,
}

/// The position in [`Push::gradient`] of the first value beyond the bound.
pub struct BadGradient(pub usize);

/// Where the rows of the open pass live, and the code that works on them there.
///
/// Every call names rows by the table's own numbers, so callers need not know whether the device
/// works in place or on a copy.
pub trait Device: Send + Sync {
    /// `numbers` has the row of every key occurrence in the pass.
    fn begin_pass(&mut self, rows: &PassRows, numbers: &[u32]) -> Result<()>;

    /// Writes the sum of each bag's rows.
    fn pull(&self, rows: &PassRows, bags: Bags<'_>, out: &mut [f32]) -> Result<()>;

    /// Updates each row once, or changes nothing and reports a bad gradient.
    fn push(&mut self, rows: &mut PassRows, push: &Push<'_>) -> Result<Option<BadGradient>>;

    /// Leaves every update in the table.
    fn end_pass(&mut self, rows: &mut PassRows) -> Result<()>;
}

pub fn open(name: &str) -> Result<Box<dyn Device>> {
    match name {
        "cpu" => Ok(Box::<cpu::Cpu>::default()),
        _ => Err(Error::Device(format!("device '{name}' is not available; this build has 'cpu'"))),
    }
}
