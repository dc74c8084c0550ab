//! The slots of a record, and where each is stored.

use std::collections::HashMap;
use std::ops::Range;

use super::weight_scale::{Exponents, WeightScale};
use crate::error::{Error, Result, require};
use crate::input::KeySpace;

const MAX_DENSE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataType {
    Uint64,
    Float32,
    Text,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub name: String,
    pub dtype: DataType,
    /// The exact number of values in each record, if that is fixed.
    pub dense: Option<usize>,
    pub used: bool,
    pub key_space: Option<String>,
    /// The float slot that has a weight for each of this slot's keys.
    pub weight: Option<String>,
    /// The column's name in the file, if it differs from the slot's.
    pub column: Option<String>,
    /// False if its values are keys already.
    pub hashed: bool,
    pub bucketed: bool,
    /// The separator that splits a cell's text into several values.
    pub separator: Option<String>,
    /// The name of the table that has its keys; `None` for the default table.
    pub table: Option<String>,
    /// Whether its keys' occurrences add to their shows and clicks.
    pub counted: bool,
    /// Only this many of a record's values are kept, the last ones.
    pub keep_last: Option<usize>,
}

impl Slot {
    pub fn keys(name: &str) -> Self {
        Self {
            name: name.into(),
            dtype: DataType::Uint64,
            dense: None,
            used: true,
            key_space: None,
            weight: None,
            column: None,
            hashed: true,
            bucketed: false,
            separator: None,
            table: None,
            counted: true,
            keep_last: None,
        }
    }

    pub fn dense_floats(name: &str, count: usize) -> Self {
        Self { dtype: DataType::Float32, dense: Some(count), ..Self::keys(name) }
    }

    /// The key space in which its values are hashed.
    pub(in crate::input) fn space(&self) -> KeySpace {
        KeySpace::new(self.key_space.as_deref().unwrap_or(&self.name))
    }
}

/// What a MultiSlot line has before its slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prefix {
    pub ins_id: bool,
    pub content: bool,
    pub logkey: bool,
}

impl Prefix {
    /// A logkey's fields, which are the first dense integers of a record.
    pub const SEARCH_ID: usize = 0;
    pub const CMATCH: usize = 1;
    pub const RANK: usize = 2;

    /// Those three fields, and then cmatch and rank packed as the metrics take them.
    pub(in crate::input) fn page_view_cells(search_id: u64, cmatch: u64, rank: u64) -> [u64; 4] {
        [search_id, cmatch, rank, cmatch << 32 | rank]
    }

    /// The text cells of the id and of the content. A logkey takes the id's place.
    pub fn text_cells(self) -> [Option<usize>; 2] {
        let has_id = self.ins_id || self.logkey;
        [has_id.then_some(0), self.content.then_some(usize::from(has_id))]
    }

    /// The slots that the prefix fills. If a declared slot has the same name, underscores are
    /// appended.
    fn slots(self, declared: &[Slot]) -> Vec<Slot> {
        let free = |name: &str| {
            let mut name = name.to_owned();
            while declared.iter().any(|slot| slot.name == name) {
                name.push('_');
            }
            Slot::keys(&name)
        };
        let texts = ["ins_id", "content"].into_iter().zip(self.text_cells());
        let texts = texts.filter(|(_, cell)| cell.is_some());
        let texts = texts.map(|(name, _)| Slot { dtype: DataType::Text, ..free(name) });
        let integers = ["search_id", "cmatch", "rank", "cmatch_rank"].into_iter();
        let integers = integers.filter(|_| self.logkey);
        texts.chain(integers.map(|name| Slot { dense: Some(1), ..free(name) })).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct SchemaOptions {
    pub prefix: Prefix,
    /// Slots whose values are read, but are not keys of the table.
    pub omitted: Vec<String>,
    /// The number that rows store for each embedded slot. If empty, its position.
    pub slot_ids: Vec<u32>,
    /// The dense float slot that multiplies each record's loss.
    pub record_weight: Option<String>,
    /// `None` leaves the weights of keys as the input has them.
    pub weight_exponents: Option<Exponents>,
}

/// A slot's cells within one of the columns of [`super::Records`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Keys(usize),
    Ints(usize),
    Floats(usize),
    Texts(usize),
    DenseInts(Range<usize>),
    DenseFloats(Range<usize>),
    Unused,
}

/// Cells per record in each column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Widths {
    pub keys: usize,
    pub ints: usize,
    pub floats: usize,
    pub texts: usize,
    pub dense_ints: usize,
    pub dense_floats: usize,
}

