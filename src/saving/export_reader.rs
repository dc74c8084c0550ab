//! Finds a folder's chain of exports, and reads one table of one of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::layer::read_keys;
use super::manifest::{StoredTable, check_table_names};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{Commit, ExportDtype, FileEntry, Folder, Kind, StoredColumn};
use crate::table::{Config, ExportFormat};

/// As a manifest has them, for a table whose vectors have this format.
pub(super) fn row_groups(format: ExportFormat) -> BTreeMap<String, Vec<StoredColumn>> {
    format.row_groups().map(|format| (format.group().into(), format.columns())).collect()
}

/// The folder's latest export and its ancestors there, oldest first, back to one that `is_first`.
pub(super) fn chain(
    folder: &Arc<dyn Folder>,
    is_first: impl Fn(&Commit) -> bool,
) -> Result<Vec<Commit>> {
    let mut oldest = Commit::open(folder, None)?;
    if oldest.manifest.kind == Kind::Checkpoint {
        return Err(oldest.refuse("this is a checkpoint, not a serving export; see save_base()"));
    }
    let mut chain = Vec::new();
    for number in Commit::numbers(&**folder)?.into_iter().rev() {
        if is_first(&oldest) || oldest.manifest.parent.is_none() {
            break;
        }
        if number < oldest.number {
            let earlier = Commit::open(folder, Some(number))?;
            if oldest.manifest.parent.as_ref() == Some(&earlier.manifest.id) {
                chain.push(std::mem::replace(&mut oldest, earlier));
            }
        }
    }
    chain.push(oldest);
    chain.reverse();
    Ok(chain)
}

/// The folder's latest base, and the deltas that follow it there.
pub(super) fn base_and_deltas(folder: &Arc<dyn Folder>) -> Result<(Commit, Vec<Commit>)> {
    let mut deltas = chain(folder, |commit| commit.manifest.parent.is_none())?;
    let base = deltas.remove(0);
    check_has_no_parent(&base).map(|()| (base, deltas))
}

pub(super) fn check_has_no_parent(commit: &Commit) -> Result<()> {
    let Some(parent) = &commit.manifest.parent else { return Ok(()) };
    Err(commit.refuse(format!("this is a delta on export {parent}; open the base, and apply it")))
}

pub(super) struct ExportReader<'a> {
    pub stored: StoredTable<'a>,
    /// Of the keys with a vector.
    pub format: ExportFormat,
}

impl<'a> ExportReader<'a> {
    /// One for each of `names`, which are those of the base's tables.
    pub fn open_all(commit: &'a Commit, names: &[String]) -> Result<Vec<Self>> {
        check_table_names(commit, names, "the base")?;
        names.iter().map(|name| Self::open(StoredTable::find(commit, name)?)).collect()
    }

    fn open(stored: StoredTable<'a>) -> Result<Self> {
        let (embedx_dim, expand_dim) = (stored.entry.embedx_dim, stored.entry.expand_embed_dim);
        Config::new(embedx_dim, expand_dim).layout().map_err(|error| stored.refuse(error))?;
        let formats = ExportDtype::ALL.map(|dtype| ExportFormat { dtype, embedx_dim, expand_dim });
        let format = formats.into_iter().find(|&format| stored.entry.groups == row_groups(format));
        let format =
            format.ok_or_else(|| stored.refuse("its columns are not those of an export"))?;
        Ok(Self { stored, format })
    }

    /// For a delta: fails unless it has its base's `format`.
    pub fn check_format(&self, format: ExportFormat) -> Result<()> {
        if self.format != format {
            return Err(self.stored.refuse("its columns are not those of the base"));
        }
        Ok(())
    }

    /// The rates that come after the first `known`.
    pub fn decays_after(&self, known: usize) -> &'a [f64] {
        self.stored.entry.clock.decays.get(known..).unwrap_or_default()
    }

    pub fn removed(&self, cancel: &Cancel) -> Result<Vec<u64>> {
        let files = self.stored.entry.layers.iter().flat_map(|layer| &layer.removed);
        read_keys(self.stored.commit, files, cancel)
    }

    /// Also checks the files' sizes, so that memory may be taken for that many.
    pub fn count_records(&self) -> Result<u64> {
        self.stored.commit.check_sizes_of(self.files().map(|(_, file)| file))?;
        Ok(self.files().map(|(format, file)| file.bytes / format.record_bytes() as u64).sum())
    }

    /// Gives `take` all records, some of one format at a time. Whatever it made of them must be
    /// thrown away after an error.
    pub fn read(
        &self,
        cancel: &Cancel,
        mut take: impl FnMut(ExportFormat, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.files().try_for_each(|(format, file)| {
            self.stored.commit.stream(file, format.record_bytes(), cancel, |all| take(format, all))
        })
    }

    fn files(&self) -> impl Iterator<Item = (ExportFormat, &'a FileEntry)> {
        self.stored.entry.layers.iter().flat_map(|layer| {
            self.format.row_groups().flat_map(|format| {
                layer.rows.get(format.group()).into_iter().flatten().map(move |file| (format, file))
            })
        })
    }
}
