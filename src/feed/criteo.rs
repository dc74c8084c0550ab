//! Criteo's click logs: a label, 13 integers and 26 categories, separated by tabs.

use super::chunk::{Chunk, Fault, LineParser, quoted};
use super::keys::canonical;
use super::number::{integer_bits, leading_digits};
use super::{KeySpace, Place, Prefix, Schema, Slot};
use crate::error::{Error, Result, require};

const INTEGERS: usize = 13;
const CATEGORIES: usize = 26;
const FIELDS: usize = 1 + INTEGERS + CATEGORIES;

/// The keys of one integer field, worked out once.
struct Buckets {
    space: KeySpace,
    /// Of 0, 1, 2, and then of each power of two, from 2^1.
    keys: [u64; 66],
}

impl Buckets {
    fn new(space: KeySpace) -> Self {
        let keys = std::array::from_fn(|index| match index as u32 {
            small @ 0..=2 => space.integer_key(small),
            index => space.bucket_key(index - 2),
        });
        Self { space, keys }
    }

    #[inline(always)]
    fn of(&self, value: u64) -> u64 {
        let bucket = 2 + (value | 1).ilog2() as usize;
        self.keys[if value <= 2 { value as usize } else { bucket }]
    }

    /// `rest` is the text from the start of the cell on.
    #[inline(always)]
    fn key(&self, cell: &[u8], rest: &[u8]) -> Result<u64, &'static str> {
        match leading_digits(rest) {
            Some((value, len)) if len == cell.len() && len > 0 && (value > 2 || len == 1) => {
                Ok(self.of(value))
            }
            _ => match canonical(cell) {
                [] => Ok(self.space.key(b"")),
                text => match integer_bits(text)? {
                    value if value > 2 && text[0] != b'-' => Ok(self.of(value)),
                    _ => Ok(self.space.key(text)),
                },
            },
        }
    }
}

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
}

impl Criteo {
    /// `label`, `i1` to `i13` and `c1` to `c26`.
    pub fn slots() -> Vec<Slot> {
        let integers = (1..=INTEGERS).map(|number| format!("i{number}"));
        let categories = (1..=CATEGORIES).map(|number| format!("c{number}"));
        let embedded = integers.chain(categories).map(|name| Slot::keys(&name));
        std::iter::once(Slot::dense_floats("label", 1)).chain(embedded).collect()
    }

    /// The schema may name any of the fields, in any order.
    pub fn new(schema: &Schema) -> Result<Self> {
        require!(
            schema.prefix() == Prefix::default(),
            "the Criteo format has no ins_id, content or logkey"
        );
        let fields = Self::slots();
        let mut wanted = Vec::new();
        for (index, (slot, place)) in schema.slots().iter().zip(schema.places()).enumerate() {
            let name = slot.name.trim_ascii();
            let field = fields.iter().position(|field| field.name.eq_ignore_ascii_case(name));
            let space = KeySpace::new(slot.key_space.as_deref().unwrap_or(name));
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
            wanted.push(Wanted { slot: index, field, reading, is_embedded });
        }
        Ok(Self { wants_label: wanted.iter().any(|wanted| wanted.field == 0), wanted })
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
        let line = &text[..memchr::memchr(b'\n', text).unwrap_or(text.len())];
        let ends = field_ends(line);
        let extra = line.get(ends[FIELDS - 1] + 1..).unwrap_or_default().trim_ascii_end();
        if !extra.is_empty() {
            let fields = FIELDS + 1 + memchr::memchr_iter(b'\t', extra).count();
            let cause = format!("the line has {fields} fields, but Criteo's have {FIELDS}");
            return Err(Fault::new(None, cause));
        }
        if !self.wants_label {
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

fn label(cell: &[u8]) -> Result<bool, &'static str> {
    match canonical(cell) {
        b"0" => Ok(false),
        b"1" => Ok(true),
        _ => {
            Err("is not a label; a Criteo file is plain UTF-8 text with no header, and each line \
                  starts with 0 or 1 and a tab")
        }
    }
}
