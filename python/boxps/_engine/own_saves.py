"""The saves that a user's program makes, which may be written in the background."""

import datetime
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

from boxps import _arguments, _core, _saving
from boxps._data.fs.paths import AnyPath, locate
from boxps._engine import checkpoints
from boxps._engine.checkpoints import Destination, Export
from boxps._engine.engine import Engine
from boxps._engine.job_folders import for_own_save
from boxps._saving import Extras


class OwnSave(NamedTuple):
    """A checkpoint, a delta, or a base and a checkpoint."""

    checkpoint: AnyPath | None = None
    export: AnyPath | None = None
    is_full: bool = False
    date: datetime.date | None = None
    dtype: str = "float32"

    def run(self, engine: Engine, extras: Extras, wait: bool) -> str:
        """Returns its report, or without `wait` a line that says where it goes."""
        wait = _arguments.flag("wait", wait)
        with engine.saving.lock, ExitStack() as stack:
            engine.saving.wait()
            paths = [path for path in (self.checkpoint, self.export) if path is not None]
            folders = [stack.enter_context(for_own_save(path, engine.ranks)) for path in paths]
            if self.is_full:
                _core.forget_checkpoints(engine.table.native)
            copy = None if wait else self._copy(engine, folders)
            if copy is None:
                report = self._write_from_tables(engine, folders, extras)
                if not wait:
                    engine.saving.keep(report)
                return report
            stack.enter_context(closing(copy))
            engine.saving.start(self._writer(copy, extras, stack.pop_all()))
        return "; ".join(
            f"{kind} {str(locate(path))!r}: being written" for kind, path in self._parts
        )

    @property
    def _parts(self) -> list[tuple[str, AnyPath]]:
        """In the order in which they are written."""
        export = "delta" if self.checkpoint is None else "base"
        parts = [(export, self.export), ("checkpoint", self.checkpoint)]
        return [(kind, path) for kind, path in parts if path is not None]

    def _report(self, written: list[_core.Written]) -> str:
        parts = zip(self._parts, written, strict=True)
        return "; ".join(_saving.report(kind, path, own) for (kind, path), own in parts)

    def _copy(self, engine: Engine, folders: list[_core.Folder]) -> _core.CopiedSave | None:
        checkpoint = None if self.checkpoint is None else folders[0]
        export = Export(folders[-1], checkpoint is not None, self.dtype, _arguments.days(self.date))
        return checkpoints.copy(engine, None if self.export is None else export, checkpoint)

    def _writer(self, copy: _core.CopiedSave, extras: Extras, held: ExitStack) -> Callable[[], str]:
        def write() -> str:
            with held:
                written = [] if self.export is None else [copy.write_export(extras)]
                written += [] if self.checkpoint is None else [copy.write_checkpoint(extras)]
            return self._report(written)

        return write

    def _write_from_tables(
        self, engine: Engine, folders: list[_core.Folder], extras: Extras
    ) -> str:
        first, last = (Destination(folders[at], extras) for at in (0, -1))
        if self.export is None:
            return self._report([checkpoints.save(engine, first)])
        if self.checkpoint is None:
            return self._report([checkpoints.save_delta(engine, last)])
        written = checkpoints.save_base(engine, last, first, self.date, self.dtype)
        return self._report([written.base, written.checkpoint])
