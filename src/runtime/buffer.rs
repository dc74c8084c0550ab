//! Large arrays mapped straight from the system.
//!
//! Unlike a `Vec`, a [`Buffer`] uses huge pages, costs nothing until it is touched, and always
//! returns its memory to the system when dropped.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::AtomicU32;

use bytemuck::Pod;
use memmap2::MmapMut;

use super::container;
use crate::error::{Error, Result};

pub const HUGE_PAGE: usize = 2 << 20;

/// A growable, page-aligned array.
pub struct Buffer<T> {
    map: Option<MmapMut>,
    len: usize,
    /// The bytes that have been claimed of a container's limit.
    claimed: usize,
    element: PhantomData<T>,
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { map: None, len: 0, claimed: 0, element: PhantomData }
    }
}

impl<T: Pod> Buffer<T> {
    /// Takes no more memory than asked for, where growth rounds up to whole huge pages.
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut buffer = Self::default();
        if len > 0 {
            let bytes = len.saturating_mul(size_of::<T>());
            buffer.reserve(bytes)?;
            buffer.claim(bytes)?;
        }
        buffer.len = len;
        Ok(buffer)
    }

    /// Empties the buffer but keeps its memory, and what is in it.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends `extra` elements and returns them. They are zero unless the buffer has been cleared.
    pub fn grow(&mut self, extra: usize) -> Result<&mut [T]> {
        self.claim(self.len.saturating_add(extra).saturating_mul(size_of::<T>()))?;
        self.grow_untouched(extra)
    }

    /// As [`Self::grow`], for a caller that claims the memory as it comes to use it.
    pub fn grow_untouched(&mut self, extra: usize) -> Result<&mut [T]> {
        let start = self.len;
        let bytes = start.saturating_add(extra).saturating_mul(size_of::<T>());
        let capacity = self.map.as_ref().map_or(0, |map| map.len());
        if bytes > capacity {
            let wanted = bytes.max(2 * capacity);
            // Linux aligns a mapping to huge pages only if its length is a multiple of one.
            let unit = if wanted < HUGE_PAGE { 4096 } else { HUGE_PAGE };
            self.reserve(wanted.checked_next_multiple_of(unit).unwrap_or(wanted))?;
        }
        self.len += extra;
        Ok(&mut self[start..])
    }

    /// Makes it `len` elements long, with whatever its memory holds.
    pub fn reset(&mut self, len: usize) -> Result<&mut [T]> {
        self.clear();
        self.grow(len)
    }

    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.grow(values.len())?.copy_from_slice(values);
        Ok(())
    }

    /// Faults in the pages of these elements now, where the system can, without changing them.
    pub fn populate(&self, elements: Range<usize>) {
        #[cfg(target_os = "linux")]
        if let Some(map) = &self.map {
            let start = elements.start * size_of::<T>();
            let len = elements.len() * size_of::<T>();
            let _ = map.advise_range(memmap2::Advice::PopulateWrite, start, len);
        }
        let _ = elements;
    }

    /// Lets the system take back the whole pages from this element on, and perhaps zero them.
    pub fn release_from(&mut self, element: usize) {
        let start = (element * size_of::<T>()).next_multiple_of(rustix::param::page_size());
        if let Some(map) = self.map.as_ref().filter(|map| start < map.len()) {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: `&mut self` shows that nothing is borrowed, and zeros are valid elements.
            let _ = unsafe { map.unchecked_advise_range(advice, start, map.len() - start) };
        }
    }

    fn claim(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.claimed {
            container::claim(bytes - self.claimed)?;
            self.claimed = bytes;
        }
        Ok(())
    }

    fn reserve(&mut self, bytes: usize) -> Result<()> {
        self.remap(bytes)
            .map_err(|error| Error::Exhausted(format!("cannot allocate {bytes} bytes: {error}")))
    }

    fn remap(&mut self, bytes: usize) -> std::io::Result<()> {
        match &mut self.map {
            #[cfg(target_os = "linux")]
            // SAFETY: the map is anonymous, so every byte of the new length is backed, and
            // `&mut self` shows that nothing points into it.
            Some(map) => unsafe { map.remap(bytes, memmap2::RemapOptions::new().may_move(true))? },
            _ => {
                let mut map = MmapMut::map_anon(bytes)?;
                let old: &[u8] = bytemuck::cast_slice(self);
                map[..old.len()].copy_from_slice(old);
                self.map = Some(map);
            }
        }
        #[cfg(target_os = "linux")]
        if let Some(map) = self.map.as_ref().filter(|_| bytes >= HUGE_PAGE) {
            // Only a hint: a kernel without huge pages refuses it.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Ok(())
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let bytes = self.len * size_of::<T>();
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(&map[..bytes]))
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let bytes = self.len * size_of::<T>();
        self.map.as_mut().map_or(&mut [], |map| bytemuck::cast_slice_mut(&mut map[..bytes]))
    }
}

/// Lets several threads write to scattered places of one array.
pub fn as_atomics(values: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the two types have the same size and alignment, and the borrow is exclusive.
    unsafe { &*(std::ptr::from_mut(values) as *const [AtomicU32]) }
}

/// Values whose memory may be another library's.
pub struct Shared<T>(pub Box<dyn AsRef<[T]> + Send + Sync>);

impl<T> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        (*self.0).as_ref()
    }
}

impl<T: Send + Sync + 'static> From<Vec<T>> for Shared<T> {
    fn from(values: Vec<T>) -> Self {
        Self(Box::new(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_keeps_old_values_and_adds_zeros() {
        let values: Vec<u64> = (1..=700_000).collect();
        let mut buffer = Buffer::default();
        for part in values.chunks(999) {
            buffer.extend_from_slice(part).unwrap();
        }
        assert_eq!(buffer.grow(3).unwrap(), [0, 0, 0]);
        assert_eq!(buffer[..values.len()], values);
    }

    #[test]
    fn an_absurd_size_is_an_error() {
        assert!(matches!(Buffer::<u64>::zeroed(usize::MAX / 4), Err(Error::Exhausted(_))));
    }
}
