"""Lays a run's history out as one HTML page, which needs no other file and has no script."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape
from importlib.resources import files

from matplotlib.axes import Axes

from boxps import _core
from boxps._model.registry import MODELS
from boxps._report import canvas, charts, history, wording
from boxps._report.history import History, mean, number, total
from boxps._report.wording import count, figure
from boxps.trainer._history.figures import Line

_SCORES = ("Records", "Click rate", "AUC", "Log loss", "Clicks / predicted")
_SHOWN_PASSES = 10
_SHOWN_EVENTS = 200


def render(run: History) -> str:
    sections = [_stop(run), _skew(run), _summary(run), _events(run)]
    labels = run.by_label()
    # With the end of their sections' titles.
    views = {f": {_text(label)}": own for label, own in labels.items()} or {"": run}
    if run.passes:
        sections.append(_labels(labels))
        sections += [
            part(own, of) for of, own in views.items() for part in (_quality, _calibration)
        ]
        sections += [_table_size(run), _tables(run), _time(run)]
    sections += [_epochs(run), _importance(run), _days(run)]
    sections += [
        *(_tests(own, of) for of, own in views.items()),
        _unknown_keys(run),
        _settings(run),
    ]
    style = files(__package__).joinpath("style.css").read_text("utf-8")
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(run.folder)} · boxps report</title>
<style>
{style}</style>
</head>
<body>
<header><p>boxps report</p><h1>{_text(run.folder)}</h1><p>{_subtitle(run)}</p></header>
<main>
{"".join(sections)}</main>
<footer>Made by boxps {_text(_core.VERSION)}.</footer>
</body>
</html>
"""


def _subtitle(run: History) -> str:
    recipe = MODELS.get(str(run.settings.get("model")))
    parts = [recipe.title[0].upper() + recipe.title[1:]] if recipe else []
    if not recipe and (network := run.settings.get("model")):
        parts.append(str(network))
    if run.days:
        dates = dict.fromkeys(wording.date(day.date) for day in (run.days[0], run.days[-1]))
        parts.append(" to ".join(dates))
    if run.passes:
        last = run.passes[-1]
        parts.append(_span(run.passes))
        if number(last, "ranks") > 1:
            parts.append(f"{last['ranks']} ranks")
        if time := last.get("time"):
            parts.append(f"last pass at {_minute(time)} UTC")
    return " · ".join(f"<span>{_text(part)}</span>" for part in parts)


def _summary(run: History) -> str:
    tiles = []
    # A test is of the model as it is now only if no pass has followed.
    is_tested = run.tests and run.tests[-1]["pass"] >= (run.passes or run.tests)[-1]["pass"]
    kept = [line for line in run.validations if line.get("is_best")]
    if kept and not is_tested:
        source = f"on the validation of epoch {count(number(kept[-1], 'epoch'))}"
        names = {"AUC": "auc", "Log loss": "log_loss", "Clicks / predicted": "copc"}
        tiles += [(title, figure(number(kept[-1], it)), source) for title, it in names.items()]
    elif lines := run.tests[-1:] if is_tested else run.recent:
        source = "on the test" if is_tested else _span(lines)
        loss = mean(lines, "log_loss")
        entropy = figure(history.ratio(loss, history.constant_log_loss(lines)), ".3f")
        tiles += [
            ("AUC", figure(mean(lines, "auc")), source),
            ("Log loss", figure(loss), f"normalized: {entropy}"),
            ("Clicks / predicted", figure(history.copc(lines), ".3f"), source),
        ]
    if run.passes:
        end = run.days[-1].end if run.days else run.passes[-1]
        rate = history.click_rate(run.passes)
        memory = f"{wording.size(number(end, 'ram_bytes'))} of RAM"
        if on_disk := total([end], "ssd_bytes"):
            memory += f", {wording.size(on_disk)} of SSD"
        records = total(run.passes, "records")
        clicked = f"{wording.percent(rate)} clicked"
        if skipped := total(run.passes, "skipped_lines"):
            clicked += f"; {count(skipped)} bad line(s) skipped"
        if batches := total(run.passes, "skipped_batches"):
            lost = count(total(run.passes, "skipped_records"))
            clicked += f"; {count(batches)} batch(es) skipped, with {lost} records"
        seconds = sum(
            total(run.passes, f"{stage}_seconds") for stage in ("wait", "compute", "save")
        )
        seconds += total([day.end for day in run.days if day.is_finished], "save_seconds")
        speed = f"{wording.short(history.ratio(records, seconds))} records/s"
        tiles += [
            ("Records", wording.short(records), clicked),
            ("Keys", wording.short(number(end, "keys")), memory),
            ("Time", wording.seconds(seconds), speed),
        ]
    items = (
        f"<div><dt>{name}</dt><dd><b>{_text(value)}</b>{_text(note)}</dd></div>"
        for name, value, note in tiles
    )
    return f'<dl class="tiles">{"".join(items)}</dl>\n'


