//! Exports a table as Paddle's text.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::{Accessor, LineShape, PaddleFormat};
use crate::error::{Error, Result, require};
use crate::runtime::{Cancel, lock};
use crate::storage::{Clock, create_folder, sync_file, sync_folder};
use crate::table::{RecordFormat, RecordHeader, Table};

const MAX_SHARDS: usize = 100_000;

/// The text that waits in memory, over all shards.
const PENDING_BYTES: usize = 64 << 20;

/// Writes every row to a new folder in `model`, which appears whole or not at all. Each number has
/// the digits that give back its very bits, where Paddle writes six.
pub fn export_paddle(
    table: &Table,
    model: &Path,
    format: &PaddleFormat,
    shards: usize,
    cancel: &Cancel,
) -> Result<u64> {
    require!((1..=MAX_SHARDS).contains(&shards), "shard_num must be from 1 to {MAX_SHARDS}");
    let widths = format.widths(table)?;
    let exclusive = table.lock_exclusive(cancel)?;
    let target = model.join(format.folder_name());
    let clock = exclusive.clock();
    if fs::read_dir(&target).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::checkpoint(&target, "the folder is not empty; export to a new one"));
    }
    let staged = create_folder(model).and_then(|()| {
        use std::os::unix::fs::PermissionsExt;
        // The user's umask narrows this, as it would for any new folder.
        let mode = fs::Permissions::from_mode(0o777);
        tempfile::Builder::new().prefix(".boxps-").permissions(mode).tempdir_in(model)
    });
    let staged = staged.map_err(Error::unwritable(model))?;
    // Paddle's loader needs a file for every shard, empty or not.
    let part = |shard| {
        Mutex::new(ShardFile {
            path: staged.path().join(format!("part-000-{shard:05}")),
            text: String::new(),
        })
    };
    let parts: Vec<_> = (0..shards).map(part).collect();
    let lines = LineWriter { format, widths, clock };
    exclusive.scan(
        0,
        cancel,
        |_| true,
        |block| {
            block.records().try_for_each(|record| {
                let mut part =
                    lock(&parts[(RecordHeader::of(record).key % shards as u64) as usize]);
                lines.write(block.format, record, &mut part.text);
                if part.text.len() > PENDING_BYTES / shards {
                    part.flush(|_| Ok(()))
                } else {
                    Ok(())
                }
            })
        },
    )?;
    table.pool().try_for_each(&parts, |part| {
        cancel.check()?;
        let sync = |file: &File| if file.metadata()?.len() > 0 { sync_file(file) } else { Ok(()) };
        lock(part).flush(sync)
    })?;
    sync_folder(staged.path())
        .and_then(|()| fs::rename(staged.path(), &target))
        .and_then(|()| sync_folder(model))
        .map_err(Error::unwritable(&target))?;
    Ok(table.len())
}

struct ShardFile {
    path: PathBuf,
    text: String,
}

impl ShardFile {
    /// Opens the file each time, since a process may not keep thousands open.
    fn flush(&mut self, then: impl Fn(&File) -> io::Result<()>) -> Result<()> {
        let file = File::options().create(true).append(true).open(&self.path);
        let text = std::mem::take(&mut self.text);
        file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| then(&file)))
            .map_err(Error::unwritable(&self.path))
    }
}

struct LineWriter<'a> {
    format: &'a PaddleFormat,
    widths: LineShape,
    clock: Clock,
}

impl LineWriter<'_> {
    fn write(&self, stored: &RecordFormat, record: &[f32], text: &mut String) {
        let header @ RecordHeader { key, slot, delta_score, show, click, embed_w, .. } =
            RecordHeader::of(record);
        let unseen = header.unseen_days(&self.clock);
        let is_common = self.format.accessor == Accessor::Common;
        // Writing to a string cannot fail.
        let floats = |text: &mut String, values: &[f32]| {
            values.iter().for_each(|value| _ = write!(text, " {value}"))
        };
        let state = |text: &mut String, part: usize| {
            if self.widths.has_same_rule[part] {
                return floats(text, &record[stored.parts[part].state.clone()]);
            }
            let mut fresh = vec![0.0; self.widths.states[part]];
            self.format.optimizers[part].initialize(&mut fresh);
            floats(text, &fresh);
        };
        let _ = if is_common { write!(text, "{key} {slot}") } else { write!(text, "{key}") };
        let _ = write!(text, " {unseen} {delta_score} {show} {click} {embed_w}");
        state(text, 0);
        if !is_common {
            let _ = write!(text, " {slot} {}", self.widths.dim);
        }
        if stored.has_vector && is_common {
            floats(text, &record[stored.parts[1].weights.clone()]);
            state(text, 1);
        } else if stored.has_vector {
            state(text, 1);
            floats(text, &record[stored.parts[1].weights.clone()]);
        }
        text.push('\n');
    }
}
