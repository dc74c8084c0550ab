"""Small daily logs, and ways to look at a run that do not go through boxps."""

import json
from pathlib import Path

import numpy as np

from boxps.trainer import Job, run_job
from helpers import contents, key_of

DAYS = [f"202601{day:02}" for day in range(1, 8)]
# A key that is not seen for a day is evicted, so the files have `removed` lists too.
AGEING = {"delete_after_unseen_days": 0, "embedx_threshold": 0.5, "delete_threshold": 0}


def write_day(day, users=None):
    """Three passes. User 259 comes on the first three days, and each day has users of its own."""
    number = DAYS.index(day)
    random = np.random.default_rng(number)
    users = users or [
        *range(5),
        *[259] * (number < 3),
        *range(1000 + 5 * number, 1010 + 5 * number),
    ]
    lines = (
        f"{random.integers(2)},{random.choice(users)},{random.integers(8)},{random.integers(300)}\n"
        for _ in range(150)
    )
    Path(f"{day}.csv").write_text("label,user,item,age\n" + "".join(lines))


def train(last, out="run", first=DAYS[0], **options):
    options = {"model": "fm", "dim": 2, "config": AGEING, "threads": 1, "pass_rows": 50} | options
    return run_job(Job(["{date}.csv"], days=f"{first}..{last}", out=out, **options))


def user(number):
    return key_of("user", str(number))


def holders(key, folder="run"):
    return [path for path, data in contents(folder).items() if key.to_bytes(8, "little") in data]


def manifests(folder="run"):
    paths = sorted(Path(folder).rglob("manifest-*.json"))
    return {path: json.loads(path.read_text())["commit"] for path in paths}


def stored_rows(path):
    """By table and key, the records of a commit, read as the format's description says."""
    tables = {}
    for name, table in json.loads(path.read_text())["commit"]["tables"].items():
        rows = tables[name] = {}
        for layer in table["layers"]:
            for file in layer["removed"]:
                for key in np.fromfile(path.parent / file["name"], "<u8").tolist():
                    rows.pop(key, None)
            for group, files in layer["rows"].items():
                dtype = [(one["name"], one["type"], one["width"]) for one in table["groups"][group]]
                dtype = np.dtype([(name, kind, (width,)) for name, kind, width in dtype])
                for file in files:
                    for record in np.fromfile(path.parent / file["name"], dtype):
                        rows[int(record["key"][0])] = record
        assert len(rows) == table["keys"]
    return tables


def stored_bytes(path, without=()):
    return {
        name: {key: record.tobytes() for key, record in rows.items() if key not in without}
        for name, rows in stored_rows(path).items()
    }
