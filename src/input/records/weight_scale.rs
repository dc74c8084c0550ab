//! Brings the weights of keys near to ±1, since a raw count would make a step diverge. Stored
//! models depend on the rule, so it never changes.

use std::collections::{BTreeMap, HashMap};

use super::keys::canonical;
use super::schema::Slot;

/// By slot and index, the power of two that the index's weights are divided by.
pub type Exponents = BTreeMap<String, BTreeMap<String, i16>>;

/// That of one slot.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct WeightScale {
    by_key: HashMap<u64, i16>,
}

impl WeightScale {
    pub fn new(slot: &Slot, exponents: &Exponents) -> Self {
        let key = |index: &str| match slot.hashed {
            true => Some(slot.space().key(index.as_bytes())),
            false => str::from_utf8(canonical(index.as_bytes())).ok()?.parse().ok(),
        };
        let own = exponents.get(&slot.name).into_iter().flatten();
        Self { by_key: own.filter_map(|(index, &power)| Some((key(index)?, power))).collect() }
    }

    /// After the division, -1 to 1 stays as it is, and the rest grows as its logarithm.
    #[inline]
    pub fn apply(&self, keys: &[u64], weights: &mut [f32]) {
        for (key, weight) in keys.iter().zip(weights) {
            let power = self.by_key.get(key).map_or(1.0, |&power| 2_f64.powi(power.into()));
            let size = f64::from(weight.abs()) / power;
            *weight = (if size > 1.0 { 1.0 + size.ln() } else { size } as f32).copysign(*weight);
        }
    }
}
