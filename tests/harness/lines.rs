//! The formats with one record to a line.

use boxps::input::{Format, Notation, Prefix, ReadOptions, Slot};
use boxps::simd::Simd;

use super::{Chunking, Dice, Parsed, Record, bits, floats, key, plain, widened};

fn check(dice: &mut Dice, options: &ReadOptions, line: impl FnMut(&mut Dice) -> (String, Record)) {
    let chunking = Chunking::new(dice);
    let (mut text, records) = dice.lines(line);
    text.truncate(text.len().saturating_sub(dice.below(2)));
    assert_eq!(chunking.read(plain(&text), options, false).unwrap(), Parsed::clean(records));

    let text = dice.ruin(text);
    // A vote among the first chunk's lines says whether there are labels, and damage can swing it.
    let parsed = match options.format == Format::Criteo && options.slots[0].name != "label" {
        true => chunking.read(plain(&text), options, true).unwrap(),
        false => chunking.read_and_compare(|| plain(&text), options),
    };
    let has_comments = matches!(options.format, Format::Pairs(Notation::Libsvm | Notation::Libffm));
    let end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let starts = text.split(|&byte| byte == end).filter_map(|line| line.trim_ascii().first());
    let filled = starts.filter(|&&start| !(has_comments && start == b'#'));
    assert_eq!(parsed.records.len() + parsed.skipped, filled.count());
}

fn counted(values: &[impl ToString]) -> String {
    values.iter().fold(values.len().to_string(), |text, value| text + " " + &value.to_string())
}

pub fn multislot(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    if dice.below(3) == 2 { multislot_runs(dice) } else { multislot_of_all_kinds(dice) }
}

/// Runs of floats and of single keys, which have a path of their own where there are vectors.
fn multislot_runs(dice: &mut Dice<'_>) {
    let (dense, single) = (1 + dice.below(9), 1 + dice.below(9));
    let mut slots: Vec<_> = (0..single).map(|at| Slot::keys(&format!("s{at}"))).collect();
    let dense_at = dice.pick(&[0, single]);
    slots.insert(dense_at, Slot::dense_floats("dense", dense));
    let mut options = ReadOptions::new(Format::MultiSlot, slots);
    options.drop_padding = dice.flag();
    options.simd = dice.pick(&Simd::available());
    let (text, records) = dice.lines(|dice| {
        let (mut fields, mut record) = (Vec::new(), Record::new());
        for _ in 0..single {
            let count = 1 + usize::from(dice.below(16) == 15);
            let mut keys: Vec<_> = (0..count).map(|_| dice.integer()).collect();
            fields.push(counted(&keys));
            keys.retain(|&key| !options.drop_padding || key != 0);
            record.push(keys);
        }
        let floats: Vec<_> = (0..dense).map(|_| dice.float()).collect();
        fields.insert(dense_at, counted(&floats));
        record.insert(dense_at, bits(&floats));
        (fields.join(" "), record)
    });
    // That path needs some text after the line.
    let text = text.repeat(8);
    let records = records.iter().cycle().take(8 * records.len()).cloned().collect();
    assert_eq!(Chunking::NONE.read(plain(&text), &options, false).unwrap(), Parsed::clean(records));

    let text = dice.ruin(text);
    let read = |simd| {
        Chunking::NONE.read(plain(&text), &ReadOptions { simd, ..options.clone() }, true).unwrap()
    };
    let results: Vec<_> = Simd::available().into_iter().map(read).collect();
    results.iter().for_each(|result| assert_eq!(*result, results[0]));
}

fn multislot_of_all_kinds(dice: &mut Dice<'_>) {
    let slots = vec![
        Slot::dense_floats("label", 1),
        floats("weights"),
        Slot { weight: Some("weights".into()), ..Slot::keys("weighted") },
        Slot::keys("keys"),
        Slot { used: false, ..Slot::keys("unused") },
        floats("floats"),
        Slot::dense_floats("dense", 3),
        Slot::keys("first"),
        Slot::keys("second"),
    ];
    let mut options = ReadOptions::new(Format::MultiSlot, slots);
    let prefix = Prefix { ins_id: dice.flag(), content: dice.flag(), logkey: dice.flag() };
    options.schema.prefix = prefix;
    options.drop_padding = dice.flag();
    options.schema.omitted.extend(dice.flag().then(|| "keys".into()));
    options.cells.labels.extend(dice.flag().then(|| "label".into()));
    options.simd = dice.pick(&Simd::available());
    let keeps_zero = !options.drop_padding;
    check(dice, &options, |dice| {
        let (id, content) = (dice.id().0, dice.id().0);
        let search = dice.integer();
        let cmatch = dice.below(4096) as u64;
        let rank = dice.byte().into();
        let logkey = format!("00000000000{cmatch:03x}{rank:02X}{search:016x}");
        let parts = [(prefix.ins_id, &id), (prefix.content, &content), (prefix.logkey, &logkey)];
        let mut fields: Vec<_> =
            parts.iter().filter(|part| part.0).map(|part| counted(&[part.1])).collect();
        let texts = [parts[if prefix.logkey { 2 } else { 0 }], parts[1]];
        let mut record: Record =
            texts.iter().filter(|part| part.0).map(|part| widened(part.1.as_bytes())).collect();
        if prefix.logkey {
            record.extend([search, cmatch, rank, cmatch << 32 | rank].map(|value| vec![value]));
        }

        let label = [f32::from(dice.flag())];
        let mut pairs = dice.several(3, |dice| (dice.integer(), dice.float()));
        let mut keys = dice.several(3, Dice::integer);
        let mut floats = dice.several(2, Dice::float);
        let (weighted, weights): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        fields.extend([counted(&label), counted(&weights), counted(&weighted), counted(&keys)]);
        fields.extend([counted(&[&id]), counted(&floats)]);
        pairs.retain(|&(key, _)| keeps_zero || key != 0);
        keys.retain(|&key| keeps_zero || key != 0);
        floats.retain(|&value| keeps_zero || value != 0.0);
        let (weighted, weights): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        record.extend([bits(&label), bits(&weights), weighted, keys, bits(&floats)]);
        let dense = [dice.float(), dice.float() / 1000.0, dice.float()];
        fields.push(counted(&dense));
        record.push(bits(&dense));
        for most in [12, 2] {
            let mut keys = dice.several(most, Dice::integer);
            fields.push(counted(&keys));
            keys.retain(|&key| keeps_zero || key != 0);
            record.push(keys);
        }
        (fields.join(dice.pick(&[" ", "\t", "  "])), record)
    });
}

