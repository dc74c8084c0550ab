import gc
import itertools
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import boxps
import standin
import warm_python
from boxps._cli import main
from boxps._dataset.loader import loader_of
from helpers import DEVICE, USE_DEVICE, column, multislot_text
from live_results import LiveResults

pytest_plugins = ["stores.bucket", "stores.fixtures"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_COMMON = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("short", max_examples=100, **_COMMON)
settings.register_profile("long", max_examples=3000, **_COMMON)


def pytest_addoption(parser):
    parser.addoption("--results-fd", type=int, help="gets each result as a line of JSON")


def pytest_configure(config):
    settings.load_profile(config.getoption("--hypothesis-profile") or "short")
    exec(USE_DEVICE)
    warm_python.is_enabled = DEVICE == "cpu" and config.getoption("--hypothesis-profile") != "long"
    if (descriptor := config.getoption("--results-fd")) is not None:
        config.pluginmanager.register(LiveResults(descriptor))


@pytest.fixture(scope="session", autouse=True)
def gpu_stays_open():
    """A GPU's context ends with its last user, and each new wrapper would wait for another."""
    if DEVICE != "cpu" and not standin.controls():
        import torch

        torch.zeros(1, device=DEVICE)


def pytest_collection_modifyitems(config, items):
    """With BOXPS_TEST_DEVICE=cuda the same tests run on a GPU, or on the stand-in for one."""
    unwanted = {"cpu_only"} if DEVICE != "cpu" else {"cuda", "standin", "real_gpu"}
    if DEVICE != "cpu":
        unwanted.add("real_gpu" if standin.controls() else "standin")
        if standin.controls() and config.getoption("-m") != "heavy":
            unwanted.add("heavy")
    if config.getoption("--hypothesis-profile") != "long":
        unwanted.add("long")
    is_wanted = {item: not unwanted & {mark.name for mark in item.iter_markers()} for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted[item]])
    items[:] = [item for item in items if is_wanted[item]]


@pytest.fixture(scope="session", autouse=True)
def modules_are_not_collected():
    """Each collection of garbage would go through all of torch, for a third of a second."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def sample(pytestconfig):
    """So many of the cases, evenly spread; in the long profile, all."""
    is_long = pytestconfig.getoption("--hypothesis-profile") == "long"

    def choose(cases, count):
        cases = list(cases)
        if is_long or count >= len(cases):
            return cases
        return [cases[n * len(cases) // count] for n in range(count)]

    return choose


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a new file, and returns its path."""
    numbers = itertools.count()

    def write_file(content, extension=""):
        path = tmp_path / f"part-{next(numbers)}{extension}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def dataset(write):
    """Makes a dataset of MultiSlot text, or of records given as a list of keys for each slot."""

    def make(box, content, slots=("a", "b"), batch_size=1000, load=True, **settings):
        data = boxps.BoxPSDataset(box)
        data.set_use_var([boxps.Slot(slot) if isinstance(slot, str) else slot for slot in slots])
        if not isinstance(content, Path):
            content = write(multislot_text(content) if isinstance(content, list) else content)
        data.set_filelist([content])
        data.set_batch_size(batch_size)
        data.update_settings(**settings)
        if load:
            data.load_into_memory()
        return data

    return make


@pytest.fixture
def read():
    """Loads files or Arrow data on a new wrapper, and returns every slot of every record."""

    def read_slots(source, **settings):
        data = boxps.BoxPSDataset(boxps.BoxWrapper(0, threads=2))
        if isinstance(source, list | str | Path):
            data.set_filelist(source if isinstance(source, list) else [source])
        else:
            data.set_arrow(source)
        data.update_settings(batch_size=1 << 20, **settings)
        data.load_into_memory()
        names = [
            slot.name
            for slot in loader_of(data).read_settings().used_slots()
            if slot.dtype != "text"
        ]
        return {name: column(data, name) for name in names}

    return read_slots


@pytest.fixture
def report(run):
    """The JSON of a `boxps train` that must succeed."""

    def train_to_json(*arguments):
        status, out, error = run("train", *arguments, "--json")
        assert status == 0, error
        return json.loads(out)

    return train_to_json


@pytest.fixture
def box():
    wrapper = boxps.BoxWrapper(4, 0, threads=2)
    yield wrapper
    wrapper.finalize()


@pytest.fixture
def torch_device():
    """A device whose tensors the kernels use in place, with a stream that is not the default."""
    import torch

    from standin.tensors import on_gpus

    with on_gpus(0x1230) if standin.controls() else torch.cuda.stream(torch.cuda.Stream()):
        yield "cuda"


@pytest.fixture
def hook():
    """Registers a function for the length of a test, and returns its id."""
    ids = []

    def register(function):
        ids.append(f"hook {len(ids)}")
        boxps.hooks.register(ids[-1], function)
        return ids[-1]

    yield register
    for unique_id in ids:
        boxps.hooks.unregister(unique_id)


@pytest.fixture
def pipe(tmp_path):
    """A named pipe. A load that reads it lasts for as long as the test wants."""
    path = tmp_path / "pipe"
    os.mkfifo(path)
    return path


@pytest.fixture(scope="session")
def real_data():
    if "BOXPS_DATA" not in os.environ:
        pytest.skip("BOXPS_DATA does not name a folder of public click logs")
    return Path(os.environ["BOXPS_DATA"])


@pytest.fixture
def criteo(write, real_data):
    """The arguments that train on four fifths of the Criteo sample, and test on the rest."""
    lines = (real_data / "criteo" / "criteo_merged.tsv").read_text().splitlines(keepends=True)
    return write("".join(lines[:30_157])), "--test", write("".join(lines[-7540:]))


@pytest.fixture
def run(capsys):
    """Runs a command, and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run_command
