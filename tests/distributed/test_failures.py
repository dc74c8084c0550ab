"""An error as it reaches another rank, or a server's client."""

import errno
import json
from types import SimpleNamespace

import pytest

import boxps
from boxps._distributed.ranks import Ranks
from boxps.serving import _wire

pytestmark = pytest.mark.cpu_only


def raised_on_another_rank(error):
    """Rank 1 fails, and rank 0 is then given what it sent."""

    def fail():
        raise error

    def exchange(what, parts):
        sent.append(parts[0])
        return [sent[-1], sent[0]]

    sent, ranks = [], Ranks()
    ranks.is_alone, ranks.count, ranks.native = False, 2, SimpleNamespace(exchange=exchange)
    with pytest.raises(type(error)):
        ranks.together("a call", fail)
    with pytest.raises(Exception, match=r"\(on rank 1\)$") as raised:
        ranks.together("a call", int)
    return raised.value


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


def test_an_error_of_any_other_kind_reaches_ranks_by_name():
    found = raised_on_another_rank(ZeroDivisionError("by zero"))
    assert (type(found), str(found)) == (boxps.RankError, "ZeroDivisionError: by zero (on rank 1)")


def test_a_long_message_is_cut_to_fit_in_grpc_s_headers():
    error = OSError(errno.ENAMETOOLONG, "too long", "x" * 20_000)
    assert len(json.loads(_wire.describe(error))["message"]) == 1000
