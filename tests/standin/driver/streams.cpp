// Streams and events. Work stays queued until something waits for it.

#include <sys/mman.h>

#include <map>

#include "driver.h"

namespace standin {
namespace {

auto& streams = *new std::map<void*, std::shared_ptr<Stream>>;

Event end_of(void* handle) {
    const std::shared_ptr<Stream>& stream = stream_of(handle);
    return {stream, stream->done + stream->waiting.size()};
}

bool has_passed(const Event& event) {
    return !event.stream || event.stream->done >= event.position;
}

void run_until(const Event& event) {
    for (; !has_passed(event); ++event.stream->done) {
        event.stream->waiting.front()();
        event.stream->waiting.pop_front();
    }
}

Status finish(const Event& event) {
    if (!has_passed(event)) {
        protect_device_memory(PROT_READ | PROT_WRITE);
        run_until(event);
        protect_device_memory(PROT_NONE);
    }
    return controls.is_lost ? ILLEGAL_ADDRESS : SUCCESS;
}

// The event is a copy, since it may be recorded again while this thread is paused.
Status block_until(Event event) {
    if (!event.stream) return finish({});
    begin_host_wait();
    return finish(is_wait_ignored(nullptr, *event.stream) ? Event{} : event);
}

Status check_host_use(const Event& event) {
    const auto& capture = event.captured.capture;
    return capture ? capture->invalidate(CAPTURED_EVENT) : check_unsafe_call();
}

Status check_host_use(Stream& stream) {
    if (stream.captured.is_open())
        return stream.captured.capture->invalidate(STREAM_CAPTURE_UNSUPPORTED);
    if (Status refusal = check_stream_use(stream)) return refusal;
    return check_unsafe_call();
}

}  // namespace

const std::shared_ptr<Stream>& stream_of(void* handle) {
    // CU_STREAM_LEGACY is another name for the default stream.
    if (handle == reinterpret_cast<void*>(1)) handle = nullptr;
    std::shared_ptr<Stream>& stream = streams[handle];
    if (!stream) stream.reset(new Stream{handle});
    return stream;
}

Status queue(void* handle, Work work) {
    Stream& stream = *stream_of(handle);
    if (Status refusal = check_stream_use(stream)) return refusal;
    if (stream.captured.is_open()) return capture_work(stream, std::move(work));
    controls.launches += work.launches;
    controls.bytes_to_device += work.bytes_to_device;
    controls.bytes_to_host += work.bytes_to_host;
    if (work.launches) controls.latest_launch_stream = reinterpret_cast<int64_t>(handle);
    stream.waiting.push_back(std::move(work.run));
    return controls.is_eager && stream.number < 0 ? finish(end_of(handle)) : SUCCESS;
}

EXPORT Status cuCtxSynchronize() {
    return in_context([] {
        if (Status refusal = check_context_wait()) return refusal;
        ++controls.context_syncs;
        begin_host_wait();
        for (auto& [handle, stream] : streams) finish(end_of(handle));
        return finish({});
    });
}

EXPORT Status cuStreamCreate(void** handle, unsigned flags) {
    return in_context([&] {
        constexpr unsigned NON_BLOCKING = 1;
        const auto stream = std::make_shared<Stream>();
        *stream = {stream.get(), number_new_stream(), !(flags & NON_BLOCKING)};
        streams[*handle = stream.get()] = stream;
        return count_object(1);
    });
}

EXPORT Status cuStreamDestroy_v2(void* handle) {
    return in_context([&] {
        if (stream_of(handle)->captured.is_open()) fail("a stream is destroyed while it captures");
        finish(end_of(handle));
        streams.erase(handle);
        return count_object(-1);
    });
}

EXPORT Status cuStreamSynchronize(void* handle) {
    return in_context([&] {
        if (Status refusal = check_host_use(*stream_of(handle))) return refusal;
        return block_until(end_of(handle));
    });
}

EXPORT Status cuStreamWaitEvent(void* handle, Event* event, unsigned flags) {
    return in_context([&] {
        if (flags) fail("a graph's wait for an external event is not built");
        Stream& stream = *stream_of(handle);
        if (Status refusal = check_stream_use(stream)) return refusal;
        if (!event->stream) return SUCCESS;
        if (stream.captured.is_open() || event->captured.capture)
            return capture_wait(stream, *event);
        if (is_wait_ignored(&stream, *event->stream)) return SUCCESS;
        return queue(handle, {[point = *event] { run_until(point); }});
    });
}

EXPORT Status cuEventCreate(Event** event, unsigned) {
    return in_context([&] { return *event = new Event, count_object(1); });
}

EXPORT Status cuEventDestroy_v2(Event* event) {
    return in_context([&] { return delete event, count_object(-1); });
}

EXPORT Status cuEventRecord(Event* event, void* handle) {
    return in_context([&] {
        const Stream& stream = *stream_of(handle);
        if (Status refusal = check_stream_use(stream)) return refusal;
        *event = end_of(handle);
        if (stream.captured.is_open()) event->captured = stream.captured;
        return SUCCESS;
    });
}

EXPORT Status cuEventSynchronize(Event* event) {
    return in_context([&] {
        if (Status refusal = check_host_use(*event)) return refusal;
        return block_until(*event);
    });
}

// The first look finds queued work not done. The second runs it, so that polling comes to an end.
EXPORT Status cuEventQuery(Event* event) {
    return in_context([&] {
        if (Status refusal = check_host_use(*event)) return refusal;
        if (has_passed(*event) || event->was_queried) return finish(*event);
        return event->was_queried = true, NOT_READY;
    });
}

}  // namespace standin
