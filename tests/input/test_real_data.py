"""The public samples, in every format."""

import gzip

import pandas as pd
import pyarrow as pa
import pytest

import boxps

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::boxps.DataWarning")]

CRITEO = {"format": "criteo"}
SAMPLES = {
    "criteo/criteo_merged.tsv": (37_697, CRITEO),
    "criteo/variants/kaggle_train.tiny.csv": (1999, {}),
    "criteo/variants/pandas_floats_crlf.csv": (1999, {}),
    "criteo/variants/ragged_1k.tsv": (1000, CRITEO),
    "criteo/variants/unlabelled_test_1k.tsv": (1000, CRITEO | {"unlabelled": True}),
    "deepctr/avazu_sample.txt": (100, {"format": "csv", "label": "click"}),
    "fuxictr/tiny_csv": (100, {"label": "clk", "split": {"click_sequence": "^"}}),
    "fuxictr/tiny_parquet": (100, {"label": "clk"}),
    "libffm": (200, {"format": "libffm"}),
    "libsvm": (1611, {"format": "libsvm"}),
    "merlin": (1000, {"dense": ["user_age"], "ignore": ["event_*", "*_norm"]}),
    "open-bandit": (10_000, {"label": "click", "dense": ["*affinity*"]}),
    "paddle/feasign_slot": (10, {"format": "feasign:slot"}),
    "paddle/multislot/*-0000": (100, {"label": "click"}),
    "paddle/slot_feasign/bst*": (99, {"format": "slot:value"}),
    "paddle/slot_feasign/criteo*": (80, {"format": "slot:value"}),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_sample_has_its_records(read, real_data, name):
    count, settings = SAMPLES[name]
    if "multislot" in name:
        (description,) = real_data.glob("paddle/multislot/*.prototxt")
        settings = settings | {"use_var": boxps.read_feed_description(description)}
    assert {len(values) for values in read(real_data / name, **settings).values()} == {count}


def test_the_same_records_give_one_model_in_every_format(report, write, real_data, tmp_path):
    folder = real_data / "criteo"
    text = b"".join((folder / "criteo_merged.tsv").read_bytes().splitlines(True)[:1999])
    kaggle = folder / "variants/kaggle_train.tiny.csv"
    floats = folder / "variants/pandas_floats_crlf.csv"
    parquet = tmp_path / "criteo.parquet"
    pd.read_csv(floats, dtype={f"C{n}": str for n in range(1, 27)}).to_parquet(parquet)
    plain = [write(text), write(gzip.compress(text)), write(pa.compress(text, "zstd", True))]
    tables = [kaggle, floats, parquet, write(gzip.compress(kaggle.read_bytes()), ".csv.gz")]
    reports = [report(path, "--format", "criteo", "--model", "fm") for path in plain + tables]
    reports += [
        report(path, "--ignore", "id", "--bucketed", "i*", "--model", "fm") for path in tables
    ]
    assert len({(one["rows"], one["fingerprint"]) for one in reports}) == 1
    assert reports[0]["rows"] == 1999
