//! Paddle's MultiSlot text: for each slot in order, a count and then that many values.

mod fast_path;
mod prefix;
mod quads;

use std::ops::Range;
use std::sync::Arc;

use self::fast_path::{PlainFloats, PlainKeys};
use self::quads::{FindSeparators, IndexedText, ShortFloats, SingleKeys};
use super::cells::{Cell, CellOptions};
use super::labels::LabelRule;
use super::line_parser::{LineParser, quoted};
use super::number::integer_bits;
use crate::input::records::chunk::{Chunk, ChunkColumn, MAX_VALUES, ParseError};
use crate::input::{Place, Prefix, Schema};
use crate::simd::{Lanes, Simd, leading_digits};

/// Paddle treats a sparse float as padding up to this size.
const PADDING_FLOAT: f32 = 1e-6;

/// The fewest numbers in a run that are faster to read four at a time.
const MIN_RUN: usize = 3;

/// Adjacent key slots that are parsed alike, or any other single slot.
struct SlotGroup {
    slots: Range<usize>,
    drops_padding: bool,
    label: Option<LabelRule>,
}

pub struct MultiSlot {
    schema: Arc<Schema>,
    groups: Vec<SlotGroup>,
    drop_padding: bool,
    simd: Simd,
}

impl MultiSlot {
    pub fn new(
        schema: &Arc<Schema>,
        drop_padding: bool,
        options: &CellOptions,
        simd: Simd,
    ) -> Self {
        let places = schema.places();
        let mut groups = Vec::<SlotGroup>::new();
        for slot in schema.first_declared()..places.len() {
            // Keys and their weights lose their padding together, once both have been read.
            let mut paired =
                schema.weighted().iter().flat_map(|pair| [pair.slot, pair.weight_slot]);
            let drops_padding = drop_padding && !paired.any(|other| other == slot);
            let is_keys = |slot: usize| matches!(places[slot], Place::Keys(_));
            match groups.last_mut() {
                Some(group)
                    if is_keys(slot)
                        && is_keys(slot - 1)
                        && group.drops_padding == drops_padding =>
                {
                    group.slots.end += 1;
                }
                _ => {
                    let label = options.label_rule(&schema.slots()[slot]);
                    groups.push(SlotGroup { slots: slot..slot + 1, drops_padding, label });
                }
            }
        }
        Self { schema: Arc::clone(schema), groups, drop_padding, simd }
    }

    /// Parses a group of key slots. On failure, returns the index of the bad slot within the group,
    /// and the text where it begins.
    fn parse_keys<'a>(
        &self,
        &SlotGroup { ref slots, drops_padding, .. }: &SlotGroup,
        text: IndexedText<'a, '_>,
        mut line: Line<'a>,
        keys: &mut ChunkColumn<u64>,
    ) -> Result<Line<'a>, (usize, Line<'a>)> {
        let slots = slots.len();
        let mut done = 0;
        if slots >= MIN_RUN {
            let at = text.bytes.len() - line.0.len();
            let end;
            (done, end) = self.simd.run(SingleKeys { text, at, count: slots, drops_padding, keys });
            line = Line(&text.bytes[end..]);
        }
        if done < slots {
            let (text, slots) = (line.0, slots - done);
            let (more, rest) = self.simd.run(PlainKeys { text, slots, drops_padding, keys });
            (done, line) = (done + more, Line(rest));
        }
        for slot in done..slots {
            let failure = (slot, line);
            for _ in 0..line.count().ok_or(failure)? {
                let key = line.integer().ok_or(failure)?;
                if key != 0 || !drops_padding {
                    keys.values.push(key);
                }
            }
            keys.end_cell();
        }
        Ok(line)
    }

    fn parse_other<'a>(
        &self,
        group: &SlotGroup,
        place: &Place,
        bytes: &'a [u8],
        mut line: Line<'a>,
        chunk: &mut Chunk,
    ) -> Option<Line<'a>> {
        let count = line.count()?;
        match place {
            Place::Floats(_) => {
                for _ in 0..count {
                    let value = line.float()?;
                    if value.abs() > PADDING_FLOAT || !group.drops_padding {
                        chunk.floats.values.push(value);
                    }
                }
                chunk.floats.end_cell();
            }
            Place::DenseInts(cells) | Place::DenseFloats(cells) if count != cells.len() as u64 => {
                return None;
            }
            Place::DenseInts(_) => {
                for _ in 0..count {
                    chunk.dense_ints.values.push(line.integer()?);
                }
            }
            Place::DenseFloats(cells) => {
                let mut count = cells.len();
                let floats = &mut chunk.dense_floats.values;
                if count >= MIN_RUN {
                    let text = IndexedText { bytes, bitmap: &chunk.separators };
                    let at = bytes.len() - line.0.len();
                    let (done, end) = self.simd.run(ShortFloats { text, at, count, floats });
                    (count, line) = (count - done, Line(&bytes[end..]));
                }
                while count > 0 {
                    let (done, rest) = self.simd.run(PlainFloats { text: line.0, count, floats });
                    count -= done;
                    line = Line(rest);
                    if count > 0 {
                        floats.push(line.float()?);
                        count -= 1;
                    }
                }
            }
            _ => {
                for _ in 0..count {
                    line.token()?;
                }
            }
        }
        Some(line)
    }
}

