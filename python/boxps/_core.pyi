"""The Rust extension. Private: it takes only exact types, which the package provides."""

from collections.abc import Callable, Sequence
from typing import Any, Final, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from boxps._data.settings import Bookmark as Start
from boxps._data.settings import ReadSettings
from boxps._data.sources.files import CsvOpener
from boxps._data.sources.tables import NextBatch
from boxps._dataset.records_hook import RecordsHook, SlotData
from boxps._distributed.operations import Op
from boxps._distributed.rows import Update
from boxps._engine.arrow import ImportedRows
from boxps._engine.checkpoints import Destination
from boxps._engine.pulls import DeviceArray, Gradient, Pull
from boxps._model.row_transfer import TableRoutes
from boxps._table import PaddleFormat
from boxps._table_spec import TableSettings
from boxps.config import Config
from boxps.optim import Optimizer
from boxps.trainer._loop.dumps import Field

__all__ = [
    "IS_DEBUG_BUILD",
    "MAX_VALUES",
    "VERSION",
    "Batch",
    "Blame",
    "Bookmark",
    "BoxWrapper",
    "Commit",
    "Dataset",
    "DenseParameters",
    "Driver",
    "Dump",
    "Folder",
    "Gpu",
    "Imported",
    "Input",
    "Location",
    "Metric",
    "Model",
    "ModelState",
    "OmpTeam",
    "Ranks",
    "Reader",
    "Reservoirs",
    "Sample",
    "Scored",
    "ServingTable",
    "SlotUsage",
    "Snapshot",
    "SnapshotColumn",
    "Sweep",
    "Table",
    "TrailingGarbage",
    "UsedSlot",
    "VerifiedFile",
    "Written",
    "WrittenBase",
    "call_hook",
    "check_config",
    "check_optimizer",
    "count_unshown",
    "default_threads",
    "export_paddle",
    "file_digest",
    "get_hook",
    "hash_texts",
    "import_columns",
    "import_paddle",
    "load",
    "owners",
    "probe_cuda",
    "ptx_hash",
    "register_hook",
    "save",
    "save_base",
    "save_delta",
    "slots_in",
    "stop_background_hooks",
    "transfer",
    "unregister_hook",
    "used_slots",
    "widen_export",
]

_Floats: TypeAlias = NDArray[np.float32]
_Hook: TypeAlias = Callable[..., Any]

VERSION: str
MAX_VALUES: int
IS_DEBUG_BUILD: bool

def check_config(config: Config) -> None: ...
def check_optimizer(settings: Optimizer) -> None: ...
def default_threads(threads: int | None) -> int: ...
def hash_texts(
    key_space: str, offsets: NDArray[np.int64], data: NDArray[np.uint8]
) -> NDArray[np.uint64]: ...
def owners(keys: NDArray[np.uint64], tasks: int) -> NDArray[np.uint32]: ...
def used_slots(settings: ReadSettings) -> list[UsedSlot]: ...
def slots_in(name: str, text: bytes, most: int) -> dict[str, int]: ...
def register_hook(id: int | str, function: _Hook) -> _Hook | None: ...
def unregister_hook(id: int | str) -> _Hook: ...
def get_hook(id: int | str) -> _Hook: ...
def call_hook(id: int | str, arguments: tuple[Any, ...], outputs: int) -> tuple[Any, ...]: ...
def probe_cuda() -> Driver: ...
def ptx_hash() -> str: ...
def stop_background_hooks() -> None: ...
def file_digest(name: str) -> str: ...
def save(table: Table, to: Destination, keep: int, is_full: bool) -> Written: ...
def load(table: Table, commit: Commit) -> None: ...
def transfer(table: Table, commit: Commit, routes: list[TableRoutes]) -> dict[int, int]: ...
def count_unshown(table: Table) -> Imported: ...
def save_base(
    table: Table,
    base: Destination,
    checkpoint: Destination,
    date: int | None,
    dtype: str,
    keep: int,
) -> WrittenBase: ...
def save_delta(table: Table, to: Destination, dtype: str, lineage: int | None) -> Written: ...
def import_columns(table: Table, rows: ImportedRows) -> Imported: ...
def import_paddle(
    table: Table, model: str, format: PaddleFormat, skip_bad_lines: bool
) -> Imported: ...
def widen_export(folder: Folder) -> list[tuple[str, Table]]: ...
def export_paddle(table: Table, model: str, format: PaddleFormat, shards: int) -> int: ...

@final
class Ranks:
    def __new__(cls, rank: int, count: int, all_to_all: _Hook, sum: _Hook) -> Self: ...
    def exchange(self, op: Op, parts: list[bytes]) -> list[bytes]: ...
    def finish(self, op: Op, failure: str | None) -> None: ...

