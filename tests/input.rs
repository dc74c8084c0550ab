//! The MultiSlot reader against a naive one, however the text is cut into files, chunks and passes,
//! and among ranks.

#[path = "support/threads.rs"]
mod threads;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use boxps::distributed::{Op, Ranks};
use boxps::error::{Error, Result};
use boxps::indices::RecordIndices;
use boxps::input::{
    Bookmark, CsvFile, DataType, Format, Input, ReadOptions, Reader, Records, Slot,
};
use boxps::runtime::{Cancel, Pool};
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

/// The values of each used slot; floats as their bits.
type Record = Vec<Vec<u64>>;

fn slots() -> Vec<Slot> {
    vec![
        Slot { dense: Some(1), ..Slot::keys("label") },
        Slot::keys("a"),
        Slot::keys("b"),
        Slot { used: false, ..Slot::keys("unused") },
        Slot { dtype: DataType::Float32, ..Slot::keys("weights") },
        Slot::dense_floats("dense", 2),
        Slot::keys("c"),
    ]
}

fn parse_naively(line: &str) -> Option<Record> {
    let mut tokens = line.split([' ', '\t', '\r']).filter(|token| !token.is_empty());
    let mut record = Vec::new();
    for slot in slots() {
        let count: usize = tokens.next()?.parse().ok()?;
        let mut values = Vec::new();
        for _ in 0..count {
            let token = tokens.next()?;
            let (bits, is_padding) = match slot.dtype {
                _ if !slot.used => continue,
                DataType::Uint64 => {
                    let range = i128::from(i64::MIN)..=i128::from(u64::MAX);
                    let value = token.parse::<i128>().ok().filter(|value| range.contains(value))?;
                    (value as u64, value == 0)
                }
                _ => {
                    let value = token.parse::<f32>().ok().filter(|value| value.is_finite())?;
                    (value.to_bits().into(), value.abs() <= 1e-6)
                }
            };
            if slot.dense.is_some() || !is_padding {
                values.push(bits);
            }
        }
        if slot.dense.is_some_and(|wanted| wanted != count) {
            return None;
        }
        record.extend(slot.used.then_some(values));
    }
    tokens.next().is_none().then_some(record)
}

fn unpack(records: &Records) -> Vec<Record> {
    let bits = |floats: Vec<f32>| floats.iter().map(|value| value.to_bits().into()).collect();
    let record = |number: usize| {
        let one = RecordIndices::range(number..number + 1);
        vec![
            records.dense_ints.gather(one, 0..1),
            records.keys.gather(one, 0..1),
            records.keys.gather(one, 1..2),
            bits(records.floats.gather(one, 0..1)),
            bits(records.dense_floats.gather(one, 0..2)),
            records.keys.gather(one, 2..3),
        ]
    };
    (0..records.len()).map(record).collect()
}

fn integer() -> BoxedStrategy<String> {
    prop_oneof![
        300 => (any::<u64>(), 0..64u32).prop_map(|(bits, shift)| (bits >> shift).to_string()),
        100 => any::<u64>().prop_map(|value| value.to_string()),
        20 => any::<i64>().prop_map(|value| format!("{value:+}")),
        20 => "0{1,26}[0-9]{0,3}",
        3 => "1844674407370955161[4-7]|[0-9]{20,25}|-922337203685477580[89]",
        2 => "[0-9]{0,20}[-+.:/xé][0-9]{0,3}",
    ]
    .boxed()
}

fn float() -> BoxedStrategy<String> {
    prop_oneof![
        200 => "-?[0-9]{1,9}(\\.[0-9]{0,9})?",
        50 => "[-+]?[0-9]?\\.[0-9]{1,5}([eE][-+]?[0-9])?",
        50 => any::<f32>().prop_map(|value| format!("{value:e}")),
        2 => "nan|inf|1e39|-|\\.|1e|1,5|1\\.2\\.3|--1",
    ]
    .boxed()
}