pub fn criteo(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    let (has_label, wants_label) = dice.pick(&[(true, true), (true, false), (false, false)]);
    let mut slots = ["i1", "i13", "c1", "c26"].map(Slot::keys).to_vec();
    slots.splice(..0, wants_label.then(|| Slot::dense_floats("label", 1)));
    check(dice, &ReadOptions::new(Format::Criteo, slots), |dice| {
        // Like a real file's, these are too short to be taken for the id that follows them.
        let integer = |dice: &mut Dice| match dice.integer() % 10_000_000 {
            _ if dice.below(4) == 3 => (String::new(), String::new()),
            value if dice.flag() => (format!("-{}", value % 9 + 1), format!("-{}", value % 9 + 1)),
            value @ 0..=2 => (value.to_string(), value.to_string()),
            value => (value.to_string(), format!("log2:{}", value.ilog2())),
        };
        let label = dice.below(2);
        let i1 = integer(dice);
        let i13 = integer(dice);
        let c1 = format!("{:08x}", dice.integer() as u32);
        let c26 = if dice.flag() { dice.id() } else { Default::default() };
        let mut fields = vec![String::new(); 40];
        (fields[0], fields[1], fields[13]) = (label.to_string(), i1.0, i13.0);
        (fields[14], fields[39]) = (c1.clone(), c26.0);
        let line = fields[usize::from(!has_label)..].join("\t");
        let keys = [key("i1", &i1.1), key("i13", &i13.1), key("c1", &c1), key("c26", &c26.1)];
        let label = wants_label.then(|| bits(&[label as f32]));
        let record = label.into_iter().chain(keys.map(|key| vec![key])).collect();
        (if dice.flag() { line.trim_end().into() } else { line }, record)
    });
}

pub fn pairs(bytes: &[u8]) {
    use Notation::{FeasignSlot, Libffm, Libsvm, SlotValue};
    let dice = &mut Dice(bytes);
    let notation = dice.pick(&[SlotValue, FeasignSlot, Libsvm, Libffm]);
    let slots = vec![
        Slot::dense_floats("label", 1),
        Slot { weight: Some("weights".into()), ..Slot::keys("features") },
        floats("weights"),
        Slot::keys("other"),
    ];
    let mut options = ReadOptions::new(Format::Pairs(notation), slots);
    options.drop_padding = dice.flag();
    options.has_all_slots = dice.flag();
    options.cells.labels = vec!["label".into()];
    check(dice, &options, |dice| {
        let (label, spelled) = dice.pick(&[(0.0, "0"), (1.0, "1"), (0.0, "-1"), (1.0, "+1")]);
        let mut record = vec![bits(&[label]), vec![], vec![], vec![]];
        let mut line = match notation {
            SlotValue => format!("label:{spelled}"),
            FeasignSlot => format!("{spelled}:label"),
            _ => format!("{spelled}{}", dice.pick(&["", " qid:3"])),
        };
        for _ in 0..dice.below(5) {
            let (id, text) = dice.id();
            let number = dice.integer();
            let weight = dice.float();
            let is_other = notation != Libsvm && dice.flag();
            let name = if is_other { "other" } else { dice.pick(&["features", "FEATURES"]) };
            line += dice.pick(&[" ", "\t "]);
            line += &match notation {
                SlotValue if is_other => format!("{name}:{id}"),
                SlotValue => format!("weights:{weight} {name}:{id}"),
                FeasignSlot if is_other => format!("{number}:{name}"),
                FeasignSlot => format!("{number}:{name} {weight}:weights"),
                Libsvm => format!("{id}:{weight}"),
                Libffm => format!("{name}:{id}:{weight}"),
            };
            let key = match notation {
                FeasignSlot if number == 0 && options.drop_padding => continue,
                FeasignSlot => number,
                _ => key(&name.to_lowercase(), &text),
            };
            record[if is_other { 3 } else { 1 }].push(key);
            record[2].extend((!is_other).then(|| u64::from(weight.to_bits())));
        }
        if matches!(notation, Libsvm | Libffm) {
            line += dice.pick(&["", " # 1:2", "\n# 1 1:2"]);
        }
        (line, record)
    });
}
