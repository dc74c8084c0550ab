//! The tables of one model, which are trained in one pass and saved in one commit.

use std::sync::Arc;

use super::{Config, KeyPartition, Table, Tier};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::runtime::Runtime;

/// It has one table so far. Its tables share a runtime, and are sharded over the same ranks.
pub struct TableSet {
    runtime: Arc<Runtime>,
    ranks: Ranks,
    default_table: Arc<Table>,
}

impl TableSet {
    /// The default table's name in a manifest.
    pub const DEFAULT_NAME: &str = "default";

    pub fn new(
        config: Config,
        tier: Option<Tier>,
        runtime: Arc<Runtime>,
        ranks: Ranks,
    ) -> Result<Arc<Self>> {
        let default_table = Table::new(config, tier, KeyPartition::of(&ranks), &runtime)?;
        Ok(Arc::new(Self { runtime, ranks, default_table }))
    }

    /// All in memory, and in this process.
    pub fn local(config: Config, runtime: Arc<Runtime>) -> Result<Arc<Self>> {
        Self::new(config, None, runtime, Ranks::default())
    }

    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    pub fn default_table(&self) -> &Arc<Table> {
        &self.default_table
    }
}
