//! Compiles a kernel once for each common layout, and once for any layout.

use crate::optimizer::StateShape;
use crate::simd::{Kernel, Lanes, Simd};
use crate::table::{Dtype, Layout};

/// Each entry costs build time, for every kernel and instruction set.
const COMMON: [Layout; 9] = [
    common(StateShape::ADAGRAD, 16, true),
    common(StateShape::ADAGRAD, 16, false),
    common(StateShape::ADAGRAD, 8, true),
    common(StateShape::ADAGRAD, 8, false),
    common(StateShape::ADAGRAD, 64, true),
    Layout { dtype: Dtype::Float16, ..common(StateShape::ADAGRAD, 16, true) },
    Layout { dtype: Dtype::Float16, ..common(StateShape::ADAGRAD, 64, true) },
    // The built-in models.
    common(StateShape::FTRL, 0, true),
    common(StateShape::FTRL, 8, true),
];

const fn common(state: StateShape, embedx_dim: usize, is_vector_inline: bool) -> Layout {
    Layout {
        embedx_dim,
        expand_dim: 0,
        embed_state: state,
        vector_state: state,
        dtype: Dtype::Float32,
        is_vector_inline,
    }
}

/// A [`Kernel`] over rows. Given a constant layout, its loops need no width arithmetic and no
/// bounds checks.
pub trait RowKernel {
    type Output;

    fn run<V: Lanes>(self, layout: Layout) -> Self::Output;
}

/// Each copy is a function of its own: the compiler's time grows much faster than a function's size.
struct WithCommon<K, const INDEX: usize>(K);

impl<K: RowKernel, const INDEX: usize> Kernel for WithCommon<K, INDEX> {
    type Output = K::Output;

    #[inline(always)]
    fn run<V: Lanes>(self) -> K::Output {
        self.0.run::<V>(const { COMMON[INDEX] })
    }
}

struct WithAny<K>(K, Layout);

impl<K: RowKernel> Kernel for WithAny<K> {
    type Output = K::Output;

    #[inline(always)]
    fn run<V: Lanes>(self) -> K::Output {
        self.0.run::<V>(self.1)
    }
}

impl Layout {
    /// Runs the kernel with this layout.
    pub(super) fn run<K: RowKernel>(self, simd: Simd, kernel: K) -> K::Output {
        match COMMON.iter().position(|common| *common == self) {
            Some(0) => simd.run(WithCommon::<K, 0>(kernel)),
            Some(1) => simd.run(WithCommon::<K, 1>(kernel)),
            Some(2) => simd.run(WithCommon::<K, 2>(kernel)),
            Some(3) => simd.run(WithCommon::<K, 3>(kernel)),
            Some(4) => simd.run(WithCommon::<K, 4>(kernel)),
            Some(5) => simd.run(WithCommon::<K, 5>(kernel)),
            Some(6) => simd.run(WithCommon::<K, 6>(kernel)),
            Some(7) => simd.run(WithCommon::<K, 7>(kernel)),
            Some(8) => simd.run(WithCommon::<K, 8>(kernel)),
            _ => simd.run(WithAny(kernel, self)),
        }
    }

    /// The same for a kernel that uses nothing of a layout but its width, and so needs fewer copies.
    pub(super) fn run_by_width<K: RowKernel>(self, simd: Simd, kernel: K) -> K::Output {
        match COMMON.iter().position(|common| common.width() == self.width()) {
            Some(0) => simd.run(WithCommon::<K, 0>(kernel)),
            Some(2) => simd.run(WithCommon::<K, 2>(kernel)),
            Some(4) => simd.run(WithCommon::<K, 4>(kernel)),
            Some(7) => simd.run(WithCommon::<K, 7>(kernel)),
            _ => simd.run(WithAny(kernel, self)),
        }
    }
}
