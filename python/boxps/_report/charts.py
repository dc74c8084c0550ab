"""Each function draws one chart of a run's history on the axes that it is given."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from boxps._report import history, wording
from boxps._report.canvas import BLUE, GREEN, GREY, INK, ORANGE, RED, show_message
from boxps._report.history import Floats, History, column, mean, total
from boxps.trainer._history.figures import Line

# More passes than this are averaged in groups, so that the page does not grow with the run.
MAX_POINTS = 200

_MAX_MARKERS = 40
_MAX_NAMES = 12
_MAX_NAME_LENGTH = 18
_NAME_PLACES = (
    ((5, 0), "left", "center"),
    ((-5, 0), "right", "center"),
    ((0, 5), "center", "bottom"),
    ((0, -6), "center", "top"),
)
_STAGES = (
    ("wait", "wait_seconds", ORANGE),
    ("train", "compute_seconds", BLUE),
    ("save", "save_seconds", GREEN),
)

_Metric = Callable[[Sequence[Line]], float]


def auc(run: History, axes: Axes) -> None:
    if np.isnan(column(run.passes + run.tests, "auc")).all():
        show_message(axes, "No pass had both labels, so there is no AUC.")
        return
    _by_pass(run, axes, partial(mean, name="auc"), "training", BLUE, spread="auc")
    _by_pass(run, axes, partial(mean, name="wuauc"), "per user", GREEN)
    _tests(run, axes, "auc")
    _mark_events(run, axes)


def log_loss(run: History, axes: Axes) -> None:
    _by_pass(run, axes, partial(mean, name="log_loss"), "training", BLUE, spread="log_loss")
    _by_pass(run, axes, history.constant_log_loss, "constant model", GREY)
    _tests(run, axes, "log_loss")
    _mark_events(run, axes)


def copc(run: History, axes: Axes) -> None:
    axes.axhline(1, color=GREY, linewidth=1)
    _by_pass(run, axes, history.copc, "training", BLUE, spread="copc")
    _tests(run, axes, "copc")
    _mark_events(run, axes)


def calibration(run: History, axes: Axes) -> None:
    series = [(run.tests[-1:], "test", ORANGE)]
    if recent := run.recent:
        series.insert(0, (recent, wording.passes(recent[0]["pass"], recent[-1]["pass"]), BLUE))
    rates: list[float] = []
    for lines, label, color in series:
        predicted, actual, error = history.calibration(lines)
        # A rate of 0 has no place on these axes.
        if (shown := actual > 0).any():
            points = predicted[shown], actual[shown], 2 * error[shown]
            axes.errorbar(*points, fmt="o-", color=color, ecolor=(color, 0.3), label=label)
            rates += [*predicted[shown], *actual[shown]]
    if not rates:
        show_message(axes, "These records had no clicks.")
        return
    ends = min(rates) / 1.3, min(max(rates) * 1.3, 1.05)
    axes.plot(ends, ends, color=GREY, linewidth=1, zorder=1)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="predicted click rate")
    axes.grid(axis="x")
    for axis in (axes.xaxis, axes.yaxis):
        decades = math.log10(ends[1] / ends[0])
        steps = (1,) if decades > 3 else (1, 2, 5) if decades > 0.8 else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=steps))
        axis.set_minor_locator(NullLocator())
        _label(axis, wording.percent)


def keys(run: History, axes: Axes) -> None:
    xs = _periods(run, axes)
    ends = _ends(run)
    all_keys = column(ends, "keys")
    _line(axes, xs, all_keys, "all keys", BLUE)
    for name, label, color in (("vectors", "with a vector", GREEN), ("ssd_keys", "on SSD", ORANGE)):
        if np.nansum(part := column(ends, name)) and not np.array_equal(part, all_keys):
            _line(axes, xs, part, label, color)
    _from_zero(axes, wording.short)


def keys_by_table(tables: dict[str, History], axes: Axes) -> None:
    for (name, run), color in zip(tables.items(), cycle((BLUE, ORANGE, GREEN, INK, GREY))):
        _line(axes, _periods(run, axes), column(_ends(run), "keys"), wording.name(name), color)
    _from_zero(axes, wording.short)


def memory(run: History, axes: Axes) -> None:
    xs = _periods(run, axes)
    ends = _ends(run)
    _line(axes, xs, column(ends, "ram_bytes"), "in RAM", BLUE)
    if total(ends, "ssd_bytes"):
        _line(axes, xs, column(ends, "ssd_bytes"), "on SSD", ORANGE)
    _from_zero(axes, wording.size)
    # Round numbers of MiB, and not of bytes.
    unit = 1024 ** int(math.log(max(axes.get_ylim()[1], 1), 1024))
    axes.set_yticks(MaxNLocator(5).tick_values(0, axes.get_ylim()[1] / unit) * unit)


def turnover(run: History, axes: Axes) -> None:
    xs = _periods(run, axes)
    _line(axes, xs, _per_period(run, "new_keys"), "new keys", BLUE)
    _line(axes, xs, column(_ends(run), "removed_keys"), "removed by the shrink", ORANGE)
    _from_zero(axes, wording.short)


def click_rate(run: History, axes: Axes) -> None:
    rates = np.array([history.click_rate(lines) for lines in _passes_by_period(run)])
    _line(axes, _periods(run, axes), rates, "actual click rate", BLUE)
    _from_zero(axes, wording.percent)


def time_by_pass(run: History, axes: Axes) -> None:
    groups = _pass_groups(run)
    edges = [lines[0]["pass"] - 0.5 for lines in groups] + [run.passes[-1]["pass"] + 0.5]
    below = np.zeros(len(groups))
    for label, name, color in _STAGES:
        above = below + [total(lines, name) / len(lines) for lines in groups]
        axes.stairs(above, edges, baseline=below, fill=True, color=color, label=label, linewidth=0)
        below = above
    _pass_axis(run, axes)
    _from_zero(axes, wording.seconds)


def time_by_stage(run: History, axes: Axes) -> None:
    stages = [(label, total(run.passes, name), color) for label, name, color in _STAGES]
    if finished := [day.end for day in run.days if day.is_finished]:
        stages.append(("day end", total(finished, "save_seconds"), INK))
    total_seconds = sum(seconds for _, seconds, _ in stages)
    notes = [wording.percent(round(history.ratio(stage[1], total_seconds), 3)) for stage in stages]
    for label in ("parse", "feed"):
        stages.append((label, total(run.passes, f"{label}_seconds"), "#c5ccd6"))
        notes.append("in the background")
    labels, seconds, colors = zip(*stages, strict=True)
    bars = axes.barh(labels, seconds, 0.62, color=colors)
    texts = [f"{wording.seconds(time)}, {note}" for time, note in zip(seconds, notes, strict=True)]
    axes.bar_label(bars, texts, padding=5)
    axes.set(xlim=(0, 1.9 * max(seconds) or 1), xticks=[])
    axes.set_position((0.16, 0.05, 0.82, 0.9))
    axes.invert_yaxis()
    axes.grid(False)
    axes.spines["bottom"].set_visible(False)


def importance(slots: Sequence[Line], axes: Axes) -> None:
    """The slots come with the most important first."""
    if not (slots := [slot for slot in slots if history.number(slot, "bytes") > 0]):
        show_message(axes, "No slot has any keys.")
        return
    sizes, losses, errors = (column(slots, name) for name in ("bytes", "auc_loss", "error"))
    matters = losses > 2 * errors
    axes.axhline(0, color=GREY, linewidth=1)
    for shown, label, color in ((matters, "matters", BLUE), (~matters, "within the noise", GREY)):
        if shown.any():
            points = sizes[shown], losses[shown], 2 * errors[shown]
            axes.errorbar(*points, fmt="o", color=color, ecolor=(color, 0.25), label=label, ms=4.5)
    axes.set(xscale="log", xlim=(sizes.min() / 2.5, sizes.max() * 2.5), xlabel="bytes in the table")
    axes.xaxis.set_major_locator(LogLocator(2, numticks=6))
    axes.xaxis.set_minor_locator(NullLocator())
    _label(axes.xaxis, wording.size)
    axes.set_ymargin(0.1)
    # The best slots are named, and the largest, since those are what one might drop.
    best = range(len(slots))
    largest = np.argsort(-sizes).tolist()
    order = list(dict.fromkeys([*best[: _MAX_NAMES - 4], *largest]))[:_MAX_NAMES]
    _name_points(axes, np.stack([sizes, losses], 1), {n: slots[n].get("name") for n in order})


def _name_points(axes: Axes, points: Floats, names: dict[int, object]) -> None:
    """A name that would cover a point, or an earlier name, is left to the table."""
    axes.autoscale_view()
    taken = [Bbox([point - 2, point + 2]) for point in axes.transData.transform(points)]
    for index, name in names.items():
        text = wording.name(name)
        text = text if len(text) <= _MAX_NAME_LENGTH else f"{text[: _MAX_NAME_LENGTH - 1]}…"
        for offset, side, level in _NAME_PLACES:
            place: dict[str, Any] = {"textcoords": "offset points", "ha": side, "va": level}
            label = axes.annotate(text, tuple(points[index]), offset, fontsize=9, **place)
            box = label.get_window_extent()
            if axes.bbox.x0 < box.x0 and box.x1 < axes.bbox.x1 and not box.count_overlaps(taken):
                taken.append(box)
                break
            label.remove()


def _pass_groups(run: History) -> list[Sequence[Line]]:
    return history.grouped(run.passes, MAX_POINTS)


def _by_pass(
    run: History, axes: Axes, metric: _Metric, label: str, color: str, spread: str | None = None
) -> None:
    """Plots a metric by pass. If passes are grouped, a band shows the range of `spread`."""
    groups = _pass_groups(run)
    xs = np.array([column(lines, "pass").mean() for lines in groups])
    _line(axes, xs, np.array([metric(lines) for lines in groups]), label, color)
    if spread and len(groups) < len(run.passes):
        values = [column(lines, spread) for lines in groups]
        low, high = ([edge.reduce(each) for each in values] for edge in (np.fmin, np.fmax))
        axes.fill_between(xs, low, high, color=color, alpha=0.18, linewidth=0)
    _pass_axis(run, axes)


def _tests(run: History, axes: Axes, name: str) -> None:
    if not np.isnan(values := column(run.tests, name)).all():
        xs = column(run.tests, "pass")
        style = "D" if len(values) <= _MAX_MARKERS else "-"
        axes.plot(xs, values, style, color=ORANGE, ms=6, lw=0.9, zorder=1.95, label="test")


def _mark_events(run: History, axes: Axes) -> None:
    """A tick at the top for each pass with a warning, and a line where a rollback went to."""
    across = axes.get_xaxis_transform()
    # Passes that share a point share a tick.
    warned = {line["pass"] for line, _ in run.warned() if "pass" in line}
    groups = ([line["pass"] for line in lines] for lines in _pass_groups(run))
    if xs := [min(marked) for passes in groups if (marked := warned.intersection(passes))]:
        axes.plot(xs, [0.98] * len(xs), "v", color=RED, ms=5, transform=across, label="warning")
    targets = np.unique(column(run.rollbacks, "to_pass")[-_MAX_MARKERS:])
    for number, target in enumerate(targets):
        axes.axvline(target + 0.5, color=INK, ls=":", lw=1, label="" if number else "rollback")


def _line(axes: Axes, xs: Floats, values: Floats, label: str, color: str) -> None:
    if not (known := ~np.isnan(values)).any():
        return
    # A value between two gaps has no line, and would not show.
    around = np.pad(known, 1)
    marked = known if len(values) <= _MAX_MARKERS else known & ~around[:-2] & ~around[2:]
    style: dict[str, Any] = {
        "ms": 7 if len(values) == 1 else 3.5,
        "zorder": 1.9 if color == GREY else 2,
    }
    axes.plot(xs, values, "o-", markevery=marked, color=color, label=label, **style)


def _pass_axis(run: History, axes: Axes) -> None:
    numbers = [line["pass"] for line in run.passes or run.tests]
    margin = max(0.5, (numbers[-1] - numbers[0]) / 40)
    axes.set(xlim=(numbers[0] - margin, numbers[-1] + margin), xlabel="pass")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    _label(axes.xaxis, wording.count)


def _passes_by_period(run: History) -> list[Sequence[Line]]:
    """The passes of each period: a day, or without days a group of passes."""
    return [day.passes for day in run.days] or _pass_groups(run)


def _ends(run: History) -> list[Line]:
    return [day.end for day in run.days] or [lines[-1] for lines in _pass_groups(run)]


def _per_period(run: History, name: str) -> Floats:
    """The sum of each day, or the mean of each group's passes."""
    return np.array(
        [total(lines, name) / (1 if run.days else len(lines)) for lines in _passes_by_period(run)]
    )


def _periods(run: History, axes: Axes) -> Floats:
    """Sets up the x axis, and returns each period's x coordinate."""
    if not run.days:
        _pass_axis(run, axes)
        return column(_ends(run), "pass")
    count = len(run.days)
    year = wording.name(run.days[0].date[:4])
    is_one_year = run.days[-1].date.startswith(year)
    ticks = range(0, count, math.ceil(count / (7 if is_one_year else 4)))
    dates = [wording.date(run.days[tick].date) for tick in ticks]
    axes.set_xticks(ticks, [date[5:] for date in dates] if is_one_year else dates)
    margin = max(0.5, count / 40)
    axes.set(xlim=(-margin, count - 1 + margin), xlabel=f"day of {year}" if is_one_year else "day")
    return np.arange(count, dtype=np.float64)


def _from_zero(axes: Axes, formatter: Callable[[float], str]) -> None:
    axes.set_ylim(0, 1.08 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    _label(axes.yaxis, formatter)


def _label(axis: Axis, formatter: Callable[[float], str]) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: formatter(value)))
