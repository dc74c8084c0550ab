//! Where rows live in memory, and the sharded index from a key to its row's number.

pub mod bitmap;
pub mod dtype;
pub mod index;
pub mod layout;
pub mod lookup;
pub mod rows;
pub mod shard;
mod slab;
pub mod weights;
