//! Takes the inputs in order, and hands out pieces of them that can be parsed on any thread.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::arrays::SourceBatch;
use super::chunk::{Chunk, LineParser, Origin, PADDING};
use super::columns::Columns;
use super::criteo::{self, Criteo};
use super::csv::{CsvFile, CsvOpener, Row};
use super::file::{InputFile, StreamOpener, Transport};
use super::multislot::MultiSlot;
use super::pairs::Pairs;
use super::source::Lines;
use super::{Format, ReadOptions, Schema};
use crate::error::{Error, Result};
use crate::threads::{Cancel, lock};

/// Gives the next batch of a table, and whether it is the last.
pub type Batches = Box<dyn FnMut() -> Result<(SourceBatch, bool)> + Send>;

enum Content {
    /// In a local file, unless there is an opener.
    Text(Option<StreamOpener>),
    Peeked(InputFile),
    Batches(Batches),
}

pub struct Input {
    /// Its path, or for another kind of input what messages call it.
    pub(super) name: PathBuf,
    content: Content,
}

impl Input {
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self { name: path.into(), content: Content::Text(None) }
    }

    pub fn stream(name: impl Into<PathBuf>, open: StreamOpener) -> Self {
        Self { name: name.into(), content: Content::Text(Some(open)) }
    }

    pub fn batches(name: impl Into<PathBuf>, batches: Batches) -> Self {
        Self { name: name.into(), content: Content::Batches(batches) }
    }

    /// Its first bytes. It stays open, so that even a pipe can be read from its start afterwards.
    pub fn peek(&mut self, count: usize, transport: &Transport, cancel: &Cancel) -> Result<&[u8]> {
        let failed = Error::file(&self.name);
        if let Content::Text(stream) = &self.content {
            let file = InputFile::open(&self.name, stream.as_ref(), transport, cancel);
            self.content = Content::Peeked(file.map_err(&failed)?);
        }
        match &mut self.content {
            Content::Peeked(file) => file.peek(count, cancel).map_err(failed),
            _ => Ok(&[]),
        }
    }

    /// Finds a missing file at once, and not after hours of training on those before it.
    fn check(&self) -> Result<()> {
        let (path, is_local) = (&self.name, matches!(self.content, Content::Text(None)));
        // Opening a named pipe would wait for its writer, and closing it would end that.
        let is_ordinary = |info: std::fs::Metadata| info.is_file() || info.is_dir();
        if is_local && path.metadata().map(is_ordinary).map_err(Error::file(path))? {
            File::open(path).and_then(|mut file| file.read(&mut [])).map_err(Error::file(path))?;
        }
        Ok(())
    }
}

/// How the text of one file is parsed.
#[derive(Clone)]
enum Dialect {
    Lines(Arc<dyn LineParser>),
    Csv(Arc<CsvFile>),
}

enum Open {
    /// The dialect is known from the first lines that are not blank. The bytes are those of a row
    /// whose quote is still open.
    Text(Box<Lines>, Option<Dialect>, Vec<u8>),
    /// With the latest batch, its rows that are left, and whether it is the last.
    Batches(Arc<Mutex<Batches>>, Arc<SourceBatch>, Range<usize>, bool),
}

/// What is to be parsed, besides the text.
pub enum Piece {
    Blank(u32),
    Lines(Arc<dyn LineParser>),
    Csv(Arc<CsvFile>, Vec<Row>, u32),
    Batch(Arc<SourceBatch>, Range<usize>),
}

pub struct Intake {
    inputs: std::vec::IntoIter<Input>,
    open: Option<(Arc<Path>, Open)>,
    format: Format,
    /// That of the format, unless it is CSV. Criteo's may have a second, for files with no label.
    parsers: Vec<Arc<dyn LineParser>>,
    csv: Option<CsvOpener>,
    transport: Transport,
    chunk_bytes: usize,
}

impl Intake {
    pub fn new(inputs: Vec<Input>, schema: &Arc<Schema>, options: &ReadOptions) -> Result<Self> {
        let ReadOptions { format, drop_padding, cells, .. } = options;
        let parsers: Vec<Arc<dyn LineParser>> = match *format {
            Format::MultiSlot => vec![Arc::new(MultiSlot::new(schema, *drop_padding, cells))],
            Format::Criteo => {
                Criteo::variants(schema)?.into_iter().map(|parser| Arc::new(parser) as _).collect()
            }
            Format::Pairs(notation) => {
                vec![Arc::new(Pairs::new(
                    notation,
                    schema,
                    cells,
                    *drop_padding,
                    options.has_all_slots,
                )?)]
            }
            Format::Table => Vec::new(),
        };
        Ok(Self {
            inputs: inputs.into_iter(),
            open: None,
            format: *format,
            parsers,
            csv: options.csv.clone(),
            transport: options.transport.clone(),
            chunk_bytes: options.chunk_bytes,
        })
    }

    pub fn check_files(&self, cancel: &Cancel) -> Result<()> {
        self.inputs
            .as_slice()
            .iter()
            .try_for_each(|input| cancel.check().and_then(|()| input.check()))
    }

    pub fn is_finished(&self) -> bool {
        self.open.is_none() && self.inputs.len() == 0
    }

