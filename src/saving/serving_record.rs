//! A row as an export stores it: key, counts, slot and embed_w, and then the vector's weights.

use std::collections::BTreeMap;

use half::f16;
use half::slice::HalfFloatSliceExt;
use xxhash_rust::xxh3::xxh3_128;

use crate::error::{Error, Result};
use crate::storage::StoredColumn;
use crate::table::{Dtype, RecordBlock, RecordFormat, RecordHeader, Table};

/// The bytes of a record before its vector.
const SCALAR_BYTES: usize = 32;

pub(super) fn row_groups(table: &Table, dtype: Dtype) -> BTreeMap<String, Vec<StoredColumn>> {
    let groups = table.formats().iter().map(|format| {
        let mut columns = vec![
            StoredColumn::new("key", "uint64", 1),
            StoredColumn::new("show", "float64", 1),
            StoredColumn::new("click", "float64", 1),
            StoredColumn::new("slot", "uint32", 1),
            StoredColumn::new("embed_w", "float32", 1),
            StoredColumn::new("embedx", dtype.name(), format.parts[1].weights.len()),
            StoredColumn::new("expand", dtype.name(), format.parts[2].weights.len()),
        ];
        columns.retain(|column| column.width > 0);
        (format.group().into(), columns)
    });
    groups.collect()
}

/// The size of what [`encode`] makes of one record of that format.
pub(super) fn bytes(format: &RecordFormat, dtype: Dtype) -> usize {
    let width: usize = format.parts[1..].iter().map(|part| part.weights.len()).sum();
    SCALAR_BYTES + width * dtype.bytes()
}

/// The records for serving, and the sum of their digests.
pub(super) fn encode(block: RecordBlock<'_>, dtype: Dtype) -> Result<(Vec<u8>, u128)> {
    let mut bytes = Vec::with_capacity(size_of_val(block.words));
    let mut halves = Vec::new();
    let mut sum = 0u128;
    for record in block.records() {
        let RecordHeader { key, show, click, slot, embed_w, .. } = RecordHeader::of(record);
        let start = bytes.len();
        bytes.extend_from_slice(bytemuck::cast_slice(&[key, show.to_bits(), click.to_bits()]));
        bytes.extend_from_slice(bytemuck::cast_slice(&[slot, embed_w.to_bits()]));
        for weights in block.format.parts[1..].iter().map(|part| &record[part.weights.clone()]) {
            match dtype {
                Dtype::Float32 => bytes.extend_from_slice(bytemuck::cast_slice(weights)),
                Dtype::Float16 => {
                    halves.resize(weights.len(), f16::ZERO);
                    halves.convert_from_f32_slice(weights);
                    if halves.iter().any(|half| half.is_infinite()) {
                        return Err(Error::Data(format!(
                            "key {key} has a weight too large for float16; export as float32"
                        )));
                    }
                    bytes.extend_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
                }
            }
        }
        sum = sum.wrapping_add(xxh3_128(&bytes[start..]));
    }
    Ok((bytes, sum))
}

/// Appends to `words` a record of that format, which must have no optimizer state. Its counts have
/// had that many `decays`.
pub(super) fn decode(
    stored: &[u8],
    dtype: Dtype,
    format: &RecordFormat,
    decays: u32,
    words: &mut Vec<f32>,
) {
    let (scalars, vector) = stored.split_at(SCALAR_BYTES);
    let [key, show, click, rest]: [u64; 4] = bytemuck::pod_read_unaligned(scalars);
    let header = RecordHeader {
        key,
        show: f64::from_bits(show),
        click: f64::from_bits(click),
        slot: rest as u32,
        embed_w: f32::from_bits((rest >> 32) as u32),
        decays,
        changed: 1,
        ..RecordHeader::default()
    };
    // With no state between them, the weights are the rest of the record.
    let weights = &mut format.append_zeroed(header, words)[format.parts[0].state.end..];
    match dtype {
        Dtype::Float32 => bytemuck::cast_slice_mut(weights).copy_from_slice(vector),
        Dtype::Float16 => {
            let halves = vector.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes));
            weights.iter_mut().zip(halves).for_each(|(weight, half)| *weight = half.to_f32());
        }
    }
}
