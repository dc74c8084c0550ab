//! What Python cannot time: a pass that ends while another thread is using its data.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use boxps::device::{OutputArray, PullSpec};
use boxps::error::Result;
use boxps::input::{Format, Input, ReadOptions, Reader, Slot};
use boxps::pass::{BatchSizes, Dataset, Wrapper};
use boxps::runtime::{Cancel, Runtime};
use boxps::simd::Simd;
use boxps::table::{Config, TableSet};
use tempfile::TempDir;

#[test]
fn a_pass_has_ended_even_while_its_data_is_in_use() -> Result<()> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("records");
    std::fs::write(&path, "1 7\n1 8\n").unwrap();
    let options = ReadOptions::new(Format::MultiSlot, vec![Slot::keys("a")]);
    let reader = Arc::new(Mutex::new(Reader::new(vec![Input::local(&path)], options)?));
    let wrapper = Wrapper::new(
        TableSet::local(Config::new(4, 0), Runtime::new(1, Simd::from_env()?)?)?,
        "cpu",
    )?;
    let dataset = Dataset::default();
    dataset.preload(&wrapper, reader, None)?;
    while !dataset.wait(Duration::from_secs(1))? {}
    dataset.begin_pass(None, &Cancel::default())?;
    let mut sweep = dataset.sweep(BatchSizes { records: 1, page_views: None }, false)?;
    let batch = sweep.next().unwrap()?;

    let _in_use = batch.pass()?;
    dataset.end_pass(true)?;

    let pulled = wrapper.pull(&batch, PullSpec::ALL, OutputArray::Host(&mut [0.0; 7]));
    for outcome in [pulled, batch.lengths(0, None).map(drop), sweep.next().unwrap().map(drop)] {
        assert!(outcome.unwrap_err().to_string().contains("has ended"));
    }
    Ok(())
}