@final
class Folder:
    def __new__(cls, path: str, for_writing: bool) -> Self: ...
    @staticmethod
    def remote(name: str, operate: Callable[[str, str, str], Any], for_writing: bool) -> Folder: ...
    def close(self) -> None: ...
    def is_exclusive(self) -> bool: ...
    def numbers(self) -> list[int]: ...
    def commit(self, number: int | None) -> Commit: ...

@final
class Commit:
    @property
    def number(self) -> int: ...
    @property
    def path(self) -> str: ...
    def manifest(self) -> str: ...
    def tensors(self) -> bytes: ...
    def verify(self, known: list[str]) -> list[VerifiedFile]: ...

@final
class ServingTable:
    def __new__(cls, folder: Folder, threads: int | None, task: int, tasks: int) -> Self: ...
    def version(self) -> str: ...
    def widths(self) -> list[tuple[str, int]]: ...
    def key_counts(self) -> list[int]: ...
    def pull(self, table: int, keys: NDArray[np.uint64], out: NDArray[np.float32]) -> None: ...
    def apply(self, folder: Folder) -> bool: ...
    def commit(self) -> Commit: ...
    def tensors(self) -> bytes: ...

@final
class Table:
    @property
    def embedx_dim(self) -> int: ...
    @property
    def expand_embed_dim(self) -> int: ...
    def __len__(self) -> int: ...
    def pull(self, keys: NDArray[np.uint64], out: NDArray[np.float32]) -> None: ...
    def accepts(self, update: Update) -> bool: ...
    def push(self, update: Update) -> None: ...
    def remove(self, keys: NDArray[np.uint64]) -> int: ...
    def fingerprint(self) -> str: ...
    def snapshot(self, only: int | None) -> Snapshot: ...
    def usage_by_slot(self) -> dict[int, SlotUsage]: ...
    def bring_into_memory(self, keys: NDArray[np.uint64]) -> None: ...
    def set_learning_rates(self, rates: list[float]) -> None: ...
    def stats(self) -> dict[str, int]: ...

@final
class Batch:
    def __len__(self) -> int: ...
    @property
    def is_of_page_views(self) -> bool: ...
    def step_len(self) -> int: ...
    def leading_positions(self, rank: int, most: int) -> list[int]: ...
    def locate(self, record: int) -> Location | None: ...
    def blame(self, record: int | None) -> None: ...
    def take_blame(self) -> Blame | None: ...
    def largest_weights(self) -> list[float]: ...
    def without(self, wrapper: BoxWrapper, record: int | None) -> Batch: ...
    def dense_width(self, name: str) -> int: ...
    def names(self) -> list[str]: ...
    def embedded_names(self, table: int) -> list[str]: ...
    def table_of(self, slots: list[str] | None) -> int: ...
    def has_weights(self, slots: list[str]) -> bool: ...
    def has_slot(self, name: str) -> bool: ...
    def slot_data(self, name: str) -> SlotData: ...
    def lengths(self, slots: list[str] | None) -> NDArray[np.int64]: ...
    def rank_offset(self, cmatches: Sequence[int], max_rank: int) -> NDArray[np.int32] | None: ...

@final
class Sweep:
    def __iter__(self) -> Self: ...
    def __next__(self) -> Batch: ...

@final
class OmpTeam:
    def __new__(cls, gomp_parallel: int) -> Self: ...

