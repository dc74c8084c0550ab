"""Measures what float16 rows, int8 exports and admission cost in test AUC, on public click logs.

Each cost is a mean over seeds of the difference from the float32 model of the same seed.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

import boxps
from boxps.trainer import Job, Trainer, run_job

PROBABILITIES = (0.5, 0.2, 0.05)


class Data(NamedTuple):
    train: list[Path]
    test: Path
    format: str


def criteo(source: Path, folder: Path) -> Data:
    """The first four fifths train, and the rest test."""
    lines = source.read_text().splitlines(keepends=True)
    cut = len(lines) * 4 // 5
    for name, part in {"train": lines[:cut], "test": lines[cut:]}.items():
        (folder / name).write_text("".join(part))
    return Data([folder / "train"], folder / "test", "criteo")


def train(data: Data, model: str, seed: int, **config: Any) -> Trainer:
    job = Job(data.train, format=data.format, model=model, seed=seed, threads=1, config=config)
    return run_job(job).trainer


def auc(trainer: Trainer, data: Data) -> float:
    dataset = trainer.dataset()
    dataset.set_filelist([data.test])
    return trainer.evaluate(dataset).auc


def auc_served_as_int8(trainer: Trainer, data: Data) -> float:
    """Replaces the trainer's rows with those that a server reads from an int8 base."""
    table = trainer.box.table
    keys = table.to_arrow()["key"]
    with tempfile.TemporaryDirectory() as folder:
        trainer.box.save_base(f"{folder}/checkpoint", f"{folder}/base", dtype="int8")
        rows = boxps.ServingTable(f"{folder}/base").pull(keys)
    table.import_arrow({"key": keys, "embed_w": rows[:, 2], "embedx": rows[:, 3:]})
    return auc(trainer, data)


def measure(name: str, data: Data, model: str, seeds: int) -> None:
    aucs = defaultdict[str, list[float]](list)
    keys = defaultdict[str, list[int]](list)
    configs: dict[str, dict[str, Any]] = {"float32": {}, "float16 rows": {"dtype": "float16"}}
    configs |= {f"admission {p}": {"admit_probability": p} for p in PROBABILITIES}
    for seed in range(seeds):
        for variant, config in configs.items():
            trainer = train(data, model, seed, **config)
            scores = {variant: auc(trainer, data)}
            if "admit_probability" not in config:
                scores[f"{variant}, int8 export"] = auc_served_as_int8(trainer, data)
            for title, score in scores.items():
                aucs[title].append(score)
                keys[title].append(len(trainer.box.table))
            trainer.box.finalize()
    for title, scores in aucs.items():
        costs = [base - score for base, score in zip(aucs["float32"], scores, strict=True)]
        print(
            f"| {name} | {model} | {title} | {statistics.mean(keys[title]):,.0f} "
            f"| {statistics.mean(scores):.5f} | {statistics.mean(costs):+.5f} "
            f"| {statistics.stdev(costs) / seeds**0.5:.5f} |",
            flush=True,
        )


def main() -> None:
    sample = os.environ.get("BOXPS_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--criteo",
        type=Path,
        default=sample and Path(sample, "criteo", "criteo_merged.tsv"),
        help="a file in Criteo's format (default: the sample in BOXPS_DATA)",
    )
    parser.add_argument("--frappe", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("--frappe-sweeps", type=int, default=3, help="times it is trained on")
    parser.add_argument("--models", nargs="+", default=["fm", "deepfm"])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if not (options.criteo or options.frappe) or options.seeds < 2:
        parser.error("it needs --criteo, --frappe or BOXPS_DATA, and at least two seeds")
    torch.set_num_threads(1)
    print(
        "| Data | Model | Variant | Keys | AUC | Cost | Its standard error |\n" + "|---" * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        sets = {}
        if options.criteo:
            sets["Criteo"] = criteo(options.criteo, Path(folder))
        if options.frappe:
            files = [options.frappe / "train.csv"] * options.frappe_sweeps
            sets["Frappe"] = Data(files, options.frappe / "test.csv", "csv")
        for name, data in sets.items():
            for model in options.models:
                measure(name, data, model, options.seeds)


if __name__ == "__main__":
    main()
