//! Fails each write, sync, rename and removal of a save of two tables in turn, and then cuts the power.

mod support;

use std::io::{Read, Write};
use std::ops::Range;
use std::sync::Arc;

use boxps::distributed::Ranks;
use boxps::error::{Error, Result};
use boxps::runtime::Cancel;
use boxps::saving::history::{Eraser, Findings};
use boxps::saving::{self, BaseOptions, Extras, ServingTable};
use boxps::storage::{Clock, Commit, ExportDtype, Folder};
use boxps::table::{Config, Dtype, KeyGradients, KeyPartition, TableSet};
use support::{Disk, Fault, runtime};

/// The bits of each row of each table.
type Rows = Vec<Vec<Vec<u32>>>;

fn new_tables() -> Arc<TableSet> {
    let default = Config { embedx_threshold: 0.15, ..Config::new(2, 0) };
    let ads = Config { dtype: Dtype::Float16, ..Config::new(3, 0) };
    let configs = vec![("default".into(), default), ("ads".into(), ads)];
    TableSet::new(configs, None, runtime(1), Ranks::default()).unwrap()
}

fn rows(tables: &TableSet) -> Rows {
    tables.tables().iter().map(|table| support::rows(table)).collect()
}

/// Adds keys with and without vectors to each table, and removes one.
fn train(tables: &TableSet, keys: Range<u64>) {
    let cancel = &Cancel::default();
    let first = keys.start;
    let keys: Vec<_> = keys.clone().chain(keys.step_by(2)).collect();
    for (table, number) in tables.tables().iter().zip(0..) {
        let values = vec![0.5; keys.len() * (1 + table.layout().width())];
        table.push(&keys, KeyGradients { values: &values, ..Default::default() }, cancel).unwrap();
        table.remove(&[first / 2 + number], cancel).unwrap();
    }
}

fn save(tables: &TableSet, disk: &Disk, tensors: &[u8]) -> Result<()> {
    let extras = Extras { tensors, ..Extras::default() };
    saving::save(tables, &disk.folder(), &extras, 2, &Cancel::default()).map(drop)
}

/// The latest checkpoint's rows and tensors. Every other that is listed must be whole too.
fn restored(disk: &Disk) -> Option<(Rows, Vec<u8>)> {
    let folder = disk.folder();
    let tables = new_tables();
    let cancel = &Cancel::default();
    let numbers = Commit::numbers(&*folder).unwrap().into_iter();
    let models = numbers.map(|number| {
        let commit = Commit::open(&folder, Some(number)).unwrap();
        saving::load(&tables, &commit, cancel).unwrap();
        (rows(&tables), commit.tensors(cancel).unwrap().unwrap())
    });
    models.collect::<Vec<_>>().pop()
}

/// Calls `attempt` with each fault at each operation. It returns how many operations it made.
fn with_every_fault(attempt: impl Fn(Fault) -> usize) {
    let operations = attempt(Fault::None);
    assert!(operations >= 10, "only {operations} operations");
    for at in 0..operations {
        for fault in [Fault::Once(at), Fault::Late(at), Fault::From(at)] {
            attempt(fault);
        }
    }
}

#[test]
fn the_last_checkpoint_always_loads() {
    // The first save; one that builds on another; and one that also frees the files of a retired one.
    for earlier in [0u8, 1, 4] {
        with_every_fault(|fault| {
            let tables = new_tables();
            let disk = Disk::default();
            for round in 0..earlier {
                train(&tables, u64::from(round) * 4..40);
                save(&tables, &disk, &[round]).unwrap();
            }
            let old = (earlier > 0).then(|| (rows(&tables), vec![earlier - 1]));
            train(&tables, 30..50);
            let new = Some((rows(&tables), vec![earlier]));

            disk.set_fault(fault);
            let outcome = save(&tables, &disk, &[earlier]);
            let operations = disk.operations();
            disk.set_fault(Fault::None);
            assert!(matches!(outcome, Ok(()) | Err(Error::Checkpoint { .. })));
            for survivor in disk.after_power_cuts().iter().chain([&disk]) {
                let found = restored(survivor);
                assert!(found == new || (outcome.is_err() && found == old));
            }

            // The same table can go on, and so can a process that starts after the cut.
            let restarted = disk.after_power_cuts().pop().unwrap();
            train(&tables, 45..60);
            for disk in [disk, restarted] {
                save(&tables, &disk, b"next").unwrap();
                for survivor in disk.after_power_cuts() {
                    assert_eq!(restored(&survivor), Some((rows(&tables), b"next".to_vec())));
                }
                let commits = Commit::numbers(&disk).unwrap().into_iter();
                let commits: Vec<_> =
                    commits.map(|n| Commit::open(&disk.folder(), Some(n)).unwrap()).collect();
                let is_used = |name: &String| {
                    commits.iter().any(|c| c.manifest.files().any(|f| &f.name == name))
                };
                let others = disk.list().unwrap().into_iter().filter(|name| !is_used(name));
                assert_eq!(
                    others.count(),
                    commits.len(),
                    "only manifests are left beside their files"
                );
            }
            operations
        });
    }
}