impl LineParser for MultiSlot {
    fn prepare(&self, text: &[u8], chunk: &mut Chunk) {
        self.simd.run(FindSeparators { text, bitmap: &mut chunk.separators });
    }

    fn parse_line(
        &self,
        text: &[u8],
        start: usize,
        chunk: &mut Chunk,
    ) -> Result<usize, Box<ParseError>> {
        let mut line = Line(&text[start..]);
        let schema = &self.schema;
        let places = self.schema.places();
        if schema.prefix() != Prefix::default() {
            let outcome = schema.prefix().parse(|| line.token(), chunk);
            outcome.map_err(|cause| ParseError::new(None, cause))?;
        }
        for group in &self.groups {
            let first = group.slots.start;
            let place = &places[group.slots.start];
            if let Some(rule) = &group.label {
                line = parse_label(rule, place, line, chunk)
                    .map_err(|cause| ParseError::new(first, cause))?;
                continue;
            }
            let indexed = IndexedText { bytes: text, bitmap: &chunk.separators };
            let outcome = match place {
                Place::Keys(_) => self.parse_keys(group, indexed, line, &mut chunk.keys),
                Place::Ints(_) => self.parse_keys(group, indexed, line, &mut chunk.ints),
                _ => self.parse_other(group, place, text, line, chunk).ok_or((0, line)),
            };
            line =
                outcome.map_err(|(slot, at)| ParseError::new(first + slot, explain(at, place)))?;
        }
        chunk.check_all_weights(schema, self.drop_padding)?;
        // Paddle ignores the rest of the line, which hides a wrong count or a second record.
        if !line.0.starts_with(b"\n")
            && let Some(token) = line.token()
        {
            let cause = format!(
                "{} follows the last slot; if the file has more slots, declare them with \
                 used=False",
                quoted(token)
            );
            return Err(ParseError::new(places.len() - 1, cause));
        }
        Ok(text.len() - line.0.len() + 1)
    }
}

fn parse_label<'a>(
    rule: &LabelRule,
    place: &Place,
    start: Line<'a>,
    chunk: &mut Chunk,
) -> Result<Line<'a>, String> {
    let mut line = start;
    let token = line.count().filter(|&count| count == 1).and_then(|_| line.token());
    let cell = Cell::Text(token.ok_or_else(|| explain(start, place))?);
    let label = rule.label(cell, &mut chunk.label_values);
    let label = label.map_err(|problem| format!("{} {problem}", cell.shown()))?;
    match place {
        Place::DenseInts(_) => chunk.dense_ints.values.push(label.into()),
        _ => chunk.dense_floats.values.push(label.into()),
    }
    Ok(line)
}

