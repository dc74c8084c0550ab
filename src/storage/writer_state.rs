//! What a writer that keeps its folder open remembers from one commit to the next.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::Manifest;
use crate::runtime::lock;

#[derive(Default)]
pub struct WriterState {
    /// The latest commit that it has found or made. With this it notices another's commit, where
    /// no lock has kept that out.
    latest: Mutex<Option<u64>>,
    /// The commits that are kept however old they are, with the manifests that have been read.
    pinned: Mutex<BTreeMap<u64, Option<Manifest>>>,
}

impl WriterState {
    /// From now on no save retires these commits. It replaces any earlier list.
    pub fn pin(&self, numbers: &[u64]) {
        let mut pinned = lock(&self.pinned);
        let kept = numbers.iter().map(|number| (*number, pinned.remove(number).flatten()));
        *pinned = kept.collect();
    }

    pub(super) fn is_pinned(&self, number: u64) -> bool {
        lock(&self.pinned).contains_key(&number)
    }

    pub(super) fn pinned_manifest(&self, number: u64) -> Option<Manifest> {
        lock(&self.pinned).get(&number)?.clone()
    }

    /// So that a long history does not cost each save a request for each of its manifests.
    pub(super) fn remember_if_pinned(&self, number: u64, manifest: &Manifest) {
        lock(&self.pinned).entry(number).and_modify(|known| *known = Some(manifest.clone()));
    }

    pub(super) fn set_latest(&self, number: u64) {
        *lock(&self.latest) = Some(number);
    }

    /// The first listing is believed.
    pub(super) fn is_overtaken_by(&self, listed: u64) -> bool {
        *lock(&self.latest).get_or_insert(listed) < listed
    }
}
