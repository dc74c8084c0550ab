// A stand-in for libcuda.so, which runs the kernels' source on the CPU. It is as strict as CUDA's
// rules allow, so that a mistake shows every time:
//
// - Work runs only when something waits for it, so a missing wait gives stale data.
// - Device memory starts as NaNs, ends at a guard page, and can be touched only while work runs.
// - Every call needs a current context, and asynchronous copies need pinned memory.
//
// Tests steer it through `standin_controls`, whose twin is in __init__.py.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "threads.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Controls {
    int64_t driver_version = 12040;
    int64_t devices = 2;
    int64_t capability = 9;
    int64_t memory_bytes = 16ll << 30;
    int64_t seed = 0;
    // Runs work at once, so that a test can pass host memory as if it were a device's.
    int64_t is_eager = 0;
    // As if the caller had left its waits out.
    int64_t ignores_stream_waits = 0;
    // Counts down with each allocation, of either kind. The one that finds it at 0 fails.
    int64_t allocations_until_failure = -1;
    // Every wait then fails, as after a fault on a GPU.
    int64_t is_lost = 0;

    int64_t live_objects = 0;
    int64_t live_bytes = 0;
    int64_t bytes_to_host = 0;
    int64_t bytes_to_device = 0;
    int64_t launches = 0;
    int64_t latest_launch_stream = 0;
    int64_t context_syncs = 0;
};

extern "C" {
__attribute__((visibility("default"))) Controls standin_controls;
}

namespace {

using standin::fail;
using Address = unsigned long long;

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
};

constexpr size_t PAGE = 4096;

struct Stream {
    std::deque<std::function<void()>> waiting;
    uint64_t done = 0;
};

// A point in a stream's work.
struct Event {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;
};

struct Allocation {
    char* pages;
    size_t page_bytes, bytes;
};

struct State {
    std::mutex mutex;
    // By handle. One that was never created is the default stream, or stands for one of torch's.
    std::map<void*, std::shared_ptr<Stream>> streams;
    std::map<Address, Allocation> device;
    std::map<Address, size_t> pinned;
};

// Never destroyed, since the caller may still use it while the process exits.
State& state = *new State;
Controls& controls = standin_controls;
thread_local unsigned contexts = 0;

void run_until(const Event& event) {
    for (Stream* stream = event.stream.get(); stream && stream->done < event.position;
         ++stream->done) {
        stream->waiting.front()();
        stream->waiting.pop_front();
    }
}

void protect(int access) {
    for (auto& [address, memory] : state.device) mprotect(memory.pages, memory.page_bytes, access);
}

Status wait_for(const Event& event) {
    if (event.stream && event.stream->done < event.position) {
        protect(PROT_READ | PROT_WRITE);
        run_until(event);
        protect(PROT_NONE);
    }
    return controls.is_lost ? ILLEGAL_ADDRESS : SUCCESS;
}

Event end_of(void* handle) {
    std::shared_ptr<Stream>& stream = state.streams[handle];
    if (!stream) stream = std::make_shared<Stream>();
    return {stream, stream->done + stream->waiting.size()};
}

Status queue(void* handle, std::function<void()> work) {
    end_of(handle).stream->waiting.push_back(std::move(work));
    return controls.is_eager ? wait_for(end_of(handle)) : SUCCESS;
}

void check_pinned(const void* host, size_t bytes) {
    const Address start = reinterpret_cast<Address>(host);
    auto after = state.pinned.upper_bound(start);
    if (after == state.pinned.begin() || (--after)->first + after->second < start + bytes) {
        fail("an asynchronous copy uses memory that is not pinned");
    }
}

bool may_allocate() {
    return controls.allocations_until_failure < 0 || controls.allocations_until_failure-- > 0;
}

template <class Work>
Status in_context(Work work) {
    std::lock_guard lock(state.mutex);
    return contexts > 0 ? work() : INVALID_CONTEXT;
}

Status count_object(int change) {
    controls.live_objects += change;
    return SUCCESS;
}

const char* name_of(Status status) {
    switch (status) {
    case OUT_OF_MEMORY: return "CUDA_ERROR_OUT_OF_MEMORY";
    case ILLEGAL_ADDRESS: return "CUDA_ERROR_ILLEGAL_ADDRESS";
    case INVALID_CONTEXT: return "CUDA_ERROR_INVALID_CONTEXT";
    default: return "CUDA_ERROR_INVALID_VALUE";
    }
}

}  // namespace

