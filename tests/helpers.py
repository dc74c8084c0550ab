import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

import boxps
import warm_python

GOLDEN = Path(__file__).parent / "golden"
DEVICE = os.environ.get("BOXPS_TEST_DEVICE", "cpu")
# Makes that device the default, here and in each script that a test runs.
USE_DEVICE = f"""
import warnings
import boxps._cli.options
warnings.filterwarnings("ignore", "this torch cannot use CUDA")
boxps._cli.options.DEFAULT_DEVICE = {DEVICE!r}
for kind in (boxps.BoxWrapper, boxps.trainer.Trainer):
    kind.__init__.__kwdefaults__["device"] = {DEVICE!r}
"""
LABEL = boxps.Slot("label", "float32", dense=1)


def free_addresses(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def key_of(space, text):
    return xxhash.xxh3_64_intdigest(text.encode(), xxhash.xxh3_64_intdigest(space.encode()))


def keyed(space, *records):
    """The keys of records that each have one text, or a list of them."""
    bags = [[record] if isinstance(record, str) else record for record in records]
    return [[key_of(space, text) for text in bag] for bag in bags]


def multislot_text(records):
    lines = (" ".join(str(n) for bag in record for n in (len(bag), *bag)) for record in records)
    return "".join(f"{line}\n" for line in lines)


def random_records(seed, count, slots=2, keys=3000, most=3):
    """Skewed keys, shared between slots, in bags that may be empty."""
    random = np.random.default_rng(seed)
    sizes = random.integers(0, most + 1, (count, slots))
    drawn = iter((keys ** random.random(sizes.sum())).astype(int).tolist())
    return [[[next(drawn) for _ in range(size)] for size in record] for record in sizes]


def bags(ragged):
    return [ragged.values[start:end].tolist() for start, end in pairwise(ragged.offsets)]


def column(data, name):
    """One slot of every record, as lists."""
    data.begin_pass()
    values = [batch[name] for batch in data]
    data.end_pass()
    return [
        cell
        for part in values
        for cell in (bags(part) if isinstance(part, boxps.Ragged) else part.tolist())
    ]


def train(box, data):
    """One pass whose gradients depend on what is pulled, so that any stale or lost row shows."""
    data.begin_pass()
    sweep(box, data)
    data.end_pass()


def sweep(box, data):
    for batch in data:
        pooled = box.pull(batch)
        offsets = np.arange(pooled.size, dtype=np.float32).reshape(pooled.shape) % 7 / 3 - 0.9
        box.push(batch, (pooled + offsets) / len(batch), clicks=np.arange(len(batch)) % 3 == 0)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run_python(code, *arguments, uses_torch=False):
    """Runs a script in a process of its own, which must end by itself and cleanly."""
    python = warm_python.executable() if uses_torch else sys.executable
    command = [python, "-c", USE_DEVICE + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def sgd_box(embedx_dim=4, expand_dim=0, keys=(), device=DEVICE, **settings):
    """A wrapper on which a step subtracts the summed gradient. The keys have rows already."""
    rule = boxps.optim.SGD(learning_rate=1, weight_bounds=(-1e6, 1e6))
    config = boxps.Config(optimizer=rule, initial_range=0.5, **settings)
    box = boxps.BoxWrapper(embedx_dim, expand_dim, config=config, device=device)
    random = np.random.default_rng(0)
    shows = random.integers(0, 9, len(keys))
    grads = random.normal(0, 0.3, (len(keys), 1 + embedx_dim + expand_dim))
    box.table.push(list(keys), grads, shows=shows, clicks=shows // 3)
    return box


def labelled(records):
    """The records with a label in front: every third is a click."""
    return [[[int(number % 3 == 0)], *record] for number, record in enumerate(records)]


def push(box, keys, shows=1, seed=0):
    """Pushes random gradients by raw key."""
    random, width = np.random.default_rng(seed), 1 + box.embedx_dim + box.expand_embed_dim
    keys = list(keys)
    shows, grads = np.broadcast_to(shows, len(keys)), random.normal(0, 1, (len(keys), width))
    box.table.push(keys, grads, shows=shows, slots=np.arange(len(keys)) % 5)


def keys_of(table, candidates):
    return {key for key, row in zip(candidates, table.pull(candidates), strict=True) if row.any()}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def criteo_text(count, seed=0):
    """The label follows the first category, and the second is mostly new."""
    random = np.random.default_rng(seed)
    signal, rare = random.integers(0, 20, count), random.integers(0, 5 * count, count)
    labels = random.random(count) < signal / 25
    rows = zip(labels, signal, rare, strict=True)
    return "".join(f"{int(y)}\t{b % 9}" + "\t" * 13 + f"{a}\t{seed}x{b}\n" for y, a, b in rows)
