//! Criteo's click logs: a label, 13 integers and 26 categories, separated by tabs.

use super::cells::{Buckets, Cell};
use super::labels::zero_or_one;
use super::line_parser::{LineParser, first_line, quoted};
use crate::error::{Error, Result, require};
use crate::input::records::chunk::{Chunk, ParseError};
use crate::input::{KeySpace, Place, Prefix, Schema, Slot};

const INTEGERS: usize = 13;
const CATEGORIES: usize = 26;
const FIELDS: usize = 1 + INTEGERS + CATEGORIES;

enum FieldKind {
    LabelAsFloat,
    LabelAsInteger,
    Integer(Box<Buckets>),
    Category(KeySpace),
}

struct UsedField {
    slot: usize,
    field: usize,
    conversion: FieldKind,
    is_embedded: bool,
}

pub struct Criteo {
    used: Vec<UsedField>,
    uses_label: bool,
    /// Whether the lines start with a label.
    has_label: bool,
}

impl Criteo {
    /// `label`, `i1` to `i13` and `c1` to `c26`.
    pub fn slots() -> Vec<Slot> {
        let integers = (1..=INTEGERS).map(|number| format!("i{number}"));
        let categories = (1..=CATEGORIES).map(|number| format!("c{number}"));
        let embedded = integers.chain(categories).map(|name| Slot::keys(&name));
        std::iter::once(Slot::dense_floats("label", 1)).chain(embedded).collect()
    }

    /// Marks `i1` to `i13` as bucketed, so that they give the same keys when read as CSV columns.
    pub fn mark_integers(slots: &mut [Slot]) {
        let integers = &Self::slots()[1..=INTEGERS];
        for slot in slots {
            slot.bucketed = integers
                .iter()
                .any(|field| field.name.eq_ignore_ascii_case(slot.name.trim_ascii()));
        }
    }

    /// The parser of labelled lines and, if the schema does not use the label, one of unlabelled
    /// lines.
    pub fn variants(schema: &Schema) -> Result<Vec<Self>> {
        let labelled = Self::new(schema, true)?;
        let unlabelled = (!labelled.uses_label).then(|| Self::new(schema, false)).transpose()?;
        Ok([labelled].into_iter().chain(unlabelled).collect())
    }

    /// The schema may name any of the fields, in any order.
    fn new(schema: &Schema, has_label: bool) -> Result<Self> {
        require!(
            schema.prefix() == Prefix::default(),
            "the Criteo format has no ins_id, content or logkey"
        );
        let fields = Self::slots();
        let mut used = Vec::new();
        for (index, (slot, place)) in schema.slots().iter().zip(schema.places()).enumerate() {
            let name = slot.name.trim_ascii();
            let field = fields.iter().position(|field| field.name.eq_ignore_ascii_case(name));
            let space = slot.space();
            let (field, conversion) = match (field, place) {
                (Some(_), Place::Unused) => continue,
                (Some(0), Place::DenseFloats(cells)) if cells.len() == 1 => {
                    (0, FieldKind::LabelAsFloat)
                }
                (Some(0), Place::DenseInts(cells)) if cells.len() == 1 => {
                    (0, FieldKind::LabelAsInteger)
                }
                (Some(field @ 1..=INTEGERS), Place::Keys(_) | Place::Ints(_)) => {
                    (field, FieldKind::Integer(Box::new(Buckets::new(space))))
                }
                (Some(field @ 1..), Place::Keys(_) | Place::Ints(_)) => {
                    (field, FieldKind::Category(space))
                }
                _ => {
                    return Err(Error::Argument(format!(
                        "slot '{}' does not fit the Criteo format, which has 'label' with \
                         dense=1, and the uint64 slots i1 to i13 and c1 to c26",
                        slot.name
                    )));
                }
            };
            let is_embedded = matches!(place, Place::Keys(_));
            used.push(UsedField {
                slot: index,
                field: field.saturating_sub((!has_label).into()),
                conversion,
                is_embedded,
            });
        }
        Ok(Self {
            uses_label: has_label && used.iter().any(|used| used.field == 0),
            used,
            has_label,
        })
    }
}

