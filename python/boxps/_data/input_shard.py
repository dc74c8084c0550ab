"""How ranks that share an input divide it."""

from typing import NamedTuple


class InputShard(NamedTuple):
    """This rank's part of a shared input. Sections go round-robin, as in `src/input/sharding`."""

    rank: int = 0
    ranks: int = 1

    def has(self, file: int, section: int) -> bool:
        return (file + section) % self.ranks == self.rank
