"""Small requests that would grow large, and the large ones that a server still answers."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import flight

import boxps
from boxps.serving import _client, _requests
from boxps.trainer import Job, run_job

pytestmark = pytest.mark.cpu_only

ROWS = 1 << 16
MIB = 1 << 20
TEXT = "x" * MIB


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A plain Flight client, and the most memory that its server has had."""
    folder = tmp_path_factory.mktemp("limits")
    (folder / "a.csv").write_text("label,a,tags\n" + "1,x,p q\n0,y,r\n" * 50)
    run_job(Job([folder / "a.csv"], split={"tags": " "}, out=folder / "run"))
    command = [sys.executable, "-m", "boxps", "serve", folder / "run", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with flight.FlightClient(process.stdout.readline().strip()) as client:
                predict(client, as_stream(records(a=["x"])))
                yield client, Path(f"/proc/{process.pid}")
        finally:
            process.kill()


def predict(client, body):
    _, scores = client.do_action(("predict", body))
    return np.frombuffer(scores.body, np.float32)


def peak_bytes(process):
    (line,) = (line for line in (process / "status").read_text().splitlines() if "VmHWM" in line)
    return int(line.split()[1]) << 10


def records(**columns):
    count = len(next(iter(columns.values())))
    return pa.record_batch({"a": pa.nulls(count), "tags": pa.nulls(count)} | columns)


def as_stream(*batches, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)
    ) as to:
        for batch in batches:
            to.write(batch)
    return sink.getvalue().to_pybytes()


def repeated(batch, count, **options):
    """The last message of the batch's stream, that many times."""
    stream = as_stream(batch, **options)
    *_, last = pa.ipc.MessageReader.open_stream(stream)
    return stream[:-8] + last.serialize().to_pybytes() * (count - 1)


def dictionary(values, count=ROWS):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), values)


def run_of(value, count=ROWS):
    return pa.RunEndEncodedArray.from_arrays(pa.array([count], pa.int64()), value)


def one_list(values):
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def nulls(count):
    return pa.Array.from_buffers(pa.null(), count, [None])


def views(text, count=ROWS):
    _, view, data = pa.array([text], pa.string_view()).buffers()
    if pa.cpp_version_info.major < 20:
        pytest.skip("this pyarrow cannot make an array of views from buffers")
    return pa.Array.from_buffers(
        pa.string_view(), count, [None, pa.py_buffer(view.to_pybytes() * count), data]
    )


def growing_dictionary():
    words = pa.array([TEXT * 8, *map(str, range(200))])
    batches = [records(a=dictionary(words[:count], 1)) for count in range(1, 200)]
    return as_stream(*batches, emit_dictionary_deltas=True)


def zero_width_dictionary(value, kind, length, deltas=1):
    """A dictionary that claims a length at no cost, and then grows by nulls."""
    mark = 1234
    values = [value] * mark
    if pa.types.is_large_list(kind):
        growing = [[values, *[[None]] * count] for count in range(deltas + 1)]
    else:
        growing = [values + [None] * count for count in range(deltas + 1)]
    batches = [records(other=dictionary(pa.array(one, kind), 1)) for one in growing]
    stream = as_stream(*batches, emit_dictionary_deltas=True)
    return stream.replace(struct.pack("<q", mark), struct.pack("<q", length))


def growing_views():
    batches = [records(other=dictionary(views(TEXT, count), 1)) for count in (5000, 5001)]
    return as_stream(*batches, emit_dictionary_deltas=True)


def shared_field():
    """Each entry of the schema's list of fields is made to point at the one with the long name."""
    schema = pa.schema([(TEXT, pa.null()), *[("b", pa.null())] * 2999])
    data = bytearray(schema.serialize())
    start = data.index(struct.pack("<I", len(schema))) + 4
    (first,) = struct.unpack_from("<I", data, start)
    struct.pack_into(f"<{len(schema)}I", data, start, *(first - 4 * n for n in range(len(schema))))
    return bytes(data)


def deep_json():
    notes = {
        "ARROW:extension:name": "arrow.fixed_shape_tensor",
        "ARROW:extension:metadata": "[" * MIB,
    }
    field = pa.field("a", pa.list_(pa.int8(), 1), metadata=notes)
    return pa.schema([field]).serialize().to_pybytes()


def announcing(length):
    """A compressed buffer of 8,000 bytes that claims another length."""
    stream = as_stream(records(a=np.zeros(1000, np.int64)), compression="zstd")
    return stream.replace(struct.pack("<q", 8000), struct.pack("<q", length))


