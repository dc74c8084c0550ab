//! Loads a checkpoint into tables that differ from its own: each row goes where its slot now is.
//!
//! Layers are read newest first, so that only a key's final row is seen. A replay would not do: a
//! key may have another slot in each layer, and one table's removals must not reach another's rows.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Imported;
use super::checkpoint_reader::{CheckpointReader, check_checkpoint};
use super::manifest::StoredTable;
use super::restore::{check_no_pass_is_loaded, replace_all};
use super::rounding::round_to_float16;
use crate::distributed::{Op, Ranks};
use crate::error::{Error, Result, require};
use crate::random::{draw, mix};
use crate::runtime::Cancel;
use crate::storage::{Clock, Commit};
use crate::table::{
    Config, Dtype, ExclusiveTable, Head, RecordBlock, RecordFormat, RecordHeader, Table, TableSet,
};

const BLOCK_WORDS: usize = 1 << 18;

/// One copy of a row.
pub struct Route {
    /// The number of a table that is at least as wide as the row.
    pub table: usize,
    /// The slot number that the copy gets, if not the row's own.
    pub slot: Option<u32>,
    /// New columns start at zero, but for these, which are uniform within ±`random_range`.
    pub random_columns: Vec<usize>,
    pub random_range: f32,
}

/// Where the rows of one stored table go. A row with no route is dropped.
pub struct TableRoutes {
    pub name: String,
    pub by_slot: BTreeMap<u32, Vec<Route>>,
    pub of_other_slots: Vec<Route>,
    /// For the rows with slot 0 and no shows, as an import leaves those of an unknown slot. `None`
    /// if training makes such rows too.
    pub of_unknown_slot: Option<Vec<Route>>,
    /// For embed_w and for the vectors, whether their rule now has other settings.
    pub is_retuned: [bool; 2],
}

/// What became of this rank's rows.
#[derive(Default)]
pub struct Transferred {
    /// By slot number.
    pub dropped: BTreeMap<u32, u64>,
    /// For each stored table, its rows of an unknown slot. None of them is among the `dropped`.
    pub of_unknown_slot: Vec<u64>,
    /// The copies of those that gave way to another row of their key.
    pub superseded: u64,
}

/// Rows of an unknown slot may be copies that an earlier transfer has left in several tables.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    OfKnownSlot,
    OfUnknownSlot,
}

/// Replaces the contents of all tables, or changes nothing. They then have no earlier checkpoint or
/// export to build on.
pub fn transfer(
    tables: &TableSet,
    commit: &Commit,
    routes: &[TableRoutes],
    cancel: &Cancel,
) -> Result<Transferred> {
    let ranks = tables.ranks();
    let (staged, outcome) = ranks.all_or_error(Op::RESTORE, || {
        check_no_pass_is_loaded(&tables.lock_exclusive(cancel)?)?;
        check_checkpoint(commit, ranks)?;
        let sources = routes.iter().map(|routes| Source::open(tables, commit, routes));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        // A memory limit is divided among the tables before they are filled, so count first.
        let mut keys = vec![0; tables.tables().len()];
        let mut known_keys = keys.clone();
        let mut outcome = Transferred::default();
        for source in &sources {
            let mut of_unknown_slot = 0;
            source.final_rows(cancel, |_, record| {
                let header = RecordHeader::of(record);
                let (kind, routes) = source.routes_of(&header);
                routes.iter().for_each(|route| keys[route.table] += 1);
                match (kind, routes) {
                    (Kind::OfUnknownSlot, _) => of_unknown_slot += 1,
                    (_, []) => *outcome.dropped.entry(header.slot).or_default() += 1,
                    _ => routes.iter().for_each(|route| known_keys[route.table] += 1),
                }
                Ok(())
            })?;
            outcome.of_unknown_slot.push(of_unknown_slot);
        }
        let total = |own| Ok::<u64, Error>(ranks.all_gather(Op::COUNT_KEYS, own)?.iter().sum());
        let staged = tables.empty_like(&keys)?;
        let clock = merged_clock(commit)?;
        let put = |kind| fill(&staged, &keys, &sources, kind, &clock, cancel);
        put(Kind::OfKnownSlot)?;
        for ((name, table), given) in tables.names().iter().zip(&staged).zip(known_keys) {
            let clashes = total(given - table.len())?;
            if clashes > 0 {
                return Err(commit.refuse(format!(
                    "table '{name}' would get two rows for each of {clashes} key(s), from slots \
                     that were in different tables; keep those slots at different widths"
                )));
            }
        }
        if total(outcome.of_unknown_slot.iter().sum())? > 0 {
            put(Kind::OfUnknownSlot)?;
            outcome.superseded = keys.iter().zip(&staged).map(|(given, it)| given - it.len()).sum();
            if total(outcome.superseded)? > 0 {
                // The later of two rows wins, and that must be the trained one.
                put(Kind::OfKnownSlot)?;
            }
        }
        Ok((staged, outcome))
    })?;
    replace_all(tables, staged).map(|()| outcome)
}

