//! Opens a file, and passes its bytes through a pipe command, a decompressor and a transcoder.
//!
//! Reads from a pipe can be cancelled. Otherwise a cancelled load would stay blocked on the pipe,
//! and consume the next load's first records.

use std::fs::File;
use std::io::{self, BufRead, Cursor, Read};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use encoding_rs::Encoding;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::command::{PipeCommand, Stdin};
use super::compression::{Codec, Decompressor, MAGIC_BYTES, refuse_other_codecs};
use super::decoding::{MacLines, Transcoding};
use crate::runtime::{Cancel, lock};

const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// If this prefix of a file has carriage returns and no newline, carriage returns end its lines.
const FIRST_LINE_BYTES: usize = 64 << 10;

const FETCHED_BYTES: u64 = 2 << 20;

pub type ByteStream = Box<dyn Read + Send>;

/// Opens a file that is not on a local disk.
pub type StreamOpener = Arc<dyn Fn() -> io::Result<ByteStream> + Send + Sync>;

/// How a file's bytes become text, apart from compression, which is detected.
#[derive(Clone, Default)]
pub struct DecodeOptions {
    /// A shell command that each file goes through.
    pub command: Option<String>,
    pub encoding: Option<&'static Encoding>,
}

enum Opened {
    /// A regular file. It has its own variant, since it can be read into uninitialized memory.
    Plain(File),
    Other(ByteStream),
}

pub struct InputFile {
    /// Bytes that have been peeked at, and not yet consumed.
    peeked: Cursor<Vec<u8>>,
    rest: Opened,
    /// The cancellation token of the current call. One file may be read by many loads.
    cancel: Arc<Mutex<Cancel>>,
    garbage_bytes: Arc<AtomicU64>,
}

impl InputFile {
    pub fn open(
        path: &Path,
        stream: Option<&StreamOpener>,
        decoding: &DecodeOptions,
        cancel: &Cancel,
    ) -> io::Result<Self> {
        let current = Arc::new(Mutex::new(cancel.clone()));
        let pipe = |file, command| {
            let cancel = Arc::clone(&current);
            Opened::Other(Box::new(CancellablePipe { file, command, needs_no_poll: false, cancel }))
        };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let source = match stream {
            Some(open) => {
                let open = Arc::clone(open);
                Stdin::Stream(cancel.abandoning(move || open())??)
            }
            None => Stdin::File(rustix::fs::open(path, flags, Mode::empty())?.into()),
        };
        let rest = match (source, &decoding.command) {
            (Stdin::Stream(bytes), None) => Opened::Other(Box::new(CancellableStream {
                source: Arc::new(Mutex::new(bytes)),
                block: Cursor::default(),
                cancel: Arc::clone(&current),
            })),
            (Stdin::File(file), None) if file.metadata()?.is_file() => Opened::Plain(file),
            (Stdin::File(file), None) => pipe(file, None),
            (source, Some(command)) => {
                if let Stdin::File(file) = &source {
                    // To the command, a pipe that has no writer yet would look like an empty file.
                    while !becomes_readable(file, cancel)? {}
                    rustix::fs::fcntl_setfl(file, OFlags::empty())?;
                }
                let (running, output) = PipeCommand::start(command, source)?;
                pipe(output, Some(running))
            }
        };
        let mut file = Self::new(rest, current);
        let has_compressed_suffix = path.extension().is_some_and(|end| end == "gz" || end == "zst");
        let start = file.peek(MAGIC_BYTES, cancel)?;
        if let Some(codec) = Codec::of(start) {
            let garbage_bytes = Some(Arc::clone(&file.garbage_bytes));
            file = file.with_layer(|bytes| Decompressor::new(bytes, codec, garbage_bytes))?;
        } else if start.len() < 4 && has_compressed_suffix && decoding.command.is_none() {
            let cause = "the compressed file is cut short";
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        } else {
            refuse_other_codecs(start)?;
        }
        if let Some(encoding) = decoding.encoding {
            file = file.with_layer(|bytes| Ok(Transcoding::new(bytes, encoding)))?;
        }
        let start = file.peek(FIRST_LINE_BYTES, cancel)?;
        if memchr::memchr(b'\n', start).is_none() && start.trim_ascii_end().contains(&b'\r') {
            file = file.with_layer(|bytes| Ok(MacLines(bytes)))?;
        }
        Ok(file)
    }

