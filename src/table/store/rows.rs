//! Heads and vectors in their slabs, and typed access to them by number.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::slice;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::layout::{Head, Layout};
use super::slab::{Slab, SlabView};
use crate::error::Result;
use crate::random;
use crate::runtime::{Cancel, Pool, lock};
use crate::simd::{
    CACHE_LINE, Intent, ROW_BURST, burst_ahead, distance_for, prefetch_for, prefetch_span,
};

/// A row that always reads as zeros, for keys that are not there. Vector 0, which a head of
/// zeros names, does the same for keys that have no vector.
pub const ZERO_ROW: u32 = 0;

/// A row's seed, from its key and the table's.
#[inline]
pub fn seed_of(key: u64, seed: u64) -> u32 {
    (random::draw(random::mix(seed) ^ key, 0) >> 32) as u32
}

/// Numbers are handed out this many at a time, to keep threads off the locks.
pub const BLOCK: u32 = 64;

pub struct RowStore {
    heads: Slab,
    /// For each row, the seed of its initial vector and its rounding. It spares the row a copy of
    /// its key, and lets `pin_keys` reserve a row without touching it. Unused if the heads have it.
    seeds: Slab,
    has_seed_in_head: bool,
    /// Unused if vectors are joined to heads.
    vectors: Slab,
    /// Rows that a spill has freed, for any shard to take.
    free_rows: Mutex<Vec<u32>>,
    free_vectors: Mutex<Vec<u32>>,
    vectors_in_use: AtomicU64,
}

impl RowStore {
    pub fn new(layout: Layout) -> Result<Self> {
        let store = Self {
            heads: Slab::new(layout.row_bytes()),
            seeds: Slab::new(if layout.has_seed_in_head() { 0 } else { size_of::<u32>() }),
            has_seed_in_head: layout.has_seed_in_head(),
            vectors: Slab::new(if layout.is_vector_inline { 0 } else { 4 * layout.vector_len() }),
            free_rows: Mutex::default(),
            free_vectors: Mutex::default(),
            vectors_in_use: AtomicU64::new(0),
        };
        // The zero row and the zero vector, each in a block of its own.
        store.take_rows(BLOCK, &mut Vec::new())?;
        store.vectors.extend(BLOCK)?;
        Ok(store)
    }

    /// One more than the highest row number.
    pub fn row_limit(&self) -> u32 {
        self.heads.len()
    }

    /// The same for vectors that live apart.
    pub fn vector_limit(&self) -> u32 {
        self.vectors.len()
    }

    /// The rows that have one.
    pub fn vectors(&self) -> u64 {
        self.vectors_in_use.load(Ordering::Relaxed)
    }

    /// For rows and for vectors that live apart: the bytes of one, and of all.
    pub fn usage(&self) -> [(usize, u64); 2] {
        let Self { heads, seeds, vectors, .. } = self;
        [
            (heads.item_bytes() + seeds.item_bytes(), heads.bytes() + seeds.bytes()),
            (vectors.item_bytes(), vectors.bytes()),
        ]
    }

    /// Adds to `free_list` up to `count` rows that are zeros but for their seeds, as every row
    /// without a pushed key is.
    pub fn take_rows(&self, count: u32, free_list: &mut Vec<u32>) -> Result<()> {
        let mut free = lock(&self.free_rows);
        match free.len() {
            0 => {
                // In this order there are always at least as many seeds as heads.
                self.seeds.extend(count)?;
                free_list.extend(self.heads.extend(count)?.rev());
            }
            len => free_list.extend(free.drain(len.saturating_sub(count as usize)..)),
        }
        Ok(())
    }

    pub fn return_rows(&self, rows: Vec<u32>) {
        lock(&self.free_rows).extend(rows);
    }

    /// Keeps that many rows and vectors, which must be exactly those in use.
    pub fn truncate(&self, rows: u32, vectors: u32) {
        (*lock(&self.free_rows), *lock(&self.free_vectors)) = Default::default();
        self.heads.truncate(rows);
        self.seeds.truncate(rows);
        self.vectors.truncate(vectors);
    }

    /// Exchanges the contents of two stores of one layout, while nobody uses either.
    pub fn swap(&self, other: &Self) {
        self.heads.swap(&other.heads);
        self.seeds.swap(&other.seeds);
        self.vectors.swap(&other.vectors);
        std::mem::swap(&mut *lock(&self.free_rows), &mut *lock(&other.free_rows));
        std::mem::swap(&mut *lock(&self.free_vectors), &mut *lock(&other.free_vectors));
        let others = other.vectors_in_use.swap(self.vectors(), Ordering::Relaxed);
        self.vectors_in_use.store(others, Ordering::Relaxed);
    }

    pub fn populate(&self, pool: &Pool, cancel: &Cancel) -> Result<()> {
        self.heads.populate(pool, cancel)
    }

