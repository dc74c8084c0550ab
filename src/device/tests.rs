//! The CPU device, driven from plain arrays with no reader or dataset, against naive sums by key.

use std::sync::Arc;

use super::{
    BatchCache, InputArray, Jagged, Lookup, OutputArray, PullSpec, Push, Refusal, SlotWeights,
    SparseFeatures, SumFormat, cpu,
};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::optimizer::{Optimizer, Rule};
use crate::random::{below, draw};
use crate::runtime::{Cancel, Runtime};
use crate::simd::Simd;
use crate::table::{Config, KeyGradients, KeyPartition, NO_SLOT, RowNumbers, Step, Table};

const DIM: usize = 5;
/// Show, click, embed_w and the vector.
const COLUMNS: usize = 3 + DIM;
const KEYS: usize = 50;
const RECORDS: usize = 1500;
const SLOT_IDS: [u32; 3] = [30, 10, 20];
const SLOTS: usize = SLOT_IDS.len();
const LEARNING_RATE: f32 = 0.5;
const SCALE: f32 = 2.0;
const STEP: Step = Step { scale: SCALE, count: true, learn: true, number: 0, has_admission: false };

/// Multiples of 1/4 from -1 to 1, so that sums are exact in any order.
fn quarters(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|at| below(draw(seed, at), 9) as f32 / 4.0 - 1.0).collect()
}

fn table() -> Result<Arc<Table>> {
    let optimizer =
        Optimizer { rule: Rule::Sgd, learning_rate: LEARNING_RATE, weight_bounds: (-1e6, 1e6) };
    let config = Config {
        optimizer,
        embedx_optimizer: optimizer,
        initial_range: 0.0,
        ..Config::new(DIM, 0)
    };
    let table = Table::new(config, None, KeyPartition::ALL, &Runtime::new(2, Simd::from_env()?)?)?;
    // The first push creates the vectors, and the second makes them differ.
    let keys: Vec<_> = (0..KEYS as u64).collect();
    for seed in 0..2 {
        let values = &quarters(seed, KEYS * (1 + DIM));
        table.push(&keys, KeyGradients { values, ..Default::default() }, &Cancel::default())?;
    }
    Ok(table)
}

/// The row of each key, read by key and not through a device.
fn rows_by_key(table: &Table) -> Result<Vec<f32>> {
    let mut rows = vec![0.0; KEYS * COLUMNS];
    table.pull(&(0..KEYS as u64).collect::<Vec<_>>(), &mut rows, &Cancel::default())?;
    Ok(rows)
}

/// The arguments of torch's `EmbeddingBag`, with a bag for each slot of each record.
struct Tensors {
    ids: Vec<u64>,
    offsets: Vec<u32>,
    is_ragged: bool,
    weights: Vec<f32>,
    weighted_slots: Vec<SlotWeights>,
}

/// One key in a pull, and the output row that it is added to.
struct Occurrence {
    key: usize,
    weight: f32,
    output_row: usize,
    /// Within the batch.
    record: usize,
    slot: usize,
}

impl Tensors {
    fn new(is_ragged: bool, weighted: &[usize]) -> Self {
        let mut offsets = vec![0];
        for bag in 0..RECORDS * SLOTS {
            let len = if is_ragged { below(draw(2, bag as u64), 4) } else { 1 };
            offsets.push(offsets[bag] + len as u32);
        }
        let len = offsets[RECORDS * SLOTS] as usize;
        Self {
            ids: (0..len as u64).map(|at| below(draw(3, at), KEYS) as u64).collect(),
            offsets,
            is_ragged,
            weights: quarters(4, len),
            weighted_slots: weighted
                .iter()
                .map(|&slot| SlotWeights { slot, column: slot })
                .collect(),
        }
    }

