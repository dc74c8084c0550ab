//! An open pass over a few lines, for the unit tests of the modules that take batches.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;

use super::{Batch, BatchSizes, Dataset, Wrapper};
use crate::error::Result;
use crate::input::{Input, ReadOptions, Reader};
use crate::runtime::{Cancel, Runtime};
use crate::simd::Simd;
use crate::table::{Config, TableSet};

pub struct TestPass {
    pub wrapper: Arc<Wrapper>,
    dataset: Dataset,
}

impl TestPass {
    pub fn open(text: &str, options: ReadOptions, config: Config) -> Result<Self> {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("records");
        std::fs::write(&path, text).unwrap();
        let reader = Arc::new(Mutex::new(Reader::new(vec![Input::local(&path)], options)?));
        let wrapper =
            Wrapper::new(TableSet::local(config, Runtime::new(2, Simd::from_env()?)?)?, "cpu")?;
        let dataset = Dataset::default();
        dataset.preload(&wrapper, reader, None)?;
        while !dataset.wait(Duration::from_secs(1))? {}
        dataset.begin_pass(None, &Cancel::default())?;
        Ok(Self { wrapper, dataset })
    }

    /// Ends the pass.
    pub fn fingerprint(self) -> Result<u128> {
        self.dataset.end_pass(false)?;
        self.wrapper.table().fingerprint(&Cancel::default())
    }

    pub fn batches(&self, records: usize) -> Result<Vec<Batch>> {
        self.dataset.sweep(BatchSizes { records, page_views: None }, false)?.collect()
    }
}
