"""The body of an HTTP prediction gives the records that training would have read."""

import base64
import json

import numpy as np
import pyarrow as pa
import pytest

import boxps
from boxps._data.fs.paths import locate
from boxps._data.sources.frames import as_table
from boxps._model import defaults
from boxps.serving import _wire
from boxps.serving._scorer import Scorer
from boxps.serving._served import KeyPartition
from boxps.serving._watcher import Watcher
from boxps.trainer import Trainer

pytestmark = pytest.mark.cpu_only

# As float64 these would be one id.
USERS = [2**64 - 1, 2**64 - 2, 2**53 + 1, 2**53, 7]


def log(count, seed):
    random = np.random.default_rng(seed)
    user = random.integers(0, len(USERS), count)
    return pa.table(
        {
            "label": (random.random(count) < (1 + user) / 7).astype(int),
            "user": pa.array([USERS[n] for n in user], pa.uint64()),
            "Straße": random.choice(["é", "b", 'q"\n', ""], count),
            "seen": [random.integers(-3, 9, n % 5).tolist() for n in range(count)],
            "tags": random.choice(["x|y", "y", ""], count),
            "is_new": random.random(count) < 0.5,
            "clicks": random.integers(0, 1000, count),
            "price": random.random(count),
            "place": random.random((count, 2)).tolist(),
        }
    )


def scorer_of(trainer, folder):
    trainer.save(folder)
    return Scorer(Watcher(locate(folder), KeyPartition(0, 1), 1, 1.0), None)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    trainer = Trainer("fm", keep_last={"seen": 3}, config={"embedx_threshold": 0})
    data = boxps.BoxPSDataset(trainer.box)
    data.set_arrow(log(3000, 0))
    data.update_settings(dense=["price", "place"], bucketed=["clicks"], split={"tags": "|"})
    trainer.fit(data)
    return trainer, scorer_of(trainer, tmp_path_factory.mktemp("model"))


@pytest.fixture
def ask(model):
    def send(body):
        text = body if isinstance(body, bytes) else json.dumps(body).encode()
        reply = json.loads(model[1].predict_json(text))
        assert reply.pop("version") == model[1].version()
        ((name, values),) = reply.items()
        assert name == ("outputs" if b'"inputs"' in text else "predictions")
        return np.array(values, np.float32).tolist()

    return send


RECORD = log(5, 1).to_pylist()[4]


def test_instances_and_inputs_score_as_the_trainer_does(model, ask):
    records = log(300, 1)
    expected = model[0].predict(records).tolist()
    assert len(set(expected)) == 300
    assert ask({"instances": records.to_pylist()}) == expected
    assert ask({"signature_name": "serving_default", "inputs": records.to_pydict()}) == expected
    assert ask({"instances": []}) == []


def test_integers_keep_all_their_bits(ask):
    as_numbers = ask({"instances": [RECORD | {"user": user} for user in USERS]})
    assert len(set(as_numbers)) == len(USERS)
    assert ask({"instances": [RECORD | {"user": str(user)} for user in USERS]}) == as_numbers


@pytest.mark.parametrize("shared", [["user"], ["seen", "tags", "place", "price"], list(RECORD)])
def test_a_context_stands_for_its_fields_in_every_record(model, ask, shared, monkeypatch):
    monkeypatch.setattr(defaults, "SCORING_BATCH", 16)
    own = log(50, 2).drop_columns(shared).to_pylist() or [{}] * 50
    context = {name: RECORD[name] for name in shared}
    expected = ask({"instances": [context | record for record in own]})
    whole = pa.Table.from_pylist([context | record for record in own], log(5, 1).schema)
    assert expected == model[0].predict(whole).tolist()
    assert ask({"context": context, "instances": own}) == expected
    assert ask({"instances": own, "context": context}) == expected


def test_a_context_is_pulled_once_and_unknown_keys_are_counted(model, ask):
    before = model[1].slot_counts()
    own = {name: value for name, value in RECORD.items() if name != "user"}
    ask({"context": {"user": "nobody"}, "instances": [own | {"tags": "x|new|newer"}] * 10})
    added = {
        slot: tuple(np.subtract(counts, before.get(slot, (0, 0))))
        for slot, counts in model[1].slot_counts().items()
    }
    assert (added["user"], added["tags"], added["seen"]) == ((1, 1), (30, 20), (30, 0))


def test_other_spellings_of_a_record_score_alike(ask):
    record = RECORD | {"user": 7, "Straße": "é", "price": None, "tags": "x|y"}
    (expected,) = ask({"instances": [record]})
    spellings = [
        record | {"user": 7.0},
        record | {"user": [" 7"]},
        record | {"Straße": {"b64": base64.b64encode("é".encode()).decode()}},
        record | {"price": float("nan")},
        record | {"tags": ["x", "y"]},
        record | {"request": {"any": [[1]]}},
        {name.upper(): value for name, value in reversed(record.items())},
        {name: value for name, value in record.items() if name != "price"},
    ]
    assert ask({"instances": spellings}) == [expected] * len(spellings)
    pretty = json.dumps({"instances": [record]}, indent=2, ensure_ascii=False)
    assert ask(pretty.replace("\n", "\r\n").encode("utf-8-sig")) == [expected]


