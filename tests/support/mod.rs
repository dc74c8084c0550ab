//! A folder in memory whose operations can fail, and whose power can be cut; and a table's
//! contents, to compare.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use boxps::runtime::Cancel;
use boxps::storage::{Folder, LatestCommit, NewFile};
use boxps::table::{Fields, Table};

/// Gives a name to a file, takes one away, or does both at once.
#[derive(Clone)]
struct Naming {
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
struct State {
    /// Each file's bytes, and how many of them have been synced.
    files: Vec<(Vec<u8>, usize)>,
    names: Names,
    synced_names: Names,
    unsynced: Vec<Naming>,
    operations: usize,
    fault: Fault,
    on_rename: Option<Arc<dyn Fn() + Send + Sync>>,
}

#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<State>>);

fn apply(names: &mut Names, naming: &Naming) {
    naming.from.iter().for_each(|name| _ = names.remove(name));
    names.extend(naming.to.clone());
}

impl State {
    fn name(&mut self, from: Option<&str>, to: Option<(&str, usize)>) {
        let naming =
            Naming { from: from.map(Into::into), to: to.map(|(name, file)| (name.into(), file)) };
        apply(&mut self.names, &naming);
        self.unsynced.push(naming);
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
        let mut state = self.0.lock().unwrap();
        (state.fault, state.operations) = (fault, 0);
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
        let state = self.0.lock().unwrap();
        let survivor = |survives: &dyn Fn(usize) -> bool| {
            let mut names = state.synced_names.clone();
            let kept = state.unsynced.iter().enumerate().filter(|(number, _)| survives(*number));
            kept.for_each(|(_, naming)| apply(&mut names, naming));
            let files =
                state.files.iter().map(|(bytes, len)| (bytes[..*len].to_vec(), *len)).collect();
            let state = State { files, synced_names: names.clone(), names, ..State::default() };
            Self(Arc::new(Mutex::new(state)))
        };
        let odd_ones = (0..=state.unsynced.len()).flat_map(|odd| [(odd, true), (odd, false)]);
        odd_ones.map(|(odd, alone)| survivor(&|number| (number == odd) == alone)).collect()
    }

    fn change<T>(&self, operation: impl FnOnce(&mut State) -> io::Result<T>) -> io::Result<T> {
        let mut state = self.0.lock().unwrap();
        let (number, full) = (state.operations, io::Error::from(io::ErrorKind::StorageFull));
        state.operations += 1;
        match state.fault {
            Fault::Once(at) if number == at => Err(full),
            Fault::From(at) if number >= at => Err(full),
            Fault::Late(at) if number == at => operation(&mut state).and(Err(full)),
            _ => operation(&mut state),
        }
    }
}

struct OpenFile(Disk, usize);

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.change(|state| state.files[self.1].0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for OpenFile {
    fn sync(&mut self) -> io::Result<()> {
        self.0.change(|state| {
            let (bytes, synced) = &mut state.files[self.1];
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
        let state = self.0.lock().unwrap();
        Ok(state.files[state.find(name)?].0.len() as u64)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read + Send>> {
        let state = self.0.lock().unwrap();
        Ok(Box::new(Cursor::new(state.files[state.find(name)?].0.clone())))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        self.change(|state| {
            assert!(state.find(name).is_err(), "{name} is written twice");
            state.files.push(Default::default());
            state.name(None, Some((name, state.files.len() - 1)));
            Ok(Box::new(OpenFile(self.clone(), state.files.len() - 1)) as Box<dyn NewFile>)
        })
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.change(|state| {
            assert!(state.find(to).is_err(), "{to} is replaced");
            state.on_rename.take().inspect(|action| action());
            state.find(from).map(|file| state.name(Some(from), Some((to, file))))
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change(|state| state.find(name).map(|_| state.name(Some(name), None)))
    }

    fn sync(&self) -> io::Result<()> {
        self.change(|state| {
            (state.synced_names, state.unsynced) = (state.names.clone(), Vec::new());
            Ok(())
        })
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn latest_commit(&self) -> Option<&LatestCommit> {
        None
    }
}

/// The bits of every row, by key, without the stamp that tells when it was last saved.
pub fn rows(table: &Table) -> Vec<Vec<u32>> {
    let (mut copy, words) =
        (table.snapshot(None, &Cancel::default()).unwrap(), table.widest_format().words);
    let bits = |number: &usize| {
        let record = &mut copy.records[number * words..][..words];
        Fields { changed: 0, ..Fields::of(record) }.store(record);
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
