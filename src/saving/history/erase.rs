//! Erases keys from every commit of a folder.
//!
//! A file that has one is copied without it. Then each manifest that names the file is replaced, and
//! last the file is removed. So every commit is whole at every moment, with the keys or without.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3Default;

use super::forgotten::random_bits;
use super::key_set::KeySet;
use super::records::{KEY_BYTES, RecordLayout, key_of};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::saving::manifest::StoredTable;
use crate::storage::{Commit, FileEntry, Folder, Inventory, Kind, Manifest, TableEntry};

/// The keys to forget.
pub struct Eraser {
    /// Those of every table.
    common: KeySet,
    /// With the common ones.
    by_table: BTreeMap<String, KeySet>,
    /// For files whose table is unknown.
    all: KeySet,
    pub(super) salt: u128,
}

/// What has been read of one folder, by file.
#[derive(Default)]
pub struct Findings(HashMap<String, Finding>);

#[derive(Default)]
struct Finding {
    keys: Vec<u64>,
    /// The size and the checksum of the file without those.
    rest: (u64, String),
}

impl Findings {
    pub fn keys(&self) -> BTreeSet<u64> {
        self.0.values().flat_map(|finding| finding.keys.iter().copied()).collect()
    }

    fn keys_in(&self, name: &str) -> &[u64] {
        self.0.get(name).map_or(&[], |finding| &finding.keys)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Erased {
    pub commits: u64,
    /// Those that had a key.
    pub files: u64,
}

/// A file of rows or of keys.
struct KeyedFile<'a> {
    stored: StoredTable<'a>,
    file: &'a FileEntry,
    record_bytes: usize,
    extension: &'static str,
}

/// By a file's name, the one that takes its place; none if nothing is left of it.
type Replacements = HashMap<String, Option<FileEntry>>;

impl Eraser {
    pub fn new(common: &[u64], by_table: &BTreeMap<String, Vec<u64>>) -> Result<Self> {
        let with_common = |own: &[u64]| KeySet::new([common, own].concat());
        let of_tables = by_table.iter().map(|(name, own)| Ok((name.clone(), with_common(own)?)));
        Ok(Self {
            common: with_common(&[])?,
            by_table: of_tables.collect::<Result<_>>()?,
            all: with_common(&by_table.values().flatten().copied().collect::<Vec<_>>())?,
            salt: random_bits(),
        })
    }

    pub(super) fn keys_of(&self, table: &str) -> &KeySet {
        self.by_table.get(table).unwrap_or(&self.common)
    }

    /// As its delta and the manifests that it changes have it.
    pub(super) fn name(&self) -> String {
        format!("{:032x}", self.salt)
    }

    /// Reads the files that `findings` does not know yet. It changes nothing.
    pub fn search(
        &self,
        folder: &Arc<dyn Folder>,
        findings: &mut Findings,
        cancel: &Cancel,
    ) -> Result<Inventory> {
        let inventory = Inventory::of(folder)?;
        for keyed in keyed_files(&inventory.commits)? {
            if !findings.0.contains_key(&keyed.file.name) {
                let (mut bytes, mut hasher) = (0, Xxh3Default::new());
                let keys = self.filter(&keyed, cancel, |kept| {
                    bytes += kept.len() as u64;
                    hasher.update(kept);
                    Ok(())
                })?;
                let rest = (bytes, format!("{:016x}", hasher.digest()));
                findings.0.insert(keyed.file.name.clone(), Finding { keys, rest });
            }
        }
        for name in &inventory.leftovers {
            if (name.ends_with(".rows") || name.ends_with(".keys"))
                && !findings.0.contains_key(name)
            {
                let keys = self.search_leftover(&inventory, name, cancel)?;
                findings.0.insert(name.clone(), Finding { keys, ..Finding::default() });
            }
        }
        Ok(inventory)
    }

    /// Makes every commit one without the keys. The old files stay until [`Self::remove_files`].
    pub fn rewrite(
        &self,
        folder: &Arc<dyn Folder>,
        findings: &mut Findings,
        cancel: &Cancel,
    ) -> Result<Erased> {
        let inventory = self.search(folder, findings, cancel)?;
        let files = keyed_files(&inventory.commits)?;
        let by_contents: HashMap<_, _> = (files.iter().map(|keyed| keyed.file))
            .filter(|file| findings.keys_in(&file.name).is_empty())
            .map(|file| ((file.number(), file.bytes, &file.xxh3), file))
            .collect();
        let mut replacements = Replacements::new();
        for keyed in &files {
            let Finding { keys, rest: (bytes, xxh3) } = &findings.0[&keyed.file.name];
            if !keys.is_empty() {
                // An attempt that was cut short may have given some commits the copy already.
                let copy = match by_contents.get(&(keyed.file.number(), *bytes, xxh3)) {
                    Some(&copy) => Some(copy.clone()),
                    None => self.copy_without_keys(&inventory, keyed, cancel)?,
                };
                replacements.insert(keyed.file.name.clone(), copy);
            }
        }
        let mut commits = 0;
        for commit in inventory.commits.iter().rev() {
            if commit.manifest.files().any(|file| replacements.contains_key(&file.name)) {
                cancel.check()?;
                let manifest = self.amended(commit, findings, &replacements);
                inventory.amend(commit.number).replace_manifest(&manifest)?;
                commits += 1;
            }
        }
        let copies = replacements.into_values().flatten();
        findings.0.extend(copies.map(|copy| (copy.name, Finding::default())));
        let files = findings.0.values().filter(|finding| !finding.keys.is_empty()).count() as u64;
        Ok(Erased { commits, files })
    }

