//! The formats whose lines are tokens with colons: PaddleRec's two, libsvm and libffm.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::iter::repeat;
use std::sync::Arc;

use super::cells::{Cell, CellOptions, SlotWriter, too_many_values};
use super::line_parser::{LineParser, first_line, quoted};
use crate::error::{Result, require};
use crate::input::io::lines::MAX_LINE_BYTES;
use crate::input::records::chunk::{Chunk, MAX_VALUES, ParseError};
use crate::input::{DataType, Prefix, Schema};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    SlotValue,
    FeasignSlot,
    /// A label, and then `index:value`.
    Libsvm,
    /// A label, and then `field:index:value`.
    Libffm,
}

/// The slot names of the leading label in libsvm and libffm, and of libsvm's only field.
const LABEL: &[u8] = b"label";
const FEATURES: &[u8] = b"features";

/// A slot's name in the file, a value, and that value's weight.
type Token<'a> = (&'a [u8], &'a [u8], Option<&'a [u8]>);

/// The indices that one field of libsvm or libffm has in some lines.
#[derive(Default)]
pub struct FieldIndices {
    pub indices: BTreeSet<String>,
    /// Whether a value's place in its line does not tell its index: some line has several, and the
    /// lines differ.
    pub is_ragged: bool,
}

impl Notation {
    /// The indices of each of `fields`, which are in lowercase.
    pub fn indices_in(self, text: &[u8], fields: &[String]) -> Vec<FieldIndices> {
        let numbers: HashMap<_, _> =
            fields.iter().enumerate().map(|(at, name)| (name.as_bytes(), at)).collect();
        let mut layouts = vec![BTreeSet::new(); fields.len()];
        for line in text.split(|&byte| byte == b'\n') {
            let mut own = BTreeMap::<usize, Vec<&[u8]>>::new();
            for (field, index, _) in self.tokens(line).flatten() {
                if let Some(&number) = numbers.get(&*field.to_ascii_lowercase()) {
                    own.entry(number).or_default().push(index);
                }
            }
            for (number, indices) in own {
                layouts[number].insert(indices);
            }
        }
        let summary = |layouts: BTreeSet<Vec<&[u8]>>| {
            let indices: BTreeSet<_> = layouts.iter().flatten().collect();
            FieldIndices {
                indices: indices.iter().map(|it| String::from_utf8_lossy(it).into()).collect(),
                is_ragged: layouts.len() > 1 && layouts.iter().any(|indices| indices.len() > 1),
            }
        };
        layouts.into_iter().map(summary).collect()
    }

    /// The field, the index and the median size of the values other than 0, for each index that has
    /// `least` of those. The most frequent come first.
    pub fn median_sizes(self, text: &[u8], least: usize) -> Vec<(String, String, f32)> {
        let mut sizes = HashMap::<_, Vec<f32>>::new();
        let tokens = text.split(|&byte| byte == b'\n').flat_map(|line| self.tokens(line).flatten());
        for (field, index, value) in tokens {
            let size = value.and_then(|text| Cell::Text(text).number(false).ok()).map(f32::abs);
            if let Some(size) = size.filter(|size| size.is_normal()) {
                sizes.entry((field, index)).or_default().push(size);
            }
        }
        let mut frequent: Vec<_> =
            sizes.into_iter().filter(|(_, all)| all.len() >= least).collect();
        frequent.sort_unstable_by_key(|(name, all)| (Reverse(all.len()), *name));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let median = |((field, index), mut all): (_, Vec<f32>)| {
            let middle = all.len() / 2;
            (text(field), text(index), *all.select_nth_unstable_by(middle, f32::total_cmp).1)
        };
        frequent.into_iter().map(median).collect()
    }

    fn has_comments(self) -> bool {
        matches!(self, Self::Libsvm | Self::Libffm)
    }

    /// Each slot in these lines, and how many values it has on the first line where it occurs.
    /// Stops once there are more than `max_slots`.
    pub fn slots_in(self, text: &[u8], max_slots: usize) -> BTreeMap<String, usize> {
        let mut slots = BTreeMap::new();
        let lines = text.split(|&byte| byte == b'\n').enumerate();
        // A line that will be refused must not add a slot.
        let valid = lines.filter(|(_, line)| self.tokens(line).all(|token| token.is_ok()));
        let tokens =
            valid.flat_map(|(number, line)| self.tokens(line).flatten().zip(repeat(number)));
        for ((slot, ..), number) in tokens {
            let (first, count) = slots.entry(slot).or_insert((number, 0));
            *count += usize::from(*first == number);
            if slots.len() > max_slots {
                break;
            }
        }
        let named = |(slot, (_, count))| (String::from_utf8_lossy(slot).into(), count);
        slots.into_iter().map(named).collect()
    }

