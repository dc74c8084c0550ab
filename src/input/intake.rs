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
use super::sections::Sections;
use super::source::{BYTE_ORDER_MARK, Lines};
use super::{Format, ReadOptions, Schema};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::runtime::{Cancel, lock};

/// The chunks in a section of a plain file.
const SECTION_CHUNKS: usize = 4;

/// A piece of a CSV has at most one row for so many of a chunk's bytes. Otherwise all the rows
/// that a stray quote has held back would come at once.
const ROW_BYTES: usize = 8;

/// What ends with a batch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    #[default]
    Nothing,
    Section,
    File,
}

/// Gives the next batch of a table, or `None` if other ranks have all the rest. Section `s` of file
/// `f` is that of rank `(f + s) % ranks`.
pub type Batches = Box<dyn FnMut() -> Result<Option<(SourceBatch, Ending)>> + Send>;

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
    Text(Box<Text>),
    /// With the latest batch, and its rows that are left.
    Batches(Arc<Mutex<Batches>>, Arc<SourceBatch>, Range<usize>, Ending),
}

#[derive(Default)]
struct Text {
    /// `None` between two sections.
    lines: Option<Lines>,
    /// It is known from the first lines that are not blank.
    dialect: Option<Dialect>,
    /// A row whose quote is still open, or the rows that the latest piece had no room for.
    carried: Vec<u8>,
    /// In that case, whether the file has ended. No more is read until those rows are out.
    pause: Option<bool>,
    /// This rank's, if the file is cut into any.
    sections: Option<Sections>,
    is_before_last_section: bool,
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
    /// The number of the next of those.
    next_file: usize,
    /// With the origin of its next piece.
    open: Option<(Origin, Open)>,
    /// Those that share the inputs.
    ranks: Ranks,
    format: Format,
    /// That of the format, unless it is CSV. Criteo's may have a second, for files with no label.
    parsers: Vec<Arc<dyn LineParser>>,
    csv: Option<CsvOpener>,
    transport: Transport,
    chunk_bytes: usize,
}

