"""Whether this process is one rank of several, and its share of the machine."""

import os
import sys
from typing import Any

from boxps import _arguments, _core
from boxps._distributed.operations import Op
from boxps._distributed.ranks import ALONE, Ranks
from boxps._slot import DEFAULT_TABLE
from boxps._stored_config import to_stored
from boxps._table_spec import TableSettings
from boxps.errors import RankError


def find_ranks(sharded: bool | None) -> Ranks:
    if not (_is_one_of_several() if sharded is None else _arguments.flag("sharded", sharded)):
        return ALONE
    from boxps._distributed.transport import connect

    return connect()


def should_report(error: Exception) -> bool:
    """A mistake reaches all ranks, and one message on a machine is enough."""
    world = sys.modules.get("boxps._distributed.world")
    # Past a cut link, the ranks' store would not answer.
    return world is None or isinstance(error, RankError) or bool(world.is_first_to("failure"))


def open_partition(
    ranks: Ranks, tables: dict[str, TableSettings], device: str, threads: int | None
) -> _core.BoxWrapper:
    """This rank's part of a wrapper, which on one rank is all of it."""
    if ranks.is_alone:
        return _core.BoxWrapper(list(tables.items()), device, threads, None)
    opened: list[_core.BoxWrapper] = []

    def open_own() -> str | None:
        own = _gpu_of_rank(ranks) if device == "cuda" else device
        cores = threads or _threads_of_rank()
        opened.append(_core.BoxWrapper(list(tables.items()), own, cores, ranks.native))
        return ranks.transport.identify_gpu(opened[0].ordinal)

    ranks.check_same(Op.WRAPPER_SETTINGS, _described(tables))
    transport = ranks.transport
    if transport.use_gpus(ranks.all_gather(Op.WRAPPER_OPEN, open_own), opened[0].ordinal):
        opened[0].exchange_on_gpus(transport.allocate_on_gpu, transport.all_to_all_on_gpu)
    return opened[0]


def _described(tables: dict[str, TableSettings]) -> dict[str, Any]:
    described: dict[str, Any] = {"the list of tables": list(tables)}
    for name, (*dims, config) in tables.items():
        of_table = "" if name == DEFAULT_TABLE else f" of table {name!r}"
        settings = {"the width": tuple(dims), **to_stored(config)}
        described |= {setting + of_table: value for setting, value in settings.items()}
    return described


def _threads_of_rank() -> int:
    return max(_core.default_threads(None) // max(_variable("LOCAL_WORLD_SIZE", 1), 1), 1)


def _gpu_of_rank(ranks: Ranks) -> str:
    """Ranks share GPUs if there are too few."""
    gpus = _core.probe_cuda().gpus
    return f"cuda:{_variable('LOCAL_RANK', ranks.rank) % max(len(gpus), 1)}"


def _is_one_of_several() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return bool(dist.get_world_size() > 1)
    return "RANK" in os.environ and _variable("WORLD_SIZE", 1) > 1


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)
