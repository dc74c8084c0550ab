//! A table that spills, and that is saved and loaded along the way, against one that stays in RAM.

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use boxps::distributed::Ranks;
use boxps::runtime::Cancel;
use boxps::saving::{self, BaseOptions, Extras, ServingTable};
use boxps::storage::{Commit, ExportDtype};
use boxps::table::{Ageing, Config, KeyGradients, KeyPartition, PinnedRows, Table, TableSet, Tier};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::{Disk, rows, runtime};

const DIM: usize = 40;
const KEYS: u64 = 6000;
/// About a third of what all the keys take.
const LIMIT: u64 = 520_000;

#[derive(Clone, Debug)]
enum Action {
    Push(Vec<u64>),
    Remove(Vec<u64>),
    Pin(Vec<u64>),
    Release,
    Shrink,
    Save,
    Restart,
    Base,
    Delta,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        6 => vec(0..KEYS, 0..4000).prop_map(Action::Push),
        1 => vec(0..KEYS, 0..1500).prop_map(Action::Remove),
        3 => vec(0..KEYS, 0..700).prop_map(Action::Pin),
        9 => proptest::sample::select(vec![
            Action::Release, Action::Shrink, Action::Save, Action::Restart, Action::Base, Action::Delta
        ]),
    ]
}

struct Side {
    tables: Arc<TableSet>,
    table: Arc<Table>,
    pins: Vec<(Vec<u64>, PinnedRows)>,
    checkpoints: Disk,
    exports: Disk,
}

impl Side {
    fn new(config: Config, threads: usize, tier: Option<Tier>) -> Self {
        let configs = vec![(TableSet::DEFAULT_NAME.into(), config)];
        let tables = TableSet::new(configs, tier, runtime(threads), Ranks::default()).unwrap();
        let table = Arc::clone(tables.default_table());
        Self {
            tables,
            table,
            pins: Vec::new(),
            checkpoints: Disk::default(),
            exports: Disk::default(),
        }
    }

    /// Returns the counts that the action reports.
    fn act(&mut self, action: &Action, date: i32) -> boxps::error::Result<[u64; 2]> {
        let table = &self.table;
        let cancel = &Cancel::default();
        let extras = &Extras::default();
        let checkpoints = &self.checkpoints.folder();
        let exports = &self.exports.folder();
        match action {
            Action::Push(keys) => {
                let values: Vec<_> =
                    (0..keys.len() * (1 + DIM)).map(|n| (n % 17) as f32 - 8.0).collect();
                table.push(keys, KeyGradients { values: &values, ..Default::default() }, cancel)?;
            }
            Action::Remove(keys) => return Ok([table.remove(keys, cancel)?, 0]),
            Action::Pin(keys) => {
                self.pins.push((keys.clone(), table.pin_keys(keys, None, cancel)?))
            }
            Action::Release => drop(self.pins.pop()),
            Action::Shrink => return Ok([self.tables.shrink(cancel)?, 0]),
            Action::Save | Action::Restart if !table.has_tier() => {}
            Action::Save => drop(saving::save(&self.tables, checkpoints, extras, 1, cancel)?),
            Action::Restart => {
                saving::save(&self.tables, checkpoints, extras, 1, cancel)?;
                self.pins.clear();
                saving::load(&self.tables, &Commit::open(checkpoints, None)?, cancel)?;
            }
            Action::Base => {
                let options =
                    BaseOptions { date: Some(date), dtype: ExportDtype::Float32, keep: 1 };
                let [base, _] = saving::save_base(
                    &self.tables,
                    [exports, checkpoints],
                    [extras; 2],
                    &options,
                    cancel,
                )?;
                return Ok([base.rows, 0]);
            }
            Action::Delta => {
                let delta = saving::save_delta(
                    &self.tables,
                    exports,
                    extras,
                    ExportDtype::Float32,
                    cancel,
                )?;
                return Ok([delta.rows, delta.removed]);
            }
        }
        Ok([0, 0])
    }
}

