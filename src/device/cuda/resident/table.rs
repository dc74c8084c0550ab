//! One table's part of the open pass, from its upload to its write-back.

use std::sync::Arc;

use super::overlap::{Background, Earlier, StagedTable};
use super::rows::{CopyLayout, TableCopy, after_the_pass};
use super::segment::{Cut, Cutter, Segment};
use super::{HostKeys, RecordList, ResidentOrder, RowFormat, allocate_within, room_for_whole};
use crate::device::cuda::params::Source;
use crate::device::cuda::queue::{Lane, Queue, Stream};
use crate::device::cuda::scratch::ArenaLayout;
use crate::device::{BatchCache, Lookup, PullSpec, SparseFeatures};
use crate::error::{Error, Result};
use crate::indices::RecordIndices;
use crate::runtime::Cancel;
use crate::table::{PinnedRows, RowTransfer, Table};

/// Records whose admission one task draws.
const DRAWN_RECORDS: usize = 1024;

pub struct TableOnGpu {
    pinned: PinnedRows,
    /// `None` only if the pass is cut.
    resident: Option<Earlier>,
    /// `None` if the GPU has the whole pass.
    cutter: Option<Cutter>,
    segment: Option<Segment>,
    /// The address of the count of keys that steps have created without being waited for.
    pub unread_keys: u64,
    pub has_unread_keys: bool,
    /// Keys that steps have created in this copy. The table's `len` has them already.
    new_keys: u64,
    pub is_changed: bool,
}

impl TableOnGpu {
    pub fn begin(
        queue: &mut Queue<'_>,
        pinned: &PinnedRows,
        features: SparseFeatures<'_>,
        staged: Option<StagedTable>,
        unread_keys: u64,
        cancel: &Cancel,
    ) -> Result<Self> {
        let table = pinned.table();
        let mut own = Self {
            pinned: pinned.clone(),
            resident: None,
            cutter: None,
            segment: None,
            unread_keys,
            has_unread_keys: false,
            new_keys: 0,
            is_changed: false,
        };
        queue.fill(unread_keys, 0, size_of::<u64>())?;
        table.check_write_back()?;
        let (copy, earlier) = match staged.filter(|it| Some(it.pin) == features.pin_id()) {
            Some(StagedTable { copy, earlier, .. }) => {
                (copy, earlier.filter(|earlier| earlier.version == table.version()))
            }
            None => {
                // That frees the earlier pass's memory.
                table.wait_for_write_back()?;
                let keys = HostKeys::of_all(&features)?;
                let mut arena = ArenaLayout::default();
                let layout = CopyLayout::new(&mut arena, pinned, &keys, None, cancel)?;
                let Some(memory) = allocate_within(queue, &arena, room_for_whole(queue)?)? else {
                    let bytes_per_record = arena.bytes() as f64 / features.record_count as f64;
                    return Ok(Self { cutter: Some(Cutter { bytes_per_record }), ..own });
                };
                (layout.upload_keys(queue, memory, table, &keys, None, cancel)?, None)
            }
        };
        match earlier {
            Some(earlier) => copy.carry_from(queue, &earlier.copy)?,
            None => own.upload_rows(queue, &copy, cancel)?,
        }
        own.adopt(queue, copy, &features, RecordIndices::range(0..features.record_count))?;
        Ok(own)
    }

    pub fn table(&self) -> &Table {
        self.pinned.table()
    }

    pub fn format(&self) -> RowFormat {
        RowFormat::new(self.table().layout())
    }

    /// Rises whenever the GPU gets other rows.
    pub fn version(&self) -> u64 {
        self.resident.as_ref().map_or(0, |resident| resident.version)
    }

    pub fn row_count(&self) -> usize {
        self.resident.as_ref().map_or(0, |resident| resident.copy.numbering.count())
    }

    /// Only the fields that describe all its records are set.
    pub fn source(&self) -> Source {
        self.resident.as_ref().map(|resident| resident.copy.source).unwrap_or_default()
    }

    /// The number of the first batch that the GPU does not have, of the sweep that it has.
    pub fn end_of_batches(&self) -> usize {
        self.segment.as_ref().map_or(usize::MAX, Segment::end)
    }

    /// `None` if the pass is cut.
    pub fn carry(&self) -> Option<(Earlier, PinnedRows)> {
        let whole = self.resident.clone().filter(|_| self.cutter.is_none())?;
        Some((whole, self.pinned.clone()))
    }