    /// Gives a free row, which came from [`Self::take_rows`], to `key`.
    #[inline(always)]
    pub fn assign(&self, row: u32, key: u64, seed: u64) {
        let seed = seed_of(key, seed);
        if self.has_seed_in_head {
            let head: *mut Head = self.heads.view().address(row, self.heads.item_bytes()).cast();
            // SAFETY: a free row is in no index and no pin, so no token reaches it.
            unsafe { (*head).vector = seed };
        } else {
            self.seed(row).store(seed, Ordering::Relaxed);
        }
    }

    /// Atomic, so that reserving a row needs no right to it.
    #[inline(always)]
    fn seed(&self, row: u32) -> &AtomicU32 {
        // SAFETY: unless the heads have them, every row has a seed here, which is aligned and is
        // used only through this.
        unsafe { AtomicU32::from_ptr(self.seeds.view().address(row, size_of::<u32>()).cast()) }
    }

    /// # Safety
    ///
    /// `layout` must be the store's. The result may be given only row numbers from this store, and
    /// no other thread may write those rows meanwhile. Only the tokens in `access` call this.
    #[inline(always)]
    pub unsafe fn rows(&self, layout: Layout) -> Rows<'_> {
        Rows { heads: self.heads.view(), vectors: self.vectors.view(), store: self, layout }
    }

    /// # Safety
    ///
    /// As for [`Self::rows`], and no other thread may read those rows either.
    #[inline(always)]
    pub unsafe fn rows_mut(&self, layout: Layout) -> RowsMut<'_> {
        // SAFETY: the caller promises more than this needs.
        RowsMut(unsafe { self.rows(layout) })
    }
}

/// Takes and returns vector numbers for one thread.
pub struct VectorAllocator<'a> {
    store: &'a RowStore,
    cached: Vec<u32>,
    /// Vectors that rows have gained, less those they have lost.
    added: i64,
}

impl<'a> VectorAllocator<'a> {
    pub fn new(store: &'a RowStore) -> Self {
        Self { store, cached: Vec::new(), added: 0 }
    }

    /// A vector of zeros.
    fn take(&mut self) -> Result<u32> {
        loop {
            if let Some(vector) = self.cached.pop() {
                return Ok(vector);
            }
            self.refill()?;
        }
    }

    fn refill(&mut self) -> Result<()> {
        let mut free = lock(&self.store.free_vectors);
        match free.len() {
            0 => self.cached.extend(self.store.vectors.extend(BLOCK)?.rev()),
            len => self.cached.extend(free.drain(len.saturating_sub(BLOCK as usize)..)),
        }
        Ok(())
    }
}

impl Drop for VectorAllocator<'_> {
    fn drop(&mut self) {
        if self.added != 0 {
            self.store.vectors_in_use.fetch_add(self.added.cast_unsigned(), Ordering::Relaxed);
        }
        if !self.cached.is_empty() {
            lock(&self.store.free_vectors).append(&mut self.cached);
        }
    }
}

/// Rows that may be read. See [`RowStore::rows`], whose conditions every safety comment here relies on.
pub struct Rows<'a> {
    heads: SlabView<'a>,
    vectors: SlabView<'a>,
    store: &'a RowStore,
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
        self.heads.address(row, self.layout.row_bytes()).cast()
    }

    #[inline(always)]
    fn vector_address(&self, row: u32) -> *mut f32 {
        if self.layout.is_vector_inline {
            return self.head_address(row).wrapping_byte_add(self.layout.head_bytes()).cast();
        }
        self.vectors.address(self.head(row).vector, 4 * self.layout.vector_len()).cast()
    }

    #[inline(always)]
    pub fn head(&self, row: u32) -> &Head {
        // SAFETY: the row may be read, heads are aligned, and any bytes are a valid head.
        unsafe { &*self.head_address(row) }
    }

    pub fn state(&self, row: u32) -> &[f32] {
        let len = self.layout.head_state_len();
        // SAFETY: the state follows the fixed header within the row's `head_bytes`.
        unsafe { slice::from_raw_parts(self.head_address(row).add(1).cast(), len) }
    }

    /// Weights, then their state; all zeros if the row has no vector.
    #[inline(always)]
    pub fn vector(&self, row: u32) -> &[f32] {
        let address = self.vector_address(row);
        // SAFETY: a vector belongs to one row, and the zero vector is never written.
        unsafe { slice::from_raw_parts(address, self.layout.vector_len()) }
    }

    /// The number of the row's vector, if it has one that lives apart.
    pub fn separate_vector(&self, row: u32) -> Option<u32> {
        let head = self.head(row);
        (head.has_vector() && !self.layout.is_vector_inline).then_some(head.vector)
    }

    /// What the row's initial vector and its rounding are drawn from.
    #[inline(always)]
    pub fn seed(&self, row: u32) -> u32 {
        match self.layout.has_seed_in_head() {
            true => self.head(row).vector,
            false => self.store.seed(row).load(Ordering::Relaxed),
        }
    }

    #[inline(always)]
    pub fn prefetch_seed(&self, row: u32) {
        if !self.layout.has_seed_in_head() {
            prefetch_for(Intent::Read, self.store.seed(row));
        }
    }

    /// Prefetches for a loop over these rows: call it as each [`ROW_BURST`] of them begins. It covers
    /// heads and `vector_len` words of vectors; a vector that lives apart needs its head first.
    #[inline(always)]
    pub fn prefetch_ahead(&self, intent: Intent, start: usize, rows: &[u32], vector_len: usize) {
        let has_second_stage = vector_len > 0 && !self.layout.is_vector_inline;
        let distance = distance_for(self.layout.head_bytes() + 4 * vector_len);
        for &row in &rows[burst_ahead(start, ROW_BURST, distance, rows.len())] {
            self.prefetch_head(intent, row, vector_len);
        }
        if has_second_stage {
            for &row in &rows[burst_ahead(start, ROW_BURST, distance / 2, rows.len())] {
                self.prefetch_vector(intent, row, vector_len);
                if self.layout.is_half() && matches!(intent, Intent::Write) {
                    self.prefetch_seed(row);
                }
            }
        }
    }

    #[inline(always)]
    fn prefetch_head(&self, intent: Intent, row: u32, vector_len: usize) {
        let joined = if self.layout.is_vector_inline { 4 * vector_len } else { 0 };
        prefetch_span(intent, self.head_address(row), self.layout.head_bytes() + joined);
    }

    /// This reads the head.
    #[inline(always)]
    fn prefetch_vector(&self, intent: Intent, row: u32, len: usize) {
        if CACHE_LINE.is_multiple_of(4 * self.layout.vector_len()) {
            prefetch_for(intent, self.vector_address(row));
        } else {
            prefetch_span(intent, self.vector_address(row), 4 * len);
        }
    }
}

