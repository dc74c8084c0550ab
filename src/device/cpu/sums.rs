//! Takes other ranks' sums apart, into the arrays of one push.

use crate::device::{BatchCache, InputArray, Lookup, Push, SumFormat};
use crate::error::Result;
use crate::indices::RecordIndices;
use crate::table::NO_SLOT;

/// One record for each sum.
#[derive(Default)]
pub struct UnpackedSums<'a> {
    /// Any of those that the sums came with.
    lookup: Option<Lookup<'a>>,
    keys: Vec<u32>,
    pub slots: Vec<u32>,
    shows: Vec<f32>,
    clicks: Vec<f32>,
    pub uncounted: Vec<f32>,
    admits: Vec<bool>,
    gradient: Vec<f32>,
}

impl<'a> UnpackedSums<'a> {
    pub fn new(parts: &[(Lookup<'a>, InputArray<'_>)], format: SumFormat) -> Result<Self> {
        let most: usize = parts.iter().map(|(lookup, _)| lookup.records.len()).sum();
        let mut all = Self { gradient: Vec::with_capacity(most * format.width), ..Self::default() };
        for &(lookup, sums) in parts {
            for (key, sum) in
                lookup.records.iter().zip(sums.on_host()?.chunks_exact(format.words()))
            {
                // The batch may have the key only in slots that were not pushed.
                let (header, gradient) = sum.split_at(format.header());
                if let [slot, show, click, ref extras @ ..] = *header
                    && slot.to_bits() != NO_SLOT
                {
                    all.keys.push(key as u32);
                    all.slots.push(slot.to_bits());
                    all.shows.push(show);
                    all.clicks.push(click);
                    if let [uncounted, admitting] = *extras {
                        all.uncounted.push(uncounted);
                        all.admits.push(admitting != 0.0);
                    }
                    all.gradient.extend_from_slice(gradient);
                }
            }
        }
        all.lookup = parts.first().map(|&(lookup, _)| lookup).filter(|_| !all.keys.is_empty());
        Ok(all)
    }

    /// `None` if there are no sums.
    pub fn push<'b>(
        &'b self,
        cache: &'b BatchCache,
        has_admission: bool,
    ) -> Result<Option<Push<'b>>> {
        let Some(Lookup { features, spec, .. }) = self.lookup else { return Ok(None) };
        Ok(Some(Push {
            lookup: Lookup::new(features, RecordIndices::Listed(&self.keys), spec, cache)?,
            gradient: InputArray::Host(&self.gradient),
            shows: Some(InputArray::Host(&self.shows)),
            clicks: Some(InputArray::Host(&self.clicks)),
            is_repeat: &[false],
            to_count: None,
            admits: has_admission.then_some(&self.admits),
        }))
    }
}