impl Intake {
    /// The inputs are those from the options' `start` on.
    pub fn new(inputs: Vec<Input>, schema: &Arc<Schema>, options: &ReadOptions) -> Result<Self> {
        let ReadOptions { format, drop_padding, cells, .. } = options;
        let parsers: Vec<Arc<dyn LineParser>> = match *format {
            Format::MultiSlot => {
                vec![Arc::new(MultiSlot::new(schema, *drop_padding, cells, options.simd))]
            }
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
            next_file: options.start.map_or(0, |start| start.files),
            open: None,
            ranks: if options.is_shared { options.ranks.clone() } else { Ranks::default() },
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

    /// This rank's next piece of one input, or `None` at the end of all. It may fill `text`.
    pub fn read(&mut self, text: &mut Vec<u8>, cancel: &Cancel) -> Result<Option<(Origin, Piece)>> {
        while !self.is_finished() {
            let open =
                self.open.take().map_or_else(|| self.open_next(cancel), |open| Ok(Some(open)));
            let Some((mut origin, mut open)) = open? else { continue };
            let Some(piece) = self.read_from(&mut open, &mut origin, text, cancel)? else {
                continue;
            };
            let next =
                Origin { path: Arc::clone(&origin.path), file: origin.file, ..Origin::default() };
            self.open = (!origin.ends_file).then_some((next, open));
            return Ok(Some((origin, piece)));
        }
        Ok(None)
    }

    fn read_from(
        &self,
        open: &mut Open,
        origin: &mut Origin,
        text: &mut Vec<u8>,
        cancel: &Cancel,
    ) -> Result<Option<Piece>> {
        let path = Arc::clone(&origin.path);
        match open {
            Open::Batches(next, batch, left, ending) => {
                if left.start == left.end {
                    let next = Arc::clone(next);
                    let Some(latest) = cancel.abandoning(move || lock(&next)())?? else {
                        return Ok(None);
                    };
                    (*left, *batch, *ending) = (0..latest.0.rows, Arc::new(latest.0), latest.1);
                }
                // Large batches are decoded faster, and small pieces are hashed faster.
                let count = (self.chunk_bytes / size_of::<u64>()).div_ceil(batch.columns.len() + 1);
                let rows = left.start..left.end.min(left.start + count.max(1));
                left.start = rows.end;
                let ending = if left.start == left.end { *ending } else { Ending::Nothing };
                (origin.ends_file, origin.ends_section) =
                    (ending == Ending::File, ending == Ending::Section);
                origin.has_rows = true;
                Ok(Some(Piece::Batch(Arc::clone(batch), rows)))
            }
            Open::Text(open) => {
                if let (None, Some(sections)) = (&open.lines, &mut open.sections)
                    && let Some(section) = sections.next(cancel).map_err(Error::file(&path))?
                {
                    open.lines = Some(Lines::new(section.file, self.chunk_bytes));
                    (origin.starts_file, open.is_before_last_section) =
                        (section.is_first, !section.is_last);
                }
                let Some(lines) = &mut open.lines else { return Ok(None) };
                match open.pause.take() {
                    Some(has_ended) => {
                        text.clear();
                        origin.ends_file = has_ended;
                    }
                    None => lines.read(text, origin, cancel).map_err(Error::file(&path))?,
                }
                if origin.ends_file && open.is_before_last_section {
                    (origin.ends_file, origin.ends_section, open.lines) = (false, true, None);
                }
                if open.dialect.is_none() && !text.trim_ascii_start().is_empty() {
                    open.dialect = Some(self.choose(&path, text)?);
                }
                Ok(Some(open.cut(text, origin, self.chunk_bytes.div_ceil(ROW_BYTES))))
            }
        }
    }

    /// `None` if another rank has all of it.
    fn open_next(&mut self, cancel: &Cancel) -> Result<Option<(Origin, Open)>> {
        let Some(Input { name, content }) = self.inputs.next() else { return Ok(None) };
        let (file, ranks) = (self.next_file, self.ranks.count());
        self.next_file += 1;
        let first_section = (self.ranks.rank() + ranks - file % ranks) % ranks;
        let starts_file = first_section == 0;
        let origin = Origin { path: name.as_path().into(), file, starts_file, ..Origin::default() };
        if matches!(content, Content::Text(None))
            && let Some(text) = self.in_sections(&name, first_section, cancel)?
        {
            return Ok(Some((origin, Open::Text(Box::new(text)))));
        }
        let file = match content {
            Content::Batches(batches) => {
                let (next, ending) = (Arc::new(Mutex::new(batches)), Ending::Nothing);
                return Ok(Some((origin, Open::Batches(next, Arc::default(), 0..0, ending))));
            }
            _ if !starts_file => return Ok(None),
            Content::Peeked(file) => file,
            Content::Text(stream) => {
                InputFile::open(&name, stream.as_ref(), &self.transport, cancel)
                    .map_err(Error::file(&name))?
            }
        };
        let lines = Some(Lines::new(file, self.chunk_bytes));
        Ok(Some((origin, Open::Text(Box::new(Text { lines, ..Text::default() })))))
    }

    /// `None` unless the file is worth cutting, and any line of it can be parsed by itself. That of
    /// a CSV may lie within quotes.
    fn in_sections(&self, path: &Path, first: usize, cancel: &Cancel) -> Result<Option<Text>> {
        let (bytes, failed) = (SECTION_CHUNKS * self.chunk_bytes, Error::file(path));
        let is_large = |info: std::fs::Metadata| info.is_file() && info.len() > bytes as u64;
        if self.ranks.is_alone()
            || self.format == Format::Table
            || self.transport.command.is_some()
            || !path.metadata().map(is_large).map_err(&failed)?
        {
            return Ok(None);
        }
        let mut file = InputFile::open(path, None, &self.transport, cancel).map_err(&failed)?;
        let Some(plain) = file.plain().map_err(&failed)? else { return Ok(None) };
        let head = file.peek(self.chunk_bytes, cancel).map_err(&failed)?;
        let head = &head[..memchr::memrchr(b'\n', head).map_or(0, |end| end + 1)];
        let mut head = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).to_vec();
        if head.trim_ascii().is_empty() {
            return Ok(None);
        }
        let dialect @ Dialect::Lines(_) = self.choose(path, &mut head)? else { return Ok(None) };
        let sections = Sections::new(plain, bytes, first, self.ranks.count()).map_err(&failed)?;
        Ok(Some(Text { dialect: Some(dialect), sections: Some(sections), ..Text::default() }))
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

impl Text {
    fn cut(&mut self, text: &mut Vec<u8>, origin: &mut Origin, most_rows: usize) -> Piece {
        match self.dialect.clone() {
            None => Piece::Blank(memchr::memchr_iter(b'\n', text).count() as u32),
            Some(Dialect::Lines(parser)) => {
                text.extend_from_slice(&[b'\n'; PADDING]);
                Piece::Lines(parser)
            }
            Some(Dialect::Csv(file)) => {
                if !self.carried.is_empty() {
                    self.carried.append(text);
                    std::mem::swap(&mut self.carried, text);
                }
                let (rows, len, lines) = file.find_rows(text, origin.ends_file, most_rows);
                self.carried.extend_from_slice(&text[len..]);
                text.truncate(len);
                if rows.len() == most_rows && !self.carried.is_empty() {
                    self.pause = Some(std::mem::take(&mut origin.ends_file));
                }
                Piece::Csv(file, rows, lines)
            }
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
