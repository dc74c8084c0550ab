//! A sample of a pass that stands for all of it, however rare its clicks are.

use super::wrapper::no_open_pass;
use super::{Batch, Wrapper};
use crate::distributed::Op;
use crate::error::Result;
use crate::input::{Place, Records};
use crate::random;
use crate::runtime::read;

/// A stratum is one combination of the values of up to this many labels.
const STRATIFIED_LABELS: usize = 2;
/// Over all ranks.
const BATCH_RECORDS: f64 = 4096.0;
/// What a weight column of a table may hold.
const WEIGHTS: std::ops::RangeInclusive<f32> = 0.0..=1e6;

pub struct LabelSample {
    pub batches: Vec<Batch>,
    /// How many records of the pass each of the batches' stands for.
    pub multiples: Vec<f64>,
    /// The records of the pass that have the rarest value of any label.
    pub rarest: f64,
}

impl Wrapper {
    /// Of the open pass, without records whose labels or weight are bad. All ranks call it, and the
    /// sample does not depend on their number.
    pub fn sample_by_label(&self, labels: &[String], per_stratum: f64) -> Result<LabelSample> {
        self.check_usable()?;
        let pass = read(&self.state).open.as_ref().ok_or_else(no_open_pass)?.pass.clone();
        let strata = strata(pass.records(), labels);
        let stratified = labels.len().min(STRATIFIED_LABELS);
        let count = |strata: &mut dyn Iterator<Item = u8>| {
            let mut counts = vec![0.0; 1 << stratified];
            strata.for_each(|stratum| counts[usize::from(stratum)] += 1.0);
            self.ranks().sum(Op::SAMPLE_LABELS, &mut counts).map(|()| counts)
        };
        let sizes = count(&mut strata.iter().flatten().copied())?;
        let bounds: Vec<_> =
            sizes.iter().map(|size| (per_stratum / size * u64::MAX as f64) as u64).collect();
        let if_chosen = |(record, stratum): (usize, &Option<u8>)| {
            let draw = random::draw(0, pass.data.position(record) as u64);
            Some((record as u32, stratum.filter(|&it| draw <= bounds[usize::from(it)])?))
        };
        let (chosen, of_chosen): (Vec<_>, Vec<_>) =
            strata.iter().enumerate().filter_map(if_chosen).unzip();
        let sampled = count(&mut of_chosen.iter().copied())?;
        let multiple = |stratum: u8| sizes[usize::from(stratum)] / sampled[usize::from(stratum)];
        let with_value = |label: usize, value: usize| -> f64 {
            let numbered = sizes.iter().enumerate();
            numbered.filter(|(stratum, _)| stratum >> label & 1 == value).map(|it| it.1).sum()
        };
        let rarest = (0..stratified).flat_map(|label| [0, 1].map(|it| with_value(label, it)));
        let steps = (sampled.iter().sum::<f64>() / BATCH_RECORDS).ceil() as usize;
        let batch = |step: usize| {
            let part = &chosen[step * chosen.len() / steps..(step + 1) * chosen.len() / steps];
            Batch::of_records(&pass, part.to_vec(), 0, self.tables())
        };
        Ok(LabelSample {
            batches: (0..steps).map(batch).collect::<Result<_>>()?,
            multiples: of_chosen.into_iter().map(multiple).collect(),
            rarest: rarest.fold(f64::INFINITY, f64::min),
        })
    }
}

/// Each record's first labels as bits, or `None` if it is bad.
fn strata(records: &Records, labels: &[String]) -> Vec<Option<u8>> {
    let mut strata = vec![Some(0); records.len()];
    let float = |record, cell| records.dense_floats.cell(record, cell)[0];
    for (number, label) in labels.iter().enumerate() {
        let bit = if number < STRATIFIED_LABELS { 1 << number } else { 0 };
        let place = records.schema.place(label);
        for (record, stratum) in strata.iter_mut().enumerate() {
            let value = match place {
                Place::DenseFloats(cells) => float(record, cells.start),
                Place::DenseInts(cells) => records.dense_ints.cell(record, cells.start)[0] as f32,
                _ => f32::NAN,
            };
            let is_valid = value == 0.0 || value == 1.0;
            *stratum = stratum.filter(|_| is_valid).map(|bits| bits | (bit * value as u8));
        }
    }
    if let Some(cell) = records.schema.weight_cell() {
        for (record, stratum) in strata.iter_mut().enumerate() {
            *stratum = stratum.filter(|_| WEIGHTS.contains(&float(record, cell)));
        }
    }
    strata
}
