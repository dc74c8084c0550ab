"""A dataset's setters, and the keyword form of them."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from boxps import _arguments
from boxps._batch import RankOffset
from boxps._data import formats
from boxps._data.fs import remote
from boxps._data.fs.paths import AnyPath
from boxps._data.labels import checked_positive
from boxps._data.schema import normalize_name
from boxps._data.settings import MAX_BAD_SHARE, ROLES, TEXT_OPTIONS, join_labels
from boxps._data.sources.files import FileSource
from boxps._dataset.loader import HasLoader
from boxps._dataset.options import DatasetOptions
from boxps._engine import events
from boxps._slot import Slot

_MAX_CMATCH = 2**32 - 1
_MAX_RANK = 255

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
    "shared_input",
    "unlabelled",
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
_UNSUPPORTED_KEYWORDS = {"input_type": 0, "merge_size": -1}
# A command may hold a password, and the rest is not the dataset's own.
_NOT_DESCRIBED = (
    "pipe_command",
    "is_inferred",
    "unread_label",
    "unread_targets",
    "needs_label",
    "is_scoring",
    "omitted",
    "slot_ids",
    "earlier_slots",
    "revises_slots",
    "scales_weights",
    "weight_exponents",
    "reads_values",
    "embeds_dense_ids",
)


class DatasetSettings(HasLoader):
    """How to read takes effect at the next load, and how to batch at the next iteration."""

    def __init__(self) -> None:
        self._dataset_options = DatasetOptions()

    def init(self, **kwargs: Any) -> None:
        """As `update_settings`, but with the defaults of Paddle 2's `init`.

        Those differ from a new dataset's: `batch_size=1`, `pv_batch_size=1`, `merge_by_sid=False`.
        """
        self._update({"batch_size": 1, "pv_batch_size": 1, "merge_by_sid": False} | kwargs)

    def update_settings(self, **kwargs: Any) -> None:
        """Calls the setter of each keyword, such as `set_batch_size` for `batch_size`.

        `thread_num` is `set_thread`'s; `fea_eval` and `candidate_size` are `set_fea_eval`'s.
        It also takes `max_bad_share`, and the keywords of `set_columns`, `set_text_options` and
        `set_hdfs_config`. An unknown keyword gives a warning.
        """
        self._update(kwargs)

    # Paddle's scripts call it by this name too.
    _init_distributed_settings = update_settings

    def set_use_var(self, var_list: Iterable[Slot]) -> None:
        """Declares every slot of a MultiSlot line, in order, or picks slots of another format."""
        slots = _arguments.items("var_list", var_list)
        names = set()
        for slot in slots:
            if _arguments.instance("each item of var_list", slot, Slot).name in names:
                raise ValueError(f"two slots are named {slot.name!r}")
            names.add(slot.name)
        self._dataset_options.reading.slots = slots
        self._dataset_options.reading.is_inferred = False
        self._on_slots_declared(slots)

    def _on_slots_declared(self, slots: list[Slot]) -> None:
        """A dataset tells its wrapper. Settings that are only being checked have none."""

    def set_filelist(self, filelist: Iterable[AnyPath]) -> None:
        """Files, globs or folders, local or remote. Records keep the order of this list."""
        paths = _arguments.items("filelist", filelist)
        self._dataset_options.source = FileSource(
            [_arguments.path("each of filelist", path) for path in paths]
        )

    def set_arrow(self, data: Any) -> None:
        """In place of files: an Arrow table or stream, or a pandas or Polars dataframe.

        A reader, even `Table.to_reader()`, is read as the load goes on, so the arrays of its unread
        batches must stay as they are. A table's may be refilled once a preload has started.
        """
        from boxps._data.sources.frames import ArrowSource

        self._dataset_options.source = ArrowSource(data)

    def set_shared_input(self, shared_input: bool | None) -> None:
        """Whether all ranks have the same input, to split among them, or each has its own.

        By default it is shared if the ranks name the same files, and not if they name other ones.
        """
        self._dataset_options.shared_input = (
            None if shared_input is None else _arguments.flag("shared_input", shared_input)
        )

    def set_format(self, format: str | None) -> None:
        """One of `docs/reference/input-formats.md`. By default, the files' extension picks it."""
        self._dataset_options.reading.format = None if format is None else formats.check(format)

    def set_columns(
        self,
        *,
        label: str | Sequence[str] | None = None,
        positive: str | float | Iterable[str | float] | None = None,
        ignore: Iterable[str] | None = None,
        dense: Iterable[str] | None = None,
        bucketed: Iterable[str] | None = None,
        keys: Iterable[str] | None = None,
        categories: Iterable[str] | None = None,
        split: Mapping[str, str] | None = None,
        weight: str | None = None,
        group: str | None = None,
        page_view: str | None = None,
        rank: str | None = None,
        cmatch: str | None = None,
    ) -> None:
        """Gives columns their roles. All others are categories. What is not given stays as it is.

        Letter case does not matter, and the lists may have wildcards, as in `"price_*"`.

        Args:
            label: It holds 0 and 1, -1 and +1, or false and true. Several are a list, or are joined
                by commas, and the first counts the clicks.
            positive: The labels that count as 1, such as `"yes"`, or `">=4"` for ratings. All
                others then count as 0.
            ignore: Those that are not read.
            dense: Numbers, or lists of as many numbers in each record.
            bucketed: Integers, of which each above 2 stands for its power of two.
            keys: Integers that are keys already, and are not hashed.
            categories: If given, columns that are named nowhere are ignored.
            split: For each column of several values, the text that divides them, or `"[]"` for
                lists in brackets that are not detected.
            weight: What the ready-made models multiply each record's loss by.
            group: The user, for the ready-made models' AUC per user.
            page_view: With `rank` and `cmatch`, what a logkey would give.
        """
        given = {name: value for name, value in locals().items() if name in ROLES}
        roles: dict[str, Any] = {} if positive is None else {"positive": checked_positive(positive)}
        for name, value in given.items():
            if value is not None and name == "label":
                roles |= {"label": join_labels(value), "more_labels": []}
            elif value is not None and name == "split":
                roles[name] = dict(_arguments.instance(name, value, Mapping))  # type: ignore[type-abstract]
                if not all(_arguments.names(name, [*value, *value.values()])):
                    raise ValueError("split needs a name and a separator for each column")
            elif value is not None and isinstance(
                getattr(self._dataset_options.reading, name), list
            ):
                roles[name] = _arguments.names(name, value)
            elif value is not None:
                roles[name] = _arguments.instance(name, value, str)
        self._dataset_options.reading = replace(self._dataset_options.reading, **roles)

    def set_text_options(
        self,
        *,
        delimiter: str | None = None,
        quotes: bool | None = None,
        skip_rows: int | None = None,
        decimal_comma: bool | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        columns: Iterable[str] | None = None,
    ) -> None:
        """Settles what a CSV leaves ambiguous. What is not given stays as it is.

        Args:
            delimiter: One character or several. By default it is found among comma, tab,
                semicolon and `|`.
            quotes: False if a double quote is plain text.
            skip_rows: Lines above the header.
            decimal_comma: Whether numbers are written as `1,5`.
            encoding: That of any text format, if it is not UTF-8.
            header: False if the first line is a record. The columns are then named `0`, `1` and so
                on, unless `columns` or the model names them.
            columns: The names of all columns in order, for files that have no header.
        """
        reading = replace(self._dataset_options.reading)
        if delimiter is not None:
            reading.delimiter = _arguments.instance("delimiter", delimiter, str).replace(
                "\\t", "\t"
            )
            if not re.fullmatch('[^"\r\n\0\ud800-\udfff]{1,16}', reading.delimiter):
                raise ValueError(
                    "delimiter must be 1 to 16 characters, with no double quote or line break, "
                    f"not {delimiter!r}"
                )
        if quotes is not None:
            reading.quotes = _arguments.flag("quotes", quotes)
        if skip_rows is not None:
            reading.skip_rows = _arguments.integer("skip_rows", skip_rows, 0)
        if decimal_comma is not None:
            reading.decimal_comma = _arguments.flag("decimal_comma", decimal_comma)
        if encoding is not None:
            reading.encoding = _arguments.instance("encoding", encoding, str).removesuffix("-sig")
        if header is not None:
            reading.header = _arguments.flag("header", header)
        if columns is not None:
            reading.columns = [name.strip() for name in _arguments.names("columns", columns)]
            counts = Counter(normalize_name(name) for name in reading.columns if name)
            if repeated := [name for name, count in counts.items() if count > 1]:
                raise ValueError(f"columns has the name {repeated[0]!r} more than once")
        self._dataset_options.reading = reading

    def set_unlabelled(self, unlabelled: bool) -> None:
        """Whether to do without the label and the weight, so that files need not have them."""
        self._dataset_options.reading.unlabelled = _arguments.flag("unlabelled", unlabelled)

    def set_hdfs_config(self, fs_name: str, fs_ugi: str) -> None:
        """The file system, and its `"user,password"`, of the process's `hdfs:` and `afs:` paths."""
        remote.set_default("hdfs", fs_name, fs_ugi)

    def set_thread(self, thread_num: int) -> None:
        """The most threads that parse at once; by default all of the wrapper's. Below 1 is 1."""
        self._dataset_options.reading.threads = max(
            _arguments.integer("thread_num", thread_num, -(2**63)), 1
        )

    def set_pipe_command(self, pipe_command: str) -> None:
        """A bash command that gets each file on its stdin, and whose output is parsed instead."""
        is_idle = _arguments.instance("pipe_command", pipe_command, str).strip() in ("", "cat")
        self._dataset_options.reading.pipe_command = None if is_idle else pipe_command

    def set_drop_padding(self, drop_padding: bool) -> None:
        """Whether MultiSlot's key 0, and sparse floats within 1e-6 of 0, are dropped. They are."""
        self._dataset_options.reading.drop_padding = _arguments.flag("drop_padding", drop_padding)

    def set_skip_bad_lines(self, skip_bad_lines: bool, *, max_share: float = MAX_BAD_SHARE) -> None:
        """Whether bad lines, up to this share of all, are counted and do not raise `DataError`."""
        _arguments.number("max_share", max_share)
        if not 0 <= max_share <= 1:
            raise ValueError(f"the share of bad lines must be from 0 to 1, not {max_share}")
        self._dataset_options.reading.skip_bad_lines = _arguments.flag(
            "skip_bad_lines", skip_bad_lines
        )
        self._dataset_options.reading.max_bad_share = float(max_share)

    def set_parse_ins_id(self, parse_ins_id: bool) -> None:
        """Whether a line starts with `1 ID`, which becomes `batch["ins_id"]`."""
        self._dataset_options.reading.parse_ins_id = _arguments.flag("parse_ins_id", parse_ins_id)

    def set_parse_content(self, parse_content: bool) -> None:
        """Whether `1 TEXT` comes next, which becomes `batch["content"]`."""
        self._dataset_options.reading.parse_content = _arguments.flag(
            "parse_content", parse_content
        )

    def set_parse_logkey(self, parse_logkey: bool) -> None:
        """Whether `1 LOGKEY` comes next.

        It becomes the `ins_id`, and gives `search_id`, `cmatch`, `rank` and `cmatch_rank`.
        """
        self._dataset_options.reading.parse_logkey = _arguments.flag("parse_logkey", parse_logkey)

    def set_date(self, date: str) -> None:
        """The date of the next pass to begin, as `"YYYYMMDD"`."""
        self._dataset_options.date = _arguments.date(date)

    def set_batch_size(self, batch_size: int) -> None:
        """Records in a batch, over all ranks; 32 by default. A pass's last may be short."""
        self._dataset_options.batch_size = _arguments.integer("batch_size", batch_size, 1)

    def set_pv_batch_size(self, pv_batch_size: int) -> None:
        """Page views in a batch of the join phase, 32 by default."""
        self._dataset_options.pv_batch_size = _arguments.integer("pv_batch_size", pv_batch_size, 1)

    def set_enable_pv_merge(self, enable_pv_merge: bool) -> None:
        """Whether `preprocess_instance` groups the records into page views."""
        self._dataset_options.enable_pv_merge = _arguments.flag("enable_pv_merge", enable_pv_merge)

    def set_merge_by_sid(self, merge_by_sid: bool) -> None:
        """Whether a page view is all records of a search id, as by default, or each record."""
        self._dataset_options.merge_by_sid = _arguments.flag("merge_by_sid", merge_by_sid)

    def set_rank_offset(
        self, rank_offset: str, *, cmatches: Iterable[int] = (222, 223), max_rank: int = 3
    ) -> None:
        """The name under which a batch of page views has its rank_offset matrix.

        A record is ranked in it if its cmatch is one of `cmatches`, and its rank is from 1 to
        `max_rank`.
        """
        values = _arguments.items("cmatches", cmatches)
        self._dataset_options.rank_offset = RankOffset(
            _arguments.instance("rank_offset", rank_offset, str),
            tuple(_arguments.integer("a cmatch", value, 0, _MAX_CMATCH) for value in values),
            _arguments.integer("max_rank", max_rank, 1, _MAX_RANK),
        )

    def set_fea_eval(self, record_candidate_size: int, fea_eval: bool = True) -> None:
        """Turns on `slots_shuffle` without the AUC runner, with a reservoir of this many donors."""
        self._dataset_options.candidate_size = (
            _arguments.integer("record_candidate_size", record_candidate_size, 1)
            if _arguments.flag("fea_eval", fea_eval)
            else None
        )

    def set_hook(self, event: str, unique_id: int | str | None) -> None:
        """Attaches a function of `boxps.hooks` to an event. `None` detaches it."""
        events.attach(self._dataset_options.hooks, event, unique_id)

    def desc(self) -> str:
        """The settings as text, one to a line."""
        reading = vars(self._dataset_options.reading).items()
        settings = {name: value for name, value in reading if name not in _NOT_DESCRIBED}
        settings["has_pipe_command"] = self._dataset_options.reading.pipe_command is not None
        for name in ("batch_size", "pv_batch_size", "enable_pv_merge", "merge_by_sid"):
            settings[name] = getattr(self._dataset_options, name)
        settings["rank_offset"] = self._dataset_options.rank_offset.name
        return "".join(f"{name}: {value!r}\n" for name, value in settings.items())

    def _update(self, settings: dict[str, Any]) -> None:
        for name, default in _UNSUPPORTED_KEYWORDS.items():
            if settings.pop(name, default) != default:
                raise ValueError(f"{name} is not supported; leave it out, or at {default!r}")
        candidate_size = settings.pop(
            "candidate_size", self._dataset_options.candidate_size or 10_000
        )
        self.set_fea_eval(
            candidate_size, settings.pop("fea_eval", bool(self._dataset_options.candidate_size))
        )
        self.set_skip_bad_lines(
            settings.pop("skip_bad_lines", self._dataset_options.reading.skip_bad_lines),
            max_share=settings.pop("max_bad_share", self._dataset_options.reading.max_bad_share),
        )
        self.set_columns(**{name: settings.pop(name, None) for name in (*ROLES, "positive")})
        self.set_text_options(**{name: settings.pop(name, None) for name in TEXT_OPTIONS})
        fs_name = settings.pop("fs_name", "")
        fs_ugi = settings.pop("fs_ugi", "")
        if fs_name or fs_ugi:
            self.set_hdfs_config(fs_name or "hdfs://default", fs_ugi)
        for name, value in settings.items():
            if name in _KEYWORDS:
                getattr(self, f"set_{name}")(value)
            elif name == "thread_num":
                self.set_thread(value)
            elif name not in _IDLE_KEYWORDS:
                warnings.warn(f"{name!r} is not a setting, and is ignored", stacklevel=3)