    /// The line's tokens. An `Err` carries a malformed token.
    fn tokens(self, line: &[u8]) -> impl Iterator<Item = Result<Token<'_>, &[u8]>> {
        let end = memchr::memchr(b'#', line).filter(|_| self.has_comments()).unwrap_or(line.len());
        // A carriage return inside a line may hide a second record, so it separates nothing.
        let words = line[..end].trim_ascii().split(|byte| matches!(byte, b' ' | b'\t'));
        let words = words.filter(|word| !word.is_empty()).enumerate();
        let words =
            words.filter(move |(_, word)| !(self.has_comments() && word.starts_with(b"qid:")));
        words.map(move |(number, word)| {
            let token = match (self, split_at_colon(word)) {
                _ if word.contains(&b'\r') => None,
                (Self::Libsvm | Self::Libffm, None) if number == 0 => Some((LABEL, word, None)),
                (_, None) => None,
                (Self::SlotValue, Some((slot, value))) => Some((slot, value, None)),
                (Self::FeasignSlot, Some((value, slot))) => Some((slot, value, None)),
                (Self::Libsvm, Some((index, value))) => Some((FEATURES, index, Some(value))),
                (Self::Libffm, Some((field, rest))) => {
                    split_at_colon(rest).map(|(index, value)| (field, index, Some(value)))
                }
            };
            let is_complete = |(slot, value, weight): &Token<'_>| {
                let may_be_empty = self == Self::SlotValue;
                !slot.is_empty() && (may_be_empty || !value.is_empty()) && *weight != Some(b"")
            };
            token.filter(is_complete).ok_or(word)
        })
    }

    fn shape(self) -> &'static str {
        match self {
            Self::SlotValue => "slot:value",
            Self::FeasignSlot => "feasign:slot",
            Self::Libsvm => "index:value",
            Self::Libffm => "field:index:value",
        }
    }
}

fn split_at_colon(word: &[u8]) -> Option<(&[u8], &[u8])> {
    word.iter().position(|&byte| byte == b':').map(|colon| (&word[..colon], &word[colon + 1..]))
}

/// Indices into the writers: the one that takes a token's value or index, and the one that takes
/// the number after an index.
#[derive(Clone, Copy)]
struct Target(Option<usize>, Option<usize>);

pub struct Pairs {
    notation: Notation,
    schema: Arc<Schema>,
    writers: Vec<SlotWriter>,
    /// Each slot's lowercased name and target, in declared order; and each name's index in that
    /// list.
    targets: Vec<(Vec<u8>, Target)>,
    positions: HashMap<Vec<u8>, usize>,
    /// Whether an undeclared slot is an error. Otherwise it is ignored.
    is_strict: bool,
    /// Whether some slot is named after one index: `INDEX` in libsvm, `FIELD:INDEX` in libffm.
    has_index_slots: bool,
    drop_padding: bool,
}

impl Pairs {
    pub fn new(
        notation: Notation,
        schema: &Arc<Schema>,
        options: &CellOptions,
        drop_padding: bool,
        is_strict: bool,
    ) -> Result<Self> {
        require!(
            schema.prefix() == Prefix::default(),
            "this format has no ins_id, content or logkey"
        );
        let padding = (notation == Notation::FeasignSlot).then_some(drop_padding);
        let writers = SlotWriter::all(schema, options, padding)?;
        let by_slot: HashMap<_, _> =
            writers.iter().enumerate().map(|(at, writer)| (writer.slot, at)).collect();
        let mut targets = Vec::new();
        let mut positions = HashMap::new();
        let mut has_index_slots = false;
        for (number, slot) in schema.slots().iter().enumerate() {
            let pair = schema.weighted().iter().find(|pair| pair.slot == number);
            let weights =
                pair.filter(|_| notation.has_comments()).map(|pair| by_slot[&pair.weight_slot]);
            let name = slot.column.as_ref().unwrap_or(&slot.name).trim_ascii().to_ascii_lowercase();
            let is_new = positions.insert(name.clone().into_bytes(), targets.len()).is_none();
            require!(is_new, "two slots are read from '{name}'");
            let own = by_slot.get(&number).copied();
            let takes_values =
                options.reads_values && slot.dtype == DataType::Float32 && name.as_bytes() != LABEL;
            let target = if takes_values { Target(None, own) } else { Target(own, weights) };
            has_index_slots |= match notation {
                Notation::Libsvm => {
                    ![LABEL, FEATURES].contains(&name.as_bytes()) && !name.ends_with("_weight")
                }
                _ => name.contains(':'),
            };
            targets.push((name.into_bytes(), target));
        }
        has_index_slots &= options.reads_values;
        let schema = Arc::clone(schema);
        let drop_padding = padding == Some(true);
        Ok(Self {
            notation,
            schema,
            writers,
            targets,
            positions,
            is_strict,
            has_index_slots,
            drop_padding,
        })
    }

