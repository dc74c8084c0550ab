//! One check for each parser, which takes any bytes and panics if the parser is wrong.
//! `tests/parsers.rs` gives them seeded bytes, and `fuzz/` gives them libFuzzer's.
//!
//! The first bytes choose settings and a valid input, whose result is known. The next damage that
//! input, and the rest are appended to it as they are.

mod decoding;
mod lines;
mod requests;
mod stored;
mod tables;

use std::io::Cursor;
use std::sync::{Arc, LazyLock};

use boxps::error::{Error, Result};
use boxps::indices::RecordIndices;
use boxps::input::{DataType, Input, Place, ReadOptions, Reader, Records, Slot};
use boxps::runtime::{Cancel, Pool};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub use decoding::decoding;
pub use lines::{criteo, multislot, pairs};
pub use requests::request;
pub use stored::{manifest, paddle};
pub use tables::{columns, csv};

/// Tokens that parsers treat specially, separated by bars.
const SPECIAL_TOKENS: &str = "\n|\r|\r\n|\t| |\x0c|\n\x0c\n|\0|\u{feff}|\"|\"\"|,\"| \"|,|;|:|#|qid:|-|+|.|e|0|1|\
                         .0|nan|inf|1e39|1048577|4294967296|18446744073709551616|-9223372036854775809";

/// A source of random choices that consumes the fuzzer's bytes. Once they run out, it always takes
/// the first option.
struct Dice<'a>(&'a [u8]);

impl Dice<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: usize) -> usize {
        let high = if limit > 256 { self.byte() } else { 0 };
        usize::from(u16::from_le_bytes([self.byte(), high])) % limit
    }

    fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    /// An integer of any number of digits, and often 0.
    fn integer(&mut self) -> u64 {
        xxh3_64(&[self.byte()]).checked_shr(self.below(72) as u32).unwrap_or(0)
    }

    /// A float that a few decimal digits represent exactly.
    fn float(&mut self) -> f32 {
        f32::from(self.byte().cast_signed()) / 8.0
    }

    /// An id as a file may have it, and the text that its key is the hash of.
    fn id(&mut self) -> (String, String) {
        let number = self.integer();
        let same = |text: String| (text.clone(), text);
        match self.below(4) {
            0 => same(number.to_string()),
            1 => (format!("{number}.00"), number.to_string()),
            2 => same(format!("0{number}.0")),
            _ => same(format!("é{number:x}")),
        }
    }

    /// Lines with every kind of ending and blank ones between them, and each line's expected
    /// result.
    fn lines<T>(&mut self, mut line: impl FnMut(&mut Self) -> (String, T)) -> (Vec<u8>, Vec<T>) {
        let ended = |dice: &mut Self| {
            let (text, meaning) = line(dice);
            (text + dice.pick(&["\n", "\r\n", "\n\n", "\n \t\r\n"]), meaning)
        };
        let (text, meanings): (String, _) = self.several(6, ended).into_iter().unzip();
        (text.into(), meanings)
    }

    fn damage(&mut self, mut text: Vec<u8>) -> Vec<u8> {
        let tokens: Vec<_> = SPECIAL_TOKENS.split('|').collect();
        for _ in 0..self.below(8) {
            let start = self.below(text.len() + 1);
            let end = text.len().min(start + self.pick(&[0, 0, 1, 2, 9]));
            match self.below(4) {
                0 => drop(text.splice(start..end, [self.byte()])),
                _ => drop(text.splice(start..end, self.pick(&tokens).bytes())),
            }
        }
        text
    }

    /// Damages the text, and appends all the bytes that are left.
    fn ruin(&mut self, text: Vec<u8>) -> Vec<u8> {
        [&self.damage(text)[..], std::mem::take(&mut self.0)].concat()
    }
}

/// The key rule, written again so that the crate's own is not the reference.
fn key(space: &str, text: &str) -> u64 {
    xxh3_64_with_seed(text.as_bytes(), xxh3_64(space.as_bytes()))
}

fn bits(floats: &[f32]) -> Vec<u64> {
    floats.iter().map(|value| value.to_bits().into()).collect()
}

