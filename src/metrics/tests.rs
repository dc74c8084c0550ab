//! The metrics against their definitions, record by record and pair by pair.

use proptest::collection::vec;
use proptest::prelude::*;

use super::{ClickMetrics, CmatchRanks, Filter, Mask, Sample, UserAuc, Variables};
use crate::runtime::Cancel;

/// Predictions are multiples of one over this, so they tie often.
const LEVELS: u8 = 16;

#[derive(Clone, Copy, Debug)]
struct Record {
    prediction: f32,
    is_click: bool,
    user: u64,
}

fn records() -> impl Strategy<Value = Vec<Record>> {
    let record = (0..=LEVELS, any::<bool>(), 0..12_u64).prop_map(|(level, is_click, user)| {
        Record { prediction: f32::from(level) / f32::from(LEVELS), is_click, user }
    });
    vec(record, 0..150)
}

fn sample(records: &[Record]) -> Sample {
    Sample {
        predictions: records.iter().map(|record| record.prediction).collect(),
        labels: records.iter().map(|record| record.is_click.into()).collect(),
        users: records.iter().map(|record| record.user).collect(),
    }
}

/// NaN unless there are both labels.
fn auc_by_pairs(records: &[Record]) -> f64 {
    let mut scores = Vec::new();
    for click in records.iter().filter(|record| record.is_click) {
        for other in records.iter().filter(|record| !record.is_click) {
            scores.push(match click.prediction.total_cmp(&other.prediction) {
                std::cmp::Ordering::Less => 0.0,
                std::cmp::Ordering::Equal => 0.5,
                std::cmp::Ordering::Greater => 1.0,
            });
        }
    }
    scores.iter().sum::<f64>() / scores.len() as f64
}

/// Of a function of the prediction and the label.
fn mean(records: &[Record], value: impl Fn(f64, f64) -> f64) -> f64 {
    let values = records.iter().map(|it| value(it.prediction.into(), it.is_click.into()));
    values.sum::<f64>() / records.len() as f64
}

fn mean_log_loss(records: &[Record]) -> f64 {
    let log = |probability: f64| probability.max(f32::EPSILON.into()).ln();
    mean(records, |prediction, label| {
        -label * log(prediction) - (1.0 - label) * log(1.0 - prediction)
    })
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    let is_same = actual == expected || (actual.is_nan() && expected.is_nan());
    assert!(is_same || (actual - expected).abs() < 1e-9, "{actual} != {expected}");
}

proptest! {
    #[test]
    fn merged_click_metrics_match_their_definitions(first in records(), second in records()) {
        let [mut metrics, other] = [&first, &second].map(|records| {
            let mut metrics = ClickMetrics::new(1000).unwrap();
            records.chunks(70).for_each(|batch| metrics.add(&sample(batch)));
            metrics
        });
        metrics.merge(&other.state()).unwrap();

        let all = &[first, second].concat();
        let summary = metrics.summary();
        let actual_ctr = mean(all, |_, label| label);
        let predicted_ctr = mean(all, |prediction, _| prediction);
        assert_eq!(summary.size, all.len() as u64);
        assert_close(summary.auc, auc_by_pairs(all));
        assert_close(summary.log_loss, mean_log_loss(all));
        assert_close(summary.mae, mean(all, |prediction, label| (prediction - label).abs()));
        let squared_error = mean(all, |prediction, label| (prediction - label).powi(2));
        assert_close(summary.rmse, squared_error.sqrt());
        assert_close(summary.actual_ctr, actual_ctr);
        assert_close(summary.predicted_ctr, predicted_ctr);
        assert_close(summary.copc, actual_ctr / predicted_ctr);
    }

    #[test]
    fn merged_user_aucs_match_counted_pairs(first in records(), second in records()) {
        let [mut metric, other] = [&first, &second].map(|records| {
            let mut metric = UserAuc::default();
            metric.add(&sample(records)).unwrap();
            metric
        });
        metric.merge(&other.state()).unwrap();

        let mut all = [first, second].concat();
        all.sort_by_key(|record| record.user);
        let users = all.chunk_by(|a, b| a.user == b.user);
        let users = users.map(|records| (auc_by_pairs(records), records.len()));
        let users: Vec<_> = users.filter(|(auc, _)| !auc.is_nan()).collect();
        let summary = metric.summary(&Cancel::default()).unwrap();
        assert_eq!(summary.users, users.len() as u64);
        assert_eq!(summary.records, users.iter().map(|&(_, len)| len as u64).sum::<u64>());
        assert_close(summary.auc_sum, users.iter().map(|(auc, _)| auc).sum());
        let weighted = users.iter().map(|&(auc, len)| auc * len as f64);
        assert_close(summary.weighted_auc_sum, weighted.sum());
        assert_close(summary.log_loss, mean_log_loss(&all));
    }
}

