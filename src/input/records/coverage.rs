//! How many of some records have a value in a slot.

use serde::{Deserialize, Serialize};

use crate::input::{Place, Records, Slot};

/// One slot of some records.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Coverage {
    /// The records that have a value. An empty cell of a dense slot is read as 0, so 0 is none.
    pub filled: u64,
    /// The least and the greatest sum of a cell's bits.
    bounds: (u64, u64),
}

impl Default for Coverage {
    fn default() -> Self {
        Self { filled: 0, bounds: (u64::MAX, 0) }
    }
}

impl Coverage {
    /// Whether all the records have the same value, as in a column with the weekday.
    pub fn is_constant(&self) -> bool {
        self.bounds.0 >= self.bounds.1
    }

    pub fn merge(&mut self, other: Self) {
        self.filled += other.filled;
        self.bounds = (self.bounds.0.min(other.bounds.0), self.bounds.1.max(other.bounds.1));
    }

    #[inline]
    fn add(&mut self, values: impl Iterator<Item = u64>, empty: u64) {
        let fold = |(sum, is_filled): (u64, bool), value: u64| {
            (sum.wrapping_add(value), is_filled | (value != empty))
        };
        let (sum, is_filled) = values.fold((0, false), fold);
        self.merge(Self { filled: is_filled.into(), bounds: (sum, sum) });
    }
}

impl Slot {
    /// The key that an empty cell gives, if it gives any.
    pub fn empty_key(&self) -> u64 {
        self.space().key(b"")
    }

    /// The keys that cells with these texts give, if the slot hashes its values.
    pub fn keys_of<const N: usize>(&self, texts: [&str; N]) -> [u64; N] {
        let space = self.space();
        texts.map(|text| space.key(text.as_bytes()))
    }
}

impl Records {
    /// How many records have a label other than 0 in this slot.
    pub fn count_positives(&self, label: &str) -> usize {
        let is_positive = |&record: &usize| match self.schema.place(label) {
            Place::DenseFloats(cells) => self.dense_floats.cell(record, cells.start) != [0.0],
            Place::DenseInts(cells) => self.dense_ints.cell(record, cells.start) != [0],
            _ => false,
        };
        (0..self.len()).filter(is_positive).count()
    }

    /// The declared slots that a model can read: the embedded, the dense and those of floats.
    pub fn feature_slots(&self) -> impl Iterator<Item = (&Slot, &Place)> {
        let schema = &self.schema;
        let declared = schema.slots().iter().zip(schema.places()).skip(schema.first_declared());
        declared.filter(|(_, at)| !matches!(at, Place::Unused | Place::Ints(_) | Place::Texts(_)))
    }

    /// That of each of [`Self::feature_slots`], in the chosen records.
    pub fn coverage(&self, chosen: &[usize]) -> Vec<Coverage> {
        let slots: Vec<_> = self.feature_slots().map(|(slot, at)| (at, slot.empty_key())).collect();
        let mut all = vec![Coverage::default(); slots.len()];
        let magnitude = |value: &f32| u64::from(value.abs().to_bits());
        for &record in chosen {
            for (coverage, &(place, empty)) in all.iter_mut().zip(&slots) {
                match place {
                    Place::Keys(cell) => {
                        coverage.add(self.keys.cell(record, *cell).iter().copied(), empty)
                    }
                    Place::Floats(cell) => {
                        coverage.add(self.floats.cell(record, *cell).iter().map(magnitude), 0)
                    }
                    Place::DenseFloats(cells) => {
                        let span = self.dense_floats.shape.cells(record, cells.clone());
                        coverage.add(self.dense_floats.values[span].iter().map(magnitude), 0)
                    }
                    Place::DenseInts(cells) => {
                        let span = self.dense_ints.shape.cells(record, cells.clone());
                        let values = self.dense_ints.values[span].iter();
                        coverage.add(values.map(|&it| if it == empty { 0 } else { it }), 0)
                    }
                    Place::Ints(_) | Place::Texts(_) | Place::Unused => {}
                }
            }
        }
        all
    }
}
