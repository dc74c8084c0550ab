//! Which rows a batch receives from each rank, and sends to it. Many batches are planned in one
//! exchange, so that a step sends nothing but rows and gradients.

use std::sync::{Arc, Mutex};

use super::Routing;
use super::pull::Fetched;
use crate::device::PullSpec;
use crate::distributed::{Interleaving, Op, Ranks, cast};
use crate::error::{Error, Result};
use crate::pass::{Batch, Pass};
use crate::runtime::Pool;

/// For one table. Sending and receiving are as in a pull. A push sends gradients the opposite way.
pub struct ExchangePlan {
    /// The records that each rank has in this step.
    pub step: Interleaving,
    /// By owner, how many distinct keys the batch has. Its lookups number them in that order.
    pub(super) recv_counts: Vec<usize>,
    /// By rank, how many keys it needs from this one.
    pub(super) send_counts: Vec<usize>,
    /// Those keys, rank by rank, as indices into [`Routing::requested`].
    pub(super) send_indices: Vec<u32>,
    pub(super) fetched: Mutex<Option<FetchedRows>>,
}

/// A batch's rows, as they were after this many of the pass's pushes.
pub(super) struct FetchedRows {
    pub pushes: u64,
    /// Whether keys without a vector read their initial one.
    pub has_initial_vectors: bool,
    pub rows: Arc<Fetched>,
}

/// Each batch comes with the rank that has the first record of its step.
pub fn plan_exchanges(
    batches: &mut [(Batch, usize)],
    pass: &Pass,
    ranks: &Ranks,
    pool: &Pool,
) -> Result<()> {
    let mut routings = pass.data.tables.iter().filter_map(|keys| keys.routing.as_ref()).enumerate();
    routings.try_for_each(|(table, routing)| plan_table(batches, pass, table, routing, ranks, pool))
}

fn plan_table(
    batches: &mut [(Batch, usize)],
    pass: &Pass,
    table: usize,
    routing: &Routing,
    ranks: &Ranks,
    pool: &Pool,
) -> Result<()> {
    let needs = pool.map(&*batches, |(batch, _)| {
        let lookup = batch.lookup(pass, PullSpec { table, ..PullSpec::ALL })?;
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
    let received = ranks.all_to_all_bytes(Op::PLAN_SWEEP, &parts)?;
    let mut requests = received.iter().map(cast::<u32>).collect::<Result<Vec<_>>>()?;
    for ((batch, first), by_owner) in batches.iter_mut().zip(&needs) {
        let mut record_counts = Vec::new();
        let mut send_counts = Vec::new();
        let mut send_indices = Vec::new();
        for (request, start) in requests.iter_mut().zip(&routing.starts) {
            let mut next = || {
                let sizes = request.split_off(..2)?;
                Some((sizes[0], request.split_off(..sizes[1] as usize)?))
            };
            let (records, positions) =
                next().ok_or_else(|| Error::Rank("the ranks are in different sweeps".into()))?;
            record_counts.push(records as usize);
            send_counts.push(positions.len());
            send_indices.extend(positions.iter().map(|position| start + position));
        }
        if send_indices.iter().any(|&key| key as usize >= routing.requested.len()) {
            return Err(Error::Rank("the ranks are in different passes".into()));
        }

        batch.plans.push(ExchangePlan {
            step: Interleaving { counts: record_counts, first: *first },
            recv_counts: by_owner.iter().map(Vec::len).collect(),
            send_counts,
            send_indices,
            fetched: Mutex::default(),
        });
    }
    Ok(())
}

/// Numbers the distinct keys from 0, owner by owner. Returns their positions with each owner.
fn number_by_owner(numbers: &mut [u32], routing: &Routing, ranks: usize) -> Vec<Vec<u32>> {
    // An open-addressed map from a key's number to its place in `distinct`, counted from 1.
    let mut places = vec![0u32; (2 * numbers.len()).next_power_of_two().max(2)];
    let mut distinct = vec![0; numbers.len() + 1];
    let shift = 64 - places.len().ilog2();
    let mut count = 0;
    for number in numbers.iter_mut() {
        // A free entry leads to place 0, and matches there, which saves an unpredictable branch.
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
    let locations: Vec<_> =
        distinct[1..=count].iter().map(|&key| routing.locations[key as usize]).collect();
    let mut positions = vec![Vec::new(); ranks];
    for (location, place) in locations.iter().zip(&mut distinct) {
        *place = positions[location.rank as usize].len() as u32;
        positions[location.rank as usize].push(location.position);
    }
    let lens = positions.iter().map(|list| list.len() as u32);
    let starts: Vec<_> =
        lens.scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
    locations
        .iter()
        .zip(&mut distinct)
        .for_each(|(location, place)| *place += starts[location.rank as usize]);
    numbers.iter_mut().for_each(|number| *number = distinct[*number as usize]);
    positions
}