/// An embedded slot and its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightedSlot {
    /// Indices into the schema's slots.
    pub slot: usize,
    pub weight_slot: usize,
    /// Their cells in the `keys` and `floats` columns.
    pub keys: usize,
    pub floats: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Schema {
    slots: Vec<Slot>,
    places: Vec<Place>,
    by_name: HashMap<String, usize>,
    widths: Widths,
    prefix: Prefix,
    first_declared: usize,
    weighted: Vec<WeightedSlot>,
    /// For each of `weighted`, or empty.
    weight_scales: Vec<WeightScale>,
    slot_ids: Vec<u32>,
    record_weight: Option<String>,
}

impl Schema {
    pub fn new(declared: Vec<Slot>, options: SchemaOptions) -> Result<Self> {
        require!(!declared.is_empty(), "a record needs at least one slot");
        let SchemaOptions { prefix, omitted, mut slot_ids, record_weight, weight_exponents } =
            options;
        let mut slots = prefix.slots(&declared);
        let first_declared = slots.len();
        slots.extend(declared);
        let mut widths = Widths::default();
        let mut places = Vec::new();
        let mut by_name = HashMap::new();
        for (index, slot) in slots.iter().enumerate() {
            let name = &slot.name;
            require!(by_name.insert(name.clone(), index).is_none(), "two slots are named '{name}'");
            places.push(widths.place(slot, omitted.contains(name))?);
        }
        if slot_ids.is_empty() {
            slot_ids.extend(0..widths.keys as u32);
        }
        let weighted = Vec::new();
        let mut schema = Self {
            slots,
            places,
            by_name,
            widths,
            prefix,
            first_declared,
            weighted,
            weight_scales: Vec::new(),
            slot_ids,
            record_weight,
        };
        require!(
            schema.slot_ids.len() == widths.keys,
            "slot_vector has {} id(s), but it needs one for each embedded slot: {}",
            schema.slot_ids.len(),
            schema.embedded_names().collect::<Vec<_>>().join(", ")
        );
        schema.weighted = schema.pair_weights()?;
        if let Some(exponents) = weight_exponents {
            let scale =
                |pair: &WeightedSlot| WeightScale::new(&schema.slots[pair.slot], &exponents);
            schema.weight_scales = schema.weighted.iter().map(scale).collect();
        }
        Ok(schema)
    }

    fn pair_weights(&self) -> Result<Vec<WeightedSlot>> {
        let mut pairs = Vec::<WeightedSlot>::new();
        for (slot, Slot { name, weight, used, keep_last, .. }) in self.slots.iter().enumerate() {
            let Some(weight) = weight.as_ref().filter(|_| *used) else { continue };
            let (&Place::Keys(keys), &Place::Floats(floats)) =
                (&self.places[slot], self.place(weight))
            else {
                return Err(Error::Argument(format!(
                    "slot '{name}' is weighted by '{weight}', so it must be embedded, and \
                     '{weight}' must be a used float32 slot that is not dense"
                )));
            };
            require!(
                pairs.iter().all(|pair| pair.floats != floats),
                "'{weight}' weights two slots, but each needs weights of its own"
            );
            require!(
                self.slots[self.by_name[weight]]
                    .keep_last
                    .is_none_or(|own| Some(own) == *keep_last),
                "'{weight}' has the weights of '{name}', so it is cut with that slot; give \
                 keep_last to '{name}'"
            );
            pairs.push(WeightedSlot { slot, weight_slot: self.by_name[weight], keys, floats });
        }
        Ok(pairs)
    }

