//! Compression and encodings, between a file and its parser.

use std::io::Write;

use boxps::error::Error;
use boxps::input::{Format, ReadOptions, Slot};
use boxps::runtime::Cancel;
use encoding_rs::{UTF_16LE, WINDOWS_1252};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::{Chunking, Dice, Parsed, stream, widened};

pub(super) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    let mut compressor = zstd::bulk::Compressor::new(1).unwrap();
    compressor.include_checksum(true).and_then(|()| compressor.compress(bytes)).unwrap()
}

pub fn decoding(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    let mut options = ReadOptions::new(Format::MultiSlot, vec![Slot::keys("a")]);
    let encoding = dice.pick(&[None, Some(UTF_16LE), Some(WINDOWS_1252)]);
    options.schema.prefix.ins_id = true;
    options.decoding.encoding = encoding;
    let chunking = Chunking::new(dice);
    let is_zstd = dice.flag();
    let (name, compress) =
        if is_zstd { ("a.zst", zstd as fn(&_) -> _) } else { ("a.gz", gzip as _) };
    let (text, records) = dice.lines(|dice| {
        let id = dice.id().0;
        let key = dice.integer() | 1;
        (format!("1 {id} 1 {key}"), vec![widened(id.as_bytes()), vec![key]])
    });
    let text = String::from_utf8(text).unwrap();
    let expected = Parsed::clean(records);
    let text: Vec<u8> = match encoding {
        None => text.into(),
        Some(wide) if wide == UTF_16LE => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        Some(_) => text.chars().map(|letter| letter as u8).collect(),
    };
    assert_eq!(chunking.read(stream("a", &text), &options, false).unwrap(), expected);

    // Members may end within a line, or within a character.
    let mut members = dice.several(2, |dice| dice.below(text.len() + 1));
    members.extend([0, text.len()]);
    members.sort_unstable();
    let mut file = Vec::new();
    let mut ends = Vec::new();
    if is_zstd && dice.flag() {
        file.extend(b"\x50\x2a\x4d\x18\x04\0\0\0skip");
        ends.push(file.len());
    }
    for member in members.windows(2) {
        file.extend(compress(&text[member[0]..member[1]]));
        ends.push(file.len());
    }
    let read = |file: &[u8]| chunking.read(stream(name, file), &options, true);
    assert_eq!(read(&file).unwrap(), expected);

    // A file that is cut between two members is valid, so no reader could tell.
    let cut = dice.below(file.len());
    let outcome = read(&file[..cut]);
    assert!(ends.contains(&cut) || matches!(outcome, Err(Error::Data(_))), "{outcome:?}");

    let mut flipped = file.clone();
    let at = 4 + dice.below(file.len() - 4);
    flipped[at] ^= 1 << dice.below(8);
    match read(&flipped) {
        // A skippable frame's length has no checksum, and may come to cover the frames after it.
        _ if file[0] == 0x50 && at < 8 => {}
        Err(Error::Data(_)) => {}
        outcome => assert_eq!(outcome.unwrap(), expected),
    }

    // Only its start, since a few bytes can stand for gigabytes.
    file.truncate(dice.pick(&[4, 10, usize::MAX]));
    let mut ruined = stream(name, &dice.ruin(file));
    match ruined.peek(1 << 16, &options.decoding, &Cancel::default()) {
        Ok(text) => assert!(text.len() <= 1 << 16),
        Err(error) => assert!(matches!(error, Error::Data(_))),
    }
}
