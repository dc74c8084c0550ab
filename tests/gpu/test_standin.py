"""What only the stand-in can show: a driver that fails, and what leaks."""

import ctypes
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import boxps
from boxps._batch import state_of
from boxps._cli import main
from boxps._engine.engine import engine_of
from boxps._engine.pulls import DeviceArray, Gradient, Pull
from boxps.torch import Embedding
from helpers import random_records, run_python, sgd_box, sweep, train

pytestmark = pytest.mark.standin


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("driver_version", 11080, "too old: it has CUDA 11.8, but boxps needs 12.0"),
        ("devices", 0, "no device cuda:0: the driver sees 0 GPU"),
        ("capability", 6, "compute capability 6.0, but boxps needs 7.0"),
    ],
)
def test_an_unfit_machine_is_an_error_that_the_doctor_shows(controls, capsys, name, value, message):
    setattr(controls, name, value)
    with pytest.raises(boxps.DeviceError, match=message):
        boxps.BoxWrapper()
    assert main(["doctor"]) == 0
    assert ("0 GPU(s)" if name == "devices" else message) in capsys.readouterr().out


def test_the_doctor_lists_the_driver_and_each_gpu(controls, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    gpu = {
        "name": "stand-in",
        "capability": "9.0",
        "bytes": 16 << 30,
        "bf16": True,
        "problem": None,
    }
    assert report["driver"] == "12.4"
    assert report["devices"] == [{"device": f"cuda:{n}", **gpu} for n in range(2)]
    assert boxps.BoxWrapper(device="cuda:1").device == "cuda:1"


def test_each_allocation_may_fail_and_the_call_can_be_made_again(controls, dataset):
    def run():
        failures = []

        def retried(call):
            try:
                return call()
            except boxps.DeviceError as error:
                failures.append(str(error))
                return call()

        box = retried(lambda: boxps.BoxWrapper(5))
        data = dataset(box, random_records(0, 700), batch_size=300)
        retried(data.begin_pass)
        for batch in data:
            pooled = retried(lambda batch=batch: box.pull(batch))
            retried(lambda batch=batch, pooled=pooled: box.push(batch, pooled + 1))
        data.end_pass()
        return box.table.fingerprint(), failures

    expected, messages = run()[0], []
    for allowed in range(100):
        controls.allocations_until_failure = allowed
        fingerprint, failures = run()
        messages += failures
        assert fingerprint == expected
        if controls.allocations_until_failure >= 0:
            break
    for subject in ("pin host memory", "a wrapper needs", "this batch needs"):
        assert any(subject in message for message in messages)


def test_a_lost_gpu_ends_the_pass_and_leaves_the_table_as_it_began(controls, dataset):
    box = boxps.BoxWrapper(4)
    train(box, dataset(box, [[[1], [2]]]))
    before, data = box.table.fingerprint(), dataset(box, [[[1], [3]]])
    data.begin_pass()
    sweep(box, data)
    controls.is_lost = 1
    with pytest.raises(boxps.DeviceError, match="ILLEGAL_ADDRESS"):
        sweep(box, data)
    with pytest.raises(boxps.DeviceError, match="the pass has ended"):
        data.end_pass()
    assert (box.table.fingerprint(), len(box.table)) == (before, 2)


def test_memory_goes_back_at_the_end_of_a_pass_and_all_of_it_at_finalize(controls, dataset):
    start, box = (controls.live_objects, controls.live_bytes), boxps.BoxWrapper(64)
    data, levels = dataset(box, random_records(0, 3000), batch_size=10), []
    for _ in range(3):
        train(box, data)
        levels.append(controls.live_bytes - start[1])
    data.begin_pass()
    assert controls.live_bytes - start[1] > 10 * levels[0]
    copied = controls.bytes_to_host
    box.finalize()
    assert (len(set(levels)), (controls.live_objects, controls.live_bytes)) == (1, start)
    assert controls.bytes_to_host == copied, "a pass without a push has nothing to bring back"


@pytest.mark.parametrize("is_open", [False, True])
def test_finalize_waits_for_the_whole_gpu_at_most_once(controls, dataset, is_open):
    box = boxps.BoxWrapper(4)
    data = dataset(box, random_records(0, 100))
    train(box, data)
    if is_open:
        data.begin_pass()
        sweep(box, data)
    before = controls.context_syncs
    box.finalize()
    assert controls.context_syncs - before == is_open


def test_memory_outlives_a_pull_that_is_still_queued(controls, dataset):
    box, out = sgd_box(0, keys=[5, 6]), np.zeros(2, np.float32)
    data = dataset(box, [[[5], [6]]])
    data.begin_pass()
    (batch,) = data
    engine_of(box).native.pull_on_device(
        Pull(state_of(batch).native, None, None, False), DeviceArray(out.ctypes.data, 2, 0x1230)
    )
    assert not out.any()
    data.end_pass()
    assert out.tolist() == box.table.pull([5, 6])[:, 2].tolist()


def test_a_toolkit_s_stub_in_front_of_the_driver_is_named(tmp_path):
    (stubs := tmp_path / "cuda 13" / "stubs").mkdir(parents=True)
    # As in NVIDIA's, every function gives CUDA_ERROR_STUB_LIBRARY.
    names = ("cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString")
    source = "".join(f'extern "C" int {name}() {{ return 34; }}' for name in names)
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-"]
    subprocess.run([*compiler, "-o", stubs / "libcuda.so"], input=source, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": f"{stubs}:{os.environ['LD_LIBRARY_PATH']}"}
    out = subprocess.check_output([sys.executable, "-m", "boxps", "doctor"], env=environment)
    assert f"driver: {stubs}/libcuda.so is a CUDA toolkit's stub" in out.decode()


def test_the_thread_s_own_context_is_left_as_it_was():
    script = """
        import ctypes
        boxps.BoxWrapper(4).finalize()
        context = ctypes.c_void_p(1)
        ctypes.CDLL("libcuda.so").cuCtxGetCurrent(ctypes.byref(context))
        print(context.value)
    """
    assert run_python(script) == "None\n"


def test_a_step_that_ran_out_of_memory_keeps_its_gradients_for_another_try(controls, dataset):
    box = boxps.BoxWrapper(4)
    data, embedding = dataset(box, random_records(0, 100)), Embedding(box)
    data.begin_pass()
    embedding(*data).sum().backward()
    controls.memory_bytes = controls.live_bytes
    with pytest.raises(boxps.DeviceError, match="out of memory"):
        embedding.step()
    controls.memory_bytes *= 100
    embedding.step()
    assert len(box.table) == len({key for a, b in random_records(0, 100) for key in a + b})


def test_a_push_comes_after_the_work_that_its_caller_s_stream_already_has(controls, dataset):
    box = sgd_box(0)
    data, driver, stream = dataset(box, [[[5], [6]]]), ctypes.CDLL("libcuda.so"), 0x1230
    data.begin_pass()
    (batch,) = data
    address = ctypes.c_uint64()
    driver.cuCtxPushCurrent_v2(None)
    driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(8))
    # The memory holds NaNs until this has run. Four such bytes are about 0.747.
    driver.cuMemsetD8Async(address, 0x3F, ctypes.c_size_t(8), ctypes.c_void_p(stream))
    pull = Pull(state_of(batch).native, None, None, False)
    engine_of(box).native.push(
        [Gradient(pull, DeviceArray(address.value, 2, stream))], True, 1.0, None
    )
    driver.cuMemFree_v2(address)
    driver.cuCtxPopCurrent_v2(None)
    np.testing.assert_allclose(box.pull(batch)[0, :, 2], -0.747, atol=1e-3)


def test_a_child_forked_after_cuda_was_used_is_told_so():
    script = """
        import os, warnings
        box = boxps.BoxWrapper(4)
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            try:
                boxps.BoxWrapper(4)
            except boxps.DeviceError as error:
                print("forked" in str(error))
        else:
            print(os.wait()[1])
    """
    assert run_python(script) == "True\n0\n"
