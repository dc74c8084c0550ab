//! Layers that turn a file's bytes into plain UTF-8 lines.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding};

use super::file::ByteStream;

const DECODED_BYTES: usize = 32 << 10;

/// Turns carriage returns into newlines.
pub struct MacLines(pub ByteStream);

impl Read for MacLines {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        buffer[..len].iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        Ok(len)
    }
}

/// Transcodes to UTF-8. Fails on invalid bytes, since replacing them would merge different ids.
pub struct Transcoding {
    source: BufReader<ByteStream>,
    /// `None` once the source has ended.
    decoder: Option<Decoder>,
    decoded: Cursor<Vec<u8>>,
}

impl Transcoding {
    pub fn new(bytes: ByteStream, encoding: &'static Encoding) -> Self {
        let decoder = Some(encoding.new_decoder());
        Self { source: BufReader::new(bytes), decoder, decoded: Cursor::default() }
    }
}

impl Read for Transcoding {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoded.fill_buf()?.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let bytes = self.source.fill_buf()?;
            let mut text = vec![0; DECODED_BYTES];
            let is_last = bytes.is_empty();
            let (outcome, read, len) =
                decoder.decode_to_utf8_without_replacement(bytes, &mut text, is_last);
            if let DecoderResult::Malformed(..) = outcome {
                let cause = format!(
                    "it is not valid {}; name its true --encoding",
                    decoder.encoding().name()
                );
                return Err(io::Error::new(ErrorKind::InvalidData, cause));
            }
            self.source.consume(read);
            text.truncate(len);
            self.decoded = Cursor::new(text);
            self.decoder.take_if(|_| is_last);
        }
        self.decoded.read(buffer)
    }
}
