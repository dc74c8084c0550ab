"""The HTTP server's guards, with a scorer that replies with the body."""

import gzip
import logging
import select
import socket
import ssl
import threading
import time

import pytest

import boxps
from boxps.serving import _server
from boxps.serving._http import limits
from boxps.serving._scorer import Scorer
from helpers import run_python, wait_until
from http_helpers import PREDICT, Gate, chunk, get, head, post

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def gate(serve_http, monkeypatch, caplog):
    monkeypatch.setattr(Scorer, "predict_json", gate := Gate())
    monkeypatch.setattr("boxps.serving._http.listener._TICK_SECONDS", 0.02)
    yield gate
    gate.opened.set()
    # Neither uvicorn nor the loop has met anything unforeseen.
    assert [one for one in caplog.get_records("call") if one.name != "boxps.serving"] == []


@pytest.fixture
def limit(monkeypatch):
    def lower(**values):
        for name, value in values.items():
            monkeypatch.setattr(limits, name, value)

    return lower


@pytest.fixture
def tls(tmp_path):
    """The server's option, and a client's context."""
    authority = pytest.importorskip("trustme").CA()
    pem = tmp_path / "pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context := ssl.create_default_context())
    return (pem, pem), context


def held_bytes(server):
    return server._listener._app._held_bytes


def has_spoken(link, seconds):
    return bool(select.select([link.socket], [], [], seconds)[0])


def test_one_connection_takes_every_kind_of_body(serve_http, connect):
    server = serve_http()
    link = connect(server)
    form = "application/x-www-form-urlencoded"
    large = bytes(range(256)) * 5000
    assert link.ask(post(b"a=1", content_type=form)).body == b"a=1"
    assert link.ask(post(large)).body == large
    chunks = chunk(b"ab") + chunk(large) + b"0\r\ncontent-encoding: gzip\r\n\r\n"
    assert link.ask(head(transfer_encoding="chunked") + chunks).body == b"ab" + large
    assert link.ask(head(content_length="0" * 5000 + "2") + b"ok").body == b"ok"
    assert link.ask(head(content_length=2, expect="100-continue")).status == 100
    assert link.ask(b"go").body == b"go"
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": "AA"}
    assert link.ask(post(large, **offer)).body == large
    assert link.send(head("/healthz", "HEAD")).read(has_body=False).status == 200
    (accepted,) = server._listener._connections
    assert accepted.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert link.ask(post(b"last", connection="close")).body == b"last"
    assert (link.rest(), held_bytes(server)) == (b"", 0)


def test_a_reply_comes_in_one_piece(serve_http, connect):
    link = connect(serve_http())
    for _ in range(50):
        assert link.send(post(b"whole")).socket.recv(4096).endswith(b"\r\n\r\nwhole")


def test_pipelined_requests_are_answered_in_order_up_to_a_limit(serve_http, connect, limit):
    limit(MAX_PIPELINED=3)
    server = serve_http()
    link = connect(server).send(post(b"0") + get("/nowhere") + post(b"2"))
    assert [link.read().status for _ in range(3)] == [200, 404, 200]
    link.send(b"".join(post(b"%d" % number) for number in range(99)))
    assert [link.read().body for _ in range(4)] == [b"0", b"1", b"2", b"3"]
    assert link.read().failure().startswith("429 too many requests are pipelined")
    assert link.rest() == b""
    link = connect(server).send(post(b"good") + b"nonsense\r\n\r\n")
    assert (link.read().body, link.read().status) == (b"good", 400)


