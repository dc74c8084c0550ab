"""`ServingTable`: a base with its deltas, in memory."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core, _saving
from boxps._data.fs.paths import AnyPath
from boxps._saving import Commit, Tensors
from boxps._slot import DEFAULT_TABLE
from boxps.serving._rows import ExportRows


class ServingTable:
    """The rows of a serving export. Any number of threads may pull while one applies a delta.

    It has all tables of the export, at one version, and keeps their rows at the stored precision.

    Args:
        path: A folder that `save_base` has exported to. Deltas saved there since are applied too.
        threads: All the cores that the process may use, by default.

    Raises:
        CheckpointError: The folder has no base, or a file of it is damaged.
    """

    def __init__(self, path: AnyPath, *, threads: int | None = None) -> None:
        threads = None if threads is None else _arguments.integer("threads", threads, 1)
        self._native = _core.ServingTable(_saving.for_reading(path), threads, 0, 1)
        self._rows = ExportRows(self._native)

    def __len__(self) -> int:
        """The keys of all its tables."""
        return sum(self._rows.key_counts().values())

    @property
    def version(self) -> str:
        """The id of the latest export that it has taken."""
        return self._native.version()

    @property
    def metadata(self) -> dict[str, Any]:
        """That export's."""
        metadata: dict[str, Any] = self._commit().notes["metadata"]
        return metadata

    @property
    def tensors(self) -> Tensors:
        """A copy of the dense model, from the latest export that had one."""
        return self._commit().parse_tensors(self._native.tensors())

    def pull(self, keys: ArrayLike, *, table: str = DEFAULT_TABLE) -> NDArray[np.float32]:
        """Rows [n, 3 + D + E] of that table, all of one version, as `Table.pull` gives them."""
        return self._rows.pull(keys, table)

    def apply(self, path: AnyPath) -> bool:
        """Takes the delta in that folder, or all that are new there, at one moment.

        Returns:
            False if it has had them already, and nothing has changed.

        Raises:
            CheckpointError: It is damaged, or does not follow `version`. Nothing has changed.
        """
        return self._native.apply(_saving.for_reading(path))

    def __repr__(self) -> str:
        return f"<boxps.ServingTable of {len(self)} keys, version {self.version}>"

    def _commit(self) -> Commit:
        return Commit(self._native.commit())
