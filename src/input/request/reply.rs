//! The JSON body of a reply with predictions.

use std::collections::BTreeMap;

/// How a request has its records, and so how the reply has their predictions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JsonLayout {
    /// `instances`, and then `predictions`.
    Rows,
    /// `inputs`, and then `outputs`.
    Columns,
}

/// `predictions` has each record's value for each of one or more labels.
pub fn predictions_json(
    predictions: &[f32],
    labels: &[String],
    layout: JsonLayout,
    version: &str,
) -> serde_json::Result<Vec<u8>> {
    #[derive(serde::Serialize)]
    #[serde(untagged)]
    enum Values<'a> {
        Flat(&'a [f32]),
        ByRecord(Vec<BTreeMap<&'a String, &'a f32>>),
        ByLabel(BTreeMap<&'a String, Vec<&'a f32>>),
        Version(&'a str),
    }

    let count = labels.len();
    let values = match layout {
        _ if count <= 1 => Values::Flat(predictions),
        JsonLayout::Rows => Values::ByRecord(
            predictions.chunks(count).map(|record| labels.iter().zip(record).collect()).collect(),
        ),
        JsonLayout::Columns => {
            let column = |at: usize| predictions.iter().skip(at).step_by(count).collect();
            Values::ByLabel(labels.iter().zip((0..).map(column)).collect())
        }
    };
    let name = if layout == JsonLayout::Rows { "predictions" } else { "outputs" };
    serde_json::to_vec(&BTreeMap::from([(name, values), ("version", Values::Version(version))]))
}