fn widened(bytes: &[u8]) -> Vec<u64> {
    bytes.iter().map(|&byte| byte.into()).collect()
}

fn floats(name: &str) -> Slot {
    Slot { dtype: DataType::Float32, ..Slot::keys(name) }
}

/// The values of each used slot; floats as their bits.
type Record = Vec<Vec<u64>>;

fn unpack(records: &Records, number: usize) -> Record {
    let one = RecordIndices::range(number..number + 1);
    let values = |place: &Place| match place.clone() {
        Place::Keys(cell) => records.keys.cell(number, cell).to_vec(),
        Place::Ints(cell) => records.ints.cell(number, cell).to_vec(),
        Place::Floats(cell) => bits(records.floats.cell(number, cell)),
        Place::Texts(cell) => widened(records.texts.cell(number, cell)),
        Place::DenseInts(cells) => records.dense_ints.gather(one, cells),
        Place::DenseFloats(cells) => bits(&records.dense_floats.gather(one, cells)),
        Place::Unused => unreachable!(),
    };
    assert!(records.floats.values.iter().all(|value| value.is_finite()));
    assert!(records.dense_floats.values.iter().all(|value| value.is_finite()));
    records.schema.used().map(|(_, place)| values(place)).collect()
}

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    records: Vec<Record>,
    skipped: usize,
    first_bad: Option<String>,
}

impl Parsed {
    fn clean(records: Vec<Record>) -> Self {
        Self { records, ..Self::default() }
    }
}

/// How a read is split into chunks, threads and passes, which must not change its result.
#[derive(Clone, Copy)]
struct Chunking {
    chunk_bytes: usize,
    threads: usize,
    pass: usize,
}

impl Chunking {
    const NONE: Self = Self { chunk_bytes: 1 << 16, threads: 1, pass: usize::MAX };

    fn new(dice: &mut Dice<'_>) -> Self {
        let chunk_bytes = dice.pick(&[1, 2, 7, 40, 300]);
        Self { chunk_bytes, threads: dice.pick(&[1, 3]), pass: dice.pick(&[1, 3, 1000]) }
    }

    fn read(self, input: Input, options: &ReadOptions, skip_bad_lines: bool) -> Result<Parsed> {
        static POOL: LazyLock<Pool> = LazyLock::new(|| Pool::new(3).unwrap());
        let Self { chunk_bytes, threads, pass } = self;
        let options = ReadOptions { chunk_bytes, threads, skip_bad_lines, ..options.clone() };
        let mut reader = Reader::new(vec![input], options)?;
        let mut parsed = Parsed::default();
        let mut recycled = None;
        loop {
            let records = reader.read(Some(pass), recycled, &POOL, &Cancel::default())?;
            parsed.records.extend((0..records.len()).map(|number| unpack(&records, number)));
            parsed.skipped += records.skipped.count as usize;
            let first_bad = records.skipped.examples.first().map(ToString::to_string);
            parsed.first_bad = parsed.first_bad.or(first_bad);
            if records.len() < pass {
                return Ok(parsed);
            }
            recycled = Some(records);
        }
    }

    /// Reads, and checks the result against a read in one chunk, and against one that skips no bad
    /// lines.
    fn read_and_compare(self, input: impl Fn() -> Input, options: &ReadOptions) -> Parsed {
        let parsed = self.read(input(), options, true).unwrap();
        assert_eq!(parsed, Self::NONE.read(input(), options, true).unwrap());
        match self.read(input(), options, false) {
            Err(Error::Line(line)) => assert_eq!(Some(line.to_string()), parsed.first_bad),
            strict => assert_eq!(strict.unwrap(), parsed),
        }
        parsed
    }
}

fn stream(name: &str, bytes: &[u8]) -> Input {
    let bytes: Arc<[u8]> = bytes.into();
    Input::stream(name, Arc::new(move || Ok(Box::new(Cursor::new(Arc::clone(&bytes))))))
}

/// With a byte order mark, so that no text can pass for a compressed file.
fn plain(text: &[u8]) -> Input {
    stream("text", &["\u{feff}".as_bytes(), text].concat())
}
