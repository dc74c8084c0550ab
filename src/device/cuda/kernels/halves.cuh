// Rounds a float to one that float16 has, with the bits of simd/halves.rs.

constexpr float MAX_HALF = 65504.0f;
constexpr float MIN_NORMAL_HALF = 1.0f / (1 << 14);
constexpr u32 NOISE_STEP = 0x9e3779b9u;

// The distance from a float16 of this magnitude to the next.
INLINE float half_spacing(float magnitude) {
    const float power = __uint_as_float(__float_as_uint(magnitude) & 0x7f800000u);
    return at_least(power, MIN_NORMAL_HALF) * (1.0f / (1 << 10));
}

INLINE float round_to_nearest_half(float value) {
    const float spacing = half_spacing(fabsf(value));
    return rintf(value / spacing) * spacing;
}

INLINE float round_stochastically(float value, u32 noise) {
    const float magnitude = at_most(fabsf(value), MAX_HALF);
    const float raised =
        magnitude + half_spacing(magnitude) * ((float)(noise >> 19) * (1.0f / (1 << 13)));
    const float truncated = raised < MIN_NORMAL_HALF
                                ? truncf(raised * (1 << 24)) * (1.0f / (1 << 24))
                                : __uint_as_float(__float_as_uint(raised) & ~0x1fffu);
    return copysignf(truncated, value);
}
