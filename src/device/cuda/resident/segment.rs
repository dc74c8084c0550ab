//! The batches that a GPU has at one time, of a pass that is too large for it.

use std::ops::Range;
use std::sync::Arc;

use super::RecordList;
use crate::device::cuda::driver::Owned;
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, no_room_for_batch};
use crate::device::{BatchPlace, Batches};
use crate::error::Result;
use crate::indices::RecordIndices;

/// A batch's records, and its place if it has one.
pub type Wanted<'a> = (RecordIndices<'a>, Option<BatchPlace<'a>>);

/// Consecutive batches of one sweep. Their records are numbered from 0, in the sweep's order.
pub struct Segment {
    batches: Arc<Batches>,
    numbers: Range<usize>,
}

impl Segment {
    /// Each batch's records, if it has them all.
    pub fn find(&self, wanted: &[Wanted<'_>]) -> Option<Vec<RecordList<'static>>> {
        let first = self.batches.positions(self.numbers.clone()).start;
        let find = |(_, place): &Wanted<'_>| {
            let place = place.filter(|place| place.is_among(&self.batches, &self.numbers))?;
            Some(RecordList::From((place.positions().start - first) as u32))
        };
        wanted.iter().map(find).collect()
    }

    /// The number of the first batch after it.
    pub fn end(&self) -> usize {
        self.numbers.end
    }
}

/// What a cut part of a pass has learned about its size.
pub struct Cutter {
    /// As last measured. It is too low for a segment that is shorter, whose keys repeat less.
    pub bytes_per_record: f64,
}

/// The records that have been chosen for the GPU, and their memory there.
pub struct Cut<T> {
    /// `None` unless they are consecutive batches, which later calls can find again.
    pub segment: Option<Segment>,
    /// For each of the wanted batches.
    pub lists: Vec<RecordList<'static>>,
    pub plan: T,
    pub memory: Owned<u64>,
}

impl Cutter {
    /// Takes the wanted batches and, if they are in one sweep, as many of the next ones as fit in
    /// half of the free memory. `plan` lays some records out.
    pub fn cut<T>(
        &mut self,
        queue: &Queue<'_>,
        wanted: &[Wanted<'_>],
        plan: impl Fn(&[u32], &mut ArenaLayout) -> Result<T>,
    ) -> Result<Cut<T>> {
        queue.check_not_captured("needs another part of a pass that has been cut")?;
        let room = queue.context().memory()?.0 / 2;
        let least = span_of(wanted);
        let batch_bytes = self.bytes_per_record * wanted[0].0.len().max(1) as f64;
        let mut count = (room as f64 / batch_bytes) as usize;
        loop {
            let segment = least.as_ref().map(|Segment { batches, numbers }| {
                let end = numbers.start.saturating_add(count).clamp(numbers.end, batches.count());
                Segment { batches: Arc::clone(batches), numbers: numbers.start..end }
            });
            let (records, lists) = records_of(segment.as_ref(), wanted);
            let mut arena = ArenaLayout::default();
            let plan = plan(&records, &mut arena)?;
            self.bytes_per_record = arena.bytes() as f64 / records.len().max(1) as f64;
            let len = |segment: &Option<Segment>| segment.as_ref().map_or(0, |it| it.numbers.len());
            let is_least = len(&segment) == len(&least);
            if (is_least || arena.bytes() <= room)
                && let Some(memory) = queue.context().allocate(arena.bytes())?
            {
                return Ok(Cut { segment, lists, plan, memory });
            }
            if is_least {
                return Err(no_room_for_batch(queue, &arena));
            }
            count = len(&segment) * 2 / 3;
        }
    }
}

/// `None` unless they are neighbours in one sweep.
fn span_of(wanted: &[Wanted<'_>]) -> Option<Segment> {
    let batches = wanted.first()?.1?.batches;
    let number = |(_, place): &Wanted<'_>| {
        place.filter(|place| Arc::ptr_eq(place.batches, batches)).map(|place| place.number)
    };
    let all = wanted.iter().map(number).collect::<Option<Vec<_>>>()?;
    let numbers = *all.iter().min()?..all.iter().max()? + 1;
    (numbers.len() <= all.len()).then(|| Segment { batches: Arc::clone(batches), numbers })
}

fn records_of(
    segment: Option<&Segment>,
    wanted: &[Wanted<'_>],
) -> (Vec<u32>, Vec<RecordList<'static>>) {
    let mut all = Vec::new();
    let mut append = |records: RecordIndices<'_>| {
        let first = RecordList::From(all.len() as u32);
        all.extend(records.iter().map(|record| record as u32));
        first
    };
    let lists = match segment.and_then(|segment| Some((segment, segment.find(wanted)?))) {
        Some((Segment { batches, numbers }, lists)) => {
            append(batches.records(numbers.clone()));
            lists
        }
        None => wanted.iter().map(|&(records, _)| append(records)).collect(),
    };
    (all, lists)
}
