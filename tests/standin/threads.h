// Runs a grid on one CPU thread. Each CUDA thread is a fiber, and barriers are where fibers meet.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace standin {

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx, gridDim;

enum class Meeting { Wait, Shuffle, Match, Ballot };

void meet_block();
unsigned meet_warp(Meeting kind, unsigned mask, unsigned value, unsigned source_lane);

struct Kernel {
    std::string_view name;
    size_t parameter_bytes;
    void (*run)(const void* parameter);
};

// Null if there is none of that name.
const Kernel* find_kernel(std::string_view name);

// The seed decides the order of the blocks, of a block's warps, and of a warp's lanes.
void run_grid(const Kernel& kernel, const void* parameter, unsigned blocks, unsigned threads,
              uint64_t seed);

// For what would hang a GPU or be undefined on one.
[[noreturn]] void fail(const char* what);

}  // namespace standin
