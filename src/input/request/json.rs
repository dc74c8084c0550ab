//! The bodies of TensorFlow Serving's REST call `predict`, with a `context` that all records share.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use jiter::{Jiter, JiterError, Peek};

use super::{Request, RequestParser};
use crate::error::{Error, Result, require};
use crate::input::formats::cells::{Cell, too_many_values};
use crate::input::formats::line_parser::quoted;
use crate::input::{DataType, MAX_VALUES, Slot};

const ORIGIN: &str = "the request";
const CONTEXT: &str = "the context";
const BOM: &[u8] = b"\xef\xbb\xbf";
const SIGNATURE: &str = "serving_default";

/// A float64 has every integer below this.
const EXACT_BELOW: f64 = (1u64 << 53) as f64;

/// The most values of a request, with each slot of the context counted for each record.
const MAX_TOTAL_VALUES: usize = 1 << 26;

/// How a request has its records, and so how the reply has their predictions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JsonLayout {
    /// `instances`, and then `predictions`.
    Rows,
    /// `inputs`, and then `outputs`.
    Columns,
}

/// The names that a request may use. Several slots can read one column.
pub(super) struct Columns {
    names: Vec<String>,
    fields: Vec<Vec<usize>>,
    by_name: HashMap<String, usize>,
}

fn normalized(name: &str) -> String {
    // By way of capitals, ß equals ss, as in Python's casefold.
    name.trim().to_uppercase().to_lowercase()
}

impl Columns {
    pub(super) fn of<'a>(slots: impl Iterator<Item = &'a Slot>) -> Self {
        let mut columns = Self { names: Vec::new(), fields: Vec::new(), by_name: HashMap::new() };
        for (field, slot) in slots.enumerate() {
            let name = slot.column.as_ref().unwrap_or(&slot.name);
            let column = *columns.by_name.entry(normalized(name)).or_insert(columns.names.len());
            if column == columns.names.len() {
                columns.names.push(name.clone());
                columns.fields.push(Vec::new());
            }
            columns.fields[column].push(field);
        }
        columns
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).or_else(|| self.by_name.get(&normalized(name))).copied()
    }
}

enum Failure {
    Syntax(JiterError),
    Other(Error),
}

impl From<JiterError> for Failure {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

fn refuse<T>(message: impl Into<String>) -> Result<T, Failure> {
    Err(Error::Argument(message.into()).into())
}

#[derive(Clone, Copy, Default)]
struct ColumnState {
    /// The records that it has a value for so far.
    records: usize,
    is_shared: bool,
    /// In a column of lists a null is an empty list, and not an empty cell.
    has_lists: bool,
    has_empty_cells: bool,
}

enum Item {
    Text(Range<usize>),
    Float(f64),
}

struct JsonReader<'a> {
    parser: &'a RequestParser,
    request: Request,
    columns: Vec<ColumnState>,
    max_records: usize,
    /// The names of the previous instance, in order. The next nearly always has the same.
    recent: Vec<(String, Option<usize>)>,
    /// The current list's values, and their text.
    items: Vec<Item>,
    text: Vec<u8>,
}

impl RequestParser {
    pub fn parse_json(
        self: &Arc<Self>,
        body: &[u8],
        max_records: usize,
    ) -> Result<(Request, JsonLayout)> {
        let body = body.strip_prefix(BOM).unwrap_or(body);
        let mut columns = vec![ColumnState::default(); self.columns.names.len()];
        loop {
            let mut reader = JsonReader {
                parser: self,
                request: self.begin(),
                columns,
                max_records: max_records.min(MAX_TOTAL_VALUES / self.record_size()),
                recent: Vec::new(),
                items: Vec::new(),
                text: Vec::new(),
            };
            let mut json = Jiter::new(body).with_allow_inf_nan();
            let layout = reader.read_body(&mut json).map_err(|failure| match failure {
                Failure::Syntax(error) => {
                    Error::Argument(format!("the body is not valid: {}", error.description(&json)))
                }
                Failure::Other(error) => error,
            })?;
            if !reader.columns.iter().any(|column| column.has_lists && column.has_empty_cells) {
                let request = reader.request.finish(ORIGIN)?;
                let count = |bags: super::Bags<'_>| match bags.is_shared {
                    true => bags.keys.len().saturating_mul(request.len),
                    false => bags.keys.len(),
                };
                require!(
                    request.bags().map(count).fold(0, usize::saturating_add) <= MAX_TOTAL_VALUES,
                    "with the context counted for each record, the request has more than \
                     {MAX_TOTAL_VALUES} ids; divide the call"
                );
                return Ok((request, layout));
            }
            // A null came before its column's first list.
            let again =
                |&ColumnState { has_lists, .. }| ColumnState { has_lists, ..<_>::default() };
            columns = reader.columns.iter().map(again).collect();
        }
    }

    /// The fewest values that a record takes room for.
    fn record_size(&self) -> usize {
        self.schema.used().map(|(slot, _)| slot.dense.unwrap_or(1)).sum::<usize>().max(1)
    }
}

