"""The checks of a day's size and of the click rate, which follow a daily and a weekly cycle."""

import datetime
import math
from collections.abc import Mapping
from typing import NamedTuple

from boxps._model import rates
from boxps._model.rates import Excess, Rate, percent
from boxps.trainer._gate.findings import Finding, LabelCounts
from boxps.trainer._gate.past import STRETCHES, WEEK, Day, Past, Stretch

# With no past, so many records without a click are suspect. Later labels are often far rarer.
_MANY_FOR_FIRST_LABEL = 10_000
_MANY_FOR_OTHER_LABELS = 100_000
_MANY_RECORDS = 1000
# Until a first day has so many passes, its limits are squared.
FEW_PASSES = 3
# How much the records per byte of a pipe command's input may vary, for its size to be of use.
_STEADY = 1.5
# Once the weekly cycle is known, real traffic explains less of a change.
_SLACK_OF_FORECAST = 0.25
_SATURDAY = 6


class DaySize(NamedTuple):
    records: float
    is_exact: bool


def estimate_size(past: Past, today: Day, has_ended: bool, is_piped: bool) -> DaySize | None:
    """From the size of its files, and the records per byte of earlier days that were so stored."""
    if has_ended:
        return DaySize(today.records, is_exact=True)
    alike = [day for day in past.days if day.is_whole and day.storage == today.storage]
    densities = [day.records / day.bytes for day in alike if day.records and day.bytes]
    if not densities or not today.bytes:
        return None
    # The file may only tell the command what to fetch.
    if is_piped and (len(densities) == 1 or max(densities) > _STEADY * min(densities)):
        return None
    return DaySize(max(today.bytes * densities[-1], today.records), is_exact=False)


def check_size(past: Past, today: Day, size: DaySize, limit: float) -> Finding:
    earlier = {day.period: Rate(day.records, 1) for day in past.days if day.is_whole}
    excess = _beyond_usual(Rate(size.records, 1), earlier, past, "records", limit)
    problem = None
    if excess and max(size.records, excess.usual) >= _MANY_RECORDS:
        records = f"{size.records:,.0f} records"
        records = records if size.is_exact else f"about {records}, by the size of its files"
        problem = (
            f"the day has {records}, and the usual number is {excess.usual:,.0f}; the limit is "
            f"{excess.limit:,.0f}"
        )

    def remember() -> None:
        if problem and excess:
            today.accepted["records"] = (size.records + 1) / (excess.usual + 1)

    return Finding("records", None, problem, remember, can_last=size.records > 0)


class ClickRates(NamedTuple):
    """The check of one pass, which is the last `records` that have been read of `today`."""

    past: Past
    today: Day
    records: int
    size: DaySize | None
    has_days: bool
    limit: float

    def check(self, label: LabelCounts, is_first_label: bool) -> Finding:
        today = self.today
        figure = f"click_rate {label.name}"
        rate = Rate(label.clicks, label.records)
        known = [
            it.rate for day in (*self.past.days, today) for it in day.clicks.get(label.name, [])
        ]
        overall = rates.pooled(known) if known else None
        excess = overall and self._beyond_usual(label.name, figure, rate, overall)
        has_one_label = label.clicks in (0, label.records)
        problem = None
        if excess:
            problem = (
                f"the click rate of {label.name!r} is {percent(rate.value)}, and is usually "
                f"{percent(excess.usual)}; the limit is {percent(excess.limit)}"
            )
        elif has_one_label and self.limit < math.inf and figure not in today.accepted:
            # Without days, only the latest passes are remembered.
            is_first_day = not self.past.days and (self.has_days or self.past.passes <= STRETCHES)
            problem = _one_label(label, overall, is_first_label, is_first_day)

        def remember() -> None:
            stretch = Stretch(today.records - self.records, today.records, *map(int, rate))
            today.add_clicks(label.name, stretch, forgets=not self.has_days)
            if problem:
                usual = excess.usual if excess else rate.value
                today.accepted[figure] = (label.clicks + 1) / (usual * label.records + 1)

        return Finding("click_rate", label.name, problem, remember, can_last=not has_one_label)

    def _beyond_usual(self, label: str, figure: str, rate: Rate, overall: Rate) -> Excess | None:
        past, today = self.past, self.today
        own = [it.rate for it in today.clicks.get(label, [])]
        earlier = {at: rates.steadied(it, overall) for at, it in self._same_part(label).items()}
        if not earlier:
            # The daily cycle is not known yet, so any recent rate will do.
            own += [it.rate for day in past.days for it in day.clicks.get(label, [])]
            limit = self.limit**2 if len(own) < FEW_PASSES else self.limit
            return rates.outside(rate, [rates.steadied(it, overall) for it in own], limit)
        yesterday = next(day for day in past.days if day.period == max(earlier))
        limit = self.limit**1.5 if self._is_too_coarse(yesterday, label) else self.limit
        if figure in today.accepted or figure in past.days[-1].accepted:
            latest = own[-1:] or [it.rate for it in past.days[-1].clicks.get(label, [])[-1:]]
            if latest and not rates.outside(rate, latest, limit):
                return None
        return _beyond_usual(rate, earlier, past, figure, limit)

    def _same_part(self, label: str) -> dict[int, Rate]:
        """The rate of each earlier day at this time of the day, by period."""
        days = self.past.days
        parts = {it.period: rate for it in days if (rate := it.click_rate(label, self._part(it)))}
        wholes = {
            it.period: rate
            for it in days
            if it.period in parts and (rate := it.click_rate(label, (0, 1))) and rate.events
        }
        if not wholes or not (part := rates.pooled(map(parts.__getitem__, wholes))).events:
            return parts
        # A day's level times the cycle of all days has far less noise than its own few passes.
        cycle = part.value / rates.pooled(wholes.values()).value
        for at, whole in wholes.items():
            events = min(whole.events, part.events)
            parts[at] = rates.steadied(parts[at], Rate(events, events / (whole.value * cycle)))
        return parts

    def _part(self, other: Day) -> tuple[float, float]:
        """Where the pass lies in its day, from 0 to 1. If need be, that is as long as `other`."""
        end = self.today.records
        length = max(self.size.records if self.size else other.records, end)
        return (end - self.records) / length, end / length

    def _is_too_coarse(self, day: Day, label: str) -> bool:
        """Whether the day's passes were too long to tell the rate at the time of this short one."""
        start, end = self._part(day)
        widest = max(it.end - it.start for it, _ in day.overlapping(label, (start, end)))
        return widest / day.records > max(2 * (end - start), 1 / 6)


