"""A user's programs, written against the first release, so that they run on both it and this code.

As a script, the release runs it: python tests/release/programs.py FOLDER. That leaves what it has
stored in `FOLDER/stored`, and in `FOLDER/expected.pickle` what it makes of that itself.
"""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from contextlib import chdir
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import torch

import boxps
import boxps.torch
from boxps import optim
from boxps._cli import main
from boxps.trainer import Job, Trainer, run_job

DAYS = ("20260101", "20260102", "20260103")
DAY_RECORDS = 10_000
PASS_ROWS = 2500
# The second of the second day.
KILLED_AFTER = 6
KEYS = np.arange(1, 3001, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)

_SLOTS = [
    boxps.Slot("label", dense=1),
    boxps.Slot("user"),
    boxps.Slot("tags"),
    boxps.Slot("price", "float32", dense=1),
    boxps.Slot("pair", dense=2),
]
_COLUMNS = {"label": "click", "dense": ["price"], "bucketed": ["visits"], "weight": "weight"}
# By the files' extension.
READING = {
    "csv": {**_COLUMNS, "split": {"tags": "|"}},
    "parquet": _COLUMNS,
    "criteo": {"format": "criteo"},
    "multislot": {"format": "multislot", "use_var": _SLOTS},
    "libsvm": {"format": "libsvm"},
    "libffm": {"format": "libffm"},
    "pairs": {"format": "slot:value"},
}
_LINES = {
    "csv": "{click},u{user},{item},{tag}|{other},{price},{visits},{weight}",
    "criteo": "{click}\t{visits}\t{tag}" + "\t" * 12 + "{user:08x}\t{item:08x}",
    "multislot": "1 {click} 1 {user} 2 {tag} {other} 1 {price} 2 {item} {visits}",
    "libsvm": "{click} {tag}:1 100:{price} {user}000:{weight}",
    "libffm": "{click} 0:{item}:1 1:7:{price} 2:{user}:{weight}",
    "pairs": "label:{click} user:{user} tags:{tag} tags:{other}",
}

TRAINERS = [
    *(f"{model}-csv" for model in ("lr", "fm", "dnn", "deepfm", "dcn")),
    *(f"{model}-{format}" for model in ("fm", "dnn") for format in READING if format != "csv"),
]
RULES = ("AdaGrad", "StdAdaGrad", "Adam", "SharedAdam", "SGD", "Ftrl")
_AGEING = {"show_click_decay_rate": 0.9, "delete_threshold": 0.095, "embedx_threshold": 0.15}
_LIMITED = {"memory_limit": 1 << 20, "ssd_path": "ssd"}
JOBS = {
    "lr": {"model": "lr"},
    "fm": {"model": "fm", "config": _AGEING, "float16": True},
    "deepfm": {"model": "deepfm", "config": _AGEING},
    "limited-fm": {"model": "fm", "config": _LIMITED},
    "limited-dnn": {"model": "dnn", "config": _LIMITED},
}


def write_logs():
    for day in DAYS:
        random = np.random.default_rng(int(day))
        item, tag, other = random.integers(1, 40, (3, DAY_RECORDS))
        price = random.lognormal(2, 1, DAY_RECORDS).round(2)
        columns = {
            "click": (random.random(DAY_RECORDS) < item / 100 + (price < 5) / 4).astype(int),
            "user": (10 ** (8 * random.random(DAY_RECORDS))).astype(int),
            "item": item,
            "tag": tag,
            "other": other,
            "price": price,
            "visits": random.geometric(0.05, DAY_RECORDS),
            "weight": random.integers(1, 4, DAY_RECORDS),
        }
        records = pyarrow.table(columns).to_pylist()
        for format, line in _LINES.items():
            header = ["click,user,item,tags,price,visits,weight"] if format == "csv" else []
            lines = [*header, *(line.format(**record) for record in records)]
            Path(f"{day}.{format}").write_text("\n".join(lines) + "\n")
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(f"{day}.csv"), f"{day}.parquet")


def predictions(folder, file):
    assert main(["predict", folder, file, "--output", "predictions"]) == 0
    return np.loadtxt("predictions")


def figures(result):
    return np.array([result.auc, result.log_loss, result.copc, result.records])


def store_trainer(name):
    model, format = name.split("-")
    trainer = Trainer(model)
    data = boxps.BoxPSDataset(trainer.box)
    data.update_settings(filelist=[f"{DAYS[0]}.{format}"], **READING[format])
    trainer.fit(data, pass_rows=PASS_ROWS, batch_size=500)
    trainer.save(name)


def use_trainer(name):
    """Scores the second day, and then learns it."""
    file = f"{DAYS[1]}.{name.split('-')[1]}"
    trainer = Trainer.load(name)
    data = trainer.dataset()
    data.set_filelist([file])
    found = {
        "loaded": trainer.box.table.fingerprint(),
        "predictions": predictions(name, file),
        "test": figures(trainer.evaluate(data)),
        "training": figures(trainer.fit(data, pass_rows=PASS_ROWS, batch_size=500)),
        "trained": trainer.box.table.fingerprint(),
    }
    trainer.save(name)
    return found | {"later predictions": predictions(name, file)}


def _wrapper(rule):
    config = boxps.Config(optimizer=getattr(optim, rule)(), initial_range=0.1, **_AGEING)
    return boxps.BoxWrapper(4, 2, config=config)


def _push(box, seed):
    random = np.random.default_rng(seed)
    keys = random.choice(KEYS, 2000)
    clicks = random.integers(0, 2, len(keys))
    box.table.push(keys, random.normal(0, 0.1, (len(keys), 7)), clicks=clicks, slots=keys % 3)


