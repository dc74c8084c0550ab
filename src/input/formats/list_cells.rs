//! A list in one cell of text, as Python, NumPy, Polars, JSON and Spark write it: `['a', 'b']`,
//! `[1 2]`, `[a, b]`. Its items give the keys that those of a typed list would.

use std::borrow::Cow;

use super::cells::Cell;

/// The separator that stands for such lists.
pub const LIST_SEPARATOR: &[u8] = b"[]";

/// A list that is missing, as dataframes and databases write it.
pub const NO_LIST: [&[u8]; 7] = [b"None", b"nan", b"NaN", b"null", b"NULL", b"NA", b"\\N"];

const UNCLOSED: &str = "is a list in which a quote is not closed, or is followed by more text";
const SHORTENED: &str = "is a list that was shortened when it was written; save it in full, as \
                         with .tolist(), or as Parquet";

pub enum Item<'a> {
    /// Without its quotes and escapes.
    Quoted(Cow<'a, [u8]>),
    Bare(&'a [u8]),
}

impl Item<'_> {
    pub fn cell(&self) -> Cell<'_> {
        match self {
            Self::Quoted(text) => Cell::Text(text),
            Self::Bare(b"None" | b"null" | b"nan" | b"NaN" | b"<NA>") => Cell::Text(b""),
            Self::Bare(b"True" | b"np.True_") => Cell::Text(b"true"),
            Self::Bare(b"False" | b"np.False_") => Cell::Text(b"false"),
            // NumPy writes whole floats as `7.` or `1.e+03`.
            Self::Bare(text) if text.contains(&b'.') => match fast_float2::parse::<f64, _>(text) {
                Ok(value) if value.fract() == 0.0 && value.abs() < EXACT_BELOW => {
                    Cell::Float(value, EXACT_BELOW)
                }
                _ => Cell::Text(text),
            },
            Self::Bare(text) => Cell::Text(text),
        }
    }

    /// Whether a program has written it. A bare word may be a remark, as in `[deleted]`.
    fn is_literal(&self) -> bool {
        matches!(self, Self::Quoted(_)) || self.cell().wide_number(false).is_ok()
    }
}

const EXACT_BELOW: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// The items of a list. It ends after an error.
pub struct Items<'a> {
    rest: &'a [u8],
    /// Whether a space is part of a bare item, as in Spark's `[New York, Rome]`.
    keeps_spaces: bool,
}

impl<'a> Items<'a> {
    /// `None` unless the cell is in brackets.
    pub fn of(cell: &'a [u8]) -> Option<Self> {
        let rest = cell.trim_ascii().strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii();
        let before_quotes = rest.split(|byte| b"'\"".contains(byte)).next().unwrap_or(rest);
        Some(Self { rest, keeps_spaces: before_quotes.contains(&b',') })
    }

    fn item(&mut self, text: &'a [u8]) -> Result<Item<'a>, &'static str> {
        // Within a Python list, NumPy 2 writes its scalars as `np.int64(7)`.
        let call = text.strip_prefix(b"np.").and_then(|name| {
            let len = name.iter().take_while(|&&byte| byte.is_ascii_alphanumeric() || byte == b'_');
            name[len.count()..].strip_prefix(b"(")
        });
        let text = call.unwrap_or(text);
        let (item, rest) = match text {
            [b'b', quote @ (b'\'' | b'"'), rest @ ..] => unquote(rest, *quote, true)?,
            [b'u', quote @ (b'\'' | b'"'), rest @ ..] | [quote @ (b'\'' | b'"'), rest @ ..] => {
                unquote(rest, *quote, false)?
            }
            _ => {
                let ends = |&byte: &u8| match byte {
                    b')' => call.is_some(),
                    b',' => true,
                    _ => byte.is_ascii_whitespace() && !self.keeps_spaces,
                };
                let len = text.iter().position(ends).unwrap_or(text.len());
                match text[..len].trim_ascii() {
                    b"..." | b"\xe2\x80\xa6" => return Err(SHORTENED),
                    bare => (Item::Bare(bare), &text[len..]),
                }
            }
        };
        let rest = call.and(rest.strip_prefix(b")")).unwrap_or(rest);
        if rest.first().is_some_and(|&byte| byte != b',' && !byte.is_ascii_whitespace()) {
            return Err(UNCLOSED);
        }
        let rest = rest.trim_ascii_start();
        self.rest = rest.strip_prefix(b",").unwrap_or(rest).trim_ascii_start();
        Ok(item)
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = Result<Item<'a>, &'static str>;

    fn next(&mut self) -> Option<Self::Item> {
        let text = std::mem::take(&mut self.rest);
        (!text.is_empty()).then(|| self.item(text))
    }
}

/// How many items the cell has, and whether it is beyond doubt a list. `None` if it is none.
/// A missing list has no items.
pub fn measure_list(cell: &[u8]) -> Option<(usize, bool)> {
    if NO_LIST.contains(&cell.trim_ascii()) {
        return Some((0, true));
    }
    Items::of(cell)?.try_fold((0, true), |(count, is_certain), item| match item {
        Ok(item) => Some((count + 1, is_certain && item.is_literal())),
        // It is to be refused, and not taken for one id.
        Err(SHORTENED) => Some((count, is_certain && count > 0)),
        Err(_) => None,
    })
}

/// The item whose opening quote comes before `text`, and what follows its closing quote.
fn unquote(mut text: &[u8], quote: u8, is_bytes: bool) -> Result<(Item<'_>, &[u8]), &'static str> {
    let mut decoded = Vec::new();
    loop {
        let at = memchr::memchr2(quote, b'\\', text).ok_or(UNCLOSED)?;
        let (plain, rest) = (&text[..at], &text[at + 1..]);
        if text[at] == quote && decoded.is_empty() {
            return Ok((Item::Quoted(plain.into()), rest));
        }
        decoded.extend_from_slice(plain);
        if text[at] == quote {
            return Ok((Item::Quoted(decoded.into()), rest));
        }
        let (letter, len) = unescape(rest).unwrap_or(('\\', 0));
        match u8::try_from(letter) {
            Ok(byte) if is_bytes => decoded.push(byte),
            _ => decoded.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        }
        text = &rest[len..];
    }
}

/// The character that the text after a backslash stands for, and how many bytes that takes.
fn unescape(text: &[u8]) -> Option<(char, usize)> {
    let hex = |at: usize, len: usize| {
        u32::from_str_radix(str::from_utf8(text.get(at..at + len)?).ok()?, 16).ok()
    };
    let (code, len) = match *text.first()? {
        byte @ (b'\\' | b'\'' | b'"' | b'/') => (byte.into(), 1),
        b'b' => (8, 1),
        b't' => (9, 1),
        b'n' => (10, 1),
        b'f' => (12, 1),
        b'r' => (13, 1),
        b'x' => (hex(1, 2)?, 3),
        b'U' => (hex(1, 8)?, 9),
        b'u' => match hex(1, 4)? {
            // JSON writes a character beyond U+FFFF as two surrogates.
            high @ 0xd800..0xdc00 if text[5..].starts_with(b"\\u") => {
                let pair = [high as u16, hex(7, 4)? as u16];
                (char::decode_utf16(pair).next()?.ok()?.into(), 11)
            }
            code => (code, 5),
        },
        _ => return None,
    };
    Some((char::from_u32(code)?, len))
}