def _stop(run: History) -> str:
    if run.stop is None:
        return ""
    title = f"The gate has stopped the job at {_text(_place(run.stop))}"
    return _alert(title, history.objects(run.stop, "warnings"))


def _skew(run: History) -> str:
    found = history.objects(run.tests[-1], "warnings") if run.tests else []
    title = "The latest test's values differ from those of training"
    return _alert(title, found) if found else ""


def _alert(title: str, warnings: list[Line]) -> str:
    items = "".join(f"<li>{_text(one.get('message'))}</li>" for one in warnings)
    return f'<section class="stop"><h3>{title}</h3><ul>{items}</ul></section>\n'


def _events(run: History) -> str:
    events = [
        (str(line.get("time")), _place(line), "Warning", warning.get("message"))
        for line, warning in run.warned()
    ]
    for line in run.rollbacks:
        source, target = (count(number(line, name)) for name in ("from_pass", "to_pass"))
        what = f"The run went back from pass {source}"
        events.append((str(line.get("time")), f"pass {target}", "Rollback", what))
    if not events:
        return ""
    events.sort(key=lambda event: event[0])
    rows = [(place, kind, what, _minute(time)) for time, place, kind, what in reversed(events)]
    note = "The latest first. The charts by pass mark them too."
    if left_out := len(rows[_SHOWN_EVENTS:]):
        note += f" {left_out:,} earlier ones are left out."
    table = _table(("Where", "Kind", "What", "Time (UTC)"), rows[:_SHOWN_EVENTS], "wide prose")
    return _section("Warnings and rollbacks", note, table)


def _place(line: Line) -> str:
    date = wording.date(str(line.get("date") or ""))
    if "day" in line or line.get("pass") is None:
        return f"the end of {date}" if date else "its start"
    return f"pass {count(number(line, 'pass'))}" + (f" ({date})" if date else "")


def _minute(time: object) -> str:
    return str(time)[:16].replace("T", " ")


def _labels(labels: dict[str, History]) -> str:
    if not labels:
        return ""
    rows = [(label, *_scores(own.recent)) for label, own in labels.items()]
    first, run = next(iter(labels.items()))
    note = f"In {_span(run.recent)}. Figures that name no label are those of {first}."
    return _section("Labels", note, _table(("Label", *_SCORES), rows))


def _quality(run: History, of: str) -> str:
    note = "Each batch is scored before it is learned, so all figures are on unseen records."
    if run.is_weighted:
        note += " They are weighted, as are the click rates, and so are those of the real traffic."
    if (size := len(history.grouped(run.passes, charts.MAX_POINTS)[0])) > 1:
        note += f" A point is the mean of {size:,} passes, and the band is their range."
    if len(run.passes) == 1:
        note += " There is only one pass; a smaller --pass-rows gives more points."
    unseen = [line for line in run.passes if not history.is_repeated(line)]
    if len(unseen) < len(run.passes):
        note += " The passes of later epochs repeat records, and are left out."
    if undefined := sum(math.isnan(number(line, "auc")) for line in unseen):
        note += f" There is no AUC for {undefined:,} pass(es), which did not have both labels."
    if skipping := [line["pass"] for line in run.passes if number(line, "skipped_batches") > 0]:
        shown = ", ".join(map(str, skipping[-_SHOWN_PASSES:]))
        more = f" and {len(earlier):,} earlier" if (earlier := skipping[:-_SHOWN_PASSES]) else ""
        note += f" Batches with a bad gradient were skipped in pass {shown}{more}."
    return _section(
        f"Quality{of}",
        note,
        _chart("AUC by pass", "Higher is better; chance is 0.5.", partial(charts.auc, run)),
        _chart(
            "Log loss by pass",
            "Lower is better. The constant model predicts the click rate.",
            partial(charts.log_loss, run),
        ),
    )


