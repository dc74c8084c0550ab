//! A summary of a dense column's values so far, and the fences and knots that follow from it.
//!
//! All of it goes by the values' order and by ratios of their differences, so a column's units and
//! offset do not matter.

use bytemuck::{Pod, Zeroable};

use super::curves::KNOTS;

/// The most values that a sketch has. Its unused points have no weight.
pub const POINTS: usize = 128;
/// The difference of two values up to this is finite.
pub const LARGEST_VALUE: f32 = 1e37;

/// The past weighs at most this many times the latest pass, or else this many records. A pass that
/// weighed less than a point could not move any, however far the values had drifted.
const REMEMBERED: (f64, f64) = (63.0, 65536.0);
/// The share of the records at each end that have no say in where the fences are.
const TAIL: f64 = 0.05;
/// The commonest value is a sentinel if there are this many others, and they span this many times
/// less without it.
const SENTINEL: (usize, f64) = (8, 30.0);
/// Knots are replaced once their fullest gap holds this many times what that of new ones would.
const STALENESS: f64 = 2.0;

/// A value that has occurred, and the number of records that it stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Point {
    pub value: f32,
    pub weight: f32,
}

/// Its values rise strictly.
pub struct Sketch(Vec<Point>);

impl Sketch {
    pub fn load(stored: &[Point]) -> Self {
        Self(stored.iter().copied().filter(|point| point.weight > 0.0).collect())
    }

    pub fn store(&self, stored: &mut [Point]) {
        stored.fill(Point::default());
        stored.iter_mut().zip(&self.0).for_each(|(to, from)| *to = *from);
    }

    /// Takes in a sample of a pass that has that many records.
    pub fn add(&mut self, mut sample: Vec<f32>, records: usize) {
        sample.retain(|value| !value.is_nan());
        // Adding 0 turns -0 into 0.
        sample.iter_mut().for_each(|it| *it = it.clamp(-LARGEST_VALUE, LARGEST_VALUE) + 0.0);
        sample.sort_unstable_by(f32::total_cmp);
        let most = (REMEMBERED.0 * records as f64).max(REMEMBERED.1);
        let kept = (most / total(&self.0)).min(1.0) as f32;
        self.0.iter_mut().for_each(|point| point.weight *= kept);
        let each = records as f32 / sample.len() as f32;
        let point = |same: &[f32]| Point { value: same[0], weight: each * same.len() as f32 };
        self.0.extend(sample.chunk_by(f32::eq).map(point));
        self.0.sort_by(|one, other| one.value.total_cmp(&other.value));
        let same = self.0.chunk_by(|one, other| one.value == other.value);
        self.0 = thin(&same.map(merge).collect::<Vec<_>>(), POINTS);
    }

    /// What a value is cut off at before it is standardized: the span of the usual values, and as
    /// much again on each side. For a normal distribution that is five deviations.
    pub fn fences(&self) -> [f32; 2] {
        let Some([low, high]) = self.usual_span() else { return [f32::MIN, f32::MAX] };
        [low - (high - low), high + (high - low)].map(|fence| fence as f32)
    }

    /// The mean and variance within the fences.
    pub fn moments(&self) -> [f64; 2] {
        let [low, high] = self.fences();
        let mean_of = |term: &dyn Fn(f64) -> f64| {
            let weighed =
                |it: &Point| f64::from(it.weight) * term(it.value.max(low).min(high).into());
            self.0.iter().map(weighed).sum::<f64>() / total(&self.0).max(f64::MIN_POSITIVE)
        };
        let mean = mean_of(&|value| value);
        [mean, mean_of(&|value| (value - mean).powi(2))]
    }

    /// Replaces the knots if they no longer suit the values. The last is repeated as needed.
    pub fn update_knots(&self, knots: &mut [f32; KNOTS]) {
        let chosen = thin(&self.0, KNOTS);
        let Some(last) = chosen.last() else { return };
        let fresh = std::array::from_fn(|at| chosen.get(at).unwrap_or(last).value);
        if self.fullest_gap(knots) > STALENESS * self.fullest_gap(&fresh) {
            *knots = fresh;
        }
    }

