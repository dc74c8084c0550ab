//! Permutation feature importance: replaces some slots of each record with those of another record,
//! its donor.

use std::sync::Arc;

use super::order::permutation;
use crate::error::{Result, require};
use crate::input::{Place, Records};
use crate::random;
use crate::runtime::Cancel;

const MAX_RESERVOIRS: usize = 1 << 16;

/// One donor for each record of a pass.
pub struct Donors {
    /// Donors from earlier passes. They are indexed first, and the pass's own records after them.
    earlier: Option<Arc<Records>>,
    indices: Vec<usize>,
    /// PaddleBox's `slots_shuffle` leaves dense floats alone.
    gives_dense_floats: bool,
}

impl Donors {
    /// Each record is a donor once, so every slot keeps exactly the values that it had.
    pub fn permutation(len: usize, seed: u64, cancel: &Cancel) -> Result<Self> {
        let indices = permutation(len, seed, cancel)?.into_iter().map(|n| n as usize).collect();
        Ok(Self { earlier: None, indices, gives_dense_floats: true })
    }

    /// A copy of the records with the donors' values in these slots. A key keeps its weight.
    pub fn replace(&self, records: &Records, slots: &[String], cancel: &Cancel) -> Result<Records> {
        let schema = &records.schema;
        let mut replaced = Vec::new();
        for name in slots {
            let place = schema.used_place(name)?;
            match place {
                Place::Floats(_) => {}
                Place::DenseFloats(_) if !self.gives_dense_floats => {}
                _ => replaced.push(place.clone()),
            }
            let pair = schema.weighted().iter().find(|pair| *place == Place::Keys(pair.keys));
            replaced.extend(pair.map(|pair| Place::Floats(pair.floats)));
        }
        let sources = |record| [(records, record), self.locate(self.indices[record], records)];
        Records::assemble(schema, records.len(), sources, &replaced, cancel)
    }

    fn locate<'a>(&'a self, index: usize, records: &'a Records) -> (&'a Records, usize) {
        match self.earlier.as_deref() {
            Some(earlier) if index < earlier.len() => (earlier, index),
            earlier => (records, index - earlier.map_or(0, Records::len)),
        }
    }
}

/// Reservoir samples of all records so far. A pass is cut into equal segments, one per reservoir.
pub struct Reservoirs {
    capacity: usize,
    seed: u64,
    /// How many records each reservoir has seen.
    seen: Vec<usize>,
    /// The reservoirs' contents, concatenated.
    kept: Option<Arc<Records>>,
}

impl Reservoirs {
    pub fn new(count: usize, capacity: usize, seed: u64) -> Result<Self> {
        require!(
            (1..=MAX_RESERVOIRS).contains(&count),
            "thread_num must be from 1 to {MAX_RESERVOIRS}, not {count}"
        );
        require!(capacity > 0, "pool_size must be positive");
        Ok(Self { capacity, seed, seen: vec![0; count], kept: None })
    }

    /// Offers each record to its reservoir, and then draws its donor from that reservoir.
    pub fn draw(&mut self, records: &Records, cancel: &Cancel) -> Result<Donors> {
        // Records with other slots cannot be donors.
        let earlier = self.kept.clone().filter(|kept| kept.schema == records.schema);
        let first_new = earlier.as_ref().map_or(0, |earlier| earlier.len());
        let mut all_seen = self.seen.clone();
        if earlier.is_none() {
            all_seen.fill(0);
        }
        let mut donors = Donors {
            earlier,
            indices: Vec::with_capacity(records.len()),
            gives_dense_floats: false,
        };
        let mut kept = Vec::new();
        let mut old_indices = 0..;
        for (segment, seen) in all_seen.iter_mut().enumerate() {
            let seed = random::draw(random::mix(self.seed), segment as u64);
            let below = |draw: usize, bound| random::below(random::draw(seed, draw as u64), bound);
            let mut entries: Vec<_> = old_indices.by_ref().take(self.capacity.min(*seen)).collect();
            let bound = |segment| records.len() * segment / self.seen.len();
            for record in bound(segment)..bound(segment + 1) {
                cancel.check_at(record)?;
                *seen += 1;
                if entries.len() < self.capacity {
                    entries.push(first_new + record);
                } else if let Some(entry) = entries.get_mut(below(2 * *seen, *seen)) {
                    *entry = first_new + record;
                }
                donors.indices.push(entries[below(2 * *seen + 1, entries.len())]);
            }
            kept.append(&mut entries);
        }
        let sources = |entry: usize| [donors.locate(kept[entry], records); 2];
        let kept = Records::assemble(&records.schema, kept.len(), sources, &[], cancel)?;
        self.kept = Some(Arc::new(kept));
        self.seen = all_seen;
        Ok(donors)
    }
}
