//! The package's `Bfloat16Columns`, as a pull's output or a push's input.

use numpy::{PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pyo3::prelude::*;

use super::wrapper::OnDevice;
use crate::device::{DeviceArray, InputArray, OutputArray, Spacing};
use crate::error::{Result, require};
use crate::python::arrays::values;

#[pyfunction]
pub fn cpu_has_bfloat16() -> bool {
    crate::simd::has_bfloat16()
}

/// NumPy has no bfloat16, so its arrays have the bits.
#[derive(FromPyObject)]
enum Bits<A> {
    Host(A),
    Device(OnDevice),
}

#[derive(FromPyObject)]
pub struct Bfloat16Input<'py> {
    bits: Bits<PyReadonlyArrayDyn<'py, i16>>,
    first_column: usize,
    stride: usize,
}

#[derive(FromPyObject)]
pub struct Bfloat16Output<'py> {
    bits: Bits<PyReadwriteArrayDyn<'py, i16>>,
    first_column: usize,
    stride: usize,
}

/// Where a pull of some shape is wanted in a matrix.
struct Place {
    first_column: usize,
    spacing: Spacing,
    is_pooled: bool,
}

impl Place {
    fn new(first_column: usize, stride: usize, shape: [usize; 3], is_pooled: bool) -> Self {
        let [records, slots, columns] = shape;
        Self {
            first_column,
            spacing: Spacing { records, width: slots * columns, stride },
            is_pooled,
        }
    }

    /// The position of its first value, in a matrix of `len` values.
    fn start_in(&self, len: usize) -> Result<usize> {
        let Spacing { records, width, stride } = self.spacing;
        require!(
            records.checked_mul(stride) == Some(len)
                && self.first_column.saturating_add(width) <= stride
                && stride <= u32::MAX as usize
                && (self.is_pooled || width == stride),
            "{records} rows of {width} bfloat16s do not fit {len} values in rows of {stride}"
        );
        Ok(self.first_column.min(len))
    }

    fn on_device(&self, OnDevice { address, length, stream }: OnDevice) -> Result<DeviceArray> {
        require!(address.is_multiple_of(2), "an array on a GPU must be aligned");
        let start = self.start_in(length)?;
        Ok(DeviceArray { address: address + 2 * start as u64, len: length - start, stream })
    }
}

impl Bfloat16Input<'_> {
    pub fn array(&self, shape: [usize; 3], is_pooled: bool) -> PyResult<InputArray<'_>> {
        let place = Place::new(self.first_column, self.stride, shape, is_pooled);
        Ok(match &self.bits {
            Bits::Host(array) => {
                let bits = values(array)?;
                let bits = &bits[place.start_in(bits.len())?..];
                InputArray::HostBfloat16(bytemuck::cast_slice(bits), place.spacing)
            }
            Bits::Device(array) => {
                InputArray::DeviceBfloat16(place.on_device(*array)?, place.spacing)
            }
        })
    }
}

impl Bfloat16Output<'_> {
    pub fn array(&mut self, shape: [usize; 3], is_pooled: bool) -> PyResult<OutputArray<'_>> {
        let place = Place::new(self.first_column, self.stride, shape, is_pooled);
        Ok(match &mut self.bits {
            Bits::Host(array) => {
                let start = place.start_in(values(array)?.len())?;
                let bits = &mut array.as_slice_mut()?[start..];
                OutputArray::HostBfloat16(bytemuck::cast_slice_mut(bits), place.spacing)
            }
            Bits::Device(array) => {
                OutputArray::DeviceBfloat16(place.on_device(*array)?, place.spacing)
            }
        })
    }
}
