"""The HTTP routes of a real model, and the options that start them."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest

import boxps
from boxps import Server, ServerDef
from boxps.trainer import Trainer
from helpers import run_python, wait_until
from http_helpers import PREDICT, get, head, post

pytestmark = pytest.mark.cpu_only

USER = 2**64 - 1
COLUMNS = {"user": [USER] * 3, "item": ["hat", "cap", "new"], "price": [1.5, 0.25, 3.0]}
INSTANCES = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def table(columns):
    return pa.table(columns | {"user": pa.array(columns["user"], pa.uint64())})


@pytest.fixture
def trainer(tmp_path):
    """It is saved in `tmp_path`. As floats, its two users would be one."""
    trainer = Trainer("fm", config={"embedx_threshold": 0})
    columns = {
        "label": [1, 1, 1, 0] * 200,
        "user": [USER, USER, USER - 1, USER - 1] * 200,
        "item": ["hat", "cap"] * 400,
        "price": np.linspace(0, 4, 800),
    }
    trainer.fit(table(columns))
    trainer.save(tmp_path)
    return trainer


def version_of(folder):
    return boxps._saving.open_commit(folder).manifest["id"]


def scrape(link, path="/metrics"):
    from prometheus_client.parser import text_string_to_metric_families

    answer = link.ask(get(path))
    assert answer.headers["content-type"].startswith("text/plain; version=")
    families = text_string_to_metric_families(answer.body.decode())
    return {(one.name, *one.labels.values()): one.value for it in families for one in it.samples}


def test_each_form_gets_the_trainer_s_predictions(serve_http, connect, trainer, tmp_path):
    link = connect(serve_http(tmp_path))
    version = version_of(tmp_path)
    scores = pytest.approx(trainer.predict(table(COLUMNS)), abs=1e-5)
    own = [{"item": one["item"], "price": one["price"]} for one in INSTANCES]
    with_mark = json.dumps({"instances": INSTANCES}).encode("utf-8-sig")
    for request in (
        post({"instances": INSTANCES}),
        post({"context": {"user": USER}, "instances": own}),
        post(with_mark, f"/v1/models/default/versions/{version}:predict"),
        post({"instances": INSTANCES}, "/v1/models/default%3Apredict?trace=1"),
    ):
        assert link.ask(request).json() == {"predictions": scores, "version": version}
    assert link.ask(post({"inputs": COLUMNS})).json() == {"outputs": scores, "version": version}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "options",
    [[], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"], ["--http1.0"]],
    ids=" ".join,
)
def test_curl(serve_http, trainer, tmp_path, options):
    url = serve_http(tmp_path, token="sesame").http_url + PREDICT
    command = ["curl", "-sS", "--noproxy", "*", "-H", "Authorization: Bearer sesame", *options]
    body = json.dumps({"instances": INSTANCES})
    reply = json.loads(subprocess.check_output([*command, "-d", body, url], timeout=30))
    assert reply["predictions"] == pytest.approx(trainer.predict(table(COLUMNS)), abs=1e-5)


def test_status_and_metadata(serve_http, connect, trainer, tmp_path):
    link = connect(serve_http(tmp_path, name="ads.v-2"))
    version = version_of(tmp_path)
    assert link.ask(get("/v1/models")).json() == {"models": ["ads.v-2"]}
    for path in ("/v1/models/ads.v-2", f"/v1/models/ads.v-2/versions/{version}"):
        no_error = {"error_code": "OK", "error_message": ""}
        assert link.ask(get(path)).json() == {
            "model_version_status": [{"version": version, "state": "AVAILABLE", "status": no_error}]
        }
        reply = link.ask(get(f"{path}/metadata")).json()
        assert reply["model_spec"] == {"name": "ads.v-2", "signature_name": "", "version": version}
        signature = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]
        dtypes = {name: tensor["dtype"] for name, tensor in signature["inputs"].items()}
        assert dtypes == {"user": "DT_STRING", "item": "DT_STRING", "price": "DT_FLOAT"}
        shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
        label = {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "label"}
        assert signature["outputs"] == {"label": label}


def test_each_failure_has_an_error_body(serve_http, connect, trainer, tmp_path):
    link = connect(serve_http(tmp_path))
    good = {"instances": INSTANCES}
    for request, status, cause in [
        (post(b"{"), 400, "line 1 column 1"),
        (post({"instances": [{"user": 1, "price": 1}]}), 400, "item"),
        (post(b'{"instances": [{"x": ' + b"[" * 100_000), 400, ""),
        (post(good, "/v1/models/other:predict"), 404, "'default'"),
        (post(good, "/v1/models/default/versions/1:predict"), 404, version_of(tmp_path)),
        (get("/v1/models/default/versions/1"), 404, version_of(tmp_path)),
        (get("/v1/models/default/versions/1/metadata"), 404, version_of(tmp_path)),
        (post(good, "/v1/models/default:classify"), 404, PREDICT),
        (get(PREDICT), 405, "POST"),
        (head("/v1/models/default", "DELETE"), 405, "GET"),
    ]:
        answer = link.ask(request)
        assert (answer.status, cause in answer.failure()) == (status, True), answer
        assert ("allow" in answer.headers) == (status == 405)


def test_a_table_without_a_model_says_so(serve_http, connect, caplog):
    link = connect(serve_http())
    assert "will be refused: a live table has no model" in caplog.text
    for request in (post({"instances": INSTANCES}), get("/v1/models/default/metadata")):
        assert link.ask(request).failure().startswith("409 a live table has no model")
    assert ("boxps_model_age_seconds",) not in scrape(link)


def test_metrics_follow_the_requests_and_the_versions(serve_http, connect, trainer, tmp_path):
    began = time.time()
    trainer.save(tmp_path)
    link = connect(serve_http(tmp_path, poll_seconds=0.01))
    for request in (post({"instances": INSTANCES}), post({"inputs": COLUMNS}), post(b"")):
        link.ask(request)
    found = scrape(link)
    expected = {
        ("boxps_http_requests_total", "predict", "200"): 2,
        ("boxps_http_requests_total", "predict", "400"): 1,
        ("boxps_http_request_duration_seconds_count", "predict"): 3,
        ("boxps_predicted_records_total",): 6,
        ("boxps_model_info", "default", version_of(tmp_path)): 1,
        ("boxps_refused_exports_total",): 0,
        ("boxps_keys", "default"): 4,
        ("boxps_slot_keys_total", "item"): 6,
        ("boxps_slot_unknown_keys_total", "item"): 2,
        ("boxps_slot_unknown_ratio", "item"): 1 / 3,
        ("boxps_slot_unknown_ratio", "user"): 0,
    }
    assert {name: found[name] for name in expected} == expected
    assert 0 <= found["boxps_model_age_seconds",] <= time.time() - began + 1
    trainer.fit(table(COLUMNS | {"label": [0, 1, 0]}))
    trainer.save(tmp_path)
    served = ("boxps_model_info", "default", version_of(tmp_path))
    wait_until(lambda: served in scrape(link))
    (tmp_path / "manifest-00000099.json").write_text("{")
    wait_until(lambda: scrape(link)["boxps_refused_exports_total",] > 0)
    found = scrape(link, "/monitoring/prometheus/metrics")
    assert [name for name in found if name[0] == "boxps_model_info"] == [served]
    assert (found["boxps_keys", "default"], found["boxps_faults",] > 0) == (5, True)
    # Each server has a registry of its own.
    assert ("boxps_http_requests_total", "predict", "200") not in scrape(connect(serve_http()))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"http_port": 65536}, ValueError, "HTTP port"),
        ({"http_port": "80"}, TypeError, "HTTP port"),
        ({"http_port": 7}, ValueError, "a port of its own"),
        ({"http_port": 0, "name": "a/b"}, ValueError, "ASCII letters"),
        ({"http_port": 0, "name": ".."}, ValueError, "ASCII letters"),
        ({"name": "ads"}, ValueError, "http_port or --http"),
    ],
)
def test_wrong_options_are_refused(box, options, error, cause):
    with pytest.raises(error, match=cause):
        Server(ServerDef({"a": ["127.0.0.1:7"]}, "a"), box.table, start=False, **options)


def test_a_port_in_use_is_named_and_the_server_can_start_later(box, connect):
    assert Server.create_local_server(box.table, start=False).http_url is None
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = Server.create_local_server(box.table, start=False, http_port=port)
        with pytest.raises(OSError, match=f"127.0.0.1:{port}") as caught:
            server.start()
    with server:
        assert (caught.value.errno, server.http_url) == (
            errno.EADDRINUSE,
            f"http://127.0.0.1:{port}",
        )
        assert connect(server).ask(get("/readyz")).status == 200


def test_only_http_needs_the_extra_s_web_libraries():
    script = """
        import sys, boxps
        sys.modules.update(dict.fromkeys(["httptools", "prometheus_client", "uvicorn", "uvloop"]))
        table = boxps.BoxWrapper(0).table
        boxps.Server.create_local_server(table).stop()
        try:
            boxps.Server.create_local_server(table, http_port=0)
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "pip install 'boxps[serve]'" in run_python(script)


def test_two_commands_share_a_machine_and_sigterm_drains(connect, trainer, tmp_path):
    command = [sys.executable, "-m", "boxps", "serve", tmp_path, "--http", "0", "--name", "ads"]
    variables = os.environ | {"BOXPS_TOKEN": "sesame"}
    with ExitStack() as stack:
        processes = []
        for _ in range(2):
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = [[one.stdout.readline().strip() for _ in range(2)] for one in processes]
        for process, (target, url) in zip(processes, printed, strict=True):
            with boxps.Client(target, token="sesame") as client:
                expected = pytest.approx(client.predict(table(COLUMNS)))
            body = json.dumps({"instances": INSTANCES}).encode()
            headers = {"authorization": "Bearer sesame", "expect": "100-continue"}
            link = connect(url)
            start = head("/v1/models/ads:predict", content_length=len(body), **headers)
            assert link.ask(start).status == 100
            process.send_signal(signal.SIGTERM)
            wait_until(lambda url=url: connect(url).ask(get("/readyz")).status == 503)
            assert link.ask(body).json()["predictions"] == expected
            assert process.wait(60) == 0
