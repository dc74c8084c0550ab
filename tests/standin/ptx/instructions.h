// What translated kernels are written in. It needs no standard header, so they compile quickly.
#pragma once

#include "kernel.h"

using namespace standin;

using pred = bool;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long;
using s128 = __int128;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;
using u128 = unsigned __int128;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using f32 = float;
using f64 = double;

#define BITS(type, value) __builtin_bit_cast(type, value)

// A GPU refuses an access that is not aligned to its size.
#define ALIGNED(address, bytes)                  \
    ({                                           \
        const u64 aligned = address;             \
        if (aligned % (bytes)) __builtin_trap(); \
        aligned;                                 \
    })

__attribute__((noinline)) inline u64 in_shared(const Machine& machine, u64 address, u64 bytes) {
    const u64 array = address / SHARED_SPACING - 1;
    if (array >= MOST_SHARED_ARRAYS ||
        address % SHARED_SPACING + bytes > machine.kernel->shared_bytes[array]) {
        machine.fail("an access is outside its array in shared memory");
    }
    return ALIGNED(machine.shared + address, bytes);
}

__attribute__((noinline)) inline u64 in_generic(const Machine& machine, u64 address, u64 bytes) {
    const u64 offset = address - machine.shared;
    return offset < SHARED_WINDOW ? in_shared(machine, offset, bytes) : ALIGNED(address, bytes);
}

// While it lives, floats are rounded another way. Only what passes through `opaque` is sure to be
// computed in that time.
struct Rounding {
    const u32 before = __builtin_ia32_stmxcsr();
    explicit Rounding(u32 mode) { __builtin_ia32_ldmxcsr((before & ~0x6000) | mode << 13); }
    ~Rounding() { __builtin_ia32_ldmxcsr(before); }
};

template <class T>
T opaque(T value) {
    volatile T kept = value;
    return kept;
}

template <class T>
T flush(T value) {
    const f64 least_normal = sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__;
    return __builtin_fabs(value) < least_normal ? T(__builtin_copysign(0.0, value)) : value;
}

template <class T>
T saturate(T value) {
    return value > 1 ? 1 : value > 0 ? value : 0;
}

// A NaN loses, and -0 is less than 0.
template <class T>
T float_min(T a, T b) {
    return a < b || b != b || (a == b && __builtin_signbit(a)) ? a : b;
}

template <class T>
T float_max(T a, T b) {
    return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b;
}

// All that a GPU's first guess at a double has.
inline f64 upper_half(f64 value) { return BITS(f64, BITS(u64, value) >> 32 << 32); }

template <class T>
constexpr bool IS_SIGNED = T(-1) < 0;
template <class T>
constexpr u32 WIDTH = 8 * sizeof(T);
template <class T>
constexpr T MOST = ~0ul >> (64 - WIDTH<T> + IS_SIGNED<T>);

template <class To, class From>
To clamp(From value) {
    constexpr To LEAST = ~MOST<To>;
    return value >= From(MOST<To>) ? MOST<To> : value <= From(LEAST) ? LEAST : To(value);
}

// A NaN gives 0 only from a float to at most 32 bits, and else the highest bit alone.
template <class To, class From>
To float_to_integer(From value) {
    if (value == value) return clamp<To>(value);
    return sizeof(From) == 8 || sizeof(To) == 8 ? To(1ul << (WIDTH<To> - 1)) : 0;
}

inline u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }

// The highest that is not a sign bit, or -1.
template <class T>
s32 highest_bit(T value) {
    const u64 bits = value < 0 ? T(~value) : value;
    return bits ? 63 - __builtin_clzl(bits) : -1;
}

template <class T>
T reverse_bits(T value) {
    u64 bits = __builtin_bswap64(value);
    bits = (bits & 0x0f0f0f0f0f0f0f0f) << 4 | (bits >> 4 & 0x0f0f0f0f0f0f0f0f);
    bits = (bits & 0x3333333333333333) << 2 | (bits >> 2 & 0x3333333333333333);
    bits = (bits & 0x5555555555555555) << 1 | (bits >> 1 & 0x5555555555555555);
    return bits >> (64 - WIDTH<T>);
}

template <class T>
T extract_bits(T value, u32 first, u32 count) {
    if (count == 0) return 0;
    const s128 shifted = s128(value) >> (first < 64 ? first : 64);
    const u32 unused = count < 64 ? 64 - count : 0;
    const u64 at_top = u64(shifted) << unused;
    return IS_SIGNED<T> ? T(s64(at_top) >> unused) : T(at_top >> unused);
}

template <class T>
T insert_bits(T field, T value, u32 first, u32 count) {
    if (first >= WIDTH<T>) return value;
    const u64 mask = (count < 64 ? (1ul << count) - 1 : ~0ul) << first;
    return (value & ~mask) | (u64(field) << first & mask);
}

inline u32 permute_bytes(u64 bytes, u32 choices) {
    u32 result = 0;
    for (u32 place = 0; place < 4; ++place, choices >>= 4) {
        const s8 byte = bytes >> 8 * (choices & 7);
        result |= u32(u8(choices & 8 ? byte >> 7 : byte)) << 8 * place;
    }
    return result;
}

enum class Shuffle { up, down, bfly, idx };

// -1 if it is outside the lane's segment of the warp.
inline s32 source_lane(Shuffle mode, s32 lane, u32 operand, u32 bounds) {
    const s32 lanes = operand % 32, segment = bounds >> 8 & 31;
    const s32 first = lane & segment, limit = first | (bounds & 31 & ~segment);
    if (mode == Shuffle::up) return lane - lanes >= limit ? lane - lanes : -1;
    const s32 source = mode == Shuffle::down   ? lane + lanes
                       : mode == Shuffle::bfly ? lane ^ lanes
                                               : first | (lanes & ~segment);
    return source <= limit ? source : -1;
}
