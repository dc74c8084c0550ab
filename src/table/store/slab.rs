//! Numbered items of one size, in memory that grows without moving them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::error::{Error, Result};
use crate::runtime::buffer::{Buffer, HUGE_PAGE};
use crate::runtime::{Cancel, Pool, container, lock};

/// Address space only: a page of a segment costs memory once it is touched.
const SEGMENT_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Mapped {
    segments: Vec<Buffer<u8>>,
    /// Items handed out so far.
    len: u32,
    /// Items that `populate` has covered.
    populated: usize,
}

pub struct Slab {
    /// The start of each segment, for every possible item number; null until it is mapped.
    directory: Box<[AtomicPtr<u8>]>,
    /// A segment holds 2^`shift` items.
    shift: u32,
    item_bytes: usize,
    mapped: Mutex<Mapped>,
}

impl Slab {
    pub fn new(item_bytes: usize) -> Self {
        let shift = (SEGMENT_BYTES / item_bytes.max(4)).ilog2();
        let directory = bytemuck::zeroed_slice_box(1 << (32 - shift));
        Self { directory, shift, item_bytes, mapped: Mutex::default() }
    }

    pub fn len(&self) -> u32 {
        lock(&self.mapped).len
    }

    pub fn item_bytes(&self) -> usize {
        self.item_bytes
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.len()) * self.item_bytes as u64
    }

    /// Adds `count` items, all zeros. `u32::MAX` is never among them.
    pub fn extend(&self, count: u32) -> Result<Range<u32>> {
        let mut mapped = lock(&self.mapped);
        let start = mapped.len;
        let end = start.checked_add(count).ok_or_else(|| {
            Error::Exhausted(format!("a table holds at most {} rows in memory", u32::MAX))
        })?;
        container::claim(count as usize * self.item_bytes)?;
        while mapped.segments.len() << self.shift < end as usize {
            // Unlike `zeroed`, growth gives a length that is aligned to huge pages.
            let mut segment = Buffer::default();
            segment.grow_untouched((self.item_bytes << self.shift).max(1))?;
            self.directory[mapped.segments.len()].store(segment.as_mut_ptr(), Ordering::Release);
            mapped.segments.push(segment);
        }
        mapped.len = end;
        Ok(start..end)
    }

    /// Gives back the items from `len` on. They must be all zeros, to be handed out again.
    pub fn truncate(&self, len: u32) {
        let mut mapped = lock(&self.mapped);
        for (number, segment) in mapped.segments.iter_mut().enumerate() {
            let kept = (len as usize).saturating_sub(number << self.shift);
            segment.release_from(kept * self.item_bytes);
        }
        mapped.len = len;
        mapped.populated = mapped.populated.min((len as usize).next_multiple_of(self.step()));
    }

    /// Exchanges the items of two slabs of one item size, while nobody uses either.
    pub fn swap(&self, other: &Self) {
        let mut own = lock(&self.mapped);
        let mut others = lock(&other.mapped);
        std::mem::swap(&mut *own, &mut *others);
        let starts = self.directory.iter().zip(&other.directory);
        for (own, other) in starts.take(own.segments.len().max(others.segments.len())) {
            own.store(
                other.swap(own.load(Ordering::Relaxed), Ordering::Release),
                Ordering::Release,
            );
        }
    }

    /// The items whose pages are faulted in together.
    fn step(&self) -> usize {
        (HUGE_PAGE / self.item_bytes.max(4)).next_power_of_two()
    }

    /// Faults in every item's pages. Reading untouched memory before writing it costs a second
    /// fault and, on many kernels, the huge page.
    pub fn populate(&self, pool: &Pool, cancel: &Cancel) -> Result<()> {
        let mut mapped = lock(&self.mapped);
        let step = self.step();
        let items = mapped.populated..(mapped.len as usize).next_multiple_of(step);
        // A small table is not worth a whole step.
        if (mapped.len as usize) < step / 8 {
            return Ok(());
        }
        let segments = &mapped.segments;
        pool.try_for_each(items.clone().step_by(step), |first| {
            cancel.check()?;
            container::claim(step * self.item_bytes)?;
            let start = (first & ((1 << self.shift) - 1)) * self.item_bytes;
            segments[first >> self.shift].populate(start..start + step * self.item_bytes);
            Ok(())
        })?;
        mapped.populated = items.end;
        Ok(())
    }

    /// A copy of what addressing needs, which a loop can keep in registers.
    #[inline(always)]
    pub fn view(&self) -> SlabView<'_> {
        SlabView { directory: &self.directory, shift: self.shift }
    }
}

#[derive(Clone, Copy)]
pub struct SlabView<'a> {
    directory: &'a [AtomicPtr<u8>],
    shift: u32,
}

impl SlabView<'_> {
    /// Where an item lives. The address is valid if [`Slab::extend`] gave out its number, and
    /// `item_bytes` is the slab's; the caller passes that because it often has it as a constant.
    #[inline(always)]
    pub fn address(self, item: u32, item_bytes: usize) -> *mut u8 {
        let segment = item as usize >> self.shift;
        // SAFETY: the directory has an entry for every 32-bit number.
        let start = unsafe { self.directory.get_unchecked(segment) };
        let within = item as usize & ((1 << self.shift) - 1);
        // Whoever was given the item's number has already synchronized with `extend`.
        start.load(Ordering::Relaxed).wrapping_add(within * item_bytes)
    }
}
