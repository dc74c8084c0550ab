"""Whether the ranks have one input to split among them, or one each."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Protocol

from boxps._data import schema
from boxps._data.settings import ReadSettings
from boxps._digest import digest_of_json
from boxps._distributed.ranks import Ranks
from boxps.errors import DataError

_WHAT = "the start of a load"


class Source(schema.Source, Protocol):
    def is_empty(self) -> bool: ...
    def identify(self, settings: ReadSettings) -> Sequence[tuple[str, int | None]]:
        """The name and size of each input."""


def resolve(
    ranks: Ranks, own: ReadSettings, source: Source, known: ReadSettings | None
) -> ReadSettings:
    """As `schema.resolve`. Slots that are not declared come from the first rank with any input."""
    if ranks.is_alone or own.slots:
        return schema.resolve(own, source, known)
    what = "the choice of slots"
    is_empty = ranks.gather(what, source.is_empty)
    first = is_empty.index(min(is_empty))
    fields = ranks.decide(what, lambda: schema.resolve(own, source, known).fields(), first)
    return replace(ReadSettings.from_fields(fields), threads=own.threads)


def is_shared(ranks: Ranks, source: Source, settings: ReadSettings, claim: bool | None) -> bool:
    """`claim` is what the user says of it."""
    if ranks.is_alone:
        return True
    own = ranks.together(_WHAT, lambda: [] if claim is False else source.identify(settings))
    ranks.check_same("a dataset's settings", settings.lasting() | {"shared_input": claim})
    if claim is False:
        return False
    # The whole lists travel only if they differ.
    compared = [size for _, size in own] if claim else own
    if len(set(ranks.gather(_WHAT, lambda: digest_of_json(compared)))) == 1:
        return True
    lists = ranks.gather(_WHAT, lambda: own)
    if claim:
        rank, theirs = next((n, one) for n, one in enumerate(lists) if _differ(lists[0], one))
        raise DataError(
            f"the ranks must have the same input, but {_contrast(lists[0], theirs, rank)}"
        )
    holders: dict[str, int] = {}
    for rank, theirs in enumerate(lists):
        for name, size in theirs:
            if size != 0 and holders.setdefault(name, rank) != rank:
                raise DataError(
                    f"ranks {holders[name]} and {rank} both have {name}, but their inputs are not "
                    "the same; give all ranks the same files, or none in common. If each has its "
                    "own data under the same names, call set_shared_input(False)"
                )
    return False


def _differ(first: Sequence[Any], other: Sequence[Any]) -> bool:
    return [size for _, size in first] != [size for _, size in other]


def _contrast(first: Sequence[Any], other: Sequence[Any], rank: int) -> str:
    pairs = zip_longest(first, other, fillvalue=("nothing more", -1))
    sides = next(pair for pair in pairs if pair[0][1] != pair[1][1])
    sizes = {None: " (missing)", -1: ""}
    ours, theirs = (f"{name}{sizes.get(size, f' (size {size})')}" for name, size in sides)
    return f"rank 0 has {ours} where rank {rank} has {theirs}"
