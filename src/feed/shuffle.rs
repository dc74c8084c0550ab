//! Seeded orders of records.

use crate::error::Result;
use crate::random;
use crate::threads::Cancel;

/// A uniform permutation of `0..len` that depends on nothing but the seed.
pub fn shuffled_order(len: usize, seed: u64, cancel: &Cancel) -> Result<Vec<u32>> {
    let seed = random::mix(seed);
    let mut order = Vec::with_capacity(len);
    for record in 0..len {
        if record % (1 << 20) == 0 {
            cancel.check()?;
        }
        order.push(record as u32);
        order.swap(record, random::below(random::draw(seed, record as u64), record + 1));
    }
    Ok(order)
}
