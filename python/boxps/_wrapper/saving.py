"""A wrapper's calls that save its tables, and load them."""

import functools
from collections.abc import Mapping
from typing import Any

from boxps import _arguments, _saving
from boxps._data.fs.paths import AnyPath, locate
from boxps._engine import checkpoints
from boxps._engine.engine import HasEngine
from boxps._engine.own_saves import OwnSave
from boxps._saving import Extras, Saved


class WrapperSaving(HasEngine):
    def save(
        self,
        dir: AnyPath,
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        full: bool = False,
        wait: bool = True,
    ) -> str:
        """Commits a checkpoint of all tables, all or nothing, and returns a one-line report.

        If the folder has this wrapper's previous checkpoint, only what has changed is written.

        Args:
            dir: It is created if need be, and keeps the config's `keep_checkpoints` latest.
            tensors: Arrays or torch tensors by name, such as `boxps.torch.state_tensors` gives.
            metadata: Plain JSON values by name, such as the position in the data.
            full: Write every row, so that it shares no file with earlier checkpoints.
            wait: With `False`, it returns once the rows have been copied, and they are written in
                the background. `wait_save_done` then gives the report, or the error.

        Raises:
            CheckpointError: It cannot be written, or the folder is a job's. Earlier checkpoints
                are intact.
        """
        extras = self._extras(tensors, metadata)
        save = OwnSave(checkpoint=dir, is_full=_arguments.flag("full", full))
        return save.run(self._engine, extras, wait)

    def wait_save_done(self) -> str | None:
        """Waits until a save with `wait=False` is durable, and returns its one-line report.

        The next save, a load and `finalize` wait too, and raise its error. After any of these, as
        before any such save, this returns `None`.

        Raises:
            CheckpointError: It could not be written. The next save has all that it would have had.
        """
        self._engine.native.check_usable()
        return self._engine.saving.wait()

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
        self._engine.saving.wait()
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
        wait: bool = True,
    ) -> str:
        """Saves a checkpoint and a base for serving, of one moment. Returns a one-line report.

        Args:
            batch_model_path: As for `save`.
            xbox_model_path: Another folder, for the keys that pass the config's thresholds.
            date: `"YYYYMMDD"`. If it is later than the last, every key first gains an unseen day.
            tensors: With `metadata`, as for `save`. They go into both.
            dtype: Or `"float16"`, or `"int8"` with a scale for each row. It is for the vectors of
                all tables, in the base and in the deltas that follow it.
            wait: As for `save`.
        """
        day = None if date == "" else _arguments.date(date)
        if dtype not in _saving.EXPORT_DTYPES:
            raise ValueError(f"dtype must be 'float32', 'float16' or 'int8', not {dtype!r}")
        if locate(batch_model_path).absolute() == locate(xbox_model_path).absolute():
            raise ValueError("the batch model and the xbox model each need a folder of their own")
        extras = self._extras(tensors, metadata)
        save = OwnSave(batch_model_path, xbox_model_path, date=day, dtype=dtype)
        return save.run(self._engine, extras, wait)

    def save_delta(
        self,
        xbox_model_path: AnyPath,
        *,
        tensors: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> str:
        """Exports what serving lacks since the last base or delta. Returns a one-line report.

        That is the removals, and the keys that pass the config's thresholds and have changed up to
        the latest `end_pass(True)`. The keywords are `save`'s.
        """
        extras = self._extras(tensors, metadata)
        return OwnSave(export=xbox_model_path).run(self._engine, extras, wait)

    def _extras(
        self, tensors: Mapping[str, Any] | None, metadata: Mapping[str, Any] | None
    ) -> Extras:
        if (attached := self._engine.attached_extras) is not None:
            return attached(tensors, metadata)
        return checkpoints.extras_for(self._engine, tensors, metadata)
