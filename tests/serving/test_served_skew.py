"""A server's check of its requests' keys."""

import pytest

import boxps
from boxps.trainer import Job, run_job
from helpers import wait_until
from http_helpers import get, post
from skew_logs import HAS_ROW_ID, log, trained

pytestmark = [pytest.mark.cpu_only, HAS_ROW_ID]

TRAIN, TEST = log(6000, 0), log(3000, 1).drop(columns="label")


def test_a_respelled_slot_is_logged_once_and_shown_until_it_is_mended(
    serve_http, connect, tmp_path, caplog
):
    trained(TRAIN).save(tmp_path)
    server = serve_http(tmp_path, poll_seconds=0.01)
    link = connect(server)

    def status():
        return link.ask(get("/v1/models/default")).json()["model_version_status"][0]["status"]

    def metrics():
        lines = link.ask(get("/metrics")).body.decode().splitlines()
        return {
            name: float(value)
            for name, value in (it.rsplit(" ", 1) for it in lines if it[0] != "#")
        }

    candidates = TEST[:200].drop(columns=["user", "city"]).to_dict("records")
    for user in ({"user": "new"}, {"user": "newer", "city": "1"}):
        assert (
            link.ask(post({"context": {"city": None} | user, "instances": candidates})).status
            == 200
        )
        assert status() == {"error_code": "OK", "error_message": ""}
    with boxps.Client(server.target) as client:
        client.predict(TEST[:200].assign(user="newest", city=""))
        assert client.status()["warnings"] == []
        assert not caplog.text

        typed = TEST.assign(is_new=TEST["is_new"] == "True")
        for start in (0, 200, 400):
            link.ask(post({"instances": typed[start : start + 200].to_dict("records")}))
            wait_until(lambda: caplog.text)
            client.predict(typed[start : start + 200])
        found = client.status()
        (warning,) = found["warnings"]
        assert "in the slot 'is_new' are unknown" in warning
        assert (status()["error_message"], caplog.text.count("are unknown")) == (warning, 1)
        shares, expected = (found["tasks"][0][f"{it}unknown_keys"] for it in ("", "expected_"))
        assert (shares["is_new"] > 0.5, shares["zip"], expected["is_new"]) == (True, 0, 0)
        gauges = metrics()
        assert [gauges[f'boxps_slot_skewed{{slot="{it}"}}'] for it in ("is_new", "row")] == [1, 0]
        assert gauges['boxps_slot_recent_unknown_ratio{slot="is_new"}'] == shares["is_new"]
        assert gauges['boxps_slot_expected_unknown_ratio{slot="user"}'] == expected["user"]

        wait_until(lambda: len(client.predict(TEST[:128])) and not client.status()["warnings"])


def test_one_request_shows_a_slot_that_has_gone_empty_even_at_the_stop(tmp_path, caplog):
    trained(TRAIN).save(tmp_path)
    server = boxps.Server.create_local_server(tmp_path, poll_seconds=60)
    with server, boxps.Client(server.target) as client:
        client.predict(TEST.assign(item=""))
    (message,) = (it.message for it in caplog.records if it.levelname == "WARNING")
    assert "the slot 'item' is empty in 100%" in message


@pytest.mark.parametrize("pass_rows", [6000, 1000])
def test_ageing_and_exports_that_leave_rare_keys_out_are_foreseen(tmp_path, pass_rows):
    TRAIN.to_csv(tmp_path / "20260101.csv", index=False)
    log(3000, 1).to_csv(tmp_path / "test.csv", index=False)
    config = {"show_click_decay_rate": 0.9, "delete_threshold": 1.5, "base_threshold": 6}
    days = {"days": "20260101", "out": tmp_path / "run", "test": [tmp_path / "test.csv"]}
    job = Job([tmp_path / "{date}.csv"], **days, config=config, pass_rows=pass_rows, batch_size=500)
    tested = run_job(job).test
    assert tested.expected_unknown_keys == pytest.approx(tested.unknown_keys, abs=0.07)

    server = boxps.Server.create_local_server(tmp_path / "run")
    with server, boxps.Client(server.target) as client:
        for start in range(0, 3000, 250):
            client.predict(TEST[start : start + 250])
        (served,) = client.status()["tasks"]
    assert served["unknown_keys"]["item"] > tested.unknown_keys["item"] + 0.15
    assert served["expected_unknown_keys"] == pytest.approx(served["unknown_keys"], abs=0.1)
    assert served["warnings"] == []
