//! Imports Paddle's text tables.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::{Accessor, PaddleFormat, Widths};
use crate::error::{BadLine, Error, Result};
use crate::input::{Codec, Decompressor};
use crate::runtime::{Cancel, lock};
use crate::saving::import::{Foreign, Importer};
use crate::table::{Table, Whole};

/// Ten times a line of the widest table.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Adds the rows, or replaces those of the same keys. Returns the lines imported and skipped.
///
/// The files are read twice: a table too large for memory must still be checked in full before its
/// first row is stored.
pub fn import_paddle(
    table: &Table,
    model: &Path,
    format: &PaddleFormat,
    skip_bad_lines: bool,
    cancel: &Cancel,
) -> Result<[u64; 2]> {
    let (widths, files) = (format.widths(table)?, list_parts(&model.join(format.folder_name()))?);
    let whole = table.whole(cancel)?;
    whole.check_nothing_is_fed()?;
    let parser = Parser { whole: &whole, accessor: format.accessor, widths, skip_bad_lines };
    let read_all = |target: Option<&Mutex<&Whole<'_>>>, cancel: &Cancel| {
        let mut counts = table.pool().map(&files, |path| parser.read(path, target, cancel));
        counts.try_fold([0, 0], |[rows, skipped], counts| {
            counts.map(|[more_rows, more_skipped]| [rows + more_rows, skipped + more_skipped])
        })
    };
    whole.check_index_fits(read_all(None, cancel)?[0])?;
    read_all(Some(&Mutex::new(&whole)), &Cancel::default())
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
    whole: &'a Whole<'a>,
    accessor: Accessor,
    widths: Widths,
    skip_bad_lines: bool,
}

impl Parser<'_> {
    fn read(
        &self,
        path: &Path,
        target: Option<&Mutex<&Whole<'_>>>,
        cancel: &Cancel,
    ) -> Result<[u64; 2]> {
        let file = File::open(path).map_err(Error::file(path))?;
        let is_gzip = path.extension().is_some_and(|extension| extension == "gz");
        let source: Box<dyn Read> = match is_gzip {
            true => {
                Box::new(Decompressor::new(file, Codec::Gzip, None).map_err(Error::file(path))?)
            }
            false => Box::new(file),
        };
        let (mut source, mut importer) = (BufReader::new(source), Importer::new(self.whole));
        let (mut text, mut numbers, mut counts) = (Vec::new(), Default::default(), [0, 0]);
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
            let (is_whole, text) = (text.ends_with(b"\n"), String::from_utf8_lossy(&text));
            let text = text.trim_start_matches('\u{feff}').trim_ascii();
            if !text.is_empty() {
                // A cut line can pass for a row with no vector, or with a shorter last number.
                if !is_whole {
                    let cause = "the file ends without a newline, so it may have been cut short; \
                                 if it is whole, add one";
                    return Err(bad(cause.into()));
                }
                match self.parse(text, &mut numbers).and_then(|row| importer.add(&row)) {
                    Ok(()) => counts[0] += 1,
                    Err(_) if self.skip_bad_lines => counts[1] += 1,
                    Err(cause) => return Err(bad(cause)),
                }
            }
            if len == 0 || importer.is_full() {
                importer.flush(target.map(lock).as_deref().copied())?;
            }
            if len == 0 {
                break;
            }
            cancel.check()?;
        }
        Ok(counts)
    }

    /// Counts are kept as float64, and weights are rounded only once.
    fn parse<'a>(
        &self,
        line: &str,
        (wide, floats): &'a mut (Vec<f64>, Vec<f32>),
    ) -> Result<Foreign<'a>, String> {
        let unreadable = |token: &str, kind| {
            format!(
                "'{}' is not a {kind}",
                token.chars().take(40).collect::<String>().escape_debug()
            )
        };
        let mut tokens = line.split_ascii_whitespace();
        let key = tokens.next().unwrap_or_default();
        let key = key.parse().map_err(|_| unreadable(key, "64-bit key"))?;
        let Widths { dim, states: [embed_state, embedx_state], is_shared } = self.widths;
        let short = 6 + embed_state + usize::from(self.accessor == Accessor::Dymf);
        wide.clear();
        floats.clear();
        for token in tokens {
            floats.push(fast_float2::parse(token).map_err(|_| unreadable(token, "number"))?);
            if wide.len() < short {
                wide.push(fast_float2::parse(token).unwrap_or_default());
            }
        }
        let long = short + dim + embedx_state;
        let has_vector = floats.len() > short;
        if floats.len() != short && (floats.len() != long || dim == 0) {
            return Err(format!(
                "the line has {} numbers after its key, and this accessor, optimizer and an \
                 embedx_dim of {dim} give {short} or {long}",
                floats.len()
            ));
        }
        let (first, slot) = match self.accessor {
            Accessor::Common => (1, wide[0]),
            Accessor::Dymf => (0, wide[short - 2]),
        };
        let (weights, state) = match (self.accessor, &floats[short..]) {
            (_, []) => (None, None),
            (Accessor::Common, rest) => (Some(&rest[..dim]), Some(&rest[dim..])),
            (Accessor::Dymf, rest) => (Some(&rest[embedx_state..]), Some(&rest[..embedx_state])),
        };
        let own_state = &floats[first + 5..][..embed_state];
        Ok(Foreign {
            key,
            // Paddle's mark for a key that was never pushed.
            slot: if slot == -1.0 { 0.0 } else { slot },
            unseen_days: wide[first],
            delta_score: wide[first + 1],
            show: wide[first + 2],
            click: wide[first + 3],
            has_vector,
            weights: [Some(&floats[first + 4..][..1]), weights, None],
            states: [is_shared[0].then_some(own_state), state.filter(|_| is_shared[1]), None],
        })
    }
}
