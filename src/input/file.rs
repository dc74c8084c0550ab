//! A file's bytes on their way to a parser: through a command, out of their compression, into UTF-8.
//!
//! A pipe is read in a way that can be cancelled. A cancelled load that stayed blocked on one would
//! take the next load's first records.

use std::fs::File;
use std::io::{self, BufRead, Cursor, Read};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use encoding_rs::Encoding;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::command::{Filter, Stdin};
use super::compression::{Codec, Decompressor, MAGIC_BYTES, refuse_other_codecs};
use super::decoding::{MacLines, Transcoding};
use crate::runtime::{Cancel, lock};

const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// If so many first bytes have carriage returns and no newline, those end the lines.
const FIRST_LINE_BYTES: usize = 64 << 10;

const FETCHED_BYTES: u64 = 2 << 20;

pub type Bytes = Box<dyn Read + Send>;

/// Opens a file that is not on a local disk.
pub type StreamOpener = Arc<dyn Fn() -> io::Result<Bytes> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Transport {
    /// A shell command that each file goes through.
    pub command: Option<String>,
    pub encoding: Option<&'static Encoding>,
}

enum Opened {
    /// Apart from the others, since it can be read into memory that has not been cleared.
    Plain(File),
    Other(Bytes),
}

pub struct InputFile {
    /// What has been looked at, and not yet taken.
    ahead: Cursor<Vec<u8>>,
    rest: Opened,
    /// That of the call under way. A file may serve many.
    cancel: Arc<Mutex<Cancel>>,
    garbage_bytes: Arc<AtomicU64>,
}

impl InputFile {
    pub fn open(
        path: &Path,
        stream: Option<&StreamOpener>,
        transport: &Transport,
        cancel: &Cancel,
    ) -> io::Result<Self> {
        let current = Arc::new(Mutex::new(cancel.clone()));
        let waiting = |file, filter| {
            let cancel = Arc::clone(&current);
            Opened::Other(Box::new(Waiting { file, filter, needs_no_poll: false, cancel }))
        };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let source = match stream {
            Some(open) => {
                let open = Arc::clone(open);
                Stdin::Stream(cancel.abandoning(move || open())??)
            }
            None => Stdin::File(rustix::fs::open(path, flags, Mode::empty())?.into()),
        };
        let rest = match (source, &transport.command) {
            (Stdin::Stream(bytes), None) => Opened::Other(Box::new(Fetching {
                source: Arc::new(Mutex::new(bytes)),
                block: Cursor::default(),
                cancel: Arc::clone(&current),
            })),
            (Stdin::File(file), None) if file.metadata()?.is_file() => Opened::Plain(file),
            (Stdin::File(file), None) => waiting(file, None),
            (source, Some(command)) => {
                if let Stdin::File(file) = &source {
                    // To the command, a pipe that has no writer yet would look like an empty file.
                    while !becomes_readable(file, cancel)? {}
                    rustix::fs::fcntl_setfl(file, OFlags::empty())?;
                }
                let (filter, output) = Filter::start(command, source)?;
                waiting(output, Some(filter))
            }
        };
        let mut file = Self::new(rest, current);
        let is_named_so = path.extension().is_some_and(|end| end == "gz" || end == "zst");
        let start = file.peek(MAGIC_BYTES, cancel)?;
        if let Some(codec) = Codec::of(start) {
            let garbage_bytes = Some(Arc::clone(&file.garbage_bytes));
            file = file.through(|bytes| Decompressor::new(bytes, codec, garbage_bytes))?;
        } else if start.len() < 4 && is_named_so && transport.command.is_none() {
            let cause = "the compressed file is cut short";
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        } else {
            refuse_other_codecs(start)?;
        }
        if let Some(encoding) = transport.encoding {
            file = file.through(|bytes| Ok(Transcoding::new(bytes, encoding)))?;
        }
        let start = file.peek(FIRST_LINE_BYTES, cancel)?;
        if memchr::memchr(b'\n', start).is_none() && start.trim_ascii_end().contains(&b'\r') {
            file = file.through(|bytes| Ok(MacLines(bytes)))?;
        }
        Ok(file)
    }

    /// Bytes that need no decoding.
    pub fn of_text(bytes: Bytes) -> Self {
        Self::new(Opened::Other(bytes), Arc::default())
    }