def _calibration(run: History, of: str) -> str:
    return _section(
        f"Calibration{of}",
        "",
        _chart(
            "Clicks over predicted clicks",
            "Above 1, the model predicts too few.",
            partial(charts.copc, run),
        ),
        _chart(
            "Actual against predicted click rate",
            "A calibrated model is on the diagonal. Bars are two standard errors.",
            partial(charts.calibration, run),
        ),
    )


def _epochs(run: History) -> str:
    if not (lines := run.validations[-_SHOWN_EVENTS:]):
        return ""
    rows = [
        (
            _place(line),
            count(number(line, "epoch")),
            *(figure(number(line, name)) for name in ("auc", "log_loss", "copc")),
            "yes" if line.get("is_best") else "",
        )
        for line in lines
    ]
    header = ("After", "Epoch", "AUC", "Log loss", "Clicks / predicted", "Best so far")
    return _section(
        "Validation", "The run keeps the model of its best epoch.", _table(header, rows)
    )


def _table_size(run: History) -> str:
    period, when = ("day", "After the day's shrink.") if run.days else ("pass", "At its end.")
    note = ""
    if run.days and not run.days[-1].is_finished:
        note = f"The last day, {wording.date(run.days[-1].date)}, is not finished."
    return _section(
        "Keys and memory",
        note,
        _chart(f"Keys by {period}", when, partial(charts.keys, run)),
        _chart(f"Memory by {period}", "The table's rows and index.", partial(charts.memory, run)),
        _chart(
            f"New keys by {period}",
            "A jump may mean that a column has changed upstream.",
            partial(charts.turnover, run),
        ),
        _chart(
            f"Click rate by {period}", "Of the records trained on.", partial(charts.click_rate, run)
        ),
    )


def _tables(run: History) -> str:
    if not (tables := run.by_table()):
        return ""
    rows = []
    for name, own in tables.items():
        end = own.days[-1].end if own.days else own.passes[-1]
        counts = (count(number(end, size)) for size in ("keys", "vectors"))
        sizes = (wording.size(number(end, size)) for size in ("ram_bytes", "ssd_bytes"))
        rows.append((name, *counts, *sizes))
    return _section(
        "Tables",
        "The other figures are of all tables together.",
        _chart("Keys by table", "", partial(charts.keys_by_table, tables)),
        _table(("Table", "Keys", "With a vector", "RAM", "SSD"), rows, "beside"),
    )


def _time(run: History) -> str:
    return _section(
        "Time",
        "The next pass is parsed and fed in the background. Wait is how long training stood still "
        "for that.",
        _chart("Time by stage", "Over the whole run.", partial(charts.time_by_stage, run)),
        _chart(
            "Time by pass",
            "Of the stages that hold training up.",
            partial(charts.time_by_pass, run),
        ),
    )


def _importance(run: History) -> str:
    if run.importance is None:
        note = "Not computed. Run boxps importance on this folder, and then boxps report again."
        return _section("Slot importance", note)
    stored = run.importance
    slots = run.importance["slots"]
    note = f"The AUC lost when a slot is shuffled, on {count(number(stored, 'records'))} records"
    note += f" of {_files(stored)}"
    if label := stored.get("label"):
        note += f", for the label {label}"
    if not math.isnan(after := number(stored, "pass")):
        note += f", after pass {count(after)}"
    note += (
        f". Unshuffled, the AUC is {figure(number(slots[0], 'baseline_auc'))}." if slots else "."
    )
    total_bytes = total(slots, "bytes")
    rows = [
        (
            slot.get("name"),
            figure(number(slot, "auc_loss"), "z.4f"),
            figure(number(slot, "error")),
            count(number(slot, "keys")),
            wording.size(number(slot, "bytes")),
            figure(history.ratio(number(slot, "bytes"), total_bytes), ".1%"),
        )
        for slot in slots
    ]
    return _section(
        "Slot importance",
        note,
        _chart(
            "AUC lost against bytes",
            "Lower right: costly, and worth little. Bars are two standard errors.",
            partial(charts.importance, slots),
        ),
        _table(("Slot", "AUC lost", "Error", "Keys", "Bytes", "Of all"), rows, "beside"),
    )


