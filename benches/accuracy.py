"""Measures the ready-made models' test AUC on public data, by default and with `--tune`.

Each model runs as a command of its own, so its time includes Python's start and reading the files.
LightGBM, stopped early on the same validation records, stands beside them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from precision import criteo
from sklearn.metrics import roc_auc_score

from boxps.trainer import Job, run_job

MODELS = ("lr", "fm", "dnn", "deepfm", "dcn")
ORDERS = 8


class Data(NamedTuple):
    train: Path
    # Without one, a fifth of the training records is held out.
    valid: Path | None
    test: Path
    flags: tuple[str, ...] = ()

    def frame(self, path: Path) -> pd.DataFrame:
        """The columns that are numbers start with `n`."""
        if "criteo" not in self.flags:
            return pd.read_csv(path, keep_default_na=False)
        names = ["label", *(f"n{n}" for n in range(13)), *(f"c{n}" for n in range(26))]
        return pd.read_csv(path, sep="\t", names=names, dtype=dict.fromkeys(names[14:], str))


def split_in(folder: Path, ending: str, *flags: str) -> Data:
    train, valid, test = (folder / f"{part}{ending}" for part in ("train", "valid", "test"))
    return Data(train, valid, test, flags)


def train(data: Data, model: str, *flags: object) -> tuple[dict[str, Any], float]:
    command = ("train", data.train, "--test", data.test, "--model", model, *data.flags, *flags)
    start = perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "boxps", *map(str, command), "--json"],
        capture_output=True,
        check=True,
    )
    return json.loads(done.stdout), perf_counter() - start


def lightgbm_auc(data: Data) -> float:
    """The number of leaves is chosen on the validation records too."""
    train, test = data.frame(data.train), data.frame(data.test)
    if data.valid is None:
        valid = train.sample(frac=0.2, random_state=0)
        train = train.drop(valid.index)
    else:
        valid = data.frame(data.valid)
    ids = [name for name in train if name != "label" and not name.startswith("n")]
    kinds = {name: pd.CategoricalDtype(train[name].dropna().unique()) for name in ids}

    def features(frame: pd.DataFrame) -> pd.DataFrame:
        known = {it: frame[it].where(frame[it].isin(kinds[it].categories)) for it in ids}
        return frame.drop(columns="label").assign(**known).astype(kinds)

    models = [
        lightgbm.train(
            {"objective": "binary", "metric": "auc", "num_leaves": leaves, "verbose": -1},
            lightgbm.Dataset(features(train), train["label"]),
            3000,
            [lightgbm.Dataset(features(valid), valid["label"])],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        for leaves in (15, 63, 255)
    ]
    best = max(models, key=lambda model: model.best_score["valid_0"]["auc"])
    return float(roc_auc_score(test["label"], best.predict(features(test))))


def measure_auc(name: str, data: Data, models: list[str]) -> None:
    valid = () if data.valid is None else ("--valid", data.valid)
    for model in models:
        (usual, _), (tuned, seconds) = train(data, model), train(data, model, "--tune", *valid)
        aucs = f"default {usual['test_auc']:.4f}, tuned {tuned['test_auc']:.4f}"
        print(f"{name} {model}: {aucs} in {seconds:.0f} s, {tuned['epochs']} epoch(s)", flush=True)


def measure_calibration(data: Data, models: list[str], folder: Path) -> None:
    frame = data.frame(data.train)
    for order in range(ORDERS):
        frame.sample(frac=1, random_state=order).to_parquet(
            folder / f"{order}.parquet", index=False
        )
    for model in models:
        jobs = (
            Job([folder / f"{order}.parquet"], test=[data.test], model=model, dense=["n*"])
            for order in range(ORDERS)
        )
        copcs = np.array([run_job(job).test.copc for job in jobs])
        spread = f"{copcs.min():.3f} to {copcs.max():.3f}"
        print(f"Census {model}: clicks/predicted {spread} in {ORDERS} orders", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frappe", type=Path, help="a folder with train, valid and test.csv")
    parser.add_argument("--census", type=Path, help="a folder with train, valid and test.csv.gz")
    parser.add_argument("--criteo", type=Path, help="a file in Criteo's format")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-peer", action="store_true", help="leave LightGBM out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sets = {}
        if options.frappe:
            sets["Frappe"] = split_in(options.frappe, ".csv")
        if options.census:
            sets["Census"] = split_in(options.census, ".csv.gz", "--dense", "n*")
            measure_calibration(sets["Census"], options.models, Path(folder))
        if options.criteo:
            parts = criteo(options.criteo, Path(folder))
            sets["Criteo"] = Data(parts.train[0], None, parts.test, ("--format", "criteo"))
        for name, data in sets.items():
            measure_auc(name, data, options.models)
            if not options.no_peer:
                print(f"{name} LightGBM: {lightgbm_auc(data):.4f}", flush=True)


if __name__ == "__main__":
    main()
