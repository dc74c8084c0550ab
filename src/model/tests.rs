//! The model against its definition in `f64`, and its gradients against finite differences.

use super::dense::DensePart;
use super::interactions::{Score, SlotMeans};
use super::{FactorizationMachine, Learning};
use crate::device::{OutputArray, PullSpec};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::input::{Format, ReadOptions, Slot};
use crate::pass::testing::TestPass;
use crate::random::{below, draw};
use crate::simd::Simd;
use crate::table::Config;

/// From -0.5 to 0.5.
fn uniform(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|at| below(draw(seed, at), 1001) as f32 / 1000.0 - 0.5).collect()
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

fn log_loss(logit: f64, label: f32) -> f64 {
    -if label == 1.0 { sigmoid(logit) } else { sigmoid(-logit) }.ln()
}

/// The central difference of `function` in one coordinate.
fn slope(function: impl Fn(&[f64]) -> f64, point: &[f64], coordinate: usize) -> f64 {
    const STEP: f64 = 1e-5;
    let moved = |step| {
        let mut point = point.to_vec();
        point[coordinate] += step;
        function(&point)
    };
    (moved(STEP) - moved(-STEP)) / (2.0 * STEP)
}

#[track_caller]
fn assert_close(actual: impl Into<f64>, expected: f64) {
    let actual = actual.into();
    assert!((actual - expected).abs() <= 1e-5 * expected.abs().max(1.0), "{actual} != {expected}");
}

/// The sparse part of one record's logit, pair by pair.
fn sparse_logit(rows: &[f64], means: &[f64], inner: &[f32], width: usize, damping: f64) -> f64 {
    let centred =
        |slot, column| damping * (rows[slot * width + column] - means[slot * width + column]);
    let mut logit = 0.0;
    for slot in 0..rows.len() / width {
        logit += damping * rows[slot * width];
        let square = (1..width).map(|at| centred(slot, at).powi(2)).sum::<f64>();
        logit += f64::from(inner.get(slot).copied().unwrap_or(0.0)) * square / 2.0;
        for other in 0..slot {
            logit += (1..width).map(|at| centred(slot, at) * centred(other, at)).sum::<f64>();
        }
    }
    logit
}

#[test]
fn predictions_and_row_gradients_match_the_definition_on_every_simd_path() {
    const SLOTS: usize = 4;
    const INNER_PAIRS: [f32; SLOTS] = [0.0, 1.0, 0.0, 0.25];
    const DAMPING: f32 = 0.75;
    const SCALE: f32 = 0.5;
    let labels = [1.0, 0.0, 0.0];
    for simd in Simd::available() {
        // No vector; less than one register; more than the widest one.
        for width in [1, 4, 20] {
            let record_len = SLOTS * width;
            let rows = uniform(1, labels.len() * record_len);
            let means = uniform(2, record_len);
            let dense_logits = uniform(3, labels.len());
            let mut gradient = rows.clone();
            let mut predictions = dense_logits.clone();
            simd.run(Score {
                pooled: &mut gradient,
                means: &means,
                inner_pairs: &INNER_PAIRS,
                width,
                logits: &mut predictions,
                labels: &labels,
                damping: DAMPING,
                gradient_scale: Some(SCALE),
            });
            for (record, rows) in widen(&rows).chunks(record_len).enumerate() {
                let logit = |rows: &[f64]| {
                    f64::from(dense_logits[record])
                        + sparse_logit(rows, &widen(&means), &INNER_PAIRS, width, DAMPING.into())
                };
                assert_close(predictions[record], sigmoid(logit(rows)));
                let loss = |rows: &[f64]| f64::from(SCALE) * log_loss(logit(rows), labels[record]);
                for at in 0..record_len {
                    assert_close(gradient[record * record_len + at], slope(loss, rows, at));
                }
            }
        }
    }
}

#[test]
fn slot_means_start_exact_and_then_forget() {
    let values = uniform(4, 256);
    let mut means = SlotMeans { values: vec![0.0], seen: 0 };
    values.iter().for_each(|&value| means.observe(&[value]));
    let mean = widen(&values).iter().sum::<f64>() / 256.0;
    assert_close(means.values[0], mean);

    (0..100).for_each(|_| means.observe(&[1.0]));
    assert_close(means.values[0], 1.0 + (mean - 1.0) * (255.0_f64 / 256.0).powi(100));
}

#[test]
fn dense_values_are_standardized_as_by_two_passes_and_outliers_are_cut_off() -> Result<()> {
    let values: Vec<_> = widen(&uniform(5, 90)).iter().map(|value| 1000.0 + 80.0 * value).collect();
    let mut dense = DensePart::default();
    dense.check_width(1)?;
    values.chunks(40).for_each(|chunk| dense.observe(chunk, chunk.len(), chunk.len()));

    let mean = values.iter().sum::<f64>() / 90.0;
    let deviation = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / 90.0).sqrt();
    let mut standardized = [980.0, 1030.0, 1e30, -1e30];
    dense.logits(&mut standardized, 4);
    let expected = [(980.0 - mean) / deviation, (1030.0 - mean) / deviation, 5.0, -5.0];
    standardized.into_iter().zip(expected).for_each(|(got, wanted)| assert_close(got, wanted));
    assert!(dense.check_width(2).is_err());
    Ok(())
}