fn pulled(table: &Table) -> Vec<f32> {
    support::pulled(table, 0..KEYS)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: ProptestConfig::default().cases / 16,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    })]

    #[test]
    fn neither_the_tier_nor_a_restart_changes_a_bit(
        actions in vec(action(), 10..30),
        embedx_threshold in prop_oneof![Just(0.0f32), Just(0.15)],
        has_thresholds in any::<bool>(),
        threads in 1..4usize,
    ) {
        let lasting = Ageing { show_click_decay_rate: 0.9, delete_threshold: 0.085, ..Ageing::default() };
        let ageing = match has_thresholds {
            true => Ageing { base_threshold: 0.12, delta_threshold: 0.15, delete_after_unseen_days: 1.0, ..lasting },
            false => lasting,
        };
        let config = Config { embedx_threshold, ageing, ..Config::new(DIM, 0) };
        let folder = tempfile::tempdir()?;
        let cancel = &Cancel::default();
        let tier = Tier::new(LIMIT, folder.path())?;
        let mut plain = Side::new(config, 1, None);
        let mut tiered = Side::new(config, threads, Some(tier));
        for (action, date) in actions.iter().zip(0..) {
            prop_assert_eq!(plain.act(action, date)?, tiered.act(action, date)?);
            prop_assert!(rows(&plain.table) == rows(&tiered.table));
            prop_assert!(pulled(&plain.table) == pulled(&tiered.table));
            let (ours, theirs) = (tiered.table.stats(), plain.table.stats());
            prop_assert_eq!((ours.keys, ours.vectors), (theirs.keys, theirs.vectors));
            prop_assert!(ours.ram_bytes <= LIMIT, "{} bytes", ours.ram_bytes);

            // Until it is stale, a pin keeps its rows, and shares none between two keys.
            let valid = tiered.pins.iter().filter(|(_, pinned)| !pinned.is_stale());
            let pairs = valid.flat_map(|(keys, pinned)| keys.iter().zip(pinned.row_numbers().iter()));
            let pairs: BTreeSet<_> = pairs.collect();
            let (keys, numbers): (BTreeSet<u64>, BTreeSet<u32>) = pairs.iter().map(|(a, b)| (**a, **b)).unzip();
            prop_assert_eq!([keys.len(), numbers.len()], [pairs.len(); 2]);
            prop_assert!(ours.keys - ours.ssd_keys + ours.reserved_rows >= keys.len() as u64);

            if matches!(action, Action::Base | Action::Delta) {
                let [ours, theirs] = [&tiered, &plain].map(|side| {
                    support::served(&ServingTable::open(&side.exports.folder(), KeyPartition::ALL, runtime(1), cancel).unwrap(), 0, 0..KEYS)
                });
                prop_assert!(ours == theirs);
                prop_assert!(has_thresholds || ours == pulled(&plain.table));
            }
        }
    }
}

/// It has every key, and most of them on the SSD.
fn spilled(folder: &Path) -> Side {
    let tier = Some(Tier::new(LIMIT, folder).unwrap());
    let mut side = Side::new(Config::new(DIM, 0), 1, tier);
    side.act(&Action::Push((0..KEYS).collect()), 0).unwrap();
    assert!(side.table.stats().ssd_keys > KEYS / 2);
    side
}

#[test]
fn marking_spilled_rows_as_exported_takes_no_memory() {
    let folder = tempfile::tempdir().unwrap();
    let mut side = spilled(folder.path());
    let before = side.table.stats().ram_bytes;
    side.act(&Action::Base, 0).unwrap();
    assert_eq!(side.table.stats().ram_bytes, before);
}

#[test]
fn a_load_restores_a_table_whose_ssd_folder_was_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let cancel = &Cancel::default();
    let mut side = spilled(folder.path());
    side.act(&Action::Save, 0).unwrap();
    let saved = rows(&side.table);

    fs::remove_dir_all(folder.path()).unwrap();
    assert!(side.table.snapshot(None, cancel).is_err());
    let commit = Commit::open(&side.checkpoints.folder(), None).unwrap();
    saving::load(&side.tables, &commit, cancel).unwrap();
    // Another table clears away the folders that nobody has locked.
    let _neighbour = Tier::new(LIMIT, folder.path()).unwrap();
    assert!(rows(&side.table) == saved);
}

#[test]
fn removals_are_withdrawn_even_if_their_rows_could_not_be_marked_as_exported() {
    let folder = tempfile::tempdir().unwrap();
    let cancel = &Cancel::default();
    let ssd = folder.path().join("ssd");
    let away = folder.path().join("away");
    let mut side = spilled(&ssd);
    // The SSD goes missing once the base has been written, and before its rows are marked.
    let (from, to) = (ssd.clone(), away.clone());
    side.exports.on_rename(move || fs::rename(&from, &to).unwrap());
    assert!(side.act(&Action::Base, 0).is_err());
    fs::rename(away, ssd).unwrap();

    // Neither a delta that succeeds nor a restart may lose the knowledge.
    for (action, left) in [(Action::Release, 4000), (Action::Release, 2000), (Action::Restart, 0)] {
        side.act(&action, 0).unwrap();
        side.act(&Action::Remove((left..KEYS).collect()), 0).unwrap();
        side.act(&Action::Delta, 0).unwrap();
        let serving =
            ServingTable::open(&side.exports.folder(), KeyPartition::ALL, runtime(1), cancel);
        assert_eq!(serving.unwrap().key_counts(), [left]);
    }
}