/// Rows that may also be written.
pub struct RowsMut<'a>(Rows<'a>);

impl<'a> Deref for RowsMut<'a> {
    type Target = Rows<'a>;

    #[inline(always)]
    fn deref(&self) -> &Rows<'a> {
        &self.0
    }
}

impl RowsMut<'_> {
    #[inline(always)]
    pub fn row_mut(&mut self, row: u32) -> RowMut<'_> {
        let head = self.head_address(row);
        let vector = self.vector_address(row);
        // SAFETY: the row may be written, and the three pieces do not overlap. The zero vector is
        // reached only with a length of 0.
        unsafe {
            let state = slice::from_raw_parts_mut(head.add(1).cast(), self.layout.head_state_len());
            let head = &mut *head;
            let len = if head.has_vector() { self.layout.vector_len() } else { 0 };
            let vector = slice::from_raw_parts_mut(vector, len);
            RowMut { head, state, vector }
        }
    }

    /// Makes the row all zeros again. It stays assigned to its key.
    pub fn clear(&mut self, row: u32, allocator: &mut VectorAllocator<'_>) {
        let is_vector_inline = self.layout.is_vector_inline;
        let RowMut { head, state, vector } = self.row_mut(row);
        allocator.added -= i64::from(head.has_vector());
        if head.has_vector() && !is_vector_inline {
            allocator.cached.push(head.vector);
        }
        *head = Head { vector: if is_vector_inline { head.vector } else { 0 }, ..Head::default() };
        state.fill(0.0);
        vector.fill(0.0);
    }

    /// Exchanges a row with another, which is all zeros.
    pub fn move_row(&mut self, from: u32, to: u32) {
        let [source, target] = [from, to].map(|row| self.head_address(row).cast::<u8>());
        // SAFETY: both rows may be written, and they are not the same.
        unsafe { std::ptr::swap_nonoverlapping(source, target, self.layout.row_bytes()) };
        if !self.layout.has_seed_in_head() {
            self.store.seed(to).store(self.seed(from), Ordering::Relaxed);
        }
    }

    /// Exchanges the row's vector, which lives apart, with an unused one.
    pub fn move_vector(&mut self, row: u32, to: u32) {
        let source = self.vector_address(row);
        self.row_mut(row).head.vector = to;
        // SAFETY: the row may be written, and no other row has either vector.
        unsafe {
            std::ptr::swap_nonoverlapping(
                source,
                self.vector_address(row),
                self.layout.vector_len(),
            );
        }
    }

    /// Gives the row a vector of zeros.
    #[inline(always)]
    pub fn add_vector(&mut self, row: u32, allocator: &mut VectorAllocator<'_>) -> Result<()> {
        let is_vector_inline = self.layout.is_vector_inline;
        let head = self.row_mut(row).head;
        if !is_vector_inline {
            head.vector = allocator.take()?;
        }
        head.flags |= Head::HAS_VECTOR;
        allocator.added += 1;
        Ok(())
    }
}
