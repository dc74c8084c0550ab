//! Reads an export into ordinary tables, to be looked into. Unlike a serving table, those keep each
//! key's slot, and can be scanned.

use std::sync::Arc;

use super::export_reader::{ExportReader, base_and_deltas};
use super::manifest::table_names;
use crate::distributed::Ranks;
use crate::error::Result;
use crate::optimizer::{Optimizer, Rule};
use crate::runtime::{Cancel, Runtime};
use crate::storage::Folder;
use crate::table::{Config, ExclusiveTable, ExportFormat, RecordBlock, TableSet};

/// The folder's latest base with the deltas that follow it there, as float32 tables.
pub fn widen_export(
    folder: &Arc<dyn Folder>,
    runtime: Arc<Runtime>,
    cancel: &Cancel,
) -> Result<Arc<TableSet>> {
    let (base, deltas) = base_and_deltas(folder)?;
    let names = table_names(&base);
    let formats: Vec<_> =
        ExportReader::open_all(&base, &names)?.iter().map(|reader| reader.format).collect();
    let configs = names.iter().cloned().zip(formats.iter().map(config_for)).collect();
    let tables = TableSet::new(configs, None, runtime, Ranks::default())?;
    let mut locked = tables.lock_exclusive(cancel)?;
    for export in std::iter::once(&base).chain(&deltas) {
        let readers = ExportReader::open_all(export, &names)?;
        for ((reader, &format), exclusive) in readers.iter().zip(&formats).zip(&mut locked) {
            reader.check_format(format)?;
            apply(reader, exclusive, cancel)?;
        }
    }
    drop(locked);
    Ok(tables)
}

fn config_for(format: &ExportFormat) -> Config {
    // This rule has no state, and any threshold keeps vectors apart from their heads.
    let optimizer = Optimizer { rule: Rule::Sgd, ..Optimizer::default() };
    Config {
        optimizer,
        embedx_optimizer: optimizer,
        embedx_threshold: f32::INFINITY,
        ..Config::new(format.embedx_dim, format.expand_dim)
    }
}

fn apply(
    reader: &ExportReader<'_>,
    exclusive: &mut ExclusiveTable<'_>,
    cancel: &Cancel,
) -> Result<()> {
    exclusive.remove(&reader.removed(cancel)?, cancel)?;
    for &rate in reader.decays_after(exclusive.clock().decays.len()) {
        exclusive.decay(rate);
    }
    let decays = exclusive.clock().decays.len() as u32;
    let table = exclusive.table();
    let mut words = Vec::new();
    reader.read(cancel, |stored, records| {
        let format = &table.formats()[usize::from(stored.has_vector())];
        words.clear();
        words.try_reserve(records.len() / stored.record_bytes() * format.words)?;
        stored.decode(records, format, decays, &mut words);
        exclusive.put(RecordBlock { format, words: &words })
    })
}
