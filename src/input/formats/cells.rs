//! Converts a field of any format to a slot's label, number or key.

use std::hint::select_unpredictable;

use super::labels::LabelRule;
use super::line_parser::quoted;
use super::list_cells::{Items, LIST_SEPARATOR, NO_LIST};
use super::number::integer_bits;
use crate::error::{Result, require};
use crate::input::records::chunk::{Chunk, MAX_VALUES};
use crate::input::records::keys::canonical;
use crate::input::{DataType, KeySpace, Place, Schema, Slot};
use crate::simd::leading_digits;

const NOT_AN_ID: &str = "has a fraction, or is a float too large to be an exact id; give it as \
                         text, or for a new model name the column with --dense or --ignore";

/// A missing number, as R, spreadsheets, databases and Hive write it.
const NULLS: [&[u8]; 4] = [b"na", b"n/a", b"null", b"\\N"];
/// As Weka, Python, Excel and pandas do. In a label these are words, such as the class `none`.
const DENSE_NULLS: [&[u8]; 4] = [b"?", b"none", b"#n/a", b"<na>"];

/// One field of the input, before conversion.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    /// A null is the empty text.
    Text(&'a [u8]),
    Integer(i128),
    /// The value, and the magnitude from which its source type cannot represent every integer. NaN
    /// is a null.
    Float(f64, f64),
}

impl Cell<'_> {
    /// The cell as text or an integer. A float is an id only if it is an exact integer.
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

    pub fn is_null(self) -> bool {
        matches!(self.as_id(), Ok(Self::Text(b"")))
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
    pub(super) fn number(self, decimal_comma: bool) -> Result<f32, &'static str> {
        match self {
            Self::Integer(value) => Ok(value as f32),
            // Parsed as a float64 first, as a dataframe does, so that CSV and Parquet give the same
            // bits.
            _ => self.wide_number(decimal_comma).map(|value| value as f32),
        }
    }

    /// As [`Self::number`], with more ways to be missing.
    #[inline]
    fn dense_number(self, decimal_comma: bool) -> Result<f32, &'static str> {
        let is_null = |text: &[u8]| DENSE_NULLS.iter().any(|null| text.eq_ignore_ascii_case(null));
        self.number(decimal_comma).or_else(|problem| match self {
            Self::Text(text) if is_null(text.trim_ascii()) => Ok(f32::NAN),
            _ => Err(problem),
        })
    }

    #[inline]
    pub(super) fn wide_number(self, decimal_comma: bool) -> Result<f64, &'static str> {
        let text = match self {
            Self::Integer(value) => return Ok(value as f64),
            Self::Float(value, _) => return Ok(value),
            Self::Text(text) => text.trim_ascii(),
        };
        let with_point = || {
            let swapped = text.iter().map(|&byte| if byte == b',' { b'.' } else { byte });
            fast_float2::parse::<f64, _>(swapped.collect::<Vec<_>>()).ok()
        };
        Ok(match fast_float2::parse::<f64, _>(text) {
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
        })
    }
}

/// The precomputed keys of a bucketed slot.
pub struct Buckets {
    space: KeySpace,
    /// The keys of 0, 1 and 2, and then of each power-of-two bucket from 2^1.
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

/// Conversion settings that are not part of any slot's declaration.
#[derive(Clone, Debug, Default)]
pub struct CellOptions {
    /// The names of the slots with each record's labels.
    pub labels: Vec<String>,
    /// For each of `labels`, the values and comparisons that make it 1, if it has any.
    pub positive: Vec<Vec<String>>,
    pub decimal_comma: bool,
    /// The slots that have been typed lists, and whose cells of text are therefore lists too.
    pub lists: Vec<String>,
    /// Whether a float slot of libsvm or libffm takes a token's value, and a slot may be named
    /// after one index. Otherwise it takes the index, as it did in the first release.
    pub reads_values: bool,
}

impl CellOptions {
    /// `None` unless the slot is a label.
    pub(super) fn label_rule(&self, slot: &Slot) -> Option<LabelRule> {
        let number = self.labels.iter().position(|label| *label == slot.name)?;
        let positive = self.positive.get(number).map_or(&[][..], Vec::as_slice);
        (slot.used && slot.dense == Some(1))
            .then(|| LabelRule::new(&slot.name, number, positive, self.decimal_comma))
    }
}

enum Conversion {
    Label(Box<LabelRule>),
    Weight,
    Float,
    /// An integer that is stored unhashed. It may drop 0 as padding.
    Integer {
        drops_zero: bool,
    },
    Hashed(KeySpace),
    Bucketed(Box<Buckets>),
}

/// How a cell becomes exactly one key, for the column-at-a-time fast path.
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

/// Converts cells, and appends them to one slot of a chunk's current record.
pub struct SlotWriter {
    /// Its position in the schema.
    pub slot: usize,
    place: Place,
    conversion: Conversion,
    separator: Option<Vec<u8>>,
    had_lists: bool,
    decimal_comma: bool,
}

impl SlotWriter {
    /// One writer for each used, declared slot. If `padding` is `Some`, integers are keys without
    /// hashing, and it says whether 0 is dropped.
    pub fn all(schema: &Schema, options: &CellOptions, padding: Option<bool>) -> Result<Vec<Self>> {
        let slots = schema.slots().iter().zip(schema.places()).enumerate();
        let slots = slots.skip(schema.first_declared()).filter(|(_, (slot, _))| slot.used);
        let weight = schema.weight_cell().map(|cell| Place::DenseFloats(cell..cell + 1));
        let writer = |(number, (slot, place)): (usize, (&Slot, &Place))| {
            let is_dense = slot.dense.is_some();
            let space = slot.space();
            // Keys and their weights lose their padding together, once both have been read.
            let drops_zero = padding == Some(true) && !is_dense && slot.weight.is_none();
            let label = options.label_rule(slot).map(|rule| Conversion::Label(rule.into()));
            let conversion = label.unwrap_or_else(|| match slot.dtype {
                DataType::Float32 if Some(place) == weight.as_ref() => Conversion::Weight,
                DataType::Float32 => Conversion::Float,
                _ if slot.bucketed => Conversion::Bucketed(Box::new(Buckets::new(space))),
                _ if padding.is_some()
                    || !slot.hashed
                    || (is_dense && slot.key_space.is_none()) =>
                {
                    Conversion::Integer { drops_zero }
                }
                _ => Conversion::Hashed(space),
            });
            let separator = slot.separator.clone().map(String::into_bytes);
            require!(
                separator.as_ref().is_none_or(|text| !text.is_empty()),
                "a separator cannot be empty"
            );
            Ok(Self {
                slot: number,
                place: place.clone(),
                conversion,
                had_lists: separator.is_none() && options.lists.contains(&slot.name),
                separator,
                decimal_comma: options.decimal_comma,
            })
        };
        slots.map(writer).collect()
    }

