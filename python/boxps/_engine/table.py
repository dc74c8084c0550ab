"""A native table, and the ranks among which its keys are partitioned."""

from collections.abc import Iterable
from dataclasses import dataclass

from boxps import _core
from boxps._distributed.operations import Op
from boxps._distributed.ranks import ALONE, Ranks
from boxps._distributed.rows import ShardedRows
from boxps.errors import StateError


@dataclass
class TableHandle:
    native: _core.Table
    ranks: Ranks = ALONE

    @property
    def width(self) -> int:
        """D + E."""
        return self.native.embedx_dim + self.native.expand_embed_dim

    def rows(self) -> _core.Table | ShardedRows:
        """Pull, push and remove by key, whichever rank owns it."""
        return self.native if self.ranks.is_alone else ShardedRows(self.native, self.ranks)

    def total_len(self) -> int:
        return sum(self.ranks.all_gather(Op.TABLE_LEN, lambda: len(self.native)))

    def check_not_sharded(self, user: str) -> None:
        if not self.ranks.is_alone:
            raise StateError(
                f"{user} needs an unsharded table, and this one is sharded; save it, and use that"
            )


def sum_of_fingerprints(parts: Iterable[str]) -> str:
    """That of all the rows of several ranks or tables."""
    return f"{sum(int(part, 16) for part in parts) % 2**128:032x}"
