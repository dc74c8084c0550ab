//! A row as a GPU has it: what a pull reads, then its head, then all optimizer state.
//!
//! Each of the three starts on a 32-byte sector, so a pull reads no more sectors than it must.
//! Every row has room for a vector, so that a push never allocates. A float16 table's weights are
//! floats here too, but each step rounds them as the CPU does.

use crate::device::cuda::params::{self, IS_CHANGED, Part, Update};
use crate::optimizer::{Optimizer, Rule};
use crate::table::{Config, Head, Layout, PULLED_SCALARS, RowCopy};

const SECTOR: usize = 32 / size_of::<f32>();
const HEAD: usize = size_of::<params::Head>() / size_of::<f32>();

/// Offsets in floats.
#[derive(Clone, Copy)]
pub struct RowFormat {
    layout: Layout,
    head: usize,
    state: usize,
    per_weight: usize,
    pub stride: usize,
}

impl RowFormat {
    pub fn new(layout: Layout) -> Self {
        let head = layout.pulled_width().next_multiple_of(SECTOR);
        let state = head + HEAD;
        let per_weight = state + layout.head_state_len();
        let stride = (per_weight + layout.per_weight_len()).next_multiple_of(SECTOR);
        Self { layout, head, state, per_weight, stride }
    }

    /// The offset of the head's flags.
    pub fn flags(&self) -> usize {
        self.head + std::mem::offset_of!(params::Head, flags) / size_of::<f32>()
    }

    pub fn pack(
        &self,
        RowCopy { head, seed, state, weights, per_weight }: RowCopy<'_>,
        row: &mut [f32],
    ) {
        let Head { show, click, embed_w, delta_score, slot, flags, .. } = head;
        let head = params::Head { show, click, delta_score, slot, flags: flags.into(), seed };
        row.fill(0.0);
        for (offset, values) in [
            (0, &[show as f32, click as f32, embed_w][..]),
            (PULLED_SCALARS, weights),
            (self.head, bytemuck::cast_slice(&[head])),
            (self.state, state),
            (self.per_weight, per_weight),
        ] {
            row[offset..][..values.len()].copy_from_slice(values);
        }
    }

    /// `None` if no push has changed the row.
    pub fn unpack<'a>(&self, row: &'a [f32]) -> Option<RowCopy<'a>> {
        let params::Head { show, click, delta_score, slot, flags, seed } =
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&row[self.head..self.state]));
        let embed_w = row[PULLED_SCALARS - 1];
        let own_flags = (flags & !IS_CHANGED) as u16;
        (flags & IS_CHANGED != 0).then(|| RowCopy {
            head: Head {
                show,
                click,
                embed_w,
                delta_score,
                slot,
                flags: own_flags,
                ..Head::default()
            },
            seed,
            state: &row[self.state..self.per_weight],
            weights: &row[PULLED_SCALARS..self.layout.pulled_width()],
            per_weight: &row[self.per_weight..][..self.layout.per_weight_len()],
        })
    }

    /// The update kernel's parameters that are the same in every step.
    pub fn update(&self, config: &Config) -> Update {
        let [embedx, expand] = self.layout.parts().map(|part| Part {
            weights: (PULLED_SCALARS + part.weights.start) as u32,
            count: part.weights.len() as u32,
            shared: (self.state + part.shared.start) as u32,
            per_weight: (self.per_weight + part.per_weight.start) as u32,
        });
        let embed = Part {
            weights: PULLED_SCALARS as u32 - 1,
            count: 1,
            shared: self.state as u32,
            per_weight: (self.state + self.layout.embed_state.shared) as u32,
        };
        Update {
            nonclk_coeff: config.nonclk_coeff,
            clk_coeff: config.clk_coeff,
            embed_rule: rule(config.optimizer),
            vector_rule: rule(config.embedx_optimizer),
            embed,
            embedx,
            expand,
            stride: self.stride as u32,
            head: self.head as u32,
            threshold: config.embedx_threshold,
            initial_range: config.initial_range,
            is_half: self.layout.is_half().into(),
            is_eager: config.eager_vectors.into(),
            ..Update::default()
        }
    }
}

/// The kinds are numbered as in `kernels/rules.cuh`.
fn rule(Optimizer { rule, learning_rate, weight_bounds: (low, high) }: Optimizer) -> params::Rule {
    let common = params::Rule { learning_rate, low, high, ..Default::default() };
    match rule {
        Rule::AdaGrad { initial_g2sum, show_scale }
        | Rule::StdAdaGrad { initial_g2sum, show_scale } => {
            let kind = u32::from(matches!(rule, Rule::StdAdaGrad { .. }));
            params::Rule { kind, initial_g2sum, is_per_show: show_scale.into(), ..common }
        }
        Rule::Adam(moments) | Rule::SharedAdam(moments) => params::Rule {
            kind: 2 + u32::from(matches!(rule, Rule::SharedAdam(_))),
            beta1: moments.beta1,
            beta2: moments.beta2,
            epsilon: moments.epsilon,
            ..common
        },
        Rule::Sgd => params::Rule { kind: 4, ..common },
        Rule::Ftrl { beta, l1, l2 } => params::Rule { kind: 5, beta, l1, l2, ..common },
        Rule::RowWiseAdaGrad { epsilon } => params::Rule { kind: 6, epsilon, ..common },
    }
}