EXPORT Status cuInit(unsigned) {
    static const pid_t first_user = getpid();
    return first_user != getpid() ? NOT_INITIALIZED : controls.devices > 0 ? SUCCESS : NO_DEVICE;
}

EXPORT Status cuDriverGetVersion(int* version) {
    return *version = controls.driver_version, SUCCESS;
}
EXPORT Status cuGetErrorName(Status status, const char** name) {
    return *name = name_of(status), SUCCESS;
}
EXPORT Status cuGetErrorString(Status, const char** text) {
    return *text = "a test asked for this", SUCCESS;
}
EXPORT Status cuDeviceGetCount(int* count) { return *count = controls.devices, SUCCESS; }
EXPORT Status cuDeviceTotalMem_v2(size_t* bytes, int) {
    return *bytes = controls.memory_bytes, SUCCESS;
}
EXPORT Status cuDeviceGetName(char* name, int room, int) {
    return std::snprintf(name, room, "stand-in"), SUCCESS;
}

EXPORT Status cuDeviceGet(int* device, int ordinal) {
    *device = ordinal;
    return ordinal < controls.devices ? SUCCESS : INVALID_DEVICE;
}

EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int) {
    constexpr int CAPABILITY_MAJOR = 75;
    *value = attribute == CAPABILITY_MAJOR ? controls.capability : 0;
    return SUCCESS;
}

EXPORT Status cuDevicePrimaryCtxRetain(void** context, int) {
    std::lock_guard lock(state.mutex);
    *context = &state;
    return count_object(1);
}

EXPORT Status cuDevicePrimaryCtxRelease_v2(int) {
    std::lock_guard lock(state.mutex);
    return count_object(-1);
}

EXPORT Status cuCtxPushCurrent_v2(void*) { return ++contexts, SUCCESS; }
EXPORT Status cuCtxPopCurrent_v2(void**) {
    return in_context([] { return --contexts, SUCCESS; });
}
EXPORT Status cuCtxGetCurrent(void** context) {
    return *context = contexts ? &state : nullptr, SUCCESS;
}

EXPORT Status cuCtxSynchronize() {
    return in_context([] {
        ++controls.context_syncs;
        for (auto& [handle, stream] : state.streams) wait_for(end_of(handle));
        return wait_for({});
    });
}

EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    return in_context([&] {
        *total = controls.memory_bytes, *free = *total - controls.live_bytes;
        return SUCCESS;
    });
}

EXPORT Status cuMemAlloc_v2(Address* address, size_t bytes) {
    return in_context([&] {
        if (bytes == 0) return INVALID_VALUE;
        if (!may_allocate() || int64_t(bytes) > controls.memory_bytes - controls.live_bytes)
            return OUT_OF_MEMORY;
        // Real addresses are aligned further, but no kernel may rely on more than this.
        const size_t padded = (bytes + 15) / 16 * 16,
                     page_bytes = (padded + PAGE - 1) / PAGE * PAGE;
        void* mapped =
            mmap(nullptr, page_bytes + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mapped == MAP_FAILED) return OUT_OF_MEMORY;
        char* pages = static_cast<char*>(mapped) + PAGE;
        // Huge pages make each change of protection cheap.
        madvise(pages, page_bytes, MADV_HUGEPAGE);
        mprotect(pages, page_bytes, PROT_READ | PROT_WRITE);
        std::memset(pages, 0xff, page_bytes);
        mprotect(pages, page_bytes, PROT_NONE);
        *address = reinterpret_cast<Address>(pages + page_bytes - padded);
        state.device[*address] = {pages, page_bytes, bytes};
        controls.live_bytes += bytes;
        return count_object(1);
    });
}

EXPORT Status cuMemFree_v2(Address address) {
    return in_context([&] {
        const auto entry = state.device.extract(address);
        if (!entry) fail("memory is freed that is not allocated");
        munmap(entry.mapped().pages - PAGE, entry.mapped().page_bytes + 2 * PAGE);
        controls.live_bytes -= entry.mapped().bytes;
        return count_object(-1);
    });
}

