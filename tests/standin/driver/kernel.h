// What the driver and a translated kernel know of each other.
#pragma once

namespace standin {

constexpr unsigned MOST_PARAMETERS = 16, MOST_SHARED_ARRAYS = 32;
// Shared arrays lie this far apart, so that an overrun of one does not land in the next.
constexpr unsigned long SHARED_SPACING = 1 << 20;
constexpr unsigned long SHARED_WINDOW = (MOST_SHARED_ARRAYS + 1) * SHARED_SPACING;

enum class Meeting { Wait, Shuffle, Match, Ballot };

struct Kernel;

struct Machine {
    // Gives how many threads have voted yes.
    unsigned (*meet_block)(bool vote);
    unsigned (*meet_warp)(Meeting kind, unsigned mask, unsigned long value, unsigned source_lane);
    void (*fail)(const char* what);
    // The host's address for address 0 of shared memory.
    unsigned long shared;
    const Kernel* kernel;
    unsigned thread, threads, block, blocks;
};

struct Kernel {
    const char* name;
    // It is given the address of each parameter.
    void (*run)(const Machine& machine, const unsigned long* parameters);
    unsigned most_threads;
    // Both lists are filled up with zeros.
    unsigned parameter_bytes[MOST_PARAMETERS], shared_bytes[MOST_SHARED_ARRAYS];
};

}  // namespace standin
