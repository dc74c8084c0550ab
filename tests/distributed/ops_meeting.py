"""Two ranks that meet at an address, without torchrun's variables, and then lose each other."""

import os
import sys
from pathlib import Path

import pytest
import torch

from boxps import RankError
from boxps._distributed.world import _leave
from boxps.ops import CollectiveComm, RemoteRecv, RemoteSend, apply
from launch import LOOPBACK, free_port

RANK = int(os.environ["RANK"])
for name in "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME":
    del os.environ[name]


def meet(port):
    op = CollectiveComm("ALL_GATHER", addr=LOOPBACK, port=port, rank=RANK, nr_devices=2)
    assert apply(op, torch.tensor([RANK]))[0].tolist() == [0, 1]


def agree_on_a_port():
    return int(apply(CollectiveComm("BROADCAST", is_root=RANK == 0), torch.tensor(free_port()))[0])


def listening_addresses():
    """Those of this process, as the kernel writes them."""
    own = {str(fd.readlink()) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
    tables = [table.read_text() for table in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


meet(int(sys.argv[1]))
assert listening_addresses() == {"0100007F"}
second, third = agree_on_a_port(), agree_on_a_port()
_leave(os.getpid())

# Both ranks live, but each waits for something that the other never does.
os.environ["BOXPS_RANK_TIMEOUT"] = "2"
meet(second)
silences = CollectiveComm("ALL_REDUCE_SUM", "never"), RemoteRecv("never", rank_from=0)
with pytest.raises(RankError, match=r"^(ALL_REDUCE_SUM|RemoteRecv) 'never'.* failed: [^\n]+$"):
    apply(silences[RANK], torch.ones(1))
_leave(os.getpid())

os.environ["BOXPS_RANK_TIMEOUT"] = "600"
meet(third)
if RANK == 1:
    # More than a socket holds, so that leaving at once would cut it short.
    apply(RemoteSend("farewell", rank_to=0), torch.arange(4_000_000))
    _leave(os.getpid())
else:
    assert apply(RemoteRecv("farewell", rank_from=1))[0].equal(torch.arange(4_000_000))
    with pytest.raises(RankError, match=r"^ALL_TO_ALL 'rows' failed: [^\n]+$"):
        apply(CollectiveComm("ALL_TO_ALL", "rows"), torch.ones(2))
    with pytest.raises(RankError, match=r"^RemoteRecv 'more' from rank 1 failed"):
        apply(RemoteRecv("more", rank_from=1))
print("done")
