// How tests steer and watch the stand-in. Its twin is in __init__.py.
#pragma once

#include <cstdint>

struct Controls {
    int64_t driver_version = 12040;
    int64_t devices = 2;
    int64_t capability = 9;
    int64_t memory_bytes = 16ll << 30;
    int64_t seed = 0;
    // Streams that were not made here, such as torch's, run their work at once. So a test can pass
    // host memory as if it were a device's.
    int64_t is_eager = 0;
    // Counts down with each allocation, of either kind. The one that finds it at 0 fails.
    int64_t allocations_until_failure = -1;
    // Every wait then fails, as after a fault on a GPU.
    int64_t is_lost = 0;
    // A thread other than the main one stays in its next blocking call until this is cleared.
    int64_t pauses_other_threads = 0;
    // As if the caller had left out the waits of this kind.
    int64_t ignored_wait_kind = -1;

    int64_t live_objects = 0;
    int64_t live_bytes = 0;
    // These three count a graph's work at each replay, and not at its capture.
    int64_t bytes_to_host = 0;
    int64_t bytes_to_device = 0;
    int64_t launches = 0;
    int64_t latest_launch_stream = 0;
    int64_t context_syncs = 0;
    // Calls that wait for a context, a stream, or an event that has been recorded.
    int64_t host_waits = 0;
    int64_t main_thread_waits = 0;
    int64_t graph_launches = 0;
    int64_t paused_threads = 0;
    // A kind is who waits, the host or a stream, and for which other stream.
    int64_t wait_kinds = 0;
};
