//! A folder in memory whose operations can fail, and whose power can be cut; and a table's
//! contents, to compare.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use boxps::runtime::{Cancel, Runtime};
use boxps::saving::ServingTable;
use boxps::simd::Simd;
use boxps::storage::{Folder, NewFile, WriterState};
use boxps::table::{RecordHeader, Table};

/// Gives a name to a file, takes one away, or does both at once.
#[derive(Clone)]
struct NameChange {
    from: Option<String>,
    to: Option<(String, usize)>,
}

type Names = BTreeMap<String, usize>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// This one operation fails, counted from 0.
    Once(usize),
    /// It takes effect, and yet reports a failure.
    Late(usize),
    /// It fails, and so does every later one.
    From(usize),
}

#[derive(Clone, Default)]
struct Contents {
    /// Each file's bytes, and how many of them have been synced.
    files: Vec<(Vec<u8>, usize)>,
    names: Names,
    synced_names: Names,
    unsynced: Vec<NameChange>,
    operations: usize,
    fault: Fault,
    on_rename: Option<Arc<dyn Fn() + Send + Sync>>,
}

#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<Contents>>);

fn apply(names: &mut Names, change: &NameChange) {
    change.from.iter().for_each(|name| _ = names.remove(name));
    names.extend(change.to.clone());
}

impl Contents {
    fn name(&mut self, from: Option<&str>, to: Option<(&str, usize)>) {
        let change = NameChange {
            from: from.map(Into::into),
            to: to.map(|(name, file)| (name.into(), file)),
        };
        apply(&mut self.names, &change);
        self.unsynced.push(change);
    }

    fn find(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or(io::ErrorKind::NotFound.into())
    }
}

impl Disk {
    pub fn folder(&self) -> Arc<dyn Folder> {
        Arc::new(self.clone())
    }

    /// Also starts the count of operations anew.
    pub fn set_fault(&self, fault: Fault) {
        let mut contents = self.0.lock().unwrap();
        contents.fault = fault;
        contents.operations = 0;
    }

    /// The next rename, which is what commits a save, also does this.
    pub fn on_rename(&self, action: impl Fn() + Send + Sync + 'static) {
        self.0.lock().unwrap().on_rename = Some(Arc::new(action));
    }

    pub fn operations(&self) -> usize {
        self.0.lock().unwrap().operations
    }

    /// What a power cut could leave. Unsynced bytes are lost. Of the unsynced changes to names, none
    /// survive, or all, or only one, or all but one.
    pub fn after_power_cuts(&self) -> Vec<Self> {
        let contents = self.0.lock().unwrap();
        let survivor = |survives: &dyn Fn(usize) -> bool| {
            let mut names = contents.synced_names.clone();
            let kept = contents.unsynced.iter().enumerate().filter(|(number, _)| survives(*number));
            kept.for_each(|(_, change)| apply(&mut names, change));
            let files =
                contents.files.iter().map(|(bytes, len)| (bytes[..*len].to_vec(), *len)).collect();
            let contents =
                Contents { files, synced_names: names.clone(), names, ..Contents::default() };
            Self(Arc::new(Mutex::new(contents)))
        };
        let odd_ones = (0..=contents.unsynced.len()).flat_map(|odd| [(odd, true), (odd, false)]);
        odd_ones.map(|(odd, alone)| survivor(&|number| (number == odd) == alone)).collect()
    }

    fn change<T>(&self, operation: impl FnOnce(&mut Contents) -> io::Result<T>) -> io::Result<T> {
        let mut contents = self.0.lock().unwrap();
        let number = contents.operations;
        let full = io::Error::from(io::ErrorKind::StorageFull);
        contents.operations += 1;
        match contents.fault {
            Fault::Once(at) if number == at => Err(full),
            Fault::From(at) if number >= at => Err(full),
            Fault::Late(at) if number == at => operation(&mut contents).and(Err(full)),
            _ => operation(&mut contents),
        }
    }
}

struct OpenFile(Disk, usize);

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.change(|contents| contents.files[self.1].0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for OpenFile {
    fn sync(&mut self) -> io::Result<()> {
        self.0.change(|contents| {
            let (bytes, synced) = &mut contents.files[self.1];
            *synced = bytes.len();
            Ok(())
        })
    }
}

impl Folder for Disk {
    fn path(&self) -> &Path {
        Path::new("disk")
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.lock().unwrap().names.keys().cloned().collect())
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        let contents = self.0.lock().unwrap();
        Ok(contents.files[contents.find(name)?].0.len() as u64)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read + Send>> {
        let contents = self.0.lock().unwrap();
        Ok(Box::new(Cursor::new(contents.files[contents.find(name)?].0.clone())))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        self.change(|contents| {
            assert!(contents.find(name).is_err(), "{name} is written twice");
            contents.files.push(Default::default());
            contents.name(None, Some((name, contents.files.len() - 1)));
            Ok(Box::new(OpenFile(self.clone(), contents.files.len() - 1)) as Box<dyn NewFile>)
        })
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.change(|contents| {
            assert!(contents.find(to).is_err(), "{to} is replaced");
            contents.on_rename.take().inspect(|action| action());
            contents.find(from).map(|file| contents.name(Some(from), Some((to, file))))
        })
    }

    fn replace(&self, from: &str, to: &str) -> io::Result<()> {
        self.change(|contents| {
            contents.find(from).map(|file| contents.name(Some(from), Some((to, file))))
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change(|contents| contents.find(name).map(|_| contents.name(Some(name), None)))
    }

    fn sync(&self) -> io::Result<()> {
        self.change(|contents| {
            contents.synced_names = contents.names.clone();
            contents.unsynced = Vec::new();
            Ok(())
        })
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn writer_state(&self) -> Option<&WriterState> {
        None
    }
}

pub fn runtime(threads: usize) -> Arc<Runtime> {
    Runtime::new(threads, Simd::from_env().unwrap()).unwrap()
}

/// The bits of every row, by key, without the stamp that tells when it was last saved.
pub fn rows(table: &Table) -> Vec<Vec<u32>> {
    let mut copy = table.snapshot(None, &Cancel::default()).unwrap();
    let words = table.widest_format().words;
    let bits = |number: &usize| {
        let record = &mut copy.records[number * words..][..words];
        RecordHeader { changed: 0, ..RecordHeader::of(record) }.store(record);
        record.iter().map(|word| word.to_bits()).collect()
    };
    copy.order.iter().map(bits).collect()
}

pub fn pulled(table: &Table, keys: impl IntoIterator<Item = u64>) -> Vec<f32> {
    let keys = Vec::from_iter(keys);
    let mut out = vec![f32::NAN; keys.len() * table.layout().pulled_width()];
    table.pull(&keys, &mut out, &Cancel::default()).unwrap();
    out
}

/// As [`pulled`], from the served table of that number.
pub fn served(
    serving: &ServingTable,
    table: usize,
    keys: impl IntoIterator<Item = u64>,
) -> Vec<f32> {
    let keys = Vec::from_iter(keys);
    let mut out = vec![f32::NAN; keys.len() * (3 + serving.formats()[table].width())];
    serving.pull(table, &keys, &mut out, &Cancel::default()).unwrap();
    out
}
