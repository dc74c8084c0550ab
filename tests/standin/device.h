// CUDA's language, as far as the kernels use it, for a C++ compiler.
#pragma once

#include <cmath>
#include <cstdint>

#include "threads.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time. The section lets each start with garbage, as on a GPU.
#define __shared__ static __attribute__((section("standin_shared")))

// The alignment sanitizer traps on a load of this that a GPU would refuse.
struct alignas(16) float4 {
    float x, y, z, w;
};

using standin::blockIdx;
using standin::gridDim;
using standin::threadIdx;

inline void __syncthreads() { standin::meet_block(); }
inline void __syncwarp(unsigned mask) { standin::meet_warp(standin::Meeting::Wait, mask, 0, 0); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    return standin::meet_warp(standin::Meeting::Ballot, mask, vote, 0);
}

inline unsigned __match_any_sync(unsigned mask, unsigned value) {
    return standin::meet_warp(standin::Meeting::Match, mask, value, 0);
}

inline unsigned __shfl_up_sync(unsigned mask, unsigned value, unsigned distance) {
    const unsigned lane = threadIdx.x % 32, source = lane < distance ? lane : lane - distance;
    return standin::meet_warp(standin::Meeting::Shuffle, mask, value, source);
}

inline float __shfl_xor_sync(unsigned mask, float value, unsigned bits) {
    const unsigned own = __builtin_bit_cast(unsigned, value), source = threadIdx.x % 32 ^ bits;
    return __builtin_bit_cast(float,
                              standin::meet_warp(standin::Meeting::Shuffle, mask, own, source));
}

// A thread is never interrupted between two meetings, so these need no lock. There is none for
// floats.
inline void atomicAdd(unsigned* target, unsigned value) { *target += value; }
inline void atomicAdd(unsigned long long* target, unsigned long long value) { *target += value; }
inline void atomicMax(unsigned long long* target, unsigned long long value) {
    if (value > *target) *target = value;
}
