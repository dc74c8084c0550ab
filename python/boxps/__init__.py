"""Train click-through-rate models on billions of sparse 64-bit ids."""

import importlib as _importlib
import warnings as _warnings
from types import ModuleType as _ModuleType

from boxps import _core, _moved, hooks, metrics, optim  # noqa: F401
from boxps._batch import Batch, Ragged
from boxps._data.feed_description import read_feed_description
from boxps._data.keys import hash_keys
from boxps._saving import Saved
from boxps._slot import Slot
from boxps._table import Table
from boxps._table_spec import TableSpec
from boxps.config import Config
from boxps.dataset import BoxPS, BoxPSDataset, DatasetFactory, LoadReport
from boxps.errors import (
    BoxPSError,
    CheckpointError,
    DataError,
    DataWarning,
    DeviceError,
    GateError,
    MemoryLimitError,
    RankError,
    StateError,
)
from boxps.serving import Client, Server, ServerDef, ServingTable
from boxps.trainer import infer_from_dataset, slot_importance, train_from_dataset
from boxps.wrapper import BoxWrapper

__version__: str = _core.VERSION

__all__ = [
    "Batch",
    "BoxPS",
    "BoxPSDataset",
    "BoxPSError",
    "BoxWrapper",
    "CheckpointError",
    "Client",
    "Config",
    "DataError",
    "DataWarning",
    "DatasetFactory",
    "DeviceError",
    "GateError",
    "LoadReport",
    "MemoryLimitError",
    "Ragged",
    "RankError",
    "Saved",
    "Server",
    "ServerDef",
    "ServingTable",
    "Slot",
    "StateError",
    "Table",
    "TableSpec",
    "hash_keys",
    "hooks",
    "infer_from_dataset",
    "metrics",
    "optim",
    "read_feed_description",
    "slot_importance",
    "train_from_dataset",
]


def __getattr__(name: str) -> _ModuleType:
    """These import torch, so they wait until they are used."""
    if name not in ("nn", "ops", "torch"):
        raise AttributeError(f"module 'boxps' has no attribute {name!r}")
    return _importlib.import_module(f"boxps.{name}")


if _core.IS_DEBUG_BUILD:
    _warnings.warn("boxps was built without --release and will be slow", RuntimeWarning, 2)
