"""A server of several tables, live or saved."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from pyarrow import flight

import boxps
from boxps import Client, Server, ServerDef
from helpers import wait_until
from launch import free_port
from mixed_tables import all_keys, assert_serves, fingerprints, mixed_box, train_pass

pytestmark = pytest.mark.cpu_only


@contextmanager
def client_of(source, tasks=1):
    cluster = {"ps": [f"127.0.0.1:{free_port()}" for _ in range(tasks)]}
    with ExitStack() as stack:
        for task in range(tasks):
            stack.enter_context(Server(ServerDef(cluster, "ps", task), source, poll_seconds=0.01))
        yield stack.enter_context(Client(cluster["ps"]))


@pytest.fixture
def trained():
    box = mixed_box()
    train_pass(box, 0)
    return box


def test_a_live_wrapper_takes_pulls_and_pushes_by_table(trained):
    twin = mixed_box()
    train_pass(twin, 0)
    twin.tables["ids"].push([1, 2], np.ones((2, 6)))
    with client_of(trained) as client:
        client.push([1, 2], np.ones((2, 6)), table="ids")
        assert_serves(client, twin, all_keys(twin))
        with pytest.raises(ValueError, match=r"shape \(1, 6\)"):
            client.push([1], np.ones((1, 5)), table="ids")
        with pytest.raises(ValueError, match="no table 'ads'; the tables are: default, ids, users"):
            client.pull([1], table="ads")
        with pytest.raises(ValueError, match="no table 'ads'"):
            client.push([1], np.ones((1, 5)), table="ads")
    assert fingerprints(trained) == fingerprints(twin)


def test_one_named_table_is_served_as_the_default(trained):
    keys = all_keys(trained)
    with client_of(trained.tables["ids"]) as client:
        np.testing.assert_array_equal(client.pull(keys), trained.tables["ids"].pull(keys))


@pytest.mark.parametrize("name", ["a:b", "用户", "pull"])
def test_any_name_reaches_its_table(name):
    box = boxps.BoxWrapper(1, tables={name: boxps.TableSpec(2)})
    with client_of(box) as client:
        client.push([1], np.ones((1, 3)), table=name)
        assert client.status()["tables"] == {"default": 0, name: 1}


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("folder", ["model", "exports"])
def test_a_saved_model_is_served_by_table_and_followed(tmp_path, trained, folder, tasks):
    trained.save_base(tmp_path / "model", tmp_path / "exports")
    keys = all_keys(trained)
    with client_of(tmp_path / folder, tasks) as client:
        assert_serves(client, trained, keys)
        first = client.status()["version"]
        train_pass(trained, 1)
        trained.shrink_table()
        trained.save_delta(tmp_path / "exports")
        trained.save(tmp_path / "model")
        wait_until(lambda: client.status()["version"] not in (first, None))
        assert_serves(client, trained, np.concatenate([keys, all_keys(trained)]))
        status = client.status()
    assert status["tables"] == {name: len(table) for name, table in trained.tables.items()}
    assert status["keys"] == len(all_keys(trained))


def test_an_unknown_key_of_a_served_checkpoint_reads_zeros_despite_eager_vectors(tmp_path):
    eager = boxps.Config(eager_vectors=True, initial_range=0.1)
    boxps.BoxWrapper(2, config=eager, tables={"ids": boxps.TableSpec(3)}).save(tmp_path)
    with client_of(tmp_path) as client:
        assert not client.pull([1]).any()
        assert not client.pull([1], table="ids").any()


def test_all_tables_change_version_at_one_moment(tmp_path):
    """A key's show counts the exports, so each reply tells which of them its rows are of."""
    box = boxps.BoxWrapper(8, tables={"ids": boxps.TableSpec(8)})
    keys, shows_of, is_done = np.arange(20_000), {}, threading.Event()

    def export(number):
        for table in box.tables.values():
            table.push(keys, np.zeros((len(keys), 9)))
        if number % 4 == 1:
            box.save_base(tmp_path / "model", tmp_path / "exports", dtype="int8")
        else:
            box.save_delta(tmp_path / "exports")
        latest = max((tmp_path / "exports").glob("manifest-*"))
        shows_of[version := json.loads(latest.read_text())["commit"]["id"]] = number
        return version

    def watch(client):
        seen = []
        while not is_done.is_set():
            for table in box.tables:
                rows, version = client.pull_versioned(keys[::50], table=table)
                seen.append((version, set(rows[:, 0].tolist())))
        return seen

    export(1)
    with client_of(tmp_path / "exports") as client, ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch, client)
        try:
            for number in range(2, 10):
                version = export(number)
                wait_until(lambda version=version: client.status()["version"] == version)
        finally:
            is_done.set()
        seen = watcher.result()
    assert [shows for _, shows in seen] == [{shows_of[version]} for version, _ in seen]
    numbers = [shows_of[version] for version, _ in seen]
    assert numbers == sorted(numbers)
    assert numbers[0] < numbers[-1]


def test_a_client_that_knows_no_tables_gets_the_default(trained):
    keys = all_keys(trained)
    with Server.create_local_server(trained) as server, flight.connect(server.target) as channel:
        _, values = channel.do_action(("pull", keys.tobytes()))
    assert values.body.to_pybytes() == trained.table.pull(keys).tobytes()


class FirstReleaseServer(flight.FlightServerBase):
    """Answers `status`, and any action that it does not know, as that release does."""

    def do_action(self, context, action):
        if action.type == "status":
            return [b'{"version": "live", "keys": 3, "counters": {}, "faults": []}']
        message = "the actions are: pull, push, predict, status"
        fields = {"error": "ValueError", "message": message}
        raise flight.FlightServerError(message, json.dumps(fields).encode())


def test_a_server_that_knows_no_tables_is_named_as_such():
    with (
        FirstReleaseServer("grpc://127.0.0.1:0") as server,
        Client(f"127.0.0.1:{server.port}") as client,
    ):
        assert client.status()["tables"] == {"default": 3}
        with pytest.raises(ValueError, match="only a default table, and not 'ids'; upgrade"):
            client.pull([1], table="ids")
