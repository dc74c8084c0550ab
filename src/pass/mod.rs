//! Loads, begins and ends passes, and splits them into batches.
//!
//! A *pass* is a set of records that are loaded together, with their keys resolved to row numbers.
//! A *sweep* is one iteration over its batches.

mod admission;
mod batch;
mod blame;
mod by_slot;
mod counted;
mod dataset;
mod exchange;
mod features;
mod gradients;
mod label_sample;
mod load;
mod on_gpu;
mod refusal;
mod sample;
mod step;
mod survey;
mod sweep;
mod table_keys;
#[cfg(test)]
pub(crate) mod testing;
mod wrapper;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use xxhash_rust::xxh3::xxh3_64;

pub use batch::Batch;
pub use blame::{Blame, at_line};
pub use by_slot::{SlotMemory, SlotStep};
pub use dataset::{Dataset, DonorSource, Shuffle};
pub use gradients::{Counting, Gradient, StepOptions};
pub use label_sample::LabelSample;
pub use load::{LoadReport, SharedReader};
pub use on_gpu::CapturedStep;
pub use survey::{KeyCounts, SlotCounts, Spellings, Survey, SurveyPlan};
pub use sweep::{BatchSizes, Sweep};
pub use wrapper::Wrapper;

use admission::PassAdmission;
use features::FeatureLayout;
use table_keys::RankData;

use crate::device::SparseFeatures;
use crate::error::{Error, Result};
use crate::input::{Records, Slot};
use crate::table::{RowNumbers, TableSet};

/// Totals over all ranks.
#[derive(Clone, Copy)]
pub struct PassSize {
    pub records: usize,
    /// Key occurrences in embedded slots.
    pub keys: usize,
}

/// The data of an open pass. The wrapper owns it; batches refer to it weakly, so that one kept
/// after the pass has ended keeps no memory alive.
pub struct Pass {
    data: RankData,
    tables: Vec<TableInPass>,
    is_on_cpu: bool,
    /// A thread that is preparing a batch can keep the data alive past the end.
    has_ended: AtomicBool,
    schema_digest: OnceLock<u64>,
}

struct TableInPass {
    /// The table's row for each key that this rank owns.
    numbers: Arc<RowNumbers>,
    batch_layout: FeatureLayout,
    /// `None` if the table admits every key.
    admission: Option<PassAdmission>,
    /// With other ranks: of the keys that they request from this one.
    requested_layout: Option<FeatureLayout>,
}

fn pass_has_ended() -> Error {
    Error::state("the pass that this batch belongs to has ended")
}

impl Pass {
    fn new(data: RankData, set: &TableSet, numbers: Vec<Arc<RowNumbers>>, is_on_cpu: bool) -> Self {
        let records = &data.records;
        let tables =
            data.tables.iter().zip(numbers).zip(set.tables()).map(|((keys, numbers), table)| {
                TableInPass {
                    numbers,
                    admission: PassAdmission::new(&data, &keys.slots, table),
                    batch_layout: FeatureLayout::new(records, &keys.slots, keys.shape(records)),
                    requested_layout: keys.routing.as_ref().map(|routing| {
                        FeatureLayout::new(&routing.requested, &[0], &routing.requested.keys.shape)
                    }),
                }
            });
        Self {
            tables: tables.collect(),
            data,
            is_on_cpu,
            has_ended: false.into(),
            schema_digest: OnceLock::new(),
        }
    }

    fn if_open(pass: &Weak<Self>) -> Result<Arc<Self>> {
        let is_open = |pass: &Arc<Self>| !pass.has_ended.load(Ordering::Relaxed);
        pass.upgrade().filter(is_open).ok_or_else(pass_has_ended)
    }

    pub fn records(&self) -> &Records {
        &self.data.records
    }

    /// The same for two passes whose slots are.
    fn schema_digest(&self) -> u64 {
        let schema = &self.records().schema;
        let digest = || xxh3_64(format!("{:?}", (schema.slots(), schema.places())).as_bytes());
        *self.schema_digest.get_or_init(digest)
    }

    pub fn size(&self) -> PassSize {
        self.data.size
    }

    /// A table's slots, as indices among the embedded ones.
    pub fn slots_of(&self, table: usize) -> &[usize] {
        &self.data.tables[table].slots
    }

    /// The same slots themselves.
    pub fn embedded_in(&self, table: usize) -> impl Iterator<Item = &Slot> {
        let embedded = self.records().schema.embedded().enumerate();
        let slots = self.slots_of(table);
        embedded.filter(|(index, _)| slots.binary_search(index).is_ok()).map(|(_, slot)| slot)
    }

    /// An embedded slot's table, and its index among that table's slots.
    pub fn locate_slot(&self, name: &str) -> Result<(usize, u32)> {
        let index = self.records().schema.embedded_index(name)?;
        let in_table =
            |table| Some((table, self.slots_of(table).binary_search(&index).ok()? as u32));
        (0..self.tables.len()).find_map(in_table).ok_or_else(|| Error::state("a slot has no table"))
    }

    /// This rank's records. With other ranks, their numbers index the routing and not the table.
    fn batch_features(&self, table: usize) -> SparseFeatures<'_> {
        let TableInPass { numbers, batch_layout, admission, .. } = &self.tables[table];
        let keys = &self.data.tables[table];
        let shape = keys.shape(self.records());
        match &keys.routing {
            Some(routing) => batch_layout.features(self.records(), shape, &routing.numbers, None),
            None => SparseFeatures {
                admission: admission.as_ref().map(|admission| admission as _),
                ..batch_layout.features(self.records(), shape, numbers, Some(numbers))
            },
        }
    }

    /// What the device has rows for. With other ranks, the keys that they request from this one.
    fn device_features(&self, table: usize) -> SparseFeatures<'_> {
        let TableInPass { numbers, requested_layout, .. } = &self.tables[table];
        match requested_layout.as_ref().zip(self.data.tables[table].routing.as_ref()) {
            Some((layout, routing)) => {
                let keys = &routing.requested;
                layout.features(keys, &keys.keys.shape, numbers, Some(numbers))
            }
            None => self.batch_features(table),
        }
    }
}
