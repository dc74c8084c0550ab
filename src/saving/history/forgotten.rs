//! The delta that makes servers drop keys, without naming them.
//!
//! It lists salted digests, and a server looks for those of its own keys.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::Arc;

use super::Eraser;
use super::key_set::KeySet;
use crate::error::Result;
use crate::runtime::Cancel;
use crate::saving::layer::read_keys;
use crate::storage::{
    Commit, Draft, Feature, Folder, Forgotten, Kind, Layer, Manifest, random_token,
};

/// SipHash-2-4 of the key's bytes. XXH3 would not do: on 8 bytes it can be inverted.
#[allow(deprecated, reason = "its successor does not promise to stay the same function")]
fn digest(salt: u128, key: u64) -> u64 {
    let mut hasher = std::hash::SipHasher::new_with_keys((salt >> 64) as u64, salt as u64);
    hasher.write(&key.to_le_bytes());
    hasher.finish()
}

pub(super) fn random_bits() -> u128 {
    u128::from(random_token()) << 64 | u128::from(random_token())
}

/// The keys that a delta makes one table drop.
pub(in crate::saving) struct DigestList {
    salt: u128,
    digests: KeySet,
}

impl DigestList {
    pub fn read(commit: &Commit, table: &str, cancel: &Cancel) -> Result<Option<Self>> {
        let Some(Forgotten { salt, digests }) = &commit.manifest.forgotten else { return Ok(None) };
        let Some(file) = digests.get(table) else { return Ok(None) };
        let salt = u128::from_str_radix(salt, 16);
        let salt = salt.map_err(|_| commit.refuse("the salt of its digests is no number"))?;
        Ok(Some(Self { salt, digests: KeySet::new(read_keys(commit, [file], cancel)?)? }))
    }

    pub fn contains(&self, key: u64) -> bool {
        self.digests.contains(digest(self.salt, key))
    }
}

impl Eraser {
    /// Commits a delta on the folder's latest export, which only drops the keys. Returns its id.
    pub fn publish(&self, folder: &Arc<dyn Folder>) -> Result<String> {
        let (draft, mut manifest) = copy_of_latest(folder)?;
        if manifest.kind == Kind::Checkpoint {
            return Err(draft.refuse("the folder holds checkpoints, not serving exports"));
        }
        let mut digests = BTreeMap::new();
        for (name, table) in &mut manifest.tables {
            let own = self.keys_of(name).keys().iter().map(|&key| digest(self.salt, key));
            let mut own: Vec<_> = own.collect();
            // In the keys' order, they would tell something of the keys.
            own.sort_unstable();
            let file = draft.write("digests", bytemuck::cast_slice(&own))?;
            digests.extend(file.map(|file| (name.clone(), file)));
            table.keys = 0;
            let epoch = table.clock.epoch;
            table.layers = vec![Layer { epoch, removed: Vec::new(), rows: BTreeMap::new() }];
        }
        if manifest.forgotten.replace(Forgotten { salt: self.name(), digests }).is_none() {
            manifest.requires.push(Feature::Forgotten.name().into());
        }
        // It has only files of its own, so that it can be set aside alone.
        (manifest.tensors, manifest.graph) = (None, None);
        manifest.kind = Kind::Delta;
        manifest.parent = Some(std::mem::replace(&mut manifest.id, new_id()));
        draft.commit(&manifest, 0).map(|()| manifest.id)
    }
}

/// Commits the folder's latest checkpoint again under a new id, and retires none. With `export`,
/// the next delta follows that one. Returns the commit's number.
pub fn repeat_checkpoint(folder: &Arc<dyn Folder>, export: Option<&str>) -> Result<u64> {
    let (draft, mut manifest) = copy_of_latest(folder)?;
    manifest.id = new_id();
    if let Some(export) = export {
        let all = manifest.tables.values_mut().filter_map(|table| table.exports.as_mut());
        all.for_each(|exports| exports.latest = export.into());
    }
    let number = draft.number;
    draft.commit(&manifest, 0).map(|()| number)
}

fn copy_of_latest(folder: &Arc<dyn Folder>) -> Result<(Draft, Manifest)> {
    let draft = Draft::begin(folder)?;
    let latest = Commit::open(folder, None)?.manifest;
    Ok((draft, Manifest { revision: 0, erased_by: None, ..latest }))
}

fn new_id() -> String {
    format!("{:032x}", random_bits())
}
