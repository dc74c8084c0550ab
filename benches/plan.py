"""Sets the forecasts of `boxps plan` against real runs. `docs/guide/planning.md` has the results.

python benches/plan.py FOLDER [--criteo FILE] [--workloads zipf uniform bags] [--days]
"""

import argparse
import contextlib
import io
import json
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import boxps
from boxps._cli import main
from boxps.trainer import Job, run_job
from boxps.trainer._daily import Observer, Run

sys.path.insert(0, str(Path(__file__).parent / "peers"))
from workload import DENSE, SLOTS, Workload

DAY_RECORDS = 40_000
PASS_ROWS = 10_000
# Each column's ids, and the exponent of their popularity.
COLUMNS = {"user": (2_000_000, 0.9), "item": (100_000, 1.1), "shop": (50_000, 0), "hour": (24, 0)}


def plan(*arguments: object) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["plan", *map(str, arguments), "--model", "fm", "--json"]) == 0
    return dict(json.loads(output.getvalue()))


def compare(title: str, forecast: dict[str, Any], real: dict[str, float]) -> None:
    errors = (
        f"{name} {value:,.6g} ({forecast[name] / value - 1:+.1%})" for name, value in real.items()
    )
    print(f"{title}: {', '.join(errors)}", flush=True)


def first_tenth(title: str, files: list[str], records: int, tenth: Path, **options: Any) -> None:
    with Path(files[0]).open("rb") as source, tenth.open("wb") as target:
        target.writelines(islice(source, records // 10))
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    forecast = plan(tenth, *flags, "--day-records", records)["settings"][0]["days"][0]
    stats = run_job(Job(files, model="fm", **options)).trainer.box.table.stats()
    compare(title, forecast, {"keys": stats["keys"], "ram_bytes": stats["ram_bytes"]})


def of_workload(folder: Path) -> None:
    workload = Workload(folder)
    workload.generate()
    slots = [("label", "float", 1), ("dense", "float", DENSE)]
    lines = [f'name: "{n}" type: "{kind}" is_dense: true shape: {size}' for n, kind, size in slots]
    lines += [f'name: "slot{number}" type: "uint64"' for number in range(SLOTS)]
    feed = folder / "feed.prototxt"
    feed.write_text(f"multi_slot_desc {{ {' '.join(f'slots {{ {it} }}' for it in lines)} }}")
    files = workload.multislot_files
    first_tenth(folder.name, files, workload.records, folder / "tenth", slots=str(feed))


def write_days(folder: Path) -> None:
    random = np.random.default_rng(0)
    shares = [np.cumsum(np.arange(1.0, size + 1) ** -power) for size, power in COLUMNS.values()]
    for day in range(1, 32):
        ids = [np.searchsorted(it, random.random(DAY_RECORDS) * it[-1]) for it in shares]
        rows = np.column_stack([random.random(DAY_RECORDS) < 0.05, *ids])
        header = ",".join(["label", *COLUMNS])
        np.savetxt(folder / f"202601{day:02}.csv", rows, "%d", ",", header=header, comments="")


def rows_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.rows"))


class PeakRam(Observer):
    """Looks at the table after each batch."""

    table: boxps.Table
    ram_bytes = 0

    def progress(self, *_: Any) -> Any:
        def look(_: float) -> None:
            self.ram_bytes = max(self.ram_bytes, self.table.stats()["ram_bytes"])

        return contextlib.nullcontext(look)


def of_days(folder: Path) -> None:
    """A job of 30 days for each setting, against the plan of its first day."""
    folder.mkdir(parents=True)
    write_days(folder)
    for number, setting in enumerate(
        plan(folder / "20260101.csv", "--pass-rows", PASS_ROWS)["settings"]
    ):
        out = folder / f"run-{number}"
        peak = PeakRam()
        for forecast in setting["days"]:
            day = 20260100 + forecast["day"]
            job = Job(
                [folder / "{date}.csv"],
                model="fm",
                pass_rows=PASS_ROWS,
                batch_size=1000,
                config=setting["config"],
                days=f"20260101..{day}",
                out=out,
            )
            run = Run(job, peak)
            peak.table = run.trainer.box.table
            box = run.complete().trainer.box
            box.save(full := folder / f"full-{number}-{day}", full=True)
            rows = box.table.to_arrow()
            ids = np.loadtxt(folder / f"{day + 1}.csv", np.int64, delimiter=",", skiprows=1)
            keys = [boxps.hash_keys(name, ids[:, at]) for at, name in enumerate(COLUMNS, 1)]
            with_vector = rows.filter(rows["has_embedx"])["key"].to_numpy()
            real = {
                "keys": len(rows),
                "ram_bytes": peak.ram_bytes,
                "checkpoint_bytes": rows_bytes(full),
                "delta_bytes": rows_bytes(max(out.glob(f"**/{day}/delta*"))),
                "without_vector": 1 - np.isin(keys, with_vector).mean(),
            }
            compare(f"{setting['name']}, day {forecast['day']}", forecast, real)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the records are generated")
    parser.add_argument("--criteo", type=Path, help="a file of Criteo's logs")
    parser.add_argument("--workloads", nargs="*", default=[], help="zipf, uniform or bags")
    parser.add_argument("--days", action="store_true", help="run a job of 30 days for each setting")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.criteo:
        count = options.criteo.read_bytes().count(b"\n")
        first_tenth(
            "criteo", [str(options.criteo)], count, options.folder / "tenth", format="criteo"
        )
    for name in options.workloads:
        of_workload(options.folder / name)
    if options.days:
        of_days(options.folder / "days")
