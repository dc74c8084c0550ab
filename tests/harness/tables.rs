//! The formats with named columns: CSV, and batches as the package takes them from Arrow.

use std::sync::Arc;

use boxps::error::Error;
use boxps::input::{Array, CsvFile, Format, Input, ReadOptions, Slot, SourceBatch, SourceColumn};

use super::{Chunking, Dice, Parsed, bits, floats, key, plain, widened};

fn text_array(cells: &[impl AsRef<[u8]>]) -> Array {
    let mut offsets = vec![0];
    let mut bytes = Vec::new();
    for cell in cells {
        bytes.extend(cell.as_ref());
        offsets.push(bytes.len() as i32);
    }
    Array::Text { offsets: offsets.into(), bytes: bytes.into() }
}

/// Stands in for pyarrow: a quote counts only at a cell's start, and either CR or LF ends a row.
fn split(text: &[u8], delimiter: u8, has_quotes: bool) -> Option<SourceBatch> {
    let mut rows = Vec::new();
    let mut row = Vec::new();
    let mut cell = Vec::new();
    let mut bytes = text.iter().copied().peekable();
    let mut is_quoted = false;
    let mut is_new = true;
    while let Some(byte) = bytes.next() {
        let was_new = std::mem::take(&mut is_new);
        match byte {
            b'"' if is_quoted && bytes.next_if_eq(&b'"').is_none() => is_quoted = false,
            _ if is_quoted => cell.push(byte),
            b'"' if has_quotes && was_new => is_quoted = true,
            b'\r' | b'\n' if was_new && row.is_empty() => is_new = true,
            _ if [delimiter, b'\r', b'\n'].contains(&byte) => {
                row.push(std::mem::take(&mut cell));
                rows.extend((byte != delimiter).then(|| std::mem::take(&mut row)));
                is_new = true;
            }
            _ => cell.push(byte),
        }
    }
    let column = |at: usize| {
        let cells: Vec<_> = rows.iter().map(|row| &row[at]).collect();
        SourceColumn { array: text_array(&cells), lists: None }
    };
    let is_even = rows.iter().all(|row| row.len() == 3);
    is_even.then(|| SourceBatch::new(rows.len(), (0..3).map(column).collect()))
}

pub fn csv(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    let delimiter = dice.pick(b",\t; ");
    let has_quotes = dice.below(4) < 3;
    let file = move || {
        let split = Box::new(move |text: &[u8]| Ok(split(text, delimiter, has_quotes)));
        CsvFile {
            delimiter: vec![delimiter],
            has_quotes,
            has_empty_records: false,
            has_header: true,
            header_lines: 1,
            header_cells: 3,
            split,
        }
    };
    let slots = vec![Slot::keys("a"), Slot::dense_floats("x", 1), Slot::keys("b")];
    let mut options = ReadOptions::new(Format::Table, slots);
    options.csv = Some(Arc::new(move |_, _| Ok(file())));
    let chunking = Chunking::new(dice);
    let gap = char::from(delimiter);
    let input = |text: &[u8]| plain(&[b"header\n", text].concat());

    let cell = |dice: &mut Dice| match dice.id() {
        (_, id) if has_quotes && dice.flag() => {
            let text = format!("{id}{}x", dice.pick(&[",", "\t", "\n", "\r\n\n", "\"", "\"\n\""]));
            let pad = if gap == ' ' { "" } else { dice.pick(&["", " "]) };
            (format!("{pad}\"{}\"{pad}", text.replace('"', "\"\"")), text)
        }
        (_, id) if dice.flag() => (format!("{id}\""), format!("{id}\"")),
        id => id,
    };
    let (text, records) = dice.lines(|dice| {
        let (a, x, b) = (cell(dice), dice.float(), cell(dice));
        let record = vec![vec![key("a", &a.1)], bits(&[x]), vec![key("b", &b.1)]];
        (format!("{}{gap}{x}{gap}{}", a.0, b.0), record)
    });
    assert_eq!(chunking.read(input(&text), &options, false).unwrap(), Parsed::clean(records));

    let mut text = [&dice.ruin(text)[..], b"\n"].concat();
    let parsed = chunking.read_and_compare(|| input(&text), &options);
    let (rows, len, lines) = file().find_rows(&mut text, true, usize::MAX);
    let newlines = |text: &[u8]| text.iter().filter(|&&byte| byte == b'\n').count() as u32;
    assert_eq!((len, lines), (text.len(), newlines(&text)));
    assert_eq!(parsed.records.len() + parsed.skipped, rows.len());
    let is_filler = |byte: &u8| byte.is_ascii_whitespace() || [delimiter, b'"'].contains(byte);
    let mut end = 0;
    for row in rows {
        assert!(text[end..row.span().start].iter().all(is_filler), "a row is lost");
        assert_eq!(row.line, newlines(&text[..row.span().start]));
        end = row.span().end;
    }
    assert!(text[end..].iter().all(is_filler), "the last row is lost");
}

