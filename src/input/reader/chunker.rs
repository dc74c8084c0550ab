//! Reads the inputs in order, and cuts them into raw chunks that any thread can parse.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::source::{BatchEnd, Batches, Content, Input};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::input::formats::arrays::SourceBatch;
use crate::input::formats::columnar::ColumnarParser;
use crate::input::formats::criteo;
use crate::input::formats::csv::{CsvFile, CsvOpener, Row};
use crate::input::formats::line_parser::LineParser;
use crate::input::formats::line_parsers;
use crate::input::io::file::{DecodeOptions, InputFile};
use crate::input::io::lines::{BYTE_ORDER_MARK, ChunkOrigin, LineReader, PADDING};
use crate::input::records::chunk::Chunk;
use crate::input::sharding::sections::Sections;
use crate::input::{Format, ReadOptions, Schema};
use crate::runtime::{Cancel, lock};

/// How many chunks make a section of an uncompressed file.
const SECTION_CHUNKS: usize = 4;

/// A CSV chunk has at most `chunk_bytes / ROW_BYTES` rows. Otherwise all the rows that were
/// buffered behind a stray quote would come in one chunk.
const ROW_BYTES: usize = 8;

/// How the text of one file is parsed.
#[derive(Clone)]
enum TextParser {
    Lines(Arc<dyn LineParser>),
    Csv(Arc<CsvFile>),
}

enum OpenInput {
    Text(Box<OpenText>),
    /// A table, with its current batch.
    Batches {
        next: Arc<Mutex<Batches>>,
        batch: Arc<SourceBatch>,
        rows_left: Range<usize>,
        ending: BatchEnd,
    },
}

#[derive(Default)]
struct OpenText {
    /// `None` between two sections.
    lines: Option<LineReader>,
    /// Chosen from the first lines that are not blank.
    parser: Option<TextParser>,
    /// CSV text for the next chunk: a row whose quote is still open, or rows over the chunk's
    /// limit.
    pending_text: Vec<u8>,
    /// `Some` while rows over the limit are pending, and nothing more is read. It is the
    /// `ends_file` flag for the last of them.
    deferred_ends_file: Option<bool>,
    /// This rank's sections, if the file is split among ranks.
    sections: Option<Sections>,
    is_before_last_section: bool,
}

/// A chunk before parsing. Its text, if it has any, is in a separate buffer.
pub enum RawChunk {
    /// A number of blank lines, before the file's parser has been chosen.
    Blank(u32),
    Lines(Arc<dyn LineParser>),
    /// The rows, and the number of lines that they cover.
    Csv(Arc<CsvFile>, Vec<Row>, u32),
    Batch(Arc<SourceBatch>, Range<usize>),
}

pub struct Chunker {
    inputs: std::vec::IntoIter<Input>,
    /// The index of the next input.
    next_file: usize,
    /// The input being read, and the origin of its next chunk.
    open: Option<(ChunkOrigin, OpenInput)>,
    /// The ranks that share the inputs.
    ranks: Ranks,
    format: Format,
    /// See [`line_parsers`].
    parsers: Vec<Arc<dyn LineParser>>,
    csv: Option<CsvOpener>,
    decoding: DecodeOptions,
    chunk_bytes: usize,
}

