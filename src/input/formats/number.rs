//! The slow path for integers: signs, leading zeros and the full 64-bit range.

/// Any integer that fits 64 bits, signed or not. A negative one gives the same bits as an int64.
pub fn integer_bits(token: &[u8]) -> Result<u64, &'static str> {
    let digits = token.strip_prefix(b"-").or(token.strip_prefix(b"+")).unwrap_or(token);
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return Err("is not an integer");
    }
    let text = String::from_utf8_lossy(token);
    let bits = text.parse::<u64>().or_else(|_| text.parse::<i64>().map(i64::cast_unsigned));
    bits.map_err(|_| "does not fit in 64 bits")
}
