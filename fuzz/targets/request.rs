#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| boxps_fuzz::harness::request(bytes));