@pytest.mark.parametrize(
    ("sent", "refusal"),
    [
        (b"\x16\x03\x01 hello", "400 the request is not valid"),
        (head(content_length="-1"), "400"),
        (head(content_length=1, transfer_encoding="chunked"), "400"),
        (head(transfer_encoding="chunked") + chunk(b"a") + b"zz\r\n", "400"),
        (head("localhost:1", "CONNECT"), "400"),
        (get("/" + "a" * 17000), "431 the URL and headers are over 16,384 bytes"),
        (get("/healthz", **{f"x{number}": "" for number in range(4000)}), "431"),
        (b"GET / HTTP/1.1\r\nendless: " + b"a" * 2**21, "431"),
        (head(transfer_encoding="chunked") + b"0\r\nendless: " + b"a" * 2**21, "431"),
        (head(content_length=2**40), "413 the body is over 1,000 bytes"),
        (head(content_length=1001, expect="100-continue"), "413"),
        (post(bytes(2**23)), "413"),
        (head(transfer_encoding="chunked") + chunk(bytes(600)) * 2, "413"),
        (post(bytes(2**23), "/nowhere", connection="close"), "404"),
        (head("/nowhere", content_length=5, expect="100-continue"), "404"),
    ],
    ids=lambda value: value[:3] if isinstance(value, str) else "",
)
def test_a_refusal_that_ends_the_connection_reaches_the_client(
    serve_http, connect, limit, gate, sent, refusal
):
    limit(MAX_BODY_BYTES=1000)
    server = serve_http()
    link = connect(server)
    answer = link.ask(sent)
    assert answer.failure().startswith(refusal)
    assert (answer.headers["connection"], link.rest(), gate.bodies) == ("close", b"", [])
    assert connect(server).ask(post(bytes(1000))).status == 200
    wait_until(lambda: held_bytes(server) == 0)


def test_a_compressed_body_is_refused_by_name(serve_http, connect):
    link = connect(serve_http())
    packed = gzip.compress(b"{}")
    for request in (
        post(packed, content_encoding="gzip"),
        head(transfer_encoding="gzip, chunked") + chunk(packed) + chunk(b""),
    ):
        assert link.ask(request).failure().startswith("415 a compressed body")
    assert link.ask(post(b"{}", content_encoding="identity")).status == 200


def test_the_token_is_checked_before_the_body_and_over_tls(serve_http, connect, tls):
    server = serve_http(token="sesame", tls=tls[0])
    assert server.http_url.startswith("https://127.0.0.1:")
    for given in ({}, {"authorization": "Bearer sesam"}, {"authorization": "Bearer sésame"}):
        link = connect(server, tls=tls[1])
        for path in ("/metrics", "/v1/models", "/v1/models/default", "/v1/models/other", "/"):
            assert link.ask(get(path, **given)).failure() == "401 the token is missing or wrong"
        for path in ("/healthz", "/readyz"):
            assert link.ask(get(path, **given)).json() == {"status": "ok"}
        answer = link.ask(head(content_length=9, expect="100-continue", **given))
        assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer")
    link = connect(server, tls=tls[1])
    large = bytes(3 << 20)
    assert link.ask(post(large, authorization="Bearer sesame")).body == large
    assert b"HTTP" not in connect(server).send(get("/healthz")).rest()


def test_bodies_in_flight_are_limited_together(serve_http, connect, limit):
    limit(MAX_HELD_BYTES=1000)
    server = serve_http()
    slow = connect(server).send(head(content_length=900) + bytes(800))
    wait_until(lambda: held_bytes(server) == 800)
    assert "too much memory" in connect(server).ask(head(content_length=201)).failure()
    assert connect(server).ask(head(transfer_encoding="chunked") + chunk(bytes(201))).status == 429
    assert connect(server).ask(post(bytes(200))).status == 200
    slow.close()
    wait_until(lambda: held_bytes(server) == 0)
    assert connect(server).ask(post(bytes(1000))).status == 200


@pytest.mark.parametrize("bound", [{"MAX_WAITING": 1}, {"MAX_WAIT_SECONDS": 0}], ids=str)
def test_overload_is_refused_at_once_and_health_still_answers(
    serve_http, connect, limit, gate, bound
):
    limit(**bound)
    server = serve_http(threads=2)
    gate.opened.clear()
    late = connect(server).send(head(content_length=2) + b"a")
    wait_until(lambda: held_bytes(server) == 1)
    admitted = [connect(server).send(post(b"x")) for _ in range(3)]
    wait_until(lambda: len(server._listener._app._scoring) == 3)
    gate.wait_for(2)
    # The first is refused before its body has been sent.
    for answer in (connect(server).ask(head(content_length=1)), late.ask(b"b")):
        assert answer.failure().startswith("429 the server is overloaded")
    for path in ("/healthz", "/readyz", "/metrics", "/v1/models/default"):
        assert late.ask(get(path)).status == 200
    assert len(gate.bodies) == 2
    gate.opened.set()
    assert [link.read().body for link in admitted] == [b"x"] * 3
    assert late.ask(post(b"y")).body == b"y"


