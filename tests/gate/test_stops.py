"""How a job stops at the gate, the ways on, and its options."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from traffic_logs import Site, clicks_times, cut_to, date_of, emptied

import boxps
import boxps.torch
from boxps.trainer import Job, run_job
from helpers import contents
from launch import start_ranks

pytestmark = pytest.mark.cpu_only

# Days 1 and 2 have three passes each.
SITE = Site(records=6000, pass_rows=2500, click_rate=0.2, weekend_traffic=1)


def command(last, *more):
    columns = ("--label", "click", "--ignore", "buy", "--dense", "price,is_weekend")
    sizes = ("--pass-rows", SITE.pass_rows, "--batch-size", 256)
    days = ("--days", f"{date_of(1)}..{date_of(last)}", "--out", "run")
    for day in range(1, last + 1):
        if not Path("logs", date_of(day)).exists():
            SITE.write(day)
    return ("train", "logs/{date}", *columns, *sizes, *days, "--json", *more)


def fingerprint(result):
    return result.trainer.box.table.fingerprint()


def remembered(out):
    """What the latest checkpoint has of the gate."""
    manifest = max(Path(out).glob("manifest-*.json")).read_text()
    return re.search('"gate": ?"(.*)', manifest)[1].partition('}"')[0]


def test_the_command_stops_alike_until_it_is_told_how_to_go_on(run):
    SITE.write(2, clicks_times(0, start=2500))
    status, out, error = run(*command(2, "--gate"))
    assert (status, out) == (3, "")
    message = error[error.index("boxps: error:") :]
    assert f"stopped the job at pass 5 ({date_of(2)})" in message
    assert re.search(r"'click' is 0%, and is usually [\d.]+%; the limit is [\d.]+%", message)
    ways = re.findall(r"  (--\w+) (\d+) ", message)
    assert sorted(ways) == [
        (option, name) for option in ("--accept", "--skip") for name in (date_of(2), "5")
    ]
    assert message.removeprefix("boxps: error: ") in run("inspect", "run")[1]
    before = contents("run")
    status, _, error = run(*command(3, "--gate"))
    assert (status, error.endswith(message), contents("run")) == (3, True, before)

    shutil.copytree("run", "stopped")
    for way in ways:
        shutil.rmtree("run")
        shutil.copytree("stopped", "run")
        # The day's last pass has no clicks either.
        more = ("--skip", 6) if way == ("--skip", "5") else ()
        assert run(*command(2, "--gate", *way, *more))[0] == 0
        assert not Path("run/stopped.json").exists()
        # Cron's command has neither option, and a job file may keep it.
        assert run(*command(2, "--gate"))[0] == 0
        status, out, error = run(*command(3, "--gate"))
        assert (status, "warning" in error) == (0, False), error
        assert bool(json.loads(out)["warnings"]) == (way[0] == "--accept")
        assert run(*command(4, "--gate", *way))[0] == 0
        served = boxps.ServingTable(Path("run/serving", date_of(1), "base"))
        for day in (2, 3):
            if day == 3:
                served = boxps.ServingTable(Path("run/serving", date_of(2), "base"))
            deltas = sorted(Path("run/serving", date_of(day)).glob("delta-*"))
            assert deltas
            assert all(map(served.apply, deltas))


@pytest.mark.parametrize("bad", [1, 2])
def test_a_skipped_day_leaves_the_model_of_a_run_without_it(bad):
    options = {"gate": True, "config": {"delete_after_unseen_days": 0}}
    SITE.train(bad, skip=[date_of(bad)], **options)
    shutil.rmtree(Path("logs", date_of(bad)))
    SITE.write(3), SITE.write(3 - bad)
    # Before the first checkpoint, nothing remembers it.
    again = [date_of(1)] if bad == 1 else []
    boxps.trainer.run_job(SITE.job(2, skip=again, **options))
    result = boxps.trainer.run_job(SITE.job(3, **options))
    assert not Path("run/serving", date_of(bad)).exists()
    if bad == 2:
        Path("logs", date_of(1)).rename(Path("logs", date_of(2)))
    plain = SITE.job(3, days=f"{date_of(2)}..{date_of(3)}", out="plain", **options)
    assert fingerprint(result) == fingerprint(boxps.trainer.run_job(plain))


def test_inspect_shows_a_bad_day_until_it_is_rolled_back(run):
    SITE.write(2, clicks_times(0))
    warned = json.loads(run(*command(2, "--keep-days", 2))[1])["warnings"]
    assert f"({date_of(2)}): the click rate" in warned[0]
    assert json.loads(run("inspect", "run", "--json")[1])["warnings"] == warned
    assert f"warning: {warned[0]}\n" in run("inspect", "run")[1]
    run(*command(1, "--resume-from", date_of(1)))
    assert "warning" not in run("inspect", "run")[1]


def test_a_rollback_lets_a_skipped_day_be_trained_after_all():
    expected = SITE.train(3, out="plain")
    SITE.train(3, skip=[date_of(2)], keep_days=5)
    assert fingerprint(SITE.train(3, resume_from=date_of(1))) == fingerprint(expected)


def test_a_rollback_ends_a_stop_and_may_skip_a_day_whose_files_are_gone():
    SITE.write(2, clicks_times(0, start=2500))
    with pytest.raises(boxps.GateError, match="pass 5 "):
        SITE.train(2, gate=True, keep_days=2)
    shutil.copytree("run", "other")
    assert SITE.train(1, resume_from=date_of(1)).passes == 3
    assert not Path("run/stopped.json").exists()
    shutil.rmtree(Path("logs", date_of(2)))
    assert run_job(SITE.job(2, out="other", resume_from=4, skip=[date_of(2)])).passes == 4


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_skipped_pass_leaves_the_model_of_the_other_records(number):
    result = SITE.train(1, skip=[number])
    assert (result.passes, SITE.train(1).resumed_passes) == (3, 3)
    lines = map(json.loads, Path("run/passes.jsonl").read_text().splitlines())
    assert [line["pass"] for line in lines] == sorted({1, 2, 3} - {number})
    assert len(boxps.ServingTable(Path("run/serving", date_of(1), "delta-0001"))) > 0
    (file,) = Path("logs", date_of(1)).iterdir()
    records = file.read_text().splitlines(True)
    del records[1 + (number - 1) * 2500 : 1 + number * 2500]
    file.write_text("".join(records))
    assert fingerprint(result) == fingerprint(SITE.train(1, out="plain"))


@pytest.mark.parametrize("fault", [clicks_times(0.4), emptied("item"), cut_to(0.15)])
def test_an_accepted_change_is_the_norm_from_then_on(fault):
    for day in range(3, 13):
        SITE.write(day, fault)
    with pytest.raises(boxps.GateError, match="at pass 7 "):
        SITE.train(12, gate=True)
    (warning,) = SITE.train(12, gate=True, accept=[7]).train.warnings
    assert warning.endswith("(accepted)")


def test_after_one_accepted_day_the_same_fault_is_caught_again():
    for day in (3, 6):
        SITE.write(day, clicks_times(2.2))
    with pytest.raises(boxps.GateError, match=date_of(6)):
        SITE.train(6, gate=True, accept=[date_of(3)])


@pytest.mark.filterwarnings("ignore::boxps.DataWarning")
def test_resumes_and_rollbacks_decide_as_the_unbroken_run():
    def crash(_):
        raise InterruptedError

    SITE.write(3, clicks_times(0, start=2500))
    expected = SITE.train(4, out="unbroken", threads=1)
    assert expected.train.warnings
    for _ in range(expected.passes):
        with pytest.raises(InterruptedError):
            SITE.train(4, on_pass=crash, config={"keep_checkpoints": 20})
        if len(Path("run/passes.jsonl").read_text().splitlines()) == expected.passes:
            break
    for rollback in (None, 5):
        result = SITE.train(4, resume_from=rollback, config={"keep_checkpoints": 20})
        assert result.train.warnings == expected.train.warnings
        assert remembered("run") == remembered("unbroken")


@pytest.mark.heavy
def test_all_ranks_stop_with_the_findings_of_one(run):
    SITE.write(2, emptied("city", 0.8))
    arguments = command(2, "--gate")
    assert run(*arguments)[0] == 3
    Path("run").rename("alone")
    with start_ranks(2, "-m", "boxps", *arguments) as ranks:
        errors = "".join(rank.communicate(timeout=120)[1] for rank in ranks)
        assert [rank.returncode for rank in ranks] == [3, 3], errors
    assert errors.count("the gate has stopped") == 1
    assert Path("run/stopped.json").read_text() == Path("alone/stopped.json").read_text()
    shared, alone = (
        re.findall(r"(?:new_keys|variety).*?]]", remembered(it)) for it in ("run", "alone")
    )
    assert shared == alone != []


class Masked(torch.nn.Module):
    """A price of `7777` makes it spoil one of its tensors, and still give a finite loss."""

    def __init__(self, dataset, *, spoils):
        super().__init__()
        self.rows = boxps.torch.Embedding(dataset.box, ["item"])
        self.out = torch.nn.Linear(self.rows.width, 1)
        self.spare = torch.nn.Parameter(torch.zeros(2))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.spoils = spoils

    def forward(self, batch):
        logit = self.out(self.rows(batch).flatten(1))
        if "click" not in batch:
            return {"pred": logit.sigmoid()}
        if (batch.tensor("price") == 7777).any():
            getattr(self, self.spoils).data[0] = torch.inf if self.spoils == "mask" else torch.nan
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logit, batch.tensor("click"))
        return {"pred": logit.sigmoid(), "loss": loss}


@pytest.mark.heavy
@pytest.mark.parametrize("spoils", ["spare", "mask"])
def test_a_model_that_is_not_finite_is_never_saved(spoils):
    def poisoned(columns):
        columns["price"][0] = 7777
        return columns

    options = {"model": Masked, "model_options": {"spoils": spoils}}
    SITE.write(2, poisoned)
    SITE.train(1, **options)
    before = contents("run")
    with pytest.raises(boxps.GateError, match=f"not finite, in model.{spoils}\n") as raised:
        SITE.train(2, accept=[date_of(2)], **options)
    assert "--accept" not in str(raised.value)
    Path("run/stopped.json").unlink()
    assert contents("run") == before
    assert SITE.train(2, skip=[4], **options).passes == 6


def test_limits_in_a_job_file_stop_the_job_and_can_be_switched_off(run):
    SITE.write(2, emptied("item"))
    Path("job.toml").write_text("files = 'logs/{date}'\nskip = 99\n[gate]\nclick-rate = 3\n")
    assert run(*command(2, "--job", "job.toml"))[0] == 3
    Path("job.toml").write_text("skip = 4\n[gate]\ncoverage = false\nauc = false\n")
    status, out, error = run(*command(2, "--job", "job.toml", "--gate", "--skip", 5))
    assert status == 0, error
    assert json.loads(out)["warnings"] == []
    assert len(Path("run/passes.jsonl").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gate": {"click_rat": 2}}, "'click_rat' is not a limit; is it 'click_rate'"),
        ({"gate": {"auc": 0.7}}, "auc must be a factor above 1, such as 2, or false"),
        ({"gate": {"auc": float("nan")}}, "auc must be a factor"),
        ({"gate": "yes"}, "gate must be true, false or a table"),
        ({"skip": ["2026-01-05"]}, "--skip takes a day, such as 20260105, or a pass's number"),
        ({"skip": [0]}, "--skip takes a day"),
        ({"accept": 20261305}, "--accept: "),
        ({"accept": "20260105"}, "needs --days"),
        ({"accept": "3,4", "skip": [4]}, "both name 4"),
    ],
)
def test_wrong_options_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        Job(["logs"], **options)
