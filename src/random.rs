//! SplitMix64. Initial weights and shuffles come from it, so its output must never change.

/// A bijection that lets every input bit reach every output bit.
#[inline(always)]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// The `index`-th number, from 0, of the stream that starts at `seed`.
#[inline(always)]
pub fn draw(seed: u64, index: u64) -> u64 {
    mix(seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// Maps a uniform 64-bit number onto `0..bound`.
#[inline(always)]
pub fn below(uniform: u64, bound: usize) -> usize {
    ((u128::from(uniform) * bound as u128) >> 64) as usize
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_the_published_stream_for_seed_zero() {
        assert_eq!(super::draw(0, 0), 0xe220_a839_7b1d_cdaf);
        assert_eq!(super::draw(0, 1), 0x6e78_9e6a_a1b9_65f4);
    }
}