    /// Bytes that need no decoding.
    pub fn of_text(bytes: ByteStream) -> Self {
        Self::new(Opened::Other(bytes), Arc::default())
    }

    fn new(rest: Opened, cancel: Arc<Mutex<Cancel>>) -> Self {
        Self { peeked: Cursor::default(), rest, cancel, garbage_bytes: Arc::default() }
    }

    /// Once the file has been read: how many bytes after its last gzip member were ignored.
    pub fn garbage_bytes(&self) -> u64 {
        self.garbage_bytes.load(Ordering::Relaxed)
    }

    /// The underlying file, if it is a regular file that needs no decoding, and so allows seeking.
    pub fn seekable(&self) -> io::Result<Option<File>> {
        if let Opened::Plain(file) = &self.rest { file.try_clone().map(Some) } else { Ok(None) }
    }

    fn with_layer<R: Read + Send + 'static>(
        self,
        layer: impl FnOnce(ByteStream) -> io::Result<R>,
    ) -> io::Result<Self> {
        let bytes: ByteStream = match self.rest {
            Opened::Plain(file) => Box::new(self.peeked.chain(file)),
            Opened::Other(rest) => Box::new(self.peeked.chain(rest)),
        };
        Ok(Self { peeked: Cursor::default(), rest: Opened::Other(Box::new(layer(bytes)?)), ..self })
    }

    /// The first `count` bytes, or all if there are fewer, of a file that has not been read yet.
    pub fn peek(&mut self, count: usize, cancel: &Cancel) -> io::Result<&[u8]> {
        let mut peeked = std::mem::take(self.peeked.get_mut());
        self.read(count.saturating_sub(peeked.len()), &mut peeked, cancel)?;
        self.peeked = Cursor::new(peeked);
        Ok(self.peeked.get_ref())
    }

    /// Appends `count` bytes, or fewer at the end of the file, and returns how many.
    pub fn read(&mut self, count: usize, text: &mut Vec<u8>, cancel: &Cancel) -> io::Result<usize> {
        *lock(&self.cancel) = cancel.clone();
        let from_peeked = (&mut self.peeked).take(count as u64).read_to_end(text)?;
        let left = (count - from_peeked) as u64;
        let from_rest = match &mut self.rest {
            Opened::Plain(file) => file.take(left).read_to_end(text)?,
            Opened::Other(bytes) => bytes.take(left).read_to_end(text)?,
        };
        Ok(from_peeked + from_rest)
    }
}

/// A remote stream. Its reads cannot be interrupted, so they run on a thread that can be abandoned.
struct CancellableStream {
    source: Arc<Mutex<ByteStream>>,
    block: Cursor<Vec<u8>>,
    cancel: Arc<Mutex<Cancel>>,
}

impl Read for CancellableStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.block.fill_buf()?.is_empty() {
            let source = Arc::clone(&self.source);
            let cancel = lock(&self.cancel).clone();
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

/// Waits for at most [`POLL_TIMEOUT`].
fn becomes_readable(file: &File, cancel: &Cancel) -> io::Result<bool> {
    let mut events = [PollFd::new(file, PollFlags::IN)];
    let ready = rustix::io::retry_on_intr(|| poll(&mut events, Some(&POLL_TIMEOUT)))?;
    cancel.check()?;
    Ok(ready > 0)
}

/// A pipe that is polled, with a check for cancellation between polls.
struct CancellablePipe {
    file: File,
    /// The command that `file` is the output of.
    command: Option<PipeCommand>,
    /// The pipe is non-blocking and has had a writer, so an empty read can only mean end of file.
    needs_no_poll: bool,
    cancel: Arc<Mutex<Cancel>>,
}

impl Read for CancellablePipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cancel = &lock(&self.cancel).clone();
        loop {
            self.command.as_mut().map_or(Ok(()), PipeCommand::trim_stderr)?;
            // On macOS, only a read finds that a named pipe's last writer has gone.
            if !(becomes_readable(&self.file, cancel)? || self.needs_no_poll) {
                continue;
            }
            self.needs_no_poll = rustix::fs::fcntl_getfl(&self.file)?.contains(OFlags::NONBLOCK);
            match (self.file.read(buffer), &mut self.command) {
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {}
                // Check the exit status before the last lines are parsed: a command that died may
                // have truncated one.
                (Ok(0), Some(command)) if !buffer.is_empty() => {
                    return command.finish(cancel).map(|()| 0);
                }
                (outcome, _) => return outcome,
            }
        }
    }
}
