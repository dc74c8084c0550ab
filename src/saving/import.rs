//! Rows that were trained elsewhere, on their way into a table.

use super::rounding::round_to_float16;
use crate::error::{Error, Result, require};
use crate::runtime::Cancel;
use crate::storage::Clock;
use crate::table::{
    Config, Dtype, Head, RecordBlock, RecordFormat, RecordHeader, RecordSink, Table,
};

const MAX_COUNT: f64 = 1e18;
const MAX_SLOT: f64 = i32::MAX as f64;
/// Half of what a row can count, so that an imported key has as long again to go.
const MAX_UNSEEN_DAYS: f64 = 32_767.0;
const BLOCK_WORDS: usize = 1 << 20;

/// A row from elsewhere, before it has been checked.
#[derive(Default)]
pub(super) struct ImportedRow<'a> {
    pub key: u64,
    pub slot: f64,
    pub unseen_days: f64,
    pub delta_score: f64,
    pub show: f64,
    pub click: f64,
    pub has_vector: bool,
    /// Of embed_w, embedx and expand. What is missing starts from zeros.
    pub weights: [Option<&'a [f32]>; 3],
    /// What is missing starts afresh.
    pub states: [Option<&'a [f32]>; 3],
}

/// What an import was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Imported {
    pub rows: u64,
    pub skipped_lines: u64,
    /// The rows that the table's thresholds would leave out of an export.
    pub unservable: u64,
    /// The rows that the next shrink would evict.
    pub evictable: u64,
}

impl std::ops::Add for Imported {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            skipped_lines: self.skipped_lines + other.skipped_lines,
            unservable: self.unservable + other.unservable,
            evictable: self.evictable + other.evictable,
        }
    }
}

/// Checks rows, and gathers their records.
pub(super) struct Importer<'a> {
    formats: &'a [RecordFormat],
    config: Config,
    clock: Clock,
    pending: [Vec<f32>; 2],
    pub counts: Imported,
}

impl<'a> Importer<'a> {
    /// `clock` is the table's, whose exclusive lock the caller has.
    pub fn new(table: &'a Table, clock: Clock) -> Self {
        Self {
            formats: table.formats(),
            config: table.config(),
            clock,
            pending: Default::default(),
            counts: Imported::default(),
        }
    }

    /// The slices must have the table's widths. An error says what is wrong with the row.
    pub fn add(&mut self, row: &ImportedRow<'_>) -> Result<(), String> {
        for (name, value, most) in [
            ("show", row.show, MAX_COUNT),
            ("click", row.click, MAX_COUNT),
            ("slot", row.slot, MAX_SLOT),
            ("unseen_days", row.unseen_days, f64::MAX),
        ] {
            if !(0.0..=most).contains(&value) {
                return Err(format!("{name} is {value}, but must be from 0 to {most:e}"));
            }
        }
        let delta_score = row.delta_score as f32;
        let scalars = [("delta_score", Some(&[delta_score][..]))];
        let names = RecordFormat::PART_NAMES.into_iter().flatten();
        let floats = row.weights.into_iter().zip(row.states).flat_map(<[_; 2]>::from);
        for (name, values) in names.zip(floats).chain(scalars) {
            if let Some(value) = values.into_iter().flatten().find(|value| !value.is_finite()) {
                return Err(format!("{name} has {value}, which is not a finite float32"));
            }
        }
        let header = RecordHeader {
            key: row.key,
            show: row.show,
            click: row.click,
            slot: row.slot as u32,
            delta_score,
            changed: self.clock.epoch,
            decays: self.clock.decays.len() as u32,
            day: self.clock.day.wrapping_sub(row.unseen_days.min(MAX_UNSEEN_DAYS) as u16),
            // It may replace a row that is being served.
            flags: Head::EXPORT_FLAGS,
            embed_w: 0.0,
        };
        let group = usize::from(row.has_vector).min(self.formats.len() - 1);
        let format = &self.formats[group];
        let start = self.pending[group].len();
        let optimizers = self.config.optimizers();
        let record = format.append_zeroed(header, &mut self.pending[group]);
        for (number, part) in
            format.parts.iter().enumerate().filter(|(_, part)| !part.weights.is_empty())
        {
            let (weights, state) =
                record[part.weights.start..part.state.end].split_at_mut(part.weights.len());
            row.weights[number].into_iter().for_each(|given| weights.copy_from_slice(given));
            if number > 0
                && self.config.dtype == Dtype::Float16
                && let Err(weight) = round_to_float16(weights)
            {
                self.pending[group].truncate(start);
                let name = RecordFormat::PART_NAMES[number][0];
                return Err(format!("{name} has {weight}, which is too large for a float16 table"));
            }
            match row.states[number] {
                Some(given) => state.copy_from_slice(given),
                None => optimizers[number].state_for_weights(weights, state),
            }
            if !optimizers[number].is_valid_state(weights.len(), state) {
                self.pending[group].truncate(start);
                let name = RecordFormat::PART_NAMES[number][1];
                let rule = optimizers[number].name();
                return Err(format!("{name} has values that {rule} cannot have made"));
            }
        }
        self.counts.rows += 1;
        self.counts.unservable += u64::from(!header.belongs_in_base(&self.config, &self.clock));
        self.counts.evictable += u64::from(header.is_evicted_by_shrink(&self.config, &self.clock));
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.pending.iter().any(|words| words.len() >= BLOCK_WORDS)
    }