    /// The prefix's slots, and then the declared ones.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    pub fn places(&self) -> &[Place] {
        &self.places
    }

    pub fn used(&self) -> impl Iterator<Item = (&Slot, &Place)> {
        self.slots.iter().zip(&self.places).filter(|(slot, _)| slot.used)
    }

    pub fn widths(&self) -> Widths {
        self.widths
    }

    pub fn prefix(&self) -> Prefix {
        self.prefix
    }

    pub fn first_declared(&self) -> usize {
        self.first_declared
    }

    pub fn weighted(&self) -> &[WeightedSlot] {
        &self.weighted
    }

    /// The slots whose weights are scaled as they are read.
    pub(in crate::input) fn scaled(&self) -> impl Iterator<Item = (&WeightedSlot, &WeightScale)> {
        self.weighted.iter().zip(&self.weight_scales)
    }

    /// The number that rows store for each embedded slot.
    pub fn slot_ids(&self) -> &[u32] {
        &self.slot_ids
    }

    /// The dense float cell with each record's weight, if the records have one.
    pub fn weight_cell(&self) -> Option<usize> {
        match self.place(self.record_weight.as_ref()?) {
            Place::DenseFloats(cells) => Some(cells.start),
            _ => None,
        }
    }

    /// The slot's position among [`Self::slots`].
    pub fn index(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    /// `Unused` for a name that is not declared, too.
    pub fn place(&self, name: &str) -> &Place {
        self.index(name).map_or(&Place::Unused, |index| &self.places[index])
    }

    pub fn used_place(&self, name: &str) -> Result<&Place> {
        let place = self.place(name);
        require!(
            *place != Place::Unused,
            "'{name}' is not a used slot; those are: {}",
            self.used().map(|(slot, _)| &*slot.name).collect::<Vec<_>>().join(", ")
        );
        Ok(place)
    }

    /// The slots whose values are keys of a table, in order.
    pub fn embedded(&self) -> impl Iterator<Item = &Slot> {
        self.used().filter(|(_, place)| matches!(place, Place::Keys(_))).map(|(slot, _)| slot)
    }

    pub fn embedded_names(&self) -> impl Iterator<Item = &str> {
        self.embedded().map(|slot| &*slot.name)
    }

    /// The places that have a `keep_last`, with it. Weights have that of their keys.
    pub(in crate::input) fn kept_lengths(&self) -> impl Iterator<Item = (&Place, usize)> {
        let of_slots = (0..self.slots.len()).map(|slot| (slot, slot));
        let of_weights = self.weighted.iter().map(|pair| (pair.weight_slot, pair.slot));
        let limit =
            |(slot, by): (usize, usize)| Some((&self.places[slot], self.slots[by].keep_last?));
        of_slots.chain(of_weights).filter_map(limit)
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

impl Widths {
    /// Assigns the slot the next cells of its column.
    fn place(&mut self, slot: &Slot, is_omitted: bool) -> Result<Place> {
        let cells = slot.dense.unwrap_or(1);
        require!(
            (1..=MAX_DENSE).contains(&cells),
            "slot '{}': dense must be from 1 to {MAX_DENSE}, not {cells}",
            slot.name
        );
        let take = |width: &mut usize| {
            *width += cells;
            *width - cells..*width
        };
        Ok(match (slot.dtype, slot.dense) {
            _ if !slot.used => Place::Unused,
            (DataType::Uint64, None) if is_omitted => Place::Ints(take(&mut self.ints).start),
            (DataType::Uint64, None) => Place::Keys(take(&mut self.keys).start),
            (DataType::Float32, None) => Place::Floats(take(&mut self.floats).start),
            (DataType::Uint64, Some(_)) => Place::DenseInts(take(&mut self.dense_ints)),
            (DataType::Float32, Some(_)) => Place::DenseFloats(take(&mut self.dense_floats)),
            (DataType::Text, _) => Place::Texts(take(&mut self.texts).start),
        })
    }
}
