"""Turns the ids that a user names into keys, as a model's readers did."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from boxps import _arguments
from boxps._data.fs.paths import Location
from boxps._data.keys import hash_keys
from boxps._data.schema import normalize_name
from boxps._data.settings import ReadSettings
from boxps._slot import Slot
from boxps.trainer._history import files

_SPACE = " \t\r\n\f"
_INTEGER = re.compile(r"([-+]?[0-9]{1,30})(?:\.0+)?")
# What a spreadsheet makes of a long number.
_ROUNDED = re.compile(r"-?[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+")


class Id(NamedTuple):
    """A value of a slot, or with no slot a raw key."""

    slot: str | None
    value: str

    def __str__(self) -> str:
        return self.value if self.slot is None else f"{self.slot}={self.value}"


class SlotKeys(NamedTuple):
    """`table` is `None` if the keys stand for these ids in whichever table has them."""

    keys: list[int]
    table: str | None


def parse(text: str) -> Id:
    slot, has_slot, value = text.partition("=")
    if not (has_slot or text.removeprefix("-").isdecimal()):
        raise ValueError(f"--key must be a number or SLOT=VALUE, not {text!r}")
    return Id(slot, value) if has_slot else Id(None, text)


def looks_formatted(one: Id) -> bool:
    """Whether it is a number with thousands separators, or in other digits than ASCII's."""
    is_grouped = re.fullmatch(r"\d{1,3}(?:[,.'\s]\d{3})+", one.value)
    return bool(is_grouped) or (one.value.isdecimal() and not one.value.isascii())


def slot_names(schema: dict[str, Any] | None) -> list[str]:
    """Those that are embedded, or have been."""
    return list(ReadSettings.from_stored(schema).slot_numbers()) if schema else []


def keys_of(name: str | None, values: Sequence[str], schema: dict[str, Any] | None) -> SlotKeys:
    """A slot that the schema lacks is hashed by its name."""
    if name is None:
        return SlotKeys(_raw_keys("a key", values), None)
    settings = ReadSettings.from_stored(schema) if schema else ReadSettings()
    own = (slot for slot in settings.slots if normalize_name(slot.name) == normalize_name(name))
    slot = next(own, None) or Slot(name)
    rule = settings.key_rule(slot)
    if rule == "bucketed":
        values = [_bucket(value) for value in values]
    elif rule == "raw":
        # In another table, the same number is another slot's id.
        table = slot.table if slot.name in settings.embedded_names() else None
        return SlotKeys(_raw_keys(f"an id of {slot.name!r}, which is not hashed,", values), table)
    return SlotKeys(hash_keys(slot.key_space or slot.name, list(values)).tolist(), None)


def _raw_keys(what: str, values: Sequence[str]) -> list[int]:
    keys = []
    for value in values:
        found = _INTEGER.fullmatch(value.strip(_SPACE))
        if not (found and -(2**63) <= int(found[1]) <= _arguments.MAX_UINT64):
            raise ValueError(f"{what} must be an integer of 64 bits, not {value!r}")
        keys.append(int(found[1]) & _arguments.MAX_UINT64)
    return keys


def _bucket(value: str) -> str:
    if (found := _INTEGER.fullmatch(value.strip(_SPACE))) is None:
        return value
    number = int(found[1])
    return f"log2:{number.bit_length() - 1}" if number > 2 else str(number)


def read(file: Location, slot: str | None, known: Sequence[str], encoding: str | None) -> list[Id]:
    """One id to a line. A first line that names a slot is a header, and stands for `slot`."""
    names = set(map(normalize_name, [*known, *filter(None, [slot])]))
    ids = list[Id]()
    for place, (line, cell) in enumerate(_cells(file, encoding)):
        where = f"{file}, line {line}"
        name, has_slot, value = cell.partition("=")
        if place == 0 and normalize_name(cell) in names:
            if slot is not None and normalize_name(slot) != normalize_name(cell):
                raise ValueError(f"{where}: the header is {cell!r}, but --slot is {slot!r}")
            slot = cell
            continue
        if has_slot and (normalize_name(name) in names or slot is None):
            one = Id(name.strip(), value.strip(_SPACE))
        else:
            one = Id(slot, cell)
        if _ROUNDED.fullmatch(one.value):
            raise ValueError(
                f"{where}: {one.value!r} looks like an id that a spreadsheet has rounded; save the "
                "ids as text, or name this one with --key"
            )
        if one.slot is None and not _INTEGER.fullmatch(cell):
            raise ValueError(
                f"{where}: {cell!r} is neither a key nor SLOT=VALUE; name the slot of the file's "
                "ids with --slot"
            )
        ids.append(one)
    if not ids:
        raise ValueError(f"{file}: it has no ids")
    return ids


def _cells(file: Location, encoding: str | None) -> list[tuple[int, str]]:
    """With their lines' numbers. A spreadsheet may have quoted them, or added empty ones."""
    try:
        text = files.read(file, must_exist=True).decode(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"there is no encoding named {encoding!r}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{file}: it is not {encoding or 'UTF-8'} text; name its --encoding, such as cp1252 or "
            "utf-16"
        )
    cells = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if number == 1 and re.fullmatch('"?sep=."?', line.strip("\r\n")):
            continue
        # A no-break space is a leftover of copying, and so is DOS's end-of-file mark.
        parts = [line.strip(f"{_SPACE}\xa0\x1a")]
        if re.search('[",;\t]', parts[0]):
            unquoted = re.sub('"[^"]*"', "", parts[0])
            delimiter = next((one for one in "\t;" if one in unquoted), ",")
            try:
                parts = next(
                    csv.reader(parts, delimiter=delimiter, skipinitialspace=True, strict=True)
                )
            except csv.Error as error:
                raise ValueError(f"{file}, line {number}: {error}") from None
        filled = [cell for part in parts if (cell := part.strip(_SPACE))]
        if len(filled) > 1:
            raise ValueError(
                f"{file}, line {number}: it has {len(filled)} cells, and must have one id; put an "
                "id that has a comma, a semicolon or a tab in double quotes"
            )
        cells += [(number, cell) for cell in filled]
    return cells
