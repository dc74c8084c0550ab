"""What a load reads of arrays that their owner fills again."""

import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import boxps
from boxps._data.sources import snapshots
from helpers import column

pytestmark = pytest.mark.cpu_only

ROWS = 200_000
KEYS = np.arange(1, ROWS + 1)


class Frame:
    """A table from a library that the package does not know."""

    def __init__(self, keys):
        self._table = pa.table({"a": keys})

    def __len__(self):
        return len(self._table)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._table.__arrow_c_stream__(requested_schema)


def read_only(keys):
    view = keys.view()
    view.flags.writeable = False
    return view


VIEWS = {
    "dict": lambda keys: {"a": keys},
    "read-only": lambda keys: {"a": read_only(keys)},
    "batch": lambda keys: pa.record_batch({"a": keys}),
    "lists": lambda keys: {"a": pa.FixedSizeListArray.from_arrays(keys, 1)},
    "dictionary": lambda keys: {"a": pa.DictionaryArray.from_arrays(np.arange(ROWS), keys)},
    "pandas": lambda keys: pd.DataFrame({"a": keys}, copy=False),
    "polars": lambda keys: pytest.importorskip("polars").DataFrame({"a": keys}),
    "other": Frame,
}


def dataset_of(box, source):
    data = boxps.BoxPSDataset(box)
    data.update_settings(use_var=[boxps.Slot("a", hashed=False)], batch_size=ROWS)
    data.set_arrow(source)
    return data


def keys_of(data):
    return np.concatenate([batch["a"].values for batch in data])


@pytest.mark.parametrize("view", VIEWS)
def test_a_preload_has_the_values_of_its_start(box, hook, view):
    keys = KEYS.copy()
    is_refilled = threading.Event()
    data = dataset_of(box, VIEWS[view](keys))
    # Delays the load, so that most of its rows are still unread.
    data.update_settings(thread_num=1)
    data.set_hook("records_loaded", hook(lambda records: is_refilled.wait() and records))
    data.preload_into_memory()
    keys[:] = 7
    is_refilled.set()
    data.wait_preload_done()
    data.begin_pass()
    assert np.array_equal(keys_of(data), KEYS)


@pytest.mark.parametrize("view", ["dict", "pandas", "polars"])
def test_passes_have_the_values_of_their_start(box, view):
    keys = np.tile(KEYS, 20)
    seen = []
    data = dataset_of(box, VIEWS[view](keys))
    for _ in data.passes(ROWS):
        keys[:] = 7
        seen.append(np.array_equal(keys_of(data), KEYS))
    assert seen == [True] * 20


def test_passes_over_more_than_is_copied_notice_a_change(box, monkeypatch):
    monkeypatch.setattr(snapshots, "STREAM_BYTES", KEYS.nbytes)
    keys = np.tile(KEYS, 20)
    data = dataset_of(box, {"a": keys})
    assert [np.array_equal(keys_of(data), KEYS) for _ in data.passes(ROWS)] == [True] * 20
    passes = data.passes(ROWS)
    next(passes)
    keys[-1] = 7
    with pytest.raises(boxps.DataError, match="has changed while passes"):
        list(passes)


def test_a_stream_may_fill_one_array_for_each_batch(box):
    def batches():
        for part in np.split(KEYS, 200):
            keys[:] = part
            yield pa.record_batch({"a": keys})

    keys = np.empty(ROWS // 200, np.int64)
    reader = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches())
    data = dataset_of(box, reader)
    data.load_into_memory()
    data.begin_pass()
    assert np.array_equal(keys_of(data), KEYS)


def test_a_preload_leaves_a_reader_to_the_background(box):
    def batches():
        yield pa.record_batch({"a": [1]})
        yield pa.record_batch({"a": [2 if has_returned.wait(10) else 3]})

    has_returned = threading.Event()
    reader = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches())
    data = dataset_of(box, reader)
    data.preload_into_memory()
    has_returned.set()
    data.wait_preload_done()
    assert column(data, "a") == [[1], [2]]


def test_each_load_reads_the_arrays_anew_and_the_first_says_so(box):
    keys = np.array([1, 2])
    data = dataset_of(box, {"a": keys})
    keys[:] = 3
    with pytest.warns(boxps.DataWarning, match=r"changed since set_arrow"):
        data.load_into_memory()
    assert column(data, "a") == [[3], [3]]
    keys[:] = 4
    data.load_into_memory()
    assert column(data, "a") == [[4], [4]]


def test_an_error_in_the_copy_is_raised_by_the_wait(box):
    data = dataset_of(box, {"a": pa.array([1], pa.timestamp("s"))})
    data.preload_into_memory()
    with pytest.raises(boxps.DataError, match="are not ids"):
        data.wait_preload_done()