    /// The next piece of one input, or `None` at the end of all. It may fill `text`.
    pub fn read(&mut self, text: &mut Vec<u8>, cancel: &Cancel) -> Result<Option<(Origin, Piece)>> {
        let starts_file = self.open.is_none();
        let Some((path, mut open)) =
            self.open.take().map(Ok).or_else(|| self.open_next(cancel)).transpose()?
        else {
            return Ok(None);
        };
        let mut origin = Origin { path: Arc::clone(&path), starts_file, ..Origin::default() };
        let piece = match &mut open {
            Open::Batches(next, batch, left, is_last) => {
                if left.start == left.end {
                    let next = Arc::clone(next);
                    let latest = cancel.abandoning(move || lock(&next)())??;
                    (*left, *batch, *is_last) = (0..latest.0.rows, Arc::new(latest.0), latest.1);
                }
                // Large batches are decoded faster, and small pieces are hashed faster.
                let count = (self.chunk_bytes / size_of::<u64>()).div_ceil(batch.columns.len() + 1);
                let rows = left.start..left.end.min(left.start + count.max(1));
                left.start = rows.end;
                (origin.ends_file, origin.has_rows) = (*is_last && left.start == left.end, true);
                Piece::Batch(Arc::clone(batch), rows)
            }
            Open::Text(lines, dialect, carried) => {
                lines.read(text, &mut origin, cancel).map_err(Error::file(&path))?;
                if dialect.is_none() && !text.trim_ascii_start().is_empty() {
                    *dialect = Some(self.choose(&path, text)?);
                }
                cut(dialect.clone(), text, carried, origin.ends_file)
            }
        };
        self.open = (!origin.ends_file).then_some((path, open));
        Ok(Some((origin, piece)))
    }

    fn open_next(&mut self, cancel: &Cancel) -> Option<Result<(Arc<Path>, Open)>> {
        let Input { name, content } = self.inputs.next()?;
        let file = match content {
            Content::Batches(batches) => {
                return Some(Ok((
                    name.into(),
                    Open::Batches(Arc::new(Mutex::new(batches)), Arc::default(), 0..0, false),
                )));
            }
            Content::Peeked(file) => Ok(file),
            Content::Text(stream) => {
                InputFile::open(&name, stream.as_ref(), &self.transport, cancel)
            }
        };
        let lines = file
            .map(|file| Box::new(Lines::new(file, self.chunk_bytes)))
            .map_err(Error::file(&name));
        Some(lines.map(|lines| (name.into(), Open::Text(lines, None, Vec::new()))))
    }

    /// Also blanks a header's lines.
    fn choose(&self, path: &Path, text: &mut Vec<u8>) -> Result<Dialect> {
        let is_csv = self.format == Format::Table
            || (self.format == Format::Criteo && criteo::has_header(text));
        match (&self.csv, &self.parsers[..]) {
            (Some(open), _) if is_csv => {
                let file = open(path, text)?;
                let header = text.split_inclusive(|&byte| byte == b'\n').take(file.header_lines);
                let (lines, len) =
                    header.fold((0, 0), |(lines, len), line| (lines + 1, len + line.len()));
                text.splice(..len, std::iter::repeat_n(b'\n', lines));
                Ok(Dialect::Csv(Arc::new(file)))
            }
            (_, [_, unlabelled]) if !criteo::has_labels(text) => {
                Ok(Dialect::Lines(Arc::clone(unlabelled)))
            }
            (_, [parser, ..]) => Ok(Dialect::Lines(Arc::clone(parser))),
            (_, []) => {
                Err(Error::Argument("CSV is read through pyarrow, by the Python package".into()))
            }
        }
    }
}

fn cut(
    dialect: Option<Dialect>,
    text: &mut Vec<u8>,
    carried: &mut Vec<u8>,
    is_last: bool,
) -> Piece {
    match dialect {
        None => Piece::Blank(memchr::memchr_iter(b'\n', text).count() as u32),
        Some(Dialect::Lines(parser)) => {
            text.extend_from_slice(&[b'\n'; PADDING]);
            Piece::Lines(parser)
        }
        Some(Dialect::Csv(file)) => {
            if !carried.is_empty() {
                carried.append(text);
                std::mem::swap(carried, text);
            }
            let (rows, len, lines) = file.find_rows(text, is_last);
            carried.extend(text.drain(len..));
            Piece::Csv(file, rows, lines)
        }
    }
}

impl Piece {
    /// Adds its records to a chunk that has been begun.
    pub fn parse(self, text: &[u8], columns: Option<&Columns>, chunk: &mut Chunk) -> Result<()> {
        let columns =
            || columns.ok_or_else(|| Error::Argument("this format has no columns".into()));
        let lines = match self {
            Self::Blank(lines) => lines,
            Self::Lines(parser) => chunk.parse_lines(text, &*parser),
            Self::Csv(file, mut rows, lines) => {
                file.parse(text, &mut rows, columns()?, chunk).map(|()| lines)?
            }
            Self::Batch(_, rows) if rows.is_empty() => 0,
            Self::Batch(batch, rows) => {
                columns()?.check(&batch)?;
                columns()?.add_rows(&batch, rows.clone(), |row| (row - rows.start) as u32, chunk);
                rows.len() as u32
            }
        };
        chunk.lines += lines;
        chunk.drop_needless_ends();
        Ok(())
    }
}
