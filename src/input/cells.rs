//! How one cell, of whatever format, becomes a slot's label, number or key.

use std::hint::select_unpredictable;

use super::chunk::{Chunk, MAX_VALUES, quoted};
use super::keys::canonical;
use super::number::integer_bits;
use super::{DataType, KeySpace, Place, Schema};
use crate::error::{Result, require};
use crate::simd::leading_digits;

const NOT_AN_ID: &str = "has a fraction, or is a float too large to be an exact id; name the \
                         column with --dense or --ignore";

/// A missing number, as R, spreadsheets, databases and Hive write it.
const NULLS: [&[u8]; 4] = [b"na", b"n/a", b"null", b"\\N"];

#[derive(Clone, Copy)]
pub enum Cell<'a> {
    /// A null is the empty text.
    Text(&'a [u8]),
    Integer(i128),
    /// With the magnitude from which its type can no longer hold every integer. NaN is a null.
    Float(f64, f64),
}

impl Cell<'_> {
    /// Text, or an integer.
    #[inline(always)]
    fn as_id(self) -> Result<Self, &'static str> {
        match self {
            Self::Float(value, _) if value.is_nan() => Ok(Self::Text(b"")),
            Self::Float(value, exact) if value.trunc() == value && value.abs() < exact => {
                Ok(Self::Integer(value as i128))
            }
            Self::Float(..) => Err(NOT_AN_ID),
            other => Ok(other),
        }
    }

    pub fn shown(self) -> String {
        match self {
            Self::Text(text) => quoted(text),
            Self::Integer(value) => value.to_string(),
            Self::Float(value, _) => format!("{value:?}"),
        }
    }

    #[inline(always)]
    pub fn key(self, space: KeySpace) -> Result<u64, &'static str> {
        Ok(match self.as_id()? {
            Self::Integer(value) => space.integer_key(value),
            Self::Text(text) => space.key(text),
            Self::Float(..) => 0,
        })
    }

    /// `None` if it is empty.
    pub fn integer(self) -> Result<Option<u64>, &'static str> {
        match self.as_id()? {
            Self::Integer(value) => Ok(Some(value as u64)),
            Self::Text(text) if !text.trim_ascii().is_empty() => {
                integer_bits(canonical(text)).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// NaN if it is empty.
    #[inline]
    fn number(self, decimal_comma: bool) -> Result<f32, &'static str> {
        let text = match self {
            Self::Integer(value) => return Ok(value as f32),
            Self::Float(value, _) => return Ok(value as f32),
            Self::Text(text) => text.trim_ascii(),
        };
        let with_point = || {
            let swapped = text.iter().map(|&byte| if byte == b',' { b'.' } else { byte });
            fast_float2::parse::<f64, _>(swapped.collect::<Vec<_>>()).ok()
        };
        // By way of a float64, as a dataframe reads it, so that its Parquet gives the same bits.
        let value = match fast_float2::parse::<f64, _>(text) {
            _ if text.is_empty() => f64::NAN,
            _ if decimal_comma && text.contains(&b'.') => {
                return Err("has a point, which beside --decimal-comma could group thousands");
            }
            Ok(value) => value,
            _ if NULLS.iter().any(|null| text.eq_ignore_ascii_case(null)) => f64::NAN,
            _ if text.eq_ignore_ascii_case(b"true") => 1.0,
            _ if text.eq_ignore_ascii_case(b"false") => 0.0,
            _ if decimal_comma => with_point().ok_or("is not a number")?,
            _ if with_point().is_some() => {
                return Err("is not a number; if that is a decimal comma, pass --decimal-comma");
            }
            _ => return Err("is not a number"),
        };
        Ok(value as f32)
    }

    #[inline]
    pub fn label(self, decimal_comma: bool) -> Result<bool, &'static str> {
        match self {
            Self::Text([digit @ (b'0' | b'1')]) => Ok(*digit == b'1'),
            _ => match self.number(decimal_comma) {
                Ok(1.0) => Ok(true),
                Ok(0.0 | -1.0) => Ok(false),
                _ => Err("is not a label; use 0 and 1, -1 and +1, or false and true"),
            },
        }
    }
}

/// The keys of a bucketed slot, worked out once.
pub struct Buckets {
    space: KeySpace,
    /// Of 0, 1, 2, and then of each power of two, from 2^1.
    keys: [u64; 66],
}

impl Buckets {
    pub fn new(space: KeySpace) -> Self {
        let keys = std::array::from_fn(|index| match index as u32 {
            small @ 0..=2 => space.integer_key(small),
            index => space.bucket_key(index - 2),
        });
        Self { space, keys }
    }

