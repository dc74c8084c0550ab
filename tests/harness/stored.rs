//! Models on disk: Paddle's text tables, and manifests.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use boxps::error::{Error, Result};
use boxps::optimizer::{Moments, Optimizer, Rule};
use boxps::runtime::Cancel;
use boxps::saving::{self, Accessor, Extras, Imported, PaddleFormat, ServingTable};
use boxps::storage::{Commit, Folder};
use boxps::table::{Config, KeyGradients, KeyPartition, TableSet};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::Dice;
use super::decoding::gzip;
use crate::support::{Disk, pulled, rows, runtime, served};

const ADAM: Rule = Rule::Adam(Moments { beta1: 0.9, beta2: 0.999, epsilon: 1e-8 });

fn new_tables(config: Config) -> Arc<TableSet> {
    TableSet::local(Config { embedx_threshold: 0.25, ..config }, runtime(1)).unwrap()
}

pub fn paddle(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    let (rule, states) = dice.pick(&[
        (Optimizer::default().rule, [" 0.5", " 2"]),
        (ADAM, [" -1 2 0.9 0.99", " -1 1 2 3 0.9 0.99"]),
        (Rule::Sgd, ["", ""]),
    ]);
    let optimizer = Optimizer { rule, ..Optimizer::default() };
    let accessor = dice.pick(&[Accessor::Common, Accessor::Dymf]);
    let format = PaddleFormat { accessor, optimizers: [optimizer; 2], table_id: 0 };
    let own = dice.pick(&[optimizer, Optimizer::default()]);
    let tables = new_tables(Config { optimizer: own, embedx_optimizer: own, ..Config::new(2, 0) });
    let table = tables.default_table();
    let import = |name: &str, file: &[u8], skip_bad_lines| {
        let model = tempfile::tempdir().unwrap();
        fs::create_dir(model.path().join("000")).unwrap();
        fs::write(model.path().join("000").join(name), file).unwrap();
        saving::import_paddle(table, model.path(), &format, skip_bad_lines, &Cancel::default())
    };

    // As in Paddle's files, no key comes twice.
    let mut number = 0;
    let (text, lines) = dice.lines(|dice| {
        let key = dice.integer() << 3 | number;
        let show = dice.byte();
        let click = dice.byte();
        number += 1;
        let [embed_w, x, y] = [(); 3].map(|()| dice.float());
        let has_vector = dice.flag();
        let scalars = format!("3 0.5 {show} {click} {embed_w}{}", states[0]);
        let (start, vector) = match accessor {
            Accessor::Common => (format!("{key} -1 {scalars}"), format!(" {x} {y}{}", states[1])),
            Accessor::Dymf => (format!("{key}\t{scalars} 7 2"), format!("{} {x} {y}", states[1])),
        };
        let (vector, x, y) = if has_vector { (&*vector, x, y) } else { ("", 0.0, 0.0) };
        (start + vector, (key, [show.into(), click.into(), embed_w, x, y]))
    });
    let packed = gzip(&text);
    assert!(import("part-000-00000.gz", &packed[..dice.below(packed.len())], true).is_err());
    assert_eq!(table.len(), 0);
    let (name, file) = dice.pick(&[("part-000-00000", &text), ("part-000-00000.gz", &packed)]);
    let imported = import(name, file, false).unwrap();
    assert_eq!([imported.rows, imported.skipped_lines], [lines.len() as u64, 0]);
    let (keys, expected): (Vec<_>, Vec<_>) = lines.into_iter().unzip();
    assert_eq!((table.len(), pulled(table, keys.clone())), (keys.len() as u64, expected.concat()));

    let skip_bad_lines = dice.below(4) < 3;
    let end = dice.pick(&["\n", ""]);
    let before = rows(table);
    let text = [&dice.ruin(text), end.as_bytes()].concat();
    let lossy = String::from_utf8_lossy(&text);
    let filled = lossy
        .split('\n')
        .filter(|line| !line.trim_start_matches('\u{feff}').trim_ascii().is_empty());
    match import("part-000-00000", &text, skip_bad_lines) {
        Ok(Imported { rows: imported, skipped_lines: skipped, .. }) => {
            assert_eq!(imported + skipped, filled.count() as u64);
            assert!(skip_bad_lines || skipped == 0);
            assert!(pulled(table, keys.clone()).iter().all(|value| value.is_finite()));
        }
        Err(error) => {
            assert!(matches!(error, Error::Line(_)) && !(skip_bad_lines && text.ends_with(b"\n")));
            assert_eq!(rows(table), before);
        }
    }
}

/// Changes one value, mostly of those deep in the tree.
fn edit(dice: &mut Dice, value: &mut Value) {
    let goes_deeper = dice.below(8) < 7;
    match value {
        Value::Object(fields) if goes_deeper && !fields.is_empty() => {
            let at = dice.below(fields.len());
            edit(dice, fields.values_mut().nth(at).unwrap());
        }
        Value::Array(items) if !items.is_empty() => {
            let at = dice.below(items.len());
            match dice.below(4) {
                0 => items.push(items[at].clone()),
                1 => drop(items.remove(at)),
                _ => edit(dice, &mut items[at]),
            }
        }
        Value::Number(_) if goes_deeper => {
            let most = u64::MAX >> dice.pick(&[0, 1, 32, 33, 48, 56]);
            *value = json!(dice.pick(&[0, 1, most, most - 1]));
        }
        _ => {
            let odd = json!([null, true, -1, 1e308, [], {}, "base", "delta", "../0-0-0.rows"]);
            *value = odd[dice.below(9)].clone();
        }
    }
}

