"""The stand-in's captures, with CUDA's rules, and its controls of waits."""

import ctypes
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

import pytest

import standin
from helpers import wait_until

pytestmark = pytest.mark.standin

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
NOT_READY, ILLEGAL_STATE = 600, 401
UNSUPPORTED, INVALIDATED, MERGE, UNMATCHED, UNJOINED = range(900, 905)
ISOLATION, IMPLICIT, CAPTURED_EVENT, WRONG_THREAD = range(905, 909)
ONE = c_size_t(1)


class Gpu:
    """Two streams, an event, and a byte on each side. Other attributes are the driver's calls."""

    def __init__(self):
        self.driver, self.made = ctypes.CDLL("libcuda.so"), []
        self.main, self.side = self.stream(), self.stream()
        self.event = self.make("EventCreate", "EventDestroy_v2", 0)
        self.device = self.make("MemAlloc_v2", "MemFree_v2", ONE)
        self.host = self.make("MemHostAlloc", "MemFreeHost", ONE, 0)
        self.byte = ctypes.c_uint8.from_address(self.host.value)

    def __getattr__(self, name):
        def call(*arguments):
            self.driver.cuCtxPushCurrent_v2(None)
            status = getattr(self.driver, f"cu{name}")(*arguments)
            self.driver.cuCtxPopCurrent_v2(None)
            return status

        return call

    def try_to_make(self, create, destroy, *arguments):
        if not (status := getattr(self, create)(byref(handle := c_void_p()), *arguments)):
            self.made.append((destroy, handle))
        return status

    def make(self, *arguments):
        assert self.try_to_make(*arguments) == 0
        return self.made[-1][1]

    def stream(self, flags=1):
        return self.make("StreamCreate", "StreamDestroy_v2", flags)

    def fill(self, stream, value=1):
        return self.MemsetD8Async(self.device, value, ONE, stream)

    def download(self, stream):
        return self.MemcpyDtoHAsync_v2(self.host, self.device, ONE, stream)

    def order(self, first, second):
        return self.EventRecord(self.event, first) or self.StreamWaitEvent(second, self.event, 0)

    def end(self, stream):
        """If the capture is good, `graph` is what it recorded."""
        if not (status := self.StreamEndCapture(stream, byref(graph := c_void_p()))):
            self.graph = self.make(
                "GraphInstantiateWithFlags", "GraphExecDestroy", graph, c_uint64()
            )
            self.GraphDestroy(graph)
        return status


@pytest.fixture
def controls():
    controls = standin.controls()
    standin.reset_wait_kinds()
    yield controls
    controls.ignored_wait_kind, controls.pauses_other_threads = -1, 0


@pytest.fixture
def gpu(controls):
    before, gpu = controls.live_objects, Gpu()
    yield gpu
    gpu.CtxSynchronize()
    for destroy, handle in gpu.made:
        getattr(gpu, destroy)(handle)
    assert controls.live_objects == before


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_captured_work_runs_and_counts_only_at_each_replay(gpu, controls):
    other = gpu.make("MemAlloc_v2", "MemFree_v2", ONE)
    before = controls.bytes_to_device, controls.graph_launches
    gpu.StreamBeginCapture_v2(gpu.main, GLOBAL)
    gpu.MemcpyHtoDAsync_v2(other, gpu.host, ONE, gpu.main)
    gpu.order(gpu.main, gpu.side)
    gpu.StreamIsCapturing(gpu.side, byref(is_capturing := ctypes.c_int()))
    gpu.MemcpyDtoDAsync_v2(gpu.device, other, ONE, gpu.side)
    gpu.order(gpu.side, gpu.main)
    assert (is_capturing.value, gpu.end(gpu.main)) == (1, 0)
    seen = []
    for value in (4, 5, 6):
        gpu.byte.value = value
        if value > 4:
            gpu.GraphLaunch(gpu.graph, gpu.side)
        gpu.download(gpu.side)
        gpu.StreamSynchronize(gpu.side)
        seen.append(gpu.byte.value)
    assert seen == [0xFF, 5, 6]
    assert (controls.bytes_to_device - before[0], controls.graph_launches - before[1]) == (2, 2)


