//! A model's inputs from a request, and the rows that were pulled for its keys.

use crate::error::{Error, Result, require};
use crate::input::{Bags, Request};
use crate::table::{PULLED_SCALARS, TableSet};

/// Show and click, with which a pulled row starts.
const COUNTS: usize = 2;

fn bags_in<'a>(request: &'a Request, table: &str) -> impl Iterator<Item = Bags<'a>> {
    let name = move |bags: &Bags<'a>| bags.slot.table.as_deref().unwrap_or(TableSet::DEFAULT_NAME);
    request.bags().filter(move |bags| name(bags) == table)
}

/// What to pull from a table, slot by slot. A slot of the context has its keys only once.
pub fn keys_to_pull(request: &Request, table: &str) -> Vec<u64> {
    bags_in(request, table).map(|bags| bags.keys).collect::<Vec<_>>().concat()
}

/// Whether a pulled row is that of a key that the table lacks.
pub(super) fn is_unknown(row: &[f32]) -> bool {
    row.iter().all(|&it| it == 0.0)
}

/// The slots of one table, each with a row for each of its keys.
pub struct PulledSlots<'a> {
    slots: Vec<(Bags<'a>, &'a [f32])>,
    records: usize,
    /// Of a pulled row, with its counts.
    width: usize,
}

impl<'a> PulledSlots<'a> {
    /// `rows` are those of [`keys_to_pull`].
    pub fn new(request: &'a Request, table: &str, rows: &'a [f32], width: usize) -> Result<Self> {
        let keys: usize = bags_in(request, table).map(|bags| bags.keys.len()).sum();
        require!(
            width >= PULLED_SCALARS && Some(rows.len()) == keys.checked_mul(width),
            "each of the {keys} keys needs one row"
        );
        let mut rest = rows;
        let slots = bags_in(request, table).map(|bags| {
            let own;
            (own, rest) = rest.split_at(bags.keys.len() * width);
            (bags, own)
        });
        Ok(Self { slots: slots.collect(), records: request.len(), width })
    }

    /// For each slot, the number of its keys, and of those that the table lacks.
    pub fn count_unknown(&self) -> impl Iterator<Item = [u64; 2]> {
        self.slots.iter().map(|(bags, rows)| {
            let unknown = rows.chunks_exact(self.width).filter(|row| is_unknown(row));
            [bags.keys.len() as u64, unknown.count() as u64]
        })
    }

    pub(super) fn slots(&self) -> &[(Bags<'a>, &'a [f32])] {
        &self.slots
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    pub fn columns(&self, has_counts: bool) -> usize {
        self.width - if has_counts { 0 } else { COUNTS }
    }

    /// Writes [records, slots, columns]: each bag's weighted sum, in the order of a training pull.
    pub fn pool(&self, names: &[String], has_counts: bool, out: &mut [f32]) -> Result<()> {
        let columns = self.columns(has_counts);
        let (skipped, stride) = (self.width - columns, names.len() * columns);
        require!(out.len() == self.records * stride, "out has the wrong size");
        for (position, name) in names.iter().enumerate() {
            let (bags, rows) = self.find(name, position)?;
            let row = |at: usize| &rows[at * self.width + skipped..][..columns];
            let first = position * columns;
            for record in 0..self.records {
                if bags.is_shared && record > 0 {
                    out.copy_within(first..first + columns, first + record * stride);
                    continue;
                }
                let sum = &mut out[first + record * stride..][..columns];
                let span = bags.span(record);
                if span.len() == 1 && bags.weights.is_none() {
                    sum.copy_from_slice(row(span.start));
                    continue;
                }
                sum.fill(0.0);
                for at in span {
                    let weight = bags.weights.map_or(1.0, |weights| weights[at]);
                    sum.iter_mut().zip(row(at)).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        }
        Ok(())
    }

    /// One slot's unweighted rows, record after record.
    pub fn unpooled(&self, name: &str, has_counts: bool) -> Result<Vec<f32>> {
        let (bags, rows) = self.find(name, 0)?;
        let columns = self.columns(has_counts);
        let positions = (0..self.records).flat_map(|record| bags.span(record));
        let mut values = Vec::new();
        values.try_reserve(positions.clone().count() * columns)?;
        for at in positions {
            values.extend_from_slice(&rows[(at + 1) * self.width - columns..][..columns]);
        }
        Ok(values)
    }

    /// The number of keys in each of these slots, record by record.
    pub fn lengths(&self, names: &[String]) -> Result<Vec<i64>> {
        let found = names.iter().enumerate().map(|(position, name)| self.find(name, position));
        let slots = found.collect::<Result<Vec<_>>>()?;
        let of = |record| slots.iter().map(move |(bags, _)| bags.span(record).len() as i64);
        Ok((0..self.records).flat_map(of).collect())
    }

    /// Most models read all slots in order, so the search starts at `likely`.
    fn find(&self, name: &str, likely: usize) -> Result<(Bags<'a>, &'a [f32])> {
        let mut slots = self.slots.iter().skip(likely).chain(&self.slots);
        let missing = || Error::Argument(format!("'{name}' is not an embedded slot of that table"));
        slots.find(|(bags, _)| bags.slot.name == name).copied().ok_or_else(missing)
    }
}
