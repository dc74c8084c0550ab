"""Gives a new run the rows of the model that it starts from, where its slots now have them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from boxps import _core
from boxps._distributed.operations import Op
from boxps._engine.engine import Engine
from boxps._engine.stored_tables import stored_tables
from boxps._model.slot_changes import Input, SlotChanges
from boxps._saving import Commit
from boxps._slot import DEFAULT_TABLE
from boxps.errors import CheckpointError
from boxps.optim import Ftrl

# For random columns that meet each other in a pair, so that their products are lost in rounding.
_FAINT = 0.01


class Route(NamedTuple):
    """One copy of a row. The core reads this and `TableRoutes` by field name."""

    table: str
    # The slot number that it gets, if not its own.
    slot: int | None = None
    # New columns start at zero, but for these.
    random_columns: tuple[int, ...] = ()
    random_range: float = 0.0


class TableRoutes(NamedTuple):
    """Where the rows of one stored table go. A row with no route is dropped."""

    name: str
    by_slot: dict[int, list[Route]]
    of_other_slots: list[Route]
    # For rows with slot 0 and no shows, as imported ones have. `None` if training makes such rows.
    of_unknown_slot: list[Route] | None
    # For embed_w and for the vectors, whether FTRL's state must be made anew from the weights.
    is_retuned: tuple[bool, bool] = (False, False)


class Retuning(NamedTuple):
    """FTRL derives a weight from its state and these settings, so others would move the weight."""

    of_vectors: bool
    old: Ftrl
    new: Ftrl


class Transferred(NamedTuple):
    """What became of the rows, on all ranks."""

    # By slot number.
    dropped: Counter[int | None]
    # Each stored table's rows of an unknown slot, and the tables that now have them. Only if those
    # are not where slot 0's have gone.
    of_unknown_slot: list[tuple[int, list[str]]]
    # Copies of such rows that gave way to another row of their key.
    superseded: int = 0
    retunings: tuple[Retuning, ...] = ()


def stored_widths(commit: Commit) -> dict[str, int]:
    return {name: entry["embedx_dim"] for name, entry in commit.tables.items()}


def transfer_rows(
    engine: Engine, commit: Commit, changes: SlotChanges, *, needs_random_columns: bool
) -> Transferred:
    """A user's own model's checkpoint loses none."""
    for old, new in changes.pairs():
        if new.width < old.width:
            raise CheckpointError(
                f"{commit.path}: the slot {old.name!r} has the width {old.width}, and cannot be "
                f"narrowed to {new.width}; keep it with --dim {old.name}={old.width}"
            )
    widths = {name: table.embedx_dim for name, table in engine.settings.items()}
    random = _random_columns(changes, engine.config.initial_range) if needs_random_columns else {}
    routes = [_routes(commit, name, changes, widths, random) for name in commit.tables]
    retunings = []
    for at, table in enumerate(routes):
        retunings += (own := _retunings(engine, commit, table))
        parts = {retuning.of_vectors for retuning in own}
        routes[at] = table._replace(is_retuned=(False in parts, True in parts))
    if widths == stored_widths(commit) and all(map(_moves_nothing, routes)) and not retunings:
        _core.load(engine.table.native, commit.native)
        return Transferred(Counter(), [])
    dropped, *others = _core.transfer(engine.table.native, commit.native, routes)
    of_ranks = engine.ranks.all_gather(Op.TABLE_LEN, lambda: [list(dropped.items()), *others])
    return _summed(of_ranks, routes)._replace(retunings=tuple(dict.fromkeys(retunings)))


def _retunings(engine: Engine, commit: Commit, table: TableRoutes) -> list[Retuning]:
    stored = stored_tables(commit)
    config = stored.tables[table.name].config if table.name in stored.tables else stored.config
    lists = [*table.by_slot.values(), table.of_other_slots, table.of_unknown_slot or []]
    entry = commit.tables[table.name]
    has_vectors = bool(entry["embedx_dim"] + entry["expand_embed_dim"])
    found = []
    for target in dict.fromkeys(route.table for routes in lists for route in routes):
        for of_vectors in (False, True)[: 1 + has_vectors]:
            old, new = (
                (it.embedx_optimizer if of_vectors else None) or it.optimizer
                for it in (config or stored.config, engine.settings[target].config)
            )
            if not (isinstance(old, Ftrl) and isinstance(new, Ftrl)):
                continue
            if replace(old, weight_bounds=new.weight_bounds) != new:
                found.append(Retuning(of_vectors, old, new))
    return found


def _summed(parts: list[Any], routes: list[TableRoutes]) -> Transferred:
    """`parts` are what the core has returned on each rank."""
    dropped, unknown, superseded = zip(*parts, strict=True)
    apart = []
    for table, count in zip(routes, map(sum, zip(*unknown, strict=True)), strict=True):
        targets = [route.table for route in table.of_unknown_slot or ()]
        of_first = {route.table for route in table.by_slot.get(0, table.of_other_slots)}
        if count and (not targets or set(targets) != of_first):
            apart.append((count, targets))
    by_slot = sum((Counter(dict(part)) for part in dropped), Counter[int | None]())
    return Transferred(by_slot, apart, sum(superseded))


def _routes(
    commit: Commit,
    table: str,
    changes: SlotChanges,
    widths: Mapping[str, int],
    random: Mapping[str, tuple[tuple[int, ...], float]],
) -> TableRoutes:
    is_ready_made = commit.notes["trainer"] is not None
    by_slot: dict[int, list[Route]] = {}
    for old in changes.old:
        heirs = changes.heirs(old) if old.is_embedded else []
        if old.number is not None and old.slot.table == table and (heirs or is_ready_made):
            # A `slot_vector` may give several slots one number.
            routes = by_slot.setdefault(old.number, [])
            for heir in heirs:
                if all(route.table != heir.slot.table for route in routes):
                    routes.append(Route(heir.slot.table, heir.number, *random.get(heir.space, ())))
    # No slot is known to have the other rows, so they stay with most of what they lay beside.
    width = stored_widths(commit)[table]
    taken = [route.table for routes in by_slot.values() for route in routes]
    fitting = [name for name in (table, *taken, DEFAULT_TABLE) if widths.get(name, -1) >= width]
    if not is_ready_made and not fitting:
        raise CheckpointError(
            f"{commit.path}: its table {table!r} has the width {width}, and cannot be narrowed to "
            f"{widths[DEFAULT_TABLE]}; keep it with --dim {width}"
        )
    # An imported row may be of any slot, so it goes wherever one does.
    everywhere = [Route(name) for name in dict.fromkeys([*fitting[:1], *taken])]
    starts_with_history = any(
        (old.number, old.slot.table, old.slot.counted) == (0, table, False) for old in changes.old
    )
    return TableRoutes(
        table,
        by_slot,
        [Route(name) for name in fitting[:1]],
        None if starts_with_history else everywhere,
    )


def _moves_nothing(routes: TableRoutes) -> bool:
    return all(
        [(route.table, route.slot) for route in of_slot] == [(routes.name, number)]
        for number, of_slot in routes.by_slot.items()
    )


def _random_columns(
    changes: SlotChanges, initial_range: float
) -> dict[str, tuple[tuple[int, ...], float]]:
    """By key space, the new columns of a factorization machine that start at random, and how far.

    A column's gradient is the sum of the other slots' values in it, so zeros would stay for ever.
    With values in only one slot, every product is still zero, and all the other slots learn.
    """
    widened: list[Input] = [new for old, new in changes.pairs() if new.width > old.width]
    readers = Counter(one.space for one in changes.new if one.is_embedded)
    alone = [one for one in widened if readers[one.space] == 1]
    spaces = list(dict.fromkeys(one.space for one in alone or widened))
    scale = initial_range if alone else initial_range * _FAINT
    return {
        space: (tuple(range(first, widened[0].width, len(spaces))), scale)
        for first, space in enumerate(spaces)
    }
