//! Pull and push on row numbers, behind one trait for every kind of device.
//!
//! A device sees only arrays of row numbers, offsets and weights, and not where they came from. It
//! refuses row numbers that are not those which the open pass has pinned. That costs one comparison
//! a call, since the arrays name their pin.

mod batches;
mod cpu;
// The built-in models and the metrics, which use parts of it, are built only for the binding.
#[cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]
pub mod cuda;
mod jagged;
mod lookup;
mod memory;
#[cfg(test)]
mod tests;

pub(crate) use batches::{BatchPlace, Batches};
pub(crate) use jagged::{DrawAdmission, Jagged, SlotWeights, SparseFeatures, find_wraps};
pub use lookup::PullSpec;
pub(crate) use lookup::{BatchCache, Lookup};
pub use memory::{DenseArrays, DeviceArray, InputArray, OutputArray, Spacing};

use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::table::{PassRows, Step, Table};

/// The most shows that one occurrence may count.
pub(crate) const MAX_SHOWS: f32 = 1e9;

/// How a rank lays out a key's sum for its owner, in 32-bit words: its lowest slot id, and then as
/// floats its shows, its clicks and its gradient.
#[derive(Clone, Copy)]
pub(crate) struct SumFormat {
    /// Whether two more floats precede the gradient: the shows in uncounted slots, and the number
    /// of occurrences that admit the key.
    pub has_extras: bool,
    /// Of the gradient.
    pub width: usize,
}

impl SumFormat {
    pub fn new(table: &Table, features: &SparseFeatures<'_>) -> Self {
        let has_extras = table.config().has_admission() || features.is_counted.contains(&false);
        Self { has_extras, width: table.layout().columns(false) }
    }

    /// The words before the gradient.
    pub fn header(self) -> usize {
        if self.has_extras { 5 } else { 3 }
    }

    pub fn words(self) -> usize {
        self.header() + self.width
    }
}

/// The gradient of one pull. A step may have several.
#[derive(Clone, Copy)]
pub(crate) struct Push<'a> {
    pub lookup: Lookup<'a>,
    /// In the pull's shape. Show's and click's columns, if it has them, are ignored.
    pub gradient: InputArray<'a>,
    /// What each occurrence in a record counts. `None` means one show, or no click.
    pub shows: Option<InputArray<'a>>,
    pub clicks: Option<InputArray<'a>>,
    /// For each of its slots, whether the step has those occurrences already, from an earlier pull.
    pub is_repeat: &'a [bool],
    /// For each of its slots of each record, whether those occurrences count. `None` if all do.
    pub to_count: Option<&'a [bool]>,
    /// In a step with admission: for each occurrence, in the order of the pull's rows, whether it
    /// creates its key even without a click.
    pub admits: Option<&'a [bool]>,
}

impl<'a> Push<'a> {
    /// One in which each occurrence counts one show.
    pub fn of_gradient(lookup: Lookup<'a>, gradient: InputArray<'a>) -> Self {
        Self {
            lookup,
            gradient,
            shows: None,
            clicks: None,
            is_repeat: &[],
            to_count: None,
            admits: None,
        }
    }

    pub fn inputs(&self) -> impl Iterator<Item = InputArray<'a>> + use<'a> {
        [Some(self.gradient), self.shows, self.clicks].into_iter().flatten()
    }
}

/// Why a step changed nothing.
pub(crate) enum Refusal {
    /// The first value beyond the bound is in this row of this push's gradient.
    Gradient { push: usize, row: usize, value: f32 },
    /// Counts in a device's memory, which only that device could check, are out of range.
    Counts,
    /// No value is beyond the bound, but the sum of a key's, which is to go to another rank.
    Sum,
}

/// Where the rows in training live, and the code that works on them there.
///
/// Every call names rows by the table's own numbers, so callers need not know whether the device
/// works in place or on a copy.
pub(crate) trait Device: Send + Sync {
    /// Makes the rows of `features` available, be they a whole dataset's or one batch's. Until
    /// `end_pass`, every lookup must be on these features. After an error, no pass is open.
    fn begin_pass(
        &mut self,
        rows: &PassRows,
        features: SparseFeatures<'_>,
        cancel: &Cancel,
    ) -> Result<()>;

    fn pull(&self, rows: &PassRows, lookup: Lookup<'_>, out: OutputArray<'_>) -> Result<()>;

    /// What [`Self::push`] would refuse. It changes nothing, and takes the memory on a GPU that the
    /// push will need. So a step on several tables can be checked on all before it changes any.
    fn check(
        &mut self,
        rows: &PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>>;

    /// Updates each row once, or changes nothing and says why.
    fn push(
        &mut self,
        rows: &mut PassRows,
        pushes: &[Push<'_>],
        step: Step,
    ) -> Result<Option<Refusal>>;

    /// As [`Self::push`], of what other ranks have summed: one sum for each record of each lookup,
    /// whose records have one key each.
    fn push_sums(
        &mut self,
        rows: &mut PassRows,
        sums: &[(Lookup<'_>, InputArray<'_>)],
        format: SumFormat,
        step: Step,
    ) -> Result<Option<Refusal>>;

    /// Leaves every update in the table, or on its way there, which every later call waits for.
    fn end_pass(&mut self, rows: &mut PassRows) -> Result<()>;

    /// Whether it takes the draws from [`SparseFeatures::admission`], so that a push needs none.
    fn draws_admission(&self) -> bool;

    /// What pools rows and sums gradients for this device when the table is sharded over ranks.
    fn reducer(&self) -> &dyn Reducer;
}

/// The requesting rank's half of a sharded pull or push; each key's owner does the other half with
/// [`Device::pull`] and [`Device::push`].
///
/// Its lookups have been renumbered: they index the batch's distinct keys, and not the table,
/// which supplies only the layout and the threads.
pub(crate) trait Reducer {
    /// Pools `fetched`, which has each distinct key's row as a pull with counts gives it.
    fn pool(
        &self,
        table: &Table,
        fetched: &[f32],
        lookup: Lookup<'_>,
        out: OutputArray<'_>,
    ) -> Result<()>;

    /// Writes each key's sum over the pushes, which are all of one batch, into zeroed `sums`.
    /// Gradients are multiplied by `scale`. A key that no push has gets the slot id `NO_SLOT`.
    fn sum_by_key(
        &self,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
        format: SumFormat,
        sums: &mut [u32],
    ) -> Result<()>;

    /// What [`Device::push`] would refuse, were the rows this rank's own.
    fn find_refusal(
        &self,
        table: &Table,
        pushes: &[Push<'_>],
        scale: f32,
    ) -> Result<Option<Refusal>>;
}

pub(crate) fn cpu() -> Box<dyn Device> {
    Box::<cpu::Cpu>::default()
}

/// The number of the GPU in `"cuda"` or `"cuda:N"`, or `None` for `"cpu"`.
pub(crate) fn ordinal_of(name: &str) -> Result<Option<u32>> {
    let ordinal = match name.split_once(':') {
        None if name == "cpu" => return Ok(None),
        None if name == "cuda" => Some(0),
        Some(("cuda", number)) => number.parse().ok(),
        _ => None,
    };
    let unknown =
        || Error::Device(format!("device must be 'cpu', 'cuda' or 'cuda:N', not '{name}'"));
    ordinal.ok_or_else(unknown).map(Some)
}
