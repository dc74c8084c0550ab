//! Takes one served table from a checkpoint to another, and reads as few layers as it can.
//!
//! A save appends a layer, or writes all layers after the first anew as one, or writes the table in
//! full. Only the last calls for another load. A checkpoint does not name its parent, and a merged
//! layer looks just like one written after a rollback. So a table remembers the keys that have
//! changed since its first layer: if the new layers replace them all, its own history does not matter.

use std::sync::Arc;

use super::edit::{Edit, list_keys};
use super::layer_reader::LayerReader;
use crate::error::Result;
use crate::runtime::buffer::Buffer;
use crate::runtime::{Cancel, Runtime};
use crate::storage::{Layer, TableEntry};
use crate::table::ServingRows;

/// The task's keys that the layers after the first have removed or put, perhaps more than once.
#[derive(Default)]
pub(super) struct ChangedKeys(Vec<Buffer<u64>>);

impl ChangedKeys {
    fn are_all_among(&mut self, keys: &mut [u64]) -> bool {
        keys.sort_unstable();
        self.0.iter_mut().all(|own| {
            // Searches in order stay in the cache.
            own.sort_unstable();
            own.iter().all(|key| keys.binary_search(key).is_ok())
        })
    }

    /// The table has been switched to a checkpoint.
    pub fn note(&mut self, change: KeyChange) {
        if change.is_since_first_layer {
            self.0.clear();
        }
        self.0.push(change.keys);
    }
}

/// The keys of the layers that have been read, but for a table's first.
pub(super) struct KeyChange {
    keys: Buffer<u64>,
    is_since_first_layer: bool,
}

/// Reads all layers into a new table.
pub(super) fn load(
    reader: &LayerReader<'_>,
    runtime: &Arc<Runtime>,
    cancel: &Cancel,
) -> Result<(ServingRows, KeyChange)> {
    let entry = reader.stored.entry;
    let mut rows = ServingRows::new(reader.format, runtime)?;
    rows.reserve_index(reader.expected_keys()?)?;
    let mut keys = Buffer::default();
    for (number, layer) in entry.layers.iter().enumerate() {
        let removed = reader.removed(layer, cancel)?;
        rows.remove(&removed);
        keys.extend_from_slice(&removed)?;
        reader.rows(layer, cancel, |format, records| {
            if number > 0 {
                list_keys(format, records, &mut keys)?;
            }
            rows.reserve_and_put(format, records)
        })?;
    }
    let count = rows.key_count();
    if reader.partition.count.get() == 1 && count != entry.keys {
        let cause = format!("it lists {} keys, and its files have {count}", entry.keys);
        return Err(reader.stored.refuse(cause));
    }
    Ok((rows, KeyChange { keys, is_since_first_layer: true }))
}

/// The edits that make the table `served` that of the reader, or `None` if it must be loaded anew.
pub(super) fn read_edits(
    reader: &LayerReader<'_>,
    served: &TableEntry,
    changed: &mut ChangedKeys,
    cancel: &Cancel,
) -> Result<Option<(Vec<Edit>, KeyChange)>> {
    let entry = reader.stored.entry;
    let decays = entry.clock.decays.strip_prefix(&served.clock.decays[..]);
    let appended =
        entry.layers.strip_prefix(&served.layers[..]).filter(|_| !served.layers.is_empty());
    let layers = appended.or_else(|| after_merge(&served.layers, &entry.layers));
    let (Some(decays), Some(layers)) = (decays, layers) else { return Ok(None) };

    let mut decay = Edit::removing(Buffer::default(), reader.format);
    decay.decays = decays.to_vec();
    let mut edits = vec![decay];
    let mut keys = Buffer::default();
    for layer in layers {
        let mut edit = Edit::removing(reader.removed(layer, cancel)?, reader.format);
        reader.rows(layer, cancel, |format, own| edit.records(format).extend_from_slice(own))?;
        edit.list_keys(&mut keys)?;
        edits.push(edit);
    }
    let is_since_first_layer = appended.is_none();
    if is_since_first_layer && !changed.are_all_among(&mut keys) {
        return Ok(None);
    }
    Ok(Some((edits, KeyChange { keys, is_since_first_layer })))
}

/// The `new` layers after the first, if their epochs say that they may stand for the served ones.
fn after_merge<'a>(served: &[Layer], new: &'a [Layer]) -> Option<&'a [Layer]> {
    let (first, later) = new.split_first()?;
    (served.first() == Some(first) && later.first()?.epoch > served.last()?.epoch).then_some(later)
}