/// Counts this rank's rows that have never been shown, as imported ones, and what threatens them.
/// It leaves out those of `uncounted_slots`, which training gives no shows.
pub fn count_unshown(table: &Table, uncounted_slots: &[u32], cancel: &Cancel) -> Result<Imported> {
    let exclusive = table.lock_exclusive(cancel)?;
    let (config, clock) = (table.config(), exclusive.clock());
    let counts = [0; 3].map(AtomicU64::new);
    let count = |header: &RecordHeader| {
        if header.show == 0.0 && !uncounted_slots.contains(&header.slot) {
            let is_unservable = !header.belongs_in_base(&config, &clock);
            let applies = [true, is_unservable, header.is_evicted_by_shrink(&config, &clock)];
            for (count, applies) in counts.iter().zip(applies) {
                count.fetch_add(applies.into(), Ordering::Relaxed);
            }
        }
        false
    };
    exclusive.scan(0, cancel, count, |_| Ok(()))?;
    let [rows, unservable, evictable] = counts.map(AtomicU64::into_inner);
    Ok(Imported { rows, unservable, evictable, ..Imported::default() })
}

/// The default table's days and decays, with counters that are past those of every table.
fn merged_clock(commit: &Commit) -> Result<Clock> {
    let mut merged = StoredTable::find(commit, TableSet::DEFAULT_NAME)?.entry.clock.clone();
    for clock in commit.manifest.tables.values().map(|entry| &entry.clock) {
        merged.epoch = merged.epoch.max(clock.epoch.saturating_add(1));
        merged.steps = merged.steps.max(clock.steps);
        merged.records = merged.records.max(clock.records);
    }
    Ok(merged)
}

fn fill(
    staged: &[Table],
    keys: &[u64],
    sources: &[Source<'_>],
    kind: Kind,
    clock: &Clock,
    cancel: &Cancel,
) -> Result<()> {
    let mut targets = Vec::new();
    for (table, &keys) in staged.iter().zip(keys) {
        let mut exclusive = table.lock_exclusive(cancel)?;
        exclusive.set_clock(clock.clone());
        exclusive.reserve_index(keys)?;
        targets.push(Target { exclusive, config: table.config(), pending: Default::default() });
    }
    for source in sources {
        let stored = source.reader.stored;
        source.final_rows(cancel, |format, record| {
            let old = RecordHeader::of(record);
            let (its_kind, routes) = source.routes_of(&old);
            if its_kind != kind {
                return Ok(());
            }
            let old = old.with_decays(&stored.entry.clock.decays);
            routes.iter().try_for_each(|route| {
                let header = RecordHeader {
                    slot: route.slot.unwrap_or(old.slot),
                    changed: clock.epoch,
                    decays: clock.decays.len() as u32,
                    day: clock.day.wrapping_sub(old.unseen_days(&stored.entry.clock)),
                    flags: old.flags & !Head::EXPORT_FLAGS | Head::PENDING,
                    ..old
                };
                let target = &mut targets[route.table];
                let is_retuned = source.routes.is_retuned;
                target.add(header, format, record, route, is_retuned).map_err(|weight| {
                    stored.refuse(format!(
                        "key {} has the weight {weight}, which is too large for float16",
                        old.key
                    ))
                })?;
                target.flush(BLOCK_WORDS)
            })
        })?;
    }
    targets.iter_mut().try_for_each(|target| target.flush(1))
}

struct Source<'a> {
    reader: CheckpointReader<'a>,
    routes: &'a TableRoutes,
    ranks: &'a Ranks,
}

impl<'a> Source<'a> {
    fn open(tables: &'a TableSet, commit: &'a Commit, routes: &'a TableRoutes) -> Result<Self> {
        let stored = StoredTable::find(commit, &routes.name)?;
        let ranks = tables.ranks();
        let mut reader = None;
        let lists = routes.by_slot.values().chain(&routes.of_unknown_slot);
        for route in lists.flatten().chain(&routes.of_other_slots) {
            require!(route.table < tables.tables().len(), "there is no table {}", route.table);
            let target = &tables.tables()[route.table];
            let theirs = (stored.entry.embedx_dim, stored.entry.expand_embed_dim);
            let ours = (target.layout().embedx_dim, target.layout().expand_dim);
            if theirs.0 > ours.0 || theirs.1 > ours.1 {
                return Err(stored.refuse(format!(
                    "rows of the embedx and expand dimensions {theirs:?} cannot be narrowed to {ours:?}"
                )));
            }
            reader = Some(CheckpointReader::open(stored, target, ranks)?);
        }
        let of_dropped = || CheckpointReader::open(stored, tables.default_table(), ranks);
        Ok(Self { reader: reader.map_or_else(of_dropped, Ok)?, routes, ranks })
    }

