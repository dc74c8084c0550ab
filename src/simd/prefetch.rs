//! Prefetches memory before it is needed. No address here has to be valid.
#![allow(unsafe_code)]

use std::ops::Range;

pub const CACHE_LINE: usize = 64;

/// Scattered memory is prefetched this many items at a time, in a loop that does nothing else.
///
/// A prefetch that misses the TLB keeps its place in the processor's window until the page walk
/// is done. Spread through a long loop body, only two or three such walks would overlap.
pub const BURST: usize = 32;

/// Rows and gradients take several lines each, so fewer of them fill the queue of misses. With
/// [`BURST`] of them the processor would wait, and then leave memory idle while it computes.
pub const ROW_BURST: usize = 8;

/// How many items to prefetch ahead of a loop that reads that many bytes of each.
///
/// Memory can take 200 ns to answer, in which such a loop gets through a hundred items, since most
/// keys are frequent ones. The bound on the lines keeps them in the L1 cache until they are used.
#[inline(always)]
pub const fn distance_for(bytes: usize) -> usize {
    const LINES_AHEAD: usize = 384;
    match LINES_AHEAD / bytes.saturating_add(CACHE_LINE / 2).div_ceil(CACHE_LINE) {
        ..BURST => BURST,
        items @ BURST..256 => items,
        _ => 256,
    }
}

#[derive(Clone, Copy)]
pub enum Intent {
    Read,
    /// Also takes the line away from other cores, which spares the write a second round trip.
    Write,
}

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    prefetch_for(Intent::Read, address);
}

#[inline(always)]
pub fn prefetch_for<T>(intent: Intent, address: *const T) {
    macro_rules! issue {
        ($instruction:literal) => {
            // SAFETY: a prefetch never faults and changes no register. An x86-64 processor that
            // lacks `prefetchw` ignores it.
            unsafe { std::arch::asm!($instruction, in(reg) address, options(nostack, readonly, preserves_flags)) }
        };
    }
    match intent {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and SSE is part of x86-64.
        Intent::Read => unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        },
        #[cfg(target_arch = "x86_64")]
        Intent::Write => issue!("prefetchw [{}]"),
        #[cfg(target_arch = "aarch64")]
        Intent::Read => issue!("prfm pldl1keep, [{}]"),
        #[cfg(target_arch = "aarch64")]
        Intent::Write => issue!("prfm pstl1keep, [{}]"),
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        _ => drop(address),
    }
}

/// Prefetches every cache line that `bytes` bytes touch, from an address that is a multiple of four.
/// It stops after eight or nine: the processor's own prefetcher takes over on a longer run.
#[inline(always)]
pub fn prefetch_span<T>(intent: Intent, address: *const T, bytes: usize) {
    let start = address.cast::<u8>();
    let last_word = bytes.min(8 * CACHE_LINE).saturating_sub(4);
    let mut offset = 0;
    while offset < last_word {
        prefetch_for(intent, start.wrapping_add(offset));
        offset += CACHE_LINE;
    }
    prefetch_for(intent, start.wrapping_add(last_word));
}

/// The positions to prefetch as a burst of `size` begins at `start`, to stay `distance` in front.
#[inline(always)]
pub fn burst_ahead(start: usize, size: usize, distance: usize, len: usize) -> Range<usize> {
    let first = if start == 0 { 0 } else { start + distance };
    first.min(len)..(start + distance + size).min(len)
}
