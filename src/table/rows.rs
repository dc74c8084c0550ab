//! Heads and vectors in their slabs, and typed access to them by number.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::Mutex;

use super::slab::{Slab, SlabView};
use crate::error::Result;
use crate::optimizer::{Head, Layout};
use crate::random;
use crate::simd::{CACHE_LINE, prefetch, prefetch_span};
use crate::threads::lock;

/// A row that always reads as zeros, for keys that are not there.
pub const ZERO_ROW: u32 = 0;
/// Likewise for keys that have no vector.
const ZERO_VECTOR: u32 = 0;

/// Numbers are handed out this many at a time, to keep threads off the locks.
const BLOCK: u32 = 64;

pub struct RowStore {
    heads: Slab,
    vectors: Slab,
    free_vectors: Mutex<Vec<u32>>,
}

impl RowStore {
    pub fn new(layout: Layout) -> Result<Self> {
        let (heads, vectors) = (Slab::new(layout.head_bytes()), Slab::new(4 * layout.vector_len()));
        // The zero row and the zero vector, each in a block of its own.
        heads.extend(BLOCK)?;
        vectors.extend(BLOCK)?;
        Ok(Self { heads, vectors, free_vectors: Mutex::default() })
    }

    /// One more than the highest row number.
    pub fn row_limit(&self) -> u32 {
        self.heads.len()
    }

    pub fn vectors_in_use(&self) -> u64 {
        let free = lock(&self.free_vectors);
        u64::from(self.vectors.len() - BLOCK) - free.len() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.heads.bytes() + self.vectors.bytes()
    }

    pub fn new_rows(&self) -> Result<Range<u32>> {
        self.heads.extend(BLOCK)
    }

    /// # Safety
    ///
    /// `layout` must be the store's. The result may be given only row numbers from this store, and
    /// only those that the table's locking rules let this thread read, or write, while it does so.
    #[inline(always)]
    pub unsafe fn access(&self, layout: Layout) -> Rows<'_> {
        Rows { heads: self.heads.view(), vectors: self.vectors.view(), layout }
    }
}

/// Takes and returns vector numbers for one thread.
pub struct VectorSupply<'a> {
    store: &'a RowStore,
    at_hand: Vec<u32>,
}

impl<'a> VectorSupply<'a> {
    pub fn new(store: &'a RowStore) -> Self {
        Self { store, at_hand: Vec::new() }
    }

    /// A vector with arbitrary contents.
    pub fn take(&mut self) -> Result<u32> {
        loop {
            if let Some(vector) = self.at_hand.pop() {
                return Ok(vector);
            }
            let mut free = lock(&self.store.free_vectors);
            match free.len() {
                0 => self.at_hand.extend(self.store.vectors.extend(BLOCK)?.rev()),
                len => self.at_hand.extend(free.drain(len.saturating_sub(BLOCK as usize)..)),
            }
        }
    }

    pub fn give_back(&mut self, vector: u32) {
        self.at_hand.push(vector);
    }
}

impl Drop for VectorSupply<'_> {
    fn drop(&mut self) {
        if !self.at_hand.is_empty() {
            lock(&self.store.free_vectors).append(&mut self.at_hand);
        }
    }
}

/// See [`RowStore::access`], whose conditions every safety comment here relies on.
pub struct Rows<'a> {
    heads: SlabView<'a>,
    vectors: SlabView<'a>,
    layout: Layout,
}

pub struct RowMut<'a> {
    pub head: &'a mut Head,
    pub state: &'a mut [f32],
    /// Empty if the row has none.
    pub vector: &'a mut [f32],
}

impl Rows<'_> {
    #[inline(always)]
    fn head_address(&self, row: u32) -> *mut Head {
        self.heads.address(row, self.layout.head_bytes()).cast()
    }

    #[inline(always)]
    fn vector_address(&self, head: &Head) -> *mut f32 {
        let vector = std::hint::select_unpredictable(head.has_vector(), head.vector, ZERO_VECTOR);
        self.vectors.address(vector, 4 * self.layout.vector_len()).cast()
    }

    #[inline(always)]
    pub fn head(&self, row: u32) -> &Head {
        // SAFETY: the row may be read, heads are aligned, and any bytes are a valid head.
        unsafe { &*self.head_address(row) }
    }

    pub fn state(&self, row: u32) -> &[f32] {
        let len = self.layout.head_state_len();
        // SAFETY: the state follows the fixed fields within the row's `head_bytes`.
        unsafe { slice::from_raw_parts(self.head_address(row).add(1).cast(), len) }
    }

    /// Weights, then their state; all zeros if the row has no vector.
    #[inline(always)]
    pub fn vector(&self, row: u32) -> &[f32] {
        let address = self.vector_address(self.head(row));
        // SAFETY: a vector belongs to one row, and the zero vector is never written.
        unsafe { slice::from_raw_parts(address, self.layout.vector_len()) }
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: u32) -> RowMut<'_> {
        let head = self.head_address(row);
        // SAFETY: the row may be written, and the three pieces do not overlap. The zero vector is
        // reached only with a length of 0.
        unsafe {
            let state = slice::from_raw_parts_mut(head.add(1).cast(), self.layout.head_state_len());
            let head = &mut *head;
            let len = if head.has_vector() { self.layout.vector_len() } else { 0 };
            let vector = slice::from_raw_parts_mut(self.vector_address(head), len);
            RowMut { head, state, vector }
        }
    }

    /// Makes the row a reserved one for `key`. Its vector, if any, is the caller's to give back.
    #[inline(always)]
    pub fn reset(&mut self, row: u32, key: u64, seed: u64) {
        let row = self.row_mut(row);
        let vector_seed = (random::draw(random::mix(seed) ^ key, 0) >> 32) as u32;
        *row.head = Head { vector: vector_seed, ..Head::default() };
        row.state.fill(0.0);
    }

    #[inline(always)]
    pub fn prefetch_head(&self, row: u32) {
        prefetch_span(self.head_address(row), self.layout.head_bytes());
    }

    /// Asks for the first `len` floats of the vector. This reads the head, so ask for that earlier.
    #[inline(always)]
    pub fn prefetch_vector(&self, row: u32, len: usize) {
        if len == 0 {
            return;
        }
        let address = self.vector_address(self.head(row));
        if CACHE_LINE.is_multiple_of(4 * self.layout.vector_len()) {
            prefetch(address);
        } else {
            // The processor's own prefetcher takes over on a longer vector.
            prefetch_span(address, (4 * len).min(8 * CACHE_LINE));
        }
    }
}
