//! The table against a plain map, through random pushes, removals, pins and releases.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use boxps::optimizer::{Optimizer, Rule};
use boxps::runtime::{Cancel, Runtime};
use boxps::simd::Simd;
use boxps::table::{
    Config, DistinctKeys, KeyGradients, KeyPartition, PinnedRows, RecordHeader, Table,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const DIM: usize = 3;

#[derive(Clone, Debug)]
enum Action {
    Push(Vec<(u64, i8)>),
    Remove(Vec<u64>),
    Pin(Vec<u64>),
    Release(usize),
}

#[derive(Clone, Copy, Default)]
struct Row {
    show: f32,
    embed_w: f32,
    embedx: Option<f32>,
}

/// Few enough to meet again, many enough to make the index grow, and patterned.
fn key() -> impl Strategy<Value = u64> {
    prop_oneof![0..40u64, (0..3000u64).prop_map(|n| n << 32), (0..3u64).prop_map(|n| u64::MAX - n)]
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        vec((key(), any::<i8>()), 0..2000).prop_map(Action::Push),
        vec(key(), 0..1500).prop_map(Action::Remove),
        vec(key(), 0..2000).prop_map(Action::Pin),
        (0..4usize).prop_map(Action::Release),
    ]
}

/// With SGD at rate 1 and whole gradients, every sum is exact in any order.
fn exact_config(threshold: f32) -> Config {
    let sgd = Optimizer { rule: Rule::Sgd, learning_rate: 1.0, weight_bounds: (-1e9, 1e9) };
    Config {
        optimizer: sgd,
        embedx_optimizer: sgd,
        embedx_threshold: threshold,
        initial_range: 0.0,
        nonclk_coeff: 1.0,
        ..Config::new(DIM, 0)
    }
}

fn push_to_map(map: &mut BTreeMap<u64, Row>, pairs: &[(u64, i8)], threshold: f32) {
    for &(key, gradient) in pairs {
        let row = map.entry(key).or_default();
        row.show += 1.0;
        row.embed_w -= f32::from(gradient);
        row.embedx = row.embedx.map(|weight| weight - f32::from(gradient));
    }
    for row in map.values_mut().filter(|row| row.show >= threshold) {
        row.embedx.get_or_insert(0.0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: ProptestConfig::default().cases / 4,
        ..ProptestConfig::default()
    })]

    #[test]
    fn behaves_like_a_plain_map(
        actions in vec(action(), 1..25),
        threshold in prop_oneof![Just(0.0f32), Just(3.0)],
        threads in 1..4usize,
        simd in proptest::sample::select(Simd::available()),
    ) {
        let table = Table::new(exact_config(threshold), None, KeyPartition::ALL, &Runtime::new(threads, simd)?)?;
        let cancel = &Cancel::default();
        let mut map = BTreeMap::new();
        let mut pins: Vec<(Vec<u64>, PinnedRows)> = Vec::new();
        let mut seen = BTreeSet::new();
        for action in actions {
            match action {
                Action::Push(pairs) => {
                    let keys: Vec<_> = pairs.iter().map(|pair| pair.0).collect();
                    let values: Vec<_> =
                        pairs.iter().flat_map(|pair| [f32::from(pair.1); 1 + DIM]).collect();
                    let gradients = KeyGradients { values: &values, ..Default::default() };
                    table.push(&keys, gradients, cancel)?;
                    push_to_map(&mut map, &pairs, threshold);
                    seen.extend(keys);
                }
                Action::Remove(keys) => {
                    let existed = keys.iter().filter(|key| map.remove(key).is_some()).count();
                    prop_assert_eq!(table.remove(&keys, cancel)?, existed as u64);
                }
                Action::Pin(keys) => {
                    let pinned = table.pin_keys(&keys, None, cancel)?;
                    seen.extend(&keys);
                    pins.push((keys, pinned));
                }
                Action::Release(pass) if pass < pins.len() => drop(pins.remove(pass)),
                Action::Release(_) => {}
            }

            let keys: Vec<_> = seen.iter().copied().collect();
            let mut pulled = vec![f32::NAN; keys.len() * (3 + DIM)];
            table.pull(&keys, &mut pulled, cancel)?;
            for (key, pulled) in keys.iter().zip(pulled.chunks(3 + DIM)) {
                let Row { show, embed_w, embedx } = map.get(key).copied().unwrap_or_default();
                let x = embedx.unwrap_or(0.0);
                prop_assert_eq!(pulled, [show, 0.0, embed_w, x, x, x], "key {}", key);
            }
            let copy = table.snapshot(None, cancel)?;
            let words = table.widest_format().words;
            let copied = copy.order.iter().map(|at| RecordHeader::of(&copy.records[at * words..]).key);
            prop_assert!(copied.eq(map.keys().copied()));

            // A pinned key keeps its row, shares it with no other, and nothing else is reserved.
            let mut rows = BTreeMap::new();
            for (keys, pinned) in &pins {
                let again = table.pin_keys(keys, None, cancel)?;
                prop_assert_eq!(&again.row_numbers()[..], &pinned.row_numbers()[..]);
                rows.extend(keys.iter().copied().zip(pinned.row_numbers().iter().copied()));
            }
            prop_assert_eq!(rows.values().collect::<BTreeSet<_>>().len(), rows.len());
            let stats = table.stats();
            let unpushed = rows.keys().filter(|key| !map.contains_key(key)).count();
            let vectors = map.values().filter(|row| row.embedx.is_some()).count();
            prop_assert_eq!(
                [stats.keys, stats.reserved_rows, stats.vectors],
                [map.len(), unpushed, vectors].map(|count| count as u64)
            );
        }
    }
}