    /// Finds a slot by name. Nearly every token has the previous token's slot, or the next one.
    #[inline]
    fn position(&self, name: &[u8], last: usize) -> Option<usize> {
        let is_at = |at: &usize| self.targets.get(*at).is_some_and(|(known, _)| known == name);
        (last..last + 2).find(is_at).or_else(|| {
            let position = self.positions.get(name);
            position.or_else(|| self.positions.get(&name.to_ascii_lowercase())).copied()
        })
    }

    /// Finds the slot that is named after this token's index. Its parts are slices of `line`.
    fn index_position(
        &self,
        line: &[u8],
        (field, index, weight): Token<'_>,
        last: usize,
    ) -> Option<usize> {
        weight.filter(|_| self.has_index_slots)?;
        let offset = |part: &[u8]| part.as_ptr().addr() - line.as_ptr().addr();
        let start = offset(if self.notation == Notation::Libsvm { index } else { field });
        self.position(&line[start..offset(index) + index.len()], last)
    }

    /// Refuses a line that is over the limit before all of its cells have been collected.
    #[cold]
    fn check_counts(&self, cells: &[[u32; 3]]) -> Result<(), Box<ParseError>> {
        let mut counts = vec![0; self.writers.len()];
        cells.iter().for_each(|cell| counts[cell[0] as usize] += 1);
        let over = self.writers.iter().zip(counts).find(|&(_, count)| count > MAX_VALUES);
        over.map_or(Ok(()), |(writer, _)| Err(ParseError::new(writer.slot, too_many_values())))
    }

    fn add(
        &self,
        line: &[u8],
        cells: &mut Vec<[u32; 3]>,
        chunk: &mut Chunk,
    ) -> Result<(), Box<ParseError>> {
        let mut last = 0;
        let mut next_count = MAX_VALUES;
        for token in self.notation.tokens(line) {
            let (name, value, weight) = token.map_err(|word| {
                ParseError::new(
                    None,
                    format!("{} is not of the form {}", quoted(word), self.notation.shape()),
                )
            })?;
            let of_index = self.index_position(line, (name, value, weight), last);
            let Some(position) = of_index.or_else(|| self.position(name, last)) else {
                if self.is_strict {
                    return Err(ParseError::new(
                        None,
                        format!(
                            "the slot {} was not among the first records; name all slots with \
                         --categories, or this one with --ignore",
                            quoted(name)
                        ),
                    ));
                }
                continue;
            };
            last = position;
            let Target(values, weights) = self.targets[position].1;
            for (writer, text) in
                [values.zip(Some(value)), weights.zip(weight)].into_iter().flatten()
            {
                let start = text.as_ptr().addr() - line.as_ptr().addr();
                cells.push([writer, start, start + text.len()].map(|number| number as u32));
            }
            if cells.len() > next_count {
                self.check_counts(cells)?;
                next_count += MAX_VALUES;
            }
        }
        cells.sort_unstable();
        let mut rest = &cells[..];
        for (number, writer) in self.writers.iter().enumerate() {
            let (own, later) =
                rest.split_at(rest.iter().take_while(|cell| cell[0] as usize == number).count());
            let texts =
                own.iter().map(|&[_, start, end]| Cell::Text(&line[start as usize..end as usize]));
            writer.write(texts, chunk).map_err(|cause| ParseError::new(writer.slot, cause))?;
            rest = later;
        }
        chunk.check_all_weights(&self.schema, self.drop_padding)
    }
}

const _: () =
    assert!(MAX_LINE_BYTES < u32::MAX as usize / 2, "a cell's place in its line is a u32");

impl LineParser for Pairs {
    fn parse_line(
        &self,
        text: &[u8],
        start: usize,
        chunk: &mut Chunk,
    ) -> Result<usize, Box<ParseError>> {
        let line = first_line(&text[start..]);
        let mut cells = std::mem::take(&mut chunk.scratch);
        cells.clear();
        let outcome = self.add(line, &mut cells, chunk);
        chunk.scratch = cells;
        outcome.map(|()| start + line.len() + 1)
    }

    fn has_comments(&self) -> bool {
        self.notation.has_comments()
    }
}