impl JsonReader<'_> {
    fn read_body(&mut self, json: &mut Jiter<'_>) -> Result<JsonLayout, Failure> {
        const NEEDED: &str = "the body must be an object with either \"instances\" or \"inputs\"";
        if json.peek()? != Peek::Object {
            return refuse(NEEDED);
        }
        let mut layout = None;
        let mut key = json.known_object()?.map(str::to_owned);
        while let Some(name) = key {
            match &*name {
                "instances" | "inputs" if layout.is_some() => return refuse(NEEDED),
                "instances" => layout = Some(self.read_instances(json)?),
                "inputs" => layout = Some(self.read_inputs(json)?),
                "context" => match json.peek()? {
                    Peek::Object => self.read_record(json, None)?,
                    Peek::Null => json.known_null()?,
                    _ => return refuse("\"context\" must be an object"),
                },
                "signature_name" => {
                    if !["", SIGNATURE].contains(&json.next_str()?) {
                        return refuse(format!("the only signature is \"{SIGNATURE}\""));
                    }
                }
                _ => json.next_skip()?,
            }
            key = json.next_key()?.map(str::to_owned);
        }
        json.finish()?;
        let Some(layout) = layout else { return refuse(NEEDED) };
        let len = self.request.len;
        for column in 0..self.columns.len() {
            let state = self.columns[column];
            if state.records == 0 && len > 0 {
                let name = &self.parser.columns.names[column];
                let cause = format!("{ORIGIN} lacks the column '{name}'; send null if it is empty");
                return Err(Error::Data(cause).into());
            }
            if !state.is_shared {
                self.fill_up_to(column, len)?;
            }
        }
        Ok(layout)
    }

    fn read_instances(&mut self, json: &mut Jiter<'_>) -> Result<JsonLayout, Failure> {
        const NEEDED: &str = "\"instances\" must be a list of objects, one for each record";
        if json.peek()? != Peek::Array {
            return refuse(NEEDED);
        }
        let mut next = json.known_array()?;
        while let Some(peek) = next {
            let record = self.request.len;
            self.check_count(record + 1)?;
            match peek {
                Peek::Object => self.read_record(json, Some(record))?,
                _ if self.columns.len() == 1 => self.read_value(json, 0, Some(record))?,
                _ => return refuse(NEEDED),
            }
            self.request.len += 1;
            next = json.array_step()?;
        }
        Ok(JsonLayout::Rows)
    }

    fn read_inputs(&mut self, json: &mut Jiter<'_>) -> Result<JsonLayout, Failure> {
        let columns = &self.parser.columns;
        let mut first = None;
        match json.peek()? {
            Peek::Array if self.columns.len() == 1 => first = Some((0, self.read_column(json, 0)?)),
            Peek::Object => {
                let mut key = json.known_object()?.map(|name| columns.find(name));
                while let Some(found) = key {
                    if let Some(column) = found {
                        let len = self.read_column(json, column)?;
                        let (other, expected) = *first.get_or_insert((column, len));
                        if len != expected {
                            let [name, other] = [column, other].map(|at| &columns.names[at]);
                            return refuse(format!(
                                "in \"inputs\", '{name}' has {len} record(s) and '{other}' has \
                                 {expected}; what all records share goes in \"context\""
                            ));
                        }
                    } else {
                        json.next_skip()?;
                    }
                    key = json.next_key()?.map(|name| columns.find(name));
                }
            }
            _ => return refuse("\"inputs\" must be an object with a list for each column"),
        }
        let Some((_, len)) = first else {
            return refuse("\"inputs\" has none of the model's columns");
        };
        self.request.len = len;
        Ok(JsonLayout::Columns)
    }

    /// Returns the number of its records.
    fn read_column(&mut self, json: &mut Jiter<'_>, column: usize) -> Result<usize, Failure> {
        if json.peek()? != Peek::Array {
            return refuse(format!(
                "in \"inputs\", '{}' must be a list with a value for each record; what all \
                 records share goes in \"context\"",
                self.parser.columns.names[column]
            ));
        }
        let mut len = 0;
        let mut next = json.known_array()?;
        while next.is_some() {
            self.check_count(len + 1)?;
            self.read_value(json, column, Some(len))?;
            len += 1;
            next = json.array_step()?;
        }
        Ok(len)
    }

    fn check_count(&self, records: usize) -> Result<()> {
        let limit = self.max_records;
        require!(records <= limit, "a request may have at most {limit} records; divide the call");
        Ok(())
    }

    /// The context is the record `None`.
    #[inline]
    fn read_record(&mut self, json: &mut Jiter<'_>, record: Option<usize>) -> Result<(), Failure> {
        let mut position = 0;
        let mut key = json.known_object()?;
        while let Some(name) = key {
            let found = match self.recent.get(position) {
                Some((recent, found)) if recent == name => *found,
                _ => self.look_up(name, position),
            };
            match found {
                Some(column) => self.read_value(json, column, record)?,
                None => json.next_skip()?,
            }
            position += 1;
            key = json.next_key()?;
        }
        Ok(())
    }

    #[cold]
    fn look_up(&mut self, name: &str, position: usize) -> Option<usize> {
        let found = self.parser.columns.find(name);
        let has_room = position < 2 * self.columns.len() + 64;
        match self.recent.get_mut(position) {
            Some(recent) => {
                name.clone_into(&mut recent.0);
                recent.1 = found;
            }
            None if has_room => self.recent.push((name.into(), found)),
            None => {}
        }
        found
    }

    #[inline(always)]
    fn read_value(
        &mut self,
        json: &mut Jiter<'_>,
        column: usize,
        record: Option<usize>,
    ) -> Result<(), Failure> {
        let state = &self.columns[column];
        if record != Some(state.records) || state.is_shared {
            self.prepare(column, record)?;
        }
        let cell = match json.peek()? {
            Peek::String => Cell::Text(json.known_str()?.as_bytes()),
            peek if peek.is_num() => number(json.known_number_bytes(peek)?),
            peek => return self.read_other(json, peek, column),
        };
        Ok(append(self.parser, &mut self.request, &mut self.columns, column, [cell].into_iter())?)
    }

    /// For a value that does not simply follow its column's last.
    #[cold]
    fn prepare(&mut self, column: usize, record: Option<usize>) -> Result<(), Failure> {
        let state = self.columns[column];
        let name = &self.parser.columns.names[column];
        if state.records > 0 && state.is_shared != record.is_none() {
            return refuse(format!("'{name}' is both in the context and outside it"));
        }
        if state.records > record.unwrap_or(0) {
            return refuse(format!("'{name}' is given twice"));
        }
        let Some(record) = record else {
            self.columns[column].is_shared = true;
            let fields = self.parser.columns.fields[column].iter();
            fields.for_each(|&field| self.request.fields[field].is_shared = true);
            return Ok(());
        };
        Ok(self.fill_up_to(column, record)?)
    }

    /// A field that a record lacks is null.
    fn fill_up_to(&mut self, column: usize, records: usize) -> Result<()> {
        let slot = self.parser.slot(self.parser.columns.fields[column][0]);
        let takes_lists = match slot.dense {
            Some(width) => width > 1,
            None => slot.weight.is_some() || slot.dtype == DataType::Float32,
        };
        let state = &mut self.columns[column];
        let is_list = state.has_lists || takes_lists;
        let missing = state.records..records;
        state.has_empty_cells |= !is_list && !missing.is_empty();
        let cells = (!is_list).then_some(Cell::Text(b"")).into_iter();
        missing.into_iter().try_for_each(|_| {
            append(self.parser, &mut self.request, &mut self.columns, column, cells.clone())
        })
    }

    fn read_other(
        &mut self,
        json: &mut Jiter<'_>,
        peek: Peek,
        column: usize,
    ) -> Result<(), Failure> {
        self.items.clear();
        self.text.clear();
        match peek {
            Peek::Null => {
                json.known_null()?;
                return Ok(self.fill_up_to(column, self.columns[column].records + 1)?);
            }
            Peek::Array => {
                self.columns[column].has_lists = true;
                let mut next = json.known_array()?;
                while let Some(peek) = next {
                    self.read_item(json, peek, column)?;
                    next = json.array_step()?;
                }
            }
            _ => self.read_item(json, peek, column)?,
        }
        let cells = self.items.iter().map(|item| match item {
            Item::Text(span) => Cell::Text(&self.text[span.clone()]),
            Item::Float(value) => Cell::Float(*value, EXACT_BELOW),
        });
        Ok(append(self.parser, &mut self.request, &mut self.columns, column, cells)?)
    }

    fn read_item(
        &mut self,
        json: &mut Jiter<'_>,
        peek: Peek,
        column: usize,
    ) -> Result<(), Failure> {
        const NESTED: &str = "a value must be a text, a number, a boolean, null, {\"b64\": ...} \
                              or one flat list of those";
        let (parser, state) = (self.parser, self.columns[column]);
        let bad = |cause: String| {
            Failure::Other(bad_value(parser, parser.columns.fields[column][0], state, cause))
        };
        if self.items.len() == MAX_VALUES {
            return Err(bad(too_many_values()));
        }
        let start = self.text.len();
        match peek {
            Peek::String => self.text.extend_from_slice(json.known_str()?.as_bytes()),
            Peek::Null => json.known_null()?,
            Peek::True | Peek::False => {
                self.text.extend_from_slice(if json.known_bool(peek)? { b"true" } else { b"false" })
            }
            Peek::Array => return Err(bad(NESTED.into())),
            Peek::Object => {
                if json.known_object()? != Some("b64") {
                    return Err(bad(NESTED.into()));
                }
                let encoded = json.next_str()?;
                base64::engine::general_purpose::STANDARD
                    .decode_vec(encoded, &mut self.text)
                    .map_err(|_| bad(format!("{} is not base64", quoted(encoded.as_bytes()))))?;
                if json.next_key()?.is_some() {
                    return Err(bad(NESTED.into()));
                }
            }
            _ => match number(json.known_number_bytes(peek)?) {
                Cell::Text(digits) => self.text.extend_from_slice(digits),
                Cell::Float(value, _) => {
                    self.items.push(Item::Float(value));
                    return Ok(());
                }
                Cell::Integer(_) => {}
            },
        }
        self.items.push(Item::Text(start..self.text.len()));
        Ok(())
    }
}