    fn features<'a>(&'a self, rows: &'a [u32], pin: Option<&'a RowNumbers>) -> SparseFeatures<'a> {
        let offsets = self.is_ragged.then_some(&*self.offsets);
        SparseFeatures {
            record_count: RECORDS,
            rows: Jagged { values: rows, width: SLOTS, offsets, wraps: &[] },
            pin,
            slot_ids: &SLOT_IDS,
            is_counted: &[true; SLOTS],
            weights: Jagged { values: &self.weights, width: SLOTS, offsets, wraps: &[] },
            weighted_slots: &self.weighted_slots,
            admission: None,
        }
    }

    /// Also returns the number of output rows.
    fn occurrences(&self, records: &[u32], spec: PullSpec<'_>) -> (Vec<Occurrence>, usize) {
        let slots = spec.slots.unwrap_or(&[0, 1, 2]);
        let mut all = Vec::new();
        for (position, slot) in slots.iter().map(|&slot| slot as usize).enumerate() {
            let is_weighted =
                spec.is_pooled && self.weighted_slots.iter().any(|it| it.slot == slot);
            for (record, &index) in records.iter().enumerate() {
                let bag = index as usize * SLOTS + slot;
                for at in self.offsets[bag] as usize..self.offsets[bag + 1] as usize {
                    let pooled_row = record * slots.len() + position;
                    all.push(Occurrence {
                        key: self.ids[at] as usize,
                        weight: if is_weighted { self.weights[at] } else { 1.0 },
                        output_row: if spec.is_pooled { pooled_row } else { all.len() },
                        record,
                        slot,
                    });
                }
            }
        }
        let rows = if spec.is_pooled { records.len() * slots.len() } else { all.len() };
        (all, rows)
    }
}

/// One pull, and what naive loops make of it.
struct Case<'a> {
    tensors: &'a Tensors,
    records: RecordIndices<'a>,
    spec: PullSpec<'a>,
    occurrences: Vec<Occurrence>,
    columns: usize,
    gradient: Vec<f32>,
    clicks: Vec<f32>,
}

impl Case<'_> {
    fn pooled(&self, rows: &[f32]) -> Vec<f32> {
        let mut out = vec![0.0; self.gradient.len()];
        for it in &self.occurrences {
            for column in 0..self.columns {
                let value = rows[(it.key + 1) * COLUMNS - self.columns + column];
                out[it.output_row * self.columns + column] += it.weight * value;
            }
        }
        out
    }

    /// For each key: its shows, its clicks and its scaled gradient.
    fn sums(&self) -> Vec<[f32; COLUMNS]> {
        let mut sums = vec![[0.0; COLUMNS]; KEYS];
        for it in &self.occurrences {
            sums[it.key][0] += 1.0;
            sums[it.key][1] += self.clicks[it.record];
            let gradient = &self.gradient[(it.output_row + 1) * self.columns - (1 + DIM)..];
            for (sum, value) in sums[it.key][2..].iter_mut().zip(gradient) {
                *sum += SCALE * it.weight * value;
            }
        }
        sums
    }

    fn push<'a>(&'a self, lookup: Lookup<'a>, gradient: &'a [f32]) -> Push<'a> {
        Push {
            lookup,
            gradient: InputArray::Host(gradient),
            shows: None,
            clicks: Some(InputArray::Host(&self.clicks)),
            is_repeat: &[false; SLOTS][..lookup.slot_count()],
            to_count: None,
            admits: None,
        }
    }
}