EXPORT Status cuMemHostAlloc(void** host, size_t bytes, unsigned) {
    return in_context([&] {
        if (!may_allocate()) return OUT_OF_MEMORY;
        *host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (*host == MAP_FAILED) return OUT_OF_MEMORY;
        madvise(*host, bytes, MADV_HUGEPAGE);
        state.pinned[reinterpret_cast<Address>(*host)] = bytes;
        return count_object(1);
    });
}

EXPORT Status cuMemFreeHost(void* host) {
    return in_context([&] {
        munmap(host, state.pinned.extract(reinterpret_cast<Address>(host)).mapped());
        return count_object(-1);
    });
}

EXPORT Status cuMemsetD8Async(Address target, unsigned char value, size_t bytes, void* stream) {
    return in_context([&] {
        return queue(stream, [=] { std::memset(reinterpret_cast<void*>(target), value, bytes); });
    });
}

EXPORT Status cuMemcpyHtoDAsync_v2(Address target, const void* host, size_t bytes, void* stream) {
    return in_context([&] {
        check_pinned(host, bytes);
        controls.bytes_to_device += bytes;
        return queue(stream, [=] { std::memcpy(reinterpret_cast<void*>(target), host, bytes); });
    });
}

EXPORT Status cuMemcpyDtoHAsync_v2(void* host, Address source, size_t bytes, void* stream) {
    return in_context([&] {
        check_pinned(host, bytes);
        controls.bytes_to_host += bytes;
        return queue(stream, [=] { std::memcpy(host, reinterpret_cast<void*>(source), bytes); });
    });
}

EXPORT Status cuStreamCreate(void** handle, unsigned) {
    return in_context([&] {
        const auto stream = std::make_shared<Stream>();
        state.streams[*handle = stream.get()] = stream;
        return count_object(1);
    });
}

EXPORT Status cuStreamDestroy_v2(void* handle) {
    return in_context([&] {
        wait_for(end_of(handle));
        state.streams.erase(handle);
        return count_object(-1);
    });
}

EXPORT Status cuStreamWaitEvent(void* stream, Event* event, unsigned) {
    return in_context([&] {
        return controls.ignores_stream_waits
                   ? SUCCESS
                   : queue(stream, [point = *event] { run_until(point); });
    });
}

EXPORT Status cuEventCreate(Event** event, unsigned) {
    return in_context([&] { return *event = new Event, count_object(1); });
}
EXPORT Status cuEventDestroy_v2(Event* event) {
    return in_context([&] { return delete event, count_object(-1); });
}
EXPORT Status cuEventRecord(Event* event, void* stream) {
    return in_context([&] { return *event = end_of(stream), SUCCESS; });
}
EXPORT Status cuEventSynchronize(Event* event) {
    return in_context([&] { return wait_for(*event); });
}

EXPORT Status cuModuleLoadData(std::string** module, const char* ptx) {
    return in_context([&] { return *module = new std::string(ptx), count_object(1); });
}

EXPORT Status cuModuleUnload(std::string* module) {
    return in_context([&] { return delete module, count_object(-1); });
}

EXPORT Status cuModuleGetFunction(const standin::Kernel** kernel, std::string* module,
                                  const char* name) {
    return in_context([&] {
        if (!(*kernel = standin::find_kernel(name))) return NOT_FOUND;
        const std::string parameter =
            name + ("_param_0[" + std::to_string((*kernel)->parameter_bytes)) + "]";
        if (module->find(parameter) == std::string::npos)
            fail("the PTX and the source disagree on a parameter");
        return SUCCESS;
    });
}

EXPORT Status cuLaunchKernel(const standin::Kernel* kernel, unsigned blocks, unsigned grid_y,
                             unsigned grid_z, unsigned threads, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, void* stream, void** parameters, void**) {
    return in_context([&] {
        if (blocks == 0 || blocks >> 31) return INVALID_VALUE;
        if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes)
            fail("only plain launches of one dimension are built");
        std::vector<uint64_t> parameter((kernel->parameter_bytes + 7) / 8);
        std::memcpy(parameter.data(), parameters[0], kernel->parameter_bytes);
        const uint64_t seed = controls.seed * 1000003 + controls.launches++;
        controls.latest_launch_stream = reinterpret_cast<int64_t>(stream);
        return queue(stream,
                     [=] { standin::run_grid(*kernel, parameter.data(), blocks, threads, seed); });
    });
}
