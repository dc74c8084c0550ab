//! The floats that a pull writes and a push reads, wherever they are.

use crate::error::{Error, Result};
use crate::simd::Bfloat16;

/// Floats in a GPU's memory, which their owner uses on `stream`.
#[derive(Clone, Copy, Debug)]
pub struct DeviceArray {
    pub address: u64,
    pub len: usize,
    pub stream: usize,
}

/// The addresses in a GPU's memory for a batch's dense floats and integers, record by record.
#[derive(Clone, Copy)]
pub struct DenseArrays {
    pub floats: u64,
    pub ints: u64,
    pub stream: usize,
}

/// How a pull's bfloat16s lie among other columns of a network's input: each record has `width` of
/// them, and the next record's begin `stride` further on. An unpooled pull's records are its keys,
/// and have no gaps between them.
#[derive(Clone, Copy, Debug)]
pub struct Spacing {
    pub records: usize,
    pub width: usize,
    pub stride: usize,
}

impl Spacing {
    pub(crate) fn gap(self) -> usize {
        self.stride - self.width
    }

    /// Where the value is that has that many of the pull's before it.
    pub(crate) fn place_of(self, position: usize) -> usize {
        position + position / self.width * self.gap()
    }
}

#[derive(Clone, Copy)]
pub enum InputArray<'a> {
    Host(&'a [f32]),
    Device(DeviceArray),
    HostBfloat16(&'a [Bfloat16], Spacing),
    DeviceBfloat16(DeviceArray, Spacing),
}

pub enum OutputArray<'a> {
    Host(&'a mut [f32]),
    Device(DeviceArray),
    HostBfloat16(&'a mut [Bfloat16], Spacing),
    DeviceBfloat16(DeviceArray, Spacing),
}

fn not_on_host() -> Error {
    Error::Argument("a wrapper on the CPU cannot use a GPU's memory".into())
}

pub(super) fn not_on_gpu() -> Error {
    Error::Argument("a wrapper on a GPU takes bfloat16 only in that GPU's memory".into())
}

impl<'a> InputArray<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Host(values) => values.len(),
            Self::Device(array) => array.len,
            Self::HostBfloat16(_, it) | Self::DeviceBfloat16(_, it) => it.records * it.width,
        }
    }

    pub fn on_host(self) -> Result<&'a [f32]> {
        if let Self::Host(values) = self { Ok(values) } else { Err(not_on_host()) }
    }
}

impl<'a> OutputArray<'a> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Host(values) => values.len(),
            Self::Device(array) => array.len,
            Self::HostBfloat16(_, it) | Self::DeviceBfloat16(_, it) => it.records * it.width,
        }
    }

    pub fn on_host(self) -> Result<&'a mut [f32]> {
        if let Self::Host(values) = self { Ok(values) } else { Err(not_on_host()) }
    }
}
