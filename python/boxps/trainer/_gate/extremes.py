"""The checks that compare a figure with the most extreme pass of the last week or two."""

import math
from typing import NamedTuple

from boxps._model import rates
from boxps._model.rates import Rate, percent
from boxps._slot import DEFAULT_TABLE
from boxps.trainer._gate.findings import Finding, LabelCounts, SlotCounts, TableCounts
from boxps.trainer._gate.past import Past

# A slot with fewer distinct keys in a sample may be a month or an hour.
_MANY_KEYS = 30
# Below this share, the known keys of a slot may be those of one heavy user.
_SOME_KNOWN = 0.05
_NEARLY_ALL = 0.9
# A table's change is no fault unless it is so many keys, and this share of them.
_MANY_ROWS = 1000
_LARGE_GROWTH = 0.05
_LARGE_LOSS = 0.25


def _low_first(count: float, among: float) -> float:
    return Rate(count, among).upper_bound()


def _high_first(count: float, among: float) -> float:
    return -Rate(count, among).lower_bound()


def _low_auc_first(auc: float, error: float) -> float:
    return auc + 3 * error


def _largest_first(keys: float) -> float:
    return -keys


class Extremes(NamedTuple):
    """Each check takes its limit, which is infinite while the figure is only to be remembered."""

    past: Past
    period: int

    def coverage(self, slot: SlotCounts, limit: float) -> Finding:
        figure = f"coverage {slot.name}"
        rate = Rate(slot.filled, slot.records)
        usual = self.past.lowest(figure, _low_first)
        problem = None
        if excess := usual and rates.below(rate, Rate(*usual), limit):
            problem = (
                f"the slot {slot.name!r} has a value in "
                f"{percent(rate.value)} of the records, and usually in {percent(excess.usual)}; "
                f"the limit is {percent(excess.limit)}"
            )
        # A dense column that is the same all through a pass, such as the weekday, may well be 0.
        filled = 0 if slot.is_constant and not slot.keys else slot.filled

        def remember() -> None:
            self.past.note(figure, self.period, _low_first, filled, slot.records)

        return Finding("coverage", slot.name, problem, remember)

    def new_keys(self, slot: SlotCounts, limit: float) -> Finding:
        past, figure, variety = self.past, f"new_keys {slot.name}", f"variety {slot.name}"
        rate = Rate(slot.known_keys, slot.keys)
        usual = past.lowest(figure, _low_first)
        problem = None
        if excess := usual and rates.below(rate, Rate(*usual), limit):
            (distinct,) = past.lowest(variety, float) or [0]
            if distinct >= _MANY_KEYS:
                is_fault = excess.usual >= _SOME_KNOWN
            else:
                is_fault = distinct > 1 and excess.usual >= _NEARLY_ALL and not slot.known_keys
            if is_fault:
                problem = (
                    f"{percent(1 - rate.value)} of the keys in the slot {slot.name!r} are new to "
                    f"the table, and usually {percent(1 - excess.usual)}; the limit is "
                    f"{percent(1 - excess.limit)}"
                )

        def remember() -> None:
            past.note(figure, self.period, _low_first, *rate)
            # A short pass has few keys of any slot.
            if slot.keys >= 2 * _MANY_KEYS:
                past.note(variety, self.period, float, slot.distinct_keys)

        return Finding("new_keys", slot.name, problem, remember)

    def calibration(self, label: LabelCounts, limit: float) -> Finding:
        """With weights or sampled negatives the usual ratio is not 1, but 1 is never a fault."""
        rate = Rate(label.clicks, label.predicted_clicks)
        ends = {
            f"calibration {label.name}": _low_first,
            f"calibration_high {label.name}": _high_first,
        }
        usual = [
            Rate(*it) for figure, rank in ends.items() if (it := self.past.lowest(figure, rank))
        ]
        problem = None
        if excess := usual and rates.outside(rate, [*usual, Rate(1e12, 1e12)], limit):
            problem = (
                f"clicks/predicted of {label.name!r} is {rate.value:.3g}, and is usually "
                f"{excess.usual:.3g}; the limit is {excess.limit:.3g}"
            )

        def remember() -> None:
            for figure, rank in ends.items():
                self.past.note(figure, self.period, rank, label.clicks, float(f"{rate.among:.6g}"))

        return Finding("calibration", label.name, problem, remember)

    def auc(self, label: LabelCounts, limit: float) -> Finding:
        """The limit applies to its lead over 0.5. Only a fall counts."""
        figure = f"auc {label.name}"
        # The standard error of a useless model's AUC, which is about the largest.
        error = math.sqrt((1 / label.clicks + 1 / (label.records - label.clicks)) / 12)
        problem = None
        if (lowest := self.past.lowest(figure, _low_auc_first)) and limit < math.inf:
            usual, usual_error = lowest
            lead, usual_lead = label.auc - 0.5, max(usual - 0.5, 0)
            noise = rates.CERTAIN * math.hypot(error, usual_error)
            if lead < min(usual_lead / limit, usual - 0.5 - noise):
                problem = (
                    f"the AUC of {label.name!r} is {label.auc:.4f}, and is usually {usual:.4f} or "
                    f"more; the limit is {0.5 + usual_lead / limit:.4f}"
                )

        def remember() -> None:
            # An untrained model's says little of what is usual, once there is another.
            if self.past.passes == 1:
                self.past.extremes.pop(figure, None)
            self.past.note(
                figure, self.period, _low_auc_first, round(label.auc, 6), round(error, 6)
            )

        return Finding("auc", label.name, problem, remember)

    def growth(self, table: TableCounts, records: int, limit: float) -> Finding:
        figure = f"growth {table.name}"
        added = max(table.after - table.before, 0)
        usual = self.past.lowest(figure, _high_first)
        excess = usual and rates.above(Rate(added, records), Rate(*usual), limit)
        problem = None
        if excess and added >= max(_MANY_ROWS, _LARGE_GROWTH * table.before):
            problem = (
                f"it adds {added:,} keys to the {table.before:,} of {_named(table)}, and so many "
                f"records usually add {excess.usual * records:,.0f} or fewer; the limit is "
                f"{excess.limit * records:,.0f}"
            )

        def remember() -> None:
            self.past.note(figure, self.period, _high_first, added, records)

        return Finding("table_size", table.name, problem, remember)

    def shrink(self, table: TableCounts, limit: float) -> Finding:
        """Once ageing sets in, it removes about as many keys as a day adds. So either is usual."""
        past, figure = self.past, f"turnover {table.name}"
        removed = table.before - table.after
        left = past.sizes.get(table.name)
        added = 0 if left is None else table.before - left
        usual = max(added, *(past.lowest(figure, _largest_first) or [0]))
        bound = max(limit * max(usual, 1), _MANY_ROWS, _LARGE_LOSS * table.before)
        problem = None
        if left is not None and removed > bound:
            problem = (
                f"the shrink removes {removed:,} of the {table.before:,} keys of {_named(table)}, "
                f"and a day usually adds or removes {usual:,.0f} or fewer; the limit is "
                f"{bound:,.0f}"
            )

        def remember() -> None:
            past.note(figure, self.period, _largest_first, max(added, removed))

        return Finding("shrink", table.name, problem, remember)


def _named(table: TableCounts) -> str:
    return "the table" if table.name == DEFAULT_TABLE else f"the table {table.name!r}"
