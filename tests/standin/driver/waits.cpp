// Counts, pauses and leaves out waits, so that a test can show that each kind of them matters.

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "driver.h"

namespace standin {
namespace {

// The description of each, in the order in which they were first seen.
auto& kinds = *new std::deque<std::string>;
int64_t streams_made = 0, streams_before_reset = 0;

std::string name_of(const Stream& stream) {
    if (stream.number >= streams_before_reset)
        return "stream " + std::to_string(stream.number - streams_before_reset);
    if (stream.number >= 0) return "earlier stream " + std::to_string(stream.number);
    char name[48] = "the default stream";
    if (stream.handle) std::snprintf(name, sizeof name, "foreign stream %p", stream.handle);
    return name;
}

bool pauses() { return __atomic_load_n(&controls.pauses_other_threads, __ATOMIC_ACQUIRE); }

}  // namespace

int64_t number_new_stream() { return streams_made++; }

bool is_wait_ignored(const Stream* waiter, const Stream& awaited) {
    if (waiter == &awaited) return false;
    std::string kind = (waiter ? name_of(*waiter) : "the host") + " waits for " + name_of(awaited);
    // Its work has always run already, so leaving this wait out changes nothing.
    if (controls.is_eager && awaited.number < 0) kind += " (eager)";
    const size_t number = std::find(kinds.begin(), kinds.end(), kind) - kinds.begin();
    if (number == kinds.size()) kinds.push_back(kind);
    controls.wait_kinds = kinds.size();
    return int64_t(number) == controls.ignored_wait_kind;
}

void begin_host_wait() {
    const bool is_main = syscall(SYS_gettid) == getpid();
    ++controls.host_waits;
    controls.main_thread_waits += is_main;
    if (is_main || !pauses()) return;
    ++controls.paused_threads;
    mutex.unlock();
    while (pauses()) usleep(200);
    mutex.lock();
    --controls.paused_threads;
}

EXPORT void standin_reset_wait_kinds(int keeps_numbers) {
    std::lock_guard lock(mutex);
    if (!keeps_numbers) kinds.clear();
    controls.wait_kinds = kinds.size(), streams_before_reset = streams_made;
}

EXPORT const char* standin_describe_wait_kind(int number) {
    std::lock_guard lock(mutex);
    return kinds.at(number).c_str();
}

}  // namespace standin