    fn new(rest: Opened, cancel: Arc<Mutex<Cancel>>) -> Self {
        Self { ahead: Cursor::default(), rest, cancel, garbage_bytes: Arc::default() }
    }

    /// Once the file has been read: how many bytes after its last gzip member were ignored.
    pub fn garbage_bytes(&self) -> u64 {
        self.garbage_bytes.load(Ordering::Relaxed)
    }

    /// The file itself, if it has the very bytes that this gives, and can be read at any offset.
    pub fn plain(&self) -> io::Result<Option<File>> {
        if let Opened::Plain(file) = &self.rest { file.try_clone().map(Some) } else { Ok(None) }
    }

    fn through<R: Read + Send + 'static>(
        self,
        layer: impl FnOnce(Bytes) -> io::Result<R>,
    ) -> io::Result<Self> {
        let bytes: Bytes = match self.rest {
            Opened::Plain(file) => Box::new(self.ahead.chain(file)),
            Opened::Other(rest) => Box::new(self.ahead.chain(rest)),
        };
        Ok(Self { ahead: Cursor::default(), rest: Opened::Other(Box::new(layer(bytes)?)), ..self })
    }

    /// The first `count` bytes, or all if there are fewer, of a file that has not been read yet.
    pub fn peek(&mut self, count: usize, cancel: &Cancel) -> io::Result<&[u8]> {
        let mut ahead = std::mem::take(self.ahead.get_mut());
        self.read(count.saturating_sub(ahead.len()), &mut ahead, cancel)?;
        self.ahead = Cursor::new(ahead);
        Ok(self.ahead.get_ref())
    }

    /// Appends `count` bytes, or fewer at the end of the file, and returns how many.
    pub fn read(&mut self, count: usize, text: &mut Vec<u8>, cancel: &Cancel) -> io::Result<usize> {
        *lock(&self.cancel) = cancel.clone();
        let early = (&mut self.ahead).take(count as u64).read_to_end(text)?;
        let left = (count - early) as u64;
        let late = match &mut self.rest {
            Opened::Plain(file) => file.take(left).read_to_end(text)?,
            Opened::Other(bytes) => bytes.take(left).read_to_end(text)?,
        };
        Ok(early + late)
    }
}

/// A stream, whose reads may take long and cannot be cancelled themselves.
struct Fetching {
    source: Arc<Mutex<Bytes>>,
    block: Cursor<Vec<u8>>,
    cancel: Arc<Mutex<Cancel>>,
}

impl Read for Fetching {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.block.fill_buf()?.is_empty() {
            let (source, cancel) = (Arc::clone(&self.source), lock(&self.cancel).clone());
            let mut block = std::mem::take(&mut self.block).into_inner();
            let fetch = move || {
                block.clear();
                lock(&source).by_ref().take(FETCHED_BYTES).read_to_end(&mut block).map(|_| block)
            };
            self.block = Cursor::new(cancel.abandoning(fetch)??);
        }
        self.block.read(buffer)
    }
}

/// Waits for at most [`PATIENCE`].
fn becomes_readable(file: &File, cancel: &Cancel) -> io::Result<bool> {
    let mut events = [PollFd::new(file, PollFlags::IN)];
    let ready = rustix::io::retry_on_intr(|| poll(&mut events, Some(&PATIENCE)))?;
    cancel.check()?;
    Ok(ready > 0)
}

struct Waiting {
    file: File,
    /// The command that `file` is the output of.
    filter: Option<Filter>,
    /// A read cannot block, and a writer has come, so that no bytes can only mean the end.
    needs_no_poll: bool,
    cancel: Arc<Mutex<Cancel>>,
}

impl Read for Waiting {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cancel = &lock(&self.cancel).clone();
        loop {
            self.filter.as_mut().map_or(Ok(()), Filter::trim_stderr)?;
            // On macOS, only a read finds that a named pipe's last writer has gone.
            if !(becomes_readable(&self.file, cancel)? || self.needs_no_poll) {
                continue;
            }
            self.needs_no_poll = rustix::fs::fcntl_getfl(&self.file)?.contains(OFlags::NONBLOCK);
            match (self.file.read(buffer), &mut self.filter) {
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {}
                // Before the last lines are parsed, since a command that died may have cut one short.
                (Ok(0), Some(filter)) if !buffer.is_empty() => {
                    return filter.finish(cancel).map(|()| 0);
                }
                (outcome, _) => return outcome,
            }
        }
    }
}
