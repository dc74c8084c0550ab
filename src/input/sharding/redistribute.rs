//! Moves records between ranks with an all-to-all, to balance a pass or to shuffle it globally.

use std::ops::Range;
use std::sync::Arc;

use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::input::records::chunk::Chunk;
use crate::input::records::origins::Positions;
use crate::input::records::packing::{
    read_array, read_records, write_array, write_records, write_slice,
};
use crate::input::{Origins, Prefix, Records};
use crate::random;
use crate::runtime::Cancel;

/// How many records of all ranks move in one round, which bounds the memory in transit.
const ROUND_RECORDS: usize = 1 << 16;

/// The positions of a rank's records in the pass of all ranks.
pub struct GlobalPositions {
    /// In ascending order.
    pub runs: Vec<Range<usize>>,
    pub total: usize,
    /// The pass is the ranks' records one after another, since they read separate inputs or are
    /// being shuffled.
    pub is_concatenated: bool,
}

impl GlobalPositions {
    /// Places this rank's records after those of the lower ranks.
    pub fn concatenated(records: &Records, ranks: &Ranks) -> Result<Self> {
        let counts = ranks.all_gather(Op::COUNT_RECORDS, records.len())?;
        let start: usize = counts[..ranks.rank()].iter().sum();
        let runs = std::iter::once(start..start + records.len()).collect();
        Ok(Self { runs, total: counts.iter().sum(), is_concatenated: true })
    }
}

/// Sends each record, or each page view, to a random rank.
pub fn scatter(records: &Records, ranks: &Ranks, seed: u64, cancel: &Cancel) -> Result<Records> {
    let global_positions = GlobalPositions::concatenated(records, ranks)?;
    redistribute(records, &global_positions, Some(seed), None, ranks, cancel)
}

/// Assigns records to ranks at random or, without a seed, round-robin. Records with a logkey go by
/// a hash of their search id instead, which keeps each page view on one rank. Either way, the
/// records on a rank keep their relative order.
pub fn redistribute(
    records: &Records,
    global_positions: &GlobalPositions,
    seed: Option<u64>,
    recycled: Option<Records>,
    ranks: &Ranks,
    cancel: &Cancel,
) -> Result<Records> {
    let random_rank = |counter: u64| {
        random::below(random::draw(random::mix(seed.unwrap_or(0)), counter), ranks.count())
    };
    let rank_of = |record: usize, position: usize| match seed {
        _ if records.schema.prefix().logkey => {
            random_rank(records.dense_ints.cell(record, Prefix::SEARCH_ID)[0])
        }
        Some(_) => random_rank(position as u64),
        None => position % ranks.count(),
    };
    let mut local = Records::new(Arc::clone(&records.schema), recycled);
    local.skipped = records.skipped.clone();
    local.text_bytes = records.text_bytes;
    local.end = records.end;
    let Origins { index, positions, .. } = &records.origins;
    let index = match (positions, &global_positions.runs[..]) {
        (Positions::AsRead, [own]) if global_positions.is_concatenated => {
            Arc::new(index.join(own.start, ranks)?)
        }
        _ => Arc::clone(index),
    };
    let is_round_robin = seed.is_none() && !records.schema.prefix().logkey;
    let mut listed = Vec::new();
    let mut own = global_positions.runs.iter().cloned().flatten().enumerate().peekable();
    let mut messages = vec![Vec::new(); ranks.count()];
    let mut chunks: Vec<Chunk> = (0..ranks.count()).map(|_| Chunk::default()).collect();
    for start in (0..global_positions.total).step_by(ROUND_RECORDS) {
        cancel.check()?;
        let mut by_destination = vec![(Vec::new(), Vec::new()); ranks.count()];
        while let Some((record, position)) =
            own.next_if(|&(_, position)| position < start + ROUND_RECORDS)
        {
            by_destination[rank_of(record, position)].extend([(record, (position - start) as u32)]);
        }
        for (message, (chosen, round_offsets)) in messages.iter_mut().zip(&by_destination) {
            pack(records, chosen, round_offsets, message)?;
        }
        let received = ranks.all_to_all_bytes(Op::SEND_RECORDS, &messages)?;
        let mut sources = vec![None; ROUND_RECORDS.min(global_positions.total - start)];
        for (rank, (message, chunk)) in received.iter().zip(&mut chunks).enumerate() {
            let (round_offsets, original_positions) = unpack(message, chunk)?;
            for (record, &round_offset) in round_offsets.iter().enumerate() {
                let position = original_positions
                    .get(record)
                    .copied()
                    .unwrap_or(start + round_offset as usize);
                sources[round_offset as usize] = Some((rank, record, position));
            }
        }
        for (rank, record, position) in sources.into_iter().flatten() {
            local.append(&chunks[rank], record..record + 1)?;
            listed.extend((!is_round_robin).then_some(position));
        }
    }
    let positions = match is_round_robin {
        true => Positions::RoundRobin { rank: ranks.rank(), ranks: ranks.count() },
        false => Positions::Listed(Arc::new(listed)),
    };
    local.origins = Origins { index, positions, ..records.origins.clone() };
    Ok(local)
}

fn pack(
    records: &Records,
    chosen: &[usize],
    round_offsets: &[u32],
    message: &mut Vec<u8>,
) -> Result<()> {
    message.clear();
    write_slice(message, round_offsets);
    write_array(message, |message| {
        // A record that moves for the first time was read at the position that it has now.
        if !matches!(records.origins.positions, Positions::AsRead) {
            message
                .extend(chosen.iter().flat_map(|&at| records.origins.position(at).to_le_bytes()));
        }
    });
    write_records(message, records, chosen)
}

/// Returns the records' offsets in the round and, if they have moved before, their original
/// positions.
fn unpack<'a>(mut message: &'a [u8], chunk: &mut Chunk) -> Result<(&'a [u32], &'a [usize])> {
    let round_offsets = read_array(&mut message)?;
    let original_positions = read_array(&mut message)?;
    read_records(&mut message, chunk)?;
    Ok((round_offsets, original_positions))
}
