//! Moves records between ranks.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::chunk::{Cells, Chunk};
use super::origins::Positions;
use super::{Column, Origins, Prefix, Records};
use crate::distributed::{Ranks, cast};
use crate::error::{Error, Result};
use crate::random;
use crate::runtime::Cancel;

/// The records of all ranks that move in one round, which bounds the memory in transit.
const ROUND: usize = 1 << 16;

/// Where a rank's records stand among those of all.
pub(super) struct Standing {
    /// Their positions, rising.
    pub runs: Vec<Range<usize>>,
    pub total: usize,
    pub is_by_rank: bool,
}

impl Standing {
    /// After those of the lower ranks.
    pub fn by_rank(records: &Records, ranks: &Ranks) -> Result<Self> {
        let counts = ranks.gather("a count of records", records.len())?;
        let start: usize = counts[..ranks.rank()].iter().sum();
        let runs = std::iter::once(start..start + records.len()).collect();
        Ok(Self { runs, total: counts.iter().sum(), is_by_rank: true })
    }
}

/// Sends each record, or each page view, to a random rank.
pub fn scatter(records: &Records, ranks: &Ranks, seed: u64, cancel: &Cancel) -> Result<Records> {
    deal(records, &Standing::by_rank(records, ranks)?, Some(seed), None, ranks, cancel)
}

/// Without a seed, the ranks get a record each in turn. Records with a logkey go by their search id
/// instead, which keeps page views whole. Either way, those that meet on a rank keep their order.
pub(super) fn deal(
    records: &Records,
    standing: &Standing,
    seed: Option<u64>,
    recycled: Option<Records>,
    ranks: &Ranks,
    cancel: &Cancel,
) -> Result<Records> {
    let by_lot = |ticket: u64| {
        random::below(random::draw(random::mix(seed.unwrap_or(0)), ticket), ranks.count())
    };
    let rank_of = |record: usize, position: usize| match seed {
        _ if records.schema.prefix().logkey => {
            by_lot(records.dense_ints.cell(record, Prefix::SEARCH_ID)[0])
        }
        Some(_) => by_lot(position as u64),
        None => position % ranks.count(),
    };
    let mut dealt = Records::new(Arc::clone(&records.schema), recycled);
    (dealt.skipped, dealt.text_bytes, dealt.end) =
        (records.skipped.clone(), records.text_bytes, records.end);
    let Origins { index, positions } = &records.origins;
    let index = match (positions, &standing.runs[..]) {
        (Positions::AsRead, [own]) if standing.is_by_rank => {
            Arc::new(index.join(own.start, ranks)?)
        }
        _ => Arc::clone(index),
    };
    let (is_in_turn, mut listed) = (seed.is_none() && !records.schema.prefix().logkey, Vec::new());
    let mut own = standing.runs.iter().cloned().flatten().enumerate().peekable();
    let mut parcels = vec![Vec::new(); ranks.count()];
    let mut chunks: Vec<Chunk> = (0..ranks.count()).map(|_| Chunk::default()).collect();
    for start in (0..standing.total).step_by(ROUND) {
        cancel.check()?;
        let mut lists = vec![(Vec::new(), Vec::new()); ranks.count()];
        while let Some((record, position)) = own.next_if(|&(_, position)| position < start + ROUND)
        {
            lists[rank_of(record, position)].extend([(record, (position - start) as u32)]);
        }
        for (parcel, (chosen, places)) in parcels.iter_mut().zip(&lists) {
            pack(records, chosen, places, parcel)?;
        }
        let received = ranks.exchange("an exchange of records", &parcels)?;
        let mut sources = vec![None; ROUND.min(standing.total - start)];
        for (rank, (parcel, chunk)) in received.iter().zip(&mut chunks).enumerate() {
            let (places, as_read) = unpack(parcel, chunk)?;
            for (record, &place) in places.iter().enumerate() {
                let position = as_read.get(record).copied().unwrap_or(start + place as usize);
                sources[place as usize] = Some((rank, record, position));
            }
        }
        for (rank, record, position) in sources.into_iter().flatten() {
            dealt.append(&chunks[rank], record..record + 1)?;
            listed.extend((!is_in_turn).then_some(position));
        }
    }
    let positions = match is_in_turn {
        true => Positions::InTurn { rank: ranks.rank(), ranks: ranks.count() },
        false => Positions::Listed(Arc::new(listed)),
    };
    dealt.origins = Origins { index, positions };
    Ok(dealt)
}

