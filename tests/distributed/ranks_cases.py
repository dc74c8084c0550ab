"""What each rank does for test_ranks.py: ranks_cases.py FOLDER CASE...

A case returns what this rank saw. It runs unchanged in one process, which gives the reference.
"""

import atexit
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.checkpoint import checkpoint

import boxps
import boxps.torch
import standin
from boxps import ops
from boxps.torch import _models
from boxps.trainer import Trainer
from helpers import LABEL, USE_DEVICE, multislot_text, sgd_box, wait_until
from mixed_tables import fingerprints, mixed_box, train_pass
from networks import joined_by_torch
from standin.streams import call
from standin.tensors import on_gpus, traffic

SLOTS = [LABEL, boxps.Slot("x", "float32", dense=2), boxps.Slot("a"), boxps.Slot("b")]
CLICKS = 1300
NUMBER = boxps.Slot("number", dense=1)
AGEING = {"show_click_decay_rate": 0.5, "delete_threshold": 0.08, "embedx_threshold": 0.3}


def rows_of(box, table="default"):
    table = box.tables[table].to_arrow()
    return {name: np.array(table[name].to_pylist()) for name in table.column_names}


def dataset(box, files, slots=SLOTS, batch_size=64, **settings):
    data = boxps.BoxPSDataset(box)
    data.update_settings(use_var=slots, batch_size=batch_size, **settings)
    data.set_filelist(files) if isinstance(files, list) else data.set_arrow(files)
    return data


def own_file(box, folder, name, texts):
    """This rank's text, in a file of its own."""
    path = folder / f"{name}-{box.rank}-of-{box.ranks}"
    path.write_text(texts[box.rank] if box.rank < len(texts) else "")
    return [path]


def error_of(function, *arguments, **keywords):
    with pytest.raises((boxps.BoxPSError, ValueError, OSError)) as caught:
        function(*arguments, **keywords)
    return caught.value


def ready_made(folder, models=("lr", "fm", "dnn")):
    """The last step of a pass has one record, which leaves other ranks' batches empty."""
    seen = {}
    for model in models:
        trainer = Trainer(model, threads=1)
        data = dataset(trainer.box, [folder / "clicks.txt"])
        trained = trainer.fit(data, pass_rows=601, batch_size=300)
        tensors = trainer._model_instance.tensors(with_optimizer=False).items()
        dense = {name: torch.as_tensor(value).cpu().numpy().copy() for name, value in tensors}
        tested = trainer.evaluate(data)
        seen[model] = {"rows": rows_of(trainer.box), "dense": dense, "results": [trained, tested]}
        data.load_into_memory()
        seen[model]["best"] = boxps.slot_importance(trainer.model, data)[0]
    return seen


def bfloat16(folder):
    """The fingerprints after pulls of bfloat16, and after float32 ones that torch has cast."""
    seen = []
    for pull in (_models.pull_joined, joined_by_torch):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_models, "pull_joined", pull)
            trainer = Trainer("dcn", hidden=[8], dim={"*": 4, "b": 6}, precision="bf16", threads=1)
            data = dataset(trainer.box, [folder / "clicks.txt"])
            trainer.fit(data, pass_rows=601, batch_size=300)
        seen.append((fingerprints(trainer.box), trainer.model.first.weight.tolist()))
    return seen


class Network(torch.nn.Module):
    takes_empty = False

    def __init__(self, box):
        super().__init__()
        torch.manual_seed(box.rank)
        self.pooled = boxps.torch.Embedding(box, ["a", "b"], pooling="mean")
        self.listed = boxps.torch.Embedding(box, ["b"], pooling=None)
        self.norm, self.unused = boxps.torch.DataNorm(2, batch_size=2), torch.nn.Linear(1, 1)
        self.head = torch.nn.Linear(17, 1)

    def forward(self, batch):
        first, _ = self.listed(batch)["b"].padded(1)
        parts = [self.pooled(batch), first, self.norm(batch.tensor("x"))]
        assert len(batch) or self.takes_empty
        logit = self.head(torch.cat([part.flatten(1) for part in parts], 1))
        loss = binary_cross_entropy_with_logits(logit, batch.tensor("label"))
        return {"loss": loss, "pred": logit.sigmoid(), "user": batch.tensor("x")[:, 0].long()}


