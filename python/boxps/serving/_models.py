"""One saved model in memory, as a server holds it: a task's share of the rows, and the rest."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxps import _core, _saving
from boxps._data import formats
from boxps._data.fs.paths import Location
from boxps._data.schema import fold
from boxps._data.settings import ReadSettings
from boxps._dataset.loader import loader_of
from boxps._engine.engine import engine_of
from boxps._engine.table import TableHandle
from boxps._saving import Commit, Tensors
from boxps._stored_config import from_stored
from boxps._table import Table
from boxps.config import Config, _keywords
from boxps.errors import StateError
from boxps.trainer import Trainer, _defaults, _scoring
from boxps.wrapper import BoxWrapper

_SERVED = ["key", "show", "click", "embed_w", "has_embedx", "embedx", "expand"]


class Share(NamedTuple):
    task: int
    tasks: int

    def has(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return np.equal(_core.owners(keys, self.tasks), self.task)


@dataclass
class Live:
    """A table that its owner may be training."""

    table: Table

    def version(self) -> str:
        return "live"

    def dense(self) -> tuple[Commit, Tensors]:
        raise StateError("a live table has no model to predict with; serve a folder")


class Export:
    """A base, and the deltas that it has taken."""

    def __init__(self, folder: Location, share: Share, threads: int | None) -> None:
        self.native = _core.ServingTable(_saving.for_reading(folder), threads, *share)
        self.table = Table(TableHandle(self.native.table))

    def version(self) -> str:
        return self.native.version()

    def dense(self) -> tuple[Commit, Tensors]:
        commit = Commit(self.native.commit())
        return commit, commit.parse_tensors(self.native.tensors())


class Checkpoint:
    def __init__(self, commit: Commit, share: Share, threads: int | None) -> None:
        dims = commit.table["embedx_dim"], commit.table["expand_embed_dim"]
        config = Config(**_keywords(from_stored(commit.notes["config"])))
        box = BoxWrapper(*dims, config=config, device="cpu", threads=threads, sharded=False)
        box.finalize()
        self._commit, self._tensors = commit, commit.saved().tensors
        _core.load(engine_of(box).native.table, commit.native)
        self.table = box.table
        if share.tasks > 1:
            rows = box.table.to_arrow()
            rows = rows.select([name for name in _SERVED if name in rows.column_names])
            own = BoxWrapper(*dims, config=config, device="cpu", threads=threads, sharded=False)
            own.finalize()
            own.table.import_arrow(rows.filter(share.has(rows["key"].to_numpy())))
            self.table = own.table

    def version(self) -> str:
        return str(self._commit.manifest["id"])

    def dense(self) -> tuple[Commit, Tensors]:
        return self._commit, self._tensors


Model = Live | Export | Checkpoint


def predict(model: Model, records: Any) -> NDArray[np.float32]:
    """Scores on a small table of just these records' rows, so that pulls go on meanwhile."""
    from boxps.serving import _requests

    commit, tensors = model.dense()
    notes = commit.notes["trainer"]
    if notes is None or _defaults.MODELS[notes["model"]].network:
        raise StateError(
            "only the built-in models, lr and fm, are scored by a server; for a torch network, "
            "pull() its rows and run it in your own process"
        )
    config = from_stored(commit.notes["config"])
    trainer = Trainer(notes["model"], device="cpu", threads=1, config=config, sharded=False)
    try:
        schema = _as_table(ReadSettings.from_stored(commit.notes["schema"]))
        engine_of(trainer.box).schema.adopt(schema)
        records = _requests.checked(records, _columns_of(schema))
        trainer._restore_dense(notes, tensors)
        trainer.box.set_test_mode(True)
        data, parts = trainer.dataset(), [np.empty(0, np.float32)]
        data.set_arrow(records)
        _scoring.read_features_only(data)
        embedded = [
            slot.name for slot in loader_of(data).read_settings().used_slots() if slot.is_embedded
        ]
        found = [
            batch[name].values
            for _ in data.passes(_defaults.PASS_ROWS)
            for batch in loader_of(data).sweep(_defaults.PASS_ROWS)
            for name in embedded
        ]
        _copy_rows(np.unique(np.concatenate([np.empty(0, np.uint64), *found])), model, trainer.box)
        _scoring.score(trainer, data, _defaults.PASS_ROWS, parts.append)
        return np.concatenate(parts)
    finally:
        trainer.box.finalize()


def _as_table(schema: ReadSettings) -> ReadSettings:
    """Whatever the model was trained on, a request has a column for each of its slots."""
    if schema.format in (*formats.TABLES, "criteo"):
        return schema
    is_hashed = schema.format not in ("multislot", "feasign:slot")
    slots = [replace(slot, hashed=slot.hashed and is_hashed) for slot in schema.slots]
    no_prefix: dict[str, Any] = dict.fromkeys(
        ("parse_ins_id", "parse_content", "parse_logkey"), False
    )
    return replace(schema, format="parquet", slots=slots, **no_prefix)


def _columns_of(schema: ReadSettings) -> dict[str, bool]:
    """Those that scoring reads, and whether their cells are split."""
    columns: dict[str, bool] = {}
    for slot in schema.slots:
        if slot.used and slot.name not in (schema.label, schema.weight):
            name = fold(slot.column or slot.name)
            columns[name] = columns.get(name, False) or bool(slot.separator)
    return columns


def _copy_rows(keys: NDArray[np.uint64], model: Model, box: BoxWrapper) -> None:
    rows = model.table.pull(keys)
    keys, rows = keys[is_known := rows.any(1)], rows[is_known]
    columns = {"key": keys, "embed_w": rows[:, 2]}
    if box.embedx_dim:
        columns |= {"embedx": rows[:, 3:], "has_embedx": rows[:, 3:].any(1)}
    box.table.import_arrow(columns)
