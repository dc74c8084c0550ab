//! The tables of one model, which are trained in one pass and saved in one commit.

use std::sync::Arc;

use super::tier::Sharing;
use super::{Config, ExclusiveTable, KeyPartition, Table, Tier};
use crate::distributed::Ranks;
use crate::error::{Error, Result, require};
use crate::runtime::{Cancel, Runtime};

/// Its tables share a runtime and a memory limit, and are sharded over the same ranks. They are
/// numbered from 0, which is the default table.
pub struct TableSet {
    runtime: Arc<Runtime>,
    ranks: Ranks,
    names: Vec<String>,
    tables: Vec<Arc<Table>>,
    pub(super) sharing: Sharing,
}

impl TableSet {
    pub const DEFAULT_NAME: &str = "default";

    /// The default table must come first.
    pub fn new(
        configs: Vec<(String, Config)>,
        tier: Option<Tier>,
        runtime: Arc<Runtime>,
        ranks: Ranks,
    ) -> Result<Arc<Self>> {
        let (names, configs): (Vec<_>, Vec<_>) = configs.into_iter().unzip();
        require!(
            names.first().is_some_and(|name| name == Self::DEFAULT_NAME)
                && (1..names.len()).all(|at| !names[..at].contains(&names[at])),
            "the tables need distinct names, of which the first is '{}'",
            Self::DEFAULT_NAME
        );
        let open = |config| {
            let tier =
                tier.as_ref().map(|tier| tier.for_another_table(tier.total / names.len() as u64));
            Table::new(config, tier, KeyPartition::of(&ranks), &runtime)
        };
        let tables = configs.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Arc::new(Self { runtime, ranks, names, tables, sharing: Sharing::default() }))
    }

    /// Only a default table, all in memory, and in this process.
    pub fn local(config: Config, runtime: Arc<Runtime>) -> Result<Arc<Self>> {
        Self::new(vec![(Self::DEFAULT_NAME.into(), config)], None, runtime, Ranks::default())
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn tables(&self) -> &[Arc<Table>] {
        &self.tables
    }

    pub fn default_table(&self) -> &Arc<Table> {
        &self.tables[0]
    }

    pub fn number_of(&self, name: &str) -> Result<usize> {
        self.names.iter().position(|known| known == name).ok_or_else(|| {
            let known = self.names.join(", ");
            Error::Argument(format!("there is no table '{name}'; the tables are: {known}"))
        })
    }

    /// Every table's exclusive lock, by rising number. Fails if a pass is open.
    pub fn lock_exclusive(&self, cancel: &Cancel) -> Result<Vec<ExclusiveTable<'_>>> {
        self.tables.iter().map(|table| table.lock_exclusive(cancel)).collect()
    }

    /// As [`Self::lock_exclusive`], but pulls go on, except while a row is being changed.
    pub fn lock_for_save(&self, cancel: &Cancel) -> Result<Vec<ExclusiveTable<'_>>> {
        self.tables.iter().map(|table| table.lock_for_save(cancel)).collect()
    }

    /// Empty tables like these, to be filled and then given to [`ExclusiveTable::replace`]. The
    /// memory limit is divided to suit the number of `keys` that each will get on this rank.
    pub fn empty_like(&self, keys: &[u64]) -> Result<Vec<Table>> {
        self.tables
            .iter()
            .zip(self.tiers_for(keys))
            .map(|(table, tier)| table.empty_like(tier))
            .collect()
    }
}
