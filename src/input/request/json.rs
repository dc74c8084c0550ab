//! The bodies of TensorFlow Serving's REST call `predict`, with a `context` that all records share.

use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use jiter::{Jiter, JiterError, LinePosition, Peek};

use super::template::{PlainValue, Template};
use super::{JsonLayout, Request, RequestParser};
use crate::error::{Error, Result, require};
use crate::input::MAX_VALUES;
use crate::input::formats::cells::{Cell, KeyRule, too_many_values};
use crate::input::formats::line_parser::quoted;

const ORIGIN: &str = "the request";
const CONTEXT: &str = "the context";
const BOM: &[u8] = b"\xef\xbb\xbf";
const SIGNATURE: &str = "serving_default";

/// A float64 has every integer below this.
const EXACT_BELOW: f64 = (1u64 << 53) as f64;

/// Room for up to this many records is made at once.
const RESERVED_RECORDS: usize = 1024;

/// The most columns that an error names.
const MAX_LISTED: usize = 20;

/// The most values of a request, with each slot of the context counted for each record.
const MAX_TOTAL_VALUES: usize = 1 << 26;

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
    body: &'a [u8],
    /// Where the parser's input begins in the body. It is made anew after each fast record.
    offset: usize,
    /// That of the latest instance that the parser has read.
    template: Template,
    plain_values: Vec<PlainValue>,
    /// For each column that gives one slot one key, that field and how.
    key_rules: Vec<Option<(usize, KeyRule<'a>)>>,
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
                body,
                offset: 0,
                template: Template::default(),
                plain_values: Vec::new(),
                key_rules: self.columns.fields.iter().map(|it| self.key_rule_of(it)).collect(),
                items: Vec::new(),
                text: Vec::new(),
            };
            let mut json = Jiter::new(body).with_allow_inf_nan();
            let layout = reader.read_body(&mut json).map_err(|failure| match failure {
                Failure::Syntax(JiterError { error_type, index }) => {
                    let place = LinePosition::find(body, reader.offset + index);
                    Error::Argument(format!("the body is not valid: {error_type} at {place}"))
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

    fn key_rule_of(&self, fields: &[usize]) -> Option<(usize, KeyRule<'_>)> {
        let &[field] = fields else { return None };
        let writer = &self.writers[field];
        Some((field, writer.key_rule().filter(|_| writer.is_embedded())?))
    }

    /// The fewest values that a record takes room for.
    fn record_size(&self) -> usize {
        self.schema.used().map(|(slot, _)| slot.dense.unwrap_or(1)).sum::<usize>().max(1)
    }
}

impl<'a> JsonReader<'a> {
    fn read_body(&mut self, json: &mut Jiter<'a>) -> Result<JsonLayout, Failure> {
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
                return Err(self.missing_columns().into());
            }
            if !state.is_shared {
                self.fill_up_to(column, len)?;
            }
        }
        Ok(layout)
    }

    fn missing_columns(&self) -> Error {
        let named = self.parser.columns.names.iter().zip(&self.columns);
        let missing: Vec<_> =
            named.filter(|(_, state)| state.records == 0).map(|(name, _)| &**name).collect();
        let names = missing[..missing.len().min(MAX_LISTED)].join("', '");
        let more = if missing.len() > MAX_LISTED { " and more" } else { "" };
        let noun = if missing.len() > 1 { "columns" } else { "column" };
        Error::Data(format!(
            "{ORIGIN} lacks the {noun} '{names}'{more}; send null for an empty one"
        ))
    }

    fn read_instances(&mut self, json: &mut Jiter<'a>) -> Result<JsonLayout, Failure> {
        const NEEDED: &str = "\"instances\" must be a list of objects, one for each record";
        if json.peek()? != Peek::Array {
            return refuse(NEEDED);
        }
        let start = self.position(json);
        let mut next = json.known_array()?;
        while let Some(peek) = next {
            let record = self.request.len;
            self.check_count(record + 1)?;
            match peek {
                Peek::Object if self.read_like_template(json, record)? => {}
                Peek::Object => self.read_record(json, Some(record))?,
                _ if self.columns.len() == 1 => self.read_value(json, 0, Some(record))?,
                _ => return refuse(NEEDED),
            }
            if record == 0 {
                let size = self.position(json) - start;
                self.reserve(((self.body.len() - start) / size).min(RESERVED_RECORDS));
            }
            self.request.len += 1;
            next = json.array_step()?;
        }
        Ok(JsonLayout::Rows)
    }

    fn read_inputs(&mut self, json: &mut Jiter<'a>) -> Result<JsonLayout, Failure> {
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
    fn read_column(&mut self, json: &mut Jiter<'a>, column: usize) -> Result<usize, Failure> {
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

    fn position(&self, json: &Jiter<'a>) -> usize {
        self.offset + json.current_index()
    }

    fn reserve(&mut self, records: usize) {
        let used = self.request.fields.iter_mut().filter(|field| !field.is_shared);
        for keys in used.map(|field| &mut field.chunk.keys).filter(|keys| !keys.ends.is_empty()) {
            keys.values.reserve(records + records / 4);
            keys.ends.reserve(records + records / 4);
        }
    }

    /// The context is the record `None`.
    fn read_record(&mut self, json: &mut Jiter<'a>, record: Option<usize>) -> Result<(), Failure> {
        let columns = &self.parser.columns;
        let most_fields = if record.is_some() { 2 * self.columns.len() + 64 } else { 0 };
        self.template.clear();
        let mut start = self.position(json);
        let mut key = json.known_object()?.map(|name| columns.find(name));
        while let Some(found) = key {
            if self.template.len() < most_fields {
                json.peek()?;
                self.template.add_prefix(self.body, start..self.position(json), found);
            }
            match found {
                Some(column) => self.read_value(json, column, record)?,
                None => json.next_skip()?,
            }
            start = self.position(json);
            key = json.next_key()?.map(|name| columns.find(name));
        }
        if self.template.len() < most_fields {
            self.template.complete(start..self.position(json));
        }
        Ok(())
    }

    /// Returns false, and reads nothing, unless the instance is like the one before it.
    fn read_like_template(&mut self, json: &mut Jiter<'a>, record: usize) -> Result<bool> {
        let (body, start) = (self.body, self.position(json));
        let Some(end) = self.template.scan(body, start, &mut self.plain_values) else {
            return Ok(false);
        };
        // The instance before had these very columns, so each is at this record.
        for &PlainValue { column, ref bytes, has_fraction } in &self.plain_values {
            let text = &body[bytes.clone()];
            if let Some((field, rule)) = self.key_rules[column].filter(|_| !has_fraction)
                && let Some(key) = rule.key(Cell::Text(text))
            {
                let chunk = &mut self.request.fields[field].chunk;
                chunk.keys.push_cell(&[key]);
                (chunk.records, self.columns[column].records) = (record + 1, record + 1);
                continue;
            }
            let cells = [if has_fraction { number(text) } else { Cell::Text(text) }].into_iter();
            append(self.parser, &mut self.request, &mut self.columns, column, cells, false)?;
        }
        self.offset = end;
        *json = Jiter::new(&body[end..]).with_allow_inf_nan();
        Ok(true)
    }

    #[inline(always)]
    fn read_value(
        &mut self,
        json: &mut Jiter<'a>,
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
        Ok(append(
            self.parser,
            &mut self.request,
            &mut self.columns,
            column,
            [cell].into_iter(),
            false,
        )?)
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
        let takes_lists = self.parser.takes_lists[self.parser.columns.fields[column][0]];
        let state = &mut self.columns[column];
        let is_list = state.has_lists || takes_lists;
        let missing = state.records..records;
        state.has_empty_cells |= !is_list && !missing.is_empty();
        let cells = (!is_list).then_some(Cell::Text(b"")).into_iter();
        missing.into_iter().try_for_each(|_| {
            append(
                self.parser,
                &mut self.request,
                &mut self.columns,
                column,
                cells.clone(),
                is_list,
            )
        })
    }

    fn read_other(
        &mut self,
        json: &mut Jiter<'a>,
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
        let is_list = peek == Peek::Array;
        Ok(append(self.parser, &mut self.request, &mut self.columns, column, cells, is_list)?)
    }

    fn read_item(
        &mut self,
        json: &mut Jiter<'a>,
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
    is_list: bool,
) -> Result<()> {
    let state = &mut columns[column];
    for &field in &parser.columns.fields[column] {
        parser
            .append(field, cells.clone(), is_list, &mut request.fields[field].chunk)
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
