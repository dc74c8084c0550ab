#include "threads.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <vector>

// Saves this fiber's registers and stack pointer, and resumes another's. x86-64 only: the portable
// swapcontext makes a system call each time.
extern "C" void standin_switch(void** save, void* resume);
asm(R"(
    .text
    .hidden standin_switch
    .globl standin_switch
standin_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

namespace standin {

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, SAVED_REGISTERS = 6;
// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr size_t STACK_BYTES = 16 * 1024 + 64;

struct Thread {
    void* stack_pointer;
    Meeting kind;
    unsigned mask, source_lane, result;
    unsigned long value;
};

// Sets of lanes.
struct Warp {
    unsigned ready, at_warp_meeting, at_block_meeting;
};

alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
Thread threads[MOST_THREADS];
Warp warps[MOST_THREADS / WARP];
void* scheduler;
alignas(64) char shared_memory[SHARED_WINDOW];
Machine machine;
const unsigned long* parameters;
// Of the barrier that threads are arriving at, and of the one that they are leaving.
unsigned votes, latest_votes;
uint64_t random_state;

unsigned random_below(unsigned bound) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (random_state >> 32) * bound >> 32;
}

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (unsigned n = 1; n < count; ++n) std::swap(order[n], order[random_below(n + 1)]);
    return order;
}

void yield() { standin_switch(&threads[machine.thread].stack_pointer, scheduler); }

void start_thread() {
    machine.kernel->run(machine, parameters);
    yield();
}

// Runs it as far as it can go alone, so that it gets as far ahead of the other warps as it might.
void run_warp(unsigned number) {
    Warp& warp = warps[number];
    while (warp.ready) {
        const unsigned turn = random_below(WARP);
        const unsigned rotated = warp.ready >> turn | warp.ready << (WARP - turn) % WARP;
        const unsigned lane = (__builtin_ctz(rotated) + turn) % WARP;
        warp.ready &= ~(1u << lane);
        machine.thread = number * WARP + lane;
        standin_switch(&scheduler, threads[machine.thread].stack_pointer);
    }
    if (warp.at_warp_meeting) fail("a lane waits for one of its mask that never comes");
}

void run_block(unsigned count) {
    for (unsigned n = 0; n < MOST_SHARED_ARRAYS; ++n) {
        std::memset(shared_memory + (n + 1) * SHARED_SPACING, 0xff,
                    machine.kernel->shared_bytes[n]);
    }
    for (unsigned n = 0; n < count; ++n) {
        // As if `start_thread` had been called: its address, and above it room for a return
        // address.
        void** top = reinterpret_cast<void**>(stacks[n] + STACK_BYTES) - 2;
        *top = reinterpret_cast<void*>(start_thread);
        threads[n].stack_pointer = top - SAVED_REGISTERS;
    }
    for (unsigned waiting = count; waiting > 0;) {
        if (waiting < count)
            fail("some threads of a block wait at a barrier that others have passed by");
        waiting = 0, latest_votes = votes, votes = 0;
        for (unsigned number : shuffled(count / WARP)) {
            warps[number] = {~0u, 0, 0};
            run_warp(number);
            waiting += __builtin_popcount(warps[number].at_block_meeting);
        }
    }
}

unsigned meet_block(bool vote) {
    votes += vote;
    warps[machine.thread / WARP].at_block_meeting |= 1u << machine.thread % WARP;
    yield();
    return latest_votes;
}

unsigned meet_warp(Meeting kind, unsigned mask, unsigned long value, unsigned source_lane) {
    const unsigned lane = machine.thread % WARP;
    Thread* const lanes = threads + machine.thread - lane;
    Warp& warp = warps[machine.thread / WARP];
    if (!(mask >> lane & 1) || (kind == Meeting::Shuffle && !(mask >> source_lane & 1))) {
        fail("a lane is outside its mask");
    }
    lanes[lane] = {nullptr, kind, mask, source_lane, 0, value};
    warp.at_warp_meeting |= 1u << lane;
    if ((warp.at_warp_meeting & mask) == mask) {
        for (unsigned left = mask; left; left &= left - 1) {
            Thread& member = lanes[__builtin_ctz(left)];
            if (member.kind != kind || member.mask != mask)
                fail("lanes disagree on where they meet");
            if (kind == Meeting::Shuffle) member.result = lanes[member.source_lane].value;
            const unsigned long wanted = kind == Meeting::Match ? member.value : true;
            for (unsigned other = 0; kind >= Meeting::Match && other < WARP; ++other) {
                member.result |= mask & unsigned(lanes[other].value == wanted) << other;
            }
        }
        warp.at_warp_meeting &= ~mask;
        warp.ready |= mask;
    }
    yield();
    return lanes[lane].result;
}

}  // namespace

void fail(const char* what) {
    std::fprintf(stderr, "stand-in driver: %s%s%s\n", what, machine.kernel ? ", in " : "",
                 machine.kernel ? machine.kernel->name : "");
    std::abort();
}

void run_grid(const Kernel& kernel, const unsigned long* given, unsigned blocks, unsigned count,
              uint64_t seed) {
    if (count % WARP || count > MOST_THREADS) fail("a block must be whole warps");
    const auto shared = reinterpret_cast<unsigned long>(shared_memory);
    machine = {meet_block, meet_warp, fail, shared, &kernel, 0, count, 0, blocks};
    parameters = given, random_state = seed;
    for (unsigned block : shuffled(blocks)) {
        machine.block = block;
        run_block(count);
    }
    machine.kernel = nullptr;
}

}  // namespace standin
