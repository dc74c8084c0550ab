//! Moves the rows that have gone longest without a change to the SSD.

use super::budget::{Budget, Demand};
use crate::error::Result;
use crate::random;
use crate::runtime::Cancel;
use crate::simd::{Intent, ROW_BURST};
use crate::table::access::ResidencyGuard;
use crate::table::lifecycle::scan::BLOCK_WORDS;
use crate::table::store::bitmap::Bitmap;
use crate::table::store::rows::{Rows, RowsMut, VectorAllocator};
use crate::table::store::shard::Shard;
use crate::table::{RecordBlock, RecordHeader, Table};

/// The rows of a shard from which the age to spill at is estimated.
const SAMPLE: usize = 2048;

/// Rows go in rising order of this. Ties are broken at random: an index that lost whole stretches
/// would overflow in the others.
fn spill_order(rows: &Rows<'_>, row: u32) -> (u32, u64) {
    (rows.head(row).changed, random::mix(row.into()))
}

impl ResidencyGuard<'_> {
    /// Spills rows that are not `pinned` until the demand has room, or none is left.
    pub(super) fn spill_for(&self, demand: Demand, pinned: &Bitmap, cancel: &Cancel) -> Result<()> {
        let table = self.table();
        while let Some(budget) = Budget::of(table).filter(|budget| !budget.has_room(demand)) {
            let fraction = budget.fraction_to_spill(demand);
            let mut spilled = 0;
            // One shard at a time, so that only one index is growing and one core is busy.
            for number in 0..table.shards.len() {
                spilled += self.with_unpinned_rows(number, |shard, rows| {
                    spill_shard(table, shard, rows, fraction, pinned, cancel)
                })?;
            }
            if spilled == 0 {
                break;
            }
        }
        Ok(())
    }
}

/// Spills about that fraction of its unpinned rows, and returns how many.
fn spill_shard(
    table: &Table,
    shard: &mut Shard,
    mut rows: RowsMut<'_>,
    fraction: f64,
    pinned: &Bitmap,
    cancel: &Cancel,
) -> Result<usize> {
    let idle = shard.index.entries().map(|(_, row)| row).filter(|&row| !pinned.contains(row));
    let mut sample: Vec<_> = idle.take(SAMPLE).map(|row| spill_order(&rows, row)).collect();
    sample.sort_unstable();
    let last = sample.get((fraction * sample.len() as f64) as usize).copied();
    let mut chosen = Vec::new();
    shard.for_each_chunk(cancel, |keys, numbers| {
        let idle = keys.iter().zip(numbers).filter(|(_, row)| !pinned.contains(**row));
        let (keys, numbers): (Vec<u64>, Vec<u32>) = idle.unzip();
        for (position, (&key, &row)) in keys.iter().zip(&numbers).enumerate() {
            if position % ROW_BURST == 0 {
                rows.prefetch_ahead(Intent::Read, position, &numbers, 0);
            }
            if last.is_none_or(|last| spill_order(&rows, row) <= last) {
                chosen.push((key, row));
            }
        }
        Ok(())
    })?;
    shard.ssd.as_mut().map_or(Ok(()), |ssd| ssd.compact(cancel))?;
    let decays = table.decays();
    let mut allocator = VectorAllocator::new(&table.store);
    let mut words = Vec::new();
    for chunk in chosen.chunks(BLOCK_WORDS / table.formats[1].words) {
        cancel.check()?;
        let numbers: Vec<_> = chunk.iter().map(|&(_, row)| row).collect();
        for format in &table.formats {
            words.clear();
            let mut leaving = Vec::new();
            for (position, &(key, row)) in chunk.iter().enumerate() {
                if position % ROW_BURST == 0 {
                    rows.prefetch_ahead(
                        Intent::Write,
                        position,
                        &numbers,
                        table.layout.vector_len(),
                    );
                }
                let head = rows.head(row);
                if head.has_vector() == format.has_vector {
                    leaving.push((key, row));
                    // A row that was only reserved is simply given back.
                    if head.exists() {
                        format.encode(
                            RecordHeader::of_head(key, head, &decays),
                            &rows,
                            row,
                            &mut words,
                        );
                    }
                }
            }
            if let Some(ssd) = &mut shard.ssd {
                ssd.append(RecordBlock { format, words: &words })?;
            }
            for (key, row) in leaving {
                rows.clear(row, &mut allocator);
                shard.free(key, row);
            }
        }
    }
    shard.return_free_rows(&table.store);
    Ok(chosen.len())
}
