//! Decompresses gzip and zstd as their command-line tools do: any number of members, of either
//! kind.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use flate2::{Decompress, FlushDecompress, Status};
use zstd::stream::raw::{self, DParameter, Operation};

/// Enough bytes to recognize every file type in this module.
pub const MAGIC_BYTES: usize = 7;

const BUFFER_BYTES: usize = 128 << 10;
const GZIP_WINDOW_LOG: u8 = 15;
/// The window of `zstd --long=31`, the largest. Its memory is touched only as text fills it.
const ZSTD_WINDOW_LOG: u32 = 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Zstd,
}

impl Codec {
    /// Detects the codec from the first bytes of a member.
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // A frame, or one of the skippable ones that parallel compressors put first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    fn damaged(self, cause: impl std::fmt::Display) -> io::Error {
        let name = if self == Self::Gzip { "gzip" } else { "zstd" };
        let message = format!("its {name} is cut short or damaged: {cause}");
        io::Error::new(ErrorKind::InvalidData, message)
    }
}

/// Rejects unsupported compression, whose bytes would otherwise be reported as bad lines.
pub fn refuse_other_codecs(start: &[u8]) -> io::Result<()> {
    let (name, command) = match start {
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => ("bzip2", "bzcat"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("xz", "xzcat"),
        [0x5d, 0, 0, ..] => ("lzma", "xzcat"),
        [0x04, 0x22, 0x4d, 0x18, ..] => ("lz4", "lz4cat"),
        [0x1f, 0x9d | 0x9e | 0x1e | 0xa0, ..] => ("a forerunner of gzip", "'gzip -dc'"),
        [0x25..=0x27, 0xb5, 0x2f, 0xfd, ..] => ("a zstd from before 0.8", "zstdcat"),
        [b'P', b'K', 3, 4, ..] => {
            let cause = "it is a zip archive or a spreadsheet; unpack it, or save it as CSV. For \
                         an archive of one file, pass --pipe-command 'gzip -dc'";
            return Err(io::Error::new(ErrorKind::InvalidData, cause));
        }
        _ => return Ok(()),
    };
    let cause = format!("it is compressed with {name}; pass --pipe-command {command}");
    Err(io::Error::new(ErrorKind::InvalidData, cause))
}

pub struct Decompressor<R> {
    /// The first bytes of a member, which were read ahead to detect its codec.
    start: Cursor<Vec<u8>>,
    source: BufReader<R>,
    /// The codec of the current or latest member.
    codec: Codec,
    is_in_member: bool,
    gzip: Decompress,
    zstd: raw::Decoder<'static>,
    garbage_bytes: Option<Arc<AtomicU64>>,
}

impl<R: Read> Decompressor<R> {
    /// After its last member, gzip ignores zeros in silence and other bytes with a warning. Those
    /// are counted in `garbage_bytes`; without it, they are an error.
    pub fn new(source: R, codec: Codec, garbage_bytes: Option<Arc<AtomicU64>>) -> io::Result<Self> {
        let mut zstd = raw::Decoder::new()?;
        zstd.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_LOG))?;
        let start = Cursor::default();
        let source = BufReader::with_capacity(BUFFER_BYTES, source);
        let gzip = Decompress::new_gzip(GZIP_WINDOW_LOG);
        Ok(Self { start, source, codec, is_in_member: true, gzip, zstd, garbage_bytes })
    }

    /// Returns the bytes written, which may be none.
    fn decode(&mut self, text: &mut [u8]) -> io::Result<usize> {
        let mut source = (&mut self.start).chain(&mut self.source);
        let bytes = source.fill_buf()?;
        let codec = self.codec;
        let (read, written, has_ended) = match codec {
            Codec::Gzip => {
                let gzip = &mut self.gzip;
                let before = (gzip.total_in(), gzip.total_out());
                let status = gzip.decompress(bytes, text, FlushDecompress::None);
                let has_ended = status.map_err(|error| codec.damaged(error))? == Status::StreamEnd;
                let (read, written) = (gzip.total_in() - before.0, gzip.total_out() - before.1);
                (read as usize, written as usize, has_ended)
            }
            Codec::Zstd => {
                let status = self.zstd.run_on_buffers(bytes, text);
                let status = status.map_err(|error| codec.damaged(error))?;
                (status.bytes_read, status.bytes_written, status.remaining == 0)
            }
        };
        if read + written == 0 && !has_ended {
            return Err(codec.damaged("it ends within a member"));
        }
        source.consume(read);
        self.is_in_member = !has_ended;
        Ok(written)
    }

    /// Returns whether there is another member.
    fn begin_member(&mut self) -> io::Result<bool> {
        let mut start = Vec::new();
        (&mut self.source).take(4).read_to_end(&mut start)?;
        let codec = Codec::of(&start);
        let is_eof = start.is_empty();
        self.start = Cursor::new(start);
        match codec {
            Some(codec) => {
                self.codec = codec;
                self.is_in_member = true;
            }
            None if is_eof => {}
            None if self.codec == Codec::Gzip => self.skip_tail()?,
            None => return Err(self.codec.damaged("what follows a frame is not a frame")),
        }
        if codec == Some(Codec::Gzip) {
            self.gzip = Decompress::new_gzip(GZIP_WINDOW_LOG);
        }
        Ok(self.is_in_member)
    }

    /// Skips trailing garbage. Unlike gzip, fails if it seems to contain a member, whose records
    /// would be lost.
    fn skip_tail(&mut self) -> io::Result<()> {
        // A header with one wrong byte, or of one of gzip's forerunners.
        let mut has_member = matches!(
            self.start.get_ref()[..],
            [0x1f, _, 8, ..] | [_, 0x8b, 8, ..] | [0x1f, 0x9d | 0x9e | 0x1e | 0xa0, ..]
        );
        let mut len = 0;
        let mut is_padding = true;
        let mut latest = [0; 4];
        for byte in BufReader::new((&mut self.start).chain(&mut self.source)).bytes() {
            latest = [latest[1], latest[2], latest[3], byte?];
            len += 1;
            is_padding = is_padding && latest[3] == 0;
            has_member |= matches!(latest, [_, 0x1f, 0x8b, 8] | [0x28, 0xb5, 0x2f, 0xfd]);
            if has_member {
                return Err(self.codec.damaged("there are other bytes between two members"));
            }
        }
        match &self.garbage_bytes {
            _ if is_padding => {}
            // To gzip, a single byte is the start of a header.
            Some(count) if len > 1 => count.store(len, Ordering::Relaxed),
            _ => return Err(self.codec.damaged("what follows a member is not a member")),
        }
        Ok(())
    }
}

impl<R: Read> Read for Decompressor<R> {
    fn read(&mut self, text: &mut [u8]) -> io::Result<usize> {
        while !text.is_empty() && (self.is_in_member || self.begin_member()?) {
            if let written @ 1.. = self.decode(text)? {
                return Ok(written);
            }
        }
        Ok(0)
    }
}
