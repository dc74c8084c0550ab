//! For a device that trains on copies of a pass's rows: which rows those are, and their way out of
//! the table and back.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::access::ReadToken;
use super::store::rows::VectorAllocator;
use super::store::weights::InitialWeights;
use super::{Head, PinId, PinnedRows, RowTransfer, Table};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::simd::{Intent, ROW_BURST};

/// Row numbers in one task.
const GRAIN: usize = 64 << 10;

/// Of 64 rows of the table, which are fresh and which are shared.
#[derive(Clone, Copy, Default)]
struct Word {
    rows: [u64; 2],
    /// How many of each kind come before them.
    before: [u32; 2],
}

/// Numbers some of a pass's rows from 0: first the *fresh* ones, and then those that it *shares* with
/// the pass before. Each kind is in the table's order.
pub struct DenseNumbering {
    pin: PinId,
    words: Vec<Word>,
    /// The table's number for each.
    rows: Vec<u32>,
    fresh: usize,
}

impl DenseNumbering {
    /// `numbers` are the pin's, or some of them.
    pub fn new(
        pinned: &PinnedRows,
        numbers: &[u32],
        earlier: Option<&Self>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let table = pinned.table();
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
        let mut by_kind = [Vec::new(), Vec::new()];
        for (index, own) in bitmap.into_iter().map(AtomicU64::into_inner).enumerate() {
            cancel.check_at(index)?;
            let theirs = earlier.and_then(|earlier| earlier.words.get(index));
            let theirs = theirs.map_or(0, |word| word.rows[0] | word.rows[1]);
            let rows = [own & !theirs, own & theirs];
            words.push(Word { rows, before: by_kind.each_ref().map(|rows| rows.len() as u32) });
            for (mut word, rows) in rows.into_iter().zip(&mut by_kind) {
                rows.try_reserve(64)?;
                while word != 0 {
                    rows.push(64 * index as u32 + word.trailing_zeros());
                    word &= word - 1;
                }
            }
        }
        let [mut rows, shared] = by_kind;
        let fresh = rows.len();
        rows.try_reserve_exact(shared.len())?;
        rows.extend(shared);
        let pin = pinned.row_numbers();
        // Rows are copied with no further check.
        assert!(
            std::ptr::eq(numbers, &***pin)
                || rows.iter().all(|&row| pin.bitmap(table).contains(row))
        );
        Ok(Self { pin: pin.id(), words, rows, fresh })
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    pub fn fresh_count(&self) -> usize {
        self.fresh
    }

    /// The table's numbers of the shared rows.
    pub fn shared(&self) -> &[u32] {
        &self.rows[self.fresh..]
    }

    #[inline]
    pub fn number_of(&self, row: u32) -> u32 {
        let Word { rows, before } = self.words[row as usize / 64];
        let kind = (rows[1] >> (row % 64) & 1) as usize;
        let earlier = (rows[kind] & !(u64::MAX << (row % 64))).count_ones();
        (kind * self.fresh) as u32 + before[kind] + earlier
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

impl RowTransfer {
    /// Has `pack` turn each of a stretch of the rows into its equal part of `out`, on all threads.
    pub(crate) fn copy_out(
        &self,
        numbering: &DenseNumbering,
        span: Range<usize>,
        out: &mut [f32],
        pack: impl Fn(RowCopy<'_>, &mut [f32]) + Sync,
    ) {
        let numbers = self.rows_of(numbering, span);
        let Table { layout, config, .. } = self.table();
        let stride = out.len() / numbers.len().max(1);
        let size = self.task_size(numbers);
        let copy = |token: ReadToken<'_>, numbers: &[u32], out: &mut [f32]| {
            let rows = token.rows();
            let mut initial = InitialWeights::new(*layout, config.initial_range);
            let mut widened = Vec::new();
            for (position, (&row, out)) in numbers.iter().zip(out.chunks_mut(stride)).enumerate() {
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
                pack(RowCopy { head, seed, state, weights, per_weight }, out);
            }
        };
        let tasks = numbers.chunks(size).zip(out.chunks_mut((size * stride).max(1)));
        let pool = self.table().pool();
        self.reading(|token| pool.for_each(tasks, |(numbers, out)| copy(token, numbers, out)));
    }

    /// Overwrites each of a stretch of the rows for whose position there `changed` has a copy, on all
    /// threads, and counts the keys that this creates.
    #[allow(unsafe_code)]
    pub(crate) fn copy_in<'a>(
        &self,
        numbering: &DenseNumbering,
        span: Range<usize>,
        changed: impl Fn(usize) -> Option<RowCopy<'a>> + Sync,
        created: &AtomicU64,
    ) -> Result<()> {
        let numbers = self.rows_of(numbering, span);
        let table = self.table();
        let now = self.began;
        let size = self.task_size(numbers);
        self.writing(|token| {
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
        })
    }

    fn task_size(&self, rows: &[u32]) -> usize {
        rows.len().div_ceil(self.table().pool().task_count(rows.len(), 256)).max(1)
    }

    fn rows_of<'a>(&self, numbering: &'a DenseNumbering, span: Range<usize>) -> &'a [u32] {
        assert_eq!(numbering.pin, self.pinned().row_numbers().id());
        &numbering.rows[span]
    }
}

impl Table {
    /// Lets `len` follow the keys that a device creates before its rows come back.
    pub(crate) fn adjust_len(&self, change: i64) {
        self.len.fetch_add(change.cast_unsigned(), Ordering::Relaxed);
    }
}
