//! How the ranks agree, once for a pass, on who needs which keys from whom.

use crate::distributed::{Ranks, cast};
use crate::error::{Error, Result};
use crate::input::Records;
use crate::runtime::Cancel;
use crate::runtime::buffer::Buffer;
use crate::table::{Share, Table};

/// A key's owner, and its position among the keys that this rank has asked that one for.
#[derive(Clone, Copy, Default)]
pub(super) struct Home {
    pub rank: u32,
    pub position: u32,
}

pub(super) struct Routing {
    /// For each occurrence in this rank's records, its key's place in `homes`.
    pub numbers: Buffer<u32>,
    pub homes: Vec<Home>,
    /// The keys that the ranks have asked this one for, and where each rank's begin.
    pub served: Records,
    pub starts: Vec<u32>,
    /// Of all ranks together.
    pub records: usize,
    pub occurrences: usize,
}

impl Routing {
    /// `None` for a rank that is alone.
    pub fn new(
        records: &Records,
        table: &Table,
        ranks: &Ranks,
        cancel: &Cancel,
    ) -> Result<Option<Self>> {
        if ranks.is_alone() {
            return Ok(None);
        }
        let (distinct, share) = (table.distinct(&records.keys.values, cancel)?, Share::of(ranks));
        let mut homes = vec![Home::default(); distinct.limit];
        let mut asked = vec![Vec::new(); ranks.count()];
        for &(key, number) in &distinct.keys {
            let rank = share.owner_of(key);
            homes[number as usize] = Home { rank: rank as u32, position: asked[rank].len() as u32 };
            asked[rank].push(key);
        }
        let parts: Vec<&[u8]> = asked.iter().map(|keys| bytemuck::cast_slice(keys)).collect();
        let (mut keys, mut starts) = (Buffer::default(), Vec::new());
        for parcel in ranks.exchange("the agreement on keys", &parts)?.iter() {
            starts.push(keys.len() as u32);
            keys.extend_from_slice(cast(parcel)?)?;
        }
        if keys.len() > Records::MAX_LEN {
            let cause = "a rank owns too many of the pass's keys; read the files as several passes";
            return Err(Error::Exhausted(cause.into()));
        }
        let sizes = ranks.gather("a count of keys", (records.len(), records.keys.values.len()))?;
        Ok(Some(Self {
            numbers: distinct.numbers,
            homes,
            served: Records::of_keys(keys)?,
            starts,
            records: sizes.iter().map(|size| size.0).sum(),
            occurrences: sizes.iter().map(|size| size.1).sum(),
        }))
    }
}
