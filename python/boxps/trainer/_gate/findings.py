"""What a check is given, and what it finds."""

from collections.abc import Callable
from typing import Any, NamedTuple


class LabelCounts(NamedTuple):
    name: str
    records: int
    clicks: int
    predicted_clicks: float
    auc: float


class SlotCounts(NamedTuple):
    """Of a sample of a pass's records. `keys` counts occurrences, without an empty cell's."""

    name: str
    records: int
    filled: int
    is_constant: bool
    keys: int
    known_keys: int
    distinct_keys: int


class TableCounts(NamedTuple):
    """Its keys before a pass or a shrink, and after."""

    name: str
    before: int
    after: int


class Finding(NamedTuple):
    """One figure of one pass.

    Attributes:
        subject: The label, slot or table, if it is of one.
        problem: In words; `None` if the figure is within its limit.
        remember: Makes it part of the norm.
        can_last: Whether it becomes the norm if it goes on, without having been accepted.
    """

    check: str
    subject: str | None
    problem: str | None
    remember: Callable[[], None]
    can_last: bool = True

    @property
    def figure(self) -> str:
        return f"{self.check} {self.subject}"

    def stored(self, place: str) -> dict[str, Any]:
        """As the run's figures have it."""
        return {
            "check": self.check,
            "slot": self.subject if self.check in ("coverage", "new_keys") else None,
            "label": self.subject if self.check in ("click_rate", "calibration", "auc") else None,
            "message": f"{place}: {self.problem}",
        }
