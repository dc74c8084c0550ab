//! Gives a draft's manifest its name, on a folder that another writer may be using.
//!
//! pyarrow has no conditional write, and a rename there replaces what it finds. But it does fail
//! without its source. So each writer stages its manifest, and only then lists the folder. Of two,
//! at least one sees the other's, and removes it: after that, the other has either committed, which
//! a second listing shows, or cannot. No clock is trusted, and a writer that died blocks nobody.

use std::collections::HashSet;
use std::io;
use std::thread::sleep;
use std::time::Duration;

use super::commit::read_manifest;
use super::listing::{Listing, STAGED, concurrent_writer, data_number, manifest_name};
use super::{Draft, Manifest, random_token};
use crate::error::Result;

/// Two writers can each remove the other's staged manifest. Both then try again after a random
/// pause, whose limit doubles each time.
const ATTEMPTS: u32 = 8;
const FIRST_PAUSE_MS: u64 = 50;
/// An object store's rename is a copy, and one that has read its source can still land. This much
/// later, the writer that removed the source looks whether its own manifest is still in place.
const LATE_COPY: Duration = Duration::from_secs(1);

impl Draft {
    pub(super) fn publish(&self, manifest: &Manifest, text: &[u8]) -> Result<()> {
        let mut has_seen_other_writers = false;
        for attempt in 0..ATTEMPTS {
            let staged = self.write(STAGED, text)?.map(|file| file.name).unwrap_or_default();
            self.sync()?;
            let removed = self.remove_other_staged(manifest, &staged)?;
            has_seen_other_writers |= removed != Some(0);
            if removed.is_some() && self.rename(manifest, text, &staged)? {
                if has_seen_other_writers && !self.folder.is_exclusive() {
                    sleep(LATE_COPY);
                }
                return Ok(());
            }
            sleep(Duration::from_millis(random_token() % (FIRST_PAUSE_MS << attempt)));
        }
        Err(self.refuse("another process is writing to this folder, and keeps undoing this commit"))
    }

    /// How many staged manifests it has removed; `None` if another writer has removed this one.
    fn remove_other_staged(&self, manifest: &Manifest, staged: &str) -> Result<Option<usize>> {
        let listing = self.check_folder(manifest)?;
        if !listing.data.contains_key(staged) {
            return Ok(None);
        }
        let others: Vec<_> = listing.staged(self.number).filter(|name| *name != staged).collect();
        for name in &others {
            match self.folder.remove(name) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(self.failed(name)(cause));
                }
                _ => {}
            }
        }
        let is_staged = others.is_empty() || self.check_folder(manifest)?.data.contains_key(staged);
        Ok(is_staged.then_some(others.len()))
    }

    /// `false` if another writer has removed the staged manifest, and has not committed yet.
    fn rename(&self, manifest: &Manifest, text: &[u8], staged: &str) -> Result<bool> {
        let name = manifest_name(self.number);
        // A rename that reports a failure may have happened, or may yet happen.
        self.keep_files();
        self.folder.writer_state().inspect(|writer| writer.set_latest(self.number));
        let Err(cause) = self.folder.rename(staged, &name) else { return Ok(true) };
        let listing = Listing::of(&*self.folder)?;
        if listing.latest() >= self.number {
            let is_own = read_manifest(&*self.folder, self.number)? == text;
            return if is_own {
                Ok(true)
            } else {
                Err(concurrent_writer(&*self.folder, self.number))
            };
        }
        if listing.data.contains_key(staged) {
            return Err(self.failed(&name)(cause));
        }
        self.check_files(manifest, &listing).map(|()| false)
    }

    /// Lists it, and checks that the commit is still the next and would be complete.
    fn check_folder(&self, manifest: &Manifest) -> Result<Listing> {
        let listing = Listing::of(&*self.folder)?;
        if listing.latest() >= self.number {
            return Err(concurrent_writer(&*self.folder, listing.latest()));
        }
        self.check_files(manifest, &listing).map(|()| listing)
    }

    /// A file of an earlier commit is safe only while a manifest that names it is there: whoever
    /// removes that manifest later will see the staged one, and leave the files.
    fn check_files(&self, manifest: &Manifest, listing: &Listing) -> Result<()> {
        let listed = self.earlier().filter(|commit| listing.commits.contains(&commit.number));
        let inherited: HashSet<_> =
            listed.flat_map(|commit| commit.manifest.files()).map(|file| &file.name).collect();
        let is_safe = |name: &String| {
            listing.data.contains_key(name)
                && (data_number(name) == Some(self.number) || inherited.contains(name))
        };
        match manifest.files().find(|file| !is_safe(&file.name)) {
            None => Ok(()),
            Some(file) => Err(self.refuse(&format!(
                "another process has removed or retired {}, which this commit needs; nothing was \
                 committed",
                file.name
            ))),
        }
    }
}