def own_model(folder):
    box = boxps.BoxWrapper(4, config=boxps.Config(initial_range=0.1))
    box.init_metric("AucCalculator", "auc")
    box.init_metric("WuAucCalculator", "by user", uid_varname="user")
    model, data = Network(box), dataset(box, [folder / "clicks.txt"], batch_size=200)
    optimizer, reports = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01), []
    dump = {"dump_fields_path": folder / f"dump-{box.ranks}", "dump_fields": ["pred"]}
    for _ in data.passes(601):
        for update_sparse in (False, True, True):
            reports += [
                boxps.train_from_dataset(model, data, optimizer, update_sparse=update_sparse)
            ]
    data.load_into_memory()
    data.begin_pass()
    reports.append(boxps.infer_from_dataset(model, data, **dump))
    data.end_pass()
    return {
        "rows": rows_of(box),
        "dense": {name: value.numpy() for name, value in model.state_dict().items()},
        "reports": reports,
        "metrics": [box.get_metric_msg(name) for name in ("auc", "by user")],
    }


def own_loop(folder, device="cpu"):
    """Two batches to a step, under a GradScaler. The second step overflows on the last rank."""
    box = boxps.BoxWrapper(4, config=boxps.Config(initial_range=0.1))
    torch.manual_seed(box.rank)
    place = box.device if device == "cuda" else device
    embedding, head = boxps.torch.Embedding(box), torch.nn.Linear(10, 1).to(place)
    optimizer = boxps.torch.SparseOptimizer(box, torch.optim.SGD(head.parameters(), 0.1))
    data, scaler = dataset(box, [folder / "clicks.txt"], batch_size=100), torch.GradScaler(device)
    for _ in data.passes(601):
        batches = [batch.to(place) for batch in data]
        for step, pair in enumerate(batches[start : start + 2] for start in range(0, 7, 2)):
            if not pair:
                break
            optimizer.zero_grad()
            for batch in pair:
                logit, labels = head(embedding(batch).flatten(1)), batch.tensor("label")
                loss = binary_cross_entropy_with_logits(logit, labels, reduction="sum")
                factor = np.inf if (step, box.rank) == (1, box.ranks - 1) else 1
                scaler.scale(loss * factor / max(sum(map(len, pair)), 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    dense = {name: values.cpu().numpy() for name, values in head.state_dict().items()}
    return {"rows": rows_of(box), "dense": dense}


def lone_optimizers(folder):
    """One steps before the table and one after. Only the second starts alike on all ranks.

    The pull that has gradients is a checkpoint's, on the backward pass's thread, as on a GPU.
    """
    box = boxps.BoxWrapper(4, config=boxps.Config(initial_range=0.1))
    torch.manual_seed(0)
    embedding, head = boxps.torch.Embedding(box), torch.nn.Linear(10, 1)
    offset = torch.tensor(1.0 + box.rank, requires_grad=True)
    before, after = torch.optim.SGD([offset], 0.1), torch.optim.SGD(head.parameters(), 0.1)
    data = dataset(box, [folder / "clicks.txt"], batch_size=100)
    for _ in data.passes(601):
        for batch in data:
            before.zero_grad()
            after.zero_grad()
            rows = checkpoint(lambda _, one: embedding(one), offset, batch, use_reentrant=True)
            loss = binary_cross_entropy_with_logits(head(rows.flatten(1)), batch.tensor("label"))
            with ThreadPoolExecutor(1) as thread:
                thread.submit((loss + offset * batch.tensor("x").mean()).backward).result()
            before.step()
            embedding.step()
            after.step()
    dense = head.state_dict() | {"offset": offset.detach()}
    return {"rows": rows_of(box), "dense": {name: value.numpy() for name, value in dense.items()}}


def two_tables(folder, device="cpu"):
    """With admission, eager vectors and a history. A step is refused, and one pass is resumed."""
    rule = boxps.optim.RowWiseAdaGrad(epsilon=0.1)
    ids = boxps.Config(optimizer=rule, eager_vectors=True, admit_probability=0.3, initial_range=0.1)
    history = boxps.Slot("b", table="ids", counted=False)
    seen = {}
    for dtype in ("float32", "float16"):
        tables = {"ids": boxps.TableSpec(9, config=replace(ids, dtype=dtype))}
        config = boxps.Config(admit_probability=0.5, initial_range=0.1)
        for is_resumed in (False, True):
            box = boxps.BoxWrapper(4, config=config, tables=tables)
            if is_resumed:
                box.load(folder / f"two-{dtype}-{box.ranks}-{device}")
            data = dataset(box, [folder / "clicks.txt"], [*SLOTS[:3], history], batch_size=200)
            embeddings = [boxps.torch.Embedding(box, [slot]) for slot in "ab"]
            for _ in data.passes(601):
                for step, batch in enumerate(data):
                    batch.to(box.device if device == "cuda" else device)
                    a, b = ((embedding(batch) - 1).square().sum() for embedding in embeddings)
                    factor = np.nan if (step, box.rank) == (1, box.ranks - 1) else 1
                    ((a + b * factor) / max(len(batch), 1)).backward()
                    if step == 1:
                        assert "'b'" in str(error_of(embeddings[0].step))
                    else:
                        embeddings[0].step()
            box.save(folder / f"two-{dtype}-{box.ranks}-{device}")
        seen |= {(dtype, table): {"rows": rows_of(box, table)} for table in box.tables}
    return seen


def delivery(folder):
    """For each kind of input, the numbers of the records in each batch."""
    table = pq.read_table(folder / "whole.parquet")
    tables = {"format": "parquet", "keys": ["number"]}
    inputs = {
        "5 Parquet files": ([folder / "parts"], tables),
        "1 Parquet file": ([folder / "whole.parquet"], tables),
        "CSV": ([folder / "whole.csv"], {"keys": ["number"]}),
        "text": ([folder / "empty.txt", folder / "whole.txt"], {}),
        "gzip and text": ([folder / "start.txt.gz", folder / "end.txt"], {}),
        "Arrow": (table, tables),
        "pandas": (table.to_pandas(), tables),
        "stream": (table.to_reader(1000 + int(os.environ.get("RANK", 0))), tables),
    }
    seen = {}
    for name, (source, settings) in inputs.items():
        slots = [] if settings else [boxps.Slot("number"), boxps.Slot("filler")]
        data = dataset(
            boxps.BoxWrapper(0), source, slots, 9001, unlabelled=bool(settings), **settings
        )
        seen[name] = [batch["number"].values for _ in data.passes(25_000) for batch in data]
    return seen


def uneven(folder):
    """Ranks with 5, 0 and 2 records. The loss of record n is n times a weight that stays 1."""
    box = sgd_box(0, device=boxps.BoxWrapper(0).device)
    texts = [
        multislot_text([[[n], [n % 2 + 1]] for n in ns]) for ns in ([1, 2, 3, 4, 5], [], [6, 7])
    ]
    data = dataset(box, own_file(box, folder, "uneven", texts), [NUMBER, boxps.Slot("a")], 2)
    embedding, weight, steps = boxps.torch.Embedding(box), torch.ones((), requires_grad=True), []

    def model(batch):
        rows = embedding(batch)[:, 0]
        return (batch.tensor("number") * (weight + rows - rows.detach())).mean()

    optimizer = torch.optim.SGD([weight], 0)
    optimizer.register_step_pre_hook(lambda *_: steps.append(weight.grad.item()))
    data.load_into_memory()
    data.begin_pass()
    report = boxps.train_from_dataset(model, data, optimizer)
    numbers = [batch["number"][:, 0].tolist() for batch in data]
    data.end_pass()
    sizes = data.get_memory_data_size(), data.load_report.records
    return {
        "report": report,
        "steps": steps,
        "numbers": numbers,
        "sizes": sizes,
        "rows": box.table.pull([1, 2]),
    }


def no_files(folder):
    """Only the last rank has a file, and the others take its columns."""
    trainer = Trainer("lr")
    is_last = trainer.box.rank == trainer.box.ranks - 1
    return trainer.fit(dataset(trainer.box, [folder / "few.csv"] * is_last, [])).records


def split_auc(folder):
    box = boxps.BoxWrapper(0)
    box.init_metric("AucCalculator", "auc")
    own = slice(box.rank, None, box.ranks)
    box.update_metrics({"label": [1, 0, 1, 0, 0][own], "pred": [0.9, 0.7, 0.5, 0.5, 0.1][own]})
    return box.get_metric_msg("auc"), box.get_metric_msg("auc")


def shuffles(folder):
    box, seen = boxps.BoxWrapper(0), {}
    texts = [multislot_text([[[n], [n]] for n in range(1, 601)])]
    data = dataset(box, own_file(box, folder, "plain", texts), [NUMBER, boxps.Slot("a")])
    data.load_into_memory()
    data.global_shuffle()
    data.begin_pass()
    seen["plain"] = [batch["number"][:, 0] for batch in data]
    data.end_pass()
    settings = {"parse_logkey": True, "enable_pv_merge": True, "pv_batch_size": 16}
    data = dataset(box, [folder / "views.txt"], [boxps.Slot("a")], **settings)
    data.load_into_memory()
    data.begin_pass()
    data.preprocess_instance()
    seen["loaded"] = [batch["search_id"][:, 0] for batch in data]
    data.global_shuffle()
    seen["shuffled"] = [batch["search_id"][:, 0] for batch in data]
    data.end_pass()
    return seen


def raw_keys(folder):
    box, seen = sgd_box(2, device="cpu"), {}
    own = np.array([5, 2**64 - 1, 100 + box.rank, 5], np.uint64)
    box.table.push(own, np.full((4, 3), box.rank + 1), **({"clicks": [1] * 4} if box.rank else {}))
    bad = np.full((4, 3), np.nan if box.rank == 1 else 1.0)
    seen["error"] = error_of(box.table.push, own, bad)
    seen["pulled"] = box.table.pull(own[: 4 * (box.rank > 0)])
    seen["removed"] = box.table.remove([5, 6] * (box.rank == 0)), box.table.total_len()
    with ThreadPoolExecutor(2) as threads:
        seen["in threads"] = list(threads.map(box.table.pull, [[100 + n % 3] for n in range(12)]))
    seen["other rows"] = error_of(box.table.import_arrow, {"key": [box.rank]})
    seen["export"] = error_of(box.table.export_paddle, folder / "paddle")
    seen["server"] = error_of(boxps.Server.create_local_server, box.table)
    for name, step in {"consecutive": 1, "by rank count": 12, "high bits": 2**40}.items():
        table = boxps.BoxWrapper(0).table
        table.import_arrow({"key": np.arange(12_000, dtype=np.uint64) * np.uint64(step)})
        seen[name] = len(table)
    return seen


def days(folder, out, **tier):
    """Passes, shrinks, checkpoints that build on each other, bases and deltas."""
    box = boxps.BoxWrapper(4, config=boxps.Config(initial_range=0.1, **AGEING, **tier))
    data, model = dataset(box, [folder / "clicks.txt"]), boxps.trainer.FactorizationMachine()
    removed = 0
    for number, _ in enumerate(data.passes(301)):
        boxps.train_from_dataset(model, data)
        data.end_pass()
        removed += box.shrink_table()
        if number == 0:
            box.save_base(out / "checkpoint", out / "export-0", "20260101")
        else:
            box.save_delta(out / f"export-{number}")
            box.save(out / "checkpoint", tensors=model.state_dict(), metadata={"pass": number})
    return {"fingerprint": box.table.fingerprint(), "removed": removed, "rows": rows_of(box)}


def saving(folder):
    ranks = boxps.BoxWrapper(0).ranks
    tier = {"memory_limit": 64 << 20, "ssd_path": folder / "ssd"} if ranks == 4 else {}
    return days(folder, folder / f"saved-{ranks}", **tier)


def loading(folder):
    """Loads what 4 ranks have saved, and saves on top of a copy that it has made of that."""
    box = boxps.BoxWrapper(4, config=boxps.Config(initial_range=0.1, **AGEING))
    seen = {"saved": box.load(folder / "saved-4" / "checkpoint"), "keys": len(box.table)}
    seen["fingerprint"] = box.table.fingerprint()
    box.save(copy := folder / f"copy-{box.ranks}")
    box.shrink_table()
    box.save(copy)
    return seen | {"after": box.table.fingerprint()}


def saving_tables(folder):
    """Several tables, of which a second wrapper takes over from the checkpoint."""
    box, resumed = mixed_box(), mixed_box()
    out = folder / f"tables-{box.ranks}"
    train_pass(box, 0)
    box.save_base(out / "checkpoint", out / "exports")
    resumed.load(out / "checkpoint")
    for one in (box, resumed):
        train_pass(one, 1)
        one.shrink_table()
    resumed.save_delta(out / "exports")
    resumed.save(out / "checkpoint")
    return fingerprints(box)


def loading_tables(folder):
    box = mixed_box()
    box.load(folder / "tables-4" / "checkpoint")
    return fingerprints(box)


def mistakes(folder):
    """Each is made on the last rank alone, or in its part of the input."""
    box, seen, good = boxps.BoxWrapper(4), {}, folder / "clicks.txt"
    is_last = box.rank == box.ranks - 1
    lines = good.read_text().splitlines(keepends=True)[:4]
    texts = ["".join(lines) + "bad\n" * (rank == box.ranks - 1) for rank in range(box.ranks)]
    loads = {
        "own line": dataset(box, own_file(box, folder, "bad", texts)),
        "missing": dataset(box, [folder / "missing"] if is_last else []),
        "damaged": dataset(box, [folder / "parts", folder / "cut.parquet"], [], unlabelled=True),
        "shared line": dataset(box, [folder / "bad.txt"], [NUMBER, boxps.Slot("filler")]),
        "overlap": dataset(box, [good, *[folder / "whole.txt"] * is_last]),
        "claim": dataset(box, [folder / "whole.txt" if is_last else good], shared_input=True),
        "slots": dataset(box, [good], SLOTS[: 3 + is_last]),
    }
    seen |= {name: error_of(data.load_into_memory) for name, data in loads.items()}
    loads["shared line"].set_skip_bad_lines(True)
    loads["shared line"].load_into_memory()
    seen["skipped"] = loads["shared line"].load_report
    loads["shared line"].release_memory()
    seen["seed"] = error_of(boxps.BoxWrapper, config=boxps.Config(seed=int(is_last)))
    seen["call"] = error_of(box.table.fingerprint if is_last else box.shrink_table)
    seen["folder"] = error_of(box.load, folder / ("nothing" if is_last else "saved-4/checkpoint"))
    seen["own folder"] = error_of(box.save, folder / f"own-{box.rank}")
    layer = torch.nn.Linear(1, 1 + is_last)
    seen["shape"] = error_of(boxps.torch.SparseOptimizer, box, torch.optim.Adam(layer.parameters()))

    for skips in (False, True):
        box = boxps.BoxWrapper(4, config=boxps.Config(skip_bad_gradients=skips))
        embedding, data = boxps.torch.Embedding(box), dataset(box, [good], batch_size=700)

        def model(batch, embedding=embedding):
            return embedding(batch).sum() * (np.nan if is_last else 1)

        for _ in data.passes(10_000):
            if skips:
                seen["skipped loss"] = boxps.train_from_dataset(model, data)
                continue
            batch = next(iter(data))
            grad = np.full_like(box.pull(batch), np.inf if is_last else 1)
            seen["gradient"] = error_of(box.push, batch, grad)
            seen["loss"] = error_of(boxps.train_from_dataset, model, data)
            pulled = embedding(batch).sum()
            pulled.backward() if is_last else None
            seen["no backward"] = error_of(embedding.step)
            embedding.zero_grad()
        seen["keys", skips] = box.table.total_len()
    return seen


def bad_labels(folder):
    """The last rank alone has the record with a label of 2. Afterwards all are still in step."""
    box, seen = boxps.BoxWrapper(4), {}
    box.init_metric("AucCalculator", "auc", metric_phase=0)
    lines = [f"1 {2 * (n == 7 * box.ranks - 1)} 2 0.5 {n} 1 {n + 1} 1 9\n" for n in range(60)]
    (path := folder / f"labels-{box.ranks}-{box.rank}").write_text("".join(lines))
    data = dataset(box, [path], batch_size=12, shared_input=True)
    data.load_into_memory()
    data.begin_pass()
    embedding, built_in = boxps.torch.Embedding(box), boxps.trainer.FactorizationMachine()

    def function(batch):
        return {"loss": embedding(batch).sum(), "pred": torch.zeros(len(batch))}

    def own_loop():
        for batch in data:
            function(batch)["loss"].backward()
            embedding.step()

    seen["own loop"] = error_of(own_loop)
    seen["clicks"] = error_of(boxps.train_from_dataset, function, data)
    seen["built in"] = error_of(boxps.train_from_dataset, built_in, data)
    box.set_phase(0)
    seen["metric"] = error_of(boxps.infer_from_dataset, function, data)
    box.set_phase(1)
    network = boxps.torch.DNN(data)
    optimizer = torch.optim.Adam(network.parameters())
    seen["network"] = error_of(boxps.train_from_dataset, network, data, optimizer)
    seen["scoring"] = error_of(boxps.infer_from_dataset, network, data)
    data.end_pass()
    return seen, box.table.fingerprint()


def wrapped_models(folder):
    """The same network as a module, within a function, and under DistributedDataParallel."""
    seen = {}
    for kind in ("module", "function", "ddp"):
        box = boxps.BoxWrapper(4, config=boxps.Config(initial_range=0.1))
        data, network = dataset(box, [folder / "clicks.txt"], batch_size=433), Network(box)
        model = network
        network.takes_empty = kind == "ddp"
        if kind == "function":
            model = lambda batch, network=network: network(batch)  # noqa: E731
        elif kind == "ddp" and box.ranks > 1:
            model = torch.nn.parallel.DistributedDataParallel(network)
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for _ in data.passes(CLICKS):
            boxps.train_from_dataset(model, data, optimizer)
        dense = {name: value.numpy() for name, value in network.state_dict().items()}
        seen[kind] = {"rows": rows_of(box), "dense": dense}
    return seen


def device(folder):
    return boxps.BoxWrapper(0).device


def bytes_of_a_step(folder, calls):
    """What goes through NCCL, and between this rank's host and its GPU, for 64 columns."""
    box, controls = boxps.BoxWrapper(64), standin.controls()
    data, embedding = (
        dataset(box, [folder / "clicks.txt"], batch_size=1000),
        boxps.torch.Embedding(box),
    )
    data.load_into_memory()
    data.begin_pass()
    batch = next(iter(data)).to(box.device)

    def counts():
        up = controls.bytes_to_device + traffic.uploaded_bytes
        return np.array([calls.bytes["all_to_all_single"], up, controls.bytes_to_host])

    before = counts()
    embedding(batch).mean().backward()
    embedding.step()
    return counts() - before


def rows_on_a_late_stream(folder):
    """Whether a pull is right if its rows arrive, and are then overwritten, on another stream.

    Unlike the pretend torch's streams, those that the driver makes run only when waited for.
    """
    transport, arrived = boxps.BoxWrapper(0)._engine.ranks.transport, []
    exchange, late, pooling = transport.all_to_all_on_gpu, c_void_p(), c_void_p()
    for stream in (late, pooling):
        call("cuStreamCreate", byref(stream), 1)

    def fill(words, byte):
        call("cuMemsetD8Async", c_uint64(words.address), byte, c_size_t(4 * words.length), late)

    def arrive_late(*arguments):
        # The pretend torch would free what is sent before the owner's kernel has written it.
        call("cuStreamSynchronize", pooling)
        arrived.append(exchange(*arguments)._replace(stream=late.value))
        fill(arrived[-1], 0x3F)
        return arrived[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "all_to_all_on_gpu", arrive_late)
        box = boxps.BoxWrapper(1)
    data = dataset(box, [folder / "clicks.txt"])
    data.load_into_memory()
    data.begin_pass()
    are_right = []
    for batch, streams in zip(data, permutations([late, pooling]), strict=False):
        with torch.cuda.stream(torch.cuda.Stream(box.device, handle=pooling.value)):
            pooled = boxps.torch.Embedding(box, ["a"])(batch.to(box.device))
        fill(arrived[-1], 0)
        for stream in streams:
            call("cuStreamSynchronize", stream)
        # Four such bytes are about 0.747.
        expected = 0.747 * np.diff(batch["a"].offsets)
        are_right.append(np.allclose(pooled[:, 0, 0].tolist(), expected, 1e-3))
    return are_right == [True, True]


def on_nccl(folder):
    """It must be the last case, since the steps stay on NCCL."""
    with on_gpus() as calls, pytest.MonkeyPatch.context() as patch:
        seen = ready_made(folder, ["fm", "dnn"]) | {"two tables": two_tables(folder, "cuda")}
        seen |= {
            "own loop": own_loop(folder, "cuda"),
            "bfloat16": bfloat16(folder),
            "a step's bytes": bytes_of_a_step(folder, calls),
            "is ordered": rows_on_a_late_stream(folder),
        }
        seen |= {"calls": set(calls), "sent from": set()}
        rank, send = int(os.environ["RANK"]), torch.distributed.ProcessGroup.send
        own = torch.tensor([rank], device=f"cuda:{rank}")

        nccl = torch.distributed.new_group(backend="nccl")
        gather = ops.CollectiveComm("ALL_GATHER", group=nccl, comp_node="cpu")
        seen["gathered"] = ops.apply(gather, own)[0].numpy().tolist()
        torch.distributed.destroy_process_group(nccl)

        def watched_send(group, tensors, *arguments):
            seen["sent from"].add(tensors[0].device.type)
            return send(group, tensors, *arguments)

        patch.setattr(torch.distributed.ProcessGroup, "send", watched_send)
        patch.setattr(torch.distributed, "get_backend_config", lambda _: "cpu:gloo,cuda:nccl")
        ops.apply(ops.RemoteSend(rank_to=1 - rank), own)
        (received,) = ops.apply(ops.RemoteRecv(rank_from=1 - rank, cn=own.device))
        return seen | {"received": (received.tolist(), str(received.device))}


def busy_at_exit(folder):
    """As the last case, it leaves one of Gloo's threads in need of the GIL when the groups end."""
    ranks, is_busy = boxps.BoxWrapper(0)._engine.ranks, threading.Event()
    if ranks.rank:
        wait_until((folder / "is waiting").exists)
    work = torch.distributed.all_reduce(
        torch.ones(1), group=ranks.transport._groups[0], async_op=True
    )
    if not ranks.rank:
        work.get_future().add_done_callback(lambda _: is_busy.set() or time.sleep(0.5))
        (folder / "is waiting").touch()
        is_busy.wait()
    else:
        work.wait()


def check_threads_have_ended():
    """One of Gloo's that outlived Python would now and then abort the process."""
    if any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        print("Gloo's threads are still running", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    atexit.register(check_threads_have_ended)
    exec(USE_DEVICE)
    if (controls := standin.controls()) is not None:
        controls.devices = 2
    root, ranks, rank = Path(sys.argv[1]), os.environ["WORLD_SIZE"], os.environ["RANK"]
    for case in sys.argv[2:]:
        (root / f"{case}-{ranks}-{rank}.pickle").write_bytes(pickle.dumps(globals()[case](root)))