#[test]
fn bucket_error_is_the_relative_gap_in_windows_with_enough_records() {
    let mut metrics = ClickMetrics::new(1024).unwrap();
    // 20% too many clicks; 10% too few; and too few records to judge.
    for (prediction, records, clicks) in [(0.25, 2000, 600), (0.5, 1000, 450), (0.75, 10, 0)] {
        let record = |at| Record { prediction, is_click: at < clicks, user: 0 };
        metrics.add(&sample(&(0..records).map(record).collect::<Vec<_>>()));
    }
    assert_close(metrics.summary().bucket_error, (0.2 * 2000.0 + 0.1 * 1000.0) / 3000.0);
}

#[test]
fn a_state_of_another_shape_is_refused_and_changes_nothing() {
    let mut metrics = ClickMetrics::new(4).unwrap();
    let before = metrics.state();
    for state in [&[1, 1, 1][..], &[1, 1, 1, 1, 0, 1], &[1, 1, 1, 1, 0, 1, 1, 4, 1, 1]] {
        assert!(metrics.merge(state).is_err());
    }
    assert_eq!(metrics.state(), before);
    assert!(UserAuc::default().merge(&[1, 2, 3]).is_err());
}

#[test]
fn a_filter_takes_each_positions_prediction_and_checks_only_what_it_keeps() {
    let packed = |cmatch: u64, rank: u64| cmatch << 32 | rank;
    let variables = Variables {
        predictions: &[&[0.1, 9.0, 9.0, 9.0, 0.5], &[9.0, 0.2, 9.0, 9.0, 9.0]],
        labels: &[1.0, 0.0, 7.0, 7.0, 0.0],
        cmatch_ranks: Some(&[packed(5, 1), packed(6, 2), packed(5, 2), packed(5, 1), packed(5, 1)]),
        masks: Some(&[1.0, 1.0, 1.0, 0.0, 2.0]),
        users: Some(&[10, 11, 12, 13, 14]),
    };
    let filter = |group, ignore_rank, mask| {
        Filter { positions: Some(CmatchRanks::parse(group, ignore_rank)?), mask }.sample(&variables)
    };

    let kept = filter("5_1 6_2", false, Mask::IsNotZero).unwrap();
    assert_eq!(kept.predictions, [0.1, 0.2, 0.5]);
    assert_eq!(kept.labels, [1.0, 0.0, 0.0]);
    assert_eq!(kept.users, [10, 11, 14]);
    assert_eq!(filter("5_1 6_2", false, Mask::EqualsOne).unwrap().users, [10, 11]);
    for (group, ignore_rank, message) in [
        ("5 6", true, "a label must be 0 or 1, not 7"),
        ("6_2 5_1", false, "a prediction must be from 0 to 1, not 9"),
        ("5_1 6_2 7_3", false, "there must be 1 or 3 predictions"),
        ("5_256", false, "has '5_256'"),
        ("5_1", true, "has '5_1'"),
        (" ", false, "is empty"),
    ] {
        let error = filter(group, ignore_rank, Mask::EqualsOne).map(drop).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}
