"""`BestModel`: keeps a model in a temporary folder, so that training can go back to it."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from boxps import _arguments, _core, _saving
from boxps._dataset.cache import scratch_folder
from boxps._distributed.operations import Op
from boxps._engine import checkpoints
from boxps._engine.checkpoints import Destination
from boxps._model.instance import ModelInstance
from boxps._saving import Commit


class BestModel:
    """All ranks make its calls. The rows go to disk, since they may be larger than RAM."""

    def __init__(self, model: ModelInstance) -> None:
        self._model = model
        self._stack = ExitStack()
        self._folder: _core.Folder | None = None
        self._commit = 0
        # Not in the commit, for which a network would have to export its graph.
        self._tensors: dict[str, Any] = {}
        self._notes: dict[str, Any] = {}

    def keep(self) -> None:
        model, engine = self._model, self._model.engine
        engine.saving.wait()
        self._folder = self._folder or self._open()
        extras = checkpoints.extras_for(engine, None, None)
        self._commit = _core.save(engine.table.native, Destination(self._folder, extras), 1).number
        self._tensors = {
            name: np.array(_arguments.array(tensor)) for name, tensor in model.tensors().items()
        }
        self._notes = model.training_notes()

    def go_back(self) -> None:
        assert self._folder is not None
        model, folder = self._model, self._folder
        commit = model.engine.ranks.all_or_error(
            Op.COMMIT_OPEN, lambda: folder.commit(self._commit)
        )
        checkpoints.load(model.engine, Commit(commit))
        model.go_back(self._notes, self._tensors)

    def close(self) -> None:
        self._stack.close()

    def _open(self) -> _core.Folder:
        engine = self._model.engine

        def make() -> str:
            folder = tempfile.TemporaryDirectory(prefix="boxps-best-", dir=scratch_folder(engine))
            return self._stack.enter_context(folder)

        path = engine.ranks.run_on_root(Op.FOLDER_OPEN, make)
        if not all(engine.ranks.all_gather(Op.FOLDER_CHECK, Path(path).is_dir)):
            raise ValueError(
                "early stopping keeps the best model in a folder that all ranks must see; name one "
                "with --out, or in TMPDIR"
            )
        return self._stack.enter_context(_saving.for_writing(path, engine.ranks))
