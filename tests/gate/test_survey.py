"""The counts of a pass's sample, against sets in Python."""

from pathlib import Path

import numpy as np
import pytest

from boxps import _core
from boxps.trainer import Job, run_job
from helpers import DEVICE

pytestmark = pytest.mark.device


@pytest.fixture
def surveys(monkeypatch):
    """Trains on the rows, and returns each pass's counts by slot."""
    seen = []
    native = _core.Survey

    class Watched:
        def __init__(self, wrapper):
            self.survey = native(wrapper)

        def finish(self):
            counts = self.survey.finish()
            seen.append({name: tuple(rest) for name, *rest in counts})
            return counts

    monkeypatch.setattr(_core, "Survey", Watched)

    def train(rows, **options):
        Path("rows.csv").write_text("\n".join(map(",".join, [("label", "id", "tags", "x"), *rows])))
        seen.clear()
        columns = {"dense": ["x"], "split": {"tags": "^"}, "dim": {"tags": 8}}
        run_job(Job(["rows.csv"], **columns | {"device": DEVICE, "model": "fm"} | options))
        return list(seen)

    return train


def random_rows(count):
    rng = np.random.default_rng(0)

    def row():
        tags = "^".join(map(str, rng.integers(0, count, rng.integers(3))))
        own = str(rng.integers(count // 4)) if rng.random() < 0.7 else ""
        return str(rng.integers(2)), own, tags, ["", "0", "-0.0", "1.5"][rng.integers(4)]

    return [row() for _ in range(count)]


def test_a_small_pass_is_counted_in_full_against_the_table_as_it_began(surveys):
    rows = random_rows(1000)
    counted = surveys(rows, pass_rows=250)
    assert len(counted) == 4
    for number, counts in enumerate(counted):
        earlier, own = rows[: 250 * number], rows[250 * number :][:250]
        for column, name in ((1, "id"), (2, "tags")):
            known = {key for row in earlier for key in row[column].split("^")}
            keys = [key for row in own for key in row[column].split("^") if key]
            filled = sum(bool(row[column]) for row in own)
            hits = sum(key in known for key in keys)
            assert counts[name] == (250, filled, False, len(keys), hits, len(set(keys)))
        assert counts["x"] == (250, sum(row[3] == "1.5" for row in own), False, 0, 0, 0)


def test_a_sample_is_the_same_whatever_the_threads_tier_and_device(surveys, tmp_path):
    rows = random_rows(24_000)
    admission = {"admit_probability": 0.5}
    options = {"pass_rows": 4000, "batch_size": 1000}
    expected = surveys(rows, **options, device="cpu", threads=1, config=admission)
    sampled, filled, *_ = expected[-1]["id"]
    assert (sampled, filled / sampled) == (1024, pytest.approx(0.7, abs=0.05))
    tier = {"memory_limit": 3 << 20, "ssd_path": str(tmp_path)}
    for config in (admission, admission | tier):
        assert surveys(rows, **options, threads=3, config=config) == expected
