//! The update rules. `docs/reference/embedding-table.md` gives their formulas.

use std::ops::Range;

use crate::error::{Result, require};
use crate::simd::Lanes;

/// How many floats of state a rule keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateShape {
    pub shared: usize,
    pub per_weight: usize,
}

impl StateShape {
    pub const ADAGRAD: Self = Self { shared: 1, per_weight: 0 };
    pub const FTRL: Self = Self { shared: 0, per_weight: 2 };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments {
    pub beta1: f32,
    pub beta2: f32,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    AdaGrad { initial_g2sum: f32, show_scale: bool },
    StdAdaGrad { initial_g2sum: f32, show_scale: bool },
    RowWiseAdaGrad { epsilon: f32 },
    Adam(Moments),
    SharedAdam(Moments),
    Sgd,
    Ftrl { beta: f32, l1: f32, l2: f32 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer {
    pub rule: Rule,
    pub learning_rate: f32,
    pub weight_bounds: (f32, f32),
}

impl Default for Optimizer {
    fn default() -> Self {
        Self {
            rule: Rule::AdaGrad { initial_g2sum: 3.0, show_scale: true },
            learning_rate: 0.05,
            weight_bounds: (-10.0, 10.0),
        }
    }
}

/// What to multiply a summed gradient by.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    pub total: f32,
    /// `total` over the step's shows, for rules with `show_scale`.
    pub per_show: f32,
}

/// Weights that are updated together, with their optimizer state.
pub struct Weights<'a> {
    pub values: &'a mut [f32],
    pub shared: &'a mut [f32],
    /// One run as long as `values` for each kind of per-weight state.
    pub per_weight: &'a mut [f32],
}

impl Optimizer {
    /// Refuses settings that could turn a finite gradient into a NaN.
    pub fn validate(&self) -> Result<()> {
        let in_range = |name: &str, value: f32, least: f32| {
            require!(
                (least..=1e12).contains(&value),
                "{name} must be from {least:?} to 1e12, not {value:?}"
            );
            Ok(())
        };
        in_range("learning_rate", self.learning_rate, 0.0)?;
        let (low, high) = self.weight_bounds;
        require!(
            low <= high && low < f32::INFINITY && high > f32::NEG_INFINITY,
            "weight_bounds must be (low, high) with low <= high, not ({low}, {high})"
        );
        match self.rule {
            Rule::AdaGrad { initial_g2sum, .. } | Rule::StdAdaGrad { initial_g2sum, .. } => {
                in_range("initial_g2sum", initial_g2sum, 1e-20)
            }
            Rule::Adam(moments) | Rule::SharedAdam(moments) => {
                for (name, beta) in [("beta1", moments.beta1), ("beta2", moments.beta2)] {
                    require!(
                        (0.0..1.0).contains(&beta),
                        "{name} must be at least 0 and below 1, not {beta}"
                    );
                }
                in_range("epsilon", moments.epsilon, 1e-20)
            }
            Rule::RowWiseAdaGrad { epsilon } => in_range("epsilon", epsilon, 1e-20),
            Rule::Sgd => Ok(()),
            Rule::Ftrl { beta, l1, l2 } => {
                in_range("Ftrl's learning_rate", self.learning_rate, 1e-12)?;
                in_range("beta", beta, 0.0)?;
                in_range("l1", l1, 0.0)?;
                in_range("l2", l2, 0.0)
            }
        }
    }

    pub fn state_shape(&self) -> StateShape {
        let (shared, per_weight) = match self.rule {
            Rule::AdaGrad { .. } | Rule::RowWiseAdaGrad { .. } => (1, 0),
            Rule::StdAdaGrad { .. } => (0, 1),
            Rule::Adam(_) => (2, 2),
            Rule::SharedAdam(_) => (4, 0),
            Rule::Sgd => (0, 0),
            Rule::Ftrl { .. } => (0, 2),
        };
        StateShape { shared, per_weight }
    }

    /// A copy for a loop whose state has this shape. Where the shape is a constant, the compiler
    /// learns from it which rules there can be, and leaves the others out.
    #[inline(always)]
    pub fn for_shape(self, shape: StateShape) -> Self {
        let is_adagrad = matches!(self.rule, Rule::AdaGrad { .. } | Rule::RowWiseAdaGrad { .. });
        assert!(shape != StateShape::ADAGRAD || is_adagrad);
        assert!(shape != StateShape::FTRL || matches!(self.rule, Rule::Ftrl { .. }));
        self
    }

    /// Prepares shared state that is all zeros. Per-weight state starts at zero in every rule.
    #[inline(always)]
    pub fn initialize(&self, shared: &mut [f32]) {
        if let (Rule::Adam(moments) | Rule::SharedAdam(moments), [.., power1, power2]) =
            (&self.rule, shared)
        {
            (*power1, *power2) = (moments.beta1, moments.beta2);
        }
    }

    /// The state for weights that were learned elsewhere: per-weight state, and then shared.
    pub fn state_for_weights(&self, weights: &[f32], state: &mut [f32]) {
        state.fill(0.0);
        self.initialize(state);
        self.imply_weights(weights, state);
    }

