"""What the package adds to a commit and reads from one: tensors, metadata and settings."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from boxps import _arguments, _core
from boxps._data.fs.folder import is_manifest, join_folder, open_folder
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._distributed.operations import Op
from boxps._distributed.ranks import ALONE, Ranks
from boxps._slot import DEFAULT_TABLE
from boxps.errors import CheckpointError

T = TypeVar("T")
Tensors: TypeAlias = dict[str, NDArray[Any]]

EXPORT_DTYPES = ("float32", "float16", "int8")

_READ_ATTEMPTS = 5


class Saved(NamedTuple):
    """What was saved along with the rows. Either is empty if none was given."""

    tensors: Tensors
    metadata: dict[str, Any]


class Extras(NamedTuple):
    """As the core takes them: four JSON texts, a safetensors file, features' names, a graph."""

    config: str
    schema: str
    trainer: str
    metadata: str
    tensors: bytes
    # What a reader must know to understand the texts. The core adds what the tables call for.
    requires: tuple[str, ...] = ()
    # The network that the tensors belong to, as an encoded `StoredGraph`.
    graph: bytes = b""


class Commit:
    """One save in a folder, whose manifest has been checked."""

    def __init__(self, native: _core.Commit) -> None:
        self.native = native
        self.number = native.number
        self.path = native.path
        self.manifest: dict[str, Any] = json.loads(native.manifest())
        self.notes: dict[str, Any] = self.manifest["notes"]

    @property
    def tables(self) -> dict[str, dict[str, Any]]:
        """The manifest's entry of each table: the default, and then the others by name."""
        return {DEFAULT_TABLE: self.table, **self.manifest["tables"]}

    @property
    def table(self) -> dict[str, Any]:
        """The default table's entry."""
        table: dict[str, Any] | None = self.manifest["tables"].get(DEFAULT_TABLE)
        if table is None:
            raise CheckpointError(f"{self.path}: the model has no table {DEFAULT_TABLE!r}")
        return table

    def saved(self) -> Saved:
        return Saved(self.parse_tensors(self.native.tensors()), self.notes["metadata"])

    def parse_tensors(self, data: bytes) -> Tensors:
        if not data:
            return {}
        import safetensors.numpy

        try:
            return safetensors.numpy.load(data)
        except (safetensors.SafetensorError, KeyError) as error:
            raise CheckpointError(f"{self.path}: its tensors cannot be read: {error}") from None


def layer_bytes(layer: Mapping[str, Any]) -> int:
    """The size of the files of a layer in a manifest."""
    groups = (layer["removed"], *layer["rows"].values())
    return sum(file["bytes"] for group in groups for file in group)


def for_reading(path: AnyPath | Location) -> _core.Folder:
    return open_folder(locate(path, "the folder"), False)


@contextmanager
def for_writing(path: AnyPath | Location, ranks: Ranks = ALONE) -> Iterator[_core.Folder]:
    """Keeps other writers out of a local folder meanwhile. The first rank has the lock for all."""
    with ExitStack() as stack:

        def enter() -> _core.Folder:
            place = locate(path, "the folder")
            folder = open_folder(place, True) if ranks.is_root else join_folder(place)
            return stack.enter_context(closing(folder))

        locked = ranks.all_or_error(Op.FOLDER_LOCK, lambda: enter() if ranks.is_root else None)
        yield ranks.all_or_error(Op.FOLDER_OPEN, lambda: locked or enter())


def open_commit(
    path: AnyPath | Location, number: int | None = None, ranks: Ranks = ALONE
) -> Commit:
    number = None if number is None else _arguments.integer("commit", number, 1)
    return Commit(ranks.all_or_error(Op.COMMIT_OPEN, lambda: for_reading(path).commit(number)))


def read_latest(path: AnyPath | Location, read: Callable[[Commit], T], ranks: Ranks = ALONE) -> T:
    """Starts over if a job that is running retires the commit meanwhile."""
    folder = ranks.all_or_error(Op.COMMIT_OPEN, lambda: for_reading(path))

    def read_number(number: int | None) -> T:
        return read(Commit(ranks.all_or_error(Op.COMMIT_OPEN, lambda: folder.commit(number))))

    for _ in range(_READ_ATTEMPTS - 1):
        number = max(ranks.run_on_root(Op.COMMIT_OPEN, folder.numbers), default=None)
        try:
            return read_number(number)
        except CheckpointError:
            if number is None or number in ranks.run_on_root(Op.COMMIT_OPEN, folder.numbers):
                raise
    return read_number(None)


def model_folders(folder: Location) -> Iterator[Location]:
    """The folder and those below it, as far as they have commits."""
    children = folder.children()
    if any(map(is_manifest, children)):
        yield folder
    for child in children:
        yield from model_folders(child)


def to_json(name: str, value: Any) -> str:
    def plain(item: object) -> Any:
        if not isinstance(item, np.generic):
            raise TypeError(f"it holds a {type(item).__name__}")
        return item.item()

    try:
        return json.dumps(value, allow_nan=False, default=plain)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be plain JSON: {error}") from None


def encode_metadata(metadata: Mapping[str, Any] | None) -> str:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
    _arguments.names("metadata's keys", metadata or {})
    return to_json("metadata", dict(metadata or {}))


def encode_tensors(tensors: Mapping[str, Any] | None) -> bytes:
    if not isinstance(tensors, Mapping | None):
        raise TypeError(f"tensors must be a dict, not {type(tensors).__name__}")
    if not tensors:
        return b""
    import safetensors.numpy

    arrays = {}
    for name in _arguments.names("tensors' keys", tensors):
        array = _arguments.array(tensors[name])
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise TypeError(
                f"tensor {name!r} must hold numbers, not {array.dtype}; for a torch optimizer's "
                "state, use boxps.torch.state_tensors"
            )
        if name == "__metadata__":
            raise ValueError("safetensors keeps the name '__metadata__' for itself")
        # The library writes an array's memory as it lies.
        arrays[name] = np.require(array, requirements="C")
    return safetensors.numpy.save(arrays)


def report(kind: str, folder: AnyPath | Location, written: _core.Written) -> str:
    where = f"{str(locate(folder))!r} (commit {written.number})"
    counts = f"{written.rows:,} rows, {written.removed:,} removals, {written.bytes:,} bytes"
    return f"{kind} {where}: {counts}"
