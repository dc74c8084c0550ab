"""`boxps demo`."""

import argparse
import json
from contextlib import closing
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

from boxps._cli import display, synthetic
from boxps._cli import options as common
from boxps._data.fs.paths import locate
from boxps._model.registry import MODELS
from boxps.dataset import BoxPSDataset
from boxps.serving import Client, Server, _http
from boxps.trainer import Result, Trainer
from boxps.trainer._fit import instance_of

HELP = "train logistic regression and a better model on a few days of synthetic clicks"

_TRAINING_DAYS = 4
_RECORDS_PER_DAY = 250_000


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="fm",
        choices=[model for model in MODELS if model != "lr"],
        help="the model to set against logistic regression (default: fm); the others need torch",
    )
    common.add_common(parser)


def run(options: argparse.Namespace) -> None:
    start = perf_counter()
    settings = common.given(options, "device", "threads", "seed")
    settings.setdefault("device", common.DEFAULT_DEVICE)
    trainers = {model: Trainer(model, sharded=False, **settings) for model in ("lr", options.model)}
    for trainer in trainers.values():
        common.limit_threads(instance_of(trainer))
    display.note(
        f"Generating {_TRAINING_DAYS + 1} days of synthetic clicks, {_RECORDS_PER_DAY:,} records "
        "each. They are made up:\nevery id has a planted effect, and so do three pairs of slots. "
        "The last day is the test."
    )
    with TemporaryDirectory(prefix="boxps-demo-") as folder:
        days = synthetic.write_days(
            Path(folder), days=_TRAINING_DAYS + 1, records=_RECORDS_PER_DAY, seed=options.seed or 0
        )
        tested = {model: _train_and_test(model, trainers[model], days) for model in trainers}
        if not options.json:
            _print_comparison(tested, options.model)
        can_serve = MODELS[options.model].is_servable or _http.has_libraries()
        model = options.model if can_serve else "lr"
        served = _serve(model, trainers[model], Path(folder, "model"), days[-1])

    if options.json:
        fields: dict[str, float] = {"synthetic": True, "rows": _TRAINING_DAYS * _RECORDS_PER_DAY}
        for model, result in tested.items():
            fields |= {f"{model}_test_auc": result.auc, f"{model}_test_logloss": result.log_loss}
        display.print_json(
            {**fields, "served_predictions": served, "seconds": perf_counter() - start}
        )
    else:
        print("For real logs: boxps train clicks.csv --label click --test later.csv")


def _print_comparison(tested: dict[str, Result], better: str) -> None:
    print("\nOn the synthetic test day:")
    for model, result in tested.items():
        print(f"  {MODELS[model].title + ':':23} {display.scores(result)}")
    gain = tested[better].auc - tested["lr"].auc
    print(f"Vectors, which can learn the pairs, change the AUC by {gain:+.4f}.", flush=True)


def _train_and_test(model: str, trainer: Trainer, days: list[Path]) -> Result:
    title = MODELS[model].title
    display.note(f"\nTraining the {title}; each batch is scored before it is learned.")
    numbers = count(1)
    data = BoxPSDataset(trainer.box)
    data.set_use_var(synthetic.SLOTS)
    data.set_filelist(days[:-1])
    with display.progress_bar("training", map(locate, days[:-1])) as advance:
        trainer.fit(
            data,
            pass_rows=_RECORDS_PER_DAY,
            on_pass=lambda result: display.pass_line(f"day {next(numbers)}", result),
            _on_progress=advance,
        )
    data.set_filelist(days[-1:])
    return trainer.evaluate(data)


def _serve(model: str, trainer: Trainer, folder: Path, day: Path) -> list[float]:
    trainer.save(folder)
    features = [slot.name for slot in synthetic.SLOTS[1:]]
    data = trainer.dataset()
    data.set_filelist([day])
    with closing(data.passes(3)) as passes:
        (batch,) = next(passes)
        records = {name: batch[name].values.tolist() for name in features}
    http: dict[str, Any] = {"http_port": 0, "name": "demo"} if _http.has_libraries() else {}
    with Server.create_local_server(folder, **http) as server, Client(server.target) as client:
        keys = client.status()["keys"]
        predictions = client.predict(records).tolist()
        display.note(f"\nSaved the {MODELS[model].title}; {server.target} has its {keys:,} keys.")
        shown = ", ".join(f"{prediction:.3f}" for prediction in predictions)
        display.note(f"It scores the first records of the test day as {shown}.")
        if server.http_url is None:
            display.note("With `pip install 'boxps[serve]'` it would answer HTTP too.")
        else:
            _post(server.http_url, {name: values[0] for name, values in records.items()})
    return list(predictions)


def _post(url: str, record: dict[str, int]) -> None:
    route = "/v1/models/demo:predict"
    body = json.dumps({"instances": [record]})
    # Unlike urllib, this takes no proxy from the environment.
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("POST", route, body)
        reply = connection.getresponse().read().decode()
    display.note(f"Over HTTP, the first of them is: curl {url}{route} -d '{body}'\n{reply}")
