"""Click logs with drift and a daily and a weekly cycle, and the faults that a day may have."""

import datetime
import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from boxps.trainer import Job, run_job

# A Thursday, so that a weekend and a new month come early in a run.
FIRST = datetime.date(2026, 1, 22)


def date_of(day):
    """Days count from 1."""
    return f"{FIRST + datetime.timedelta(day - 1):%Y%m%d}"


@dataclass(frozen=True)
class Site:
    records: int = 12_000
    click_rate: float = 0.1
    pass_rows: int = 5000
    seed: int = 0
    extension: str = "csv"
    # The factors of a weekend, and the amplitude of the click rate within a day.
    weekend_traffic: float = 0.6
    weekend_clicks: float = 1.2
    daily_cycle: float = 0.25

    def columns(self, day):
        date = FIRST + datetime.timedelta(day - 1)
        is_weekend = date.weekday() >= 5
        rng = np.random.default_rng([self.seed, day])
        traffic = (self.weekend_traffic if is_weekend else 1) * 1.01**day * rng.lognormal(0, 0.05)
        count = int(self.records * traffic)
        time = np.sort(rng.random(count))
        user = (self.records * rng.random(count) ** 3).astype(int) + 20 * day
        # Each day brings new items, which are the most shown, and old ones go.
        item = 15 * day + 300 - (300 * rng.random(count) ** 2).astype(int)
        device = rng.choice(3, count, p=[0.6, 0.3, 0.1])
        price = rng.lognormal(0, 1, count)
        effect = np.exp(0.9 * np.sin(item * 12.9898) + 0.4 * np.sin(user * 78.233) - 0.2 * device)
        level = (self.weekend_clicks if is_weekend else 1) * 0.99**day * rng.lognormal(0, 0.04)
        cycle = 1 + self.daily_cycle * np.sin(2 * np.pi * time)
        click = rng.random(count) < self.click_rate * level * cycle * effect / effect.mean()
        hour = (24 * time).astype(int)
        return {
            "click": click.astype(int),
            "buy": (click & (rng.random(count) < 0.4)).astype(int),
            "user": user,
            "item": item,
            "device": device,
            "city": np.where(rng.random(count) < 0.6, rng.integers(1, 80, count).astype(str), ""),
            "date": np.full(count, day),
            "month": np.full(count, date.month),
            "hour": hour,
            "date_hour": 100 * day + hour,
            "session": 10**7 * day + rng.integers(0, count // 8 + 1, count),
            "price": price.round(2),
            "is_weekend": np.full(count, int(is_weekend)),
        }

    def write(self, day, fault=None):
        columns = self.columns(day)
        table = pa.table(fault(columns) if fault else columns)
        path = Path(f"logs/{date_of(day)}/part.{self.extension}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.extension == "parquet":
            pyarrow.parquet.write_table(table, path)
            return
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table, text)
        content = text.getvalue().to_pybytes()
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)

    def job(self, last, **options):
        own = {"label": "click", "ignore": ["buy"], "dense": ["price", "is_weekend"], "out": "run"}
        own |= {"pass_rows": self.pass_rows, "days": f"{date_of(1)}..{date_of(last)}"}
        return Job(["logs/{date}"], **own | {"batch_size": 256} | options)

    def train(self, last, on_pass=None, **options):
        """Writes the days that are missing, as healthy ones."""
        for day in range(1, last + 1):
            if not Path("logs", date_of(day)).exists():
                self.write(day)
        return run_job(self.job(last, **options), on_pass=on_pass)


def clicks_times(factor, label="click", start=0):
    """From that record on."""

    def fault(columns):
        old = columns[label]
        draws = np.random.default_rng(0).random(len(old))
        chance = (factor - 1) * old.mean() / (1 - old.mean())
        new = old * (draws < factor) if factor < 1 else old | (draws < chance)
        return columns | {label: np.concatenate([old[:start], new[start:]])}

    return fault


def emptied(name, share=1.0):
    def fault(columns):
        is_lost = np.random.default_rng(0).random(len(columns[name])) < share
        return columns | {name: np.where(is_lost, "", columns[name].astype(str))}

    return fault


def respelled(name, share=1.0):
    def fault(columns):
        old = columns[name].astype(str)
        is_changed = np.random.default_rng(0).random(len(old)) < share
        return columns | {name: np.where(is_changed, np.char.add("id-", old), old)}

    return fault


def cut_to(share):
    """Evenly over the day."""

    def fault(columns):
        is_kept = np.random.default_rng(0).random(len(columns["click"])) < share
        return {name: values[is_kept] for name, values in columns.items()}

    return fault


def shuffled(name):
    return lambda columns: columns | {name: np.random.default_rng(0).permutation(columns[name])}
