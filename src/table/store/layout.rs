//! Where each field of a row lives.
//!
//! A row has two pieces. Every key has a *head*: a [`Head`], then a few floats of optimizer
//! state. A key that has passed the embedx threshold also has a *vector*: embedx, expand, then
//! their per-weight state. State that a whole vector shares sits in the head, so that with the
//! default optimizer a 16-wide vector is exactly one cache line.
//!
//! Vectors live apart from heads, so that rare keys need none. With a threshold of 0 every key
//! has one, and it then follows its head directly: that halves the page-table walks of a step.
//!
//! A vector is handled as 4-byte words. In a float16 table each word of its weights holds two.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::dtype::Dtype;
use crate::optimizer::StateShape;

pub const MAX_WIDTH: usize = 1024;

/// Show, click and embed_w come before the vector in a pulled row.
pub const PULLED_SCALARS: usize = 3;

/// Show's and click's columns, which have no gradient.
pub const COUNTS: usize = 2;

/// The fixed header of a row. What a pull reads comes first.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    pub show: f64,
    pub click: f64,
    /// The vector's number, if it has one and it lives apart. See [`Layout::has_seed_in_head`].
    pub vector: u32,
    pub flags: u16,
    /// The table's count of days at the last push.
    pub day: u16,
    /// The epoch of the last change, which tells a checkpoint whether it has the row already.
    pub changed: u32,
    pub embed_w: f32,
    pub delta_score: f32,
    pub slot: u32,
}

/// What a push needs of the table's clock.
#[derive(Clone, Copy)]
pub struct Now {
    pub day: u16,
    pub epoch: u32,
    pub due_epoch: u32,
}

impl Head {
    /// The key has been pushed. Without this the row is only reserved, and reads as zeros.
    pub const EXISTS: u16 = 1;
    pub const HAS_VECTOR: u16 = 2;
    /// It has been pushed since it was last exported.
    pub const PENDING: u16 = 4;
    /// An unexported push was already due for a delta when a later one changed the row.
    pub const DUE: u16 = 8;
    /// It has been exported, so a delta must tell of its removal.
    pub const SERVED: u16 = 16;
    pub const EXPORT_FLAGS: u16 = Self::PENDING | Self::DUE | Self::SERVED;

    /// Records a push.
    #[inline(always)]
    pub fn touch(&mut self, now: Now) {
        let was_due = (self.flags & Self::PENDING != 0) & (self.changed <= now.due_epoch);
        self.flags |= Self::PENDING | (Self::DUE * u16::from(was_due));
        self.day = now.day;
        self.changed = now.epoch;
    }

    #[inline(always)]
    pub fn exists(&self) -> bool {
        self.flags & Self::EXISTS != 0
    }

    #[inline(always)]
    pub fn has_vector(&self) -> bool {
        self.flags & Self::HAS_VECTOR != 0
    }
}

/// Where embedx or expand lives.
#[derive(Clone, Debug)]
pub struct VectorPart {
    /// Among the vector's weights.
    pub weights: Range<usize>,
    /// In the head's state.
    pub shared: Range<usize>,
    /// In the vector, counted from the end of all its weights.
    pub per_weight: Range<usize>,
}

impl VectorPart {
    pub fn state_len(&self) -> usize {
        self.per_weight.len() + self.shared.len()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub embedx_dim: usize,
    pub expand_dim: usize,
    pub embed_state: StateShape,
    pub vector_state: StateShape,
    /// Of the vectors' weights. Their state is always float32.
    pub dtype: Dtype,
    /// Whether each vector follows its head.
    pub is_vector_inline: bool,
}

impl Layout {
    /// Weights in a vector: D + E.
    #[inline(always)]
    pub fn width(self) -> usize {
        self.embedx_dim + self.expand_dim
    }

    #[inline(always)]
    pub fn pulled_width(self) -> usize {
        PULLED_SCALARS + self.width()
    }

    /// A pulled row may leave out show and click.
    #[inline(always)]
    pub fn columns(self, has_counts: bool) -> usize {
        self.pulled_width() - if has_counts { 0 } else { COUNTS }
    }

    /// embed_w's state, which comes first in the head's state.
    #[inline(always)]
    pub fn embed_state_len(self) -> usize {
        self.embed_state.shared + self.embed_state.per_weight
    }

    /// Embedx and expand. One of width 0 takes no room.
    #[inline(always)]
    pub fn parts(self) -> [VectorPart; 2] {
        let StateShape { shared, per_weight } = self.vector_state;
        let first = self.embed_state_len();
        let second = first + shared * self.embedx_dim.min(1);
        [
            VectorPart {
                weights: 0..self.embedx_dim,
                shared: first..second,
                per_weight: 0..per_weight * self.embedx_dim,
            },
            VectorPart {
                weights: self.embedx_dim..self.width(),
                shared: second..second + shared * self.expand_dim.min(1),
                per_weight: per_weight * self.embedx_dim..per_weight * self.width(),
            },
        ]
    }

    /// Calls `body` on each part that has weights. Unlike a loop, this is sure to be unrolled.
    #[inline(always)]
    pub fn for_parts(self, mut body: impl FnMut(VectorPart)) {
        let [embedx, expand] = self.parts();
        if self.embedx_dim > 0 {
            body(embedx);
        }
        if self.expand_dim > 0 {
            body(expand);
        }
    }

    #[inline(always)]
    pub fn head_state_len(self) -> usize {
        self.parts()[1].shared.end
    }

    #[inline(always)]
    pub fn head_bytes(self) -> usize {
        (size_of::<Head>() + 4 * self.head_state_len()).next_multiple_of(align_of::<Head>())
    }

    /// The words of a vector that hold its weights.
    #[inline(always)]
    pub fn weight_words(self) -> usize {
        if self.is_half() { self.width().div_ceil(2) } else { self.width() }
    }

    /// The words of state that follow them.
    #[inline(always)]
    pub fn per_weight_len(self) -> usize {
        self.width() * self.vector_state.per_weight
    }

    #[inline(always)]
    pub fn vector_len(self) -> usize {
        self.weight_words() + self.per_weight_len()
    }

    #[inline(always)]
    pub fn is_half(self) -> bool {
        self.dtype == Dtype::Float16
    }

    /// Rounding needs the row's seed at every step. Where no vector has a number, the seed takes
    /// that place, which saves a cache miss and four bytes.
    #[inline(always)]
    pub fn has_seed_in_head(self) -> bool {
        self.is_half() && self.is_vector_inline
    }

    /// The head, and the vector if it is joined to it.
    #[inline(always)]
    pub fn row_bytes(self) -> usize {
        let vector = if self.is_vector_inline { 4 * self.vector_len() } else { 0 };
        (self.head_bytes() + vector).next_multiple_of(align_of::<Head>())
    }
}
