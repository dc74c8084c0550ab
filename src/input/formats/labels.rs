//! Decides whether a label is 0 or 1.

use std::cmp::Ordering;

use super::cells::Cell;
use crate::input::records::keys::canonical;

const OPERATORS: [(&str, &[Ordering]); 7] = [
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("==", &[Ordering::Equal]),
    (">", &[Ordering::Greater]),
    ("<", &[Ordering::Less]),
    ("=", &[Ordering::Equal]),
];

/// The `exact_below` of a float32.
const FLOAT32_INTEGERS: f64 = (1 << f32::MANTISSA_DIGITS) as f64;

const MISSING: &str =
    "is not a label, but a missing value; --skip-bad-lines leaves such records out";

struct Comparison {
    /// How a positive label relates to the threshold.
    orders: &'static [Ordering],
    threshold: f64,
}

impl Comparison {
    /// `None` if it is no comparison with a number, as `>50K` is not.
    fn parse(text: &str) -> Option<Self> {
        let (number, orders) = OPERATORS
            .iter()
            .find_map(|&(sign, orders)| Some((text.strip_prefix(sign)?, orders)))?;
        let threshold = number.trim().parse().ok().filter(|value: &f64| value.is_finite())?;
        Some(Self { orders, threshold })
    }

    fn holds(&self, value: f64, is_float32: bool) -> bool {
        // A float32 3.7 is not the float64 3.7.
        let threshold = if is_float32 { f64::from(self.threshold as f32) } else { self.threshold };
        value.partial_cmp(&threshold).is_some_and(|order| self.orders.contains(&order))
    }
}

/// How one slot's cells become labels.
pub struct LabelRule {
    slot_name: String,
    /// The positive labels as they are spelt. If empty, labels must be 0 and 1 or the like.
    texts: Vec<String>,
    comparisons: Vec<Comparison>,
    /// Whether all of `texts` are comparisons, so that a word cannot be meant as negative.
    needs_numbers: bool,
    decimal_comma: bool,
    /// The first of its three bits in `Chunk::label_values`, or 0 if none are left for it.
    first_bit: u64,
}

impl LabelRule {
    /// For a record's `number`th label.
    pub fn new(slot_name: &str, number: usize, positive: &[String], decimal_comma: bool) -> Self {
        let equal = |text: &str| {
            let threshold = Cell::Text(text.as_bytes()).wide_number(false).ok()?;
            Some(Comparison { orders: &[Ordering::Equal], threshold })
        };
        let comparison = |text: &String| Comparison::parse(text).or_else(|| equal(text));
        Self {
            slot_name: slot_name.into(),
            texts: positive.to_vec(),
            comparisons: positive.iter().filter_map(comparison).collect(),
            needs_numbers: positive.iter().all(|text| Comparison::parse(text).is_some()),
            decimal_comma,
            first_bit: if number < u64::BITS as usize / 3 { 1 << (3 * number) } else { 0 },
        }
    }

    /// Also notes the value in `seen`, unless the positive ones are named.
    #[inline]
    pub fn label(&self, cell: Cell<'_>, seen: &mut u64) -> Result<bool, &'static str> {
        if self.texts.is_empty() {
            let value = plain_value(cell, self.decimal_comma).ok_or_else(|| self.explain(cell))?;
            *seen |= self.first_bit << (value + 1);
            return Ok(value == 1);
        }
        self.is_positive(cell)
    }

    fn is_positive(&self, cell: Cell<'_>) -> Result<bool, &'static str> {
        if self.texts.iter().any(|text| spells(cell, text)) {
            return Ok(true);
        }
        let is_float32 = matches!(cell, Cell::Float(_, exact) if exact <= FLOAT32_INTEGERS);
        // The other class of a label such as `>50` is `<=50`.
        let is_range = matches!(cell, Cell::Text(text)
            if matches!(text.trim_ascii_start(), [b'<' | b'>', ..]));
        match cell.wide_number(self.decimal_comma) {
            Ok(value) if value.is_nan() => Err(MISSING),
            Ok(value) => Ok(self.comparisons.iter().any(|it| it.holds(value, is_float32))),
            Err(_) if spells(cell, &self.slot_name) => Err(self.explain(cell)),
            Err(problem) if self.needs_numbers && !is_range => Err(problem),
            Err(_) => Ok(false),
        }
    }

    #[cold]
    fn explain(&self, cell: Cell<'_>) -> &'static str {
        match cell.wide_number(self.decimal_comma) {
            Ok(value) if value.is_nan() => MISSING,
            Ok(_) => {
                "is not a label; use 0 and 1, -1 and +1, or false and true, or say which numbers \
                 count as 1, as in --positive 2 or --positive '>=4'"
            }
            Err(_) if spells(cell, &self.slot_name) => {
                "is not a label, but the column's name; if files were joined with their headers, \
                 --skip-bad-lines leaves those out"
            }
            Err(_) if zero_or_one(cell, true).is_some() => {
                "is not a label; if that is a decimal comma, pass --decimal-comma"
            }
            Err(_) => {
                "is not a label; use 0 and 1, -1 and +1, or false and true, or name each label that \
                 counts as 1, as in --positive yes"
            }
        }
    }
}

/// Letter case does not count, nor the full stop with which some data sets end their lines.
fn spells(cell: Cell<'_>, wanted: &str) -> bool {
    let Cell::Text(text) = cell else { return false };
    let text = canonical(text);
    let is_same = |text: &[u8]| {
        text.eq_ignore_ascii_case(wanted.as_bytes())
            || (!text.is_ascii()
                && String::from_utf8_lossy(text).to_lowercase() == wanted.to_lowercase())
    };
    is_same(text) || text.strip_suffix(b".").is_some_and(is_same)
}

/// A label that is 0 or 1, -1 or +1, or false or true.
#[inline]
pub fn zero_or_one(cell: Cell<'_>, decimal_comma: bool) -> Option<bool> {
    plain_value(cell, decimal_comma).map(|value| value == 1)
}

#[inline]
fn plain_value(cell: Cell<'_>, decimal_comma: bool) -> Option<i32> {
    match cell {
        Cell::Text([digit @ (b'0' | b'1')]) => Some((digit - b'0').into()),
        _ => match cell.number(decimal_comma) {
            Ok(value @ (-1.0 | 0.0 | 1.0)) => Some(value as i32),
            _ => None,
        },
    }
}
