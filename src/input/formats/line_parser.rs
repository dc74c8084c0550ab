//! The interface of a text format with one record per line, and the loop that drives it.

use crate::input::io::lines::PADDING;
use crate::input::records::chunk::{Chunk, ParseError};

/// The parser of one text format.
pub trait LineParser: Send + Sync {
    /// Comes before the lines of each text.
    fn prepare(&self, _text: &[u8], _chunk: &mut Chunk) {}

    /// Appends the record on the line that begins at `start`, and returns where the next line
    /// begins. The line is not blank. After an error, the caller rolls back what was appended.
    fn parse_line(
        &self,
        text: &[u8],
        start: usize,
        chunk: &mut Chunk,
    ) -> Result<usize, Box<ParseError>>;

    /// Whether a line that starts with `#` counts as blank.
    fn has_comments(&self) -> bool {
        false
    }
}

impl Chunk {
    /// Appends the records in `text`, which is complete lines followed by [`PADDING`] bytes.
    /// Returns the number of lines.
    pub fn parse_lines(&mut self, text: &[u8], parser: &dyn LineParser) -> u32 {
        let mut start = 0;
        let mut lines = 0;
        let has_comments = parser.has_comments();
        parser.prepare(text, self);
        while start + PADDING < text.len() {
            let rest = &text[start..];
            let line = || first_line(rest);
            let indent = rest.iter().take_while(|byte| b" \t\r\x0c".contains(byte)).count();
            if rest[indent] == b'\n' || (has_comments && rest[indent] == b'#') {
                start += line().len() + 1;
            } else {
                let outcome = parser.parse_line(text, start, self).map(|next| start = next);
                let outcome = outcome.map_err(|mut error| {
                    start += line().len() + 1;
                    if line().trim_ascii().contains(&b'\r') {
                        error.cause += " (the line has a carriage return inside; lines must end \
                                        with LF or CRLF)";
                    }
                    error
                });
                if !self.end_record(outcome, lines) {
                    break;
                }
            }
            lines += 1;
        }
        lines
    }
}

/// The first line, without its newline.
#[inline]
pub fn first_line(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(b'\n', text).unwrap_or(text.len())]
}

/// A token as it can safely appear in a message.
pub fn quoted(token: &[u8]) -> String {
    let shown = &token[..token.len().min(40)];
    let rest = if shown.len() < token.len() { "..." } else { "" };
    format!("'{}{rest}'", shown.escape_ascii())
}