#[test]
fn distinct_keys_are_numbered_as_a_plain_map_would() {
    let cancel = &Cancel::default();
    // Several rounds of lookups, with repeats within each and between them.
    for (len, threads) in [(0, 1), (1, 2), (600_000, 1), (900_000, 3)] {
        let keys: Vec<u64> = (0..len).map(|n: u64| (n * n % 200_003) << (n % 2 * 40)).collect();
        let runtime = Runtime::new(threads, Simd::from_env().unwrap()).unwrap();
        let distinct = DistinctKeys::find(&keys, &runtime, cancel).unwrap();
        let key_of: HashMap<_, _> =
            distinct.keys.iter().map(|&(key, number)| (number, key)).collect();
        assert!(distinct.numbers.iter().map(|number| &key_of[number]).eq(&keys));
        assert_eq!(distinct.keys.len(), keys.iter().collect::<HashSet<_>>().len());
        assert!(key_of.keys().all(|&number| (number as usize) < distinct.limit));
    }
}

#[test]
fn pins_and_removals_at_once_never_give_two_keys_one_row() {
    let runtime = Runtime::new(3, Simd::from_env().unwrap()).unwrap();
    let table = Table::new(exact_config(0.0), None, KeyPartition::ALL, &runtime).unwrap();
    let cancel = &Cancel::default();
    let values = vec![1.0; 20_000 * (1 + DIM)];
    let keys = |round: u64| (0..20_000).map(|n| n + round % 7 * 5000).collect::<Vec<u64>>();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..60 {
                let gradients = KeyGradients { values: &values, ..Default::default() };
                table.push(&keys(round), gradients, cancel).unwrap();
                assert_eq!(table.remove(&keys(round), cancel).unwrap(), 20_000);
            }
        });
        for offset in [0, 3] {
            let table = &table;
            scope.spawn(move || {
                for round in offset..30 {
                    let first = table.pin_keys(&keys(round), None, cancel).unwrap();
                    let second = table.pin_keys(&keys(round), None, cancel).unwrap();
                    assert!(first.row_numbers()[..] == second.row_numbers()[..]);
                    assert_eq!(first.row_numbers().iter().collect::<BTreeSet<_>>().len(), 20_000);
                }
            });
        }
    });
    assert_eq!((table.len(), table.stats().reserved_rows), (0, 0));
}

#[test]
fn tables_that_share_a_runtime_work_at_once_and_keep_their_own_rows() {
    let runtime = Runtime::new(3, Simd::from_env().unwrap()).unwrap();
    let cancel = &Cancel::default();
    let keys: Vec<_> = (0..20_000).collect();
    std::thread::scope(|scope| {
        for dim in [1, 4] {
            let config = Config { embedx_dim: dim, ..exact_config(0.0) };
            let table = Table::new(config, None, KeyPartition::ALL, &runtime).unwrap();
            let keys = &keys;
            scope.spawn(move || {
                let values = vec![dim as f32; keys.len() * (1 + dim)];
                let gradients = KeyGradients { values: &values, ..Default::default() };
                (0..5).for_each(|_| table.push(keys, gradients, cancel).unwrap());
                let mut pulled = vec![f32::NAN; keys.len() * (3 + dim)];
                table.pull(keys, &mut pulled, cancel).unwrap();
                // A vector learns from the second push on.
                let row =
                    [vec![5.0, 0.0, -5.0 * dim as f32], vec![-4.0 * dim as f32; dim]].concat();
                assert!(pulled.chunks(3 + dim).all(|pulled| pulled == row));
            });
        }
    });
}