fn for_each_case(check: impl Fn(&Case<'_>) -> Result<()>) -> Result<()> {
    let consecutive: Vec<_> = (7..RECORDS as u32 - 2).collect();
    let shuffled: Vec<_> = (0..1000).map(|at| below(draw(5, at), RECORDS) as u32).collect();
    let batches = [
        (RecordIndices::Range { start: 7, end: RECORDS - 2 }, &consecutive),
        (RecordIndices::Listed(&shuffled), &shuffled),
    ];
    let specs = [
        PullSpec::ALL,
        PullSpec { slots: Some(&[2, 1]), has_counts: false, ..PullSpec::ALL },
        PullSpec { slots: Some(&[1, 0]), is_pooled: false, ..PullSpec::ALL },
    ];
    for is_ragged in [false, true] {
        for weighted in [&[][..], &[1], &[0, 1, 2]] {
            let tensors = &Tensors::new(is_ragged, weighted);
            for (records, listed) in batches {
                for spec in specs {
                    let (occurrences, rows) = tensors.occurrences(listed, spec);
                    let columns = if spec.has_counts { COLUMNS } else { COLUMNS - 2 };
                    let gradient = quarters(6, rows * columns);
                    let clicks = listed.iter().map(|&record| f32::from(record % 3 == 0)).collect();
                    check(&Case {
                        tensors,
                        records,
                        spec,
                        occurrences,
                        columns,
                        gradient,
                        clicks,
                    })?;
                }
            }
        }
    }
    Ok(())
}

/// Pulls, and pushes `gradient`. Returns what was pulled, and the refusal if there was one.
fn step(
    table: &Arc<Table>,
    case: &Case<'_>,
    gradient: &[f32],
) -> Result<(Vec<f32>, Option<Refusal>)> {
    let cancel = &Cancel::default();
    let pinned = table.pin_keys(&case.tensors.ids, None, cancel)?;
    let features = case.tensors.features(pinned.row_numbers(), Some(pinned.row_numbers()));
    let cache = BatchCache::default();
    let lookup = Lookup::new(features, case.records, case.spec, &cache)?;
    let mut pulled = vec![f32::NAN; lookup.output_rows() * case.columns];
    assert_eq!(lookup.key_count(), case.occurrences.len());

    let mut rows = pinned.open_pass()?.unwrap();
    let mut device = cpu();
    device.begin_pass(&rows, features, cancel)?;
    device.pull(&rows, lookup, OutputArray::Host(&mut pulled))?;
    let step = STEP;
    let refusal = device.push(&mut rows, &[case.push(lookup, gradient)], step)?;
    device.end_pass(&mut rows)?;
    Ok((pulled, refusal))
}

#[test]
fn a_pull_and_a_push_equal_naive_sums() -> Result<()> {
    for_each_case(|case| {
        let table = table()?;
        let mut expected = rows_by_key(&table)?;
        let (pulled, refusal) = step(&table, case, &case.gradient)?;
        assert!(refusal.is_none());
        assert_eq!(pulled, case.pooled(&expected));

        for (row, sum) in expected.chunks_mut(COLUMNS).zip(case.sums()) {
            (0..2).for_each(|count| row[count] += sum[count]);
            (2..COLUMNS).for_each(|weight| row[weight] -= LEARNING_RATE * sum[weight]);
        }
        assert_eq!(rows_by_key(&table)?, expected);
        Ok(())
    })
}

#[test]
fn a_gradient_that_is_not_finite_is_located_and_changes_no_row() -> Result<()> {
    let table = table()?;
    let before = rows_by_key(&table)?;
    for_each_case(|case| {
        let bad_row = case.occurrences[case.occurrences.len() / 2].output_row;
        let mut gradient = case.gradient.clone();
        gradient[(bad_row + 1) * case.columns - 1] = f32::NAN;
        let (_, refusal) = step(&table, case, &gradient)?;
        assert!(matches!(refusal, Some(Refusal::Gradient { push: 0, row, .. }) if row == bad_row));
        assert_eq!(rows_by_key(&table)?, before);
        Ok(())
    })
}

#[test]
fn the_reducer_pools_fetched_rows_and_sums_by_key() -> Result<()> {
    let table = table()?;
    let device = cpu();
    let fetched = quarters(7, KEYS * COLUMNS);
    for_each_case(|case| {
        let numbers: Vec<_> = case.tensors.ids.iter().map(|&id| id as u32).collect();
        let cache = BatchCache::default();
        let lookup =
            Lookup::new(case.tensors.features(&numbers, None), case.records, case.spec, &cache)?;
        let mut pooled = vec![f32::NAN; case.gradient.len()];
        device.reducer().pool(&table, &fetched, lookup, OutputArray::Host(&mut pooled))?;
        assert_eq!(pooled, case.pooled(&fetched));

        // There is room for one more key, which no record has.
        const WORDS: usize = 3 + 1 + DIM;
        let mut sums = vec![0; (KEYS + 1) * WORDS];
        let pushes = [case.push(lookup, &case.gradient)];
        let format = SumFormat::new(&table, &lookup.features);
        device.reducer().sum_by_key(&table, &pushes, SCALE, format, &mut sums)?;
        for (key, (sum, expected)) in sums.chunks(WORDS).zip(case.sums()).enumerate() {
            let of_key = case.occurrences.iter().filter(|it| it.key == key);
            assert_eq!(Some(sum[0]), of_key.map(|it| SLOT_IDS[it.slot]).min());
            assert_eq!(bytemuck::cast_slice::<_, f32>(&sum[1..]), expected);
        }
        assert_eq!(sums[KEYS * WORDS], NO_SLOT);
        Ok(())
    })
}

#[test]
fn a_slot_that_does_not_exist_is_refused() {
    let tensors = Tensors::new(false, &[]);
    let spec = PullSpec { slots: Some(&[0, 3]), ..PullSpec::ALL };
    let features = tensors.features(&[0; RECORDS * SLOTS], None);
    let cache = BatchCache::default();
    let outcome = Lookup::new(features, RecordIndices::Listed(&[0]), spec, &cache).map(drop);
    assert!(outcome.unwrap_err().to_string().contains("only 3 embedded slots"));
}

#[test]
fn row_numbers_that_the_open_pass_has_not_pinned_are_refused() -> Result<()> {
    let cancel = &Cancel::default();
    let [table, other_table] = [table()?, table()?];
    let before = rows_by_key(&table)?;
    let tensors = Tensors::new(false, &[]);
    let pinned = table.pin_keys(&tensors.ids, None, cancel)?;
    let own = &**pinned.row_numbers();
    let released = Arc::clone(table.pin_keys(&tensors.ids, None, cancel)?.row_numbers());
    let foreign = other_table.pin_keys(&tensors.ids, None, cancel)?;
    let invented = vec![u32::MAX - 1; own.len()];
    let records = RecordIndices::Listed(&[3]);

    let mut rows = pinned.open_pass()?.unwrap();
    assert!(rows.switch_to(foreign.clone()).is_err());
    let mut device = cpu();
    let mut check_refused = |features, cache: &BatchCache| -> Result<()> {
        let lookup = Lookup::new(features, records, PullSpec::ALL, cache)?;
        let mut values = [0.25; SLOTS * COLUMNS];
        let pulled = device.pull(&rows, lookup, OutputArray::Host(&mut values));
        let push = Push {
            lookup,
            gradient: InputArray::Host(&values),
            shows: None,
            clicks: None,
            is_repeat: &[false; SLOTS],
            to_count: None,
            admits: None,
        };
        let pushed = device.push(&mut rows, &[push], STEP);
        for outcome in [pulled, pushed.map(drop)] {
            assert!(outcome.unwrap_err().to_string().contains("has pinned"));
        }
        Ok(())
    };
    for features in [
        tensors.features(&invented, None),
        tensors.features(&invented, Some(own)),
        tensors.features(&released, Some(&released)),
        tensors.features(foreign.row_numbers(), Some(foreign.row_numbers())),
    ] {
        let cache = BatchCache::default();
        check_refused(features, &cache)?;
        // The right features do not make up for a cache that was filled from others.
        check_refused(tensors.features(own, Some(own)), &cache)?;
    }
    let cache = BatchCache::default();
    let features = tensors.features(own, Some(own));
    Lookup::new(features, records, PullSpec::ALL, &cache)?.renumber(|rows| rows.fill(u32::MAX - 1));
    check_refused(features, &cache)?;

    drop(rows);
    assert_eq!(rows_by_key(&table)?, before);
    Ok(())
}
