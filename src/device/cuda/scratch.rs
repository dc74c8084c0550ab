//! Lays several arrays out in one allocation, an arena, and keeps one for pulls and pushes to
//! reuse.

use super::driver::Owned;
use super::queue::Queue;
use crate::error::{Error, Result};

/// An array's offset, or `None` if it is empty.
#[derive(Clone, Copy)]
pub struct ArenaOffset(Option<usize>);

impl ArenaOffset {
    /// Its address, or null.
    pub fn within(self, allocation: u64) -> u64 {
        self.0.map_or(0, |offset| allocation + offset as u64)
    }
}

#[derive(Default)]
pub struct ArenaLayout {
    bytes: usize,
}

impl ArenaLayout {
    pub fn add<T>(&mut self, len: usize) -> ArenaOffset {
        if len == 0 {
            return ArenaOffset(None);
        }
        // A GPU reads whole lines of 128 bytes fastest.
        let offset = self.bytes.next_multiple_of(128);
        self.bytes = offset + len * size_of::<T>();
        ArenaOffset(Some(offset))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[derive(Default)]
pub struct Scratch {
    memory: Option<(Owned<u64>, usize)>,
}

impl Scratch {
    /// The address of enough memory for the arena. Its earlier contents are lost if it has to grow.
    pub fn fit(&mut self, queue: &Queue<'_>, arena: &ArenaLayout) -> Result<u64> {
        self.try_fit(queue, arena)?.ok_or_else(|| no_room_for_batch(queue, arena))
    }

    /// `None` if the GPU has no room.
    pub fn try_fit(&mut self, queue: &Queue<'_>, arena: &ArenaLayout) -> Result<Option<u64>> {
        let needed = arena.bytes();
        if self.bytes() >= needed {
            return Ok(Some(self.address()));
        }
        queue.check_not_captured("needs more memory than the step before it")?;
        // Growing stalls the GPU, so batches that vary a little should make it happen only once.
        let slack = if self.memory.take().is_some() { needed / 4 } else { 0 };
        for bytes in [needed + slack, needed].into_iter().skip(usize::from(slack == 0)) {
            if let Some(memory) = queue.context().allocate(bytes)? {
                return Ok(Some(self.memory.insert((memory, bytes)).0.handle));
            }
        }
        Ok(None)
    }

    pub fn address(&self) -> u64 {
        self.memory.as_ref().map_or(0, |(memory, _)| memory.handle)
    }

    pub fn bytes(&self) -> usize {
        self.memory.as_ref().map_or(0, |(_, bytes)| *bytes)
    }
}

pub fn no_room_for_batch(queue: &Queue<'_>, arena: &ArenaLayout) -> Error {
    queue.context().out_of_memory("this batch", arena.bytes(), "use a smaller batch size")
}
