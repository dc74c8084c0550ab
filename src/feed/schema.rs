//! The slots of a record, and where each is stored.

use std::collections::HashMap;
use std::ops::Range;

use crate::error::{Error, Result, require};

const MAX_DENSE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    Uint64,
    Float32,
}

#[derive(Clone, Debug)]
pub struct Slot {
    pub name: String,
    pub dtype: DataType,
    /// The exact number of values in each record, if that is fixed.
    pub dense: Option<usize>,
    pub used: bool,
    pub key_space: Option<String>,
}

impl Slot {
    pub fn keys(name: &str) -> Self {
        Self {
            name: name.into(),
            dtype: DataType::Uint64,
            dense: None,
            used: true,
            key_space: None,
        }
    }

    pub fn dense_floats(name: &str, count: usize) -> Self {
        Self { dtype: DataType::Float32, dense: Some(count), ..Self::keys(name) }
    }
}

/// A slot's cells within one of the four columns of [`super::Records`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Keys(usize),
    Floats(usize),
    DenseInts(Range<usize>),
    DenseFloats(Range<usize>),
    Unused,
}

/// Cells per record in each of the four columns.
#[derive(Clone, Copy, Debug, Default)]
pub struct Widths {
    pub keys: usize,
    pub floats: usize,
    pub dense_ints: usize,
    pub dense_floats: usize,
}

#[derive(Debug)]
pub struct Schema {
    slots: Vec<Slot>,
    places: Vec<Place>,
    by_name: HashMap<String, usize>,
    widths: Widths,
}

impl Schema {
    pub fn new(slots: Vec<Slot>) -> Result<Self> {
        require!(!slots.is_empty(), "a record needs at least one slot");
        let mut widths = Widths::default();
        let mut places = Vec::new();
        let mut by_name = HashMap::new();
        for (index, slot) in slots.iter().enumerate() {
            let name = &slot.name;
            require!(by_name.insert(name.clone(), index).is_none(), "two slots are named '{name}'");
            let cells = slot.dense.unwrap_or(1);
            require!(
                (1..=MAX_DENSE).contains(&cells),
                "slot '{name}': dense must be from 1 to {MAX_DENSE}, not {cells}"
            );
            let take = |width: &mut usize| {
                *width += cells;
                *width - cells..*width
            };
            places.push(match (slot.dtype, slot.dense) {
                _ if !slot.used => Place::Unused,
                (DataType::Uint64, None) => Place::Keys(take(&mut widths.keys).start),
                (DataType::Float32, None) => Place::Floats(take(&mut widths.floats).start),
                (DataType::Uint64, Some(_)) => Place::DenseInts(take(&mut widths.dense_ints)),
                (DataType::Float32, Some(_)) => Place::DenseFloats(take(&mut widths.dense_floats)),
            });
        }
        Ok(Self { slots, places, by_name, widths })
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    pub fn places(&self) -> &[Place] {
        &self.places
    }

    pub fn widths(&self) -> Widths {
        self.widths
    }

    /// `Unused` for a name that is not declared, too.
    pub fn place(&self, name: &str) -> &Place {
        self.by_name.get(name).map_or(&Place::Unused, |&index| &self.places[index])
    }

    /// The names of the used, non-dense uint64 slots, in order.
    pub fn embedded_names(&self) -> impl Iterator<Item = &str> {
        let slots = self.slots.iter().zip(&self.places);
        slots.filter(|(_, place)| matches!(place, Place::Keys(_))).map(|(slot, _)| &*slot.name)
    }

    pub fn embedded_index(&self, name: &str) -> Result<usize> {
        if let Place::Keys(index) = self.place(name) {
            return Ok(*index);
        }
        let known: Vec<_> = self.embedded_names().collect();
        Err(Error::Argument(format!(
            "'{name}' is not an embedded slot; those are: {}",
            known.join(", ")
        )))
    }
}
