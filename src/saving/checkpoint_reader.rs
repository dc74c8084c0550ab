//! Reads one table of a checkpoint, each rank the rows that it owns.

use super::checkpoint::optimizer_names;
use super::checkpoint_record::{CheckpointFormat, checkpoint_formats, row_groups};
use super::layer::append_keys;
use super::manifest::StoredTable;
use super::ranks::read_own_records;
use crate::distributed::{Op, Ranks};
use crate::error::Result;
use crate::runtime::Cancel;
use crate::storage::{Commit, FileEntry, Kind, Layer};
use crate::table::{Config, Dtype, RecordBlock, RecordFormat, RecordHeader, Table};

/// Fails unless all ranks have opened one commit, which is a checkpoint whose files have their sizes.
pub(super) fn check_checkpoint(commit: &Commit, ranks: &Ranks) -> Result<()> {
    if commit.manifest.kind != Kind::Checkpoint {
        return Err(
            commit.refuse("this is a serving export, not a checkpoint; open it with ServingTable")
        );
    }
    let id = ranks.run_on_root(Op::CHOOSE_COMMIT, || {
        commit.check_sizes().map(|()| commit.manifest.id.clone())
    })?;
    if id != commit.manifest.id {
        return Err(commit.refuse("this is not the commit that rank 0 has opened"));
    }
    Ok(())
}

/// To read the table, take each of `stored.entry.layers` in turn: remove its [`Self::own_keys`],
/// and then put its [`Self::own_rows`]. All ranks must make the same calls.
pub(super) struct CheckpointReader<'a> {
    pub stored: StoredTable<'a>,
    /// Of the vectors' weights in the files.
    pub dtype: Dtype,
    formats: Vec<CheckpointFormat>,
    ranks: &'a Ranks,
}

impl<'a> CheckpointReader<'a> {
    /// For rows that go into `target`, which must have their kinds of optimizer. Its widths and its
    /// dtype may differ. The commit must have passed [`check_checkpoint`].
    pub fn open(stored: StoredTable<'a>, target: &Table, ranks: &'a Ranks) -> Result<Self> {
        let entry = stored.entry;
        let config = Config {
            embedx_dim: entry.embedx_dim,
            expand_dim: entry.expand_embed_dim,
            ..target.config()
        };
        let layout = config.layout().map_err(|error| stored.refuse(error))?;
        let groups = 1 + usize::from(layout.width() > 0);
        let theirs =
            entry.optimizers.as_ref().ok_or_else(|| stored.refuse("it has no optimizers"))?;
        let rules = theirs.iter().zip(optimizer_names(target)).zip(["embed_w", "vectors"]);
        // Without vectors, their rule has left no state.
        if let Some(((theirs, ours), part)) = rules.take(groups).find(|((a, b), _)| a != b) {
            return Err(stored.refuse(format!(
                "the model's optimizer for {part} is {theirs}, and this wrapper's is {ours}"
            )));
        }
        let dtype = if entry.has_column_of("float16") { Dtype::Float16 } else { Dtype::Float32 };
        let in_memory = [false, true].map(|has_vector| RecordFormat::new(layout, has_vector));
        let formats = checkpoint_formats(&in_memory[..groups], dtype);
        if entry.groups != row_groups(&formats) {
            return Err(
                stored.refuse("its row groups do not have the columns of its optimizer and widths")
            );
        }
        Ok(Self { stored, dtype, formats, ranks })
    }

    /// About how many keys this rank gets.
    pub fn expected_keys(&self) -> u64 {
        // The files' sizes have been checked, and the count of keys has not.
        let entry = self.stored.entry;
        let bytes: u64 = entry.layers.iter().map(Layer::bytes).sum();
        entry.keys.min(bytes / size_of::<RecordHeader>() as u64) / self.ranks.count() as u64
    }

    /// This rank's part of a list of keys, such as a layer's `removed`.
    pub fn own_keys(&self, files: &[FileEntry], cancel: &Cancel) -> Result<Vec<u64>> {
        let mut keys = Vec::new();
        let take = |bytes: &[u8]| append_keys(&mut keys, bytes);
        read_own_records(self.stored.commit, files, size_of::<u64>(), self.ranks, cancel, take)?;
        Ok(keys)
    }

    /// Gives `take` this rank's rows of a layer, at the stored widths and as float32. Whatever it
    /// made of them must be thrown away after an error.
    pub fn own_rows(
        &self,
        layer: &Layer,
        cancel: &Cancel,
        mut take: impl FnMut(RecordBlock<'_>) -> Result<()>,
    ) -> Result<()> {
        self.formats.iter().try_for_each(|stored| {
            let format = &stored.in_memory;
            let files = layer.rows.get(format.group()).map_or(&[][..], Vec::as_slice);
            let size = stored.record_bytes();
            read_own_records(self.stored.commit, files, size, self.ranks, cancel, |bytes| {
                take(RecordBlock { format, words: &stored.decode(bytes) })
            })
        })
    }
}