    #[inline(always)]
    pub fn of(&self, value: u64) -> u64 {
        let bucket = 2 + (value | 1).ilog2() as usize;
        self.keys[select_unpredictable(value <= 2, value as usize, bucket)]
    }

    /// `rest` is the text from the start of the cell on, and may go past its end.
    #[inline(always)]
    pub fn key(&self, cell: &[u8], rest: &[u8]) -> Result<u64, &'static str> {
        match leading_digits(rest) {
            Some((value, len)) if len == cell.len() && len > 0 && (value > 2 || len == 1) => {
                Ok(self.of(value))
            }
            _ => self.key_of(Cell::Text(cell)),
        }
    }

    #[inline]
    fn key_of(&self, cell: Cell<'_>) -> Result<u64, &'static str> {
        match cell.as_id()? {
            Cell::Integer(value @ 0..) => Ok(self.of(value as u64)),
            Cell::Text(digits @ ([b'0'] | [b'1'..=b'9', ..]))
                if digits.len() < 20 && digits.iter().all(u8::is_ascii_digit) =>
            {
                Ok(self
                    .of(digits.iter().fold(0, |value, digit| 10 * value + u64::from(digit - b'0'))))
            }
            Cell::Text(text) => match cell.integer()? {
                Some(value @ 3..) if !text.trim_ascii().starts_with(b"-") => Ok(self.of(value)),
                _ => Ok(self.space.key(text)),
            },
            negative => negative.key(self.space),
        }
    }
}

/// What a format's cells mean, beyond what the slots say.
#[derive(Clone, Debug, Default)]
pub struct CellOptions {
    /// The name of the slot with each record's label.
    pub label: Option<String>,
    pub decimal_comma: bool,
}

enum Kind {
    Label,
    Weight,
    Float,
    /// A key as it is, or any other integer. It may drop 0 as padding.
    Integer {
        drops_zero: bool,
    },
    Hashed(KeySpace),
    Bucketed(Box<Buckets>),
}

#[derive(Clone, Copy)]
pub enum KeyRule<'a> {
    Hashed(KeySpace),
    Bucketed(&'a Buckets),
    Integer,
}

impl KeyRule<'_> {
    /// `None` if the cell is bad, or has no key.
    #[inline(always)]
    pub fn key(self, cell: Cell<'_>) -> Option<u64> {
        match self {
            Self::Hashed(space) => cell.key(space).ok(),
            Self::Bucketed(buckets) => buckets.key_of(cell).ok(),
            Self::Integer => cell.integer().ok()?,
        }
    }
}

#[cold]
pub fn too_many_values() -> String {
    format!("it has more than the limit of {MAX_VALUES} values")
}

/// Adds cells to one slot of the record that a chunk is being given.
pub struct SlotWriter {
    /// Its position in the schema.
    pub slot: usize,
    place: Place,
    kind: Kind,
    separator: Option<Vec<u8>>,
    decimal_comma: bool,
}

impl SlotWriter {
    /// One for each declared slot that is used. With `padding`, integers are keys as they are, and
    /// it says whether 0 is dropped.
    pub fn all(schema: &Schema, options: &CellOptions, padding: Option<bool>) -> Result<Vec<Self>> {
        let slots = schema.slots().iter().zip(schema.places()).enumerate();
        let slots = slots.skip(schema.first_declared()).filter(|(_, (slot, _))| slot.used);
        let weight = schema.weight_cell().map(|cell| Place::DenseFloats(cell..cell + 1));
        let writer = |(number, (slot, place)): (usize, (&super::Slot, &Place))| {
            let (name, is_dense) = (Some(&slot.name), slot.dense.is_some());
            let space = slot.space();
            // Keys and their weights lose their padding together, once both have been read.
            let drops_zero = padding == Some(true) && !is_dense && slot.weight.is_none();
            let kind = match slot.dtype {
                _ if name == options.label.as_ref() && slot.dense == Some(1) => Kind::Label,
                DataType::Float32 if Some(place) == weight.as_ref() => Kind::Weight,
                DataType::Float32 => Kind::Float,
                _ if slot.bucketed => Kind::Bucketed(Box::new(Buckets::new(space))),
                _ if padding.is_some()
                    || !slot.hashed
                    || (is_dense && slot.key_space.is_none()) =>
                {
                    Kind::Integer { drops_zero }
                }
                _ => Kind::Hashed(space),
            };
            let separator = slot.separator.clone().map(String::into_bytes);
            require!(
                separator.as_ref().is_none_or(|text| !text.is_empty()),
                "a separator cannot be empty"
            );
            Ok(Self {
                slot: number,
                place: place.clone(),
                kind,
                separator,
                decimal_comma: options.decimal_comma,
            })
        };
        slots.map(writer).collect()
    }

