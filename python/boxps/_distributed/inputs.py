"""Whether the ranks have one input to split among them, or one each."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Protocol

from boxps import _core
from boxps._data import schema
from boxps._data.checks.first_records import Peekable
from boxps._data.digest import digest_of_json
from boxps._data.input_shard import InputShard
from boxps._data.settings import LoadMode, ReadSettings
from boxps._distributed.operations import Op
from boxps._distributed.ranks import Ranks
from boxps.errors import DataError


class Source(schema.Source, Peekable, Protocol):
    def is_empty(self) -> bool: ...
    def inputs(
        self, settings: ReadSettings, shard: InputShard, mode: LoadMode, /
    ) -> list[_core.Input]: ...
    def identify(self, settings: ReadSettings) -> Sequence[tuple[str, int | None]]:
        """The name and size of each input."""


def resolve(
    ranks: Ranks, own: ReadSettings, source: Source, known: ReadSettings | None
) -> ReadSettings:
    """As `schema.resolve`. Slots that are not declared come from the first rank with any input."""
    if ranks.is_alone or own.slots:
        return schema.resolve(own, source, known)
    is_empty = ranks.all_gather(Op.CHOOSE_SLOTS, source.is_empty)
    first = is_empty.index(min(is_empty))
    fields = ranks.run_on_root(
        Op.CHOOSE_SLOTS, lambda: schema.resolve(own, source, known).fields(), first
    )
    return replace(ReadSettings.from_fields(fields), threads=own.threads)


def is_shared(ranks: Ranks, source: Source, settings: ReadSettings, claim: bool | None) -> bool:
    """`claim` is what the user says of it."""
    if ranks.is_alone:
        return True
    own = ranks.all_or_error(
        Op.COMPARE_INPUTS, lambda: [] if claim is False else source.identify(settings)
    )
    ranks.check_same(Op.DATASET_SETTINGS, settings.stored_fields() | {"shared_input": claim})
    if claim is False:
        return False
    # The whole lists travel only if they differ.
    compared = [size for _, size in own] if claim else own
    if len(set(ranks.all_gather(Op.COMPARE_INPUTS, lambda: digest_of_json(compared)))) == 1:
        return True
    lists = ranks.all_gather(Op.COMPARE_INPUTS, lambda: own)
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