# In every mode. The event has been recorded before the capture.
ILLEGAL = {
    "outer event": (lambda gpu: gpu.StreamWaitEvent(gpu.main, gpu.event, 0), ISOLATION),
    "stream wait": (lambda gpu: gpu.StreamSynchronize(gpu.main), UNSUPPORTED),
    "context wait": (lambda gpu: on_another_thread(gpu.CtxSynchronize), UNSUPPORTED),
    "event wait": (
        lambda gpu: gpu.EventRecord(gpu.event, gpu.main) or gpu.EventSynchronize(gpu.event),
        CAPTURED_EVENT,
    ),
    "event query": (
        lambda gpu: gpu.EventRecord(gpu.event, gpu.main) or gpu.EventQuery(gpu.event),
        CAPTURED_EVENT,
    ),
    "default stream": (lambda gpu: gpu.order(gpu.main, None), IMPLICIT),
    "end elsewhere": (lambda gpu: gpu.order(gpu.main, gpu.side) or gpu.end(gpu.side), UNMATCHED),
    "merge": (
        lambda gpu: (
            gpu.StreamBeginCapture_v2(gpu.side, RELAXED),
            gpu.order(gpu.side, gpu.main),
            gpu.end(gpu.side),
        )[1],
        MERGE,
    ),
}


@pytest.mark.parametrize("name", ILLEGAL)
def test_an_illegal_call_invalidates_the_capture(gpu, name):
    work, error = ILLEGAL[name]
    gpu.EventRecord(gpu.event, gpu.side)
    gpu.StreamBeginCapture_v2(gpu.main, RELAXED)
    statuses = work(gpu), gpu.fill(gpu.main), gpu.end(gpu.main), gpu.fill(gpu.main)
    assert statuses == (error, INVALIDATED, INVALIDATED, 0)


@pytest.mark.parametrize(
    ("mode", "thread_mode", "is_other_thread", "is_refused"),
    [
        (GLOBAL, GLOBAL, False, True),
        (GLOBAL, GLOBAL, True, True),
        (GLOBAL, THREAD_LOCAL, False, True),
        (GLOBAL, THREAD_LOCAL, True, False),
        (GLOBAL, RELAXED, False, False),
        (THREAD_LOCAL, GLOBAL, False, True),
        (THREAD_LOCAL, GLOBAL, True, False),
        (RELAXED, GLOBAL, False, False),
    ],
)
def test_the_modes_decide_on_unsafe_calls(gpu, mode, thread_mode, is_other_thread, is_refused):
    def unsafe_calls():
        gpu.ThreadExchangeStreamCaptureMode(byref(before := ctypes.c_int(thread_mode)))
        statuses = {
            gpu.try_to_make("MemAlloc_v2", "MemFree_v2", ONE),
            gpu.try_to_make("MemHostAlloc", "MemFreeHost", ONE, 0),
            gpu.EventSynchronize(gpu.event),
            gpu.StreamSynchronize(gpu.side),
        }
        gpu.ThreadExchangeStreamCaptureMode(byref(before))
        return statuses | ({gpu.MemFree_v2(gpu.device)} if is_refused else set())

    gpu.StreamBeginCapture_v2(gpu.main, mode)
    statuses = on_another_thread(unsafe_calls) if is_other_thread else unsafe_calls()
    assert (statuses, gpu.end(gpu.main)) == (
        ({UNSUPPORTED}, INVALIDATED) if is_refused else ({0}, 0)
    )


