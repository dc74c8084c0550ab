"""Holds the keys of scored records against a model's baseline."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from boxps._model.rates import Rate, differ, percent
from boxps._model.skew.baseline import Baseline, SlotBaseline
from boxps._model.skew.counts import KeyCounts

# Fewer independent records than this prove nothing.
_LEAST_DRAWS = 20
# A slot with fewer distinct keys than this, and than in training, may be a few days or users.
_FEW_KEYS = 30
# How much more often two records may share a key, without coming in groups.
_SLACK = 1.5
# Above this, a slot's keys are new as a rule, as a row's id is.
_MOSTLY_NEW = 0.9
_NEARLY_ALL = 0.99
# Where a slot is often empty, that may hold for a whole request of about so many records.
_GROUP = 32
_SHOWN_SLOTS = 5

_BOOLEANS = ("true", "false")


class SlotVerdict(NamedTuple):
    """A share is NaN if there are no keys, or no baseline."""

    unknown: float
    expected: float
    # In words; `None` if the slot is as it should be.
    problem: str | None


def judge(
    counts: Mapping[str, KeyCounts], baseline: Baseline, *, is_export: bool = False
) -> dict[str, SlotVerdict]:
    """An export may lack rare keys that its checkpoint has."""
    verdicts = {}
    for name, own in counts.items():
        usual = baseline.slots.get(name, SlotBaseline())
        if usual.is_unread or not own.records:
            continue
        expected = usual.not_exported if is_export else usual.not_kept
        expected = expected if usual.draws else math.nan
        problem = _emptied(name, own, usual)
        if problem is None and own.unknown:
            problem = _respelled(name, own, usual, expected)
        verdicts[name] = SlotVerdict(own.unknown_share if own.keys else math.nan, expected, problem)
    return verdicts


def messages(verdicts: Mapping[str, SlotVerdict]) -> list[str]:
    """One for each slot with a problem, and one for all after the first few."""
    found = {name: it.problem for name, it in verdicts.items() if it.problem}
    shown, more = list(found.values())[:_SHOWN_SLOTS], list(found)[_SHOWN_SLOTS:]
    if not more:
        return shown
    rest = f"the same goes for {', '.join(map(repr, more))}; are the columns those of training?"
    return [*shown, rest]


def result_fields(verdicts: Mapping[str, SlotVerdict]) -> dict[str, Any]:
    """As a `Result` and a server's status have them. An undefined share is left out."""
    unknown = {name: it.unknown for name, it in verdicts.items() if not math.isnan(it.unknown)}
    expected = {name: it.expected for name, it in verdicts.items() if not math.isnan(it.expected)}
    return {
        "unknown_keys": unknown,
        "expected_unknown_keys": expected,
        "warnings": messages(verdicts),
    }


def limit(expected: float) -> float:
    """It lies further off for a slot that keeps getting new keys, since their rate drifts."""
    return expected + (1 - expected) * (0.05 + 0.4 * math.sqrt(expected))


def _respelled(name: str, own: KeyCounts, usual: SlotBaseline, expected: float) -> str | None:
    share, text = own.unknown_share, _chief_text(own)
    found = f"{percent(share)} of the keys in the slot {name!r} are unknown to the model"
    if math.isnan(expected):
        # The same few values come again and again, which neither ids nor dates do.
        is_recurring = own.distinct > 1 and own.changes >= max(_LEAST_DRAWS, 1.5 * own.distinct)
        is_blatant = share >= _NEARLY_ALL and (is_recurring or text is not None)
        is_blatant &= own.sampled_filled >= _LEAST_DRAWS
        return f"{found}; {_cause(share, text)}" if is_blatant else None
    draws = own.sampled_filled if text else _independent_draws(own, usual)
    # No day brings a new boolean.
    highest = expected if text else max(expected, usual.recent_peak)
    bound = limit(highest)
    if draws < _LEAST_DRAWS or highest > _MOSTLY_NEW or share <= bound:
        return None
    # Chance must not explain the rest, if real traffic explains a quarter of the way.
    if not differ(share, draws, highest + (bound - highest) / 4, usual.draws):
        return None
    return f"{found}, against {percent(expected)} in training; {_cause(share, text)}"


def _independent_draws(own: KeyCounts, usual: SlotBaseline) -> float:
    """The candidates of one request have one user, and so say no more of users than one record."""
    is_constant = usual.collision >= _NEARLY_ALL and usual.filled >= _NEARLY_ALL
    is_flag = usual.distinct == 1 and not is_constant
    if is_constant or (own.distinct == 1 and not is_flag):
        return 0
    collision = Rate(own.equal_pairs, max(own.pairs, 1)).lower_bound()
    # With groups of equal records, it exceeds that of training by one over their number.
    excess = collision - _SLACK * usual.collision
    if excess <= 0 or usual.distinct <= own.distinct < _FEW_KEYS:
        return own.sampled_filled
    return 0 if own.distinct < _FEW_KEYS else 1 / (1 / own.sampled_filled + excess)


def _emptied(name: str, own: KeyCounts, usual: SlotBaseline) -> str | None:
    share = own.filled_share
    draws = own.sampled if usual.filled >= _NEARLY_ALL else own.sampled / _GROUP
    if own.sampled < _LEAST_DRAWS or share > min(usual.filled / 2, usual.filled - 0.05):
        return None
    if not differ(share, draws, usual.filled, usual.sampled):
        return None
    return (
        f"the slot {name!r} is empty in {percent(1 - share)} of the records, against "
        f"{percent(1 - usual.filled)} in training; is its column missing, renamed or no longer "
        "filled in?"
    )


def _chief_text(own: KeyCounts) -> str | None:
    """The commonest unknown value, if most of them are booleans or stand for a missing value."""
    texts = own.unknown_texts
    return max(texts, key=texts.__getitem__) if 2 * sum(texts.values()) > own.unknown else None


def _cause(share: float, text: str | None) -> str:
    if text is None:
        return (
            f"{'its' if share >= _NEARLY_ALL else 'some of its'} values are probably spelled "
            "otherwise than in training, as 1234 is for 01234, unless they are really new"
        )
    if text.lower() in _BOOLEANS:
        return (
            f"it has {text!r}, which training probably spelled otherwise: True, true and 1 are "
            "three keys, and a column of booleans gives true"
        )
    return (
        f"it has {text!r}, which is a key of its own; training probably had an empty cell for that"
    )
