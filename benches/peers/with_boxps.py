"""The jobs in boxps, through its Python API."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np

import boxps
from boxps.trainer import Trainer
from worker import Figures, resident_bytes, serve, warm_up
from workload import BATCH, DENSE, DIM, HIDDEN, SLOTS, THREADS, Settings, Workload, splitmix64


def dataset(box: boxps.BoxWrapper, workload: Workload) -> boxps.BoxPSDataset:
    data = boxps.BoxPSDataset(box)
    dense = [boxps.Slot("label", "float32", dense=1), boxps.Slot("dense", "float32", dense=DENSE)]
    data.set_use_var(dense + [boxps.Slot(f"s{slot}") for slot in range(SLOTS)])
    data.set_filelist(workload.multislot_files)
    data.set_batch_size(workload.settings.batch)
    return data


def insert(table: boxps.Table, keys: np.ndarray, zeros: np.ndarray) -> None:
    for start in range(0, len(keys), len(zeros)):
        part = keys[start : start + len(zeros)]
        table.push(part, zeros[: len(part)])


def empty(settings: Settings) -> boxps.BoxWrapper:
    config = boxps.Config(dtype=settings.dtype)
    return boxps.BoxWrapper(settings.dim, config=config, threads=settings.threads)


def filled(workload: Workload) -> boxps.BoxWrapper:
    """Its table has every key. Any others are mixed in, so the records' rows are far apart."""
    settings = workload.settings
    keys = workload.array("distinct")
    if settings.keys > len(keys):
        others = splitmix64(np.arange(settings.keys - len(keys), dtype=np.uint64) + (1 << 48))
        keys = np.random.default_rng(0).permutation(np.concatenate([keys, others]))
    box = empty(settings)
    insert(box.table, keys, np.zeros((1 << 16, 1 + settings.dim), np.float32))
    assert len(box.table) == len(keys)
    return box


def warm(workload: Workload) -> tuple[boxps.BoxWrapper, boxps.BoxPSDataset]:
    """A full table, and records in memory whose next pass must look their keys up."""
    box = filled(workload)
    data = dataset(box, workload)
    data.load_into_memory()
    data.begin_pass()
    data.end_pass()
    return box, data


def dnn(workload: Workload) -> Iterator[Figures]:
    """A whole pass of the ready-made network, from raw keys."""
    import torch

    from boxps.torch import DNN

    torch.set_num_threads(THREADS)
    _, data = warm(workload)
    # Half of the records: the shorter two runs are, the more alike the machine is for both.
    data.set_filelist(workload.multislot_files[:1])
    data.load_into_memory()
    model = DNN(data, hidden=HIDDEN)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    precision = workload.settings.precision
    while True:
        start = perf_counter()
        data.begin_pass()
        report = boxps.train_from_dataset(model, data, optimizer, precision=precision)
        data.end_pass()
        seconds = perf_counter() - start
        sparse = seconds - sum(
            report.seconds[stage] for stage in ("forward", "backward", "optimizer")
        )
        yield {"speed": report.records / seconds / 1e3, "sparse": 100 * sparse / seconds}


def step(workload: Workload) -> Iterator[Figures]:
    """A whole pass on a warm table, from raw keys. The steps inside it are also timed alone."""
    box, data = warm(workload)
    settings = workload.settings
    shape = (settings.batch, SLOTS, 3 + settings.dim)
    grad = np.random.default_rng(0).normal(0, 1e-5, shape).astype(np.float32)
    keys = int(workload.array("lengths")[: settings.batch * settings.batches].sum())
    while True:
        start = perf_counter()
        data.begin_pass()
        fed = perf_counter()
        for batch in islice(data, settings.batches):
            pooled = box.pull(batch)
            box.push(batch, grad, clicks=batch["label"])
        trained = perf_counter()
        data.end_pass()
        ended = perf_counter()
        assert pooled[..., 0].all(), "every key should have been shown before"
        yield {"step": keys / (trained - fed) / 1e6, "pass": keys / (ended - start) / 1e6}


def module(workload: Workload) -> Iterator[Figures]:
    """Steps of `boxps.nn.EmbeddingBag`, from raw ids. Its table has every key."""
    import torch

    from with_torch import module_steps

    torch.set_num_threads(THREADS)
    dim = workload.settings.dim
    bag = boxps.nn.EmbeddingBag(dim, mode="sum", include_last_offset=True)
    keys = workload.array("distinct")
    insert(boxps.nn.wrapper_of(bag).table, keys, np.zeros((1 << 16, 1 + dim), np.float32))
    optimizer = boxps.torch.SparseOptimizer(bag)
    yield from module_steps(workload, keys[workload.array("indices")], bag, optimizer)


