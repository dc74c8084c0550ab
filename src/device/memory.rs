//! The floats that a pull writes and a push reads, wherever they are.

use crate::error::{Error, Result};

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

#[derive(Clone, Copy)]
pub enum InputArray<'a> {
    Host(&'a [f32]),
    Device(DeviceArray),
}

pub enum OutputArray<'a> {
    Host(&'a mut [f32]),
    Device(DeviceArray),
}

fn not_on_host() -> Error {
    Error::Argument("a wrapper on the CPU cannot use a GPU's memory".into())
}

impl<'a> InputArray<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Host(values) => values.len(),
            Self::Device(array) => array.len,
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
        }
    }

    pub fn on_host(self) -> Result<&'a mut [f32]> {
        if let Self::Host(values) = self { Ok(values) } else { Err(not_on_host()) }
    }
}
