"""`BoxWrapper`: a table on a device."""

import datetime
import os
import threading
import weakref
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxps import _arguments, _core
from boxps.batch import Batch
from boxps.config import Config
from boxps.errors import StateError
from boxps.table import Table


class BoxWrapper:
    """An embedding table, and the device on which passes train it.

    Several wrappers can live side by side.

    Args:
        embedx_dim: D, the width of a key's main vector, from 0 to 1024.
        expand_embed_dim: E, the width of a second one, from 0 to 1024.
        config: How the table learns.
        device: `"cpu"`.
        threads: All the cores that the process may use, by default. No result depends on it.
    """

    def __init__(
        self,
        embedx_dim: int = 8,
        expand_embed_dim: int = 0,
        *,
        config: Config | None = None,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        self._config = Config() if config is None else _arguments.instance("config", config, Config)
        self._native = _core.BoxWrapper(
            _arguments.integer("embedx_dim", embedx_dim, 0),
            _arguments.integer("expand_embed_dim", expand_embed_dim, 0),
            self._config,
            _arguments.instance("device", device, str),
            None if threads is None else _arguments.integer("threads", threads, 1),
        )
        self._table = Table(self._native.table)
        with _registry.lock:
            _registry.wrappers.add(self)

    @property
    def table(self) -> Table:
        return self._table

    @property
    def config(self) -> Config:
        return self._config

    @property
    def date(self) -> datetime.date | None:
        """The date of the latest pass to begin with one."""
        days = self._native.date
        return None if days is None else _arguments.EPOCH + datetime.timedelta(days)

    def pull(
        self,
        batch: Batch,
        *,
        slots: Iterable[str] | None = None,
        out: NDArray[np.float32] | None = None,
    ) -> NDArray[np.float32]:
        """Sums the rows of each slot of each record. An empty slot gives zeros.

        Args:
            batch: B records of the open pass.
            slots: The names of S embedded slots; all of them, in declared order, by default.
            out: A C-contiguous array to write to. Without it, the result is the caller's to keep.

        Returns:
            float32 [B, S, 3 + D + E]: show, click, embed_w, embedx, expand.
        """
        if out is not None:
            if _arguments.instance("out", out, np.ndarray).dtype != np.float32:
                raise TypeError(f"out must be float32, not {out.dtype}")
            if out.ndim != 3:
                raise ValueError(f"out must have 3 dimensions, but has shape {out.shape}")
        names = None if slots is None else _arguments.items("slots", slots)
        return self._native.pull(_arguments.instance("batch", batch, Batch)._native, names, out)

    def push(
        self,
        batch: Batch,
        grad: ArrayLike,
        *,
        clicks: ArrayLike | None = None,
        slots: Iterable[str] | None = None,
        count: bool = True,
    ) -> None:
        """Updates each key of the batch once, from the sum over its occurrences.

        Each occurrence counts one show, and its record's click. In test mode this does nothing.

        Args:
            batch: B records of the open pass.
            grad: The gradient of the *mean* loss with respect to what `pull` gave. It is
                multiplied by B. Its first two columns are ignored.
            clicks: [B] or [B, 1], each from 0 to 1. `None` means no clicks.
            slots: As given to `pull`.
            count: If false, the weights learn but shows and clicks stay as they are.

        Raises:
            DataError: A gradient or click is not finite or out of range. Nothing has changed.
        """
        names = None if slots is None else _arguments.items("slots", slots)
        if names is not None and len(set(names)) < len(names):
            raise ValueError("slots names a slot twice, which would count its shows twice")
        self._native.push(
            _arguments.instance("batch", batch, Batch)._native,
            _arguments.floats("grad", grad, np.float32, 3),
            None if clicks is None else _arguments.floats("clicks", clicks, np.float32, 1),
            names,
            _arguments.flag("count", count),
        )

    def feed_pass(self, date: int | str, keys: ArrayLike) -> None:
        """Makes sure that the rows of these keys are in RAM. It creates no key.

        A table keeps all its rows in RAM, so this only checks its arguments. `date` is days since
        1970, or `"YYYYMMDD"`.
        """
        self._native.check_usable()
        if isinstance(date, str):
            _arguments.date(date)
        else:
            _arguments.integer("date", date, 0)
        _arguments.bits("keys", keys)

    def set_test_mode(self, is_test: bool) -> None:
        """While it is on, `push` does nothing, so passes leave the table as it is."""
        self._native.set_test_mode(_arguments.flag("is_test", is_test))

    def finalize(self) -> None:
        """Ends any open pass and closes the wrapper. Its table stays usable."""
        self._native.finalize()

    def __repr__(self) -> str:
        native = self._native
        dims = f"{native.table.embedx_dim}, {native.table.expand_embed_dim}"
        return f"<boxps.BoxWrapper({dims}) on {native.threads} thread(s), {native.simd}>"


class _Registry:
    """The wrappers of this process, for datasets that were made without one."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.wrappers: weakref.WeakSet[BoxWrapper] = weakref.WeakSet()

    def only_wrapper(self) -> BoxWrapper:
        with self.lock:
            candidates = [box for box in self.wrappers if box._native.is_usable]
            if len(candidates) > 1:
                raise StateError(
                    f"{len(candidates)} BoxWrappers are open, so the dataset must be told which to "
                    "use: make it with BoxPSDataset(box), or finalize() the others"
                )
            return candidates[0] if candidates else BoxWrapper(8, 0)


_registry = _Registry()