    /// Adds all the slot's cells, and ends it.
    #[inline(always)]
    pub fn write<'a>(
        &self,
        cells: impl Iterator<Item = Cell<'a>>,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        let mut count = 0;
        for cell in cells {
            match (cell, &self.separator) {
                (Cell::Text(text), Some(separator)) => {
                    self.split(text, separator, &mut count, chunk)?
                }
                // A column of lists in which every cell is empty, or has one number, is typed so.
                (Cell::Float(value, _), Some(_)) if value.is_nan() => {}
                _ => self.add(cell, &mut count, chunk)?,
            }
        }
        match &self.place {
            Place::Keys(_) => chunk.keys.end_cell(),
            Place::Ints(_) => chunk.ints.end_cell(),
            Place::Floats(_) => chunk.floats.end_cell(),
            Place::DenseFloats(cells) if count == 0 && matches!(self.kind, Kind::Float) => {
                chunk.dense_floats.values.extend(cells.clone().map(|_| 0.0));
            }
            Place::DenseInts(cells) | Place::DenseFloats(cells) if cells.len() != count => {
                return Err(format!("it has {count} value(s), and needs {}", cells.len()));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn is_embedded(&self) -> bool {
        matches!(self.place, Place::Keys(_))
    }

    /// That of a slot in which a cell is one key.
    pub fn key_rule(&self) -> Option<KeyRule<'_>> {
        match &self.kind {
            _ if self.separator.is_some() => None,
            Kind::Hashed(space) => Some(KeyRule::Hashed(*space)),
            Kind::Bucketed(buckets) => Some(KeyRule::Bucketed(buckets)),
            Kind::Integer { drops_zero: false } => Some(KeyRule::Integer),
            _ => None,
        }
    }

    fn split(
        &self,
        text: &[u8],
        separator: &[u8],
        count: &mut usize,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        let mut start = 0;
        for end in memchr::memmem::find_iter(text, separator).chain([text.len()]) {
            if !text[start..end].trim_ascii().is_empty() {
                self.add(Cell::Text(&text[start..end]), count, chunk)?;
            }
            start = end + separator.len();
        }
        Ok(())
    }

    #[inline(always)]
    fn add(&self, cell: Cell<'_>, count: &mut usize, chunk: &mut Chunk) -> Result<(), String> {
        *count += 1;
        if *count > MAX_VALUES {
            return Err(too_many_values());
        }
        self.convert(cell, chunk).map_err(|problem| format!("{} {problem}", cell.shown()))
    }

    #[inline(always)]
    fn convert(&self, cell: Cell<'_>, chunk: &mut Chunk) -> Result<(), &'static str> {
        let (floats, integers) = match self.place {
            Place::Keys(_) => (&mut chunk.floats, &mut chunk.keys),
            Place::Ints(_) | Place::Floats(_) => (&mut chunk.floats, &mut chunk.ints),
            _ => (&mut chunk.dense_floats, &mut chunk.dense_ints),
        };
        let (floats, integers) = (&mut floats.values, &mut integers.values);
        let is_dense_integer = matches!(self.place, Place::DenseInts(_));
        match &self.kind {
            Kind::Hashed(space) => integers.push(cell.key(*space)?),
            Kind::Bucketed(buckets) => integers.push(buckets.key_of(cell)?),
            Kind::Integer { drops_zero } => match cell.integer()? {
                Some(0) if *drops_zero => {}
                None if !is_dense_integer => {}
                value => integers.push(value.unwrap_or(0)),
            },
            Kind::Label if is_dense_integer => {
                integers.push(cell.label(self.decimal_comma)?.into())
            }
            Kind::Label => floats.push(cell.label(self.decimal_comma)?.into()),
            Kind::Weight => match cell.number(self.decimal_comma)? {
                weight @ 0.0..=1e6 => floats.push(weight),
                _ => return Err("is not a weight from 0 to 1e6"),
            },
            Kind::Float => match cell.number(self.decimal_comma)? {
                value if value.is_infinite() => return Err("is not a finite float32"),
                value => floats.push(if value.is_nan() { 0.0 } else { value }),
            },
        }
        Ok(())
    }
}