def _one_label(
    label: LabelCounts, overall: Rate | None, is_first_label: bool, is_first_day: bool
) -> str | None:
    if label.clicks:
        if label.records < _MANY_RECORDS or (overall and overall.value > 0.99):
            return None
        return f"all of its {label.records:,} records have {label.name!r} = 1"
    many = _MANY_FOR_FIRST_LABEL if is_first_label else _MANY_FOR_OTHER_LABELS
    if not overall:
        records = label.records
        return (
            f"none of its {records:,} records has {label.name!r} = 1" if records >= many else None
        )
    # Short passes add up, or a first day without clicks would become the norm.
    clicks, earlier = overall
    if is_first_day and not clicks and earlier < many <= (records := int(earlier) + label.records):
        return f"none of the {records:,} records so far has {label.name!r} = 1"
    return None


def _beyond_usual(
    rate: Rate, earlier: Mapping[int, Rate], past: Past, figure: str, limit: float
) -> Excess | None:
    """`earlier` has the figure of each recent day that was not doubted, by period."""
    if not earlier or past.today is None:
        return None
    now, latest = past.today.period, max(earlier)
    changes = {
        day.period: day.accepted[figure]
        for day in (*past.days, past.today)
        if figure in day.accepted
    }
    weekly = (now - WEEK, latest, latest - WEEK)
    if not changes and all(at in earlier and earlier[at].events for at in weekly):
        # The same day of last week, with some of the drift since then.
        forecast = rates.product(
            *zip(map(earlier.__getitem__, weekly), (1, 0.5, -0.5), strict=True)
        )
        excess = rates.outside(rate, [forecast], limit, _SLACK_OF_FORECAST)
        # However odd that day was, an ordinary one is no fault.
        is_odd = rates.outside(rate, _middle(_of_same_kind(earlier, now)), math.sqrt(limit), 0)
        return excess if is_odd else None
    alike = earlier if changes else _of_same_kind(earlier, now)
    usual = [*_middle(alike), *(alike[at] for at in (now - WEEK, max(alike)) if at in alike)]
    # An accepted change may last, and until a whole day has shown that, nothing else says so.
    for period, factor in changes.items():
        if period >= past.days[-1].period:
            usual += [it.times(factor) for at, it in earlier.items() if at < period]
    return rates.outside(rate, usual, limit)


def _of_same_kind(days: Mapping[int, Rate], period: int) -> Mapping[int, Rate]:
    """The days of a weekend, or the others, as `period` is. If there are none, all."""

    def is_weekend(at: int) -> bool:
        return datetime.date.fromordinal(at).isoweekday() >= _SATURDAY

    return {at: it for at, it in days.items() if is_weekend(at) == is_weekend(period)} or days


def _middle(days: Mapping[int, Rate]) -> list[Rate]:
    ranked = sorted(days.values(), key=lambda it: it.value)
    return [ranked[(len(ranked) - 1) // 2], ranked[len(ranked) // 2]]