@final
class BoxWrapper:
    def __new__(
        cls,
        specs: list[tuple[str, TableSettings]],
        device: str,
        threads: int | None,
        ranks: Ranks | None,
    ) -> Self: ...
    def table(self, name: str) -> Table: ...
    def shrink(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def ordinal(self) -> int | None: ...
    @property
    def simd(self) -> str: ...
    @property
    def date(self) -> int | None: ...
    @property
    def is_usable(self) -> bool: ...
    @property
    def is_testing(self) -> bool: ...
    def check_usable(self) -> None: ...
    def set_test_mode(self, is_test: bool) -> None: ...
    def finalize(self) -> None: ...
    def pull(self, what: Pull, out: _Floats | None, team: OmpTeam | None) -> _Floats: ...
    def pull_on_device(self, what: Pull, out: DeviceArray) -> None: ...
    def push(
        self,
        gradients: Sequence[Gradient],
        count: bool | None,
        loss_scale: float,
        team: OmpTeam | None,
    ) -> bool: ...

@final
class Input:
    @staticmethod
    def text(name: str, open: Callable[[], Callable[[int], bytes]] | None) -> Input: ...
    @staticmethod
    def batches(name: str, next: Callable[[], NextBatch | None]) -> Input: ...
    def peek(self, count: int, settings: ReadSettings) -> bytes: ...

@final
class Reader:
    def __new__(
        cls,
        inputs: list[Input],
        settings: ReadSettings,
        csv: CsvOpener,
        hook: RecordsHook | None,
        start: Start | None,
        ranks: Ranks | None,
        is_shared: bool,
    ) -> Self: ...

@final
class Reservoirs:
    def __new__(cls, count: int, capacity: int, seed: int) -> Self: ...

@final
class Dataset:
    def __new__(cls) -> Self: ...
    def preload(self, wrapper: BoxWrapper, reader: Reader, limit: int | None) -> None: ...
    def wait(self) -> None: ...
    def begin_pass(self, date: int | None) -> None: ...
    def end_pass(self, need_save_delta: bool) -> None: ...
    def has_open_pass(self) -> bool: ...
    def arrange(self, merge_by_sid: bool | None, shuffle: bool, seed: int | None) -> None: ...
    def scatter(self) -> None: ...
    def records(self) -> int: ...
    def page_views(self) -> int | None: ...
    def replace_slots(
        self, slots: list[str], reservoirs: Reservoirs | None, capacity: int | None, seed: int
    ) -> None: ...
    def release(self) -> None: ...
    def sweep(self, records: int, page_views: int | None, looks_ahead: bool) -> Sweep: ...
    def nearly_unique_slots(self) -> list[str]: ...
    def bookmark(self) -> Bookmark: ...
    def trailing_garbage(self) -> list[TrailingGarbage]: ...
    def report(self) -> dict[str, Any]: ...

@final
class Sample: ...

@final
class Metric:
    def __new__(
        cls, buckets: int | None, group: str | None, ignore_rank: bool, mask_must_be_one: bool
    ) -> Self: ...
    def sample(
        self,
        predictions: list[_Floats],
        labels: _Floats,
        cmatch_ranks: NDArray[np.uint64] | None,
        masks: _Floats | None,
        users: NDArray[np.uint64] | None,
    ) -> Sample: ...
    def add(self, sample: Sample) -> None: ...
    def state(self) -> NDArray[np.uint64]: ...
    def merge(self, state: NDArray[np.uint64]) -> None: ...
    def figures(self, reset: bool) -> dict[str, float]: ...

@final
class Model:
    def __new__(cls, label: str) -> Self: ...
    def step(
        self, wrapper: BoxWrapper, batch: Batch, update_dense: bool, update_sparse: bool
    ) -> Scored | None: ...
    def check_batch(self, batch: Batch, learn: bool) -> None: ...
    def check_pass(self, batch: Batch, learn: bool) -> None: ...
    def state(self) -> ModelState: ...
    def restore(
        self, scalars: list[float], features: list[float], means: list[float], missed: list[float]
    ) -> None: ...
    def dense_parameters(self) -> DenseParameters: ...

@final
class Dump:
    def __new__(cls, path: str, interval: int | None, seed: int | None) -> Self: ...
    def write_fields(
        self,
        wrapper: BoxWrapper,
        batch: Batch,
        fields: list[Field],
    ) -> None: ...
    def write_parameter(
        self, wrapper: BoxWrapper, batch: int, name: str, array: NDArray[Any]
    ) -> None: ...

@final
class Driver:
    version: Final[str]
    gpus: Final[list[Gpu]]

@final
class Gpu:
    name: Final[str]
    major: Final[int]
    minor: Final[int]
    bytes: Final[int]

@final
class Location:
    file: Final[str]
    line: Final[int | None]
    is_row: Final[bool]

@final
class Blame:
    record: Final[int | None]
    slot: Final[str | None]

@final
class Bookmark:
    files: Final[int]
    records: Final[int]
    digest: Final[int]

@final
class TrailingGarbage:
    file: Final[str]
    size: Final[int]

@final
class Scored:
    predictions: Final[_Floats]
    labels: Final[_Floats]
    loss: Final[float]

@final
class ModelState:
    scalars: Final[list[float]]
    features: Final[list[float]]
    means: Final[list[float]]
    missed: Final[list[float]]

@final
class DenseParameters:
    bias: Final[float]
    weights: Final[list[float]]

@final
class Written:
    number: Final[int]
    rows: Final[int]
    removed: Final[int]
    bytes: Final[int]

@final
class WrittenBase:
    base: Final[Written]
    checkpoint: Final[Written]

@final
class Imported:
    rows: Final[int]
    skipped_lines: Final[int]
    unservable: Final[int]
    evictable: Final[int]
    shows_to_last: Final[float]

@final
class Snapshot:
    records: Final[_Floats]
    order: Final[NDArray[np.uint64]]
    columns: Final[list[SnapshotColumn]]

@final
class SnapshotColumn:
    name: Final[str]
    dtype: Final[str]
    width: Final[int]

@final
class SlotUsage:
    keys: Final[int]
    vectors: Final[int]
    bytes: Final[int]

@final
class VerifiedFile:
    name: Final[str]
    fault: Final[str | None]

@final
class UsedSlot:
    name: Final[str]
    dtype: Final[str]
    dense: Final[int | None]
    is_embedded: Final[bool]
    table: Final[str]
