"""Finds a dataset's slots among the columns of one file or table."""

from dataclasses import dataclass

from boxps._data.schema import Header, fold, is_among
from boxps._data.settings import ReadSettings
from boxps.errors import DataError


@dataclass(frozen=True)
class Pick:
    """What one column of the core's batch is made of: a position in the header, or a constant."""

    name: str
    position: int | None
    constant: int = 0


def pick_columns(settings: ReadSettings, header: Header) -> list[Pick]:
    """The columns that the core needs, in its order."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(header.names):
        positions.setdefault(fold(name), []).append(position)

    def pick(name: str | None, constant: int | None = None) -> Pick:
        found = [] if name is None else positions.get(fold(name), [])
        if len(found) > 1:
            message = f"{header.origin}: {len(found)} columns are named {name!r}"
            raise DataError(message, header.origin, slot=name)
        if not found and constant is None:
            raise header.lacks(str(name))
        return Pick(name or "", found[0] if found else None, constant or 0)

    picks = []
    if settings.page_view:
        # The default is the first cmatch that `set_rank_offset` ranks.
        cmatch = pick(settings.cmatch, None if settings.cmatch else 222)
        picks = [
            pick(settings.page_view),
            cmatch,
            pick(settings.rank, None if settings.rank else 0),
        ]
    for slot in settings.slots:
        if slot.used:
            is_idle = settings.is_scoring and slot.name == settings.weight
            picks.append(pick(slot.column or slot.name, 1 if is_idle else None))
    if settings.has_all_slots:
        known = {"", *(fold(one.name) for one in picks), *(fold(s.name) for s in settings.slots)}
        for name in header.names:
            if fold(name) not in known and not is_among(name, settings.ignore):
                raise DataError(
                    f"{header.origin}: the column {name!r} was not in the first file; to go on "
                    "without it, name it with --ignore",
                    header.origin,
                    slot=name,
                )
    return picks