    /// Removes the files that have a key and that no commit names any more.
    pub fn remove_files(folder: &Arc<dyn Folder>, findings: &Findings) -> Result<()> {
        let inventory = Inventory::of(folder)?;
        inventory.remove_leftovers(|name| {
            inventory.is_garbage(name) || !findings.keys_in(name).is_empty()
        })
    }

    /// Gives `keep` the records that stay, and returns the keys of the others.
    fn filter(
        &self,
        keyed: &KeyedFile<'_>,
        cancel: &Cancel,
        mut keep: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Vec<u64>> {
        let &KeyedFile { stored, file, record_bytes, .. } = keyed;
        let unwanted = self.keys_of(stored.name);
        let mut found = Vec::new();
        let mut kept = Vec::new();
        stored.commit.stream(file, record_bytes, cancel, |piece| {
            let mut start = 0;
            kept.clear();
            for (number, key) in piece.chunks_exact(record_bytes).map(key_of).enumerate() {
                if unwanted.contains(key) {
                    found.push(key);
                    kept.extend_from_slice(&piece[start..number * record_bytes]);
                    start = (number + 1) * record_bytes;
                }
            }
            if start == 0 {
                return keep(piece);
            }
            kept.extend_from_slice(&piece[start..]);
            keep(&kept)
        })?;
        Ok(found)
    }

    /// Nothing says how long its records are, so a key may be anywhere.
    fn search_leftover(
        &self,
        inventory: &Inventory,
        name: &str,
        cancel: &Cancel,
    ) -> Result<Vec<u64>> {
        let mut found = BTreeSet::new();
        inventory.read_leftover(name, KEY_BYTES - 1, |piece| {
            found
                .extend(piece.windows(KEY_BYTES).map(key_of).filter(|&key| self.all.contains(key)));
            cancel.check()
        })?;
        Ok(found.into_iter().collect())
    }

    fn copy_without_keys(
        &self,
        inventory: &Inventory,
        keyed: &KeyedFile<'_>,
        cancel: &Cancel,
    ) -> Result<Option<FileEntry>> {
        let draft = inventory.amend(keyed.file.number());
        let mut series = draft.series(keyed.extension).in_one_file();
        self.filter(keyed, cancel, |kept| series.append(kept))?;
        let copy = series.finish()?.pop();
        draft.release_files().map(|()| copy)
    }

    fn amended(
        &self,
        commit: &Commit,
        findings: &Findings,
        replacements: &Replacements,
    ) -> Manifest {
        let mut manifest = commit.manifest.clone();
        manifest.revision = manifest.revision.saturating_add(1);
        manifest.erased_by = Some(self.name());
        for table in manifest.tables.values_mut() {
            table.keys = table.keys.saturating_sub(count_lost(table, manifest.kind, findings));
            let of_layers = (table.layers.iter_mut())
                .flat_map(|layer| layer.rows.values_mut().chain([&mut layer.removed]));
            for files in of_layers.chain(table.exports.as_mut().map(|all| &mut all.withdrawn)) {
                let replace =
                    |file: FileEntry| replacements.get(&file.name).cloned().unwrap_or(Some(file));
                *files = std::mem::take(files).into_iter().filter_map(replace).collect();
            }
        }
        manifest
    }
}

/// By how much the table's count of keys falls.
fn count_lost(table: &TableEntry, kind: Kind, findings: &Findings) -> u64 {
    let mut present = HashSet::<&u64>::new();
    for layer in &table.layers {
        if kind == Kind::Checkpoint {
            let removed = layer.removed.iter().flat_map(|file| findings.keys_in(&file.name));
            removed.for_each(|key| _ = present.remove(key));
        }
        present.extend(layer.rows.values().flatten().flat_map(|file| findings.keys_in(&file.name)));
    }
    present.len() as u64
}

/// Each once, however many commits share it.
fn keyed_files(commits: &[Commit]) -> Result<Vec<KeyedFile<'_>>> {
    let mut files = BTreeMap::new();
    for commit in commits {
        for (name, entry) in &commit.manifest.tables {
            let stored = StoredTable { commit, name, entry };
            let withdrawn = entry.exports.iter().flat_map(|exports| &exports.withdrawn);
            for file in entry.layers.iter().flat_map(|layer| &layer.removed).chain(withdrawn) {
                let keyed = KeyedFile { stored, file, record_bytes: KEY_BYTES, extension: "keys" };
                files.insert(&file.name, keyed);
            }
            for (group, own) in entry.layers.iter().flat_map(|layer| &layer.rows) {
                let record_bytes = RecordLayout::of(stored, group)?.bytes;
                for file in own {
                    files.insert(
                        &file.name,
                        KeyedFile { stored, file, record_bytes, extension: "rows" },
                    );
                }
            }
        }
    }
    Ok(files.into_values().collect())
}
