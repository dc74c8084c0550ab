"""A wrapper's calls that save its table, and load it."""

import datetime
from collections.abc import Mapping
from typing import Any

from boxps import _arguments, _core, _saving
from boxps._data.fs.paths import AnyPath, locate
from boxps._data.settings import ReadSettings
from boxps._distributed.ranks import Ranks
from boxps._job_folders import for_own_save
from boxps._saving import Commit, Extras, Saved
from boxps._stored_config import to_stored
from boxps.config import Config


class WrapperSaving:
    _config: Config
    _native: _core.BoxWrapper
    _ranks: Ranks
    _schema: ReadSettings | None

    def save(
        self,
        dir: AnyPath,
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        full: bool = False,
    ) -> str:
        """Commits a checkpoint, all or nothing, and returns a one-line report.

        If the folder has this table's previous checkpoint, only what has changed is written.

        Args:
            dir: It is created if need be, and keeps the config's `keep_checkpoints` latest.
            tensors: Arrays or torch tensors by name, such as `boxps.torch.state_tensors` gives.
            metadata: Plain JSON values by name, such as the position in the data.
            full: Write every row, so that it shares no file with earlier checkpoints.

        Raises:
            CheckpointError: It cannot be written, or the folder is a job's. Earlier checkpoints
                are whole.
        """
        extras, is_full = self._extras(tensors, metadata), _arguments.flag("full", full)
        with for_own_save(dir, self._ranks) as folder:
            return _saving.report("checkpoint", dir, self._save(folder, extras, is_full))

    def load(self, dir: AnyPath, *, commit: int | None = None) -> Saved:
        """Replaces the table with a checkpoint, and returns its tensors and metadata.

        The wrapper keeps its config, which must have the checkpoint's kinds of optimizer.

        Args:
            dir: A folder of `save`, or a batch model of `save_base`.
            commit: The number of an earlier checkpoint that the folder still keeps.

        Raises:
            CheckpointError: A file is damaged, or the model does not fit. Nothing has changed.
        """
        self._native.check_usable()
        if commit is None:
            return _saving.read_latest(dir, self._load, self._ranks)
        return self._load(_saving.open_commit(dir, commit, self._ranks))

    def save_base(
        self,
        batch_model_path: AnyPath,
        xbox_model_path: AnyPath,
        date: str = "",
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        dtype: str = "float32",
    ) -> str:
        """Saves a checkpoint and a base for serving, of one moment. Returns a one-line report.

        Args:
            batch_model_path: As for `save`.
            xbox_model_path: Another folder, for the keys that pass the config's thresholds.
            date: `"YYYYMMDD"`. If it is later than the last, every key first gains an unseen day.
            tensors: With `metadata`, as for `save`. They go into both.
            dtype: Or `"float16"`, for the vectors of the base and of the deltas that follow it.
        """
        day = None if date == "" else _arguments.date(date)
        if dtype not in ("float32", "float16"):
            raise ValueError(f"dtype must be 'float32' or 'float16', not {dtype!r}")
        if locate(batch_model_path).absolute() == locate(xbox_model_path).absolute():
            raise ValueError("the batch model and the xbox model each need a folder of their own")
        extras = self._extras(tensors, metadata)
        with (
            for_own_save(batch_model_path, self._ranks) as batch,
            for_own_save(xbox_model_path, self._ranks) as xbox,
        ):
            base, checkpoint = self._save_base([xbox, batch], [extras] * 2, day, dtype == "float16")
        first = _saving.report("base", xbox_model_path, base)
        return f"{first}; {_saving.report('checkpoint', batch_model_path, checkpoint)}"

    def save_delta(
        self,
        xbox_model_path: AnyPath,
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Exports what serving lacks since the last base or delta. Returns a one-line report.

        That is the removals, and the keys that pass the config's thresholds and have changed up to
        the latest `end_pass(True)`. The keywords are `save`'s.
        """
        extras = self._extras(tensors, metadata)
        with for_own_save(xbox_model_path, self._ranks) as folder:
            figures = _core.save_delta(self._native.table, folder, extras, False, None)
        return _saving.report("delta", xbox_model_path, figures)

    def _extras(
        self,
        tensors: Mapping[str, Any] | None,
        metadata: Mapping[str, Any] | None,
        trainer: dict[str, Any] | None = None,
    ) -> Extras:
        self._native.check_usable()
        return Extras(
            _saving.to_json("the config", to_stored(self._config)),
            _saving.to_json("slots", self._schema and self._schema.stored()),
            _saving.to_json("the trainer's state", trainer),
            _saving.encode_metadata(metadata),
            _saving.encode_tensors(tensors),
        )

    def _save(
        self, folder: _core.Folder, extras: Extras, is_full: bool = False
    ) -> tuple[int, int, int, int]:
        keep = self._config.keep_checkpoints
        return _core.save(self._native.table, folder, extras, keep, is_full)

    def _save_base(
        self,
        folders: list[_core.Folder],
        extras: list[Extras],
        date: datetime.date | None,
        is_float16: bool,
    ) -> list[tuple[int, int, int, int]]:
        """Each list is for the base and for the checkpoint."""
        day, keep = _arguments.days(date), self._config.keep_checkpoints
        return _core.save_base(self._native.table, folders, extras, day, is_float16, keep)

    def _load(self, commit: Commit) -> Saved:
        saved, stored = commit.saved(), commit.notes["schema"]
        schema = None if stored is None else ReadSettings.from_stored(stored)
        _core.load(self._native.table, commit.native)
        self._schema = schema
        return saved
