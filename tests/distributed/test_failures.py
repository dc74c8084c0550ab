"""An error as it reaches another rank, or a server's client."""

import errno
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import boxps
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps.serving import _wire

pytestmark = pytest.mark.cpu_only


class QueueTransport:
    """Two ranks as two threads."""

    count, sum = 2, None

    def __init__(self, rank, inboxes):
        self.rank, self._inboxes = rank, inboxes

    def all_to_all(self, channel, what, words, send_counts, recv_counts):
        parts, other = np.split(words, [send_counts[0]]), 1 - self.rank
        self._inboxes[other].put(parts[other])
        parts[other] = self._inboxes[self.rank].get(timeout=60)
        return np.concatenate(parts)


def on_two_ranks(first, second):
    """The error of each."""
    inboxes = [queue.Queue(), queue.Queue()]
    with ThreadPoolExecutor(2) as threads:
        calls = [
            threads.submit(call, Ranks(QueueTransport(rank, inboxes)))
            for rank, call in enumerate([first, second])
        ]
    return [call.exception() for call in calls]


def raised_on_another_rank(error, call="all_or_error"):
    def fail():
        raise error

    received, own = on_two_ranks(
        lambda ranks: getattr(ranks, call)(Op.STEP, int),
        lambda ranks: getattr(ranks, call)(Op.STEP, fail),
    )
    assert own is error
    assert str(received).endswith(" (on rank 1)")
    return received


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (boxps.DataError("bad", "clicks.csv", 7, "item"), boxps.DataError, "bad"),
        (boxps.MemoryLimitError("full"), boxps.MemoryLimitError, "full"),
        (MemoryError(), MemoryError, "MemoryError"),
        (FileNotFoundError("gone"), FileNotFoundError, "gone"),
        (UnicodeError("odd"), ValueError, "odd"),
    ],
)
def test_ranks_and_clients_get_the_same_error(error, kind, message):
    for found in (raised_on_another_rank(error), _wire.revive(_wire.describe(error))):
        assert (type(found), vars(found)) == (kind, vars(error))
        assert str(found).removesuffix(" (on rank 1)") == message


def test_ctrl_c_reaches_a_rank_that_has_failed_and_waits_for_the_others():
    class Interrupted(QueueTransport):
        def all_to_all(self, *_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Ranks(Interrupted(0, [])).all_or_error(Op.STEP, lambda: 1 / 0)


def test_ranks_in_different_calls_both_say_so():
    errors = on_two_ranks(
        lambda ranks: ranks.all_gather(Op.TABLE_LEN, int),
        lambda ranks: ranks.all_gather(Op.TABLE_SHRINK, int),
    )
    for error, call in zip(errors, ["table.total_len", "shrink_table"], strict=True):
        assert isinstance(error, boxps.RankError)
        assert f"out of step: this one is in {call}" in str(error)


@pytest.mark.parametrize("call", ["all_or_error", "all_gather"])
def test_an_error_of_any_other_kind_reaches_ranks_by_name(call):
    found = raised_on_another_rank(ZeroDivisionError("by zero"), call)
    assert (type(found), str(found)) == (boxps.RankError, "ZeroDivisionError: by zero (on rank 1)")


def test_a_long_message_is_cut_to_fit_in_grpc_s_headers():
    error = OSError(errno.ENAMETOOLONG, "too long", "x" * 20_000)
    assert len(json.loads(_wire.describe(error))["message"]) == 1000
