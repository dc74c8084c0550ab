//! A table's settings.

use super::{Ageing, Dtype, Layout, MAX_WIDTH};
use crate::error::{Result, require};
use crate::optimizer::Optimizer;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub embedx_dim: usize,
    pub expand_dim: usize,
    /// The rule for embed_w.
    pub optimizer: Optimizer,
    /// The rule for embedx and expand.
    pub embedx_optimizer: Optimizer,
    /// The score at which a key gets its vector.
    pub embedx_threshold: f32,
    pub initial_range: f32,
    /// Whether, in training, a key without a vector reads its initial one and learns at once.
    pub eager_vectors: bool,
    /// The chance that one occurrence of an absent key creates it.
    pub admit_probability: f64,
    /// Of the vectors' weights in memory.
    pub dtype: Dtype,
    pub seed: u64,
    pub nonclk_coeff: f64,
    pub clk_coeff: f64,
    pub skip_bad_gradients: bool,
    pub ageing: Ageing,
}

impl Config {
    pub fn new(embedx_dim: usize, expand_dim: usize) -> Self {
        Self {
            embedx_dim,
            expand_dim,
            optimizer: Optimizer::default(),
            embedx_optimizer: Optimizer::default(),
            embedx_threshold: 0.0,
            initial_range: 1e-4,
            eager_vectors: false,
            admit_probability: 1.0,
            dtype: Dtype::Float32,
            seed: 0,
            nonclk_coeff: 0.1,
            clk_coeff: 1.0,
            skip_bad_gradients: false,
            ageing: Ageing::default(),
        }
    }

    /// Checks every setting, and lays out the rows.
    pub fn layout(&self) -> Result<Layout> {
        for (name, dim) in [("embedx_dim", self.embedx_dim), ("expand_embed_dim", self.expand_dim)]
        {
            require!(dim <= MAX_WIDTH, "{name} must be from 0 to {MAX_WIDTH}, not {dim}");
        }
        require!(self.embedx_threshold >= 0.0, "embedx_threshold must be 0 or more");
        for (name, value) in [
            ("initial_range", self.initial_range.into()),
            ("nonclk_coeff", self.nonclk_coeff),
            ("clk_coeff", self.clk_coeff),
        ] {
            require!((0.0..=1e12).contains(&value), "{name} must be from 0 to 1e12, not {value:?}");
        }
        require!(
            (0.0..=1.0).contains(&self.admit_probability),
            "admit_probability must be from 0 to 1, not {:?}",
            self.admit_probability
        );
        require!(
            !self.eager_vectors || self.embedx_threshold == 0.0,
            "eager_vectors gives a key its vector at once, so it needs embedx_threshold=0; use \
             admit_probability to keep rare keys out"
        );
        require!(
            self.dtype == Dtype::Float32 || self.initial_range <= half::f16::MAX.to_f32(),
            "initial_range is too large for float16"
        );
        self.ageing.validate()?;
        self.optimizer.validate()?;
        self.embedx_optimizer.validate()?;
        Ok(Layout {
            embedx_dim: self.embedx_dim,
            expand_dim: self.expand_dim,
            embed_state: self.optimizer.state_shape(),
            vector_state: self.embedx_optimizer.state_shape(),
            dtype: self.dtype,
            is_vector_inline: self.embedx_threshold == 0.0
                || self.embedx_dim + self.expand_dim == 0,
        })
    }

    /// Of embed_w, and of the vectors.
    #[inline]
    pub fn with_learning_rates(mut self, rates: [f32; 2]) -> Self {
        [self.optimizer.learning_rate, self.embedx_optimizer.learning_rate] = rates;
        self
    }

    pub fn has_admission(&self) -> bool {
        self.admit_probability < 1.0
    }

    /// The rules of embed_w, embedx and expand.
    pub fn optimizers(&self) -> [Optimizer; 3] {
        [self.optimizer, self.embedx_optimizer, self.embedx_optimizer]
    }

    /// Rounded to `f32`, like the thresholds, so that 100 shows at 0.1 reach 10 exactly.
    #[inline(always)]
    pub fn score(&self, show: f64, click: f64) -> f32 {
        (self.nonclk_coeff * (show - click) + self.clk_coeff * click) as f32
    }
}