fn line(most_keys: usize) -> impl Strategy<Value = String> {
    let keys = || vec(integer(), usize::from(most_keys == 1)..=most_keys);
    let fields = (
        vec(integer(), 1),
        keys(),
        keys(),
        vec("[a-z]{1,3}", 0..3),
        vec(float(), 0..3),
        vec(float(), 2),
        keys(),
    );
    let gap = select(vec![" ", " ", " ", "\t", "  ", " \t "]);
    let damage = prop_oneof![40 => Just(None), 1 => (0..30usize, 0..3u8).prop_map(Some)];
    let record =
        (fields, gap, " ?", " ?\r?", damage).prop_map(|(fields, gap, before, after, damage)| {
            let mut tokens = Vec::new();
            for values in <[Vec<String>; 7]>::from(fields) {
                tokens.push(values.len().to_string());
                tokens.extend(values);
            }
            match damage.map(|(at, kind)| (at % tokens.len(), kind)) {
                Some((at, 0)) => drop(tokens.remove(at)),
                Some((at, 1)) => tokens.insert(at, "2".into()),
                Some((at, _)) => tokens.truncate(at),
                None => {}
            }
            format!("{before}{}{after}", tokens.join(gap))
        });
    prop_oneof![15 => record, 1 => "[ \t]{0,2}\r?"]
}

fn file() -> impl Strategy<Value = String> {
    let lines = prop_oneof![vec(line(1), 0..30), vec(line(12), 0..30)];
    ("\u{feff}?", lines, "\n?").prop_map(|(mark, lines, end)| mark + &lines.join("\n") + &end)
}

fn write(folder: &TempDir, files: &[impl AsRef<[u8]>]) -> Vec<PathBuf> {
    let paths: Vec<_> = (0..files.len()).map(|n| folder.path().join(n.to_string())).collect();
    paths.iter().zip(files).for_each(|(path, text)| std::fs::write(path, text).unwrap());
    paths
}

fn read_all(paths: Vec<PathBuf>, options: ReadOptions) -> Result<Records> {
    Reader::new(paths.iter().map(Input::local).collect(), options)?.read(
        None,
        None,
        &Pool::new(2)?,
        &Cancel::default(),
    )
}

/// A pass's records and how many lines it has skipped, or the error that has ended the passes.
type Outcome = std::result::Result<(Vec<Record>, u64), String>;

