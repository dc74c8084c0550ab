//! Pull and push on row numbers, behind one trait for every kind of device.

mod cpu;
pub mod cuda;
mod lookup;
mod memory;

pub use cpu::{Cpu, Gathered, SUM_FIELDS};
pub use lookup::{Lookup, PassData, Pick};
pub use memory::{DeviceArray, Input, Output};

use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::table::{PassRows, Step};

/// The most shows that one occurrence may count.
pub const MOST_SHOWS: f32 = 1e9;

/// The gradient of one pull. A step may have several.
#[derive(Clone, Copy)]
pub struct Push<'a> {
    pub lookup: Lookup<'a>,
    /// In the pull's shape. Show's and click's columns, if it has them, are ignored.
    pub gradient: Input<'a>,
    /// What each occurrence in a record counts. `None` means one show, or no click.
    pub shows: Option<Input<'a>>,
    pub clicks: Option<Input<'a>>,
    /// The slot of each record, in a step whose one push has a key's sum for each: with shows, and
    /// without the columns of counts.
    pub record_slots: Option<&'a [u32]>,
    /// For each of its slots, whether the step has those occurrences already, from an earlier pull.
    pub is_repeat: &'a [bool],
    /// For each of its slots of each record, whether those occurrences count. `None` if all do.
    pub is_counted: Option<&'a [bool]>,
}

/// Why a step changed nothing.
pub enum Refusal {
    /// The first value beyond the bound is in this row of this push's gradient.
    Gradient { push: usize, row: usize, value: f32 },
    /// Counts in a device's memory, which only that device could check, are out of range.
    Counts,
}

/// Where the rows of the open pass live, and the code that works on them there.
///
/// Every call names rows by the table's own numbers, so callers need not know whether the device
/// works in place or on a copy.
pub trait Device: Send + Sync {
    /// The number of its GPU, if it is one.
    fn ordinal(&self) -> Option<u32>;

    /// After an error, no pass is open on the device.
    fn begin_pass(&mut self, rows: &PassRows, data: PassData<'_>, cancel: &Cancel) -> Result<()>;

    fn pull(&self, rows: &PassRows, lookup: Lookup<'_>, out: Output<'_>) -> Result<()>;

    /// Updates each row once, or changes nothing and says why.
    fn push(
        &mut self,
        rows: &mut PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>>;

    /// Leaves every update in the table.
    fn end_pass(&mut self, rows: &mut PassRows) -> Result<()>;
}

/// `"cpu"`, `"cuda"` or `"cuda:N"`.
pub fn open(name: &str) -> Result<Box<dyn Device>> {
    let ordinal = match name.split_once(':') {
        None if name == "cpu" => return Ok(Box::<cpu::Cpu>::default()),
        None if name == "cuda" => Some(0),
        Some(("cuda", number)) => number.parse().ok(),
        _ => None,
    };
    let unknown =
        || Error::Device(format!("device must be 'cpu', 'cuda' or 'cuda:N', not '{name}'"));
    Ok(Box::new(cuda::Cuda::open(ordinal.ok_or_else(unknown)?)?))
}
