"""Finds torch's OpenMP threads. The core's `OmpTeam` says why pulls and pushes run on them."""

import ctypes

import torch

from boxps import _core
from boxps._engine.engine import Engine
from boxps._wrapper import registry

# Through torch's own extension, so that among several OpenMP runtimes this is the one it uses.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # noqa: SLF001
_address = _parallel and ctypes.cast(_parallel, ctypes.c_void_p).value
_team = _core.OmpTeam(_address) if _address else None


def team_for(engine: Engine) -> _core.OmpTeam | None:
    """`None` leaves the work to the wrapper's own threads."""
    is_large_enough = torch.get_num_threads() >= engine.native.threads
    # A forked child has the runtime without its threads.
    return _team if is_large_enough and not registry.is_forked else None
