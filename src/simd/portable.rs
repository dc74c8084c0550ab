//! Lanes in plain Rust: one float, and sixteen for the compiler to vectorize as it can.

use std::ops::{Add, Div, Mul, Sub};

use super::{Kernel, Lanes};

/// A method, so that each kernel's code is compiled along with its own module.
pub(super) trait PortableKernel: Kernel + Sized {
    #[inline(never)]
    fn run_portable(self) -> Self::Output {
        self.run::<Portable>()
    }
}

impl<K: Kernel> PortableKernel for K {}

impl Lanes for f32 {
    const COUNT: usize = 1;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        from[0]
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        to[0] = self;
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        f32::sqrt(self)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        if self < other { self } else { other }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        if self > other { self } else { other }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self
    }
}

#[derive(Clone, Copy)]
struct Portable([f32; 16]);

impl Portable {
    #[inline(always)]
    fn zip(mut self, other: Self, operation: impl Fn(f32, f32) -> f32) -> Self {
        for (lane, other) in self.0.iter_mut().zip(other.0) {
            *lane = operation(*lane, other);
        }
        self
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),+) => {$(
        impl $name for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f32::$method)
            }
        }
    )+};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Lanes for Portable {
    const COUNT: usize = 16;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 16])
    }

    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        let mut lanes = [0.0; 16];
        let len = from.len().min(16);
        lanes[..len].copy_from_slice(&from[..len]);
        Self(lanes)
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        let len = to.len().min(16);
        to[..len].copy_from_slice(&self.0[..len]);
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.zip(self, |lane, _| lane.sqrt())
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.zip(other, Lanes::min)
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.zip(other, Lanes::max)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let mut lanes = self.0;
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] += lanes[lane + half];
            }
        }
        lanes[0]
    }
}
