// Capturing a stream's work into a graph, what is illegal meanwhile, and replaying it.

#include <utility>

#include "driver.h"

namespace standin {
namespace {

// Those that have not ended.
auto& captures = *new std::set<std::shared_ptr<Capture>>;
thread_local CaptureMode thread_mode = CaptureMode::Global;
int64_t live_graphs = 0;

template <class Predicate>
Status invalidate_captures(Status cause, Predicate is_disturbed) {
    Status status = SUCCESS;
    for (const auto& capture : captures) {
        if (is_disturbed(*capture)) status = capture->invalidate(cause);
    }
    return status;
}

bool is_own(const Capture& capture) { return capture.thread == std::this_thread::get_id(); }

Status launch_nodes(const Graph& graph, void* handle, size_t first, size_t end) {
    Stream& stream = *stream_of(handle);
    if (stream.captured.is_open())
        return stream.captured.capture->invalidate(STREAM_CAPTURE_UNSUPPORTED);
    for (size_t node = first; node < std::min(end, graph.nodes.size()); ++node) {
        if (Status refusal = queue(handle, graph.nodes[node])) return refusal;
    }
    controls.graph_launches += first == 0;
    return SUCCESS;
}

}  // namespace

Graph::Graph() { ++live_graphs; }
Graph::~Graph() { --live_graphs; }
bool has_graphs() { return live_graphs > 0; }

// Allocating, freeing, and waiting for or querying what is not being captured.
Status check_unsafe_call() {
    return invalidate_captures(STREAM_CAPTURE_UNSUPPORTED, [](const Capture& capture) {
        if (thread_mode == CaptureMode::Relaxed) return false;
        if (is_own(capture)) return capture.mode != CaptureMode::Relaxed;
        return thread_mode == CaptureMode::Global && capture.mode == CaptureMode::Global;
    });
}

// It would wait for the capturing stream too, so no thread may make it, in any mode.
Status check_context_wait() {
    return invalidate_captures(STREAM_CAPTURE_UNSUPPORTED, [](const Capture&) { return true; });
}

Status check_stream_use(const Stream& stream) {
    if (stream.captured.is_open() && stream.captured.capture->is_invalid)
        return STREAM_CAPTURE_INVALIDATED;
    return invalidate_captures(STREAM_CAPTURE_IMPLICIT, [&](const Capture& capture) {
        return !stream.handle && capture.origin->is_blocking;
    });
}

Status capture_work(Stream& stream, Work work) {
    std::vector<Work>& nodes = stream.captured.capture->graph->nodes;
    stream.captured.nodes.insert(nodes.size());
    nodes.push_back(std::move(work));
    return SUCCESS;
}

// A stream that waits for a captured event joins that capture.
Status capture_wait(Stream& stream, const Event& event) {
    CapturePoint& own = stream.captured;
    const CapturePoint& awaited = event.captured;
    if (!awaited.is_open())
        return own.is_open() ? own.capture->invalidate(STREAM_CAPTURE_ISOLATION) : CAPTURED_EVENT;
    if (!stream.handle) return awaited.capture->invalidate(STREAM_CAPTURE_IMPLICIT);
    if (!own.is_open()) own = {awaited.capture};
    if (own.capture != awaited.capture)
        return own.capture->invalidate(awaited.capture->invalidate(STREAM_CAPTURE_MERGE));
    own.nodes.insert(awaited.nodes.begin(), awaited.nodes.end());
    return SUCCESS;
}

EXPORT Status cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
    if (unsigned(*mode) > unsigned(CaptureMode::Relaxed)) return INVALID_VALUE;
    return std::swap(*mode, thread_mode), SUCCESS;
}

EXPORT Status cuStreamBeginCapture_v2(void* handle, CaptureMode mode) {
    return in_context([&] {
        Stream& stream = *stream_of(handle);
        if (unsigned(mode) > unsigned(CaptureMode::Relaxed)) return INVALID_VALUE;
        if (!stream.handle) return STREAM_CAPTURE_UNSUPPORTED;
        if (stream.captured.is_open()) return ILLEGAL_STATE;
        const auto capture = std::make_shared<Capture>();
        *capture = {mode, std::this_thread::get_id(), &stream, std::make_unique<Graph>()};
        stream.captured = {capture};
        return captures.insert(capture), SUCCESS;
    });
}

EXPORT Status cuStreamEndCapture(void* handle, Graph** result) {
    return in_context([&] {
        *result = nullptr;
        Stream& stream = *stream_of(handle);
        if (!stream.captured.is_open()) return ILLEGAL_STATE;
        const std::shared_ptr<Capture> capture = stream.captured.capture;
        if (capture->origin != &stream) return capture->invalidate(STREAM_CAPTURE_UNMATCHED);
        if (capture->mode != CaptureMode::Relaxed && !is_own(*capture))
            return capture->invalidate(STREAM_CAPTURE_WRONG_THREAD);
        std::unique_ptr<Graph> graph = std::move(capture->graph);
        captures.erase(capture);
        if (capture->is_invalid) return STREAM_CAPTURE_INVALIDATED;
        if (stream.captured.nodes.size() < graph->nodes.size()) return STREAM_CAPTURE_UNJOINED;
        return *result = graph.release(), count_object(1);
    });
}

EXPORT Status cuStreamIsCapturing(void* handle, int* status) {
    return in_context([&] {
        constexpr int NONE = 0, ACTIVE = 1, INVALIDATED = 2;
        const Stream& stream = *stream_of(handle);
        for (const auto& capture : captures) {
            if (!stream.handle && capture->origin->is_blocking) return STREAM_CAPTURE_IMPLICIT;
        }
        const CapturePoint& point = stream.captured;
        *status = !point.is_open() ? NONE : point.capture->is_invalid ? INVALIDATED : ACTIVE;
        return SUCCESS;
    });
}

EXPORT Status cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph, uint64_t) {
    return in_context([&] {
        if (!graph) return INVALID_VALUE;
        (*executable = new Graph)->nodes = graph->nodes;
        return count_object(1);
    });
}

EXPORT Status cuGraphLaunch(const Graph* executable, void* stream) {
    return in_context([&] { return launch_nodes(*executable, stream, 0, SIZE_MAX); });
}

EXPORT Status cuGraphDestroy(Graph* graph) {
    return in_context([&] { return graph ? (delete graph, count_object(-1)) : INVALID_VALUE; });
}

EXPORT Status cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }

// An empty node holds the place of one of torch's operations. The graph is then launched in parts,
// and torch's stand-in runs its operations between them.
EXPORT Status standin_capture_placeholder(void* handle, size_t* node) {
    return in_context([&] {
        const CapturePoint& point = stream_of(handle)->captured;
        if (!point.is_open()) return ILLEGAL_STATE;
        *node = point.capture->graph->nodes.size();
        return queue(handle, {[] {}});
    });
}

EXPORT Status standin_launch_nodes(const Graph* graph, void* stream, size_t first, size_t end) {
    return in_context([&] { return launch_nodes(*graph, stream, first, end); });
}

}  // namespace standin