#[test]
fn dense_gradients_match_finite_differences() -> Result<()> {
    // The bias and two weights. Both features have mean 0 and variance 1 already.
    let point = [0.25, -0.75, 1.5];
    let features = [0.0, 1.0, point[1], 0.0, 0.0, 1.0, point[2], 0.0];
    let dense = DensePart::from_state([point[0], 1.0, 1.0], &features, Vec::new())?;
    let labels = [1.0, 0.0, 0.0, 1.0];
    let weights = [1.0, 2.0, 0.0, 0.5];
    let values = uniform(6, 2 * labels.len());
    let loss = |point: &[f64]| {
        let of_record = |(record, values): (usize, &[f64])| {
            let logit = point[0] + point[1] * values[0] + point[2] * values[1];
            f64::from(weights[record]) * log_loss(logit, labels[record])
        };
        widen(&values).chunks(2).enumerate().map(of_record).sum()
    };

    let logits = dense.logits(&mut values.clone(), labels.len());
    let predictions: Vec<_> = logits.iter().map(|&logit| sigmoid(logit.into()) as f32).collect();
    let errors: Vec<_> = (0..4).map(|at| (predictions[at] - labels[at]) * weights[at]).collect();
    let sums = dense.gradient_sums(&values, &predictions, &errors, &weights);
    let curvature = slope(|point| slope(loss, point, 0), &point, 0);
    let expected =
        [slope(loss, &point, 0), curvature, slope(loss, &point, 1), slope(loss, &point, 2)];
    assert_eq!(sums.len(), expected.len());
    sums.into_iter().zip(expected).for_each(|(got, wanted)| assert_close(got, wanted));
    Ok(())
}

#[test]
fn the_bias_starts_at_the_smoothed_weighted_click_rate() -> Result<()> {
    let mut dense = DensePart::default();
    dense.start_from(&[1.0, 0.0, 0.0], &[2.0, 3.0, 4.0], &Ranks::default())?;
    assert_close(sigmoid(dense.parameters().0), 2.5 / 10.0);
    Ok(())
}

/// Records with a label and two keys.
fn open_pass(records: impl Iterator<Item = [u64; 3]>, config: Config) -> Result<TestPass> {
    let text: String = records.map(|[label, a, b]| format!("1 {label} 1 {a} 1 {b}\n")).collect();
    let slots = vec![Slot::dense_floats("label", 1), Slot::keys("a"), Slot::keys("b")];
    TestPass::open(&text, ReadOptions::new(Format::MultiSlot, slots), config)
}

#[test]
fn a_restored_model_scores_its_rows_as_defined_and_has_learned_an_interaction() -> Result<()> {
    const WIDTH: usize = 1 + 4;
    // The label is the exclusive or of the two slots, which no linear model can learn.
    let records = (0..64).map(|at| [(at ^ at >> 1) & 1, 1 + (at & 1), 3 + (at >> 1 & 1)]);
    let pass = open_pass(records, Config { initial_range: 0.1, ..Config::new(WIDTH - 1, 0) })?;
    let batches = pass.batches(4)?;
    let mut trained = FactorizationMachine::new("label".into());
    for batch in batches.iter().cycle().take(4000) {
        trained.step(&pass.wrapper, batch, Learning::Everything)?;
    }
    let mut model = FactorizationMachine::new("label".into());
    model.restore(trained.state())?;

    let scored = model.step(&pass.wrapper, &batches[0], Learning::Nothing)?;
    let mut rows = [0.0; 4 * 2 * WIDTH];
    let spec = PullSpec { has_counts: false, ..PullSpec::ALL };
    pass.wrapper.pull(&batches[0], spec, OutputArray::Host(&mut rows))?;
    let (bias, _) = trained.dense_parameters();
    let means = widen(&trained.state().means);
    assert_eq!(scored.labels, [0.0, 1.0, 1.0, 0.0]);
    for (record, rows) in widen(&rows).chunks(2 * WIDTH).enumerate() {
        let prediction = scored.predictions[record];
        assert_close(prediction, sigmoid(bias + sparse_logit(rows, &means, &[], WIDTH, 1.0)));
        assert!((prediction - scored.labels[record]).abs() < 0.2, "{:?}", scored.predictions);
    }
    Ok(())
}

#[test]
fn a_bad_label_is_reported_with_its_line() -> Result<()> {
    let records = [[0, 1, 2], [1, 1, 3], [0, 4, 2], [2, 4, 3]];
    let pass = open_pass(records.into_iter(), Config::new(2, 0))?;
    let batches = pass.batches(2)?;
    let mut model = FactorizationMachine::new("label".into());
    model.step(&pass.wrapper, &batches[0], Learning::Everything)?;

    let in_step = model.step(&pass.wrapper, &batches[1], Learning::Everything).map(drop);
    for outcome in [in_step, model.check_pass(&batches[0], true)] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains("line 4") && message.contains("0 or 1, not 2"), "{message}");
    }
    assert_eq!(batches[1].take_blame().and_then(|blame| blame.record), Some(1));
    Ok(())
}
