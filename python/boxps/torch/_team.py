"""Finds torch's OpenMP threads. `src/runtime/team.rs` says why pulls and pushes run on them."""

import ctypes

import torch

from boxps import _core, _open_wrappers
from boxps.wrapper import BoxWrapper

# Through torch's own extension, so that among several OpenMP runtimes this is the one it uses.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_address = _parallel and ctypes.cast(_parallel, ctypes.c_void_p).value
_team = _core.Team(_address) if _address else None


def team_for(box: BoxWrapper) -> _core.Team | None:
    """`None` leaves the work to the wrapper's own threads."""
    is_large_enough = torch.get_num_threads() >= box._native.threads
    # A forked child has the runtime without its threads.
    return _team if is_large_enough and not _open_wrappers.is_forked else None
