"""What `requires` names, and a stored model of each such feature, which is never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import boxps
from boxps import _saving
from boxps._engine.stored_tables import stored_tables
from fixtures import make
from fixtures.make_features import KEYS, KINDS, rows_of, save, train

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
ALWAYS = {"layers", "decays"}
# A server that knows none of the others still reads the export.
IN_EXPORTS = {"tables", "int8", "keep_last"}


def commits(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("manifest-*"))]


@pytest.mark.parametrize("name", KINDS)
def test_a_model_requires_only_the_feature_that_it_uses(tmp_path, name):
    save(KINDS[name], tmp_path)
    required = {
        "checkpoint": {name, "float16"} if name == "float16_rows" else {name},
        "exports": {name} & IN_EXPORTS,
    }
    for folder, features in required.items():
        found = [set(one["commit"]["requires"]) for one in commits(tmp_path / folder)]
        assert found == [ALWAYS | features] * 2


def without_chance(value):
    """A manifest without its random tokens, and the checksums that depend on the rows' order."""
    if isinstance(value, list):
        return [without_chance(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = {"id", "parent", "latest", "written_by"} | ({"name"} if "xxh3" in value else set())
    return {
        key: None if key in varying or key == "xxh3" else without_chance(item)
        for key, item in value.items()
    }


def test_a_model_that_uses_nothing_new_has_the_first_release_s_manifests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make.save_table()
    folders = [path.name for path in tmp_path.iterdir()]
    assert len(folders) == 5
    for name in folders:
        released = without_chance(commits(FIXTURES / "v1" / name))
        assert without_chance(commits(tmp_path / name)) == released


@pytest.mark.parametrize("name", KINDS)
def test_a_stored_model_opens_whole_and_goes_on(tmp_path, name):
    kind, folder = KINDS[name], shutil.copytree(FIXTURES / "features" / name, tmp_path / name)
    expected = json.loads((folder / "expected.json").read_text())
    stored = stored_tables(_saving.open_commit(folder / "checkpoint"))
    assert (stored.config, stored.tables) == (kind.config, kind.tables or {})
    box = boxps.BoxWrapper(**stored._asdict())
    box.load(folder / "checkpoint")
    assert rows_of(box) == expected["rows"]
    serving = boxps.ServingTable(folder / "exports")
    for table, rows in expected["served"].items():
        assert serving.pull(KEYS, table=table).tolist() == rows

    train(box, kind, KEYS)
    box.save_delta(folder / "next")
    assert serving.apply(folder / "next")
    for table in box.tables:
        rows = box.tables[table].pull(KEYS)
        error = np.abs(rows[:, 3:]).max() / 254 if name == "int8" else 0
        np.testing.assert_allclose(serving.pull(KEYS, table=table), rows, 0, error * 1.001)
    box.save(folder / "checkpoint")
    again = kind.box()
    again.load(folder / "checkpoint")
    assert rows_of(again) == rows_of(box)