def list_views():
    starts = np.zeros(ROWS, np.int32)
    lengths = np.full(ROWS, ROWS, np.int32)
    return pa.ListViewArray.from_arrays(starts, lengths, np.arange(ROWS))


UNPACKED = "unpacked request's size"
DECODED = "decoded, the request's size"
TOO_LARGE = {
    "zstd": (lambda: repeated(records(a=[TEXT] * 8), 200, compression="zstd"), UNPACKED),
    "lz4": (lambda: repeated(records(a=[TEXT] * 8), 200, compression="lz4"), UNPACKED),
    "zstd, in the old format": (
        lambda: repeated(
            records(a=[TEXT] * 8),
            200,
            compression="zstd",
            metadata_version=pa.ipc.MetadataVersion.V4,
        ),
        UNPACKED,
    ),
    "a compressed dictionary": (
        lambda: as_stream(records(a=dictionary([TEXT] * 65, 1)), compression="zstd"),
        UNPACKED,
    ),
    "a buffer's length": (lambda: announcing(1 << 40), UNPACKED),
    "a message's length": (lambda: struct.pack("<iI", -1, 2**31 - 8) + bytes(64), "not an Arrow"),
    "a growing dictionary": (growing_dictionary, "with their dictionaries"),
    "a dictionary for many batches": (
        lambda: repeated(records(a=dictionary([TEXT * 8], 1)), 10_000),
        "with their dictionaries",
    ),
    "empty structs": (lambda: zero_width_dictionary({}, pa.struct([]), 1 << 30), UNPACKED),
    "empty binaries": (lambda: zero_width_dictionary(b"", pa.binary(0), 1 << 30), UNPACKED),
    "empty structs in a list": (
        lambda: zero_width_dictionary({}, pa.large_list(pa.struct([])), 1 << 30),
        UNPACKED,
    ),
    "empty structs for many batches": (
        lambda: zero_width_dictionary({}, pa.struct([]), 1 << 26, deltas=20),
        "with their dictionaries",
    ),
    "a dictionary of text": (lambda: as_stream(records(a=dictionary([TEXT]))), DECODED),
    "a dictionary of lists": (
        lambda: as_stream(records(a=dictionary(one_list(pa.array(range(ROWS)))))),
        DECODED,
    ),
    "a long dictionary": (
        lambda: as_stream(records(a=dictionary([TEXT * 4, *[""] * 3000], 1000))),
        DECODED,
    ),
    "a dictionary of split cells": (
        lambda: as_stream(records(tags=dictionary(["p " * ROWS]))),
        DECODED,
    ),
    "a run of text": (lambda: as_stream(records(a=run_of([TEXT]))), DECODED),
    "a run in a list": (lambda: as_stream(records(a=one_list(run_of([7], 1 << 30)))), DECODED),
    "nulls in a list": (lambda: as_stream(records(a=one_list(nulls(1 << 30)))), DECODED),
    "views of one text": (lambda: as_stream(records(a=views(TEXT))), DECODED),
    "views of one list": (lambda: as_stream(records(a=list_views())), DECODED),
    "rows of nulls": (lambda: repeated(records(a=nulls(ROWS)), 1000), "number of rows"),
    "empty batches": (lambda: repeated(records(a=nulls(0)), 20_000), "batches and dict"),
    "batches of one row": (lambda: repeated(records(a=["x"]), 16_385), "batches and dict"),
    "encoded batches": (lambda: repeated(records(a=dictionary(["x"], 1)), 2049), "columns read"),
    "a wide dictionary for many batches": (
        lambda: repeated(records(other=dictionary([dict.fromkeys(map(str, range(1000)))], 1)), 600),
        "batches times",
    ),
    "a delta to a dictionary of views": (growing_views, "views may have"),
    "wide batches": (
        lambda: repeated(records(**{str(n): nulls(1) for n in range(1000)}), 3000),
        "batches times",
    ),
    "one field many times": (shared_field, UNPACKED),
    "deep JSON": (deep_json, "brackets"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_request_is_refused_before_it_grows(served, name):
    client, process = served
    make, cause = TOO_LARGE[name]
    before = peak_bytes(process)
    body = make()
    with pytest.raises(flight.FlightServerError) as caught:
        predict(client, body)
    sent = json.loads(caught.value.extra_info)
    assert (sent["error"], cause in sent["message"]) == ("ValueError", True), sent
    assert len(sent["message"]) < 200
    # gRPC and pyarrow copy a request as they receive it.
    assert peak_bytes(process) - before < 4 * len(body) + 32 * MIB
    assert len(predict(client, as_stream(records(a=["x"])))) == 1


def test_a_push_is_bounded_likewise(box):
    grads = pa.LargeListArray.from_arrays([0, 1 << 30], run_of([1.0], 1 << 30))
    with (
        boxps.Server.create_local_server(box.table) as server,
        flight.FlightClient(server.target) as client,
    ):
        for columns in (
            {"key": [1], "grad": grads},
            {"key": run_of([TEXT]), "grad": run_of([[1.0] * 5])},
        ):
            with pytest.raises(flight.FlightServerError, match=DECODED):
                list(client.do_action(("push", as_stream(pa.record_batch(columns)))))
        good = pa.record_batch({"key": [1, 2], "grad": [[1.0] * 5] * 2})
        list(client.do_action(("push", as_stream(good, compression="zstd"))))
    assert len(box.table) == 2


def test_encoded_requests_score_as_plain_ones(served):
    client = served[0]
    words = pa.array(["x", "y", None, "z"] * 250)
    plain = records(a=words, tags=["p q", "r"] * 500)
    expected = predict(client, as_stream(plain))
    assert len(set(expected)) == 4
    encoded = (
        words.dictionary_encode(),
        pc.run_end_encode(words),
        words.cast(pa.string_view()),
        pa.array([[word] for word in words.to_pylist()], pa.list_view(pa.string())),
    )
    for body in (
        as_stream(plain, compression="zstd"),
        as_stream(plain, compression="lz4"),
        as_stream(plain, use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4),
        as_stream(plain[:0], *(plain[at : at + 1] for at in range(1000))),
        *(as_stream(records(a=one, tags=plain["tags"].dictionary_encode())) for one in encoded),
        # What the model does not read is never decoded.
        as_stream(plain.append_column("label", run_of([TEXT], 1000))),
    ):
        assert predict(client, body).tolist() == expected.tolist()


def test_small_batches_are_read_as_one():
    batch = records(a=[["x"], []], tags=[True, None], other=dictionary(["x"], 2))
    table = _requests.checked(pa.Table.from_batches([batch] * 100), {"a": False, "tags": True})
    assert [column.num_chunks for column in table.columns] == [1, 1, 1]
    assert table["a"].to_pylist() == [["x"], []] * 100


def test_a_client_joins_more_batches_than_a_server_takes():
    def sent(batches):
        return _requests.read_table(_client._as_ipc(pa.Table.from_batches(batches)), ROWS)

    assert sent([records(a=dictionary(["x"], 1))] * 20_000)["a"].num_chunks == 1
    # Together these have more words than their indices can count.
    batches = [records(a=dictionary([f"{n} {m}" for m in range(100)], 1)) for n in range(3)]
    assert sent(batches)["a"].to_pylist() == ["0 0", "1 0", "2 0"]


def test_requests_at_the_limits_are_answered(served):
    client = served[0]
    (unknown,) = predict(client, as_stream(records(a=["unknown"])))
    for batch, options in [
        (records(a=[TEXT] * 63), {"compression": "zstd"}),
        (records(a=dictionary([TEXT[:1200]], 1 << 18)), {}),
    ]:
        assert predict(client, as_stream(batch, **options)).tolist() == [unknown] * len(batch)


def test_a_damaged_stream_is_refused_or_answered(served):
    client = served[0]
    random = np.random.default_rng(0)
    lists = pa.array([["x"], ["y", "x"]], pa.list_view(pa.string_view()))
    streams = [
        as_stream(records(a=dictionary(lists, 2), tags=run_of(["p q"], 2))),
        as_stream(records(a=pa.array([["x"], []]), tags=dictionary(["p"], 2)), compression="lz4"),
    ]
    errors = set()
    for stream in streams * 75:
        body = bytearray(stream)
        body[random.integers(len(body))] = random.choice([0, 1, 127, 128, 255])
        try:
            predict(client, bytes(body))
        except flight.FlightServerError as error:
            errors.add(json.loads(error.extra_info)["error"])
    assert errors - {"DataError"} == {"ValueError"}


def test_other_calls_of_flight_are_refused_unread(served):
    client = served[0]
    deep = b"[" * MIB
    descriptor = flight.FlightDescriptor.for_command(deep)
    for call in (
        lambda: client.do_get(flight.Ticket(deep)).read_all(),
        lambda: client.get_flight_info(descriptor),
        lambda: client.do_put(descriptor, pa.schema([]))[0].close(),
        lambda: list(client.do_action((deep.decode(), deep))),
    ):
        with pytest.raises((NotImplementedError, flight.FlightServerError)) as caught:
            call()
        assert len(str(caught.value)) < 1000
    assert len(list(client.do_action(("status", deep)))) == 1
