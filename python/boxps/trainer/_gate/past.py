"""What the gate remembers. A checkpoint stores it, so a resumed run decides as the unbroken one.

Time is counted in *periods*: days, or passes in a job without days.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from boxps import _arguments
from boxps._model.rates import Rate, pooled

WEEK = 7
# The most stretches that a day's passes are merged into.
STRETCHES = 12


class Stretch(NamedTuple):
    """Passes that were not doubted: where they lie among their day's records, and their clicks."""

    start: int
    end: int
    clicks: int
    records: int

    @property
    def rate(self) -> Rate:
        return Rate(self.clicks, self.records)


@dataclass
class Day:
    """A job without days has only one.

    Attributes:
        records: Those read so far, skipped ones too.
        bytes: The size of its files, and `storage` their format and compression.
        is_whole: Whether `records` counts all of the day, and was not doubted.
        is_size_settled: Whether its size has been warned of or accepted already.
        clicks: By label.
        accepted: For each figure whose change was accepted on this day, its factor.
    """

    period: int
    records: int = 0
    bytes: int = 0
    storage: str = ""
    is_whole: bool = True
    is_size_settled: bool = False
    clicks: dict[str, list[Stretch]] = field(default_factory=dict)
    accepted: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A checkpoint has them as lists.
        self.clicks = {label: [Stretch(*it) for it in own] for label, own in self.clicks.items()}

    def add_clicks(self, label: str, stretch: Stretch, forgets: bool) -> None:
        own = self.clicks.setdefault(label, [])
        own.append(stretch)
        if len(own) <= STRETCHES:
            return
        if forgets:
            del own[0]
            return
        at = min(range(len(own) - 1), key=lambda at: own[at + 1].end - own[at].start)
        one, other = own[at : at + 2]
        merged = Stretch(
            one.start, other.end, one.clicks + other.clicks, one.records + other.records
        )
        own[at : at + 2] = [merged]

    def overlapping(self, label: str, part: tuple[float, float]) -> list[tuple[Stretch, float]]:
        """The stretches within that part of the day, from 0 to 1, and the share of each that is."""
        start, end = (share * self.records for share in part)
        shares = (
            (it, (min(it.end, end) - max(it.start, start)) / (it.end - it.start))
            for it in self.clicks.get(label, [])
        )
        return [(it, share) for it, share in shares if share > 0]

    def click_rate(self, label: str, part: tuple[float, float]) -> Rate | None:
        """`None` if most of that part of the day is unknown."""
        overlaps = self.overlapping(label, part)
        known = sum((it.end - it.start) * share for it, share in overlaps)
        if not overlaps or 2 * known < (part[1] - part[0]) * self.records:
            return None
        return pooled(Rate(it.clicks * share, it.records * share) for it, share in overlaps)


@dataclass
class Past:
    """A *figure* is named by its check and its label, slot or table, as in `coverage user`.

    Attributes:
        days: The last eight that are finished, so that a week before yesterday is among them.
        extremes: For each figure, the most extreme pass of this week and that of the week before,
            each after the period in which its week began.
        sizes: The keys of each table after the latest shrink.
        passes: Those that were judged, on a table that had keys.
        has_morning: Whether one of those was the first of its day.
        doubts: For each figure that is being warned of, the first and the latest period of that.
        disturbed: The latest period in which the model has learned from a doubted pass.
        messages: The run's latest warnings.
    """

    today: Day | None = None
    days: list[Day] = field(default_factory=list)
    extremes: dict[str, list[list[float]]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    passes: int = 0
    has_morning: bool = False
    doubts: dict[str, list[int]] = field(default_factory=dict)
    disturbed: int | None = None
    messages: list[str] = field(default_factory=list)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Past":
        past = cls(**_arguments.known_fields(cls, stored))
        past.days = [Day(**_arguments.known_fields(Day, day)) for day in stored.get("days", [])]
        if today := stored.get("today"):
            past.today = Day(**_arguments.known_fields(Day, today))
        return past

    def finish_day(self) -> None:
        if self.today is not None:
            self.days = [*self.days[-WEEK:], self.today]
        self.today = None

    def lowest(self, figure: str, rank: Callable[..., float]) -> list[float] | None:
        """The values of the pass of the last week or two that `rank` puts first."""
        weeks = (week[1:] for week in self.extremes.get(figure, []))
        return min(weeks, key=lambda values: rank(*values), default=None)

    def note(self, figure: str, period: int, rank: Callable[..., float], *values: float) -> None:
        weeks = self.extremes.setdefault(figure, [])
        if not weeks or period - weeks[-1][0] >= WEEK:
            weeks[:] = [*weeks[-1:], [period, *values]]
        elif rank(*values) < rank(*weeks[-1][1:]):
            weeks[-1][1:] = values