def test_connections_are_limited_but_a_health_check_gets_in(serve_http, connect, limit):
    limit(MAX_CONNECTIONS=2, SPARE_CONNECTIONS=2)
    server = serve_http()
    kept = [connect(server) for _ in range(2)]
    silent = [connect(server) for _ in range(5)]
    assert [link.rest() for link in silent[:3]] == [b""] * 3
    assert "503 the server is overloaded" in connect(server).ask(post(b"x")).failure()
    for path in ("/healthz", "/readyz"):
        link = connect(server)
        assert (link.ask(get(path)).status, link.rest()) == (200, b"")
    assert [link.ask(post(b"x")).status for link in kept] == [200, 200]
    kept[0].close()
    wait_until(lambda: connect(server).ask(post(b"x")).status == 200)


def test_silent_clients_are_dropped(serve_http, connect, limit, tls):
    limit(SLOW_SECONDS=0.3, IDLE_SECONDS=0.3)
    plain, secure = serve_http(), serve_http(tls=tls[0])
    idle = connect(plain)
    assert idle.ask(get("/healthz")).status == 200
    half_a_handshake = connect(secure).send(b"\x16\x03\x01\x02\x00\x01")
    links = [idle, connect(plain), connect(secure), half_a_handshake, connect(secure, tls=tls[1])]
    assert [link.rest() for link in links] == [b""] * 5
    wait_until(lambda: not (plain._listener._connections or secure._listener._connections))


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\nx: ", head(content_length=9999)], ids=len)
def test_a_trickle_times_out_and_takes_no_thread(serve_http, connect, limit, start):
    limit(SLOW_SECONDS=0.4, LINGER_SECONDS=0.1)
    server = serve_http(threads=1)
    links = [connect(server).send(start) for _ in range(3)]
    assert connect(server).ask(post(b"x", connection="close")).status == 200
    for _ in range(500):
        if not has_spoken(links[0], 0.02):
            links[0].send(b"a")
    assert has_spoken(links[0], 0)
    assert {link.read().failure() for link in links} == {"408 the request took too long to arrive"}
    wait_until(lambda: not server._listener._connections and held_bytes(server) == 0)


def test_a_steady_upload_and_slow_scoring_are_not_timed_out(serve_http, connect, limit, gate):
    limit(SLOW_SECONDS=0.6, IDLE_SECONDS=0.1, MIN_BYTES_PER_SECOND=100)
    link = connect(serve_http()).send(head(content_length=1000))
    gate.opened.clear()
    for _ in range(10):
        time.sleep(0.08)
        link.send(bytes(100))
    assert not has_spoken(link, 0.7)
    gate.opened.set()
    assert link.read().body == bytes(1000)


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_client_that_does_not_read_is_dropped(serve_http, connect, limit, gate, tls, is_secure):
    paths, context = tls if is_secure else (None, None)
    server = serve_http(threads=1, tls=paths)
    deaf = connect(server, tls=context, receive_buffer=4096)
    gate.opened.clear()
    deaf.send(post(bytes(16 << 20)))
    gate.wait_for(1)
    other = connect(server, tls=context).send(post(b"x"))
    wait_until(lambda: len(server._listener._app._scoring) == 2)
    limit(SLOW_SECONDS=0.3)
    gate.opened.set()
    assert other.read().body == b"x"
    wait_until(lambda: len(server._listener._connections) == 1 and held_bytes(server) == 0)