def test_a_capture_begins_and_ends_by_the_rules(gpu):
    assert (gpu.StreamBeginCapture_v2(None, GLOBAL), gpu.end(gpu.main)) == (
        UNSUPPORTED,
        ILLEGAL_STATE,
    )
    gpu.StreamBeginCapture_v2(gpu.main, GLOBAL)
    statuses = gpu.StreamBeginCapture_v2(gpu.main, GLOBAL), gpu.fill(None)
    gpu.order(gpu.main, gpu.side)
    gpu.fill(gpu.side)
    assert (*statuses, gpu.end(gpu.main)) == (ILLEGAL_STATE, 0, UNJOINED)
    assert gpu.StreamWaitEvent(gpu.side, gpu.event, 0) == CAPTURED_EVENT
    gpu.StreamBeginCapture_v2(gpu.main, THREAD_LOCAL)
    status = on_another_thread(lambda: gpu.end(gpu.main))
    assert (status, gpu.end(gpu.main)) == (WRONG_THREAD, INVALIDATED)
    gpu.StreamBeginCapture_v2(blocking := gpu.stream(flags=0), RELAXED)
    assert (gpu.fill(None), gpu.end(blocking)) == (IMPLICIT, INVALIDATED)


def test_a_replay_that_touches_freed_memory_crashes_though_more_has_been_allocated():
    script = """
from ctypes import *
driver, (memory, graph, stream) = CDLL("libcuda.so"), map(c_void_p, (0, 0, 0x1230))
driver.cuCtxPushCurrent_v2(None)
driver.cuMemAlloc_v2(byref(memory), c_size_t(1))
driver.cuStreamBeginCapture_v2(stream, 0)
driver.cuMemsetD8Async(memory, 0, c_size_t(1), stream)
driver.cuStreamEndCapture(stream, byref(graph))
driver.cuGraphInstantiateWithFlags(byref(graph), graph, c_uint64())
for _ in range(2):
    print(driver.cuGraphLaunch(graph, stream), driver.cuCtxSynchronize(), flush=True)
    driver.cuMemFree_v2(memory)
    driver.cuMemAlloc_v2(byref(memory), c_size_t(1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("0 0\n", -signal.SIGSEGV)


def test_polling_finds_work_unfinished_and_then_finished(gpu):
    gpu.download(gpu.main)
    gpu.EventRecord(gpu.event, gpu.main)
    seen = [(gpu.EventQuery(gpu.event), gpu.byte.value) for _ in range(2)]
    assert seen == [(NOT_READY, 0), (0, 0xFF)]


def test_waits_are_counted_and_other_threads_can_be_held_in_theirs(gpu, controls):
    before = controls.host_waits, controls.main_thread_waits
    gpu.EventSynchronize(gpu.event)
    gpu.download(gpu.main)
    gpu.EventRecord(gpu.event, gpu.main)
    controls.pauses_other_threads = 1
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(gpu.EventSynchronize, gpu.event)
        wait_until(lambda: controls.paused_threads == 1)
        meanwhile = gpu.StreamSynchronize(gpu.side), waiting.done(), gpu.byte.value
        controls.pauses_other_threads = 0
    assert (meanwhile, controls.paused_threads, gpu.byte.value) == ((0, False, 0), 0, 0xFF)
    assert (controls.host_waits - before[0], controls.main_thread_waits - before[1]) == (2, 1)


def test_each_kind_of_wait_can_be_left_out(gpu, controls):
    def value_read(value):
        foreign = c_void_p(0x1230)
        gpu.CtxSynchronize()
        gpu.fill(gpu.side, value)
        gpu.order(gpu.side, gpu.side)
        gpu.order(gpu.side, foreign)
        gpu.order(foreign, gpu.main)
        gpu.download(gpu.main)
        gpu.StreamSynchronize(gpu.main)
        return gpu.byte.value

    assert value_read(9) == 9
    assert standin.wait_kinds() == [
        "foreign stream 0x1230 waits for stream 1",
        "stream 0 waits for foreign stream 0x1230",
        "the host waits for stream 0",
    ]
    for kind in range(3):
        controls.ignored_wait_kind = kind
        assert value_read(kind) != kind
