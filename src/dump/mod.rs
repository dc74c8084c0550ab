//! Writes variables as text, in PaddleBox's line format.
//!
//! A record's line is `ins_id`, `content` and one `name:count:v1:v2...` for each field, separated
//! by tabs. A parameter's is `(batch,name):v1:v2...`.

#[cfg(test)]
mod tests;
mod text;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use xxhash_rust::xxh64::xxh64;

use crate::error::{Error, Result, require};
use crate::input::Records;
use crate::pass::Batch;
use crate::random;
use crate::runtime::{Cancel, Pool};

/// The values that one task writes out.
const GRAIN: usize = 16 << 10;

#[derive(Clone, Copy)]
pub enum Numbers<'a> {
    Floats(&'a [f64]),
    Unsigned(&'a [u64]),
    Signed(&'a [i64]),
}

pub struct Field<'a> {
    pub name: &'a str,
    pub numbers: Numbers<'a>,
    /// Where each record's numbers begin, and the last one's end.
    pub offsets: &'a [i64],
}

/// Which records are written.
#[derive(Clone, Copy)]
pub enum Sampling {
    All,
    /// Those whose id's hash is a multiple of this.
    ById(u64),
    /// Each with a chance of one in `interval`.
    AtRandom {
        interval: u64,
        seed: u64,
    },
}

pub struct Dump {
    path: PathBuf,
    file: File,
    sampling: Sampling,
    records_seen: u64,
}

impl Dump {
    pub fn create(path: PathBuf, sampling: Sampling) -> Result<Self> {
        require!(
            !matches!(sampling, Sampling::ById(0) | Sampling::AtRandom { interval: 0, .. }),
            "dump_interval must be positive"
        );
        let file = File::create(&path).map_err(Error::file(&path))?;
        Ok(Self { path, file, sampling, records_seen: 0 })
    }

    pub fn write_fields(
        &mut self,
        batch: &Batch,
        fields: &[Field<'_>],
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<()> {
        for Field { name, numbers, offsets } in fields {
            require!(
                offsets.len() == batch.len() + 1
                    && offsets.is_sorted()
                    && offsets[0] >= 0
                    && offsets[batch.len()] as usize <= numbers.len(),
                "the offsets of '{name}' do not fit its values and the batch"
            );
        }
        let pass = batch.pass()?;
        let records = batch.records();
        let texts_of = |position| id_and_content(pass.records(), records.get(position));
        let is_kept = |&position: &usize| match self.sampling {
            Sampling::All => true,
            Sampling::ById(interval) => xxh64(texts_of(position)[0], 0).is_multiple_of(interval),
            Sampling::AtRandom { interval, seed } => {
                random::draw(!seed, self.records_seen + position as u64).is_multiple_of(interval)
            }
        };
        let kept: Vec<_> = (0..batch.len()).filter(is_kept).collect();
        self.records_seen += batch.len() as u64;
        let values: usize = fields.iter().map(|field| field.numbers.len()).sum();
        let lines_per_task = (GRAIN * batch.len() / (values + batch.len())).max(1);
        self.write_in_parts(kept.len(), lines_per_task, pool, cancel, |lines, out| {
            for &position in &kept[lines] {
                let [id, content] = texts_of(position);
                text::write_cell(id, out);
                out.push(b'\t');
                text::write_cell(content, out);
                for Field { name, numbers, offsets } in fields {
                    let span = offsets[position] as usize..offsets[position + 1] as usize;
                    out.push(b'\t');
                    text::write_cell(name.as_bytes(), out);
                    Numbers::Unsigned(&[span.len() as u64]).write(0..1, out);
                    numbers.write(span, out);
                }
                out.push(b'\n');
            }
        })
    }

    pub fn write_parameter(
        &mut self,
        batch: u64,
        name: &str,
        numbers: Numbers<'_>,
        pool: &Pool,
        cancel: &Cancel,
    ) -> Result<()> {
        let mut heading = Vec::new();
        text::write_cell(format!("({batch},{name})").as_bytes(), &mut heading);
        self.write(&heading)?;
        self.write_in_parts(numbers.len(), GRAIN, pool, cancel, |span, out| {
            numbers.write(span, out)
        })?;
        self.write(b"\n")
    }

    /// Turns `0..len` into text on all threads, `size` items to a task, and writes it in order.
    fn write_in_parts(
        &mut self,
        len: usize,
        size: usize,
        pool: &Pool,
        cancel: &Cancel,
        format: impl Fn(Range<usize>, &mut Vec<u8>) + Sync,
    ) -> Result<()> {
        let starts: Vec<_> = (0..len).step_by(size).collect();
        for round in starts.chunks(8 * pool.threads()) {
            cancel.check()?;
            let mut parts = pool.map(round, |&start| {
                let mut out = Vec::new();
                format(start..len.min(start + size), &mut out);
                out
            });
            parts.try_for_each(|part| self.write(&part))?;
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(Error::file(&self.path))
    }
}

fn id_and_content(records: &Records, record: usize) -> [&[u8]; 2] {
    let cells = records.schema.prefix().text_cells();
    cells.map(|cell| cell.map_or(&[][..], |cell| records.texts.cell(record, cell)))
}

impl Numbers<'_> {
    pub fn len(self) -> usize {
        match self {
            Self::Floats(values) => values.len(),
            Self::Unsigned(values) => values.len(),
            Self::Signed(values) => values.len(),
        }
    }

    /// Each after a colon.
    fn write(self, span: Range<usize>, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        for position in span {
            out.push(b':');
            match self {
                Self::Floats(values) => text::write_float(values[position], out),
                Self::Unsigned(values) => out.extend(digits.format(values[position]).as_bytes()),
                Self::Signed(values) => out.extend(digits.format(values[position]).as_bytes()),
            }
        }
    }
}