    /// FTRL derives a weight from its state and its settings, and would forget one that those do
    /// not imply. The sums of squares stay.
    pub fn imply_weights(&self, weights: &[f32], state: &mut [f32]) {
        if let Rule::Ftrl { beta, l1, l2 } = self.rule {
            let (linears, g2sums) = state.split_at_mut(weights.len());
            for ((linear, g2sum), &weight) in linears.iter_mut().zip(&*g2sums).zip(weights) {
                *linear = if weight == 0.0 {
                    linear.clamp(-l1, l1)
                } else {
                    let curvature = (beta + g2sum.sqrt()) / self.learning_rate + l2;
                    -weight * curvature - l1.copysign(weight)
                };
            }
        }
    }

    /// Whether a step from this state of `len` weights, ordered as for `state_for_weights`, gives a number.
    pub fn is_valid_state(&self, len: usize, state: &[f32]) -> bool {
        let (squares, powers) = match self.rule {
            Rule::AdaGrad { .. }
            | Rule::StdAdaGrad { .. }
            | Rule::RowWiseAdaGrad { .. }
            | Rule::Sgd => (state, &[][..]),
            Rule::Adam(_) => state[len..].split_at(len),
            Rule::SharedAdam(_) => state[1..].split_at(1),
            Rule::Ftrl { .. } => (&state[len..], &[][..]),
        };
        squares.iter().all(|&sum| sum >= 0.0)
            && powers.iter().all(|power| (0.0..1.0).contains(power))
    }

    /// The rule's class in the package, which is how a checkpoint names it.
    pub fn name(&self) -> &'static str {
        match self.rule {
            Rule::AdaGrad { .. } => "AdaGrad",
            Rule::StdAdaGrad { .. } => "StdAdaGrad",
            Rule::RowWiseAdaGrad { .. } => "RowWiseAdaGrad",
            Rule::Adam(_) => "Adam",
            Rule::SharedAdam(_) => "SharedAdam",
            Rule::Sgd => "SGD",
            Rule::Ftrl { .. } => "Ftrl",
        }
    }

    /// Takes one step against `gradient`, which is as long as the weights and not empty.
    #[inline(always)]
    pub fn update<V: Lanes>(&self, weights: Weights<'_>, gradient: &[f32], scale: Scale) {
        let Weights { values, shared, per_weight } = weights;
        let factor = match self.rule {
            Rule::AdaGrad { show_scale: true, .. } | Rule::StdAdaGrad { show_scale: true, .. } => {
                scale.per_show
            }
            _ => scale.total,
        };
        let step = WeightUpdate { values, gradient, factor, optimizer: self };
        match self.rule {
            Rule::AdaGrad { initial_g2sum, .. } => step.adagrad::<V>(initial_g2sum, &mut shared[0]),
            Rule::StdAdaGrad { initial_g2sum, .. } => {
                step.std_adagrad::<V>(initial_g2sum, per_weight);
            }
            Rule::RowWiseAdaGrad { epsilon } => step.row_wise_adagrad::<V>(epsilon, &mut shared[0]),
            Rule::Adam(moments) => step.adam::<V>(moments, shared, per_weight),
            Rule::SharedAdam(moments) => step.shared_adam::<V>(moments, shared),
            Rule::Sgd => step.sgd::<V>(),
            Rule::Ftrl { beta, l1, l2 } => step.ftrl::<V>(beta, l1, l2, per_weight),
        }
    }
}

impl Moments {
    /// The bias-corrected rate for this step. Advances the two powers of beta.
    #[inline(always)]
    fn next_rate(self, learning_rate: f32, powers: &mut [f32]) -> f32 {
        let rate = learning_rate * (1.0 - powers[1]).sqrt() / (1.0 - powers[0]);
        for (power, beta) in powers.iter_mut().zip([self.beta1, self.beta2]) {
            // Left alone, a power ends as a denormal, which is slow on some processors.
            *power = if *power < 1e-30 { 0.0 } else { *power * beta };
        }
        rate
    }

    #[inline(always)]
    fn advance<V: Lanes>(self, (first, second): (V, V), mean: V, mean_square: V) -> (V, V) {
        (
            V::splat(self.beta1) * first + V::splat(1.0 - self.beta1) * mean,
            V::splat(self.beta2) * second + V::splat(1.0 - self.beta2) * mean_square,
        )
    }

    #[inline(always)]
    fn direction<V: Lanes>(self, (first, second): (V, V)) -> V {
        first / (second.sqrt() + V::splat(self.epsilon))
    }
}

struct WeightUpdate<'a> {
    values: &'a mut [f32],
    gradient: &'a [f32],
    factor: f32,
    optimizer: &'a Optimizer,
}

