//! Which records a metric counts, and with which of their predictions.

use crate::error::{Error, Result, require};

/// The variables of a batch, with one value per record each.
#[derive(Default)]
pub struct Variables<'a> {
    /// One variable, or one for each of the filter's positions.
    pub predictions: &'a [&'a [f32]],
    pub labels: &'a [f32],
    /// The cmatch in the upper half, and the rank in the lowest byte.
    pub cmatch_ranks: Option<&'a [u64]>,
    pub masks: Option<&'a [f32]>,
    pub users: Option<&'a [u64]>,
}

/// Records that have passed a filter, and whose labels and predictions are valid.
#[derive(Default)]
pub struct Sample {
    pub(super) predictions: Vec<f32>,
    pub(super) labels: Vec<f32>,
    /// Empty if there were none.
    pub(super) users: Vec<u64>,
}

#[derive(Clone, Copy)]
pub enum Mask {
    EqualsOne,
    IsNotZero,
}

/// Places on a page: each a cmatch, and a rank unless any will do.
pub struct CmatchRanks(Vec<(u64, Option<u64>)>);

impl CmatchRanks {
    /// Reads `"222_1 223_2"`, or with `ignore_rank`, `"222 223"`.
    pub fn parse(group: &str, ignore_rank: bool) -> Result<Self> {
        let position = |item: &str| {
            let (cmatch, rank) = match item.split_once('_') {
                Some((cmatch, rank)) if !ignore_rank => (cmatch, Some(rank.parse::<u8>().ok()?)),
                None if ignore_rank => (item, None),
                _ => return None,
            };
            Some((cmatch.parse::<u32>().ok()?.into(), rank.map(u64::from)))
        };
        let form = match ignore_rank {
            true => "with ignore_rank, it lists cmatch values, as in '222 223'",
            false => "it lists pairs of a cmatch and a rank up to 255, as in '222_1 223_2'",
        };
        let refuse = |item| Error::Argument(format!("cmatch_rank_group has '{item}', but {form}"));
        let items = group.split_whitespace();
        let positions = items.map(|item| position(item).ok_or_else(|| refuse(item)));
        let positions = positions.collect::<Result<Vec<_>>>()?;
        require!(!positions.is_empty(), "cmatch_rank_group is empty, but {form}");
        Ok(Self(positions))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    fn find(&self, packed: u64) -> Option<usize> {
        let is_at = |&(cmatch, rank): &(u64, Option<u64>)| {
            cmatch == packed >> 32 && rank.is_none_or(|rank| rank == packed & 0xff)
        };
        self.0.iter().position(is_at)
    }
}

pub struct Filter {
    pub positions: Option<CmatchRanks>,
    pub mask: Mask,
}

impl Filter {
    /// Only the records that count have to be valid.
    pub fn sample(&self, variables: &Variables<'_>) -> Result<Sample> {
        let Variables { predictions, labels, cmatch_ranks, masks, users } = *variables;
        let positions = self.positions.as_ref().zip(cmatch_ranks);
        let tasks = positions.map_or(1, |(positions, _)| positions.count());
        require!([1, tasks].contains(&predictions.len()), "there must be 1 or {tasks} predictions");
        let lens = predictions.iter().map(|values| values.len());
        let mut lens = lens
            .chain(masks.map(<[_]>::len))
            .chain([cmatch_ranks, users].into_iter().flatten().map(<[_]>::len));
        if let Some(len) = lens.find(|&len| len != labels.len()) {
            let message =
                format!("one variable has {len} values, but there are {} labels", labels.len());
            return Err(Error::Argument(message));
        }
        let mut sample = Sample::default();
        let is_filtered = masks.is_some() || positions.is_some();
        if !is_filtered {
            sample.predictions = predictions[0].to_vec();
            sample.labels = labels.to_vec();
            sample.users = users.unwrap_or_default().to_vec();
        }
        for (record, &label) in labels.iter().enumerate().take_while(|_| is_filtered) {
            let is_masked = masks.is_some_and(|masks| match self.mask {
                Mask::EqualsOne => masks[record] != 1.0,
                Mask::IsNotZero => masks[record] == 0.0,
            });
            let task =
                positions.map_or(Some(0), |(positions, packed)| positions.find(packed[record]));
            if let Some(task) = task.filter(|_| !is_masked) {
                sample.predictions.push(predictions[task.min(predictions.len() - 1)][record]);
                sample.labels.push(label);
                sample.users.extend(users.map(|users| users[record]));
            }
        }
        check_labels(&sample.labels)?;
        match sample.predictions.iter().find(|value| !(0.0..=1.0).contains(*value)) {
            Some(bad) => Err(Error::Data(format!("a prediction must be from 0 to 1, not {bad}"))),
            None => Ok(sample),
        }
    }
}

pub fn check_labels(labels: &[f32]) -> Result<()> {
    // Without a branch on which of the two a label is, since that cannot be predicted.
    let is_binary = |&label: &f32| (label == 0.0) | (label == 1.0);
    if labels.iter().fold(true, |all, label| all & is_binary(label)) {
        return Ok(());
    }
    match labels.iter().find(|label| !is_binary(label)) {
        Some(label) => Err(Error::Data(format!("a label must be 0 or 1, not {label}"))),
        None => Ok(()),
    }
}
