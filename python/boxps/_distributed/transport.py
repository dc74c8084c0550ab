"""The process groups of a job, and the operators that the core and the trainer run on them."""

import atexit
import contextlib
import functools
import os
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from boxps import ops
from boxps._distributed.ranks import ALONE, Ranks
from boxps.errors import RankError
from boxps.ops import CollectiveCommMode as Mode
from boxps.ops import _world

# The core's channels are steps, calls and loads.
_STEPS, _CHANNELS = 0, 3


def connect() -> Ranks:
    """All wrappers of a process share its groups, which are apart from the user's own."""
    _world.join()
    return _ranks_of(dist.group.WORLD)


@functools.cache
def _ranks_of(_: object) -> Ranks:
    return ALONE if dist.get_world_size() == 1 else Ranks(Transport())


def _new_group(backend: str) -> Any:
    with _world.reporting("starting a process group"):
        return dist.new_group(backend=backend, timeout=_world.deadline())


class Transport:
    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._groups = [_new_group("gloo") for _ in range(_CHANNELS)]
        # Where the tensors of steps must be.
        self._device = torch.device("cpu")
        self._failure: str | None = None
        atexit.register(self._close, os.getpid())

    @staticmethod
    def identify_gpu(ordinal: int | None) -> str | None:
        """`None` unless NCCL could use it."""
        if ordinal is None or not dist.is_nccl_available() or ordinal >= torch.cuda.device_count():
            return None
        if uuid := getattr(torch.cuda.get_device_properties(ordinal), "uuid", None):
            return str(uuid)
        # Torch 2.4 does not tell it.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return (
            f"{socket.gethostname()} {visible.split(',')[ordinal].strip() if visible else ordinal}"
        )

    def use_gpus(self, gpus: list[str | None], ordinal: int | None) -> None:
        """Moves the steps to NCCL, if each rank has identified a GPU of its own."""
        is_apart = all(gpus) and len(set(gpus)) == self.count
        if ordinal is not None and is_apart and self._device.type == "cpu":
            self._groups[_STEPS], self._device = _new_group("nccl"), torch.device("cuda", ordinal)

    def all_to_all(
        self,
        channel: int,
        what: str,
        words: NDArray[np.uint32],
        sent: Sequence[int],
        expected: Sequence[int],
    ) -> NDArray[np.uint32]:
        op = ops.CollectiveComm(Mode.ALL_TO_ALL, what, send_sizes=sent, receive_sizes=expected)
        return self._run(op, torch.from_numpy(words.view(np.int32)), channel).numpy().view("u4")

    def sum(self, what: str, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return self.all_reduce(what, torch.from_numpy(values)).numpy()

    def all_reduce(self, what: str, values: Tensor) -> Tensor:
        return self._run(ops.CollectiveComm(Mode.ALL_REDUCE_SUM, what), values)

    def broadcast(self, what: str, values: Tensor) -> Tensor:
        return self._run(ops.CollectiveComm(Mode.BROADCAST, what, is_root=self.rank == 0), values)

    def _close(self, pid: int) -> None:
        """Ends the groups' threads. One that frees a tensor while Python exits would abort it."""
        # A forked child has none of those threads, and would wait for them.
        if os.getpid() != pid:
            return
        self._failure = "Python is exiting"
        _ranks_of.cache_clear()
        backends = list(map(_world.backends_of, self._groups))
        while self._groups:
            # The user may have destroyed all groups already.
            with contextlib.suppress(AssertionError, ValueError):
                dist.destroy_process_group(self._groups.pop())
        backends.clear()

    def _run(self, op: ops.CollectiveComm, tensor: Tensor, channel: int = _STEPS) -> Tensor:
        if self._failure is not None:
            raise RankError(self._failure)
        op.group, device = self._groups[channel], self._device if channel == _STEPS else "cpu"
        try:
            return ops.apply(op, tensor.to(device))[0].to(tensor.device)
        except BaseException as error:
            # Whatever is still under way would be taken for the answer to the next call.
            cause = error if isinstance(error, RankError) else f"{op.key} was interrupted"
            self._failure = f"{cause}; a rank has died, hangs or is cut off, so restart the job"
            if isinstance(error, RankError):
                raise RankError(self._failure) from None
            raise
