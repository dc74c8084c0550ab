"""The description of one input column."""

from dataclasses import KW_ONLY, dataclass

from boxps import _arguments

DEFAULT_TABLE = "default"


@dataclass(frozen=True)
class Slot:
    """A named column of a record.

    The used, non-dense uint64 slots are the *embedded* ones: their values are keys of a table.

    Attributes:
        name: How a batch refers to it.
        dtype: `"uint64"` or `"float32"`.
        dense: The exact number of values in every record. `None` allows any number.
        used: An unused slot is in the file, but is skipped.
        key_space: In formats whose values are hashed, slots with one key space share their ids.
            The default is the slot's name.
        weight: For an embedded slot, the name of a float32 slot that has one value for each of its
            keys. A pooled pull multiplies each key's row by that value.
        column: Its name in a table or a format of pairs, if that is not `name`.
        hashed: False if its values are keys already.
        bucketed: Whether its values are integers, and each above 2 stands for its power of two.
        separator: The text that divides one cell into several values. `"[]"` stands for lists in
            brackets, such as `['a', 'b']`.
        table: For an embedded slot, the name of its table among the wrapper's `tables`.
        counted: False if its keys learn but count no shows or clicks, as suits a history.
        keep_last: Only this many of a record's values are read: the last ones, with their weights.
    """

    name: str
    dtype: str = "uint64"
    dense: int | None = None
    used: bool = True
    key_space: str | None = None
    _: KW_ONLY
    weight: str | None = None
    column: str | None = None
    hashed: bool = True
    bucketed: bool = False
    separator: str | None = None
    table: str = DEFAULT_TABLE
    counted: bool = True
    keep_last: int | None = None

    def __post_init__(self) -> None:
        if not _arguments.instance("name", self.name, str).strip():
            raise ValueError("a slot needs a name")
        if self.dtype not in ("uint64", "float32"):
            raise ValueError(f"dtype must be 'uint64' or 'float32', not {self.dtype!r}")
        if self.dense is not None:
            _arguments.integer("dense", self.dense, 1)
        for name in ("used", "hashed", "bucketed", "counted"):
            _arguments.instance(name, getattr(self, name), bool)
        for name in ("key_space", "weight", "column", "separator"):
            if getattr(self, name) is not None:
                _arguments.instance(name, getattr(self, name), str)
        _arguments.instance("table", self.table, str)
        if self.keep_last is not None:
            _arguments.integer("keep_last", self.keep_last, 1)
            if self.dense is not None:
                raise ValueError(f"slot {self.name!r} is dense, so it cannot have keep_last")
        has_keys = self.dtype == "uint64" and self.dense is None
        if not has_keys and (self.table != DEFAULT_TABLE or not self.counted):
            raise ValueError(
                f"slot {self.name!r} is dense or float32, so table and counted do not apply to it"
            )
