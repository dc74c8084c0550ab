//! A pass's keys, table by table.
//!
//! Each table sees only its own slots, as it would in a wrapper of its own. With one table those
//! are the records' own keys, and nothing is copied.

use std::sync::{Arc, Mutex};

use super::PassSize;
use super::exchange::Routing;
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result};
use crate::input::{Column, Records, Shape};
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, lock};
use crate::table::{PinnedRows, RowNumbers, TableSet};

/// One table's part of a rank's records.
pub(super) struct TableKeys {
    /// The indices of its slots among the embedded ones, rising.
    pub slots: Vec<usize>,
    /// `None` if it has every slot.
    shape: Option<Shape>,
    /// The copy of its keys that was made with the shape, until the first pin has used it.
    unpinned: Mutex<Option<Buffer<u64>>>,
    /// Present if there are other ranks.
    pub routing: Option<Routing>,
}

impl TableKeys {
    fn new(
        records: &Records,
        slots: Vec<usize>,
        tables: &TableSet,
        ranks: &Ranks,
        cancel: &Cancel,
    ) -> Result<Self> {
        let is_some = slots.len() < records.schema.widths().keys;
        let own =
            is_some.then(|| records.keys.select(records.len(), &slots, cancel)).transpose()?;
        let keys = &own.as_ref().unwrap_or(&records.keys).values;
        let routing = Routing::new(keys, tables.runtime(), ranks, cancel)?;
        let (shape, unpinned) = own.map(|Column { shape, values }| (shape, values)).unzip();
        let unpinned = Mutex::new(unpinned.filter(|_| routing.is_none()));
        Ok(Self { slots, shape, unpinned, routing })
    }

    /// How its keys divide into records and slots.
    pub fn shape<'a>(&'a self, records: &'a Records) -> &'a Shape {
        self.shape.as_ref().unwrap_or(&records.keys.shape)
    }

    /// A copy of the keys that need rows, unless the records or the routing have them as they are.
    fn copy(&self, records: &Records, cancel: &Cancel) -> Result<Option<Buffer<u64>>> {
        if self.shape.is_none() || self.routing.is_some() {
            return Ok(None);
        }
        let select = || records.keys.select(records.len(), &self.slots, cancel).map(|it| it.values);
        lock(&self.unpinned).take().map_or_else(select, Ok).map(Some)
    }
}

/// This rank's records, and each table's part of them.
#[derive(Clone)]
pub(super) struct RankData {
    pub records: Arc<Records>,
    pub tables: Arc<[TableKeys]>,
    pub size: PassSize,
    /// Makes the records' positions distinct from those of the other ranks.
    first_position: usize,
}

impl RankData {
    pub fn new(
        records: Records,
        tables: &TableSet,
        ranks: &Ranks,
        cancel: &Cancel,
    ) -> Result<Self> {
        let mut slots_by_table = vec![Vec::new(); tables.tables().len()];
        for (index, slot) in records.schema.embedded().enumerate() {
            let table = slot.table.as_ref().map_or(Ok(0), |name| tables.number_of(name));
            let table =
                table.map_err(|cause| Error::Argument(format!("slot '{}': {cause}", slot.name)))?;
            slots_by_table[table].push(index);
        }
        let split = |slots| TableKeys::new(&records, slots, tables, ranks, cancel);
        let by_table = slots_by_table.into_iter().map(split).collect::<Result<_>>()?;
        let sizes = ranks.all_gather(Op::COUNT_KEYS, (records.len(), records.keys.values.len()))?;
        let lower_ranks = if records.origins.is_as_read() { &sizes[..ranks.rank()] } else { &[] };
        Ok(Self {
            first_position: lower_ranks.iter().map(|size| size.0).sum(),
            size: PassSize {
                records: sizes.iter().map(|size| size.0).sum(),
                keys: sizes.iter().map(|size| size.1).sum(),
            },
            records: Arc::new(records),
            tables: by_table,
        })
    }

    /// Where a record stood in the pass of all ranks, before any shuffle.
    pub fn position(&self, record: usize) -> usize {
        self.first_position + self.records.origins.position(record)
    }

    /// For each table, the rows of the keys that this rank owns.
    pub fn pin_keys(
        &self,
        tables: &TableSet,
        recycled: Vec<Arc<RowNumbers>>,
        cancel: &Cancel,
    ) -> Result<Vec<PinnedRows>> {
        let copies = self.tables.iter().map(|table| table.copy(&self.records, cancel));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let keys = self.tables.iter().zip(&copies).map(|(table, copy)| {
            let records =
                table.routing.as_ref().map_or(&*self.records, |routing| &routing.requested);
            &**copy.as_ref().unwrap_or(&records.keys.values)
        });
        tables.pin_keys(&keys.collect::<Vec<_>>(), recycled, cancel)
    }
}

pub(super) fn row_numbers(pins: &[PinnedRows]) -> Vec<Arc<RowNumbers>> {
    pins.iter().map(|pinned| Arc::clone(pinned.row_numbers())).collect()
}
