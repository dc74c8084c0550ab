//! What later checkpoints and deltas must know, beyond the rows: earlier ones, and removals since.

use crate::storage::random_token;

/// The folders that a table can go on saving to incrementally.
const MOST_SAVES: usize = 4;

/// The latest export.
#[derive(Clone)]
pub struct Published {
    pub id: String,
    pub is_float16: bool,
    /// Rows that last changed in this epoch or before have had their chance of a delta.
    pub considered: u32,
    /// An error kept some exported rows from being marked so, and any key may be one of them.
    pub has_unmarked: bool,
}

pub struct Journal {
    /// The id and epoch of checkpoints that a later one can build on, oldest first.
    saves: Vec<(String, u32)>,
    /// The keys removed since the oldest of those, by epoch.
    removals: Vec<(u32, Vec<u64>)>,
    pub published: Option<Published>,
    /// Exported keys that have been removed since the latest export.
    pub withdrawn: Vec<u64>,
    /// Sets the ids of this table's exports apart from those of an equal table.
    pub lineage: u64,
}

impl Default for Journal {
    fn default() -> Self {
        let (saves, removals, withdrawn) = Default::default();
        Self { saves, removals, published: None, withdrawn, lineage: random_token() }
    }
}

impl Journal {
    /// `len` is the number of keys that are left.
    pub(super) fn note_removals(&mut self, epoch: u32, keys: Vec<u64>, served: &[u64], len: u64) {
        if let Some(published) = &self.published {
            self.withdrawn.extend(if published.has_unmarked { &keys } else { served });
        }
        match self.removals.last_mut() {
            Some((latest, earlier)) if *latest == epoch => earlier.extend(keys),
            _ => self.removals.push((epoch, keys)),
        }
        self.trim();
        // Past this size, a full checkpoint costs little more than the removals would.
        let most = (len as usize).max(1 << 16);
        while self.removals.iter().map(|(_, keys)| keys.len()).sum::<usize>() > most {
            self.saves.remove(0);
            self.trim();
        }
    }

    /// `parent` is the checkpoint that this one has replaced in its folder.
    pub fn note_save(&mut self, id: &str, epoch: u32, parent: Option<&str>) {
        self.saves.retain(|(id, _)| Some(id.as_str()) != parent);
        self.saves.push((id.to_owned(), epoch));
        self.saves.drain(..self.saves.len().saturating_sub(MOST_SAVES));
        self.trim();
    }

    /// The next checkpoint, in whatever folder, is then a full one.
    pub fn forget_saves(&mut self) {
        (self.saves, self.removals) = Default::default();
    }

    /// The checkpoints since which the table knows every change.
    pub fn known_saves(&self) -> Vec<String> {
        self.saves.iter().map(|(id, _)| id.clone()).collect()
    }

    pub fn removed_after(&self, epoch: u32) -> Vec<u64> {
        let later = self.removals.iter().filter(|(when, _)| *when > epoch);
        later.flat_map(|(_, keys)| keys).copied().collect()
    }

    fn trim(&mut self) {
        let oldest = self.saves.first().map(|&(_, epoch)| epoch);
        self.removals.retain(|(when, _)| oldest.is_some_and(|oldest| *when > oldest));
    }
}