/// An integer stays the text that a file would have, and so keeps all its bits.
#[inline(always)]
fn number(text: &[u8]) -> Cell<'_> {
    if text
        .iter()
        .fold(true, |is_integer, &byte| is_integer & (byte.is_ascii_digit() | (byte == b'-')))
    {
        return Cell::Text(text);
    }
    Cell::Float(fast_float2::parse(text).unwrap_or(f64::NAN), EXACT_BELOW)
}

/// Gives the column's next record these cells, in each slot that reads it.
#[inline(always)]
fn append<'a>(
    parser: &RequestParser,
    request: &mut Request,
    columns: &mut [ColumnState],
    column: usize,
    cells: impl Iterator<Item = Cell<'a>> + Clone,
) -> Result<()> {
    let state = &mut columns[column];
    for &field in &parser.columns.fields[column] {
        parser
            .append(field, cells.clone(), &mut request.fields[field].chunk)
            .map_err(|cause| bad_value(parser, field, *state, cause))?;
    }
    state.records += 1;
    Ok(())
}

#[cold]
fn bad_value(parser: &RequestParser, field: usize, state: ColumnState, cause: String) -> Error {
    match state.is_shared {
        true => Error::Data(format!("{CONTEXT}, slot '{}': {cause}", parser.slot(field).name)),
        false => parser.bad_value(ORIGIN, field, state.records, cause),
    }
}

/// The reply's body. `predictions` has each record's value for each of one or more labels.
pub fn predictions_json(
    predictions: &[f32],
    labels: &[String],
    layout: JsonLayout,
    version: &str,
) -> serde_json::Result<Vec<u8>> {
    use std::collections::BTreeMap;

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
