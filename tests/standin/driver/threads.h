// Runs a grid on one CPU thread. Each CUDA thread is a fiber, and barriers are where fibers meet.
#pragma once

#include <cstdint>

#include "kernel.h"

namespace standin {

// The seed decides the order of the blocks, of a block's warps, and of a warp's lanes.
void run_grid(const Kernel& kernel, const unsigned long* parameters, unsigned blocks,
              unsigned threads, uint64_t seed);

// For what would hang a GPU or be undefined on one.
[[noreturn]] void fail(const char* what);

}  // namespace standin
