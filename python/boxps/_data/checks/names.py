"""What a column's name says of it. It only ever decides what the values leave open."""

import re

_TIME = re.compile(
    r"time|hour|day|week|month|year|minute|stamp|(?<!candi)(?<!vali)date|period|quarter|season"
    r"|\b(ts|dt|ds|hr|hh|dow|hod|sec|seconds?|epoch|at|ymd)\b"
)
_OTHER_TIME = re.compile(
    r"birth|lifetime|holiday|release|dwell|watch|spent"
    r"|\b(since|until|per|minutes|hours|days|weeks|months|years)\b"
)
_REQUEST = re.compile(
    r"session|request|search|query|impression|visit|auction|slate|page ?view"
    r"|\b(pv|req|qid|sid|log ?id|log ?key|imp|row|index|seq|batch|part|shard|file)\b"
)
_ID = re.compile(r"(?<!pa)(?<!val)ids?\b|\b(user|item|ad|movie|key|code|zip|hash|no|sku|uuid)\b")
_QUANTITY = re.compile(
    r"\b(age|price|amount|cost|count|cnt|num|total|sum|views|clicks|shows|duration|length|size"
    r"|income|salary|balance|score|weight|height|distance|quantity|qty|revenue|spend)\b"
)


def _words(name: str) -> str:
    return " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_time(name: str) -> bool:
    return bool(_TIME.search(_words(name)))


def is_other_time(name: str) -> bool:
    """Such as a year of birth or a duration, which need not be when the record was logged."""
    return bool(_OTHER_TIME.search(_words(name)))


def is_request(name: str) -> bool:
    """Logs in time order have the records of one request or session together."""
    return bool(_REQUEST.search(_words(name)))


def is_id(name: str) -> bool:
    return bool(_ID.search(_words(name))) and not _QUANTITY.search(_words(name))


def is_quantity(name: str) -> bool:
    return bool(_QUANTITY.search(_words(name))) and not _words(name).endswith(("id", "code"))


def is_anonymous(name: str) -> bool:
    """Such as `17`, `c3` or `slot_12`."""
    return bool(re.fullmatch(r"[a-z]?|slot|col|column|feat|feature|field|cat|var", _words(name)))
