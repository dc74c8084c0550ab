//! What a commit's manifest says of its tables: how it is put together, and looked into.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::Extras;
use crate::error::{Error, Result};
use crate::storage::{Commit, Draft, ExportDtype, Feature, Kind, Manifest, TableEntry};
use crate::table::{Config, TableSet};

/// Everything in a manifest that is known before the rows are written, but the tables' entries.
pub(super) struct Heading {
    kind: Kind,
    /// By table number.
    names: Vec<String>,
    /// Those that the entries do not show.
    features: Vec<Feature>,
}

impl Heading {
    pub fn new(kind: Kind, tables: &TableSet) -> Self {
        let configs = tables.tables().iter().map(|table| table.config());
        let features = configs.flat_map(features_of_config).collect();
        Self { kind, names: tables.names().to_vec(), features }
    }

    pub fn require(&mut self, feature: Feature) {
        self.features.push(feature);
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Writes the tensors and the graph, and returns the manifest that describes the commit.
    pub fn into_manifest(
        self,
        draft: &Draft,
        id: String,
        parent: Option<String>,
        entries: Vec<TableEntry>,
        extras: &Extras<'_>,
    ) -> Result<Manifest> {
        let Self { kind, names, features } = self;
        let mut features = BTreeSet::from_iter(features);
        features.extend([Feature::Layers, Feature::Decays]);
        features.extend((names.len() > 1).then_some(Feature::Tables));
        features.extend(entries.iter().flat_map(features_of_entry));
        features.extend(&extras.requires);
        features.retain(|feature| kind == Kind::Checkpoint || !feature.matters_only_to_training());
        Ok(Manifest {
            kind,
            id,
            parent,
            requires: features.into_iter().map(|feature| feature.name().into()).collect(),
            written_by: concat!("boxps ", env!("CARGO_PKG_VERSION")).into(),
            notes: extras.notes.clone(),
            tensors: draft.write("safetensors", extras.tensors)?,
            graph: draft.write("graph", extras.graph)?,
            tables: names.into_iter().zip(entries).collect(),
            revision: 0,
            erased_by: None,
            forgotten: None,
        })
    }
}

fn features_of_config(config: Config) -> impl Iterator<Item = Feature> {
    let is_row_wise = config.optimizers().iter().any(|rule| rule.name() == "RowWiseAdaGrad");
    [
        (config.admit_probability < 1.0).then_some(Feature::Admission),
        config.eager_vectors.then_some(Feature::EagerVectors),
        is_row_wise.then_some(Feature::RowWiseAdaGrad),
    ]
    .into_iter()
    .flatten()
}

fn features_of_entry(entry: &TableEntry) -> impl Iterator<Item = Feature> {
    let has_float16 = entry.has_column_of("float16");
    let precedes_int8 = entry.exports.as_ref().is_some_and(|all| all.dtype() == ExportDtype::Int8);
    [
        has_float16.then_some(Feature::Float16),
        has_float16.then_some(Feature::Float16Rows),
        precedes_int8.then_some(Feature::Int8),
    ]
    .into_iter()
    .flatten()
}

/// The names of the commit's tables, in the order of a [`TableSet`]'s: the default first.
pub(super) fn table_names(commit: &Commit) -> Vec<String> {
    let others = commit.manifest.tables.keys().filter(|name| *name != TableSet::DEFAULT_NAME);
    std::iter::once(TableSet::DEFAULT_NAME.to_owned()).chain(others.cloned()).collect()
}

/// Fails unless the commit has exactly these tables, which are those of `owner`.
pub(super) fn check_table_names(commit: &Commit, names: &[String], owner: &str) -> Result<()> {
    let stored = &commit.manifest.tables;
    if let Some(name) = stored.keys().find(|name| !names.contains(name)) {
        let TableEntry { embedx_dim, expand_embed_dim, .. } = stored[name];
        return Err(commit.refuse(format!(
            "the model has the table '{name}', of dimensions ({embedx_dim}, {expand_embed_dim}), \
             which {owner} lacks"
        )));
    }
    match names.iter().find(|name| !stored.contains_key(*name)) {
        Some(name) => {
            Err(commit.refuse(format!("{owner} has the table '{name}', which the model lacks")))
        }
        None => Ok(()),
    }
}

/// One table of a commit.
#[derive(Clone, Copy)]
pub(super) struct StoredTable<'a> {
    pub commit: &'a Commit,
    pub name: &'a str,
    pub entry: &'a TableEntry,
}

impl<'a> StoredTable<'a> {
    pub fn find(commit: &'a Commit, name: &str) -> Result<Self> {
        let found = commit.manifest.tables.get_key_value(name);
        let found = found.map(|(name, entry)| Self { commit, name, entry });
        found.ok_or_else(|| commit.refuse(format!("the model has no table '{name}'")))
    }

    /// The error names the table, unless it is the only one.
    pub fn refuse(self, cause: impl Display) -> Error {
        match self.commit.manifest.tables.len() {
            1 => self.commit.refuse(cause),
            _ => self.commit.refuse(format!("table '{}': {cause}", self.name)),
        }
    }
}
