//! Sketches against sorted values, and curves against their definition.

use super::curves::{Curves, KNOTS, Knot};
use super::sketch::{POINTS, Point, Sketch};
use crate::error::Result;
use crate::random::{below, draw};
use crate::simd::Simd;

/// From 0 to 1.
fn uniform(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|at| below(draw(seed, at), 1 << 20) as f32 / (1 << 20) as f32).collect()
}

/// It is stored between the passes, as a model's is.
fn sketch_of(passes: impl IntoIterator<Item = Vec<f32>>) -> (Sketch, [f32; KNOTS]) {
    let (mut stored, mut knots) = ([Point::default(); POINTS], [0.0; KNOTS]);
    for values in passes {
        let (mut sketch, records) = (Sketch::load(&stored), values.len());
        sketch.add(values, records);
        sketch.update_knots(&mut knots);
        sketch.store(&mut stored);
    }
    (Sketch::load(&stored), knots)
}

#[test]
fn knots_are_quantiles_and_stay_while_the_values_do_not_drift() {
    let passes = || (0..200).map(|seed| uniform(seed, 4000));
    let (sketch, knots) = sketch_of(passes());
    assert_eq!(knots, sketch_of(passes().take(1)).1);
    for (at, knot) in knots.iter().enumerate() {
        assert!((knot - (at as f32 + 0.5) / KNOTS as f32).abs() < 0.04, "{knots:?}");
    }
    let ([low, high], [mean, variance]) = (sketch.fences(), sketch.moments());
    assert!((low + 0.85).abs() < 0.05 && (high - 1.85).abs() < 0.05, "{low} {high}");
    assert!(
        (mean - 0.5).abs() < 0.01 && (variance - 1.0 / 12.0).abs() < 0.005,
        "{mean} {variance}"
    );
}

#[test]
fn knots_and_fences_follow_a_change_however_late() {
    let shifted = |seed| uniform(seed, 2000).iter().map(|value| value + 50.0).collect();
    let passes = (0..500).map(|seed| uniform(seed, 2000)).chain((0..10).map(shifted));
    let (sketch, knots) = sketch_of(passes);
    assert!(knots[KNOTS - 2] > 50.0 && sketch.fences()[1] > 51.0, "{knots:?}");
}

#[test]
fn a_common_value_takes_one_knot_and_a_far_one_is_fenced_off() {
    let values = uniform(0, 20_000).into_iter().map(|it| if it < 0.9 { -999_999.0 } else { it });
    let (sketch, knots) = sketch_of([values.collect()]);
    assert!(knots.is_sorted_by(|one, next| one < next) && knots[1] >= 0.9, "{knots:?}");
    assert!(sketch.fences()[0] > 0.8);
    assert_eq!(sketch_of([vec![7.0; 9]]).0.fences(), [f32::MIN, f32::MAX]);
}

#[test]
fn heights_and_their_gradients_match_the_definition_on_every_simd_path() -> Result<()> {
    const RECORDS: usize = 101;
    let knots: [f32; KNOTS] = std::array::from_fn(|at| (at * at) as f32);
    let learned: Vec<_> = uniform(1, KNOTS * size_of::<Knot>() / 8);
    let learned: Vec<_> = learned.into_iter().map(f64::from).collect();
    let curves = Curves::new(&[0.0, 1.0, 10.0, 500.0], &[1], &knots, &learned)?;
    let mut values: Vec<_> = uniform(2, RECORDS).iter().map(|it| it * 1200.0 - 50.0).collect();
    values[..5].copy_from_slice(&[0.0, 9.0, 1024.0, f32::MIN, f32::MAX]);
    let share = |value: f32, at: usize| {
        let value = value.clamp(knots[0], knots[KNOTS - 1]);
        let beside = if value < knots[at] { knots[at - 1] } else { ((at + 1) * (at + 1)) as f32 };
        f64::from(1.0 - (value - knots[at]) / (beside - knots[at])).max(0.0)
    };
    let errors = uniform(3, RECORDS);
    for simd in Simd::available() {
        let mut rows: Vec<_> = values.iter().flat_map(|&value| [2.0, value]).collect();
        let positions = curves.read(&mut rows, RECORDS, simd)?;
        let mut logits = vec![0.0; RECORDS];
        curves.add_to(&mut logits, &positions);
        for ((row, &value), logit) in rows.chunks(2).zip(&values).zip(logits) {
            assert_eq!(row, [1.0, value.clamp(10.0, 500.0)]);
            let term = |at| share(value, at) * (learned[5 * at] + learned[5 * at + 1]);
            assert!((f64::from(logit) - (0..KNOTS).map(term).sum::<f64>()).abs() < 1e-5);
        }
        for (at, sum) in positions.gradient_sums(&errors).enumerate() {
            let terms =
                values.iter().zip(&errors).map(|(&it, &error)| share(it, at) * f64::from(error));
            assert!((sum - terms.sum::<f64>()).abs() < 1e-4);
        }
    }
    Ok(())
}
