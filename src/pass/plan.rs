//! What a batch needs of each rank, and they of it. Many batches are planned in one exchange, so
//! that a step sends nothing but rows and gradients.

use std::sync::{Arc, Mutex};

use super::routing::Routing;
use super::{Batch, Pass};
use crate::device::Pick;
use crate::distributed::{Interleaving, Ranks, cast};
use crate::error::{Error, Result};
use crate::runtime::Pool;
use crate::runtime::buffer::Shared;

pub(super) struct Plan {
    /// The records that each rank has in this step.
    pub step: Interleaving,
    /// By owner, the batch's distinct keys. Its lookups number them in that order.
    pub asked: Vec<usize>,
    /// By rank, how many keys it needs from this one; and which of the routing's those are.
    pub owed: Vec<usize>,
    pub served: Vec<u32>,
    /// The batch's rows, as they were after that many of the pass's pushes.
    pub fetched: Mutex<Option<(u64, Arc<Shared<u32>>)>>,
}

/// Each batch comes with the rank that has the first record of its step.
pub(super) fn plan(
    batches: &mut [(Batch, usize)],
    pass: &Pass,
    routing: &Routing,
    ranks: &Ranks,
    pool: &Pool,
) -> Result<()> {
    let needs = pool.map(&*batches, |(batch, _)| {
        let records = batch.records();
        let lookup = batch.lookup(pass, &records, Pick::ALL)?;
        Ok(lookup.renumber(|numbers| number_by_owner(numbers, routing, ranks.count())))
    });
    let needs = needs.collect::<Result<Vec<_>>>()?;
    let mut messages = vec![Vec::new(); ranks.count()];
    for ((batch, _), by_owner) in batches.iter().zip(&needs) {
        for (message, positions) in messages.iter_mut().zip(by_owner) {
            message.extend([batch.len() as u32, positions.len() as u32]);
            message.extend_from_slice(positions);
        }
    }
    let parts: Vec<&[u8]> = messages.iter().map(|words| bytemuck::cast_slice(words)).collect();
    let parcels = ranks.exchange("the plan of a sweep", &parts)?;
    let mut requests = parcels.iter().map(cast::<u32>).collect::<Result<Vec<_>>>()?;
    for ((batch, first), by_owner) in batches.iter_mut().zip(&needs) {
        let (mut counts, mut owed, mut served) = (Vec::new(), Vec::new(), Vec::new());
        for (request, start) in requests.iter_mut().zip(&routing.starts) {
            let mut next = || {
                let sizes = request.split_off(..2)?;
                Some((sizes[0], request.split_off(..sizes[1] as usize)?))
            };
            let (records, positions) =
                next().ok_or_else(|| Error::Rank("the ranks are in different sweeps".into()))?;
            counts.push(records as usize);
            owed.push(positions.len());
            served.extend(positions.iter().map(|position| start + position));
        }
        if served.iter().any(|&key| key as usize >= routing.served.len()) {
            return Err(Error::Rank("the ranks are in different passes".into()));
        }
        let (step, asked) =
            (Interleaving { counts, first: *first }, by_owner.iter().map(Vec::len).collect());
        batch.plan = Some(Plan { step, asked, owed, served, fetched: Mutex::default() });
    }
    Ok(())
}

/// Numbers the distinct keys from 0, owner by owner. Returns their positions with each owner.
fn number_by_owner(numbers: &mut [u32], routing: &Routing, ranks: usize) -> Vec<Vec<u32>> {
    // An open-addressed map from a key's number to its place in `distinct`, counted from 1.
    let mut places = vec![0u32; (2 * numbers.len()).next_power_of_two().max(2)];
    let (mut distinct, shift) = (vec![0; numbers.len() + 1], 64 - places.len().ilog2());
    let mut count = 0;
    for number in numbers.iter_mut() {
        // A free entry leads to place 0, and matches there. Whether a key is new is then no branch.
        (distinct[0], distinct[count + 1]) = (*number, *number);
        let mut entry = (u64::from(*number).wrapping_mul(0xd6e8_feb8_6659_fd93) >> shift) as usize;
        while distinct[places[entry] as usize] != *number {
            entry = (entry + 1) & (places.len() - 1);
        }
        let is_new = places[entry] == 0;
        count += usize::from(is_new);
        places[entry] = std::hint::select_unpredictable(is_new, count as u32, places[entry]);
        *number = places[entry] - 1;
    }
    let homes: Vec<_> =
        distinct[1..=count].iter().map(|&key| routing.homes[key as usize]).collect();
    let mut positions = vec![Vec::new(); ranks];
    for (home, place) in homes.iter().zip(&mut distinct) {
        *place = positions[home.rank as usize].len() as u32;
        positions[home.rank as usize].push(home.position);
    }
    let lens = positions.iter().map(|list| list.len() as u32);
    let starts: Vec<_> =
        lens.scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
    homes.iter().zip(&mut distinct).for_each(|(home, place)| *place += starts[home.rank as usize]);
    numbers.iter_mut().for_each(|number| *number = distinct[*number as usize]);
    positions
}