    /// Brings the batches' keys and rows to the GPU, if they are not there.
    pub fn locate<'a>(
        &mut self,
        queue: &mut Queue<'_>,
        lookups: &[Lookup<'a>],
        order: Option<&ResidentOrder>,
    ) -> Result<Vec<RecordList<'a>>> {
        let own_pin = Some(self.pinned.row_numbers().id());
        if lookups.iter().any(|lookup| lookup.features.pin_id() != own_pin) {
            return Err(Error::state(
                "these row numbers are not those that the open pass has pinned",
            ));
        }
        let wanted: Vec<_> = lookups.iter().map(|lookup| (lookup.records, lookup.place)).collect();
        if self.cutter.is_none() {
            return Ok(wanted.iter().map(|it| RecordList::of(it.0, it.1, order)).collect());
        }
        if let Some(lists) = self.segment.as_ref().and_then(|segment| segment.find(&wanted)) {
            return Ok(lists);
        }
        self.write_back_now(queue)?;
        let (Some(cutter), Some(Lookup { features, .. })) = (&mut self.cutter, lookups.first())
        else {
            return Ok(Vec::new());
        };
        let never = &Cancel::default();
        let plan = |records: &[u32], arena: &mut ArenaLayout| {
            let cache = BatchCache::default();
            let keys = gathered(features, records, &cache)?;
            let layout = CopyLayout::new(arena, &self.pinned, &keys, None, never)?;
            Ok((records.to_vec(), cache, layout))
        };
        let Cut { segment, lists, plan: (records, cache, layout), memory } =
            cutter.cut(queue, &wanted, plan)?;
        let keys = gathered(features, &records, &cache)?;
        let copy = layout.upload_keys(queue, memory, self.table(), &keys, None, never)?;
        self.upload_rows(queue, &copy, never)?;
        self.adopt(queue, copy, features, RecordIndices::Listed(&records))?;
        self.segment = segment;
        Ok(lists)
    }

    pub fn count_new_keys(&mut self, count: u64) {
        self.new_keys += count;
        self.table().adjust_len(count.cast_signed());
    }

    /// Waits for the GPU, if there are any.
    pub fn read_new_keys(&mut self, queue: &mut Queue<'_>) -> Result<()> {
        if std::mem::take(&mut self.has_unread_keys) {
            let mut count = [0];
            queue.download(self.unread_keys, &mut count)?;
            self.count_new_keys(count[0]);
            queue.fill(self.unread_keys, 0, size_of::<u64>())?;
        }
        Ok(())
    }

    /// If a load has taken a carry, another pass is coming, and the rows go back beside it.
    pub fn end(mut self, lane: &mut Lane, background: &Arc<Background>) -> Result<()> {
        let is_followed = self.resident.as_ref().is_some_and(|it| Arc::strong_count(&it.copy) > 1);
        let outcome = if is_followed && self.is_changed && background.prepare_write_back() {
            // This waits for the pushes behind a gate. Any other has been waited for already.
            lane.on(Stream::Own, |queue| self.read_new_keys(queue)).map(|()| {
                if let Some(Earlier { copy, version }) = self.resident.take() {
                    let transfer = RowTransfer::from_device(&self.pinned, version);
                    background.write_back(copy, transfer, std::mem::take(&mut self.new_keys));
                }
            })
        } else {
            lane.on(Stream::Own, |queue| self.write_back_now(queue))
        };
        // Keys whose rows could not even set out are lost.
        self.table().adjust_len(-self.new_keys.cast_signed());
        outcome.map_err(after_the_pass)
    }

    /// Also frees the copy, unless a load has it too.
    fn write_back_now(&mut self, queue: &mut Queue<'_>) -> Result<()> {
        self.read_new_keys(queue)?;
        self.segment = None;
        let Some(Earlier { copy, version }) = self.resident.take() else { return Ok(()) };
        if !std::mem::take(&mut self.is_changed) {
            return Ok(());
        }
        let transfer = RowTransfer::from_device(&self.pinned, version);
        copy.write_back(queue, &transfer, std::mem::take(&mut self.new_keys))
    }

    fn upload_rows(&self, queue: &mut Queue<'_>, copy: &TableCopy, cancel: &Cancel) -> Result<()> {
        let transfer = RowTransfer::to_device(&self.pinned, None).ok_or(Error::Cancelled)?;
        self.table().check_write_back()?;
        copy.upload_rows(queue, &transfer, 0..copy.numbering.count(), cancel)
    }

    /// The draws of admission depend on the passes before, so they cannot be staged.
    fn adopt(
        &mut self,
        queue: &mut Queue<'_>,
        copy: TableCopy,
        features: &SparseFeatures<'_>,
        records: RecordIndices<'_>,
    ) -> Result<()> {
        if let Some(admission) = features.admission {
            let pool = self.table().pool();
            let draw = |first: usize| {
                admission.draw_all(records.slice(first..records.len().min(first + DRAWN_RECORDS)))
            };
            let draws: Vec<_> = pool.map((0..records.len()).step_by(DRAWN_RECORDS), draw).collect();
            queue.upload::<u8>(copy.source.admits, bytemuck::cast_slice(&draws.concat()))?;
        }
        self.resident = Some(Earlier { copy: Arc::new(copy), version: self.table().note_change() });
        Ok(())
    }
}

fn gathered<'a>(
    features: &SparseFeatures<'a>,
    records: &'a [u32],
    cache: &'a BatchCache,
) -> Result<HostKeys<'a>> {
    let lookup = Lookup::new(*features, RecordIndices::Listed(records), PullSpec::ALL, cache)?;
    Ok(HostKeys::of_batch(&lookup))
}
