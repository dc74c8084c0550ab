//! For a device that trains on copies of a pass's rows: which rows those are, and their way out of
//! the table and back.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::store::rows::VectorAllocator;
use super::store::weights::InitialWeights;
use super::{Head, PassRows, PinId};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::simd::{Intent, ROW_BURST};

/// Row numbers in one task.
const GRAIN: usize = 64 << 10;

/// A pass's rows, each once, in the table's order.
pub struct DistinctRows {
    pin: PinId,
    numbers: Vec<u32>,
}

impl DistinctRows {
    pub fn count(&self) -> usize {
        self.numbers.len()
    }
}

/// Numbers a pass's distinct rows from 0.
pub struct DenseNumbering {
    /// For each 64 rows of the table: which the pass has, and how many it has before them.
    words: Vec<(u64, u32)>,
    pub rows: DistinctRows,
}

impl DenseNumbering {
    pub fn new(rows: &PassRows, cancel: &Cancel) -> Result<Self> {
        let numbers = rows.pinned.row_numbers();
        let pin = numbers.id();
        let table = rows.table();
        let len = (table.store.row_limit() as usize).div_ceil(64);
        let bitmap: Vec<AtomicU64> = bytemuck::zeroed_vec(len);
        table.pool().try_for_each(numbers.chunks(GRAIN), |numbers| {
            for &row in numbers {
                let word = &bitmap[row as usize / 64];
                let bit = 1 << (row % 64);
                // Most rows are repeats, and a write would take the line from the other cores.
                if word.load(Ordering::Relaxed) & bit == 0 {
                    word.fetch_or(bit, Ordering::Relaxed);
                }
            }
            cancel.check()
        })?;
        let mut words = Vec::with_capacity(len);
        let mut rows = Vec::new();
        for (index, mut word) in bitmap.into_iter().map(AtomicU64::into_inner).enumerate() {
            cancel.check_at(index)?;
            words.push((word, rows.len() as u32));
            rows.try_reserve(64)?;
            while word != 0 {
                rows.push(64 * index as u32 + word.trailing_zeros());
                word &= word - 1;
            }
        }
        Ok(Self { words, rows: DistinctRows { pin, numbers: rows } })
    }

    #[inline]
    pub fn number_of(&self, row: u32) -> u32 {
        let (word, before) = self.words[row as usize / 64];
        before + (word & !(u64::MAX << (row % 64))).count_ones()
    }
}

/// All of a row, in the table's own pieces.
pub struct RowCopy<'a> {
    /// Its `vector`, its ages and its export flags mean nothing to a device.
    pub head: Head,
    pub seed: u32,
    pub state: &'a [f32],
    /// If the row has no vector: its initial one in a table with eager vectors, or else zeros.
    pub weights: &'a [f32],
    pub per_weight: &'a [f32],
}

impl PassRows {
    /// Shows each of a stretch of the rows to `visit`, with its position there, on this thread.
    pub(crate) fn copy_out(
        &self,
        distinct: &DistinctRows,
        span: Range<usize>,
        mut visit: impl FnMut(usize, RowCopy<'_>),
    ) {
        assert_eq!(distinct.pin, self.pinned.row_numbers().id());
        let numbers = &distinct.numbers[span];
        let layout = self.table().layout;
        let config = &self.table().config;
        let rows = self.guard.read_token().rows();
        let mut initial = InitialWeights::new(layout, config.initial_range);
        let mut widened = Vec::new();
        for (position, &row) in numbers.iter().enumerate() {
            if position % ROW_BURST == 0 {
                rows.prefetch_ahead(Intent::Read, position, numbers, layout.vector_len());
            }
            let (stored, per_weight) = rows.vector(row).split_at(layout.weight_words());
            let mut head = *rows.head(row);
            let seed = rows.seed(row);
            let state = rows.state(row);
            let weights = if config.eager_vectors && !head.has_vector() {
                initial.draw(seed)
            } else if layout.is_half() {
                widened.clear();
                layout.append_weights(stored, 0..layout.width(), &mut widened);
                &widened
            } else {
                stored
            };
            head.flags &= !Head::EXPORT_FLAGS;
            visit(position, RowCopy { head, seed, state, weights, per_weight });
        }
    }

    /// Overwrites each of a stretch of the rows for whose position there `changed` has a copy, on all
    /// threads, and counts the keys that this creates.
    #[allow(unsafe_code)]
    pub(crate) fn copy_in<'a>(
        &mut self,
        distinct: &DistinctRows,
        span: Range<usize>,
        changed: impl Fn(usize) -> Option<RowCopy<'a>> + Sync,
        created: &AtomicU64,
    ) -> Result<()> {
        self.check_pin(Some(distinct.pin))?;
        let numbers = &distinct.numbers[span];
        let token = self.guard.write_token();
        let table = token.table();
        let now = table.now();
        let size = numbers.len().div_ceil(table.pool().task_count(numbers.len(), 1024)).max(1);
        table.pool().try_for_each(
            numbers.chunks(size).zip((0..).step_by(size)),
            |(numbers, first)| {
                // SAFETY: the numbers are distinct, and each task has its own stretch of them.
                let mut rows = unsafe { token.for_task() }.rows();
                let mut allocator = VectorAllocator::new(&table.store);
                let mut new_keys = 0;
                let outcome = numbers.iter().enumerate().try_for_each(|(position, &number)| {
                    if position % ROW_BURST == 0 {
                        rows.prefetch_ahead(
                            Intent::Write,
                            position,
                            numbers,
                            table.layout.vector_len(),
                        );
                    }
                    let Some(copy) = changed(first + position) else { return Ok(()) };
                    if copy.head.has_vector() && !rows.head(number).has_vector() {
                        rows.add_vector(number, &mut allocator)?;
                    }
                    let row = rows.row_mut(number);
                    new_keys += u64::from(!row.head.exists());
                    let Head { vector, flags, changed, .. } = *row.head;
                    let flags = flags | copy.head.flags;
                    *row.head = Head { vector, flags, changed, ..copy.head };
                    row.head.touch(now);
                    row.state.copy_from_slice(copy.state);
                    if row.head.has_vector() {
                        let layout = table.layout;
                        layout.set_weights(row.vector, 0..layout.width(), copy.weights);
                        row.vector[layout.weight_words()..].copy_from_slice(copy.per_weight);
                    }
                    Ok(())
                });
                created.fetch_add(new_keys, Ordering::Relaxed);
                outcome
            },
        )
    }

    /// Lets `len` follow the keys that a device creates before its rows come back.
    pub(crate) fn adjust_len(&mut self, change: i64) {
        self.table().len.fetch_add(change.cast_unsigned(), Ordering::Relaxed);
    }
}
