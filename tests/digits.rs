//! The number parsers, on every instruction set, against the standard library's.

use boxps::simd::{Kernel, Lanes, Simd};
use proptest::prelude::*;

struct Read<'a>(&'a [u8; 32]);

impl Kernel for Read<'_> {
    type Output = (Option<(u64, usize)>, Option<(f32, usize)>);

    #[inline(always)]
    fn run<V: Lanes>(self) -> Self::Output {
        (V::leading_integer(self.0), V::leading_float(self.0))
    }
}

/// Each instruction set's parse of a token, or `None` unless it consumed the whole token.
fn readings(token: &str, rest: &str) -> impl Iterator<Item = (Option<u64>, Option<u32>)> {
    let text = format!("{token} {rest:0<32}");
    let len = token.len();
    Simd::available().into_iter().map(move |simd| {
        let window = text.as_bytes().first_chunk().unwrap();
        let (integer, float) = simd.run(Read(window));
        let is_accepted = |end: usize| {
            assert!(window.get(end) != Some(&b' ') || end == len, "{text:?} ended at {end}");
            end == len
        };
        (
            integer.filter(|found| is_accepted(found.1)).map(|found| found.0),
            float.filter(|found| is_accepted(found.1)).map(|found| found.0.to_bits()),
        )
    })
}

const REST: &str = "[-0-9. \n]{0,20}";

proptest! {
    #![proptest_config(ProptestConfig::with_cases(20 * ProptestConfig::default().cases))]

    #[test]
    fn an_integer_is_read_if_it_fits(token in "[0-9]{1,20}|1844674407370955[01][0-9]{3}", rest in REST) {
        for (integer, _) in readings(&token, &rest) {
            prop_assert_eq!(integer, token.parse().ok());
        }
    }

    #[test]
    fn a_short_float_is_read(token in r"-?[0-9]{1,2}(\.[0-9]{1,4})?", rest in REST) {
        for (_, float) in readings(&token, &rest) {
            prop_assert_eq!(float, token.parse().ok().map(f32::to_bits));
        }
    }

    #[test]
    fn whatever_is_read_is_right(
        token in r"-?0{0,3}[0-9]{0,8}(\.0{0,6}[0-9]{0,9})?|[-0-9./:e\t]{0,8}|[0-9]{18,28}",
        rest in REST,
    ) {
        for (integer, float) in readings(&token, &rest) {
            prop_assert!(integer.is_none() || integer == token.parse().ok());
            prop_assert!(float.is_none() || float == token.parse().ok().map(f32::to_bits));
        }
    }
}
