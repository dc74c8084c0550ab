"""A wrapper's calls that save its tables, and load them."""

import functools
from collections.abc import Mapping
from typing import Any

from boxps import _arguments, _saving
from boxps._data.fs.paths import AnyPath, locate
from boxps._engine import checkpoints
from boxps._engine.checkpoints import Destination
from boxps._engine.engine import HasEngine
from boxps._engine.job_folders import for_own_save
from boxps._saving import Extras, Saved


class WrapperSaving(HasEngine):
    def save(
        self,
        dir: AnyPath,
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        full: bool = False,
    ) -> str:
        """Commits a checkpoint of all tables, all or nothing, and returns a one-line report.

        If the folder has this wrapper's previous checkpoint, only what has changed is written.

        Args:
            dir: It is created if need be, and keeps the config's `keep_checkpoints` latest.
            tensors: Arrays or torch tensors by name, such as `boxps.torch.state_tensors` gives.
            metadata: Plain JSON values by name, such as the position in the data.
            full: Write every row, so that it shares no file with earlier checkpoints.

        Raises:
            CheckpointError: It cannot be written, or the folder is a job's. Earlier checkpoints
                are intact.
        """
        extras = self._extras(tensors, metadata)
        is_full = _arguments.flag("full", full)
        with for_own_save(dir, self._engine.ranks) as folder:
            written = checkpoints.save(self._engine, Destination(folder, extras), is_full=is_full)
        return _saving.report("checkpoint", dir, written)

    def load(self, dir: AnyPath, *, commit: int | None = None) -> Saved:
        """Replaces all tables with a checkpoint's, and returns its tensors and metadata.

        The wrapper keeps its configs. It must have the checkpoint's tables, with their widths and
        kinds of optimizer. A table's `dtype` may differ.

        Args:
            dir: A folder of `save`, or a batch model of `save_base`.
            commit: The number of an earlier checkpoint that the folder still keeps.

        Raises:
            CheckpointError: A file is damaged, or the model does not fit. Nothing has changed.
        """
        self._engine.native.check_usable()
        load = functools.partial(checkpoints.load, self._engine)
        if commit is None:
            return _saving.read_latest(dir, load, self._engine.ranks)
        return load(_saving.open_commit(dir, commit, self._engine.ranks))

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
            dtype: Or `"float16"`, or `"int8"` with a scale for each row. It is for the vectors of
                all tables, in the base and in the deltas that follow it.
        """
        day = None if date == "" else _arguments.date(date)
        if dtype not in _saving.EXPORT_DTYPES:
            raise ValueError(f"dtype must be 'float32', 'float16' or 'int8', not {dtype!r}")
        if locate(batch_model_path).absolute() == locate(xbox_model_path).absolute():
            raise ValueError("the batch model and the xbox model each need a folder of their own")
        extras = self._extras(tensors, metadata)
        with (
            for_own_save(batch_model_path, self._engine.ranks) as batch,
            for_own_save(xbox_model_path, self._engine.ranks) as xbox,
        ):
            written = checkpoints.save_base(
                self._engine, Destination(xbox, extras), Destination(batch, extras), day, dtype
            )
        first = _saving.report("base", xbox_model_path, written.base)
        return f"{first}; {_saving.report('checkpoint', batch_model_path, written.checkpoint)}"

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
        with for_own_save(xbox_model_path, self._engine.ranks) as folder:
            written = checkpoints.save_delta(self._engine, Destination(folder, extras))
        return _saving.report("delta", xbox_model_path, written)

    def _extras(
        self, tensors: Mapping[str, Any] | None, metadata: Mapping[str, Any] | None
    ) -> Extras:
        if (attached := self._engine.attached_extras) is not None:
            return attached(tensors, metadata)
        return checkpoints.extras_for(self._engine, tensors, metadata)
