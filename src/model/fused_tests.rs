//! The fused step against the one with a pull and a push.

use super::{FactorizationMachine, Learning, SAMPLED_RECORDS};
use crate::error::Result;
use crate::input::{DataType, Format, ReadOptions, Slot};
use crate::optimizer::{Optimizer, Rule};
use crate::pass::SlotMemory;
use crate::pass::testing::TestPass;
use crate::random::{below, draw};
use crate::table::{Config, Dtype};

const BATCH: usize = SAMPLED_RECORDS + 45;
const BATCHES: usize = 3;
const STEPS: usize = 2 * BATCHES;

/// Records with a label, a weight and three slots: of one key, of a few, and of weighted ones. The
/// record `sharing` has the first slot's most frequent key in the second too.
fn records(sharing: Option<usize>, largest_weight: f32) -> String {
    let line = |record: usize| {
        let mut draws = (0..).map(|at| draw(record as u64, at));
        let mut number = |limit| below(draws.next().unwrap(), limit);
        let (label, weight) = (number(2), number(4) as f32 / 2.0);
        let mut line = format!("1 {label} 1 {weight} 1 {}", 1 + number(40).pow(2) / 40);
        if sharing == Some(record) {
            line += " 1 1";
        } else {
            // The key 0 is padding, so some bags are empty.
            let count = 1 + number(2);
            line += &format!(" {count}");
            (0..count).for_each(|_| line += &format!(" {}", number(9) * 1000));
        }
        let weights = [0; 2].map(|_| (1 + number(8)) as f32 / 8.0 * largest_weight);
        let keys = [0; 2].map(|_| 100 + number(500));
        line + &format!(" 2 {} {} 2 {} {}\n", weights[0], weights[1], keys[0], keys[1])
    };
    (0..BATCH * BATCHES).map(line).collect()
}

#[derive(Debug, PartialEq)]
struct Outcome {
    predictions: Vec<Vec<u32>>,
    skipped: usize,
    fingerprint: u128,
}

/// Also returns which steps were fused.
fn train(text: &str, config: Config, slots: SlotMemory) -> Result<(Outcome, Vec<bool>)> {
    let mut options = ReadOptions::new(
        Format::MultiSlot,
        vec![
            Slot::dense_floats("label", 1),
            Slot::dense_floats("weight", 1),
            Slot::keys("single"),
            Slot::keys("list"),
            Slot { dtype: DataType::Float32, ..Slot::keys("values") },
            Slot { weight: Some("values".into()), ..Slot::keys("weighted") },
        ],
    );
    options.schema.record_weight = Some("weight".into());
    let pass = TestPass::open(text, options, config)?;
    let mut model = FactorizationMachine::new("label".into());
    (model.slots, model.inner_pairs) = (slots, vec![0.0, 1.0, 0.25]);
    let (mut predictions, mut skipped, mut are_fused) = (Vec::new(), 0, Vec::new());
    // In the second sweep, shows and clicks no longer count.
    for batch in pass.batches(BATCH)?.into_iter().chain(pass.batches(BATCH)?) {
        let scored = model.step(&pass.wrapper, &batch, Learning::Everything)?;
        predictions.push(scored.predictions.iter().map(|it| it.to_bits()).collect());
        skipped += usize::from(scored.is_skipped);
        are_fused.push(model.pooled.len() < BATCH * model.means.values.len());
    }
    let fingerprint = pass.fingerprint()?;
    Ok((Outcome { predictions, skipped, fingerprint }, are_fused))
}

/// Returns the result of both ways, and which steps could be fused.
fn compare(text: &str, config: Config) -> Result<(Outcome, Vec<bool>)> {
    let (expected, are_fused) = train(text, config, SlotMemory::paused_for_good())?;
    assert_eq!(are_fused, [false; STEPS]);
    let (found, are_fused) = train(text, config, SlotMemory::default())?;
    assert!(found == expected, "{config:?}");
    Ok((found, are_fused))
}

#[test]
fn a_fused_step_has_the_bits_of_a_pull_and_a_push() -> Result<()> {
    let text = records(None, 1.0);
    let ftrl =
        Optimizer { rule: Rule::Ftrl { beta: 1.0, l1: 0.01, l2: 0.1 }, ..Default::default() };
    // No vector; less than one register; the usual width; the widest that is fused.
    for dim in [0, 3, 8, 16] {
        let plain = Config { initial_range: 0.1, ..Config::new(dim, 0) };
        let late_vectors = Config { optimizer: ftrl, embedx_threshold: 2.0, ..plain };
        for config in [plain, late_vectors, Config { dtype: Dtype::Float16, ..plain }] {
            assert_eq!(compare(&text, config)?.1, [true; STEPS]);
        }
    }
    Ok(())
}

#[test]
fn a_row_that_is_in_two_slots_ends_the_fusing() -> Result<()> {
    // In the first batch the row is new, and in the third it is marked with its slot.
    for (batch, expected) in [(0, [false; STEPS]), (2, [true, true, false, false, false, false])] {
        let text = records(Some(batch * BATCH + 7), 1.0);
        assert_eq!(compare(&text, Config::new(8, 0))?.1, expected);
    }
    Ok(())
}

#[test]
fn gradients_beyond_the_bound_are_left_to_the_push() -> Result<()> {
    let config = Config { skip_bad_gradients: true, ..Config::new(8, 0) };
    let (outcome, are_fused) = compare(&records(None, 1e30), config)?;
    assert_eq!((outcome.skipped, are_fused), (STEPS, vec![false; STEPS]));
    Ok(())
}
