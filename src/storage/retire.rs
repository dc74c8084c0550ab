//! Deletes old manifests, and the data files that a listing and readable manifests prove unused.
//!
//! What cannot be proved or removed now is tried again by the next commit.

use std::collections::HashSet;
use std::io;

use super::commit::read_manifest;
use super::listing::{Listing, concurrent_writer, manifest_name};
use super::{Commit, Draft, Manifest};
use crate::error::Result;

impl Draft {
    /// What a crash left behind may be the very space that this commit needs. But without a lock it
    /// may be another writer's upload, and with no commit at all, a model that lost its manifest.
    pub(super) fn remove_leftovers(&self, listing: &Listing) {
        if self.folder.is_exclusive() && !self.earlier.is_empty() {
            let _ = self.remove_unused(listing, &Vec::from_iter(&self.earlier), None);
        }
    }

    /// The commit has been made. The only error is that another writer's has taken its place.
    pub(super) fn retire(&self, oldest_kept: u64, new: &Manifest, text: &[u8]) -> Result<()> {
        let is_pinned =
            |number| self.folder.writer_state().is_some_and(|own| own.is_pinned(number));
        let (kept, retired): (Vec<_>, Vec<_>) = self
            .earlier
            .iter()
            .partition(|(number, _)| *number >= oldest_kept || is_pinned(*number));
        // Oldest first: a rollback's commit must outlast those that it has abandoned.
        let remove = |(number, _): &(u64, _)| self.folder.remove(&manifest_name(*number));
        if retired.into_iter().try_for_each(remove).is_err() {
            return Ok(());
        }
        let Ok(listing) = Listing::of(&*self.folder) else { return Ok(()) };
        if !self.folder.is_exclusive() {
            // An object store's rename is a copy, which can end after its source was removed.
            match read_manifest(&*self.folder, self.number) {
                Ok(found) if found == text => {}
                Ok(_) => return Err(concurrent_writer(&*self.folder, self.number)),
                Err(_) => return Ok(()),
            }
            // Another writer may be at work, and building on a commit that was just retired.
            let own: HashSet<_> = new.files().map(|file| &file.name).collect();
            if listing.data.iter().any(|(name, of)| *of >= self.number && !own.contains(name)) {
                return Ok(());
            }
        }
        let _ = self.remove_unused(&listing, &kept, Some(new));
        Ok(())
    }

    fn remove_unused(
        &self,
        listing: &Listing,
        kept: &[&(u64, Option<Commit>)],
        new: Option<&Manifest>,
    ) -> io::Result<()> {
        let known = kept.iter().map(|(number, _)| *number).chain(new.map(|_| self.number));
        let kept = kept.iter().map(|(_, commit)| Some(&commit.as_ref()?.manifest));
        // Nobody can say which files a manifest needs without having read it.
        let Some(kept) = kept.collect::<Option<Vec<_>>>() else { return Ok(()) };
        if !known.eq(listing.commits.iter().copied()) {
            return Ok(());
        }
        let used: HashSet<_> =
            kept.into_iter().chain(new).flat_map(Manifest::files).map(|file| &file.name).collect();
        // A later commit's files are those of a manifest that is missing.
        let is_unused = |name: &&String| listing.data[*name] <= self.number && !used.contains(name);
        let unused: Vec<_> = listing.data.keys().filter(is_unused).collect();
        if !unused.is_empty() {
            // Otherwise a crash could bring a retired manifest back without its files.
            self.folder.sync()?;
        }
        unused.iter().try_for_each(|name| self.folder.remove(name))
    }
}
