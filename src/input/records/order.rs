//! Orders in which to train a pass: shuffled by a seed, and grouped into page views.

use std::collections::HashMap;

use crate::error::{Result, require};
use crate::input::{Prefix, Records};
use crate::random;
use crate::runtime::Cancel;

/// How records are grouped into page views.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    SearchId,
    EachRecord,
}

pub struct Order {
    pub records: Vec<u32>,
    /// Where each page view begins in `records`, and the last one ends.
    pub page_views: Option<Vec<u32>>,
}

impl Order {
    /// Without a seed, records keep their order, and page views are ordered by their first record.
    /// Records within a page view are never shuffled.
    pub fn new(
        records: &Records,
        grouping: Option<Grouping>,
        seed: Option<u64>,
        cancel: &Cancel,
    ) -> Result<Self> {
        require!(
            grouping.is_none() || records.schema.prefix().logkey,
            "page views need each record's logkey; before the load, call set_parse_logkey(True), or \
             set_columns(page_view=...)"
        );
        let order_of = |len: usize| match seed {
            Some(seed) => permutation(len, seed, cancel),
            None => Ok((0..len as u32).collect()),
        };
        if grouping != Some(Grouping::SearchId) {
            let page_views = grouping.map(|_| (0..=records.len() as u32).collect());
            return Ok(Self { records: order_of(records.len())?, page_views });
        }
        let (views, mut cursors) = number_page_views(records, cancel)?;
        let mut bounds = vec![0];
        let mut end = 0;
        for view in order_of(cursors.len())? {
            end += std::mem::replace(&mut cursors[view as usize], end);
            bounds.push(end);
        }
        let mut ordered = vec![0; records.len()];
        for (record, &view) in views.iter().enumerate() {
            cancel.check_at(record)?;
            ordered[cursors[view as usize] as usize] = record as u32;
            cursors[view as usize] += 1;
        }
        Ok(Self { records: ordered, page_views: Some(bounds) })
    }
}

/// Each record's page view, numbered as they first appear, and each page view's size.
fn number_page_views(records: &Records, cancel: &Cancel) -> Result<(Vec<u32>, Vec<u32>)> {
    let mut views = Vec::with_capacity(records.len());
    let mut sizes = Vec::new();
    let mut numbers = HashMap::new();
    let mut latest = None;
    for record in 0..records.len() {
        cancel.check_at(record)?;
        let search_id = records.dense_ints.cell(record, Prefix::SEARCH_ID)[0];
        let view = match latest {
            // Logs mostly have a page view's records together.
            Some((id, view)) if id == search_id => view,
            _ => *numbers.entry(search_id).or_insert_with(|| {
                sizes.push(0);
                sizes.len() as u32 - 1
            }),
        };
        latest = Some((search_id, view));
        sizes[view as usize] += 1;
        views.push(view);
    }
    Ok((views, sizes))
}

/// A uniform permutation of `0..len` that depends on nothing but the seed.
pub fn permutation(len: usize, seed: u64, cancel: &Cancel) -> Result<Vec<u32>> {
    let seed = random::mix(seed);
    let mut order = Vec::with_capacity(len);
    for record in 0..len {
        cancel.check_at(record)?;
        order.push(record as u32);
        order.swap(record, random::below(random::draw(seed, record as u64), record + 1));
    }
    Ok(order)
}
