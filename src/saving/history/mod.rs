//! Works on stored commits without loading them: compares two, or erases keys from all.

mod compare;
mod erase;
mod forgotten;
mod key_set;
mod records;

pub use compare::{MovedKey, SlotChanges, compare};
pub use erase::{Erased, Eraser, Findings};
pub(super) use forgotten::DigestList;
pub use forgotten::repeat_checkpoint;