/// The same numbers in any of the types that a column can have.
fn array(dice: &mut Dice, numbers: &[i64]) -> Array {
    match dice.below(4) {
        3 => {
            let backwards: Vec<_> = numbers.iter().rev().copied().collect();
            let indices: Vec<_> = (0..numbers.len() as u32).rev().collect();
            Array::dictionary(array(dice, &backwards), indices.into())
        }
        0 => text_array(&numbers.iter().map(|number| format!(" {number}.0")).collect::<Vec<_>>()),
        1 => {
            let bits =
                numbers.iter().map(|number| number.cast_unsigned()).collect::<Vec<_>>().into();
            Array::Integers { bits, is_signed: true, is_null: Vec::new().into() }
        }
        _ => {
            let values = numbers.iter().map(|&number| number as f64).collect::<Vec<_>>().into();
            Array::Floats { values, exact_below: 2f64.powi(53) }
        }
    }
}

/// Cells of any value, and now and then offsets that do not fit them.
fn arbitrary_column(dice: &mut Dice, rows: usize) -> SourceColumn {
    let mut lists = None;
    let mut len = rows;
    if dice.below(4) == 3 {
        let ends =
            (0..rows).scan(0, |end, _| Some(*end + dice.below(3) as i64).inspect(|at| *end = *at));
        len =
            *lists.insert([0].into_iter().chain(ends).collect::<Vec<_>>()).last().unwrap() as usize;
    }
    let flaw = dice.below(64);
    len += usize::from(flaw == 1);
    len -= usize::from(flaw == 2 && len > 0);
    let odd = [0.0, 1.0, -1.0, 0.5, 1e7, 1e19, 1e300, f64::NAN, f64::INFINITY];
    let mut array = match dice.below(3) {
        0 => text_array(&(0..len).map(|_| arbitrary_text(dice)).collect::<Vec<_>>()),
        1 => Array::Integers {
            bits: (0..len).map(|_| dice.integer()).collect::<Vec<_>>().into(),
            is_signed: dice.flag(),
            is_null: dice.several(len, Dice::flag).into(),
        },
        _ => Array::Floats {
            values: (0..len).map(|_| dice.pick(&odd)).collect::<Vec<_>>().into(),
            exact_below: dice.pick(&[2f64.powi(24), 2f64.powi(53)]),
        },
    };
    fn spoil<T: From<i32>>(dice: &mut Dice, offsets: &mut Vec<T>) {
        let at = dice.below(offsets.len());
        offsets[at] = dice.pick(&[-1, 0, 1, 5, 99, i32::MAX, i32::MIN]).into();
        offsets.truncate(dice.pick(&[usize::MAX, usize::MAX, at]));
    }
    match (flaw, &mut array, &mut lists) {
        (3..=6, Array::Text { offsets, .. }, _) => {
            let mut spoiled = offsets.to_vec();
            spoil(dice, &mut spoiled);
            *offsets = spoiled.into();
        }
        (7..=10, _, Some(lists)) => spoil(dice, lists),
        _ => {}
    }
    if dice.below(4) == 3 {
        let indices: Vec<_> = (0..len).map(|_| dice.pick(&[0, 1, 2, 7, u32::MAX])).collect();
        array = Array::dictionary(array, indices.into());
    }
    SourceColumn { array, lists }
}

