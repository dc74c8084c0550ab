//! Imports Paddle's text tables.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::{Accessor, LineShape, PaddleFormat};
use crate::error::{BadLine, Error, Result};
use crate::input::{Codec, Decompressor};
use crate::runtime::Cancel;
use crate::saving::import::{Imported, ImportedRow, Importer};
use crate::storage::Clock;
use crate::table::{RecordSink, Table};

/// Ten times a line of the widest table.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Adds the rows, or replaces those of the same keys.
///
/// The files are read twice: a table too large for memory must still be checked in full before its
/// first row is stored.
pub fn import_paddle(
    table: &Table,
    model: &Path,
    format: &PaddleFormat,
    skip_bad_lines: bool,
    cancel: &Cancel,
) -> Result<Imported> {
    let widths = format.widths(table)?;
    let files = list_parts(&model.join(format.folder_name()))?;
    let mut exclusive = table.lock_exclusive(cancel)?;
    exclusive.check_no_pass_is_loaded()?;
    let parser = Parser {
        table,
        clock: exclusive.clock(),
        accessor: format.accessor,
        widths,
        skip_bad_lines,
    };
    let read_all = |sink: Option<&RecordSink<'_, '_>>, cancel: &Cancel| {
        let mut counts = table.pool().map(&files, |path| parser.read(path, sink, cancel));
        counts.try_fold(Imported::default(), |all, counts| counts.map(|more| all + more))
    };
    exclusive.check_index_fits(read_all(None, cancel)?.rows)?;
    read_all(Some(&RecordSink::new(&mut exclusive)), &Cancel::default())
}

fn list_parts(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::file(folder))? {
        let name = entry.map_err(Error::file(folder))?.file_name().to_string_lossy().into_owned();
        names.extend(name.starts_with("part-").then_some(name));
    }
    if names.is_empty() {
        return Err(Error::checkpoint(folder, "there are no part-* files here"));
    }
    let shard =
        |name: &String| name.trim_end_matches(".gz").split('-').nth(2)?.parse::<usize>().ok();
    names.sort_by_key(shard);
    for (expected, name) in names.iter().enumerate() {
        let cause = match shard(name) {
            Some(shard) if shard == expected => continue,
            Some(shard) if shard < expected => {
                format!("shard {shard} is there twice, as {name} too")
            }
            Some(_) => format!("the file of shard {expected} is missing"),
            None => format!("{name} is not named part-SSS-NNNNN or part-SSS-NNNNN.gz"),
        };
        return Err(Error::checkpoint(folder, cause));
    }
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

struct Parser<'a> {
    table: &'a Table,
    clock: Clock,
    accessor: Accessor,
    widths: LineShape,
    skip_bad_lines: bool,
}

impl Parser<'_> {
    fn read(
        &self,
        path: &Path,
        sink: Option<&RecordSink<'_, '_>>,
        cancel: &Cancel,
    ) -> Result<Imported> {
        let file = File::open(path).map_err(Error::file(path))?;
        let is_gzip = path.extension().is_some_and(|extension| extension == "gz");
        let source: Box<dyn Read> = match is_gzip {
            true => {
                Box::new(Decompressor::new(file, Codec::Gzip, None).map_err(Error::file(path))?)
            }
            false => Box::new(file),
        };
        let mut source = BufReader::new(source);
        let mut importer = Importer::new(self.table, self.clock.clone());
        let mut text = Vec::new();
        let mut numbers = Default::default();
        for line in 1.. {
            text.clear();
            let len = (&mut source).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut text);
            let len = len.map_err(Error::unreadable(path))?;
            let bad = |cause| {
                Error::Line(Box::new(BadLine {
                    path: path.into(),
                    line,
                    is_row: false,
                    slot: None,
                    cause,
                }))
            };
            if len == MAX_LINE_BYTES {
                return Err(bad(format!("the line is longer than {MAX_LINE_BYTES} bytes")));
            }
            let has_newline = text.ends_with(b"\n");
            let text = String::from_utf8_lossy(&text);
            let text = text.trim_start_matches('\u{feff}').trim_ascii();
            if !text.is_empty() {
                // A cut line can pass for a row with no vector, or with a shorter last number.
                if !has_newline {
                    let cause = "the file ends without a newline, so it may have been cut short; \
                                 if it is whole, add one";
                    return Err(bad(cause.into()));
                }
                match self.parse(text, &mut numbers).and_then(|row| importer.add(&row)) {
                    Ok(()) => {}
                    Err(_) if self.skip_bad_lines => importer.counts.skipped_lines += 1,
                    Err(cause) => return Err(bad(cause)),
                }
            }
            if len == 0 || importer.is_full() {
                importer.flush(sink)?;
            }
            if len == 0 {
                break;
            }
            cancel.check()?;
        }
        Ok(importer.counts)
    }

    /// Counts are kept as float64, and weights are rounded only once.
    fn parse<'a>(
        &self,
        line: &str,
        (doubles, floats): &'a mut (Vec<f64>, Vec<f32>),
    ) -> Result<ImportedRow<'a>, String> {
        let unreadable = |token: &str, kind| {
            format!(
                "'{}' is not a {kind}",
                token.chars().take(40).collect::<String>().escape_debug()
            )
        };
        let mut tokens = line.split_ascii_whitespace();
        let key = tokens.next().unwrap_or_default();
        let key = key.parse().map_err(|_| unreadable(key, "64-bit key"))?;
        let LineShape { dim, states: [embed_state, embedx_state], has_same_rule } = self.widths;
        let scalar_len = 6 + embed_state + usize::from(self.accessor == Accessor::Dymf);
        doubles.clear();
        floats.clear();
        for token in tokens {
            floats.push(fast_float2::parse(token).map_err(|_| unreadable(token, "number"))?);
            if doubles.len() < scalar_len {
                doubles.push(fast_float2::parse(token).unwrap_or_default());
            }
        }
        let full_len = scalar_len + dim + embedx_state;
        let has_vector = floats.len() > scalar_len;
        if floats.len() != scalar_len && (floats.len() != full_len || dim == 0) {
            return Err(format!(
                "the line has {} numbers after its key, and this accessor, optimizer and an \
                 embedx_dim of {dim} give {scalar_len} or {full_len}",
                floats.len()
            ));
        }
        let (first, slot) = match self.accessor {
            Accessor::Common => (1, doubles[0]),
            Accessor::Dymf => (0, doubles[scalar_len - 2]),
        };
        let (weights, state) = match (self.accessor, &floats[scalar_len..]) {
            (_, []) => (None, None),
            (Accessor::Common, rest) => (Some(&rest[..dim]), Some(&rest[dim..])),
            (Accessor::Dymf, rest) => (Some(&rest[embedx_state..]), Some(&rest[..embedx_state])),
        };
        let own_state = &floats[first + 5..][..embed_state];
        Ok(ImportedRow {
            key,
            // Paddle's mark for a key that was never pushed.
            slot: if slot == -1.0 { 0.0 } else { slot },
            unseen_days: doubles[first],
            delta_score: doubles[first + 1],
            show: doubles[first + 2],
            click: doubles[first + 3],
            has_vector,
            weights: [Some(&floats[first + 4..][..1]), weights, None],
            states: [
                has_same_rule[0].then_some(own_state),
                state.filter(|_| has_same_rule[1]),
                None,
            ],
        })
    }
}