#[test]
fn a_failed_delta_loses_no_change() {
    let cancel = &Cancel::default();
    let extras = &Extras::default();
    let pulled = |tables: &TableSet| [0, 1].map(|at| support::pulled(&tables.tables()[at], 0..70));
    let served = |disk: &Disk| {
        let serving = ServingTable::open(&disk.folder(), KeyPartition::ALL, runtime(1), cancel);
        [0, 1].map(|at| support::served(serving.as_ref().unwrap(), at, 0..70))
    };
    with_every_fault(|fault| {
        let tables = new_tables();
        let disk = Disk::default();
        let folder = disk.folder();
        let options = BaseOptions { date: None, dtype: ExportDtype::Float32, keep: 1 };
        train(&tables, 0..40);
        saving::save_base(
            &tables,
            [&folder, &Disk::default().folder()],
            [extras; 2],
            &options,
            cancel,
        )
        .unwrap();
        let old = pulled(&tables);
        train(&tables, 30..50);

        disk.set_fault(fault);
        let outcome = saving::save_delta(&tables, &folder, extras, ExportDtype::Float32, cancel);
        let operations = disk.operations();
        disk.set_fault(Fault::None);
        for survivor in disk.after_power_cuts() {
            let found = served(&survivor);
            assert!(found == pulled(&tables) || (outcome.is_err() && found == old));
        }
        train(&tables, 60..70);
        saving::save_delta(&tables, &folder, extras, ExportDtype::Float32, cancel).unwrap();
        assert_eq!(served(&disk), pulled(&tables));
        operations
    });
}

#[test]
fn no_checkpoint_builds_on_one_that_failed_to_load() {
    let tables = new_tables();
    let disk = Disk::default();
    let cancel = &Cancel::default();
    train(&tables, 0..40);
    save(&tables, &disk, b"old").unwrap();
    // Of the same size, so that only reading it shows the damage.
    let commit = Commit::open(&disk.folder(), None).unwrap();
    let file = commit.manifest.files().next().unwrap();
    disk.remove(&file.name).unwrap();
    disk.create(&file.name).unwrap().write_all(&vec![0; file.bytes as usize]).unwrap();
    assert!(matches!(saving::load(&tables, &commit, cancel), Err(Error::Checkpoint { .. })));

    save(&tables, &disk, b"new").unwrap();
    let restarted = new_tables();
    saving::load(&restarted, &Commit::open(&disk.folder(), None).unwrap(), cancel).unwrap();
    assert_eq!(rows(&restarted), rows(&tables));
}

#[test]
fn no_checkpoint_builds_on_a_layer_that_the_clock_has_not_passed() {
    let tables = new_tables();
    let disk = Disk::default();
    let mut exclusive = tables.default_table().lock_exclusive(&Cancel::default()).unwrap();
    exclusive.set_clock(Clock { epoch: u32::MAX, ..exclusive.clock() });
    drop(exclusive);
    for keys in [0..40, 30..50] {
        train(&tables, keys);
        save(&tables, &disk, b"tensors").unwrap();
    }
    assert_eq!(restored(&disk), Some((rows(&tables), b"tensors".to_vec())));
}

#[test]
fn an_erasure_leaves_every_commit_whole_and_can_be_repeated() {
    const KEYS: [u64; 2] = [0x0123_4567_89ab_cdef, 0x0fed_cba9_8765_4321];
    let cancel = &Cancel::default();
    let erase = |disk: &Disk| {
        let eraser = Eraser::new(&KEYS, &Default::default())?;
        let mut findings = Findings::default();
        eraser.rewrite(&disk.folder(), &mut findings, cancel)?;
        Eraser::remove_files(&disk.folder(), &findings)
    };
    let has_keys = |disk: &Disk| {
        disk.list().unwrap().iter().any(|name| {
            let mut bytes = Vec::new();
            disk.open(name).unwrap().read_to_end(&mut bytes).unwrap();
            bytes.windows(8).any(|bytes| KEYS.iter().any(|key| bytes == key.to_le_bytes()))
        })
    };
    with_every_fault(|fault| {
        let tables = new_tables();
        let disk = Disk::default();
        let remove =
            |key| tables.tables().iter().for_each(|own| _ = own.remove(&[key], cancel).unwrap());
        train(&tables, 0..40);
        KEYS.iter().for_each(|&key| train(&tables, key..key + 1));
        save(&tables, &disk, b"first").unwrap();
        remove(KEYS[0]);
        train(&tables, 38..42);
        save(&tables, &disk, b"second").unwrap();
        let old = Some((rows(&tables), b"second".to_vec()));
        remove(KEYS[1]);
        let new = Some((rows(&tables), b"second".to_vec()));

        disk.set_fault(fault);
        let outcome = erase(&disk);
        let operations = disk.operations();
        disk.set_fault(Fault::None);
        for survivor in disk.after_power_cuts().iter().chain([&disk]) {
            let found = restored(survivor);
            assert!(found == new || (outcome.is_err() && found == old));
            assert!(outcome.is_err() || !has_keys(survivor));
            erase(survivor).unwrap();
            assert!(restored(survivor) == new && !has_keys(survivor));
            let [first, second] =
                [1, 2].map(|n| Commit::open(&survivor.folder(), Some(n)).unwrap());
            for (name, table) in &first.manifest.tables {
                assert_eq!(table.layers[0], second.manifest.tables[name].layers[0]);
            }
        }
        operations
    });
}
