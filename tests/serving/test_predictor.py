"""The predictor that a server keeps for each version."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import boxps
from boxps._model.predictor import Predictor
from boxps._wrapper import registry
from boxps.trainer import Trainer, infer_from_dataset
from helpers import wait_until

pytestmark = pytest.mark.cpu_only


def records(seed, count):
    random = np.random.default_rng(seed)
    return {
        "label": random.integers(0, 2, count),
        "user": random.integers(0, 500 * (seed + 1), count),
        "item": random.integers(0, 30, count),
        "price": random.random(count),
    }


def train(trainer, seed):
    data = boxps.BoxPSDataset(trainer.box)
    data.update_settings(dense=["price"])
    data.set_arrow(records(seed, 2000))
    trainer.fit(data)
    trainer.save("model")


def scored_by(trainer, columns):
    data = trainer.dataset()
    data.set_arrow(columns)
    found = []
    for _ in data.passes(1 << 20):
        infer_from_dataset(trainer.model, data, on_batch=lambda _, out: found.extend(out["pred"]))
    return found


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = Trainer("fm", config={"embedx_threshold": 0})
    train(trainer, 0)
    with (
        boxps.Server.create_local_server(Path("model"), poll_seconds=0.01) as server,
        boxps.Client(server.target, timeout=60) as client,
    ):
        yield trainer, client


def test_overlapping_requests_get_the_trainer_s_predictions(served):
    trainer, client = served
    # The larger ones have several batches, and keys that the model does not know.
    requests = [records(seed, count) for seed, count in enumerate([1, 9000, 7, 5000] * 3)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(client.predict, requests))
    for request, reply in zip(requests, replies, strict=True):
        assert reply.tolist() == scored_by(trainer, request)


def test_each_version_gets_one_predictor(served, monkeypatch):
    trainer, client = served
    make = Predictor.for_serving
    made = []
    monkeypatch.setattr(Predictor, "for_serving", lambda *given: made.append(1) or make(*given))
    request = records(1, 20)
    for _ in range(3):
        assert client.predict(request).tolist() == scored_by(trainer, request)
    assert not made
    version = client.status()["version"]
    train(trainer, 1)
    wait_until(lambda: client.status()["version"] != version)
    for _ in range(3):
        assert client.predict(request).tolist() == scored_by(trainer, request)
    assert len(made) == 1


def test_a_predictor_keeps_no_wrapper_open_that_a_dataset_could_take(served):
    def open_wrappers():
        return {box for box, engine in registry._wrappers.items() if engine.native.is_usable}

    _, client = served
    before = open_wrappers()
    client.predict(records(0, 5))
    assert open_wrappers() <= before
