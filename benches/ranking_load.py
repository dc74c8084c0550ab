"""The records and requests of `ranking.py`, and wrk to send them."""

import json
import os
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

SLOTS = [f"c{number}" for number in range(39)]
# What is known of the user and the page, and so is the same for all candidates.
SHARED_SLOTS = SLOTS[:13]
CANDIDATES = 200
MODEL = "/v1/models/default"
PREDICT = f"{MODEL}:predict"

_SCRIPT = """
local requests, sent, seen = {}, 0, {}

function init()
  for body in io.lines(FOLDER .. "/bodies") do
    table.insert(requests, wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body))
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

if KEEPS_REPLIES then
  function response(status, headers, body)
    if not seen[body] then
      seen[body] = true
      local file = io.open(FOLDER .. "/replies", "a")
      file:write((body:gsub("\\n", "")), "\\n")
      file:close()
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, failed, summary.duration, latency:percentile(50), latency:percentile(99))
end
"""


def records(seed: int, count: int, most_ids: int) -> pa.Table:
    """Ids of 8 hex digits, as Criteo's. Slots have from 10 to `most_ids`, by Zipf's law."""
    random = np.random.default_rng(seed)
    sizes = np.geomspace(10, most_ids, len(SHARED_SLOTS))
    columns = {}
    logit = np.full(count, -1.0)
    for slot, size in zip(SLOTS, np.resize(sizes, len(SLOTS)), strict=True):
        ids = (size ** random.random(count)).astype(np.int64)
        logit += 0.3 * np.sin(ids)
        columns[slot] = [f"{id * 0x9E3779B1 % 2**32:08x}" for id in ids.tolist()]
    clicks = random.random(count) < 1 / (1 + np.exp(-logit))
    return pa.table({"label": clicks.astype(np.int64), **columns})


def candidates(seed: int, most_ids: int) -> list[dict[str, str]]:
    found = records(1_000_000 + seed, CANDIDATES, most_ids).select(SLOTS).to_pylist()
    return [one | {slot: found[0][slot] for slot in SHARED_SLOTS} for one in found]


def body_of(instances: list[dict[str, str]], has_context: bool) -> bytes:
    fields: dict[str, Any] = {"instances": instances}
    if has_context:
        own = [slot for slot in SLOTS if slot not in SHARED_SLOTS]
        fields = {
            "context": {slot: instances[0][slot] for slot in SHARED_SLOTS},
            "instances": [{slot: one[slot] for slot in own} for one in instances],
        }
    return json.dumps(fields, separators=(",", ":")).encode()


def ask(url: str, body: bytes | None = None) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body, timeout=60) as reply:
        return json.load(reply)


def open_session(path: object) -> Any:
    """On one thread, as boxps runs a request."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


@dataclass
class Load:
    """What wrk has seen. Latencies are in milliseconds, and each distinct reply is kept once."""

    requests: int = 0
    failed: int = 0
    per_second: float = 0
    p50: float = 0
    p99: float = 0
    replies: list[Any] = field(default_factory=list)


@contextmanager
def loading(
    url: str, bodies: list[bytes], connections: int, keeps_replies: bool = False
) -> Iterator[Load]:
    """Posts the bodies in turn, as fast as they are answered. The result is filled in on exit."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "bodies").write_bytes(b"\n".join(bodies))
        (folder / "replies").touch()
        settings = f"FOLDER, KEEPS_REPLIES = {json.dumps(name)}, {json.dumps(keeps_replies)}"
        (script := folder / "script.lua").write_text(settings + _SCRIPT)
        command = ["wrk", "-t1", f"-c{connections}", "-d1h", "--timeout", "10s", "-s", script]
        with subprocess.Popen([*command, url + PREDICT], stdout=subprocess.PIPE, text=True) as wrk:
            try:
                yield (load := Load())
            finally:
                wrk.send_signal(signal.SIGINT)
            figures = wrk.communicate()[0].splitlines()[-1].split()
        load.requests, load.failed, microseconds, p50, p99 = map(int, figures)
        load.per_second = load.requests / microseconds * 1e6
        load.p50, load.p99 = p50 / 1000, p99 / 1000
        load.replies = list(map(json.loads, (folder / "replies").read_text().splitlines()))