def _days(run: History) -> str:
    if not run.days:
        return ""
    rows = [
        (
            wording.date(day.date) + ("" if day.is_finished else " (so far)"),
            count(number(day.end, "pass")),
            *_scores(day.passes),
            count(total(day.passes, "new_keys")),
            count(number(day.end, "removed_keys")),
            count(number(day.end, "keys")),
            wording.size(number(day.end, "ram_bytes")),
        )
        for day in reversed(run.days)
    ]
    header = ("Day", "Last pass", *_SCORES, "New keys", "Removed", "Keys", "RAM")
    note = "The latest first. A day's AUC is the mean of its passes', weighted by records."
    return _section("Days", note, _table(header, rows))


def _tests(run: History, of: str) -> str:
    if not run.tests:
        return ""
    header = ["Files", "After pass", *_SCORES, "AUC per user"]
    rows = [
        [_files(line), count(line["pass"]), *_scores([line]), figure(number(line, "wuauc"))]
        for line in reversed(run.tests)
    ]
    if math.isnan(mean(run.tests, "wuauc")):
        header, rows = header[:-1], [row[:-1] for row in rows]
    return _section(f"Tests{of}", "", _table(header, rows))


def _unknown_keys(run: History) -> str:
    test = run.tests[-1] if run.tests else {}
    if not (shares := history.numbers(test, "unknown_keys")):
        return ""
    expected = history.numbers(test, "expected_unknown_keys")
    rows = [
        (slot, figure(shares[slot], ".1%"), figure(expected.get(slot, math.nan), ".1%"))
        for slot in sorted(shares, key=lambda slot: -shares[slot])
    ]
    note = (
        f"The share of each slot's keys that the model has no row for, in {_files(test)}. One far "
        "above that of training means that the values are spelled otherwise."
    )
    return _section("Unknown keys", note, _table(("Slot", "In the test", "In training"), rows))


def _settings(run: History) -> str:
    rows = [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in run.settings.items()
        if value not in (None, "", [], {})
    ]
    table = _table(("Setting", "Value"), rows, "wide prose")
    return f"<details><summary>Settings</summary>{table}</details>\n" if rows else ""


def _scores(lines: Sequence[Line]) -> list[str]:
    figures = mean(lines, "auc"), mean(lines, "log_loss"), history.copc(lines)
    rate = wording.percent(history.click_rate(lines))
    return [count(total(lines, "records")), rate, *map(figure, figures)]


def _span(lines: Sequence[Line]) -> str:
    return wording.passes(lines[0]["pass"], lines[-1]["pass"])


def _files(line: Line) -> str:
    names = line.get("files")
    first, *more = names if isinstance(names, list) and names else [wording.MISSING]
    return f"{first} and {len(more):,} more" if more else str(first)


def _text(value: object) -> str:
    """All that comes from a run's folder goes through this, or through matplotlib's escaping."""
    return escape(wording.name(value))


def _section(title: str, note: str, *cards: str) -> str:
    heading = f"<h2>{title}</h2>" + (f"<p>{_text(note)}</p>" if note else "")
    return f'<section>{heading}<div class="cards">\n{"".join(cards)}</div></section>\n'


def _chart(title: str, note: str, draw: Callable[[Axes], None]) -> str:
    caption = f"<figcaption><h3>{title}</h3>{note}</figcaption>"
    return f"<figure>{caption}\n{canvas.svg(title, draw)}</figure>\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "wide") -> str:
    head = "".join(f"<th>{name}</th>" for name in header)
    cells = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    body = "".join(f"<tr>{row}</tr>\n" for row in cells)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>"
    return f'<div class="table {kind}" tabindex="0">{table}</div>\n'
