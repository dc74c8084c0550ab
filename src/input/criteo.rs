//! Criteo's click logs: a label, 13 integers and 26 categories, separated by tabs.

use super::cells::{Buckets, Cell};
use super::chunk::{Chunk, Fault, LineParser, first_line, quoted};
use super::{KeySpace, Place, Prefix, Schema, Slot};
use crate::error::{Error, Result, require};

const INTEGERS: usize = 13;
const CATEGORIES: usize = 26;
const FIELDS: usize = 1 + INTEGERS + CATEGORIES;

enum Reading {
    LabelAsFloat,
    LabelAsInteger,
    Integer(Box<Buckets>),
    Category(KeySpace),
}

struct Wanted {
    slot: usize,
    field: usize,
    reading: Reading,
    is_embedded: bool,
}

pub struct Criteo {
    wanted: Vec<Wanted>,
    wants_label: bool,
    /// Whether the lines have one.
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

    /// Says of the integer fields what their names imply, for when they come as columns.
    pub fn mark_integers(slots: &mut [Slot]) {
        let integers = &Self::slots()[1..=INTEGERS];
        for slot in slots {
            slot.bucketed = integers
                .iter()
                .any(|field| field.name.eq_ignore_ascii_case(slot.name.trim_ascii()));
        }
    }

    /// The parser of labelled lines and, if the schema does without the label, that of the others.
    pub fn variants(schema: &Schema) -> Result<Vec<Self>> {
        let labelled = Self::new(schema, true)?;
        let unlabelled = (!labelled.wants_label).then(|| Self::new(schema, false)).transpose()?;
        Ok([labelled].into_iter().chain(unlabelled).collect())
    }

    /// The schema may name any of the fields, in any order.
    fn new(schema: &Schema, has_label: bool) -> Result<Self> {
        require!(
            schema.prefix() == Prefix::default(),
            "the Criteo format has no ins_id, content or logkey"
        );
        let fields = Self::slots();
        let mut wanted = Vec::new();
        for (index, (slot, place)) in schema.slots().iter().zip(schema.places()).enumerate() {
            let name = slot.name.trim_ascii();
            let field = fields.iter().position(|field| field.name.eq_ignore_ascii_case(name));
            let space = slot.space();
            let (field, reading) = match (field, place) {
                (Some(_), Place::Unused) => continue,
                (Some(0), Place::DenseFloats(cells)) if cells.len() == 1 => {
                    (0, Reading::LabelAsFloat)
                }
                (Some(0), Place::DenseInts(cells)) if cells.len() == 1 => {
                    (0, Reading::LabelAsInteger)
                }
                (Some(field @ 1..=INTEGERS), Place::Keys(_) | Place::Ints(_)) => {
                    (field, Reading::Integer(Box::new(Buckets::new(space))))
                }
                (Some(field @ 1..), Place::Keys(_) | Place::Ints(_)) => {
                    (field, Reading::Category(space))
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
            wanted.push(Wanted {
                slot: index,
                field: field.saturating_sub((!has_label).into()),
                reading,
                is_embedded,
            });
        }
        Ok(Self {
            wants_label: has_label && wanted.iter().any(|wanted| wanted.field == 0),
            wanted,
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
    ) -> Result<usize, Box<Fault>> {
        let text = &text[start..];
        let line = first_line(text);
        let ends = field_ends(line);
        let expected = FIELDS - usize::from(!self.has_label);
        let extra = line.get(ends[expected - 1] + 1..).unwrap_or_default().trim_ascii_end();
        if !extra.is_empty() {
            let fields = expected + 1 + memchr::memchr_iter(b'\t', extra).count();
            let cause = format!("the line has {fields} fields, but Criteo's have {expected}");
            return Err(Fault::new(None, cause));
        }
        if self.has_label && !self.wants_label {
            // Without a label every field would be taken for the one before it.
            let cell = &line[..ends[0]];
            label(cell)
                .map_err(|problem| Fault::new(None, format!("{} {problem}", quoted(cell))))?;
        }
        for Wanted { slot, field, reading, is_embedded } in &self.wanted {
            let keys = if *is_embedded { &mut chunk.keys } else { &mut chunk.ints };
            let to = ends[*field];
            let from = field.checked_sub(1).map_or(0, |before| to.min(ends[before] + 1));
            let cell = &line[from..to];
            let fault = |problem| Fault::new(*slot, format!("{} {problem}", quoted(cell)));
            match reading {
                Reading::LabelAsFloat => {
                    chunk.dense_floats.values.push(label(cell).map_err(fault)?.into());
                }
                Reading::LabelAsInteger => {
                    chunk.dense_ints.values.push(label(cell).map_err(fault)?.into());
                }
                Reading::Integer(buckets) => {
                    keys.values.push(buckets.key(cell, &text[from..]).map_err(fault)?);
                }
                // Taking the quotes as part of the id would give other keys than a clean file.
                Reading::Category(_) if cell.starts_with(b"\"") => {
                    return Err(fault("is quoted; write the file without quoting"));
                }
                Reading::Category(space) => keys.values.push(space.key(cell)),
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
    Cell::Text(cell).label(false).map_err(|_| {
        "is not a label; without a header, a Criteo file is UTF-8 text whose lines each start with \
         0 or 1 and a tab"
    })
}

/// Whether a file that starts so names its columns, and is to be read as a CSV.
pub fn has_header(text: &[u8]) -> bool {
    let lines = text.trim_ascii_start().split(|&byte| byte == b'\n').take(10);
    let mut names = lines.map(|line| line.split(|byte| !byte.is_ascii_alphanumeric()));
    names.any(|mut names| names.any(|name| name.eq_ignore_ascii_case(b"i13")))
}

/// Whether the lines of a file that starts so have labels. With them, the fourteenth field is a small
/// integer, and without them an id of eight characters. Stripped tabs make a count of fields no proof.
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
