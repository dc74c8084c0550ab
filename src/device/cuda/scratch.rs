//! Lays several arrays out in one allocation, an arena, and keeps one for pulls and pushes to
//! reuse.

use super::driver::Owned;
use super::queue::Queue;
use crate::error::Result;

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
    /// The address of enough memory for the arena. Its earlier contents are lost.
    pub fn fit(&mut self, queue: &Queue<'_>, arena: &ArenaLayout) -> Result<u64> {
        let needed = arena.bytes();
        let context = queue.context();
        if let Some((memory, _)) = self.memory.as_ref().filter(|(_, bytes)| *bytes >= needed) {
            return Ok(memory.handle);
        }
        // Growing stalls the GPU, so batches that vary a little should make it happen only once.
        let slack = if self.memory.take().is_some() { needed / 4 } else { 0 };
        for bytes in [needed + slack, needed].into_iter().skip(usize::from(slack == 0)) {
            if let Some(memory) = context.allocate(bytes)? {
                return Ok(self.memory.insert((memory, bytes)).0.handle);
            }
        }
        let advice = "use a smaller batch size, or cut the pass into smaller ones";
        Err(context.out_of_memory("this batch", needed, advice))
    }
}
