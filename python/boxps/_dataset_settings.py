"""A dataset's setters, and the keyword form of them."""

import datetime
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from boxps import _arguments, _core, _events
from boxps.batch import RankOffset
from boxps.slot import Slot

FORMATS = ("multislot", "criteo")

_MAX_CMATCH = 2**32 - 1
_MAX_RANK = 255
_NOT_STORED = {"skip_bad_lines", "threads", "pipe_command"}

# Each keyword of `init` has the setter of the same name.
_KEYWORDS = (
    "batch_size",
    "drop_padding",
    "enable_pv_merge",
    "filelist",
    "format",
    "merge_by_sid",
    "parse_content",
    "parse_ins_id",
    "parse_logkey",
    "pipe_command",
    "pv_batch_size",
    "rank_offset",
    "skip_bad_lines",
    "use_var",
)
# Paddle's keywords that would do nothing here, and those that only their default leaves harmless.
_IDLE_KEYWORDS = {
    "data_feed_type",
    "download_cmd",
    "fleet_send_batch_size",
    "fleet_send_sleep_seconds",
    "queue_num",
}
_UNSUPPORTED_KEYWORDS = {"fs_name": "", "fs_ugi": "", "input_type": 0, "merge_size": -1}


@dataclass
class ReadSettings:
    """What the core's reader takes. The last two are the wrapper's."""

    format: str = "multislot"
    slots: list[Slot] = field(default_factory=list)
    drop_padding: bool = True
    skip_bad_lines: bool = False
    parse_ins_id: bool = False
    parse_content: bool = False
    parse_logkey: bool = False
    threads: int | None = None
    pipe_command: str | None = None
    omitted: list[str] = field(default_factory=list)
    slot_ids: list[int] = field(default_factory=list)

    def stored(self) -> dict[str, Any]:
        """A saved model's input schema. It has no pipe command, since a file must not run one."""
        embedded = [name for name, *_, is_embedded in _core.used_slots(self) if is_embedded]
        schema = {name: value for name, value in asdict(self).items() if name not in _NOT_STORED}
        return schema | {"embedded": embedded}

    @classmethod
    def from_stored(cls, schema: dict[str, Any]) -> Self:
        names = cls.__dataclass_fields__.keys() - _NOT_STORED
        settings = {name: schema[name] for name in names & schema.keys()}
        settings["slots"] = [Slot(**slot) for slot in schema["slots"]]
        return cls(**settings)


class UsedSlot(NamedTuple):
    """A slot as records have it. Besides a `Slot`'s types, `dtype` may be `"text"`."""

    name: str
    dtype: str
    dense: int | None
    is_embedded: bool