/// Parses a slot again after it has failed, to describe the error.
#[cold]
fn explain(mut line: Line<'_>, place: &Place) -> String {
    let Some(token) = line.token() else { return "the line ends before this slot".into() };
    let Some(count) = count_of(token) else {
        return format!("expected a count of values, found {}", quoted(token));
    };
    if let Place::DenseInts(cells) | Place::DenseFloats(cells) = place
        && count != cells.len() as u64
    {
        return format!("the count is {count}, but the slot is declared dense={}", cells.len());
    }
    if count > MAX_VALUES as u64 {
        return format!("the count is {count}, above the limit of {MAX_VALUES} values");
    }
    let mut rest = line;
    let left = std::iter::from_fn(|| rest.token()).count();
    if (left as u64) < count {
        return format!("the count is {count}, but the line has only {left} more");
    }
    let problem = |token| match place {
        Place::Floats(_) | Place::DenseFloats(_) => {
            float_of(token).is_none().then_some("is not a finite float32")
        }
        _ => integer_bits(token).err(),
    };
    std::iter::from_fn(|| line.token())
        .find_map(|token| Some(format!("{} {}", quoted(token), problem(token)?)))
        .unwrap_or_default()
}

fn count_of(token: &[u8]) -> Option<u64> {
    integer_bits(token).ok().filter(|_| !token.starts_with(b"-"))
}

fn float_of(token: &[u8]) -> Option<f32> {
    fast_float2::parse(token).ok().filter(|value: &f32| value.is_finite())
}

/// The unread text. It never moves past the line's newline.
///
/// Each method has a fast path for a plain number with no leading whitespace, and falls back on
/// [`Line::token`] for everything else.
#[derive(Clone, Copy)]
struct Line<'a>(&'a [u8]);

impl<'a> Line<'a> {
    #[inline(always)]
    fn token(&mut self) -> Option<&'a [u8]> {
        let (token, rest) = split_token(self.0);
        // Skip one space, so that the next number can take the fast path.
        self.0 = rest.strip_prefix(b" ").unwrap_or(rest);
        (!token.is_empty()).then_some(token)
    }

    /// Moves past a number of `len` bytes and one space, unless the token goes on.
    #[inline(always)]
    fn accept(&mut self, len: usize) -> bool {
        let Some(&next) = self.0.get(len).filter(|_| len > 0) else { return false };
        // A mask, because a `match` here becomes an indirect jump.
        let is_one_of = |set: u64| next <= b' ' && set >> next & 1 == 1;
        if next == b' ' {
            self.0 = &self.0[len + 1..];
        } else if is_one_of(1 << b'\t' | 1 << b'\n' | 1 << b'\r') {
            self.0 = &self.0[len + usize::from(next == b'\t')..];
        } else {
            return false;
        }
        true
    }

    #[inline(always)]
    fn count(&mut self) -> Option<u64> {
        if let [digit @ b'0'..=b'9', b' ', rest @ ..] = self.0 {
            self.0 = rest;
            return Some(u64::from(digit - b'0'));
        }
        let count = match leading_digits(self.0) {
            Some((count, len)) if self.accept(len) => count,
            _ => count_of(self.token()?)?,
        };
        (count <= MAX_VALUES as u64).then_some(count)
    }

    #[inline(always)]
    fn integer(&mut self) -> Option<u64> {
        match leading_digits(self.0) {
            Some((value, len)) if self.accept(len) => Some(value),
            _ => integer_bits(self.token()?).ok(),
        }
    }

    #[inline(always)]
    fn float(&mut self) -> Option<f32> {
        if let Some((value, len)) = self.0.first_chunk().and_then(f32::leading_float)
            && self.accept(len)
        {
            return Some(value);
        }
        match fast_float2::parse_partial::<f32, _>(self.0) {
            Ok((value, len)) if value.is_finite() && self.accept(len) => Some(value),
            _ => float_of(self.token()?),
        }
    }
}

/// The next token, which is empty at the end of the line, and the text after it.
#[inline(never)]
fn split_token(text: &[u8]) -> (&[u8], &[u8]) {
    let is_space = |byte: &u8| matches!(byte, b' ' | b'\t' | b'\r');
    let text = &text[text.iter().take_while(|byte| is_space(byte)).count()..];
    text.split_at(text.iter().take_while(|&byte| !is_space(byte) && *byte != b'\n').count())
}
