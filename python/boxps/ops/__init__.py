"""Operators on torch tensors, within a rank and between ranks. `apply` runs one."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        f"boxps.ops needs PyTorch, from `pip install 'boxps[torch]'`: {_error}", name=_error.name
    ) from None

from boxps.ops._base import BackwardGraph, apply
from boxps.ops._collective import CollectiveComm
from boxps.ops._modes import CollectiveCommMode
from boxps.ops._packing import ParamPackConcat, ParamPackSplit
from boxps.ops._remote import RemoteRecv, RemoteSend
from boxps.ops._small import CondTake, GetVarShape, NMSKeep, OprAttr

__all__ = [
    "BackwardGraph",
    "CollectiveComm",
    "CollectiveCommMode",
    "CondTake",
    "GetVarShape",
    "NMSKeep",
    "OprAttr",
    "ParamPackConcat",
    "ParamPackSplit",
    "RemoteRecv",
    "RemoteSend",
    "apply",
]