impl LineParser for Criteo {
    fn parse_line(
        &self,
        text: &[u8],
        start: usize,
        chunk: &mut Chunk,
    ) -> Result<usize, Box<ParseError>> {
        let text = &text[start..];
        let line = first_line(text);
        let ends = field_ends(line);
        let expected = FIELDS - usize::from(!self.has_label);
        let extra = line.get(ends[expected - 1] + 1..).unwrap_or_default().trim_ascii_end();
        if !extra.is_empty() {
            let fields = expected + 1 + memchr::memchr_iter(b'\t', extra).count();
            let cause = format!("the line has {fields} fields, but Criteo's have {expected}");
            return Err(ParseError::new(None, cause));
        }
        if self.has_label && !self.uses_label {
            // Without a label every field would be taken for the one before it.
            let cell = &line[..ends[0]];
            label(cell)
                .map_err(|problem| ParseError::new(None, format!("{} {problem}", quoted(cell))))?;
        }
        for UsedField { slot, field, conversion, is_embedded } in &self.used {
            let keys = if *is_embedded { &mut chunk.keys } else { &mut chunk.ints };
            let to = ends[*field];
            let from = field.checked_sub(1).map_or(0, |before| to.min(ends[before] + 1));
            let cell = &line[from..to];
            let error = |problem| ParseError::new(*slot, format!("{} {problem}", quoted(cell)));
            match conversion {
                FieldKind::LabelAsFloat => {
                    chunk.dense_floats.values.push(label(cell).map_err(error)?.into());
                }
                FieldKind::LabelAsInteger => {
                    chunk.dense_ints.values.push(label(cell).map_err(error)?.into());
                }
                FieldKind::Integer(buckets) => {
                    keys.values.push(buckets.key(cell, &text[from..]).map_err(error)?);
                }
                // Taking the quotes as part of the id would give other keys than a clean file.
                FieldKind::Category(_) if cell.starts_with(b"\"") => {
                    return Err(error("is quoted; write the file without quoting"));
                }
                FieldKind::Category(space) => keys.values.push(space.key(cell)),
            }
        }
        Ok(start + line.len() + 1)
    }
}

/// Where each field ends. Those that were stripped from the end of the line are empty.
#[inline(always)]
fn field_ends(line: &[u8]) -> [usize; FIELDS] {
    const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    let mut ends = [line.len(); FIELDS];
    let mut fields = ends.iter_mut();
    let (words, rest) = line.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    // Fields are too short to pay for a call to `memchr` each, so this tests eight bytes at once.
    for (number, word) in words.iter().chain([&last]).enumerate() {
        let word = u64::from_le_bytes(*word) ^ u64::from_le_bytes([b'\t'; 8]);
        let mut tabs = !(((word & LOW_BITS) + LOW_BITS) | word | LOW_BITS);
        while tabs != 0
            && let Some(end) = fields.next()
        {
            *end = 8 * number + tabs.trailing_zeros() as usize / 8;
            tabs &= tabs - 1;
        }
    }
    ends
}

#[inline]
fn label(cell: &[u8]) -> Result<bool, &'static str> {
    zero_or_one(Cell::Text(cell), false).ok_or(
        "is not a label; without a header, a Criteo file is UTF-8 text whose lines each start with \
         0 or 1 and a tab",
    )
}

/// Whether a file with this beginning has a header, and so must be read as CSV.
pub fn has_header(text: &[u8]) -> bool {
    let lines = text.trim_ascii_start().split(|&byte| byte == b'\n').take(10);
    let mut names = lines.map(|line| line.split(|byte| !byte.is_ascii_alphanumeric()));
    names.any(|mut names| names.any(|name| name.eq_ignore_ascii_case(b"i13")))
}

/// Guesses from a file's beginning whether its lines have labels. With labels, the fourteenth field
/// is a small integer; without, an id of eight characters. Counting fields is not enough, since
/// trailing tabs may have been stripped.
pub fn has_labels(text: &[u8]) -> bool {
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
    let vote = |line: &[u8]| {
        let ends = field_ends(line);
        let is_full = ends[FIELDS - 2] < line.len();
        let has_id = ends[INTEGERS].saturating_sub(ends[INTEGERS - 1] + 1) >= 8;
        if is_full || (label(&line[..ends[0]]).is_ok() && !has_id) { 1 } else { -1 }
    };
    lines.take(1000).map(vote).sum::<i32>() > 0
}
