"""The forecast of `boxps plan`, against counts of the whole and against real jobs."""

import json

import numpy as np
import pytest

import boxps
from boxps._plan.popularity import estimate
from boxps.trainer import Job, run_job

pytestmark = pytest.mark.cpu_only

RECORDS = 200_000


def zipf(random, size, exponent, count=RECORDS):
    shares = np.cumsum(np.arange(1.0, size + 1) ** -exponent)
    return np.searchsorted(shares, random.random(count) * shares[-1])


COLUMNS = {
    "a long tail": lambda random: zipf(random, 10**6, 1.05),
    "a tail that ends": lambda random: zipf(random, 10**4, 1.05),
    "a few values": lambda random: random.integers(0, 24, RECORDS),
    "uniform, and soon complete": lambda random: random.integers(0, 30_000, RECORDS),
    "uniform, and far from it": lambda random: random.integers(0, 10**6, RECORDS),
    "row ids": lambda _: np.arange(RECORDS),
    "sessions": lambda random: np.repeat(zipf(random, 10**6, 0.9, RECORDS // 5), 5),
    "regulars and one-offs": lambda random: np.where(
        random.random(RECORDS) < 0.3, np.arange(RECORDS) + 10**7, random.integers(0, 5000, RECORDS)
    ),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_tenth_of_a_column_tells_its_distinct_values(name):
    keys = COLUMNS[name](np.random.default_rng(0)).astype(np.uint64)
    tenth = RECORDS // 10
    population = estimate(keys[:tenth], np.arange(tenth, dtype=np.int32), tenth)
    assert population.distinct(RECORDS) == pytest.approx(len(np.unique(keys)), rel=0.12)
    assert population.traffic == pytest.approx(1, rel=0.02)


def settings_of(run, *arguments):
    status, out, error = run("plan", *arguments, "--model", "fm", "--json")
    assert status == 0, error
    return json.loads(out)["settings"]


def test_a_tenth_of_the_criteo_sample_tells_its_keys_and_ram(run, write, real_data):
    whole = real_data / "criteo/criteo_merged.tsv"
    lines = whole.read_bytes().splitlines(keepends=True)
    tenth = write(b"".join(lines[: len(lines) // 10]))
    forecast = settings_of(run, tenth, "--day-records", len(lines))[0]["days"][0]
    stats = run_job(Job([whole], format="criteo", model="fm")).trainer.box.table.stats()
    for name in ("keys", "ram_bytes"):
        assert forecast[name] == pytest.approx(stats[name], rel=0.2)


def test_slots_that_share_their_keys_are_counted_together(run, write, report):
    ids = np.random.default_rng(0).integers(1, 5000, (3000, 2))
    log = write("".join(f"{a % 2}:click {a}:x {b}:y\n" for a, b in ids))
    forecast = settings_of(run, log)[0]["days"]
    assert forecast[0]["keys"] == pytest.approx(len(np.unique(ids)), rel=0.03)
    assert forecast[2]["keys"] == pytest.approx(5000, rel=0.1)


def rows_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.rows"))


def test_each_setting_is_forecast_as_a_job_of_seven_days_turns_out(run, tmp_path, sample):
    random = np.random.default_rng(0)
    for day in range(1, 9):
        ids = [zipf(random, 200_000, 0.9, 8000), random.integers(0, 5000, 8000)]
        rows = np.column_stack([random.random(8000) < 0.1, *ids])
        np.savetxt(tmp_path / f"2026010{day}.csv", rows, "%d", ",", header="label,a,b", comments="")
    tomorrow = np.concatenate([boxps.hash_keys(*it) for it in zip("ab", ids, strict=True)])

    settings = settings_of(run, tmp_path / "20260101.csv", "--pass-rows", 4000)
    assert len(settings) == 5
    for setting in sample(reversed(settings), 1):
        out = tmp_path / setting["name"]
        options = {"config": setting["config"], "days": "20260101..20260107", "out": out / "run"}
        box = run_job(
            Job([tmp_path / "{date}.csv"], model="fm", pass_rows=4000, **options)
        ).trainer.box
        box.save(out / "full", full=True)
        rows = box.table.to_arrow()
        has_vector = np.isin(tomorrow, rows.filter(rows["has_embedx"])["key"].to_numpy())
        real = {
            "day": 7,
            "keys": len(rows),
            "checkpoint_bytes": rows_bytes(out / "full"),
            "delta_bytes": rows_bytes(max(out.glob("run/**/20260107/delta*"))),
            "without_vector": 1 - has_vector.mean(),
        }
        forecast = setting["days"][1]
        assert {name: forecast[name] for name in real} == pytest.approx(real, rel=0.15), setting