def test_a_stop_drains(serve_http, connect, gate):
    server = serve_http()
    url = server.http_url
    gate.opened.clear()
    scoring = connect(server).send(post(b"scoring"))
    heading = connect(server).send(post(b"heading")[:20])
    uploading = connect(server).send(post(b"uploading")[:-3])
    idle, silent = connect(server), connect(server)
    wait_until(lambda: held_bytes(server) == len(b"scoringupload"))
    (stopping := threading.Thread(target=server.stop)).start()
    wait_until(lambda: connect(url).ask(get("/readyz")).status == 503)
    assert connect(url).ask(get("/healthz")).status == 200
    assert idle.ask(post(b"late")).failure() == "503 the server is stopping"
    gate.opened.set()
    assert scoring.read().body == b"scoring"
    assert uploading.ask(b"ing").body == b"uploading"
    assert heading.ask(post(b"heading")[20:]).body == b"heading"
    stopping.join()
    assert _server.has_stopped_cleanly(server)
    assert silent.rest() == b""
    wait_until(lambda: not any("boxps-http" in one.name for one in threading.enumerate()))
    socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))).close()


def test_a_stop_waits_only_for_the_grace_period(serve_http, connect, gate, monkeypatch):
    monkeypatch.setattr(_server, "_GRACE_SECONDS", 0.2)
    server = serve_http()
    gate.opened.clear()
    links = [connect(server).send(post(b"stuck")), connect(server).send(post(b"slow")[:-1])]
    wait_until(lambda: held_bytes(server) == len(b"stuckslo"))
    server.stop()
    assert not _server.has_stopped_cleanly(server)
    assert [link.rest() for link in links] == [b"", b""]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (boxps.DataError, 400),
        (boxps.StateError, 409),
        (LookupError, 404),
        (TimeoutError, 503),
        (ConnectionError, 503),
        (MemoryError, 503),
        (KeyError, 500),
        (BaseException, 500),
    ],
)
def test_a_request_s_text_reaches_no_header_log_or_label(
    serve_http, connect, monkeypatch, caplog, error, status
):
    def fail(_, body, version):
        raise error(f"{body.decode()} {version}")

    monkeypatch.setattr(Scorer, "predict_json", fail)
    caplog.set_level(logging.INFO)
    link = connect(serve_http(threads=1))
    text = "marker%0d%0amarker"
    answers = [
        link.ask(post(b"marker\r\nx: marker" * 999, f"/v1/models/default/versions/{text}:predict")),
        link.ask(post(b"", f"/v1/models/{text}:predict")),
        link.ask(get(f"/{text}?marker", x="marker")),
        link.ask(get(f"{PREDICT}?marker")),
        link.ask(get(f"/v1/models/default/versions/{text}")),
    ]
    assert [int(answer.failure()[:3]) for answer in answers] == [status, 404, 404, 405, 404]
    assert len(answers[0].body) < 2000
    metrics = link.ask(get("/metrics")).body.decode()
    assert f'boxps_http_requests_total{{route="predict",status="{status}"}}' in metrics
    assert ("failed with" in caplog.text) == (status == 500)
    assert "marker" not in "".join([metrics, caplog.text, *(str(one.headers) for one in answers)])


def test_a_forked_child_neither_disturbs_the_server_nor_keeps_its_sockets():
    script = """
        import http.client, logging, os, signal, socket, sys, warnings, boxps
        warnings.simplefilter("ignore", DeprecationWarning)
        logging.disable(logging.WARNING)
        server = boxps.Server.create_local_server(boxps.BoxWrapper(0).table, http_port=0)
        address = ("127.0.0.1", int(server.http_url.rpartition(":")[2]))
        link = http.client.HTTPConnection(*address, timeout=20)

        def status():
            link.request("GET", "/v1/models/default")
            with link.getresponse() as reply:
                return reply.read() and reply.status

        status()
        if os.fork() == 0:
            signal.alarm(20)
            server.stop()
            sys.exit(0)
        print(os.wait()[1], status())
        (started, has_started), (wait, end) = os.pipe(), os.pipe()
        if os.fork() == 0:
            signal.alarm(20)
            os.write(has_started, b".")
            os.read(wait, 1)
            os._exit(0)
        os.read(started, 1)
        server.stop()
        socket.create_server(address).close()
        print(link.sock.recv(1))
        os.write(end, b".")
        print(os.wait()[1])
    """
    assert run_python(script) == "0 200\nb''\n0\n"