    /// Gives the records to the table or, in a dry run, drops them.
    pub fn flush(&mut self, sink: Option<&RecordSink<'_, '_>>) -> Result<()> {
        for (format, words) in self.formats.iter().zip(&mut self.pending) {
            if let Some(sink) = sink {
                sink.put(RecordBlock { format, words })?;
            }
            words.clear();
        }
        Ok(())
    }
}

/// One value, or one run of floats, for each key.
#[derive(Default)]
pub struct Columns<'a> {
    pub keys: &'a [u64],
    /// Slot, unseen days, delta score, show and click; zeros if absent.
    pub scalars: [Option<&'a [f64]>; 5],
    pub has_vector: &'a [bool],
    /// Of embed_w, embedx and expand.
    pub weights: [Option<&'a [f32]>; 3],
    pub states: [Option<&'a [f32]>; 3],
}

/// Adds the rows, or replaces those of the same keys. Every one is checked before the first is stored.
pub fn import_columns(table: &Table, columns: &Columns<'_>, cancel: &Cancel) -> Result<Imported> {
    let len = columns.keys.len();
    let parts = &table.widest_format().parts;
    let lens = columns.scalars.iter().flatten().map(|column| column.len());
    require!(
        lens.chain([columns.has_vector.len()]).all(|other| other == len),
        "columns differ in length"
    );
    for (number, part) in parts.iter().enumerate() {
        let pairs =
            [(columns.weights[number], &part.weights), (columns.states[number], &part.state)];
        for (name, (column, span)) in RecordFormat::PART_NAMES[number].into_iter().zip(pairs) {
            let values = column.map_or(len * span.len(), <[_]>::len);
            let width = span.len();
            require!(
                values == len * width,
                "the column {name} has {} values a row, and this table needs {width}",
                values / len.max(1)
            );
        }
    }
    let mut exclusive = table.lock_exclusive(cancel)?;
    exclusive.check_no_pass_is_loaded()?;
    exclusive.check_index_fits(len as u64)?;
    let clock = exclusive.clock();
    let sink = RecordSink::new(&mut exclusive);
    let import = |sink: Option<&RecordSink<'_, '_>>, cancel: &Cancel| {
        let mut importer = Importer::new(table, clock.clone());
        for (at, &key) in columns.keys.iter().enumerate() {
            let [slot, unseen_days, delta_score, show, click] =
                columns.scalars.map(|column| column.map_or(0.0, |column| column[at]));
            let [weights, states] = [columns.weights, columns.states].map(|columns| {
                columns.map(|column| {
                    column.map(|all| &all[at * (all.len() / len)..][..all.len() / len])
                })
            });
            let has_vector = columns.has_vector[at];
            let row = ImportedRow {
                key,
                slot,
                unseen_days,
                delta_score,
                show,
                click,
                has_vector,
                weights,
                states,
            };
            importer.add(&row).map_err(|cause| {
                Error::Data(format!("row {at}, key {key}: {cause}; nothing was imported"))
            })?;
            if importer.is_full() {
                cancel.check()?;
                importer.flush(sink)?;
            }
        }
        importer.flush(sink).map(|()| importer.counts)
    };
    import(None, cancel)?;
    import(Some(&sink), &Cancel::default())
}
