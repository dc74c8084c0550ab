//! Reads `boxps.Slot` and the package's `ReadSettings`.

use encoding_rs::Encoding;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::input::{
    self, CellOptions, DataType, DecodeOptions, Exponents, Format, Notation, Place, Prefix,
    ReadOptions, SchemaOptions,
};
use crate::simd::Simd;
use crate::table::TableSet;

/// The fields of `boxps.Slot`.
#[derive(FromPyObject)]
struct Slot {
    name: String,
    dtype: String,
    dense: Option<usize>,
    used: bool,
    key_space: Option<String>,
    weight: Option<String>,
    column: Option<String>,
    hashed: bool,
    bucketed: bool,
    separator: Option<String>,
    table: String,
    counted: bool,
    keep_last: Option<usize>,
}

impl From<Slot> for input::Slot {
    fn from(slot: Slot) -> Self {
        Self {
            name: slot.name,
            dtype: if slot.dtype == "float32" { DataType::Float32 } else { DataType::Uint64 },
            dense: slot.dense,
            used: slot.used,
            key_space: slot.key_space,
            weight: slot.weight,
            column: slot.column,
            hashed: slot.hashed,
            bucketed: slot.bucketed,
            separator: slot.separator,
            table: Some(slot.table).filter(|name| name != TableSet::DEFAULT_NAME),
            counted: slot.counted,
            keep_last: slot.keep_last,
        }
    }
}

/// The fields of the package's `ReadSettings`.
#[derive(FromPyObject)]
pub struct Settings {
    format: String,
    slots: Vec<Slot>,
    drop_padding: bool,
    labels: Vec<String>,
    positive_by_label: Vec<Vec<String>>,
    lists: Vec<String>,
    scales_weights: bool,
    weight_exponents: Exponents,
    reads_values: bool,
    weight: Option<String>,
    page_view: Option<String>,
    decimal_comma: bool,
    encoding: Option<String>,
    has_all_slots: bool,
    skip_bad_lines: bool,
    max_bad_share: f64,
    parse_ins_id: bool,
    parse_content: bool,
    parse_logkey: bool,
    threads: Option<usize>,
    pipe_command: Option<String>,
    omitted: Vec<String>,
    slot_ids: Vec<u32>,
}

pub fn format(name: &str) -> PyResult<Format> {
    Ok(match name {
        "multislot" => Format::MultiSlot,
        "criteo" => Format::Criteo,
        "csv" | "tsv" | "parquet" => Format::Table,
        "slot:value" => Format::Pairs(Notation::SlotValue),
        "feasign:slot" => Format::Pairs(Notation::FeasignSlot),
        "libsvm" => Format::Pairs(Notation::Libsvm),
        "libffm" => Format::Pairs(Notation::Libffm),
        other => return Err(PyValueError::new_err(format!("unknown format '{other}'"))),
    })
}

impl Settings {
    pub fn decoding(&self) -> PyResult<DecodeOptions> {
        let known = |name: &String| {
            // Python's names differ from the web's by their hyphens, as in latin-1.
            let labels = [name.replace('_', "-"), name.replace(['-', '_'], "")];
            let found = labels
                .iter()
                .find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()));
            found.ok_or_else(|| {
                PyValueError::new_err(format!(
                    "unknown encoding '{name}'; try one such as cp1252, gbk or utf-16"
                ))
            })
        };
        // Decoding UTF-8 would only hide its errors.
        let encoding = self
            .encoding
            .as_ref()
            .map(known)
            .transpose()?
            .filter(|&known| known != encoding_rs::UTF_8);
        Ok(DecodeOptions { command: self.pipe_command.clone(), encoding })
    }
}

impl TryFrom<Settings> for ReadOptions {
    type Error = PyErr;

    fn try_from(settings: Settings) -> PyResult<Self> {
        let format = format(&settings.format)?;
        let decoding = settings.decoding()?;
        let prefix = Prefix {
            ins_id: settings.parse_ins_id,
            content: settings.parse_content,
            logkey: settings.parse_logkey || settings.page_view.is_some(),
        };
        Ok(Self {
            schema: SchemaOptions {
                prefix,
                omitted: settings.omitted,
                slot_ids: settings.slot_ids,
                record_weight: settings.weight,
                weight_exponents: settings.scales_weights.then_some(settings.weight_exponents),
            },
            drop_padding: settings.drop_padding,
            skip_bad_lines: settings.skip_bad_lines,
            threads: settings.threads.unwrap_or(usize::MAX),
            cells: CellOptions {
                labels: settings.labels,
                positive: settings.positive_by_label,
                decimal_comma: settings.decimal_comma,
                lists: settings.lists,

                reads_values: settings.reads_values,
            },
            has_all_slots: settings.has_all_slots,
            max_bad_share: settings.max_bad_share,
            decoding,
            simd: Simd::from_env()?,
            ..Self::new(format, settings.slots.into_iter().map(Into::into).collect())
        })
    }
}

#[pyclass(module = "boxps._core", frozen, get_all)]
pub struct UsedSlot {
    name: String,
    dtype: &'static str,
    dense: Option<usize>,
    is_embedded: bool,
    table: String,
}

/// The slots that records read with these settings have.
#[pyfunction]
pub fn used_slots(settings: Settings) -> PyResult<Vec<UsedSlot>> {
    let schema = ReadOptions::try_from(settings)?.schema()?;
    let describe = |(slot, place): (&input::Slot, &Place)| {
        let dtype = match slot.dtype {
            DataType::Uint64 => "uint64",
            DataType::Float32 => "float32",
            DataType::Text => "text",
        };
        let is_embedded = matches!(place, Place::Keys(_));
        let table = slot.table.as_deref().unwrap_or(TableSet::DEFAULT_NAME).into();
        UsedSlot { name: slot.name.clone(), dtype, dense: slot.dense, is_embedded, table }
    };
    Ok(schema.used().map(describe).collect())
}
