"""Maps a dataset's slots to the columns of one file or table."""

from dataclasses import dataclass, replace

from boxps._data.schema import Header, matches_any, normalize_name
from boxps._data.settings import ReadSettings
from boxps.errors import DataError


@dataclass(frozen=True)
class ProjectedColumn:
    """The source of one column of the core's batch: a position in the header, or a constant."""

    name: str
    position: int | None
    constant: int = 0
    is_number: bool = False
    is_hashed: bool = False


def project_columns(settings: ReadSettings, header: Header) -> list[ProjectedColumn]:
    """The columns that the core needs, in its order."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(header.names):
        positions.setdefault(normalize_name(name), []).append(position)

    def find(name: str | None, constant: int | None = None) -> ProjectedColumn:
        found = [] if name is None else positions.get(normalize_name(name), [])
        if len(found) > 1:
            message = f"{header.origin}: {len(found)} columns are named {name!r}"
            message += f"; {hint}" if (hint := header.hint(str(name))) else ""
            raise DataError(message, header.origin, slot=name)
        if not found and constant is None:
            raise header.missing_column(str(name))
        return ProjectedColumn(name or "", found[0] if found else None, constant or 0)

    projection = []
    if settings.page_view:
        # The default is the first cmatch that `set_rank_offset` ranks.
        cmatch = find(settings.cmatch, None if settings.cmatch else 222)
        projection = [
            find(settings.page_view),
            cmatch,
            find(settings.rank, None if settings.rank else 0),
        ]
    for slot in settings.slots:
        if slot.used:
            is_optional = settings.is_scoring and slot.name == settings.weight
            column = find(slot.column or slot.name, 1 if is_optional else None)
            is_number = slot.dtype == "float32"
            is_hashed = not is_number and settings.key_rule(slot) == "hashed"
            projection.append(replace(column, is_number=is_number, is_hashed=is_hashed))
    if settings.has_all_slots:
        known = {
            "",
            *(normalize_name(one.name) for one in projection),
            *(normalize_name(s.name) for s in settings.slots),
        }
        for name in header.names:
            if normalize_name(name) not in known and not matches_any(name, settings.ignore):
                raise DataError(
                    f"{header.origin}: the column {name!r} was not in the first file; to go on "
                    "without it, name it with --ignore",
                    header.origin,
                    slot=name,
                )
    return projection
