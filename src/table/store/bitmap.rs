//! A set of row numbers.

#[derive(Clone)]
pub struct Bitmap(Vec<u64>);

impl Bitmap {
    /// With room for the numbers below `limit`.
    pub fn new(limit: u32) -> Self {
        Self(vec![0; (limit as usize).div_ceil(64)])
    }

    #[inline]
    pub fn insert(&mut self, number: u32) {
        self.0[number as usize / 64] |= 1 << (number % 64);
    }

    pub fn remove(&mut self, number: u32) {
        self.0[number as usize / 64] &= !(1 << (number % 64));
    }

    #[inline]
    pub fn contains(&self, number: u32) -> bool {
        self.0.get(number as usize / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }

    /// Adds the numbers of a set that has no more room than this one.
    pub fn include(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own |= other);
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }
}