impl WeightUpdate<'_> {
    /// Replaces each weight by `next(span, weight, gradient)`, kept within the bounds.
    #[inline(always)]
    fn each<V: Lanes>(self, mut next: impl FnMut(Range<usize>, V, V) -> V) {
        let (low, high) = self.optimizer.weight_bounds;
        V::for_spans(
            self.values.len(),
            #[inline(always)]
            |span| {
                let gradient = V::load(&self.gradient[span.clone()]) * V::splat(self.factor);
                let values = &mut self.values[span.clone()];
                let value = next(span, V::load(values), gradient);
                value.max(V::splat(low)).min(V::splat(high)).store(values);
            },
        );
    }

    #[inline(always)]
    fn adagrad<V: Lanes>(self, initial: f32, g2sum: &mut f32) {
        let len = self.values.len() as f32;
        let rate = V::splat(self.optimizer.learning_rate * (initial / (initial + *g2sum)).sqrt());
        let mut squares = V::splat(0.0);
        self.each::<V>(
            #[inline(always)]
            |_, value, gradient| {
                squares = squares + gradient * gradient;
                value - rate * gradient
            },
        );
        *g2sum += squares.sum() / len;
    }

    #[inline(always)]
    fn std_adagrad<V: Lanes>(self, initial: f32, g2sums: &mut [f32]) {
        let rate = V::splat(self.optimizer.learning_rate);
        let initial = V::splat(initial);
        self.each::<V>(
            #[inline(always)]
            |span, value, gradient| {
                let g2sum = V::load(&g2sums[span.clone()]);
                (g2sum + gradient * gradient).store(&mut g2sums[span]);
                value - rate * (initial / (initial + g2sum)).sqrt() * gradient
            },
        );
    }

    /// Unlike `adagrad`, it adds this step's squares before it takes the step.
    #[inline(always)]
    fn row_wise_adagrad<V: Lanes>(self, epsilon: f32, g2sum: &mut f32) {
        let mut squares = V::splat(0.0);
        V::for_spans(
            self.values.len(),
            #[inline(always)]
            |span| {
                let gradient = V::load(&self.gradient[span]) * V::splat(self.factor);
                squares = squares + gradient * gradient;
            },
        );
        *g2sum += squares.sum() / self.values.len() as f32;
        let rate = V::splat(self.optimizer.learning_rate / (g2sum.sqrt() + epsilon));
        self.each::<V>(
            #[inline(always)]
            |_, value, gradient| value - rate * gradient,
        );
    }

    #[inline(always)]
    fn adam<V: Lanes>(self, moments: Moments, powers: &mut [f32], state: &mut [f32]) {
        let rate = V::splat(moments.next_rate(self.optimizer.learning_rate, powers));
        let (firsts, seconds) = state.split_at_mut(self.values.len());
        self.each::<V>(
            #[inline(always)]
            |span, value, gradient| {
                let (first, second) = (&mut firsts[span.clone()], &mut seconds[span]);
                let old = (V::load(first), V::load(second));
                let new = moments.advance(old, gradient, gradient * gradient);
                new.0.store(first);
                new.1.store(second);
                value - rate * moments.direction(new)
            },
        );
    }

    #[inline(always)]
    fn shared_adam<V: Lanes>(self, moments: Moments, state: &mut [f32]) {
        let len = self.values.len() as f32;
        let rate = V::splat(moments.next_rate(self.optimizer.learning_rate, &mut state[2..]));
        let old = (V::splat(state[0]), V::splat(state[1]));
        let (mut sum, mut squares) = (V::splat(0.0), V::splat(0.0));
        self.each::<V>(
            #[inline(always)]
            |_, value, gradient| {
                let square = gradient * gradient;
                (sum, squares) = (sum + gradient, squares + square);
                value - rate * moments.direction(moments.advance(old, gradient, square))
            },
        );
        // The moments are linear in these means, so this is the mean of the new moments.
        (state[0], state[1]) =
            moments.advance((state[0], state[1]), sum.sum() / len, squares.sum() / len);
    }

    #[inline(always)]
    fn sgd<V: Lanes>(self) {
        let rate = V::splat(self.optimizer.learning_rate);
        self.each::<V>(
            #[inline(always)]
            |_, value, gradient| value - rate * gradient,
        );
    }

    #[inline(always)]
    fn ftrl<V: Lanes>(self, beta: f32, l1: f32, l2: f32, state: &mut [f32]) {
        let per_rate = V::splat(1.0 / self.optimizer.learning_rate);
        let (linears, g2sums) = state.split_at_mut(self.values.len());
        self.each::<V>(
            #[inline(always)]
            |span, value, gradient| {
                let linear = &mut linears[span.clone()];
                let g2sum = &mut g2sums[span];
                let old_sum = V::load(g2sum);
                let new_sum = old_sum + gradient * gradient;
                let root = new_sum.sqrt();
                let z = V::load(linear) + gradient - (root - old_sum.sqrt()) * per_rate * value;
                z.store(linear);
                new_sum.store(g2sum);
                let within_l1 = z.max(V::splat(-l1)).min(V::splat(l1));
                let curvature = (V::splat(beta) + root) * per_rate + V::splat(l2);
                // With beta and l2 both 0, a weight that has had no gradient would be 0 / 0.
                (within_l1 - z) / curvature.max(V::splat(1e-18))
            },
        );
    }
}
