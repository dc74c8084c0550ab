//! Prefix sums, and the sort of occurrences by row.

use crate::device::cuda::params::{
    CountDigits, DIGITS, PlaceDigits, SCAN_TILE, SORT_TILE, Scan, ScanTiles, Sort, TotalTiles,
};
use crate::device::cuda::queue::Queue;
use crate::device::cuda::scratch::{ArenaLayout, ArenaOffset};
use crate::error::Result;

const DIGIT_BITS: u32 = DIGITS.ilog2();

/// Room for the prefix sums of `count` values.
pub struct ScanBuffers {
    values: ArenaOffset,
    totals: ArenaOffset,
    pub count: usize,
}

impl ScanBuffers {
    pub fn new(arena: &mut ArenaLayout, count: usize) -> Self {
        Self {
            totals: arena.add::<u32>(count.div_ceil(SCAN_TILE)),
            values: arena.add::<u32>(count),
            count,
        }
    }

    pub fn values(&self, memory: u64) -> u64 {
        self.values.within(memory)
    }

    /// Replaces each value by the sum of those before it.
    pub fn run(&self, queue: &mut Queue<'_>, memory: u64) -> Result<()> {
        let totals = self.totals.within(memory);
        let scan = Scan { values: self.values(memory), totals, count: self.count as u64 };
        if self.count > SCAN_TILE {
            queue.launch(TotalTiles { scan }, self.count, SCAN_TILE)?;
        }
        queue.launch(ScanTiles { scan }, self.count, SCAN_TILE)
    }
}

/// The rounds that sort the numbers of that many rows, and put the padding after them.
pub fn rounds_for(rows: usize) -> u32 {
    (usize::BITS - rows.leading_zeros()).div_ceil(DIGIT_BITS).max(1)
}

/// Room to sort some segments of one length, each by itself. Several must be of whole tiles.
pub struct SortBuffers {
    lists: [ArenaOffset; 4],
    places: ScanBuffers,
    count: usize,
    segment_tiles: usize,
}

impl SortBuffers {
    pub fn new(arena: &mut ArenaLayout, segments: usize, len: usize) -> Self {
        let segment_tiles = len.div_ceil(SORT_TILE);
        let count = segments * len;
        Self {
            places: ScanBuffers::new(arena, DIGITS * segments * segment_tiles),
            lists: [(); 4].map(|()| arena.add::<u32>(count)),
            count,
            segment_tiles,
        }
    }

    /// Where the rows to be sorted go.
    pub fn input(&self, memory: u64) -> u64 {
        self.lists[0].within(memory)
    }

    /// Returns the sorted rows, and the place that each had in its segment.
    pub fn run(&self, queue: &mut Queue<'_>, rounds: u32, memory: u64) -> Result<(u64, u64)> {
        let [mut rows, mut spare_order, mut sorted_rows, mut sorted_order] =
            self.lists.map(|list| list.within(memory));
        let mut order = 0;
        for round in 0..rounds {
            let sort = Sort {
                rows,
                order,
                sorted_rows,
                sorted_order,
                places: self.places.values(memory),
                count: self.count as u32,
                shift: round * DIGIT_BITS,
                segment_tiles: self.segment_tiles as u32,
                padding: 0,
            };
            queue.launch(CountDigits { sort }, self.count, SORT_TILE)?;
            self.places.run(queue, memory)?;
            queue.launch(PlaceDigits { sort }, self.count, SORT_TILE)?;
            (rows, sorted_rows) = (sorted_rows, rows);
            (order, sorted_order, spare_order) = (sorted_order, spare_order, sorted_order);
        }
        Ok((rows, order))
    }
}
