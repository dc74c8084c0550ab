//! Columnar batches in Arrow's memory layout, as the Python package passes them in.

use std::hint::select_unpredictable;
use std::iter::StepBy;
use std::ops::Range;
use std::slice::IterMut;
use std::sync::OnceLock;

use super::cells::{Cell, KeyRule};
use crate::input::records::keys::are_canonical;
use crate::runtime::buffer::Shared;

pub enum Array {
    /// A null is the empty text.
    Text {
        offsets: Shared<i32>,
        bytes: Shared<u8>,
    },
    /// `is_null` is empty if the array has no nulls.
    Integers {
        bits: Shared<u64>,
        is_signed: bool,
        is_null: Shared<bool>,
    },
    /// A null is NaN. The source type represents every integer exactly below `exact_below`.
    Floats {
        values: Shared<f64>,
        exact_below: f64,
    },
    Dictionary(Box<Dictionary>),
}

/// A dictionary-encoded array. Each distinct value is hashed only once.
pub struct Dictionary {
    values: Array,
    /// An index that is out of range is a null.
    indices: Shared<u32>,
    /// The key of each value, and then that of a null. `None` if any of them has no key.
    keys: OnceLock<Option<Vec<u64>>>,
}

pub struct SourceColumn {
    pub array: Array,
    /// For a column of lists: where each row's values begin, and the last row's end.
    pub lists: Option<Vec<i64>>,
}

/// The page view's id, cmatch and rank, if any; then a column for each used, declared slot.
#[derive(Default)]
pub struct SourceBatch {
    pub rows: usize,
    pub columns: Vec<SourceColumn>,
    is_valid: OnceLock<bool>,
}

fn are_valid_offsets<T: Copy + Into<i64>>(offsets: &[T], limit: usize) -> bool {
    let is_within =
        |offset: Option<&T>| offset.is_some_and(|&at| (0..=limit as i64).contains(&at.into()));
    offsets.is_sorted_by_key(|&offset| offset.into())
        && is_within(offsets.first())
        && is_within(offsets.last())
}

impl Array {
    pub fn dictionary(values: Self, indices: Shared<u32>) -> Self {
        Self::Dictionary(Box::new(Dictionary { values, indices, keys: OnceLock::new() }))
    }

    /// `None` if the offsets are invalid.
    fn len(&self) -> Option<usize> {
        match self {
            Self::Text { offsets, bytes } => {
                are_valid_offsets(offsets, bytes.len()).then(|| offsets.len() - 1)
            }
            Self::Integers { bits, .. } => Some(bits.len()),
            Self::Floats { values, .. } => Some(values.len()),
            Self::Dictionary(dictionary) => {
                dictionary.values.len().map(|_| dictionary.indices.len())
            }
        }
    }

    /// The length of an array that has been validated.
    fn validated_len(&self) -> usize {
        match self {
            Self::Text { offsets, .. } => offsets.len() - 1,
            other => other.len().unwrap_or(0),
        }
    }

    #[inline(always)]
    pub(in crate::input) fn cell(&self, at: usize) -> Cell<'_> {
        match self {
            Self::Text { offsets, bytes } => {
                Cell::Text(&bytes[offsets[at] as usize..offsets[at + 1] as usize])
            }
            Self::Integers { is_null, .. } if is_null.get(at) == Some(&true) => {
                Cell::Float(f64::NAN, 0.0)
            }
            Self::Integers { bits, is_signed: true, .. } => {
                Cell::Integer(bits[at].cast_signed().into())
            }
            Self::Integers { bits, .. } => Cell::Integer(bits[at].into()),
            Self::Floats { values, exact_below } => Cell::Float(values[at], *exact_below),
            Self::Dictionary(dictionary) => dictionary.cell(at),
        }
    }

    /// Writes one key per row. Returns `None` if any row is invalid or has no key.
    pub(in crate::input) fn fill_keys(
        &self,
        rule: KeyRule<'_>,
        rows: Range<usize>,
        mut keys: StepBy<IterMut<'_, u64>>,
    ) -> Option<()> {
        match (self, rule) {
            (Self::Dictionary(dictionary), rule) => {
                let known = dictionary.keys(rule)?;
                for (key, &index) in keys.zip(&dictionary.indices[rows]) {
                    *key = known[(index as usize).min(known.len() - 1)];
                }
                Some(())
            }
            (Self::Text { offsets, bytes }, rule) => {
                let offsets = &offsets[rows.start..=rows.end];
                let bytes = &**bytes;
                let all = &bytes[offsets[0] as usize..offsets[rows.len()] as usize];
                let spans = offsets.windows(2).map(|ends| ends[0] as usize..ends[1] as usize);
                let mut cells = keys.zip(spans);
                match rule {
                    KeyRule::Hashed(space) if are_canonical(all) => {
                        cells.for_each(|(key, span)| *key = space.canonical_key(&bytes[span]));
                        Some(())
                    }
                    _ => cells.try_for_each(|(key, span)| {
                        rule.key(Cell::Text(&bytes[span])).map(|found| *key = found)
                    }),
                }
            }
            (Self::Integers { bits, is_signed, is_null }, KeyRule::Bucketed(buckets)) => {
                let is_null = &**is_null;
                let empty = rule.key(Cell::Text(b""))?;
                for ((key, &value), row) in keys.zip(&bits[rows.clone()]).zip(rows) {
                    let known = match value.cast_signed() {
                        negative @ ..0 if *is_signed => rule.key(Cell::Integer(negative.into()))?,
                        _ => buckets.of(value),
                    };
                    *key = select_unpredictable(is_null.get(row) == Some(&true), empty, known);
                }
                Some(())
            }
            _ => rows.into_iter().try_for_each(|row| {
                *keys.next()? = rule.key(self.cell(row))?;
                Some(())
            }),
        }
    }
}

impl Dictionary {
    #[inline(never)]
    fn cell(&self, at: usize) -> Cell<'_> {
        match self.indices[at] as usize {
            index if index < self.values.validated_len() => self.values.cell(index),
            _ => Cell::Float(f64::NAN, 0.0),
        }
    }

    /// Cached, since a column is only ever read with one rule.
    fn keys(&self, rule: KeyRule<'_>) -> Option<&[u64]> {
        let compute = || {
            let count = self.values.validated_len();
            let mut keys = vec![rule.key(Cell::Text(b""))?; count + 1];
            self.values.fill_keys(rule, 0..count, keys.iter_mut().step_by(1)).map(|()| keys)
        };
        self.keys.get_or_init(compute).as_deref()
    }
}

impl SourceColumn {
    fn has_rows(&self, rows: usize) -> bool {
        self.array.len().is_some_and(|len| match &self.lists {
            Some(lists) => lists.len() == rows + 1 && are_valid_offsets(lists, len),
            None => len == rows,
        })
    }
}

impl SourceBatch {
    pub fn new(rows: usize, columns: Vec<SourceColumn>) -> Self {
        Self { rows, columns, is_valid: OnceLock::new() }
    }

    /// Whether every row is within the bounds of every column.
    pub(in crate::input) fn is_valid(&self) -> bool {
        *self.is_valid.get_or_init(|| self.columns.iter().all(|column| column.has_rows(self.rows)))
    }
}