def test_a_null_is_an_empty_list_where_training_had_lists(model, ask):
    scorer = model[1]
    keys, unknown = scorer.slot_counts().get("seen", (0, 0))
    found = ask({"instances": [RECORD | {"seen": seen} for seen in (None, [1], None, [])]})
    assert found[0] == found[2] == found[3] != found[1]
    alone = RECORD | {"seen": None}
    assert ask({"instances": [alone]}) == found[:1]
    table = as_table([alone])
    assert scorer.predict_table(table).predictions.tolist() == [found[:1]]
    assert scorer.slot_counts()["seen"] == (keys + 1, unknown)


def test_padding_is_dropped_with_its_weights_before_a_list_is_cut(write, tmp_path):
    trainer = Trainer("fm", config={"embedx_threshold": 0})
    data = boxps.BoxPSDataset(trainer.box)
    seen = boxps.Slot("seen", weight="how", keep_last=2)
    data.set_use_var([boxps.Slot("label", dense=1), seen, boxps.Slot("how", "float32")])
    lines = "1 1 4 5 6 0 0 4 1 2 3 4\n1 0 3 7 0 5 3 0.5 9 2\n"
    data.set_filelist([write(lines * 200)])
    trainer.fit(data)
    data.set_filelist([write(lines)])
    inputs = {"seen": [[5, 6, 0, 0], [7, 0, 5]], "how": [[1, 2, 3, 4], [0.5, 9, 2]]}
    body = json.dumps({"inputs": inputs}).encode()
    reply = json.loads(scorer_of(trainer, tmp_path / "model").predict_json(body))
    assert np.float32(reply["outputs"]).tolist() == trainer.predict(data).tolist()


def with_field(name, text):
    others = json.dumps({key: value for key, value in RECORD.items() if key != name})
    return f'{{"instances": [{json.dumps(RECORD)}, {others[:-1]}, "{name}": {text}}}]}}'.encode()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid"),
        (b'{"instances": [{"user": 1}', "not valid"),
        (b'{"instances": []} x', "not valid"),
        (b'{"instances": [{"user": "\xff"}]}', "not valid"),
        (b'{"x": ' + b"[" * 100_000, "recursion limit"),
        (b"[]", "either"),
        ({}, "either"),
        ({"instances": [], "inputs": {}}, "either"),
        ({"instances": {}}, "list of objects"),
        ({"instances": [1]}, "list of objects"),
        ({"instances": [RECORD], "context": []}, "must be an object"),
        ({"instances": [RECORD], "signature_name": "other"}, "serving_default"),
        ({"instances": [RECORD], "context": {"user": 1}}, "'user' is both"),
        ({"context": {"user": 1}, "instances": [RECORD]}, "'user' is both"),
        ({"context": {"price": "x"}, "instances": []}, "the context, slot 'price'"),
        ({"instances": [RECORD | {"USER": 1}]}, "'user' is given twice"),
        ({"instances": [{"user": 1}]}, "lacks the columns 'Straße', .*'price'"),
        ({"inputs": {"user": [1, 2], "price": [1]}}, "'price' has 1 record.* 'user' has 2"),
        ({"inputs": {"user": 1}}, "must be a list"),
        ({"inputs": {"other": [1]}}, "none of the model's columns"),
        (with_field("user", "1.5"), "row 2, slot 'user': 1.5 has a fraction"),
        (with_field("user", "1e19"), "too large to be an exact id"),
        (with_field("price", "1e39"), "row 2, slot 'price'.* not a finite"),
        (with_field("place", "[1]"), "needs 2"),
        (with_field("seen", "[[1]]"), "flat list"),
        (with_field("seen", '{"id": 1}'), "flat list"),
        (with_field("user", '{"b64": "?"}'), "not base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(ask, body, cause):
    with pytest.raises(ValueError, match=cause):
        ask(body)


def test_a_small_body_cannot_ask_for_endless_work(ask):
    with pytest.raises(ValueError, match="at most 262144 records"):
        ask({"context": RECORD, "instances": [{}] * (_wire.MAX_RECORDS + 1)})
    with pytest.raises(ValueError, match="context counted for each record"):
        ask({"context": RECORD | {"tags": "x|" * 10_000}, "instances": [{}] * 10_000})


def test_weights_multiply_their_keys(write, tmp_path):
    trainer = Trainer("fm", config={"embedx_threshold": 0})
    data = boxps.BoxPSDataset(trainer.box)
    lines = "1 0:1:0.5 0:2:2 1:3:1\n0 0:2:1 1:4:0.25\n0 1:3:3\n"
    data.set_filelist([write(lines * 200, ".libffm")])
    trainer.fit(data)
    data.set_filelist([write(lines, ".libffm")])
    expected = trainer.predict(data)
    scorer = scorer_of(trainer, tmp_path / "model")
    records = [
        {"0": [1, 2], "0_weight": [0.5, 2], "1": 3, "1_weight": 1},
        {"0": 2, "0_weight": 1, "1": 4, "1_weight": 0.25},
        {"1": 3, "1_weight": 3},
    ]
    reply = json.loads(scorer.predict_json(json.dumps({"instances": records}).encode()))
    assert np.float32(reply["predictions"]).tolist() == expected.tolist()
    with pytest.raises(ValueError, match=r"row 1, slot '0': it has 2 key.* 1 weight"):
        scorer.predict_json(json.dumps({"instances": [records[0] | {"0_weight": 1}]}).encode())
