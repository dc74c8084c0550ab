//! Records as bytes, for another rank or a temporary file.
//!
//! A message is a series of arrays. Each is prefixed with its size, and padded to 8 bytes.

use bytemuck::Pod;

use super::chunk::{Chunk, ChunkColumn};
use crate::distributed::cast;
use crate::error::{Error, Result};
use crate::input::{Column, Records};

pub fn write_array(message: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = message.len() + 8;
    message.resize(start, 0);
    fill(message);
    let bytes = (message.len() - start) as u64;
    message[start - 8..start].copy_from_slice(&bytes.to_le_bytes());
    message.resize(message.len().next_multiple_of(8), 0);
}

pub fn write_slice<T: Pod>(message: &mut Vec<u8>, values: &[T]) {
    write_array(message, |message| message.extend_from_slice(bytemuck::cast_slice(values)));
}

pub fn read_array<'a, T: Pod>(message: &mut &'a [u8]) -> Result<&'a [T]> {
    let mut next = || {
        let bytes = u64::from_le_bytes(message.split_off(..8)?.try_into().ok()?) as usize;
        message.split_off(..bytes.next_multiple_of(8))?.get(..bytes)
    };
    cast(next().ok_or_else(|| Error::Rank("another rank sent truncated records".into()))?)
}

/// Appends the chosen records, in that order.
pub fn write_records(message: &mut Vec<u8>, records: &Records, chosen: &[usize]) -> Result<()> {
    fn column<T: Pod>(column: &Column<T>, chosen: &[usize], message: &mut Vec<u8>) -> Result<()> {
        let shape = &column.shape;
        let values = &*column.values;
        let spans = chosen.iter().map(|&record| shape.span(record..record + 1));
        if spans.clone().map(|span| span.len()).sum::<usize>() > u32::MAX as usize {
            return Err(Error::Exhausted("the records are too long to be copied together".into()));
        }
        write_array(message, |message| {
            spans.for_each(|span| message.extend_from_slice(bytemuck::cast_slice(&values[span])));
        });
        write_array(message, |message| {
            let mut end = 0u32;
            let offsets = chosen.iter().filter_map(|&record| shape.offsets(record..record + 1));
            for cell in offsets.flat_map(|offsets| offsets.windows(2)) {
                end += cell[1].wrapping_sub(cell[0]);
                message.extend_from_slice(&end.to_le_bytes());
            }
        });
        Ok(())
    }
    column(&records.keys, chosen, message)?;
    column(&records.ints, chosen, message)?;
    column(&records.floats, chosen, message)?;
    column(&records.texts, chosen, message)?;
    column(&records.dense_ints, chosen, message)?;
    column(&records.dense_floats, chosen, message)
}

/// Replaces the chunk's columns with what [`write_records`] has written.
pub fn read_records(message: &mut &[u8], chunk: &mut Chunk) -> Result<()> {
    fn column<T: Pod>(message: &mut &[u8], cells: &mut ChunkColumn<T>) -> Result<()> {
        read_array::<T>(message)?.clone_into(&mut cells.values);
        read_array::<u32>(message).map(|ends| ends.clone_into(&mut cells.ends))
    }
    column(message, &mut chunk.keys)?;
    column(message, &mut chunk.ints)?;
    column(message, &mut chunk.floats)?;
    column(message, &mut chunk.texts)?;
    column(message, &mut chunk.dense_ints)?;
    column(message, &mut chunk.dense_floats)
}
