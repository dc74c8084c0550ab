//! A pass's dense slots, its labels among them.

use super::segment::{Cut, Cutter, Segment, Wanted};
use super::{RecordList, ResidentOrder, allocate_within, room_for_whole};
use crate::device::cuda::driver::Owned;
use crate::device::cuda::params::DenseSource;
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::input::Records;

/// The dense floats and integers of some records, record by record.
pub struct DenseSlots {
    _memory: Owned<u64>,
    source: DenseSource,
}

impl DenseSlots {
    /// `None` if they need more than `room` bytes.
    pub fn upload_all(
        queue: &mut Queue<'_>,
        records: &Records,
        room: usize,
    ) -> Result<Option<Self>> {
        let mut arena = ArenaLayout::default();
        let places = lay_out(records, records.len(), &mut arena);
        let Some(memory) = allocate_within(queue, &arena, room)? else { return Ok(None) };
        let values = (&*records.dense_floats.values, &*records.dense_ints.values);
        Self::upload(queue, memory, places, values).map(Some)
    }

    fn upload(
        queue: &mut Queue<'_>,
        memory: Owned<u64>,
        places: [ArenaOffset; 2],
        values: (&[f32], &[u64]),
    ) -> Result<Self> {
        let [floats, ints] = places.map(|place| place.within(memory.handle));
        queue.upload(floats, values.0)?;
        queue.upload(ints, values.1)?;
        Ok(Self { _memory: memory, source: DenseSource { floats, ints, ..Default::default() } })
    }
}

fn lay_out(records: &Records, count: usize, arena: &mut ArenaLayout) -> [ArenaOffset; 2] {
    let widths = records.schema.widths();
    [arena.add::<f32>(count * widths.dense_floats), arena.add::<u64>(count * widths.dense_ints)]
}

pub struct DenseOnGpu {
    slots: Option<DenseSlots>,
    /// `None` if the GPU has them all.
    cutter: Option<Cutter>,
    segment: Option<Segment>,
}

impl DenseOnGpu {
    pub fn begin(
        queue: &mut Queue<'_>,
        records: &Records,
        staged: Option<DenseSlots>,
    ) -> Result<Self> {
        let slots = match staged {
            Some(slots) => Some(slots),
            // The tables' parts come later, and gain more from being whole.
            None => DenseSlots::upload_all(queue, records, room_for_whole(queue)? / 2)?,
        };
        let mut arena = ArenaLayout::default();
        lay_out(records, records.len(), &mut arena);
        let bytes_per_record = arena.bytes() as f64 / records.len() as f64;
        let cutter = slots.is_none().then_some(Cutter { bytes_per_record });
        Ok(Self { slots, cutter, segment: None })
    }

    /// Brings a batch's values to the GPU, if they are not there.
    pub fn locate<'a>(
        &mut self,
        queue: &mut Queue<'_>,
        records: &Records,
        wanted: Wanted<'a>,
        order: Option<&ResidentOrder>,
    ) -> Result<(DenseSource, RecordList<'a>)> {
        let found = self.segment.as_ref().and_then(|segment| segment.find(&[wanted]));
        let list = match (&mut self.cutter, found) {
            (None, _) => RecordList::of(wanted.0, wanted.1, order),
            (Some(_), Some(lists)) => lists[0],
            (Some(cutter), None) => {
                (self.slots, self.segment) = (None, None);
                let plan = |chosen: &[u32], arena: &mut ArenaLayout| {
                    Ok((chosen.to_vec(), lay_out(records, chosen.len(), arena)))
                };
                let Cut { segment, lists, plan: (chosen, places), memory } =
                    cutter.cut(queue, &[wanted], plan)?;
                let widths = records.schema.widths();
                let chosen = RecordIndices::Listed(&chosen);
                let floats = records.dense_floats.gather(chosen, 0..widths.dense_floats);
                let ints = records.dense_ints.gather(chosen, 0..widths.dense_ints);
                self.slots = Some(DenseSlots::upload(queue, memory, places, (&floats, &ints))?);
                self.segment = segment;
                lists[0]
            }
        };
        Ok((self.slots.as_ref().map(|slots| slots.source).unwrap_or_default(), list))
    }
}