def store_table(rule):
    box = _wrapper(rule)
    _push(box, 0)
    dtype = "float16" if RULES.index(rule) % 2 else "float32"
    box.save_base(f"{rule}/model", f"{rule}/base", DAYS[0], dtype=dtype)
    box.shrink_table()
    _push(box, 1)
    box.save_delta(f"{rule}/delta-1")
    box.table.remove(KEYS[:100])
    box.save(f"{rule}/model", tensors={"w": np.arange(3.0)}, metadata={"file": 17})


def use_table(rule):
    """Goes on with its checkpoints, and with its chain of exports."""
    box, serving = _wrapper(rule), boxps.ServingTable(f"{rule}/base")
    tensors, metadata = box.load(f"{rule}/model")
    found = {"loaded": box.table.fingerprint(), "w": tensors["w"], "metadata": metadata}
    _push(box, 2)
    box.shrink_table()
    box.save_delta(f"{rule}/delta-2")
    box.save(f"{rule}/model")
    box.load(f"{rule}/model")
    for delta in ("delta-1", "delta-2"):
        assert serving.apply(f"{rule}/{delta}")
        found[delta] = serving.pull(KEYS).tobytes(), serving.version
    return found | {"trained": box.table.fingerprint()}


def job(name):
    return Job(
        ["{date}.csv"],
        test=[f"{DAYS[0]}.csv"],
        days=f"{DAYS[0]}..{DAYS[-1]}",
        pass_rows=PASS_ROWS,
        out=f"run-{name}",
        **READING["csv"],
        **JOBS[name],
    )


def _run_until_killed(name):
    passes = count(1)

    def on_pass(_):
        if next(passes) == KILLED_AFTER:
            os.kill(os.getpid(), signal.SIGKILL)

    run_job(job(name), on_pass=on_pass)


def store_killed_job(name):
    process = multiprocessing.get_context("fork").Process(target=_run_until_killed, args=[name])
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def finish_job(name, **changes):
    """Returns how many passes it found trained, and what must not depend on that."""
    result = run_job(replace(job(name), **changes))
    out, table = job(name).out, result.trainer.box.table
    keys = boxps.hash_keys("user", [f"u{user}" for user in range(5000)])
    found = {
        "passes": result.passes,
        "trained": table.fingerprint(),
        "training": figures(result.train),
        "test": figures(result.test),
        "predictions": predictions(out, f"{DAYS[0]}.csv"),
    }
    if "memory_limit" in job(name).config:
        assert table.stats()["ssd_keys"]
    # After a kill, each of the two versions has written some of the second day's deltas.
    serving = boxps.ServingTable(f"{out}/serving/{DAYS[0]}/base")
    for delta in sorted(Path(out, "serving", DAYS[1]).glob("delta-*")):
        assert serving.apply(delta)
        found[delta.name] = serving.pull(keys).tobytes()
    found["base"] = boxps.ServingTable(f"{out}/serving/{DAYS[-1]}/base").pull(keys).tobytes()
    return result.resumed_passes, found


def store_pickles():
    metric = boxps.metrics.Metric()
    metric.update({"label": np.array([0, 1, 1, 0]), "pred": np.array([0.1, 0.8, 0.3, 0.4])})
    trainer = Trainer.load("dnn-csv")
    data = trainer.dataset()
    data.set_filelist([f"{DAYS[1]}.csv"])
    values = {
        "config": _wrapper("Adam").config,
        "slots": _SLOTS,
        "job": replace(job("fm"), days=None, files=[f"{DAYS[0]}.csv"], float16=False, out=None),
        "result": trainer.evaluate(data),
        "metric": metric,
        "error": boxps.DataError("bad", "file", 3, "user"),
        "function": boxps.hash_keys,
        "layer": boxps.torch.DataNorm(3),
    }
    Path("values.pickle").write_bytes(pickle.dumps(values))
    torch.save(trainer.model.state_dict(), "dnn.pt")


def use_pickles():
    values = pickle.loads(Path("values.pickle").read_bytes())
    assert values["config"] == _wrapper("Adam").config
    assert values["slots"] == _SLOTS
    assert "0.9" in repr(values["job"])
    values["metric"].update({"label": np.array([1]), "pred": np.array([0.2])})
    trainer = Trainer.load("dnn-csv")
    trainer.model.load_state_dict(torch.load("dnn.pt"))
    data = trainer.dataset()
    data.set_filelist([f"{DAYS[1]}.csv"])
    return {
        "job": run_job(values["job"]).passes,
        "result": figures(replace(values["result"], records=1)),
        "metric": tuple(values["metric"].result()),
        "error": (str(values["error"]), values["error"].line),
        "keys": values["function"]("user", ["u1"]).tolist(),
        "layer": values["layer"](torch.arange(6.0).reshape(2, 3)).detach().numpy(),
        "network": figures(trainer.evaluate(data)),
    }


def store_and_use(folder):
    (folder / "stored").mkdir()
    with chdir(folder / "stored"):
        write_logs()
        # First, since a process with threads must not fork.
        for name in JOBS:
            store_killed_job(name)
        for name in TRAINERS:
            store_trainer(name)
        for rule in RULES:
            store_table(rule)
        store_pickles()
    # Without the killed jobs, so that those run unbroken.
    shutil.copytree(folder / "stored", folder / "used", ignore=shutil.ignore_patterns("run-*"))
    with chdir(folder / "used"):
        return {
            "package": boxps.__file__,
            "pickles": use_pickles(),
            "trainers": {name: use_trainer(name) for name in TRAINERS},
            "tables": {rule: use_table(rule) for rule in RULES},
            "jobs": {name: finish_job(name)[1] for name in JOBS},
        }


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = Path(sys.argv[1]).resolve()
    (folder / "expected.pickle").write_bytes(pickle.dumps(store_and_use(folder)))
