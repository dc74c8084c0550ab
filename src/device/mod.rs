//! Pull and push on row numbers, behind one trait for every kind of device.

mod cpu;
mod terms;

use crate::error::{Error, Result};
use crate::table::{Bags, PassRows, Step};

/// The gradient of one pull. A step may have several.
pub struct Push<'a> {
    pub bags: Bags<'a>,
    /// Each bag's cell, which is `record * slots.len() + slot`. `None` if bag `n` is cell `n`.
    pub cells: Option<&'a [u32]>,
    /// The number that rows store for each slot.
    pub slots: &'a [u32],
    /// For each slot, whether the step has its occurrences already, from an earlier pull.
    pub is_repeat: &'a [bool],
    /// One pulled row per bag. Show's and click's columns, if it has them, are ignored.
    pub gradient: &'a [f32],
    pub has_counts: bool,
    /// What each occurrence in a record counts. `None` means one show.
    pub shows: Option<&'a [f32]>,
    pub clicks: &'a [f32],
}

impl Push<'_> {
    /// A bag's record, and its slot's position in `slots`.
    #[inline]
    pub fn origin(&self, bag: usize) -> (usize, usize) {
        let (cell, slots) = (self.cells.map_or(bag as u32, |cells| cells[bag]), self.slots.len());
        ((cell / slots as u32) as usize, (cell % slots as u32) as usize)
    }
}

/// The first value of a step that is beyond the bound.
pub struct BadGradient {
    pub push: usize,
    pub bag: usize,
    pub value: f32,
}

/// Where the rows of the open pass live, and the code that works on them there.
///
/// Every call names rows by the table's own numbers, so callers need not know whether the device
/// works in place or on a copy.
pub trait Device: Send + Sync {
    /// `numbers` has the row of every key occurrence in the pass.
    fn begin_pass(&mut self, rows: &PassRows, numbers: &[u32]) -> Result<()>;

    /// Writes the sum of each bag's rows.
    fn pull(
        &self,
        rows: &PassRows,
        bags: Bags<'_>,
        has_counts: bool,
        out: &mut [f32],
    ) -> Result<()>;

    /// Updates each row once, or changes nothing and reports a bad gradient.
    fn push(
        &mut self,
        rows: &mut PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<BadGradient>>;

    /// Leaves every update in the table.
    fn end_pass(&mut self, rows: &mut PassRows) -> Result<()>;
}

pub fn open(name: &str) -> Result<Box<dyn Device>> {
    match name {
        "cpu" => Ok(Box::<cpu::Cpu>::default()),
        _ => Err(Error::Device(format!("device '{name}' is not available; this build has 'cpu'"))),
    }
}
