//! The one way in which a commit changes: its manifest is replaced by one that names other files.

use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::Arc;

use super::commit::{read_manifest, unreadable};
use super::listing::{Listing, STAGED, data_number, manifest_name};
use super::{Commit, Draft, FileEntry, Folder, Manifest};
use crate::error::{Error, Result};

/// All that a folder has.
pub struct Inventory {
    folder: Arc<dyn Folder>,
    /// Oldest first.
    pub commits: Vec<Commit>,
    /// The data files that no manifest names.
    pub leftovers: Vec<String>,
}

impl Inventory {
    /// Fails if a manifest is damaged, since nobody could then say what its files are.
    pub fn of(folder: &Arc<dyn Folder>) -> Result<Self> {
        let listing = Listing::of(&**folder)?;
        let open =
            |&number: &u64| Commit::decode(folder, number, &read_manifest(&**folder, number)?)?;
        let commits: Vec<_> = listing.commits.iter().map(open).collect::<Result<_>>()?;
        let named: HashSet<_> = commits
            .iter()
            .flat_map(|commit| commit.manifest.files())
            .map(|file| &file.name)
            .collect();
        let leftovers = listing.data.into_keys().filter(|name| !named.contains(name)).collect();
        Ok(Self { folder: Arc::clone(folder), commits, leftovers })
    }

    /// A leftover of a later commit may be that of a lost manifest, which can yet be restored.
    pub fn is_garbage(&self, leftover: &str) -> bool {
        data_number(leftover) <= self.commits.last().map(|latest| latest.number)
    }

    /// Gives `take` a leftover in pieces, each of which repeats the last `overlap` bytes.
    pub fn read_leftover(
        &self,
        name: &str,
        overlap: usize,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let path = self.folder.path().join(name);
        let mut source = self.folder.open(name).map_err(unreadable(&path))?;
        let mut piece = Vec::new();
        while source.by_ref().take(1 << 20).read_to_end(&mut piece).map_err(unreadable(&path))? > 0
        {
            take(&piece)?;
            piece.drain(..piece.len().saturating_sub(overlap));
        }
        Ok(())
    }

    /// For files of this commit's number, or for its manifest.
    pub fn amend(&self, number: u64) -> Draft {
        Draft::new(&self.folder, number, Vec::new())
    }

    /// The manifests are made durable first, or a crash could bring back one that names the files.
    pub fn remove_leftovers(&self, is_unwanted: impl Fn(&str) -> bool) -> Result<()> {
        let sync = || self.folder.sync().map_err(Error::unwritable(self.folder.path()));
        sync()?;
        for name in self.leftovers.iter().filter(|name| is_unwanted(name)) {
            match self.folder.remove(name) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(Error::unwritable(&self.folder.path().join(name))(cause));
                }
                _ => {}
            }
        }
        sync()
    }
}

impl FileEntry {
    /// That of the commit that wrote it.
    pub fn number(&self) -> u64 {
        data_number(&self.name).unwrap_or_default()
    }
}

impl Draft {
    /// Puts the manifest in the place of that of its number. Its files must be durable.
    pub fn replace_manifest(self, manifest: &Manifest) -> Result<()> {
        let name = manifest_name(self.number);
        let text = manifest.encode().map_err(|cause| self.failed(&name)(cause.into()))?;
        let staged = self.write(STAGED, text.as_bytes())?.map(|file| file.name).unwrap_or_default();
        self.release_files()?;
        self.folder.replace(&staged, &name).map_err(self.failed(&name))
    }
}
