// A stand-in for libcuda.so, which runs PTX on the CPU. It is as strict as CUDA's rules allow, so
// that a mistake shows every time:
//
// - Work runs only when something waits for it, so a missing wait gives stale data.
// - Device memory starts as NaNs, ends at a guard page, and can be touched only while work runs.
// - Every call needs a current context, and asynchronous copies need pinned memory.
// - What is illegal during a capture gives CUDA's error, and invalidates the capture.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "controls.h"
#include "threads.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT Controls standin_controls;

namespace standin {

using Address = unsigned long long;

#define STATUSES(X)                    \
    X(INVALID_VALUE, 1)                \
    X(OUT_OF_MEMORY, 2)                \
    X(NOT_INITIALIZED, 3)              \
    X(NO_DEVICE, 100)                  \
    X(INVALID_DEVICE, 101)             \
    X(INVALID_CONTEXT, 201)            \
    X(INVALID_PTX, 218)                \
    X(ILLEGAL_STATE, 401)              \
    X(NOT_FOUND, 500)                  \
    X(NOT_READY, 600)                  \
    X(ILLEGAL_ADDRESS, 700)            \
    X(STREAM_CAPTURE_UNSUPPORTED, 900) \
    X(STREAM_CAPTURE_INVALIDATED, 901) \
    X(STREAM_CAPTURE_MERGE, 902)       \
    X(STREAM_CAPTURE_UNMATCHED, 903)   \
    X(STREAM_CAPTURE_UNJOINED, 904)    \
    X(STREAM_CAPTURE_ISOLATION, 905)   \
    X(STREAM_CAPTURE_IMPLICIT, 906)    \
    X(CAPTURED_EVENT, 907)             \
    X(STREAM_CAPTURE_WRONG_THREAD, 908)

#define ENUMERATOR(name, code) name = code,
enum Status { SUCCESS = 0, STATUSES(ENUMERATOR) };

// A launch, a copy or a memset.
struct Work {
    std::function<void()> run;
    // What it adds to the controls' counts each time that it is queued.
    int64_t launches = 0, bytes_to_device = 0, bytes_to_host = 0;
};

struct Graph {
    Graph();
    Graph(const Graph&) = delete;
    ~Graph();
    // In the order of their capture, which is one that their dependencies allow.
    std::vector<Work> nodes;
};

enum class CaptureMode { Global, ThreadLocal, Relaxed };

struct Stream;

struct Capture {
    CaptureMode mode;
    std::thread::id thread;
    const Stream* origin;
    // Null once the capture has ended.
    std::unique_ptr<Graph> graph;
    bool is_invalid = false;

    Status invalidate(Status cause) { return is_invalid = true, cause; }
};

// A point in a capture: the nodes that come before it.
struct CapturePoint {
    std::shared_ptr<Capture> capture;
    std::set<size_t> nodes;

    bool is_open() const { return capture && capture->graph; }
};

struct Stream {
    void* handle;
    // Counts the streams made here. A foreign stream has -1.
    int64_t number = -1;
    // Whether it synchronizes with the default stream.
    bool is_blocking = false;
    std::deque<std::function<void()>> waiting;
    uint64_t done = 0;
    CapturePoint captured;
};

// A point in a stream's work.
struct Event {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;
    CapturePoint captured;
    bool was_queried = false;
};

// State is never destroyed, since the caller may still use it while the process exits.
inline std::mutex& mutex = *new std::mutex;
inline Controls& controls = standin_controls;
inline thread_local unsigned contexts = 0;

template <class Call>
Status in_context(Call call) {
    std::lock_guard lock(mutex);
    return contexts > 0 ? call() : INVALID_CONTEXT;
}

inline Status count_object(int change) {
    controls.live_objects += change;
    return SUCCESS;
}

// streams.cpp
// A handle that was never created is the default stream, or stands for one of torch's.
const std::shared_ptr<Stream>& stream_of(void* handle);
Status queue(void* handle, Work work);

// graphs.cpp
// Each gives the error for a call of its kind, and invalidates the captures that it disturbs.
Status check_unsafe_call();
Status check_context_wait();
Status check_stream_use(const Stream& stream);
Status capture_work(Stream& stream, Work work);
Status capture_wait(Stream& stream, const Event& event);
bool has_graphs();

// memory.cpp
void protect_device_memory(int access);

// waits.cpp
// Notes its kind. A null waiter is the host.
bool is_wait_ignored(const Stream* waiter, const Stream& awaited);
// Counts a blocking call. It may let go of the lock for a while.
void begin_host_wait();
int64_t number_new_stream();

}  // namespace standin