impl Chunker {
    /// `inputs` begins with the file that `options.start` points into.
    pub fn new(inputs: Vec<Input>, schema: &Arc<Schema>, options: &ReadOptions) -> Result<Self> {
        Ok(Self {
            inputs: inputs.into_iter(),
            next_file: options.start.map_or(0, |start| start.files),
            open: None,
            ranks: if options.is_shared { options.ranks.clone() } else { Ranks::default() },
            format: options.format,
            parsers: line_parsers(schema, options)?,
            csv: options.csv.clone(),
            decoding: options.decoding.clone(),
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

    /// This rank's next chunk, or `None` after the last input. A chunk of text goes into `text`.
    pub fn read(
        &mut self,
        text: &mut Vec<u8>,
        cancel: &Cancel,
    ) -> Result<Option<(ChunkOrigin, RawChunk)>> {
        while !self.is_finished() {
            let open =
                self.open.take().map_or_else(|| self.open_next(cancel), |open| Ok(Some(open)));
            let Some((mut origin, mut open)) = open? else { continue };
            let Some(raw) = self.read_from(&mut open, &mut origin, text, cancel)? else {
                continue;
            };
            let next = ChunkOrigin {
                path: Arc::clone(&origin.path),
                file: origin.file,
                ..ChunkOrigin::default()
            };
            self.open = (!origin.ends_file).then_some((next, open));
            return Ok(Some((origin, raw)));
        }
        Ok(None)
    }

    fn read_from(
        &self,
        open: &mut OpenInput,
        origin: &mut ChunkOrigin,
        text: &mut Vec<u8>,
        cancel: &Cancel,
    ) -> Result<Option<RawChunk>> {
        let path = Arc::clone(&origin.path);
        match open {
            OpenInput::Batches { next, batch, rows_left, ending } => {
                if rows_left.start == rows_left.end {
                    let next = Arc::clone(next);
                    let Some((new_batch, new_ending)) =
                        cancel.abandoning(move || lock(&next)())??
                    else {
                        return Ok(None);
                    };
                    *rows_left = 0..new_batch.rows;
                    *batch = Arc::new(new_batch);
                    *ending = new_ending;
                }
                // Large batches are decoded faster, and small chunks are hashed faster.
                let count = (self.chunk_bytes / size_of::<u64>()).div_ceil(batch.columns.len() + 1);
                let rows = rows_left.start..rows_left.end.min(rows_left.start + count.max(1));
                rows_left.start = rows.end;
                let ending =
                    if rows_left.start == rows_left.end { *ending } else { BatchEnd::Nothing };
                origin.ends_file = ending == BatchEnd::File;
                origin.ends_section = ending == BatchEnd::Section;
                origin.has_rows = true;
                Ok(Some(RawChunk::Batch(Arc::clone(batch), rows)))
            }
            OpenInput::Text(open) => {
                if let (None, Some(sections)) = (&open.lines, &mut open.sections)
                    && let Some(section) = sections.next(cancel).map_err(Error::file(&path))?
                {
                    open.lines = Some(LineReader::new(section.file, self.chunk_bytes));
                    origin.starts_file = section.is_first;
                    open.is_before_last_section = !section.is_last;
                }
                let Some(lines) = &mut open.lines else { return Ok(None) };
                match open.deferred_ends_file.take() {
                    Some(has_ended) => {
                        text.clear();
                        origin.ends_file = has_ended;
                    }
                    None => lines.read(text, origin, cancel).map_err(Error::file(&path))?,
                }
                if origin.ends_file && open.is_before_last_section {
                    origin.ends_file = false;
                    origin.ends_section = true;
                    open.lines = None;
                }
                if open.parser.is_none() && !text.trim_ascii_start().is_empty() {
                    open.parser = Some(self.choose_parser(&path, text)?);
                }
                Ok(Some(open.cut(text, origin, self.chunk_bytes.div_ceil(ROW_BYTES))))
            }
        }
    }

    /// Opens the next input. Returns `None` if all of it belongs to other ranks.
    fn open_next(&mut self, cancel: &Cancel) -> Result<Option<(ChunkOrigin, OpenInput)>> {
        let Some(Input { name, content }) = self.inputs.next() else { return Ok(None) };
        let file = self.next_file;
        let ranks = self.ranks.count();
        self.next_file += 1;
        let first_section = (self.ranks.rank() + ranks - file % ranks) % ranks;
        let starts_file = first_section == 0;
        let origin = ChunkOrigin {
            path: name.as_path().into(),
            file,
            starts_file,
            ..ChunkOrigin::default()
        };
        if matches!(content, Content::Text(None))
            && let Some(text) = self.open_sections(&name, first_section, cancel)?
        {
            return Ok(Some((origin, OpenInput::Text(Box::new(text)))));
        }
        let file = match content {
            Content::Batches(batches) => {
                let open = OpenInput::Batches {
                    next: Arc::new(Mutex::new(batches)),
                    batch: Arc::default(),
                    rows_left: 0..0,
                    ending: BatchEnd::Nothing,
                };
                return Ok(Some((origin, open)));
            }
            _ if !starts_file => return Ok(None),
            Content::Peeked(file) => file,
            Content::Text(stream) => {
                InputFile::open(&name, stream.as_ref(), &self.decoding, cancel)
                    .map_err(Error::file(&name))?
            }
        };
        let lines = Some(LineReader::new(file, self.chunk_bytes));
        Ok(Some((origin, OpenInput::Text(Box::new(OpenText { lines, ..OpenText::default() })))))
    }

    /// Opens this rank's sections of a file. Returns `None` unless the file is large and seekable,
    /// and each line can be parsed by itself. A CSV line cannot, since it may lie within quotes.
    fn open_sections(
        &self,
        path: &Path,
        first: usize,
        cancel: &Cancel,
    ) -> Result<Option<OpenText>> {
        let bytes = SECTION_CHUNKS * self.chunk_bytes;
        let failed = Error::file(path);
        let is_large = |info: std::fs::Metadata| info.is_file() && info.len() > bytes as u64;
        if self.ranks.is_alone()
            || self.format == Format::Table
            || self.decoding.command.is_some()
            || !path.metadata().map(is_large).map_err(&failed)?
        {
            return Ok(None);
        }
        let mut file = InputFile::open(path, None, &self.decoding, cancel).map_err(&failed)?;
        let Some(seekable) = file.seekable().map_err(&failed)? else { return Ok(None) };
        let head = file.peek(self.chunk_bytes, cancel).map_err(&failed)?;
        let head = &head[..memchr::memrchr(b'\n', head).map_or(0, |end| end + 1)];
        let mut head = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).to_vec();
        if head.trim_ascii().is_empty() {
            return Ok(None);
        }
        let parser @ TextParser::Lines(_) = self.choose_parser(path, &mut head)? else {
            return Ok(None);
        };
        let sections =
            Sections::new(seekable, bytes, first, self.ranks.count()).map_err(&failed)?;
        Ok(Some(OpenText { parser: Some(parser), sections: Some(sections), ..OpenText::default() }))
    }

    /// Chooses the parser from a file's first lines, and blanks the lines of a CSV header.
    fn choose_parser(&self, path: &Path, text: &mut Vec<u8>) -> Result<TextParser> {
        let is_csv = self.format == Format::Table
            || (self.format == Format::Criteo && criteo::has_header(text));
        match (&self.csv, &self.parsers[..]) {
            (Some(open), _) if is_csv => {
                let file = open(path, text)?;
                let header = text.split_inclusive(|&byte| byte == b'\n').take(file.header_lines);
                let (lines, len) =
                    header.fold((0, 0), |(lines, len), line| (lines + 1, len + line.len()));
                text.splice(..len, std::iter::repeat_n(b'\n', lines));
                Ok(TextParser::Csv(Arc::new(file)))
            }
            (_, [_, unlabelled]) if !criteo::has_labels(text) => {
                Ok(TextParser::Lines(Arc::clone(unlabelled)))
            }
            (_, [parser, ..]) => Ok(TextParser::Lines(Arc::clone(parser))),
            (_, []) => {
                Err(Error::Argument("CSV is read through pyarrow, by the Python package".into()))
            }
        }
    }
}

impl OpenText {
    fn cut(&mut self, text: &mut Vec<u8>, origin: &mut ChunkOrigin, max_rows: usize) -> RawChunk {
        match self.parser.clone() {
            None => RawChunk::Blank(memchr::memchr_iter(b'\n', text).count() as u32),
            Some(TextParser::Lines(parser)) => {
                text.extend_from_slice(&[b'\n'; PADDING]);
                RawChunk::Lines(parser)
            }
            Some(TextParser::Csv(file)) => {
                if !self.pending_text.is_empty() {
                    self.pending_text.append(text);
                    std::mem::swap(&mut self.pending_text, text);
                }
                let (rows, len, lines) = file.find_rows(text, origin.ends_file, max_rows);
                self.pending_text.extend_from_slice(&text[len..]);
                text.truncate(len);
                if rows.len() == max_rows && !self.pending_text.is_empty() {
                    self.deferred_ends_file = Some(std::mem::take(&mut origin.ends_file));
                }
                RawChunk::Csv(file, rows, lines)
            }
        }
    }
}

impl RawChunk {
    /// Appends the records to `chunk`, after [`Chunk::begin`].
    pub fn parse(
        self,
        text: &[u8],
        schema: &Schema,
        columns: Option<&ColumnarParser>,
        chunk: &mut Chunk,
    ) -> Result<()> {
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
        chunk.scale_weights(schema);
        chunk.keep_last(schema);
        chunk.drop_trivial_ends();
        Ok(())
    }
}
