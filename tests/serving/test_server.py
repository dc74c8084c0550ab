"""A server's definition, its life, and its guards."""

import errno
import json
import socket
import threading
import time
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from pyarrow import flight

import boxps
from boxps import Client, Server, ServerDef
from helpers import GOLDEN, push, run_python

pytestmark = pytest.mark.cpu_only

CASES = json.loads((GOLDEN / "server_def.json").read_text())["cases"]


@pytest.fixture
def served(box):
    push(box, range(100))
    with Server.create_local_server(box.table) as server, Client(server.target) as client:
        yield server, client


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_tensorflow_s_definitions(box, case):
    serialized = bytes.fromhex(case["hex"])
    cluster = {
        job: {int(n): at for n, at in tasks.items()} for job, tasks in case["cluster"].items()
    }
    expected = ServerDef(cluster, case["job_name"], case["task_index"], case["protocol"])
    assert ServerDef.from_bytes(serialized) == expected == ServerDef.from_bytes(expected.to_bytes())
    if case["name"] == "local":
        assert expected.to_bytes() == serialized
    if case["job_in_cluster"]:
        address = cluster[case["job_name"]][case["task_index"]]
        assert Server(serialized, box.table, start=False).target == f"grpc://{address}"
    else:
        with pytest.raises(ValueError, match="no job 'master'"):
            Server(serialized, box.table)


@pytest.mark.parametrize(
    ("definition", "error", "cause"),
    [
        (b"\x0a\xff", TypeError, "not a serialized"),
        ("localhost:0", TypeError, "ServerDef"),
        (ServerDef({"a": ["localhost:0"]}, "a", 1), ValueError, "no task 1"),
        (ServerDef({"a": ["localhost:0"]}, "a", 0, "mpi"), ValueError, "'mpi'"),
        (ServerDef({"a": ["localhost"]}, "a"), ValueError, "host:port"),
        (ServerDef({"a": ["0.0.0.0:0"]}, "a"), ValueError, "needs a token"),
    ],
)
def test_a_wrong_definition_is_refused(box, definition, error, cause):
    with pytest.raises(error, match=cause):
        Server(definition, box.table, start=False)


def test_a_token_or_an_opt_out_allows_any_address(box):
    for options in ({"token": "x"}, {"insecure": True}):
        server = Server(ServerDef({"a": ["0.0.0.0:0"]}, "a", port=7), box.table, False, **options)
        assert server.target == "grpc://0.0.0.0:7"
    with pytest.raises(ValueError, match="not empty"):
        Server.create_local_server(box.table, token="")


def test_start_stop_and_join(box):
    server = Server.create_local_server(box.table, start=False)
    server.start()
    target = server.target
    server.start()
    assert server.target == target != "grpc://127.0.0.1:0"
    with pytest.raises(OSError, match=target.removeprefix("grpc://")) as caught:
        Server(ServerDef({"a": [target.removeprefix("grpc://")]}, "a"), box.table)
    assert caught.value.errno == errno.EADDRINUSE
    threading.Timer(0.1, server.stop).start()
    server.join()
    server.stop()
    with pytest.raises(boxps.StateError, match="stopped"):
        server.start()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2])))


def test_stop_lets_a_running_call_finish(box, served, monkeypatch):
    def slowly(keys):
        stopper.start()
        time.sleep(0.3)
        return boxps.Table.pull(box.table, keys)

    server, client = served
    stopper = threading.Thread(target=server.stop)
    expected = box.table.pull([1])
    monkeypatch.setattr(box.table, "pull", slowly)
    assert (client.pull([1]) == expected).all()
    stopper.join()


