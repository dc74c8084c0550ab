//! One commit on many ranks: each writes the rows that it owns, and reads some files for all.

use serde::{Deserialize, Serialize};

use super::{Extras, Written};
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::storage::{Clock, Commit, Draft, FileEntry, Layer};
use crate::table::{ExclusiveTable, KeyPartition};

/// A commit has one clock for each table, against which all ranks' rows are read. An error on some
/// ranks can leave their epochs, steps and records apart, and it does no harm to skip some.
pub(super) fn align_clocks(locked: &mut [ExclusiveTable<'_>], ranks: &Ranks) -> Result<()> {
    let own: Vec<_> = locked.iter().map(ExclusiveTable::clock).collect();
    for clocks in ranks.all_gather(Op::COMPARE_CLOCKS, own)? {
        for (table, other) in locked.iter_mut().zip(clocks) {
            let own = table.clock();
            if own.day != other.day || own.decays != other.decays {
                return Err(Error::state(
                    "the ranks disagree on day or decay history; call shrink_table and save_base on every rank",
                ));
            }
            table.set_clock(Clock {
                epoch: own.epoch.max(other.epoch),
                due_epoch: own.due_epoch.max(other.due_epoch),
                steps: own.steps.max(other.steps),
                records: own.records.max(other.records),
                ..own
            });
        }
    }
    Ok(())
}

/// What one rank has written of one table, or all ranks together.
#[derive(Serialize, Deserialize)]
pub(super) struct Contribution {
    pub layer: Layer,
    pub rows: u64,
    pub removed: u64,
    /// A checkpoint's: the table's keys, and the fields of its `Exports`.
    pub keys: u64,
    pub withdrawn: Vec<FileEntry>,
    pub has_unmarked: bool,
    /// An export's: the sum of the digests of its records and removals.
    pub digest: u128,
}

impl Contribution {
    pub fn new(layer: Layer, rows: u64, removed: u64) -> Self {
        Self {
            layer,
            rows,
            removed,
            keys: 0,
            withdrawn: Vec::new(),
            has_unmarked: false,
            digest: 0,
        }
    }

    fn add(&mut self, other: Self) {
        for (group, files) in other.layer.rows {
            self.layer.rows.entry(group).or_default().extend(files);
        }
        self.layer.removed.extend(other.layer.removed);
        self.withdrawn.extend(other.withdrawn);
        self.rows += other.rows;
        self.removed += other.removed;
        self.keys += other.keys;
        self.has_unmarked |= other.has_unmarked;
        self.digest = self.digest.wrapping_add(other.digest);
    }
}

/// For each table, the contributions of all ranks as one. Their files then belong to the first
/// rank's draft.
pub(super) fn merge_across(
    own: Vec<Contribution>,
    ranks: &Ranks,
    draft: &Draft,
) -> Result<Vec<Contribution>> {
    if !ranks.is_root() {
        draft.release_files()?;
    }
    let mut by_rank = ranks.all_gather(Op::GATHER_FILES, own)?;
    let mut merged = by_rank.remove(0);
    for (rank, parts) in (1..).zip(by_rank) {
        for (all, part) in merged.iter_mut().zip(parts) {
            if ranks.is_root() {
                draft.adopt(rank, part.layer.files().chain(&part.withdrawn))?;
            }
            all.add(part);
        }
    }
    Ok(merged)
}

impl Written {
    pub(super) fn of(tables: &[Contribution], draft: &Draft, extras: &Extras<'_>) -> Self {
        let sum = |count: fn(&Contribution) -> u64| tables.iter().map(count).sum::<u64>();
        Self {
            number: draft.number,
            rows: sum(|table| table.rows),
            removed: sum(|table| table.removed),
            bytes: sum(|table| table.layer.bytes())
                + (extras.tensors.len() + extras.graph.len()) as u64,
        }
    }
}

/// Gives `take` this rank's records of the files, each of which begins with its key. A file is read
/// by one rank, which sends the records to their owners, whichever rank wrote it.
pub(super) fn read_own_records(
    commit: &Commit,
    files: &[FileEntry],
    record_bytes: usize,
    ranks: &Ranks,
    cancel: &Cancel,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    if ranks.is_alone() || files.is_empty() {
        return files
            .iter()
            .try_for_each(|file| commit.stream(file, record_bytes, cancel, &mut take));
    }
    let partition = KeyPartition::of(ranks);
    let mut messages = vec![Vec::new(); ranks.count()];
    // A message ends with a byte that says whether its sender had anything left to read.
    let mut round = |bytes: &[u8]| -> Result<bool> {
        messages.iter_mut().for_each(Vec::clear);
        for record in bytes.chunks_exact(record_bytes) {
            let key = bytemuck::pod_read_unaligned(&record[..size_of::<u64>()]);
            messages[partition.owner_of(key)].extend_from_slice(record);
        }
        messages.iter_mut().for_each(|message| message.push(u8::from(!bytes.is_empty())));
        let mut has_more = false;
        for message in ranks.all_to_all_bytes(Op::SEND_ROWS, &messages)?.iter() {
            let (flag, records) = message.split_last().unwrap_or((&0, &[]));
            has_more |= *flag != 0;
            if !records.is_empty() {
                take(records)?;
            }
        }
        Ok(has_more)
    };
    for file in files.iter().skip(ranks.rank()).step_by(ranks.count()) {
        commit.stream(file, record_bytes, cancel, |bytes| round(bytes).map(drop))?;
    }
    while round(&[])? {
        cancel.check()?;
    }
    Ok(())
}
