//! The rule that turns a value into a key. Stored models depend on it, so it never changes.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A family of ids. Equal values in different key spaces are different keys.
#[derive(Clone, Copy, Debug)]
pub struct KeySpace(u64);

impl KeySpace {
    pub fn new(name: &str) -> Self {
        Self(xxh3_64(name.trim_ascii().to_ascii_lowercase().as_bytes()))
    }

    #[inline]
    pub fn key(self, cell: &[u8]) -> u64 {
        self.canonical_key(canonical(cell))
    }

    /// As [`Self::key`], for text that is [`canonical`] already.
    #[inline(always)]
    pub(in crate::input) fn canonical_key(self, text: &[u8]) -> u64 {
        xxh3_64_with_seed(text, self.0)
    }

    pub fn integer_key(self, value: impl Into<i128>) -> u64 {
        let value = value.into();
        let mut digits = itoa::Buffer::new();
        // An i128 is much slower to format.
        let text = match i64::try_from(value) {
            Ok(narrow) => digits.format(narrow),
            Err(_) => digits.format(value),
        };
        self.canonical_key(text.as_bytes())
    }

    /// The key that the integers from 2^`log2` up to the next power of two share, but for 1 and 2.
    pub fn bucket_key(self, log2: u32) -> u64 {
        self.key(format!("log2:{log2}").as_bytes())
    }
}

/// The cell without surrounding whitespace, and without the `.0` that a dataframe gives integers.
#[inline]
pub fn canonical(cell: &[u8]) -> &[u8] {
    let text = cell.trim_ascii();
    let zeros = text.iter().rev().take_while(|&&byte| byte == b'0').count();
    match &text[..text.len() - zeros] {
        [integer @ .., b'.'] if zeros > 0 && is_plain_integer(integer) => integer,
        _ => text,
    }
}

/// Whether no cell that is cut from these bytes can differ from its canonical form.
pub fn are_canonical(bytes: &[u8]) -> bool {
    !bytes.iter().fold(false, |found, &byte| found | (byte <= b' ') | (byte == b'.'))
}

fn is_plain_integer(text: &[u8]) -> bool {
    match text.strip_prefix(b"-").unwrap_or(text) {
        [b'0'] => true,
        [b'1'..=b'9', rest @ ..] => rest.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}
