"""Which hooks a dataset or a wrapper has attached to which events."""

from collections.abc import Iterable
from typing import Any

from boxps import _arguments, hooks

EVENTS = ("records_loaded", "pass_begin", "pass_end", "after_batch")

Attached = dict[str, int | str]


def attach(attached: Attached, event: str, unique_id: int | str | None) -> None:
    if event not in EVENTS:
        raise ValueError(f"event must be one of {', '.join(EVENTS)}, not {event!r}")
    if unique_id is None:
        attached.pop(event, None)
    else:
        attached[event] = _arguments.hook_id(unique_id)


def ids(owners: Iterable[Attached], event: str) -> list[int | str]:
    return [attached[event] for attached in owners if event in attached]


def fire(owners: Iterable[Attached], event: str, *arguments: Any) -> None:
    """Whatever these hooks return is ignored, so that any function or lambda will do."""
    for unique_id in ids(owners, event):
        hooks.get(unique_id)(*arguments)