fn arbitrary_text(dice: &mut Dice) -> Vec<u8> {
    let text = dice.pick(&["1", "0", "", "true", "1,5", "-7", "3;;4"]).into();
    if dice.below(4) == 3 { dice.damage(text) } else { text }
}

fn batch(batch: SourceBatch) -> Input {
    let mut batch = Some(batch);
    Input::batches(
        "table",
        Box::new(move || Ok(Some((batch.take().unwrap(), boxps::input::BatchEnd::File)))),
    )
}

pub fn columns(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    let slots = vec![
        Slot::dense_floats("label", 1),
        Slot::dense_floats("weight", 1),
        Slot::keys("id"),
        Slot { bucketed: true, ..Slot::keys("count") },
        Slot { hashed: false, separator: Some(";".into()), ..Slot::keys("raw") },
        Slot { weight: Some("weights".into()), ..Slot::keys("list") },
        floats("weights"),
    ];
    let mut options = ReadOptions::new(Format::Table, slots);
    options.cells.labels = vec!["label".into()];
    options.schema.record_weight = Some("weight".into());
    options.schema.prefix.logkey = dice.flag();
    let chunking = Chunking::new(dice);
    let has_views = options.schema.prefix.logkey;

    let rows = dice.several(4, |dice| (dice.integer() >> 24) as i64 - 5);
    let small = |limit: i64| rows.iter().map(|row| row.rem_euclid(limit)).collect::<Vec<_>>();
    let flat = |array| SourceColumn { array, lists: None };
    let mut columns = Vec::new();
    if has_views {
        let ids: Vec<_> = rows.iter().map(i64::to_string).collect();
        columns
            .extend([text_array(&ids), array(dice, &small(300)), array(dice, &small(7))].map(flat));
    }
    columns.extend([&small(2), &small(9), &rows, &rows, &rows].map(|all| flat(array(dice, all))));
    // Pairs, after a value that no list has, as in a slice of an Arrow array.
    let pairs: Vec<_> = [9].into_iter().chain(rows.iter().flat_map(|&row| [row, 3])).collect();
    let lists = Some((0..=rows.len() as i64).map(|row| 1 + 2 * row).collect::<Vec<_>>());
    columns.extend(
        [(); 2].map(|()| SourceColumn { array: array(dice, &pairs), lists: lists.clone() }),
    );
    let record = |&row: &i64| {
        let text = row.to_string();
        let [cmatch, rank] = [300, 7].map(|n| row.rem_euclid(n) as u64);
        let view = [key("", &text), cmatch, rank, cmatch << 32 | rank].map(|value| vec![value]);
        let view = [widened(text.as_bytes())].into_iter().chain(view).filter(|_| has_views);
        let bucket = if row > 2 { format!("log2:{}", row.ilog2()) } else { text.clone() };
        let [label, weight] = [2, 9].map(|limit| bits(&[row.rem_euclid(limit) as f32]));
        let singles = [key("id", &text), key("count", &bucket), row as u64].map(|key| vec![key]);
        let list = [vec![key("list", &text), key("list", "3")], bits(&[row as f32, 3.0])];
        view.chain([label, weight]).chain(singles).chain(list).collect()
    };
    let parsed = chunking.read(batch(SourceBatch::new(rows.len(), columns)), &options, false);
    assert_eq!(parsed.unwrap(), Parsed::clean(rows.iter().map(record).collect()));

    // Few slots, or hardly any row would be good in all of them.
    let first = dice.below(6);
    options.slots = options.slots.drain(first..).take(if first == 5 { 2 } else { 1 }).collect();
    options.cells.decimal_comma = dice.flag();
    let width = options.slots.len() + 3 * usize::from(has_views);
    let rows = dice.below(6);
    let width = if dice.byte() == 255 { dice.below(7) } else { width };
    let input = || {
        let dice = &mut Dice(dice.0);
        batch(SourceBatch::new(rows, (0..width).map(|_| arbitrary_column(dice, rows)).collect()))
    };
    if !matches!(chunking.read(input(), &options, true), Err(Error::Argument(_))) {
        let parsed = chunking.read_and_compare(input, &options);
        assert_eq!(parsed.records.len() + parsed.skipped, rows);
    }
}
