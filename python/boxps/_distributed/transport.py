"""The process groups of a job, and the collectives that the core and the trainer run on them."""

import atexit
import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from boxps._distributed import collectives, world
from boxps._distributed.operations import Op
from boxps._distributed.ranks import ALONE, Ranks
from boxps.errors import RankError

# The core's channels are steps, calls and loads.
_CHANNELS = 3
_STEPS = 0


class GpuWords(NamedTuple):
    """int32 on this rank's GPU, as the core takes it."""

    tensor: Tensor
    address: int
    length: int
    stream: int


def connect() -> Ranks:
    """All wrappers of a process share its groups, which are apart from the user's own."""
    world.join()
    return _ranks_of(dist.group.WORLD)


@functools.cache
def _ranks_of(_: object) -> Ranks:
    return ALONE if dist.get_world_size() == 1 else Ranks(TorchTransport())


def _new_group(backend: str) -> Any:
    with world.reporting("starting a process group"):
        return dist.new_group(backend=backend, timeout=world.deadline())


class TorchTransport:
    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()
        self._groups = [_new_group("gloo") for _ in range(_CHANNELS)]
        # Where the tensors of steps must be.
        self._device = torch.device("cpu")
        self._gpus: list[str | None] | None = None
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

    def use_gpus(self, gpus: list[str | None], ordinal: int | None) -> bool:
        """Moves the steps to NCCL, if each rank has identified a GPU of its own.

        Returns whether they are on these very GPUs, which is the same on all ranks.
        """
        is_apart = all(gpus) and len(set(gpus)) == self.count
        if ordinal is not None and is_apart and self._device.type == "cpu":
            self._groups[_STEPS] = _new_group("nccl")
            self._device = torch.device("cuda", ordinal)
            self._gpus = gpus
        return self._gpus == gpus

    def allocate_on_gpu(self, words: int) -> GpuWords:
        return self._for_core(torch.empty(words, dtype=torch.int32, device=self._device))

    def all_to_all_on_gpu(
        self, what: str, words: Tensor, send_counts: list[int], recv_counts: list[int]
    ) -> GpuWords:
        with self._failing_for_good(what):
            received = collectives.all_to_all(
                f"ALL_TO_ALL {what!r}", words, send_counts, recv_counts, self._groups[_STEPS]
            )
        return self._for_core(received)

    def _for_core(self, words: Tensor) -> GpuWords:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        return GpuWords(words, words.data_ptr(), len(words), stream)

    def all_to_all(
        self,
        channel: int,
        what: str,
        words: NDArray[np.uint32],
        send_counts: list[int],
        recv_counts: list[int],
    ) -> NDArray[np.uint32]:
        device = self._device if channel == _STEPS else "cpu"
        with self._failing_for_good(what):
            values = torch.from_numpy(words.view(np.int32)).to(device)
            received = collectives.all_to_all(
                f"ALL_TO_ALL {what!r}", values, send_counts, recv_counts, self._groups[channel]
            )
            return received.cpu().numpy().view(np.uint32)

    def sum(self, what: str, values: NDArray[np.float64]) -> NDArray[np.float64]:
        own = torch.from_numpy(values)
        return self._on_steps(collectives.all_reduce_sum, "ALL_REDUCE_SUM", what, own).numpy()

    def all_reduce(self, op: Op, values: Any) -> Any:
        """The sum of every rank's tensor."""
        return self._on_steps(collectives.all_reduce_sum, "ALL_REDUCE_SUM", op.value, values)

    def broadcast(self, op: Op, values: Any) -> Any:
        """Rank 0's tensor."""
        return self._on_steps(collectives.broadcast, "BROADCAST", op.value, values)

    def _close(self, pid: int) -> None:
        """Ends the groups' threads. One that frees a tensor while Python exits would abort it."""
        # A forked child has none of those threads, and would wait for them.
        if os.getpid() != pid:
            return
        self._failure = "Python is exiting"
        _ranks_of.cache_clear()
        backends = list(map(world.backends_of, self._groups))
        while self._groups:
            # The user may have destroyed all groups already.
            with contextlib.suppress(AssertionError, ValueError):
                dist.destroy_process_group(self._groups.pop())
        backends.clear()

    def _on_steps(
        self, collective: Callable[..., Tensor], kind: str, what: str, values: Tensor
    ) -> Tensor:
        with self._failing_for_good(what):
            own = values.to(self._device)
            return collective(f"{kind} {what!r}", own, self._groups[_STEPS]).to(values.device)

    @contextlib.contextmanager
    def _failing_for_good(self, what: str) -> Iterator[None]:
        if self._failure is not None:
            raise RankError(self._failure)
        try:
            yield
        except BaseException as error:
            # Whatever is still under way would be taken for the answer to the next call.
            cause = error if isinstance(error, RankError) else f"{what} was interrupted"
            self._failure = f"{cause}; a rank has died, hangs or is cut off, so restart the job"
            if isinstance(error, RankError):
                raise RankError(self._failure) from None
            raise