/// A stored fixture's data files, with an edited manifest under a checksum that fits it.
fn forge(dice: &mut Dice, fixture: &str, is_edited: bool) -> Arc<dyn Folder> {
    // The fuzz crate is one folder further down.
    let roots = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let folder = roots.map(|root| root.join("tests/fixtures")).find(|path| path.exists());
    let files = fs::read_dir(folder.unwrap().join(fixture)).unwrap().map(Result::unwrap);
    let mut files: BTreeMap<_, _> = files
        .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
        .collect();
    let latest = files.values_mut().next_back().unwrap();
    if is_edited {
        let mut commit = serde_json::from_slice::<Value>(latest).unwrap()["commit"].take();
        for _ in 0..=dice.below(3) {
            match commit.pointer_mut("/tables/default") {
                Some(table) if dice.below(4) < 3 => edit(dice, table),
                _ => edit(dice, &mut commit),
            }
        }
        let commit = commit.to_string().into_bytes();
        let depth = dice.below(8);
        let commit = if depth == 6 { dice.damage(commit) } else { commit };
        let start = r#"{"format":"boxps","version":1,"xxh3":"#;
        let start = format!(r#"{start}"{:016x}","commit":"#, xxh3_64(&commit));
        let sealed = [start.as_bytes(), &commit, b"}"].concat();
        *latest = if depth == 7 { dice.ruin(sealed) } else { sealed };
    }
    let disk = Disk::default();
    for (name, bytes) in files {
        disk.create(&name).unwrap().write_all(&bytes).unwrap();
    }
    disk.folder()
}

pub fn manifest(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    let cancel = &Cancel::default();
    let is_refused = |outcome: Result<()>| match outcome {
        Err(Error::Checkpoint { .. }) => true,
        outcome => outcome.map(|()| false).unwrap(),
    };
    let keys: Vec<_> = (0..20).collect();
    if dice.below(4) == 3 {
        let exports = dice.pick(&["features/tables/exports", "features/int8/exports"]);
        let folder = forge(dice, exports, true);
        let opened = ServingTable::open(&folder, KeyPartition::ALL, runtime(1), cancel);
        let Ok(serving) = opened else { return assert!(is_refused(opened.map(drop))) };
        for table in 0..serving.names().len() {
            let width = 3 + serving.formats()[table].width();
            assert_eq!(served(&serving, table, [19]), vec![0.0; width]);
        }
        return;
    }
    if dice.flag() {
        let is_base_edited = dice.flag();
        let base = forge(dice, "v1/base-float16", is_base_edited);
        let opened = ServingTable::open(&base, KeyPartition::ALL, runtime(1), cancel);
        let Ok(serving) = opened else {
            return assert!(is_refused(opened.map(drop)) && is_base_edited);
        };
        let contents = || {
            let pulled = served(&serving, 0, keys.clone());
            (serving.key_counts(), Vec::from_iter(pulled.iter().map(|value| value.to_bits())))
        };
        let before = contents();
        let delta = forge(dice, "v1/delta-float16", !is_base_edited);
        let is_applied = !is_refused(serving.apply(&delta, cancel).map(drop));
        return assert!(contents() == before || is_applied);
    }

    let embedx_optimizer = Optimizer { rule: ADAM, ..Optimizer::default() };
    let tables = new_tables(Config { embedx_optimizer, ..Config::new(2, 1) });
    let table = tables.default_table();
    let gradients = KeyGradients { values: &[0.5; 20 * 4], ..Default::default() };
    table.push(&keys, gradients, cancel).unwrap();
    let before = rows(table);
    let is_edited = dice.byte() > 0;
    let folder = forge(dice, "v1/checkpoint", is_edited);
    if let Ok(commit) = Commit::open(&folder, None) {
        let serve = |commit| ServingTable::of_commit(commit, KeyPartition::ALL, runtime(1), cancel);
        assert!(!is_refused(serve(commit.clone()).map(drop)) || is_edited);
        let serving = serve(Commit::open(&folder, Some(2)).unwrap()).unwrap();
        let before = served(&serving, 0, keys.clone());
        if is_refused(serving.apply_checkpoint(commit, &|_| Ok(()), cancel).map(drop)) {
            assert!(is_edited && served(&serving, 0, keys.clone()) == before);
        }
    }
    let outcome = Commit::open(&folder, None).and_then(|commit| {
        assert!(commit.manifest.files().all(|file| !file.name.contains('/')));
        saving::load(&tables, &commit, cancel)?;
        assert_eq!(table.len(), commit.manifest.tables["default"].keys);
        Ok(())
    });
    if is_refused(outcome) {
        return assert!(is_edited && rows(table) == before);
    }
    // Whatever was accepted must be fit to train on, and to build the next checkpoint on.
    let gradients = KeyGradients { values: &[0.5; 20 * 4], ..Default::default() };
    table.push(&keys, gradients, cancel).unwrap();
    saving::save(&tables, &folder, &Extras::default(), 1, cancel).unwrap();
    let saved = rows(table);
    saving::load(&tables, &Commit::open(&folder, None).unwrap(), cancel).unwrap();
    assert_eq!(rows(table), saved);
}