class DatasetSettings:
    """How to read takes effect at the next load, and how to batch at the next iteration."""

    def __init__(self) -> None:
        self._reading = ReadSettings()
        self._files: list[str] | None = None
        self._date: datetime.date | None = None
        self._batch_size = 32
        self._pv_batch_size = 32
        self._enable_pv_merge = False
        self._merge_by_sid = True
        self._rank_offset = RankOffset()
        self._candidate_size: int | None = None
        self._hooks: _events.Attached = {}

    def init(self, **kwargs: Any) -> None:
        """As `update_settings`, but with the defaults of Paddle 2's `init`.

        Those differ from a new dataset's: `batch_size=1`, `pv_batch_size=1`, `merge_by_sid=False`.
        """
        self._update({"batch_size": 1, "pv_batch_size": 1, "merge_by_sid": False} | kwargs)

    def update_settings(self, **kwargs: Any) -> None:
        """Calls the setter of each keyword, such as `set_batch_size` for `batch_size`.

        `thread_num` is `set_thread`'s; `fea_eval` and `candidate_size` are `set_fea_eval`'s. An
        unknown keyword gives a warning.
        """
        self._update(kwargs)

    # Paddle's scripts call it by this name too.
    _init_distributed_settings = update_settings

    def set_use_var(self, var_list: Iterable[Slot]) -> None:
        """Declares every slot of a MultiSlot line, in order, or picks columns of a Criteo file."""
        slots = _arguments.items("var_list", var_list)
        names = set()
        for slot in slots:
            if _arguments.instance("each item of var_list", slot, Slot).name in names:
                raise ValueError(f"two slots are named {slot.name!r}")
            names.add(slot.name)
        self._reading.slots = slots

    def set_filelist(self, filelist: Iterable[str | os.PathLike[str]]) -> None:
        """The files to read. Records keep the order of this list and of each file."""
        self._files = [os.fsdecode(path) for path in _arguments.items("filelist", filelist)]

    def set_format(self, format: str) -> None:
        """`"multislot"`, the default, or `"criteo"`."""
        if format not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
        self._reading.format = format

    def set_thread(self, thread_num: int) -> None:
        """The most threads that parse at once; by default all of the wrapper's. Below 1 is 1."""
        self._reading.threads = max(_arguments.integer("thread_num", thread_num, -(2**63)), 1)

    def set_pipe_command(self, pipe_command: str) -> None:
        """A bash command that gets each file on its stdin, and whose output is parsed instead."""
        is_idle = _arguments.instance("pipe_command", pipe_command, str).strip() in ("", "cat")
        self._reading.pipe_command = None if is_idle else pipe_command

    def set_drop_padding(self, drop_padding: bool) -> None:
        """Whether MultiSlot's key 0, and sparse floats within 1e-6 of 0, are dropped. They are."""
        self._reading.drop_padding = _arguments.flag("drop_padding", drop_padding)

    def set_skip_bad_lines(self, skip_bad_lines: bool) -> None:
        """Whether a bad line is counted in `load_report` instead of raising `DataError`."""
        self._reading.skip_bad_lines = _arguments.flag("skip_bad_lines", skip_bad_lines)

    def set_parse_ins_id(self, parse_ins_id: bool) -> None:
        """Whether a line starts with `1 ID`, which becomes `batch["ins_id"]`."""
        self._reading.parse_ins_id = _arguments.flag("parse_ins_id", parse_ins_id)

    def set_parse_content(self, parse_content: bool) -> None:
        """Whether `1 TEXT` comes next, which becomes `batch["content"]`."""
        self._reading.parse_content = _arguments.flag("parse_content", parse_content)

    def set_parse_logkey(self, parse_logkey: bool) -> None:
        """Whether `1 LOGKEY` comes next.

        It becomes the `ins_id`, and gives `search_id`, `cmatch`, `rank` and `cmatch_rank`.
        """
        self._reading.parse_logkey = _arguments.flag("parse_logkey", parse_logkey)

    def set_date(self, date: str) -> None:
        """The date of the next pass to begin, as `"YYYYMMDD"`."""
        self._date = _arguments.date(date)

    def set_batch_size(self, batch_size: int) -> None:
        """Records in a batch, 32 by default. The last batch of a pass may be short."""
        self._batch_size = _arguments.integer("batch_size", batch_size, 1)

    def set_pv_batch_size(self, pv_batch_size: int) -> None:
        """Page views in a batch of the join phase, 32 by default."""
        self._pv_batch_size = _arguments.integer("pv_batch_size", pv_batch_size, 1)

    def set_enable_pv_merge(self, enable_pv_merge: bool) -> None:
        """Whether `preprocess_instance` groups the records into page views."""
        self._enable_pv_merge = _arguments.flag("enable_pv_merge", enable_pv_merge)

    def set_merge_by_sid(self, merge_by_sid: bool) -> None:
        """Whether a page view is all records of a search id, as by default, or each record."""
        self._merge_by_sid = _arguments.flag("merge_by_sid", merge_by_sid)

    def set_rank_offset(
        self, rank_offset: str, *, cmatches: Iterable[int] = (222, 223), max_rank: int = 3
    ) -> None:
        """The name under which a batch of page views has its rank_offset matrix.

        A record is ranked in it if its cmatch is one of `cmatches`, and its rank is from 1 to
        `max_rank`.
        """
        values = _arguments.items("cmatches", cmatches)
        self._rank_offset = RankOffset(
            _arguments.instance("rank_offset", rank_offset, str),
            tuple(_arguments.integer("a cmatch", value, 0, _MAX_CMATCH) for value in values),
            _arguments.integer("max_rank", max_rank, 1, _MAX_RANK),
        )

    def set_fea_eval(self, record_candidate_size: int, fea_eval: bool = True) -> None:
        """Turns on `slots_shuffle` without the AUC runner, with a reservoir of this many donors."""
        self._candidate_size = (
            _arguments.integer("record_candidate_size", record_candidate_size, 1)
            if _arguments.flag("fea_eval", fea_eval)
            else None
        )

    def set_hook(self, event: str, unique_id: int | str | None) -> None:
        """Attaches a function of `boxps.hooks` to an event. `None` detaches it."""
        _events.attach(self._hooks, event, unique_id)

    def desc(self) -> str:
        """The settings as text, one to a line."""
        reading = vars(self._reading).items()
        settings = {name: value for name, value in reading if name not in ("omitted", "slot_ids")}
        for name in ("batch_size", "pv_batch_size", "enable_pv_merge", "merge_by_sid"):
            settings[name] = getattr(self, f"_{name}")
        settings["rank_offset"] = self._rank_offset.name
        return "".join(f"{name}: {value!r}\n" for name, value in settings.items())

    def _update(self, settings: dict[str, Any]) -> None:
        for name, default in _UNSUPPORTED_KEYWORDS.items():
            # The value may be a password, so the message leaves it out.
            if settings.pop(name, default) != default:
                raise ValueError(f"{name} is not supported; leave it out, or at {default!r}")
        candidate_size = settings.pop("candidate_size", self._candidate_size or 10_000)
        self.set_fea_eval(candidate_size, settings.pop("fea_eval", bool(self._candidate_size)))
        for name, value in settings.items():
            if name in _KEYWORDS:
                getattr(self, f"set_{name}")(value)
            elif name == "thread_num":
                self.set_thread(value)
            elif name not in _IDLE_KEYWORDS:
                warnings.warn(f"{name!r} is not a setting, and is ignored", stacklevel=3)
