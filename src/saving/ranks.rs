//! One commit on many ranks: each writes the rows that it owns, and reads some files for all.

use serde::{Deserialize, Serialize};

use super::{Extras, Written};
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result};
use crate::runtime::Cancel;
use crate::storage::{Clock, Commit, Draft, FileEntry, Layer};
use crate::table::{ExclusiveTable, KeyPartition};

/// A commit has one clock, against which all ranks' rows are read. An error on some ranks can leave
/// their epochs apart, and it does no harm to skip some.
pub(super) fn align_clocks(exclusive: &mut ExclusiveTable<'_>, ranks: &Ranks) -> Result<()> {
    let clocks = ranks.all_gather(Op::COMPARE_CLOCKS, exclusive.clock())?;
    let Some(epoch) = clocks.iter().map(|clock| clock.epoch).max() else { return Ok(()) };
    let due_epoch = clocks.iter().map(|clock| clock.due_epoch).max().flatten();
    if clocks.iter().any(|clock| clock.day != clocks[0].day || clock.decays != clocks[0].decays) {
        return Err(Error::state(
            "the ranks disagree on day or decay history; call shrink_table and save_base on every rank",
        ));
    }
    exclusive.set_clock(Clock { epoch, due_epoch, ..exclusive.clock() });
    Ok(())
}

/// What one rank has written, or all together.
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

    /// The contributions of all ranks as one. Their files then belong to the first rank's draft.
    pub fn merge_across(self, ranks: &Ranks, draft: &Draft) -> Result<Self> {
        if !ranks.is_root() {
            draft.release_files()?;
        }
        let mut parts = ranks.all_gather(Op::GATHER_FILES, self)?;
        let mut all = parts.remove(0);
        for (rank, part) in (1..).zip(parts) {
            if ranks.is_root() {
                draft.adopt(rank, part.layer.files().chain(&part.withdrawn))?;
            }
            for (group, files) in part.layer.rows {
                all.layer.rows.entry(group).or_default().extend(files);
            }
            all.layer.removed.extend(part.layer.removed);
            all.withdrawn.extend(part.withdrawn);
            all.rows += part.rows;
            all.removed += part.removed;
            all.keys += part.keys;
            all.has_unmarked |= part.has_unmarked;
            all.digest = all.digest.wrapping_add(part.digest);
        }
        Ok(all)
    }

    pub fn written(&self, draft: &Draft, extras: &Extras<'_>) -> Written {
        let bytes = self.layer.bytes() + extras.tensors.len() as u64;
        Written { number: draft.number, rows: self.rows, removed: self.removed, bytes }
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
