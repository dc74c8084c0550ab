//! A dump's text against the standard library's formatting.

use proptest::prelude::*;
use tempfile::TempDir;
use xxhash_rust::xxh64::xxh64;

use super::{Dump, Field, GRAIN, Numbers, Sampling, text};
use crate::error::Result;
use crate::input::{Format, ReadOptions, Slot};
use crate::pass::testing::TestPass;
use crate::runtime::{Cancel, Pool};
use crate::table::Config;

const RECORDS: usize = 600;

/// `%g`, as the C standard defines it in terms of `%e` and `%f`.
fn general_format(value: f64) -> String {
    let trim = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let scientific = format!("{value:.5e}");
    let (mantissa, exponent) = scientific.split_once('e').unwrap();
    match exponent.parse::<i32>().unwrap() {
        exponent @ -4..6 => trim(&format!("{value:.*}", (5 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", trim(mantissa)),
    }
}

fn written(value: f64) -> String {
    let mut out = Vec::new();
    text::write_float(value, &mut out);
    String::from_utf8(out).unwrap()
}

proptest! {
    #[test]
    fn floats_are_written_as_the_c_standard_defines(
        any_finite in any::<f64>(),
        digits in -20_000_000..20_000_000,
        zeros in 0..8_u32,
    ) {
        let rounded = f64::from(digits - digits % 10_i32.pow(zeros));
        let near_one = (-14..3).map(|exponent| rounded * 10_f64.powi(exponent));
        for value in near_one.chain([any_finite]) {
            assert_eq!(written(value), general_format(value));
        }
    }
}

#[test]
fn special_floats_and_those_that_round_into_another_notation() {
    for (value, expected) in [
        (-f64::NAN, "nan"),
        (f64::NEG_INFINITY, "-inf"),
        (-0.0, "-0"),
        (999_999.4, "999999"),
        (999_999.6, "1e+06"),
        (0.000_099_999_96, "0.0001"),
        (0.000_099_999_94, "9.99999e-05"),
        (f64::MAX, "1.79769e+308"),
        (5e-324, "4.94066e-324"),
    ] {
        assert_eq!(written(value), expected);
    }
}

/// The text that `write` leaves in a new dump.
fn dumped(sampling: Sampling, write: impl FnOnce(&mut Dump) -> Result<()>) -> Result<String> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("dump");
    write(&mut Dump::create(path.clone(), sampling)?)?;
    Ok(std::fs::read_to_string(path).unwrap())
}

fn open_pass() -> Result<TestPass> {
    let text: String = (0..RECORDS).map(|at| format!("1 id{at} 1 text{at} 1 7\n")).collect();
    let mut options = ReadOptions::new(Format::MultiSlot, vec![Slot::keys("a")]);
    options.schema.prefix.ins_id = true;
    options.schema.prefix.content = true;
    TestPass::open(&text, options, Config::new(0, 0))
}

/// Record `n` has the float `n / 7`, and `n % 3` integers.
fn dump_records(sampling: Sampling, batch_size: usize) -> Result<String> {
    let pass = open_pass()?;
    let floats: Vec<_> = (0..RECORDS).map(|at| at as f64 / 7.0).collect();
    let float_offsets: Vec<_> = (0..=RECORDS as i64).collect();
    let mut integers = Vec::new();
    let mut integer_offsets = vec![0];
    for at in 0..RECORDS {
        integers.extend(&[-1, i64::MAX][..at % 3]);
        integer_offsets.push(integers.len() as i64);
    }
    dumped(sampling, |dump| {
        for (batch, first) in pass.batches(batch_size)?.iter().zip((0..).step_by(batch_size)) {
            let span = first..=first + batch.len();
            let fields = [
                Field {
                    name: "pred",
                    numbers: Numbers::Floats(&floats),
                    offsets: &float_offsets[span.clone()],
                },
                Field {
                    name: "a\tb\n",
                    numbers: Numbers::Signed(&integers),
                    offsets: &integer_offsets[span],
                },
            ];
            dump.write_fields(batch, &fields, pass.wrapper.table().pool(), &Cancel::default())?;
        }
        Ok(())
    })
}

fn line(record: usize) -> String {
    let float = general_format(record as f64 / 7.0);
    let integers = ["0".to_owned(), "1:-1".to_owned(), format!("2:-1:{}", i64::MAX)];
    format!("id{record}\ttext{record}\tpred:1:{float}\ta\\tb\\n:{}\n", integers[record % 3])
}

#[test]
fn each_record_has_a_line_with_its_id_content_and_fields() -> Result<()> {
    assert_eq!(dump_records(Sampling::All, 256)?, (0..RECORDS).map(line).collect::<String>());
    Ok(())
}

#[test]
fn sampling_by_id_keeps_the_ids_whose_hash_is_a_multiple() -> Result<()> {
    let is_kept = |at: &usize| xxh64(format!("id{at}").as_bytes(), 0).is_multiple_of(5);
    let expected: String = (0..RECORDS).filter(is_kept).map(line).collect();
    assert_eq!(dump_records(Sampling::ById(5), 256)?, expected);
    Ok(())
}

#[test]
fn random_sampling_depends_on_the_seed_and_not_on_the_batch_size() -> Result<()> {
    let sampled = |seed, size| dump_records(Sampling::AtRandom { interval: 4, seed }, size);
    let text = sampled(1, 256)?;
    // 150 are expected, with a standard deviation of 11.
    assert!((105..195).contains(&text.lines().count()));
    assert_eq!(sampled(1, 7)?, text);
    assert_ne!(sampled(2, 256)?, text);
    Ok(())
}

#[test]
fn a_long_parameter_is_one_line_in_order() -> Result<()> {
    let values: Vec<_> = (0..20 * GRAIN as u64 + 3).map(|at| u64::MAX - at).collect();
    let pool = Pool::new(2)?;
    let text = dumped(Sampling::All, |dump| {
        dump.write_parameter(12, "fc.w", Numbers::Unsigned(&values), &pool, &Cancel::default())
    })?;
    let numbers: Vec<_> = values.iter().map(u64::to_string).collect();
    assert!(text == format!("(12,fc.w):{}\n", numbers.join(":")));
    Ok(())
}

#[test]
fn offsets_that_do_not_fit_are_refused() -> Result<()> {
    let pass = open_pass()?;
    let batch = &pass.batches(2)?[0];
    for offsets in [&[0, 1][..], &[0, 2, 1], &[-1, 0, 1], &[0, 1, 3]] {
        let field = Field { name: "pred", numbers: Numbers::Floats(&[0.0; 2]), offsets };
        let outcome = dumped(Sampling::All, |dump| {
            dump.write_fields(batch, &[field], pass.wrapper.table().pool(), &Cancel::default())
        });
        assert!(outcome.unwrap_err().to_string().contains("the offsets of 'pred'"));
    }
    Ok(())
}
