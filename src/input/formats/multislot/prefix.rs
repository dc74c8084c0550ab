//! The id, the content and the logkey that may start a MultiSlot line.

use crate::input::Prefix;
use crate::input::formats::line_parser::quoted;
use crate::input::records::chunk::Chunk;

const LOGKEY_LEN: usize = 32;

impl Prefix {
    /// Reads each part that the line should have as a count of 1 and a token.
    pub(super) fn parse<'a>(
        self,
        mut next_token: impl FnMut() -> Option<&'a [u8]>,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        let mut part = |is_present: bool, name: &str| {
            if !is_present {
                return Ok(None);
            }
            match (next_token(), next_token()) {
                (Some(b"1"), Some(text)) if str::from_utf8(text).is_ok() => Ok(Some(text)),
                (Some(b"1"), Some(text)) => {
                    Err(format!("the {name} {} is not UTF-8", quoted(text)))
                }
                (Some(b"1") | None, _) => Err(format!("the line ends before its {name}")),
                (Some(count), _) => {
                    Err(format!("the {name} must have the count 1, not {}", quoted(count)))
                }
            }
        };
        let ins_id = part(self.ins_id, "ins_id")?;
        let content = part(self.content, "content")?;
        let logkey = part(self.logkey, "logkey")?;
        for text in [logkey.or(ins_id), content].into_iter().flatten() {
            chunk.texts.push_cell(text);
        }
        let Some(logkey) = logkey else { return Ok(()) };
        let fields = logkey_fields(logkey).ok_or_else(|| {
            format!("the logkey {} is not {LOGKEY_LEN} hexadecimal digits", quoted(logkey))
        })?;
        chunk.dense_ints.values.extend(fields);
        Ok(())
    }
}

fn logkey_fields(logkey: &[u8]) -> Option<[u64; 4]> {
    let logkey: &[u8; LOGKEY_LEN] = logkey.try_into().ok()?;
    let number = |digits: &[u8]| {
        let digit = |byte: u8| char::from(byte).to_digit(16).map(u64::from);
        digits.iter().try_fold(0, |value, &byte| Some(value << 4 | digit(byte)?))
    };
    let (cmatch, rank) = (number(&logkey[11..14])?, number(&logkey[14..16])?);
    Some(Prefix::page_view_cells(number(&logkey[16..])?, cmatch, rank))
}
