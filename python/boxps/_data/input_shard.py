"""How ranks that share an input divide it."""

from typing import NamedTuple


class InputShard(NamedTuple):
    """Which sections of a shared file are this rank's. The core counts the same way."""

    rank: int = 0
    ranks: int = 1

    def has(self, file: int, section: int) -> bool:
        return (file + section) % self.ranks == self.rank