def test_join_obeys_ctrl_c_and_a_running_server_lets_python_exit():
    script = """
        import os, signal, threading, boxps
        signal.signal(signal.SIGINT, signal.default_int_handler)
        server = boxps.Server.create_local_server(boxps.BoxWrapper().table)
        boxps.Client(server.target).pull([1])
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            server.join()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(script) == "interrupted\n"


def test_owners_follow_the_documented_hash():
    keys = [0, 1, 2**63, 2**64 - 1, *range(2, 500)]
    for tasks in (1, 2, 7):
        expected = [xxhash.xxh3_64_intdigest(key.to_bytes(8, "little")) % tasks for key in keys]
        assert boxps._core.owners(np.array(keys, np.uint64), tasks).tolist() == expected


def test_two_live_tasks_equal_one_table():
    boxes = [boxps.BoxWrapper(4) for _ in range(3)]
    random = np.random.default_rng(0)
    cluster = {"ps": ["127.0.0.1:0"] * 2}
    with (
        Server(ServerDef(cluster, "ps", 0), boxes[0].table) as first,
        Server(ServerDef(cluster, "ps", 1), boxes[1].table) as second,
        Client([first.target, second.target]) as client,
        Client([second.target, first.target]) as crossed,
    ):
        for count in (500, 1, 0, 500):
            keys = random.integers(-200, 200, count)
            grads = random.normal(size=(count, 5))
            more = {"shows": np.full(count, 2), "clicks": keys % 2, "slots": keys % 5}
            client.push(keys, grads, **more)
            boxes[2].table.push(keys, grads, **more)
        grads[-1, 0] = np.nan
        with pytest.raises(boxps.DataError):
            client.push(keys, grads)
        rows = pa.concat_tables(box.table.to_arrow() for box in boxes[:2]).sort_by("key")
        assert rows == boxes[2].table.to_arrow()
        assert (client.pull(range(-300, 300)) == boxes[2].table.pull(range(-300, 300))).all()
        assert client.pull([]).shape == (0, 7)
        assert (client.status()["keys"], client.status()["counters"]["pushed_keys"]) == (
            len(rows),
            1001,
        )
        with pytest.raises(ValueError, match="does not belong to task"):
            crossed.pull([1])


def test_a_call_waits_out_an_open_pass_and_a_push_lands_once(box, dataset, served):
    data = dataset(box, [[[1], [2]]])
    server, client = served
    data.begin_pass()
    with Client(server.target, timeout=0.2) as hasty, pytest.raises(boxps.StateError, match="busy"):
        hasty.pull([1])
    threading.Timer(0.2, data.end_pass).start()
    client.push([7], np.ones((1, 5)))
    assert box.table.pull([7])[0, 0] == 2


def test_a_push_whose_reply_is_lost_is_not_sent_again(box, served, monkeypatch):
    def lose_reply(*arguments, **keywords):
        boxps.Table.push(box.table, *arguments, **keywords)
        raise flight.FlightUnavailableError("the connection broke")

    monkeypatch.setattr(box.table, "push", lose_reply)
    with pytest.raises(ConnectionError, match="may or may not"):
        served[1].push([7], np.ones((1, 5)))
    assert box.table.pull([7])[0, 0] == 2


def test_a_server_that_never_answers_meets_the_deadline():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.2) as client,
        pytest.raises(TimeoutError, match=r"0\.2 seconds"),
    ):
        client.pull([1])


@pytest.fixture
def proxy():
    """Forwards connections on loopback. One that is put in `dead` drops all, and stays open."""

    def pump(source, sink, link):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if link not in dead:
                    sink.sendall(data)

    def accept(port):
        with suppress(OSError):
            while True:
                link = front.accept()[0], socket.create_connection(("127.0.0.1", port))
                links.append(link)
                for ends in (link, link[::-1]):
                    threading.Thread(target=pump, args=(*ends, link), daemon=True).start()

    def start(server):
        port = int(server.target.rpartition(":")[2])
        threading.Thread(target=accept, args=[port], daemon=True).start()
        return f"127.0.0.1:{front.getsockname()[1]}", links, dead

    front = socket.create_server(("127.0.0.1", 0))
    links = []
    dead = set()
    yield start
    for end in (front, *(end for link in links for end in link)):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_client_leaves_a_connection_that_died_in_silence(box, proxy, tmp_path, has_tls):
    roots = tls = None
    if has_tls:
        authority = pytest.importorskip("trustme").CA()
        roots = tmp_path / "a"
        tls = [tmp_path / "b"] * 2
        authority.cert_pem.write_to_path(roots)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tls[0])
    with Server.create_local_server(box.table, tls=tls) as server:
        address, links, dead = proxy(server)
        with Client(address, timeout=1, tls_roots=roots) as client:
            for call in (client.status, lambda: client.push([1], np.ones((1, 5)))):
                client.status()
                dead.update(links)
                with pytest.raises(TimeoutError):
                    call()
                call()
            assert (len(links), box.table.pull([1])[0, 0]) == (3, 1)
        for link in links:
            link[1].shutdown(socket.SHUT_RDWR)


def test_errors_arrive_as_they_would_locally(box, served):
    for grads, more in [
        (np.ones((1, 3)), {}),
        ([[np.inf] * 5], {}),
        (np.ones((1, 5)), {"shows": [-1]}),
    ]:
        with pytest.raises(ValueError, match=r"\w") as local:
            box.table.push([1], grads, **more)
        with pytest.raises(type(local.value)) as remote:
            served[1].push([1], grads, **more)
        assert (type(remote.value), str(remote.value)) == (type(local.value), str(local.value))
    with pytest.raises(boxps.StateError, match="no model"):
        served[1].predict({"a": [1]})


def as_ipc(**columns):
    return boxps.serving._client._as_ipc(pa.table(columns)).to_pybytes()


def test_malformed_and_oversized_requests_are_refused_and_the_server_lives(box, served):
    good = as_ipc(key=[1], grad=[[1.0] * 5])
    random = np.random.default_rng(0)
    requests = [
        ("exec", b"1"),
        ("pull", b"123"),
        ("pull", bytes(8 + (64 << 20))),
        ("push", b""),
        ("push", good[:-30]),
        ("push", as_ipc(key=["a"], grad=[[1.0] * 5])),
        ("push", as_ipc(key=[[1, 2]], grad=[[1.0] * 5])),
        ("push", as_ipc(key=[1], grad=[None])),
        ("push", as_ipc(key=[1], grad=[[1.0] * 5], path=["/"])),
        ("push", as_ipc(key=pa.nulls(1 << 24), grad=pa.nulls(1 << 24))),
        *(("push", random.bytes(200)) for _ in range(20)),
    ]
    before = box.table.fingerprint()
    with flight.FlightClient(served[0].target) as plain:
        for request in requests:
            with pytest.raises(flight.FlightServerError) as caught:
                list(plain.do_action(request))
            assert json.loads(caught.value.extra_info)["error"] in (
                "ValueError",
                "TypeError",
                "DataError",
            )
    with pytest.raises(ValueError, match="limit"):
        served[1].pull(np.zeros(9 << 20, np.uint64))
    assert (served[1].status()["counters"]["errors"], box.table.fingerprint()) == (
        len(requests),
        before,
    )


def test_tokens_and_tls(box, tmp_path):
    trustme = pytest.importorskip("trustme")
    authority = trustme.CA()
    roots, pem, others = (tmp_path / name for name in "abc")
    authority.cert_pem.write_to_path(roots)
    trustme.CA().cert_pem.write_to_path(others)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with Server.create_local_server(box.table, token="sesame", tls=(pem, pem)) as server:
        address = server.target.removeprefix("grpc+tls://")
        for options, error in [
            ({"tls_roots": roots}, PermissionError),
            ({"tls_roots": roots, "token": "sesam"}, PermissionError),
            (
                {"tls_roots": others, "token": "sesame", "timeout": 0.3},
                (ConnectionError, TimeoutError),
            ),
            ({"token": "sesame", "timeout": 0.3}, (ConnectionError, TimeoutError)),
        ]:
            with Client(address, **options) as client, pytest.raises(error) as caught:
                client.push([1], np.ones((1, 5)))
            assert "sesam" not in f"{caught.value} {client!r} {server!r}"
        with Client(server.target, token="sesame", tls_roots=roots) as client:
            assert client.status()["keys"] == 0
    with pytest.raises(OSError, match="TLS key"):
        Server.create_local_server(box.table, tls=(roots, roots))


def test_a_push_that_only_some_tasks_took_does_not_say_busy(dataset):
    boxes = [boxps.BoxWrapper(0) for _ in range(2)]
    cluster = {"ps": ["127.0.0.1:0"] * 2}
    data = dataset(boxes[1], [[[1], [2]]])
    data.begin_pass()
    with (
        Server(ServerDef(cluster, "ps", 0), boxes[0].table) as first,
        Server(ServerDef(cluster, "ps", 1), boxes[1].table) as second,
        Client([first.target, second.target], timeout=1) as client,
        pytest.raises(TimeoutError, match=r"only task\(s\) \[0\]"),
    ):
        client.push(range(50), np.ones((50, 1)))


def test_a_forked_child_gets_errors_and_leaves_its_parent_alone():
    script = """
        import os, signal, sys, warnings, boxps
        warnings.simplefilter("ignore", DeprecationWarning)
        server = boxps.Server.create_local_server(boxps.BoxWrapper(0).table)
        client = boxps.Client(server.target)
        client.pull([1])
        if os.fork() == 0:
            signal.alarm(20)
            for call in (client.status, server.join, lambda: boxps.Client(server.target)):
                try:
                    call()
                except boxps.StateError:
                    print("refused", flush=True)
            sys.exit(0)
        print(os.wait()[1], client.pull([1]).shape)
    """
    assert run_python(script) == "refused\n" * 3 + "0 (1, 3)\n"


def test_a_client_that_never_reads_its_reply_does_not_hold_up_a_stop(box, monkeypatch):
    monkeypatch.setattr(boxps.serving._server, "_GRACE_SECONDS", 0.2)
    server = Server.create_local_server(box.table)
    with flight.FlightClient(server.target) as plain:
        results = plain.do_action(("pull", bytes(16 << 20)))
        next(results)
        server.stop()
        assert next(results).body.size == (2 << 20) * 7 * 4