/// Reads every pass. Also returns the bookmark after the first.
fn passes(
    paths: &[PathBuf],
    options: ReadOptions,
    limit: usize,
) -> (Vec<Outcome>, Option<Bookmark>) {
    let ranks = options.ranks.clone();
    let pool = Pool::new(2).unwrap();
    let mut reader = Reader::new(paths.iter().map(Input::local).collect(), options).unwrap();
    let mut passes = Vec::new();
    let mut bookmark = None;
    loop {
        let read = || {
            let records = reader.read(Some(limit), None, &pool, &Cancel::default())?;
            bookmark.get_or_insert(records.end);
            let parts = ranks.all_gather(Op::SEND_RECORDS, unpack(&records))?;
            let round_robin = (0..).map_while(|n| parts[n % parts.len()].get(n / parts.len()));
            let all: Vec<_> = round_robin.cloned().collect();
            assert_eq!(all.len(), parts.concat().len());
            Ok((all, records.skipped.count))
        };
        passes.push(ranks.all_or_error(Op::LOAD, read).map_err(|error| error.to_string()));
        if !matches!(passes.last(), Some(Ok((records, _))) if !records.is_empty()) {
            return (passes, bookmark);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn agrees_with_a_naive_parser(
        files in vec(file(), 0..4),
        chunk_bytes in select(vec![1, 7, 100, 1000, 1 << 18]),
        limit in select(vec![1, 2, 7, 1000]),
        threads in 1..5usize,
        skip_bad_lines: bool,
    ) {
        let folder = TempDir::new()?;
        let paths = write(&folder, &files);
        let mut lines = paths.iter().zip(&files).flat_map(|(path, text)| {
            let lines = text.trim_start_matches('\u{feff}').split('\n').zip(1u64..);
            let lines = lines.filter(|(line, _)| !line.trim().is_empty());
            lines.map(move |(line, number)| parse_naively(line).ok_or((path.clone(), number)))
        });
        let defaults = ReadOptions::new(Format::MultiSlot, slots());
        let options = ReadOptions { chunk_bytes, skip_bad_lines, ..defaults };
        let inputs = paths.iter().map(Input::local).collect();
        let mut reader = Reader::new(inputs, options)?;
        let pool = Pool::new(threads)?;
        loop {
            let mut good = Vec::new();
            let mut bad = Vec::new();
            while good.len() < limit && let Some(line) = lines.next() {
                line.map_or_else(|place| bad.push(place), |record| good.push(record));
            }
            match reader.read(Some(limit), None, &pool, &Cancel::default()) {
                Err(Error::Line(line)) if !skip_bad_lines => {
                    prop_assert!(!line.cause.is_empty() && line.slot.is_some());
                    prop_assert_eq!(Some(&(line.path, line.line)), bad.first());
                    break;
                }
                outcome => {
                    let records = outcome?;
                    prop_assert_eq!(&unpack(&records), &good);
                    prop_assert_eq!(records.skipped.count, bad.len() as u64);
                    for example in &records.skipped.examples {
                        prop_assert!(bad.contains(&(example.path.clone(), example.line)));
                    }
                }
            }
            if good.is_empty() {
                break;
            }
        }
    }

    #[test]
    fn ranks_read_the_passes_of_one_process_and_either_resumes_the_other(
        files in vec(file(), 0..4),
        chunk_bytes in select(vec![1, 100, 300, 1000, 1 << 18]),
        limit in select(vec![2, 7, 20, 1000]),
        count in 2..5usize,
        skip_bad_lines: bool,
    ) {
        let folder = TempDir::new()?;
        let paths = write(&folder, &files);
        let defaults = ReadOptions::new(Format::MultiSlot, slots());
        let options = ReadOptions { chunk_bytes, skip_bad_lines, ..defaults };
        let from = |start, ranks| {
            passes(&paths, ReadOptions { start: Some(start), ranks, ..options.clone() }, limit)
        };
        let (expected, own_mark) = from(Bookmark::default(), Ranks::default());
        for (read, mark) in threads::on_ranks(count, |ranks| from(Bookmark::default(), ranks)) {
            prop_assert_eq!(&read, &expected);
            if let (Some(mark), 2..) = (mark, expected.len()) {
                prop_assert_eq!(&from(mark, Ranks::default()).0, &expected[1..]);
            }
        }
        if let (Some(mark), 2..) = (own_mark, expected.len()) {
            prop_assert_eq!(&threads::on_ranks(count, |ranks| from(mark, ranks))[0].0, &expected[1..]);
        }
    }

    #[test]
    fn every_line_of_noise_is_a_record_or_is_counted(
        text in vec(prop_oneof![9 => select(b"0011 \t\t\n\r-.e9".to_vec()), 1 => any::<u8>()], 0..600),
        format in select(vec![Format::MultiSlot, Format::Criteo]),
    ) {
        let slots = match format {
            Format::MultiSlot => vec![Slot::keys("a"), Slot::dense_floats("b", 1)],
            _ => Vec::new(),
        };
        let folder = TempDir::new()?;
        let defaults = ReadOptions::new(format, slots);
        let options = ReadOptions { skip_bad_lines: true, chunk_bytes: 50, ..defaults };
        let records = read_all(write(&folder, &[&text]), options)?;
        let end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
        let lines = text.split(|&byte| byte == end);
        let filled = lines.filter(|line| line.iter().any(|byte| !byte.is_ascii_whitespace()));
        prop_assert_eq!(records.len() + records.skipped.count as usize, filled.count());
    }
}

#[test]
fn a_line_over_the_limit_is_refused_or_skipped_and_later_lines_keep_their_numbers() {
    let folder = TempDir::new().unwrap();
    let text = [b"1 5\n", &*vec![b'7'; 65 << 20], b"\n1 6\nbad\n"].concat();
    let paths = write(&folder, &[text]);
    let options = ReadOptions::new(Format::MultiSlot, vec![Slot::keys("a")]);
    let Err(Error::Line(line)) = read_all(paths.clone(), options.clone()) else { panic!() };
    assert_eq!((line.line, line.cause.contains("64 MiB")), (2, true));

    let records = read_all(paths, ReadOptions { skip_bad_lines: true, ..options }).unwrap();
    assert_eq!(*records.keys.values, [5, 6]);
    assert!(records.skipped.examples.iter().map(|line| line.line).eq([2, 4]));
}

#[test]
fn a_line_with_only_a_form_feed_is_blank_wherever_the_chunks_end() {
    let folder = TempDir::new().unwrap();
    let paths = write(&folder, &["\x0c\n1 5\n\x0c\n"]);
    for chunk_bytes in [1, 100] {
        let defaults = ReadOptions::new(Format::MultiSlot, vec![Slot::keys("a")]);
        let records = read_all(paths.clone(), ReadOptions { chunk_bytes, ..defaults }).unwrap();
        assert_eq!(*records.keys.values, [5]);
    }
}

#[test]
fn csv_lines_that_each_close_a_quote_and_open_another_take_linear_time() {
    let split = Box::new(|_: &[u8]| unreachable!());
    let file = CsvFile {
        delimiter: vec![b','],
        has_quotes: true,
        has_empty_records: false,
        has_header: false,
        header_lines: 0,
        header_cells: 2,
        split,
    };
    for (end, is_last) in [("", true), ("\"x\n", false)] {
        let mut text = ("5\",\"x\n".repeat(50_000) + end).into_bytes();
        let start = Instant::now();
        let (rows, ..) = file.find_rows(&mut text, is_last, usize::MAX);
        assert_eq!(rows.iter().filter(|row| row.error.is_some()).count(), 50_000);
        assert!(start.elapsed() < Duration::from_secs(5), "it should take milliseconds");
    }
}

/// Reads records of one slot from a named pipe, while `write` has its other end.
fn read_pipe(cancel: &Cancel, write: impl FnOnce(File) + Send) -> Result<Records> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let options = ReadOptions::new(Format::MultiSlot, vec![Slot::keys("a")]);
    let mut reader = Reader::new(vec![Input::local(&path)], options)?;
    let pool = Pool::new(1)?;
    thread::scope(|scope| {
        scope.spawn(|| write(File::create(&path).unwrap()));
        reader.read(None, None, &pool, cancel)
    })
}

#[test]
fn a_cancel_within_a_compressed_file_is_not_taken_for_damage() {
    let cancel = &Cancel::default();
    let outcome = read_pipe(cancel, |pipe| {
        let mut packed = GzEncoder::new(pipe, Compression::none());
        // More than a pipe holds, so the reader is well inside the file when this returns.
        packed.write_all(&b"1 5\n".repeat(50_000)).and_then(|()| packed.flush()).unwrap();
        cancel.cancel();
    });
    assert!(matches!(outcome, Err(Error::Cancelled)), "{:?}", outcome.err());
}

#[test]
fn a_named_pipe_ends_when_its_writer_goes_and_not_when_it_pauses() {
    let write = |mut pipe: File| {
        for text in ["", "1 5\n1 ", "6\n"] {
            pipe.write_all(text.as_bytes()).unwrap();
            thread::sleep(Duration::from_millis(70));
        }
    };
    assert_eq!(*read_pipe(&Cancel::default(), write).unwrap().keys.values, [5, 6]);
}
