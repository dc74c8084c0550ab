//! The names of a folder's files, and what one listing of them shows.

use std::collections::BTreeMap;

use super::commit::unreadable;
use super::{Folder, Manifest};
use crate::error::{Error, Result};

/// The extension of a manifest that has not been committed.
pub(super) const STAGED: &str = "tmp";

pub(super) fn manifest_name(number: u64) -> String {
    format!("manifest-{number:08}.json")
}

fn manifest_number(name: &str) -> Option<u64> {
    let number = name.strip_prefix("manifest-")?.strip_suffix(".json")?.parse().ok()?;
    (name == manifest_name(number)).then_some(number)
}

pub(super) fn data_name(number: u64, token: u64, part: usize, extension: &str) -> String {
    format!("{number:08}-{token:016x}-{part}.{extension}")
}

/// The commit that wrote it, if it is a data file. Only those are ever deleted, so a user's own
/// files are safe in the same folder.
pub(super) fn data_number(name: &str) -> Option<u64> {
    let (stem, extension) = name.split_once('.')?;
    let [number, token, part] = stem.split('-').collect::<Vec<_>>().try_into().ok()?;
    let number = number.parse().ok()?;
    let token = u64::from_str_radix(token, 16).ok()?;
    let is_known = ["rows", "keys", "safetensors", "graph", "digests", STAGED].contains(&extension);
    (is_known && name == data_name(number, token, part.parse().ok()?, extension)).then_some(number)
}

pub(super) struct Listing {
    /// The numbers of the manifests, oldest first.
    pub commits: Vec<u64>,
    /// Each data file, with the number of the commit that wrote it.
    pub data: BTreeMap<String, u64>,
}

impl Listing {
    pub fn of(folder: &dyn Folder) -> Result<Self> {
        let names = folder.list().map_err(unreadable(folder.path()))?;
        let mut commits: Vec<_> = names.iter().filter_map(|name| manifest_number(name)).collect();
        commits.sort_unstable();
        let data = names.into_iter().filter_map(|name| data_number(&name).map(|of| (name, of)));
        let listing = Self { commits, data: data.collect() };
        match folder.writer_state() {
            Some(writer) if writer.is_overtaken_by(listing.latest()) => {
                Err(concurrent_writer(folder, listing.latest()))
            }
            _ => Ok(listing),
        }
    }

    pub fn has_files_of(&self, manifest: &Manifest) -> bool {
        manifest.files().all(|file| self.data.contains_key(&file.name))
    }

    /// 0 if there is no commit.
    pub fn latest(&self) -> u64 {
        self.commits.last().copied().unwrap_or(0)
    }

    /// The manifests that are about to become that commit, or were when their writers died.
    pub fn staged(&self, number: u64) -> impl Iterator<Item = &String> {
        let is_staged = move |name: &&String| self.data[*name] == number && name.ends_with(STAGED);
        self.data.keys().filter(is_staged)
    }
}

pub(super) fn concurrent_writer(folder: &dyn Folder, number: u64) -> Error {
    let cause = format!(
        "another process is writing to this folder, and has made commit {number}; give each \
         writer a folder of its own"
    );
    Error::checkpoint(folder.path(), cause)
}