    /// Appends all of the slot's values for the current record.
    #[inline(always)]
    pub fn write<'a>(
        &self,
        cells: impl Iterator<Item = Cell<'a>>,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        self.write_divided(cells, self.separator.as_deref(), chunk)
    }

    /// As [`Self::write`], for the items of a typed list, which are not lists again.
    #[inline(always)]
    pub fn write_items<'a>(
        &self,
        items: impl Iterator<Item = Cell<'a>>,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        let separator = self.separator.as_deref().filter(|&text| text != LIST_SEPARATOR);
        self.write_divided(items, separator, chunk)
    }

    /// As [`Self::write`], for the one cell of a column that is not a typed list.
    #[inline(always)]
    pub fn write_cell(&self, cell: Cell<'_>, chunk: &mut Chunk) -> Result<(), String> {
        let is_list =
            self.had_lists && matches!(cell, Cell::Text(text) if Items::of(text).is_some());
        let separator = if is_list { Some(LIST_SEPARATOR) } else { self.separator.as_deref() };
        self.write_divided([cell].into_iter(), separator, chunk)
    }

    #[inline(always)]
    fn write_divided<'a>(
        &self,
        cells: impl Iterator<Item = Cell<'a>>,
        separator: Option<&[u8]>,
        chunk: &mut Chunk,
    ) -> Result<(), String> {
        let mut count = 0;
        for cell in cells {
            match (cell, separator) {
                (Cell::Text(text), Some(separator)) => {
                    self.split(text, separator, &mut count, chunk)?
                }
                // Type inference makes a list column numeric if no list has several values. A null
                // is then an empty list.
                (Cell::Float(value, _), Some(_)) if value.is_nan() => {}
                _ => self.add(cell, &mut count, chunk)?,
            }
        }
        match &self.place {
            Place::Keys(_) => chunk.keys.end_cell(),
            Place::Ints(_) => chunk.ints.end_cell(),
            Place::Floats(_) => chunk.floats.end_cell(),
            Place::DenseFloats(cells)
                if count == 0 && matches!(self.conversion, Conversion::Float) =>
            {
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

    /// `None` unless each cell gives exactly one key.
    pub fn key_rule(&self) -> Option<KeyRule<'_>> {
        match &self.conversion {
            _ if self.separator.is_some() || self.had_lists => None,
            Conversion::Hashed(space) => Some(KeyRule::Hashed(*space)),
            Conversion::Bucketed(buckets) => Some(KeyRule::Bucketed(buckets)),
            Conversion::Integer { drops_zero: false } => Some(KeyRule::Integer),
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
        if separator == LIST_SEPARATOR && NO_LIST.contains(&text.trim_ascii()) {
            return Ok(());
        }
        if let Some(mut items) = Items::of(text).filter(|_| separator == LIST_SEPARATOR) {
            return items.try_for_each(|item| match item {
                Ok(item) => self.add(item.cell(), count, chunk),
                Err(problem) => Err(format!("{} {problem}", quoted(text))),
            });
        }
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
        let floats = &mut floats.values;
        let integers = &mut integers.values;
        let is_dense_integer = matches!(self.place, Place::DenseInts(_));
        match &self.conversion {
            Conversion::Hashed(space) => integers.push(cell.key(*space)?),
            Conversion::Bucketed(buckets) => integers.push(buckets.key_of(cell)?),
            Conversion::Integer { drops_zero } => match cell.integer()? {
                Some(0) if *drops_zero => {}
                None if !is_dense_integer => {}
                value => integers.push(value.unwrap_or(0)),
            },
            Conversion::Label(rule) => match rule.label(cell, &mut chunk.label_values)? {
                label if is_dense_integer => integers.push(label.into()),
                label => floats.push(label.into()),
            },
            Conversion::Weight => match cell.number(self.decimal_comma)? {
                weight @ 0.0..=1e6 => floats.push(weight),
                _ => return Err("is not a weight from 0 to 1e6"),
            },
            Conversion::Float => match cell.dense_number(self.decimal_comma)? {
                value if value.is_infinite() => return Err("is not a finite float32"),
                value => floats.push(if value.is_nan() { 0.0 } else { value }),
            },
        }
        Ok(())
    }
}
