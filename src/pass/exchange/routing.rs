//! How the ranks agree, once for a pass, on who needs which of a table's keys from whom.

use crate::distributed::{Op, Ranks, cast};
use crate::error::{Error, Result};
use crate::input::Records;
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, Runtime};
use crate::table::{DistinctKeys, KeyPartition};

/// A key's owner, and its position among the keys that this rank requests from that one.
#[derive(Clone, Copy, Default)]
pub struct KeyLocation {
    pub rank: u32,
    pub position: u32,
}

pub struct Routing {
    /// For each occurrence in this rank's records, its key's index in `locations`.
    pub numbers: Buffer<u32>,
    pub locations: Vec<KeyLocation>,
    /// The keys that the ranks request from this one, a record for each, and where each rank's
    /// begin.
    pub requested: Records,
    pub starts: Vec<u32>,
}

impl Routing {
    /// `None` for a rank that is alone.
    pub fn new(
        own_keys: &[u64],
        runtime: &Runtime,
        ranks: &Ranks,
        cancel: &Cancel,
    ) -> Result<Option<Self>> {
        if ranks.is_alone() {
            return Ok(None);
        }
        let distinct = DistinctKeys::find(own_keys, runtime, cancel)?;
        let partition = KeyPartition::of(ranks);
        let mut locations = vec![KeyLocation::default(); distinct.limit];
        let mut by_owner = vec![Vec::new(); ranks.count()];
        for &(key, number) in &distinct.keys {
            let rank = partition.owner_of(key);
            locations[number as usize] =
                KeyLocation { rank: rank as u32, position: by_owner[rank].len() as u32 };
            by_owner[rank].push(key);
        }
        let parts: Vec<&[u8]> = by_owner.iter().map(|keys| bytemuck::cast_slice(keys)).collect();
        let mut keys = Buffer::default();
        let mut starts = Vec::new();
        for message in ranks.all_to_all_bytes(Op::ROUTE_KEYS, &parts)?.iter() {
            starts.push(keys.len() as u32);
            keys.extend_from_slice(cast(message)?)?;
        }
        if keys.len() > Records::MAX_LEN {
            let cause = "a rank owns too many of the pass's keys; read the files as several passes";
            return Err(Error::Exhausted(cause.into()));
        }
        Ok(Some(Self {
            numbers: distinct.numbers,
            locations,
            requested: Records::of_keys(keys)?,
            starts,
        }))
    }
}
