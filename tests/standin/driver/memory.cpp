// Device memory, pinned memory, and copies between them.

#include <sys/mman.h>

#include <cstring>
#include <map>

#include "driver.h"

namespace standin {
namespace {

constexpr size_t PAGE = 4096;

struct Allocation {
    char* pages;
    size_t page_bytes, bytes;
};

auto& allocations = *new std::map<Address, Allocation>;
auto& pinned = *new std::map<Address, size_t>;

void check_pinned(const void* host, size_t bytes) {
    const Address start = reinterpret_cast<Address>(host);
    auto after = pinned.upper_bound(start);
    if (after == pinned.begin() || (--after)->first + after->second < start + bytes) {
        fail("an asynchronous copy uses memory that is not pinned");
    }
}

bool may_allocate() {
    return controls.allocations_until_failure < 0 || controls.allocations_until_failure-- > 0;
}

// While a graph may still name them, the addresses are not given out again. So a replay that
// touches them crashes.
void release(void* start, size_t bytes) {
    static auto& reserved = *new std::map<void*, size_t>;
    mmap(start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    reserved[start] = bytes;
    if (has_graphs()) return;
    for (auto [address, length] : reserved) munmap(address, length);
    reserved.clear();
}

void* on_host(Address address) { return reinterpret_cast<void*>(address); }

}  // namespace

void protect_device_memory(int access) {
    for (auto& [address, memory] : allocations) mprotect(memory.pages, memory.page_bytes, access);
}

EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    return in_context([&] {
        *total = controls.memory_bytes, *free = *total - controls.live_bytes;
        return SUCCESS;
    });
}

EXPORT Status cuMemAlloc_v2(Address* address, size_t bytes) {
    return in_context([&] {
        if (Status refusal = check_unsafe_call()) return refusal;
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
        allocations[*address] = {pages, page_bytes, bytes};
        controls.live_bytes += bytes;
        return count_object(1);
    });
}

EXPORT Status cuMemFree_v2(Address address) {
    return in_context([&] {
        if (Status refusal = check_unsafe_call()) return refusal;
        const auto entry = allocations.extract(address);
        if (!entry) fail("memory is freed that is not allocated");
        release(entry.mapped().pages - PAGE, entry.mapped().page_bytes + 2 * PAGE);
        controls.live_bytes -= entry.mapped().bytes;
        return count_object(-1);
    });
}

EXPORT Status cuMemHostAlloc(void** host, size_t bytes, unsigned) {
    return in_context([&] {
        if (Status refusal = check_unsafe_call()) return refusal;
        if (!may_allocate()) return OUT_OF_MEMORY;
        *host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (*host == MAP_FAILED) return OUT_OF_MEMORY;
        madvise(*host, bytes, MADV_HUGEPAGE);
        pinned[reinterpret_cast<Address>(*host)] = bytes;
        return count_object(1);
    });
}

EXPORT Status cuMemFreeHost(void* host) {
    return in_context([&] {
        if (Status refusal = check_unsafe_call()) return refusal;
        release(host, pinned.extract(reinterpret_cast<Address>(host)).mapped());
        return count_object(-1);
    });
}

EXPORT Status cuMemsetD8Async(Address target, unsigned char value, size_t bytes, void* stream) {
    const Work work{[=] { std::memset(on_host(target), value, bytes); }};
    return in_context([&] { return queue(stream, work); });
}

EXPORT Status cuMemcpyHtoDAsync_v2(Address target, const void* host, size_t bytes, void* stream) {
    Work work{[=] { std::memcpy(on_host(target), host, bytes); }};
    work.bytes_to_device = bytes;
    return in_context([&] { return check_pinned(host, bytes), queue(stream, work); });
}

EXPORT Status cuMemcpyDtoHAsync_v2(void* host, Address source, size_t bytes, void* stream) {
    Work work{[=] { std::memcpy(host, on_host(source), bytes); }};
    work.bytes_to_host = bytes;
    return in_context([&] { return check_pinned(host, bytes), queue(stream, work); });
}

EXPORT Status cuMemcpyDtoDAsync_v2(Address target, Address source, size_t bytes, void* stream) {
    if (target < source + bytes && source < target + bytes) fail("a copy overlaps itself");
    const Work work{[=] { std::memcpy(on_host(target), on_host(source), bytes); }};
    return in_context([&] { return queue(stream, work); });
}

}  // namespace standin
