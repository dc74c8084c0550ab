//! The number parsers, on every instruction set, against the standard library's.

use std::str::FromStr;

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

/// Reads four tokens at once. Nothing is read without vectors, and then no separator is found either.
struct ReadFour<'a>(&'a [String; 4], &'a str);

impl Kernel for ReadFour<'_> {
    type Output = Option<(Option<[u64; 4]>, Option<[u32; 4]>)>;

    #[inline(always)]
    fn run<V: Lanes>(self) -> Self::Output {
        let Self(tokens, before) = self;
        let texts = tokens.each_ref().map(|token| format!("{before:0>32} {token}"));
        let ends = texts.each_ref().map(|text| text.as_bytes().last_chunk::<32>().unwrap());
        let integers = V::four_integers(ends, tokens.each_ref().map(String::len));
        let floats = V::four_floats(ends.map(|end| u64::from_le_bytes(*end.last_chunk().unwrap())));
        let floats = floats.map(|floats| floats.map(f32::to_bits));
        (V::separators(&[b' '; 64]) != 0).then_some((integers, floats))
    }
}

fn readings_of_four(
    tokens: &[String; 4],
    before: &str,
) -> impl Iterator<Item = (Option<[u64; 4]>, Option<[u32; 4]>)> {
    Simd::available().into_iter().filter_map(|simd| simd.run(ReadFour(tokens, before)))
}

fn parse_all<T: FromStr>(tokens: &[String; 4]) -> Option<[T; 4]> {
    tokens.iter().filter_map(|token| token.parse().ok()).collect::<Vec<_>>().try_into().ok()
}

fn four(pattern: &'static str) -> impl Strategy<Value = [String; 4]> {
    prop::array::uniform4(prop::string::string_regex(pattern).unwrap().boxed())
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
    fn four_integers_are_read_if_all_fit(
        tokens in four("[0-9]{1,19}|[01][0-9]{19}|1844674407370955[01][0-9]{3}|[0-9]{0,19}[0-9/:]"),
        before in REST,
    ) {
        for (integers, _) in readings_of_four(&tokens, &before) {
            prop_assert_eq!(integers, parse_all(&tokens));
        }
    }

    #[test]
    fn four_short_floats_are_read(tokens in four(r"-?[0-9]{1,2}(\.[0-9]{0,4})?"), before in REST) {
        for (_, floats) in readings_of_four(&tokens, &before) {
            prop_assert_eq!(floats, parse_all(&tokens).map(|floats| floats.map(f32::to_bits)));
        }
    }

    #[test]
    fn any_four_floats_that_are_read_are_right(
        tokens in four(r"[0-9]{1,7}|1677721[0-9]|\.[0-9]{1,7}|[0-9]\.[0-9]{6}|[-0-9./:e]{0,4}"),
        before in REST,
    ) {
        for floats in readings_of_four(&tokens, &before).filter_map(|found| found.1) {
            prop_assert_eq!(Some(floats), parse_all(&tokens).map(|floats| floats.map(f32::to_bits)));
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