    fn routes_of(&self, row: &RecordHeader) -> (Kind, &[Route]) {
        let TableRoutes { by_slot, of_other_slots, of_unknown_slot, .. } = self.routes;
        match of_unknown_slot {
            Some(routes) if row.slot == 0 && row.show == 0.0 => (Kind::OfUnknownSlot, routes),
            _ => (Kind::OfKnownSlot, by_slot.get(&row.slot).unwrap_or(of_other_slots)),
        }
    }

    /// Gives `take` the final row of each of this rank's keys.
    fn final_rows(
        &self,
        cancel: &Cancel,
        mut take: impl FnMut(&RecordFormat, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let entry = self.reader.stored.entry;
        // Sorted. The oldest layer, which has most of the keys, adds none.
        let mut superseded = Vec::new();
        let mut rows = 0u64;
        for (number, layer) in entry.layers.iter().enumerate().rev() {
            let mut keys = self.reader.own_keys(&layer.removed, cancel)?;
            self.reader.own_rows(layer, cancel, |block| {
                for record in block.records() {
                    let key = RecordHeader::of(record).key;
                    if superseded.binary_search(&key).is_err() {
                        rows += 1;
                        take(block.format, record)?;
                        if number > 0 {
                            keys.try_reserve(1)?;
                            keys.push(key);
                        }
                    }
                }
                Ok(())
            })?;
            superseded.try_reserve_exact(keys.len())?;
            superseded.extend(keys);
            superseded.sort_unstable();
        }
        let rows: u64 = self.ranks.all_gather(Op::COUNT_KEYS, rows)?.iter().sum();
        if rows != entry.keys {
            let cause = format!("it lists {} keys, and its files have {rows}", entry.keys);
            return Err(self.reader.stored.refuse(cause));
        }
        Ok(())
    }
}

struct Target<'a> {
    exclusive: ExclusiveTable<'a>,
    config: Config,
    /// The records without a vector, and those with one.
    pending: [Vec<f32>; 2],
}

impl Target<'_> {
    /// The error is a weight that is too large for this table.
    fn add(
        &mut self,
        header: RecordHeader,
        from: &RecordFormat,
        old: &[f32],
        route: &Route,
        is_retuned: [bool; 2],
    ) -> Result<(), f32> {
        let group = usize::from(from.has_vector);
        let to = &self.exclusive.table().formats()[group];
        let new = to.append_zeroed(header, &mut self.pending[group]);
        for (number, (from, to)) in from.parts.iter().zip(&to.parts).enumerate() {
            let (old_width, width) = (from.weights.len(), to.weights.len());
            let (weights, state) = new[to.weights.start..to.state.end].split_at_mut(width);
            weights[..old_width].copy_from_slice(&old[from.weights.clone()]);
            if number == 1 {
                let seed = mix(self.config.seed ^ mix(header.key));
                let is_new = |column: &&usize| (old_width..width).contains(column);
                for &column in route.random_columns.iter().filter(is_new) {
                    let unit = (draw(seed, column as u64) >> 40) as f32 / (1 << 23) as f32;
                    weights[column] = (unit - 1.0) * route.random_range;
                }
            }
            if number > 0 && self.config.dtype == Dtype::Float16 {
                round_to_float16(weights)?;
            }
            let optimizer = self.config.optimizers()[number];
            optimizer.state_for_weights(weights, state);
            if old_width > 0 {
                let runs = optimizer.state_shape().per_weight;
                let (per_weight, shared) = old[from.state.clone()].split_at(runs * old_width);
                for (to, from) in state.chunks_mut(width).zip(per_weight.chunks(old_width)) {
                    to[..old_width].copy_from_slice(from);
                }
                state[runs * width..].copy_from_slice(shared);
                if is_retuned[number.min(1)] {
                    optimizer.imply_weights(weights, state);
                }
            }
        }
        Ok(())
    }

    /// Stores the records of each group that has at least that many words.
    fn flush(&mut self, least_words: usize) -> Result<()> {
        for (format, words) in self.exclusive.table().formats().iter().zip(&mut self.pending) {
            if words.len() >= least_words {
                self.exclusive.put(RecordBlock { format, words })?;
                words.clear();
            }
        }
        Ok(())
    }
}
