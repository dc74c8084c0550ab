//! Runs each parser's check on seeded bytes. `make fuzz` runs the same checks under libFuzzer.

mod harness;
mod support;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

macro_rules! seeded {
    ($($parser:ident: $times:literal),*) => {$(
        proptest! {
            #![proptest_config(ProptestConfig {
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                cases: ProptestConfig::default().cases * $times,
                ..ProptestConfig::default()
            })]

            #[test]
            fn $parser(bytes in vec(any::<u8>(), 0..400)) {
                harness::$parser(&bytes);
            }
        }
    )*};
}

// The quicker a check, the more times the usual number of cases it gets.
seeded!(multislot: 4, criteo: 4, pairs: 8, csv: 8, columns: 8, decoding: 4, paddle: 2, manifest: 4, request: 4);
