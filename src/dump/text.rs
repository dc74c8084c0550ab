//! Single values as a dump has them.

use std::io::Write;

/// Keeps a user's text from ending its cell or its line.
pub fn write_cell(text: &[u8], out: &mut Vec<u8>) {
    for &byte in text {
        match byte {
            b'\t' | b'\n' | b'\r' => out.extend(byte.escape_ascii()),
            _ => out.push(byte),
        }
    }
}

/// As C's `%g` does: six significant digits, without trailing zeros. Rust has no such format.
pub fn write_float(value: f64, out: &mut Vec<u8>) {
    if value.is_nan() {
        return out.extend(b"nan");
    }
    if value.is_sign_negative() {
        out.push(b'-');
    }
    if value.is_infinite() {
        return out.extend(b"inf");
    }
    // Such as `1.23450e-7`. Neither a buffer this large nor a `Vec` can refuse a write.
    let mut buffer = [0; 16];
    let _ = write!(&mut buffer[..], "{:.5e}", value.abs());
    let [first, _, a, b, c, d, e, _, power @ ..] = buffer;
    let size = power.iter().filter(|byte| byte.is_ascii_digit());
    let size = size.fold(0, |size, digit| 10 * size + usize::from(digit - b'0'));
    let digits = [first, a, b, c, d, e];
    let significant = 1 + digits.iter().rposition(|&digit| digit != b'0').unwrap_or(0);
    let mut write_with_point_after = |whole: usize| {
        out.extend(&digits[..whole]);
        if significant > whole {
            out.push(b'.');
            out.extend(&digits[whole..significant]);
        }
    };
    match (power[0] == b'-', size) {
        (false, ..=5) => write_with_point_after(size + 1),
        (true, ..=4) => out.extend(b"0.000"[..=size].iter().chain(&digits[..significant])),
        (is_small, _) => {
            write_with_point_after(1);
            let _ = write!(out, "e{}{size:02}", if is_small { '-' } else { '+' });
        }
    }
}
