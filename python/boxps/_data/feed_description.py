"""The slots of a Paddle feed description."""

import math
import os
from pathlib import Path
from typing import Any

from boxps import _arguments
from boxps._protobuf import message_class
from boxps._slot import Slot

# Enough for some 40,000 slots.
_MAX_BYTES = 4 << 20
_MAX_DIMENSIONS = 32
_SHOWN_CHARACTERS = 100
_DTYPES = {"uint64": "uint64", "float": "float32"}
# The part of Paddle's DataFeedDesc that describes a line. The text format ignores field numbers.
_MESSAGES = """
name: "feed.proto"
message_type { name: "Feed" field { name: "multi_slot_desc" number: 1 type_name: "Slots" } }
message_type {
  name: "Slots"
  field { name: "slots" number: 1 type_name: "Slot" label: LABEL_REPEATED }
}
message_type {
  name: "Slot"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "type" number: 2 type: TYPE_STRING }
  field { name: "is_dense" number: 3 type: TYPE_BOOL }
  field { name: "is_used" number: 4 type: TYPE_BOOL }
  field { name: "shape" number: 5 type: TYPE_INT32 label: LABEL_REPEATED }
}
"""


def read_feed_description(path: str | os.PathLike[str]) -> list[Slot]:
    """The slots of a `DataFeedDesc` in protobuf's text format, for `set_use_var`.

    If it marks no slot as used, all are. Its other settings, such as a pipe command, are not taken.
    """
    from google.protobuf import text_format

    _arguments.local_path("a feed description", path)
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        text = b"\n".join(content.splitlines()).decode("utf-8-sig")
        feed = message_class(_MESSAGES, "Feed")()
        # The parser is slow, and would skip every field of an unrelated file.
        if "multi_slot_desc" in text:
            text_format.Parse(text, feed, allow_unknown_field=True)
        if not (slots := feed.multi_slot_desc.slots):
            raise ValueError("it has no multi_slot_desc with slots")
        marks_use = any(slot.is_used for slot in slots)
        return [_slot(slot, slot.is_used or not marks_use) for slot in slots]
    except RecursionError:
        cause = "it is nested too deeply"
    except (text_format.ParseError, ValueError) as error:
        cause = str(error)
    # Protobuf quotes the whole line, between its number and the error.
    if len(cause) > 2 * _SHOWN_CHARACTERS:
        cause = f"{cause[:_SHOWN_CHARACTERS]}...{cause[-_SHOWN_CHARACTERS:]}"
    raise ValueError(f"{path} is not a feed description: {cause}")


def _slot(slot: Any, is_used: bool) -> Slot:
    if slot.type not in _DTYPES:
        raise ValueError(f"slot {slot.name!r} has the type {slot.type!r}, and not uint64 or float")
    if len(slot.shape) > _MAX_DIMENSIONS:
        raise ValueError(f"slot {slot.name!r} has a shape of {len(slot.shape)} dimensions")
    # The batch's own dimension is -1.
    dense = math.prod(size for size in slot.shape if size > 0) if slot.is_dense else None
    return Slot(slot.name, _DTYPES[slot.type], dense, is_used)