    /// The most weight that lies between two knots, or beyond an end.
    fn fullest_gap(&self, knots: &[f32; KNOTS]) -> f64 {
        let mut gaps = [0.0; KNOTS + 1];
        for point in &self.0 {
            if let Err(gap) = knots.binary_search_by(|knot| knot.total_cmp(&point.value)) {
                gaps[gap] += f64::from(point.weight);
            }
        }
        gaps.into_iter().fold(0.0, f64::max)
    }

    /// `None` if the column has been constant.
    fn usual_span(&self) -> Option<[f64; 2]> {
        let commonest = self.0.iter().max_by(|one, other| one.weight.total_cmp(&other.weight))?;
        let others: Vec<_> = self.0.iter().copied().filter(|point| point != commonest).collect();
        let (mut all, rest) = (without_tails(&self.0)?, without_tails(&others)?);
        if all[0] == all[1] {
            // Nearly all records have one value, such as 0.
            all = [all[0].min(rest[0]), all[1].max(rest[1])];
        }
        let (with, without) = (all[1] - all[0], rest[1] - rest[0]);
        let is_sentinel =
            others.len() >= SENTINEL.0 && without > 0.0 && with > SENTINEL.1 * without;
        Some(if is_sentinel { rest } else { all }).filter(|[low, high]| low < high)
    }
}

fn total(points: &[Point]) -> f64 {
    points.iter().map(|point| f64::from(point.weight)).sum()
}

/// The least and greatest value that remain.
fn without_tails(points: &[Point]) -> Option<[f64; 2]> {
    let tail = TAIL * total(points);
    let first_beyond = |points: &mut dyn Iterator<Item = &Point>| {
        let mut passed = 0.0;
        let mut beyond = points.skip_while(|point| {
            passed += f64::from(point.weight);
            passed <= tail
        });
        beyond.next().map(|point| f64::from(point.value))
    };
    Some([first_beyond(&mut points.iter())?, first_beyond(&mut points.iter().rev())?])
}

/// Neighbours as one point, at the heaviest. Of equals, that is the nearest to the middle.
fn merge(points: &[Point]) -> Point {
    let mut best = points[points.len() / 2];
    for (at, point) in points.iter().enumerate() {
        let is_nearer = at < points.len() / 2 && best.value < point.value;
        if point.weight > best.weight || (point.weight == best.weight && is_nearer) {
            best = *point;
        }
    }
    Point { value: best.value, weight: total(points) as f32 }
}

/// At most `count` points, as quantiles. A common value takes only one of them, so that a column of
/// mostly zeros leaves the others for its rare values.
fn thin(points: &[Point], count: usize) -> Vec<Point> {
    if points.len() <= count {
        return points.to_vec();
    }
    let mut weights: Vec<_> = points.iter().map(|point| point.weight).collect();
    weights.select_nth_unstable_by(count, |one, other| other.total_cmp(one));
    let (heaviest, light) = weights.split_at_mut(count);
    heaviest.sort_unstable_by(f32::total_cmp);
    // Finds the share of one new point, if no old one counts for more than that.
    let mut share: f64 = light.iter().copied().map(f64::from).sum();
    let mut sharers = 0.0;
    for weight in heaviest.iter().copied().map(f64::from) {
        if weight * sharers > share {
            break;
        }
        (share, sharers) = (share + weight, sharers + 1.0);
    }
    let share = share / sharers;
    let mut thinned = Vec::with_capacity(count);
    let (mut start, mut group, mut passed) = (0, 0, 0.0);
    for (at, point) in points.iter().enumerate() {
        let size = (f64::from(point.weight) / share).min(1.0);
        let own = ((passed + size / 2.0) as usize).min(count - 1);
        if own > group && at > start {
            thinned.push(merge(&points[start..at]));
            start = at;
        }
        (group, passed) = (own, passed + size);
    }
    thinned.push(merge(&points[start..]));
    thinned
}