/// A parcel is a series of arrays. Each has its size before it, and is padded to 8 bytes.
fn write_array(parcel: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = parcel.len() + 8;
    parcel.resize(start, 0);
    fill(parcel);
    let bytes = (parcel.len() - start) as u64;
    parcel[start - 8..start].copy_from_slice(&bytes.to_le_bytes());
    parcel.resize(parcel.len().next_multiple_of(8), 0);
}

fn read_array<'a, T: Pod>(parcel: &mut &'a [u8]) -> Result<&'a [T]> {
    let mut next = || {
        let bytes = u64::from_le_bytes(parcel.split_off(..8)?.try_into().ok()?) as usize;
        parcel.split_off(..bytes.next_multiple_of(8))?.get(..bytes)
    };
    cast(next().ok_or_else(|| Error::Rank("a parcel of records is cut short".into()))?)
}

fn pack(records: &Records, chosen: &[usize], places: &[u32], parcel: &mut Vec<u8>) -> Result<()> {
    fn column<T: Pod>(column: &Column<T>, chosen: &[usize], parcel: &mut Vec<u8>) -> Result<()> {
        let (shape, values) = (&column.shape, &*column.values);
        let spans = chosen.iter().map(|&record| shape.span(record..record + 1));
        if spans.clone().map(|span| span.len()).sum::<usize>() > u32::MAX as usize {
            return Err(Error::Exhausted(
                "the records are too long to send to another rank".into(),
            ));
        }
        write_array(parcel, |parcel| {
            spans.for_each(|span| parcel.extend_from_slice(bytemuck::cast_slice(&values[span])));
        });
        write_array(parcel, |parcel| {
            let mut end = 0u32;
            let offsets = chosen.iter().filter_map(|&record| shape.offsets(record..record + 1));
            for cell in offsets.flat_map(|offsets| offsets.windows(2)) {
                end += cell[1].wrapping_sub(cell[0]);
                parcel.extend_from_slice(&end.to_le_bytes());
            }
        });
        Ok(())
    }
    parcel.clear();
    write_array(parcel, |parcel| parcel.extend_from_slice(bytemuck::cast_slice(places)));
    write_array(parcel, |parcel| {
        // A record that moves for the first time was read at the position that it has now.
        if !matches!(records.origins.positions, Positions::AsRead) {
            parcel.extend(chosen.iter().flat_map(|&at| records.origins.position(at).to_le_bytes()));
        }
    });
    column(&records.keys, chosen, parcel)?;
    column(&records.ints, chosen, parcel)?;
    column(&records.floats, chosen, parcel)?;
    column(&records.texts, chosen, parcel)?;
    column(&records.dense_ints, chosen, parcel)?;
    column(&records.dense_floats, chosen, parcel)
}

/// Returns the records' places in the round and, if they have moved before, their positions as read.
fn unpack<'a>(mut parcel: &'a [u8], chunk: &mut Chunk) -> Result<(&'a [u32], &'a [usize])> {
    fn column<T: Pod>(parcel: &mut &[u8], cells: &mut Cells<T>) -> Result<()> {
        read_array::<T>(parcel)?.clone_into(&mut cells.values);
        read_array::<u32>(parcel).map(|ends| ends.clone_into(&mut cells.ends))
    }
    let places = (read_array(&mut parcel)?, read_array(&mut parcel)?);
    column(&mut parcel, &mut chunk.keys)?;
    column(&mut parcel, &mut chunk.ints)?;
    column(&mut parcel, &mut chunk.floats)?;
    column(&mut parcel, &mut chunk.texts)?;
    column(&mut parcel, &mut chunk.dense_ints)?;
    column(&mut parcel, &mut chunk.dense_floats).map(|()| places)
}