def raw(workload: Workload) -> Iterator[Figures]:
    """Steps on a full table with no pass, so that each call looks its keys up."""
    table = filled(workload).table
    batches = workload.raw_batches()
    grads = np.random.default_rng(0).normal(0, 1e-5, (BATCH * SLOTS, 1 + DIM)).astype(np.float32)
    while True:
        start = perf_counter()
        for keys in batches:
            rows = table.pull(keys)
            table.push(keys, grads)
        seconds = perf_counter() - start
        assert rows[:, 0].all(), "every key should have been shown before"
        yield {"speed": batches.size / seconds / 1e6}


def load(workload: Workload) -> Iterator[Figures]:
    """Into an empty table, so the feed pass inserts every key. The index counts as memory."""
    data = dataset(boxps.BoxWrapper(DIM, 0, threads=THREADS), workload)
    warm_up(workload.multislot_files)
    before = resident_bytes()
    start = perf_counter()
    data.load_into_memory()
    seconds = perf_counter() - start
    assert data.get_memory_data_size() == workload.records
    loaded = resident_bytes()
    data.begin_pass()
    yield {
        "speed": workload.multislot_bytes / seconds / 1e6,
        "bytes": (loaded - before) / workload.records,
        "bytes with rows": (resident_bytes() - before) / workload.records,
    }


def from_text(model: str, workload: Workload) -> Iterator[Figures]:
    """One sweep with the default settings, into an empty table."""
    warm_up(workload.multislot_files)
    start = perf_counter()
    trainer = Trainer(model, threads=THREADS)
    result = trainer.fit(dataset(trainer.box, workload))
    seconds = perf_counter() - start
    assert result.records == workload.records
    yield {"speed": workload.records / seconds / 1e3, "log_loss": result.log_loss}


def regression(workload: Workload) -> Iterator[Figures]:
    return from_text("lr", workload)


def fm(workload: Workload) -> Iterator[Figures]:
    return from_text("fm", workload)


def dnn_job(workload: Workload) -> Iterator[Figures]:
    """From text into an empty table. Its AUC is that of each record before it is learned."""
    import torch

    torch.set_num_threads(THREADS)
    # A process's first optimizer imports a second's worth of torch.
    torch.optim.Adam([torch.zeros(1)])
    warm_up(workload.multislot_files)
    start = perf_counter()
    precision = workload.settings.precision
    trainer = Trainer("dnn", dim=DIM, hidden=HIDDEN, precision=precision, threads=THREADS)
    result = trainer.fit(dataset(trainer.box, workload))
    seconds = perf_counter() - start
    assert result.records == workload.records
    yield {"speed": workload.records / seconds / 1e3, "auc": result.auc}


def dlrm(workload: Workload) -> Iterator[Figures]:
    """The command that a user runs. It saves a checkpoint after each pass."""
    import whole_job

    here = Path(__file__).parent
    command = [sys.executable, "-m", "boxps"]
    options = ["--job", here / "dlrm.toml", "--model", f"{here.parents[1]}/examples/dlrm.py:DLRM"]
    options += ["--precision", workload.settings.precision, "--threads", str(THREADS)]
    return whole_job.runs(
        workload,
        lambda files, model: [*command, "train", *files, *options, "--out", model],
        lambda files, model: [*command, "predict", model, *files],
    )


def table_memory(workload: Workload) -> Iterator[Figures]:
    """The growth of the whole process while a table fills, at three sizes."""
    keys = splitmix64(np.arange(13_000_000, dtype=np.uint64))
    zeros = np.full((1 << 16, 1 + workload.settings.dim), 0.0, np.float32)
    before = resident_bytes()
    table = empty(workload.settings).table
    figures = {}
    for millions in (7, 10, 13):
        insert(table, keys[len(table) : millions * 1_000_000], zeros)
        assert table.stats()["vectors"] == len(table) == millions * 1_000_000
        figures[f"{millions} million"] = (resident_bytes() - before) / len(table)
    yield figures


if __name__ == "__main__":
    serve(step, module, raw, dnn, dnn_job, dlrm, load, regression, fm, table_memory)
