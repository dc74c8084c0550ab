"""`Job`: the options of `boxps train`, as one value."""

import datetime
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

from boxps import _arguments, _toml
from boxps._data.feed_description import read_feed_description
from boxps._data.fs import remote
from boxps._data.fs.paths import AnyPath
from boxps._data.placement import OTHERS, Placement
from boxps._data.settings import LISTED_ROLES, MAX_BAD_SHARE, TEXT_OPTIONS
from boxps._dataset.setters import DatasetSettings
from boxps._model import defaults
from boxps._model.precision import checked_precision
from boxps._model.registry import checked_learning_rate, network_options, plain_options
from boxps._model.sampling import checked_rate
from boxps._saving import EXPORT_DTYPES
from boxps._slot import Slot
from boxps.config import _keywords
from boxps.trainer._gate.settings import Limits, days_and_passes
from boxps.trainer._history.timeline import is_day
from boxps.trainer._loop.epochs import EpochPlan, is_share

DATE = "{date}"
ROW_DTYPES = ("float32", "float16")

_UNITS = "KMGT"
_MAX_PATTERN_LENGTH = 2000
# Each option, and the one that it needs.
_NEEDS = {
    "days": "out",
    "resume_from": "out",
    "keep_days": "days",
    "done_marker": "days",
    "float16": "days",
    "export_dtype": "days",
}
# The options of the form `COL,...=VALUE`, and an example of each.
BY_COLUMN = {"dim": "user,item=32", "share": "history=item", "keep_last": "history=50"}
# The command line has an option for each, so a job file may have them outside its config.
_IN_CONFIG = ("keep_checkpoints", "memory_limit", "ssd_path")
_READING = (
    *("format", "label", "positive", "weight", "group", "split", *LISTED_ROLES, *TEXT_OPTIONS),
    *("parse_ins_id", "parse_content", "parse_logkey", "drop_padding"),
    *("pipe_command", "skip_bad_lines", "max_bad_share"),
)


def byte_size(text: str) -> int:
    """Such as `500M` or `8GiB`. Every unit is a power of 1024."""
    if match := re.fullmatch(f"([0-9]{{1,20}}(?:[.][0-9]+)?) ?(?:([{_UNITS}])I?)?B?", text.upper()):
        return int(float(match[1]) * 1024 ** (_UNITS.index(match[2]) + 1 if match[2] else 0))
    raise ValueError(f"memory_limit must be a size such as 500M or 8G, not {text!r}")


def column_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def all_column_names(text: str) -> list[str]:
    """An empty name keeps its place, and leaves that column out."""
    return [name.strip() for name in text.split(",")]


def by_column(option: str, items: Iterable[object]) -> dict[str, Any]:
    """One of `BY_COLUMN`, from texts as on the command line. A width may come alone."""
    values: dict[str, Any] = {}
    for item in items:
        columns, equals, text = str(item).rpartition("=")
        names = column_names(columns) if equals or option != "dim" else [OTHERS]
        text = text.strip()
        if not (names and text and (option == "share" or re.fullmatch("[0-9]{1,18}", text))):
            raise ValueError(f"{option} must be such as {BY_COLUMN[option]!r}, not {item!r}")
        value = text if option == "share" else int(text)
        for name in names:
            if values.setdefault(name, value) != value:
                whose = "the other columns" if name == OTHERS else repr(name)
                raise ValueError(f"{option} gives {whose} both {values[name]} and {value}")
    return values


class Days:
    """The dates of `FIRST..LAST`, made one at a time: a job that waits for each may end in 9999.

    A job without days has one date, the empty string.
    """

    def __init__(self, days: str | None) -> None:
        self.last = ""
        self._ordinals = range(0)
        if days is None:
            return
        first, dots, last = _arguments.instance("days", days, str).partition("..")
        self.last = last if dots else first
        start, end = _arguments.date(first), _arguments.date(self.last)
        if end < start:
            raise ValueError(f"days must be FIRST..LAST, but {first} is after {last}")
        self._ordinals = range(start.toordinal(), end.toordinal() + 1)

    def __iter__(self) -> Iterator[str]:
        dates = map(datetime.date.fromordinal, self._ordinals)
        return (date.isoformat().replace("-", "") for date in dates) if self.last else iter([""])


@dataclass(frozen=True, repr=False)
class Job:
    """What `run_job` trains on, and where it saves. `docs/guide/daily-job.md` has the details.

    Attributes:
        files: Files, globs or folders, local or remote, read in order.
        test: Those to score at the end. In them, `{date}` is the last day.
        valid: Files to score after each epoch, in which `{date}` is the day that trains; or the
            share of `files` to hold out. With `epochs` and `shuffle`, as for `Trainer.fit`.
        tune: Whether to choose the epochs, rates, width and regularization that are not given, on
            `valid` or else on a fifth of the first day's files. `epochs` is then the most to try.
        format: With `label` and all up to `max_bad_share`, as for a dataset's `update_settings`.
        slots: As for `set_use_var`, or the path of a Paddle feed description.
        model: With `model_options`, `hidden`, `learning_rate`, `dropout`, `precision`, `dim`,
            `share`, `keep_last`, `device`, `cuda_graph`, `threads`, `seed` and `config`, as for
            `Trainer`.
        row_dtype: `"float32"` or `"float16"`, in place of the config's `dtype`.
        pass_rows: With `batch_size`, as for `Trainer.fit`.
        out: A folder that gets a checkpoint after each pass, and from which the job resumes.
        init: A checkpoint that a new run starts from; `"run@YYYYMMDD"` is the end of that day. The
            job may add, drop and widen columns.
        resume_from: Rolls the run in `out` back to the end of this pass, or of a day, `YYYYMMDD`.
        keep_days: Also keeps the last checkpoint of so many days, and deletes older exports. A run
            remembers it, and 0 ends it.
        days: `"YYYYMMDD..YYYYMMDD"`. Each day fills `{date}` in the paths.
        done_marker: A file, with `{date}` in its path, that a day waits for.
        wait: The most seconds to wait for one.
        export_dtype: That of the vectors in the serving exports: `"float32"`, as by default,
            `"float16"` or `"int8"`.
        float16: The same as `export_dtype="float16"`.
        negative_rate: As for `Trainer`.
        tensorboard: A local folder that gets each pass's figures, for TensorBoard.
        gate: Whether a pass that is unlike the recent past raises `GateError`, and does not only
            warn. A mapping of limits does so too; `docs/guide/gate.md` lists them.
        accept: Days and numbers of passes that are trained whatever the gate finds.
        skip: Days and numbers of passes that are left out.
    """

    files: Sequence[AnyPath]
    _: KW_ONLY
    test: Sequence[AnyPath] = ()
    valid: Sequence[AnyPath] | float = ()
    epochs: int | None = None
    shuffle: bool = False
    tune: bool = False
    slots: Sequence[Slot] | AnyPath = ()
    format: str | None = None
    label: str | Sequence[str] | None = None
    positive: str | float | Sequence[str | float] = ()
    ignore: Sequence[str] = ()
    dense: Sequence[str] = ()
    bucketed: Sequence[str] = ()
    keys: Sequence[str] = ()
    categories: Sequence[str] = ()
    split: Mapping[str, str] = field(default_factory=dict)
    weight: str | None = None
    group: str | None = None
    delimiter: str | None = None
    quotes: bool = True
    skip_rows: int = 0
    decimal_comma: bool = False
    encoding: str | None = None
    header: bool = True
    columns: Sequence[str] = ()
    parse_ins_id: bool = False
    parse_content: bool = False
    parse_logkey: bool = False
    drop_padding: bool = True
    pipe_command: str = ""
    skip_bad_lines: bool = False
    max_bad_share: float = MAX_BAD_SHARE
    model: str | type = "lr"
    model_options: Mapping[str, Any] | None = None
    hidden: Sequence[int] | None = None
    learning_rate: float | None = None
    dropout: float | None = None
    precision: str = "fp32"
    dim: int | Mapping[str, int] | None = None
    share: Mapping[str, str] | None = None
    keep_last: Mapping[str, int] | None = None
    row_dtype: str | None = None
    pass_rows: int = defaults.PASS_ROWS
    batch_size: int | None = None
    device: str = "cpu"
    cuda_graph: bool | None = None
    threads: int | None = None
    seed: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)
    out: AnyPath | None = None
    init: AnyPath | None = None
    resume_from: int | str | None = None
    keep_days: int | None = None
    days: str | None = None
    done_marker: AnyPath | None = None
    wait: float = math.inf
    export_dtype: str | None = None
    float16: bool = False
    negative_rate: float | None = None
    tensorboard: AnyPath | None = None
    gate: bool | Mapping[str, float | bool] = False
    accept: Sequence[str | int] = ()
    skip: Sequence[str | int] = ()

    def __post_init__(self) -> None:
        for name in ("files", "test", *([] if is_share(self.valid) else ["valid"])):
            paths = _arguments.items(name, getattr(self, name))
            object.__setattr__(self, name, [_arguments.path(f"each of {name}", p) for p in paths])
        for name in ("out", "init", "done_marker"):
            if getattr(self, name) is not None:
                _arguments.path(name, getattr(self, name))
        for name in ("batch_size", "threads"):
            if getattr(self, name) is not None:
                _arguments.integer(name, getattr(self, name), 1)
        if isinstance(self.resume_from, str):
            _arguments.date(self.resume_from)
        elif self.resume_from is not None:
            _arguments.integer("resume_from", self.resume_from, 1)
        if self.keep_days is not None:
            _arguments.integer("keep_days", self.keep_days, 0)
        _arguments.integer("pass_rows", self.pass_rows, 1)
        _arguments.integer("seed", self.seed, 0, _arguments.MAX_UINT64)
        _arguments.instance("device", self.device, str)
        if not isinstance(self.model, type):
            _arguments.instance("model", self.model, str)
        if self.model_options is not None:
            plain_options(self.model_options)
        if self.cuda_graph is not None:
            _arguments.flag("cuda_graph", self.cuda_graph)
        self._check_dtypes()
        checked_rate(self.negative_rate)
        if self.tensorboard is not None:
            _arguments.local_path("tensorboard", self.tensorboard)
        self._check_gate()
        self._check_training()
        placement = Placement.of(defaults.DIM, self.dim, self.share, self.keep_last)
        patterns = {name: getattr(self, name) or () for name in (*LISTED_ROLES, "split")} | {
            "dim": placement.widths,
            "share": [*placement.share, *placement.share.values()],
            "keep_last": placement.keep_last,
        }
        if isinstance(self.slots, str | os.PathLike):
            object.__setattr__(self, "slots", read_feed_description(self.slots))
        DatasetSettings().update_settings(**dataset_settings(self))
        for name, of_option in patterns.items():
            # Compiling a pattern can take quadratic time.
            if any(len(pattern) > _MAX_PATTERN_LENGTH for pattern in of_option):
                raise ValueError(
                    f"{name} has a name of more than {_MAX_PATTERN_LENGTH:,} characters"
                )
        _arguments.number("wait", self.wait)
        try:
            replace(
                defaults.config(0), **_keywords(_arguments.instance("config", self.config, dict))
            )
        except (TypeError, OverflowError) as error:
            # The settings may come from a file, where a wrong type is a wrong value.
            raise ValueError(f"config: {error}") from None
        if not float(self.wait) >= 0:
            raise ValueError(f"wait must be 0 or more seconds, not {self.wait}")
        if self.wait < math.inf and self.done_marker is None:
            raise ValueError("--wait needs --done-marker")
        if not self.files:
            raise ValueError("there are no files to train on")
        for name, needed in _NEEDS.items():
            if getattr(self, name) and getattr(self, needed) is None:
                raise ValueError(f"--{name.replace('_', '-')} needs --{needed}")
        if self.days is not None and not any(DATE in os.fspath(path) for path in self.files):
            raise ValueError(f"with --days, a path must have {DATE} in it")
        Days(self.days)

    def _check_dtypes(self) -> None:
        for name, known in {"row_dtype": ROW_DTYPES, "export_dtype": EXPORT_DTYPES}.items():
            if (dtype := getattr(self, name)) not in (None, *known):
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {dtype!r}")
        if _arguments.flag("float16", self.float16) and self.export_dtype not in (None, "float16"):
            raise ValueError(f"--float16 contradicts --export-dtype {self.export_dtype}")

    def _check_training(self) -> None:
        epochs = epoch_plan(self).epochs
        object.__setattr__(self, "hidden", network_options(self.hidden, self.dropout).get("hidden"))
        checked_learning_rate(self.learning_rate)
        checked_precision(self.precision)
        if _arguments.flag("tune", self.tune) and self.init is not None:
            raise ValueError("--tune compares new models, so it takes no --init; tune without it")
        if epochs > 1 and not self.tune and (named := [it for it in self.skip if not is_day(it)]):
            raise ValueError(
                f"--skip {named[0]} names a pass, whose records the other --epochs would train on; "
                "skip its day, or repair the input"
            )

    def _check_gate(self) -> None:
        Limits.of(self.gate)
        for name in ("accept", "skip"):
            object.__setattr__(self, name, named := days_and_passes(name, getattr(self, name)))
            if self.days is None and (day := next(filter(is_day, named), None)):
                raise ValueError(f"--{name} {day} names a day, so it needs --days")
        if both := set(self.accept) & set(self.skip):
            raise ValueError(f"--accept and --skip both name {min(both)}")

    @classmethod
    def from_toml(cls, path: AnyPath, **overrides: Any) -> Self:
        """Reads the options from a file, with a `[config]` table and `[[slots]]` tables."""
        _arguments.local_path("a job file", path)
        with _toml.settings_of(path) as stored:
            options = {name.replace("-", "_"): value for name, value in stored.items()}
            for name in ("header", "quotes"):
                if f"no_{name}" in options:
                    options[name] = not _arguments.flag(f"no_{name}", options.pop(f"no_{name}"))
            if isinstance(options.get("columns"), str):
                options["columns"] = all_column_names(options["columns"])
            config = dict(_arguments.instance("config", options.pop("config", {}), dict))
            config |= {name: options.pop(name) for name in _IN_CONFIG if name in options}
            if isinstance(config.get("memory_limit"), str):
                config["memory_limit"] = byte_size(config["memory_limit"])
            if unknown := options.keys() - (known := [*cls.__dataclass_fields__, *_IN_CONFIG]):
                meant = _arguments.closest(min(unknown), known)
                hint = f"is it {meant!r}?" if meant else f"those are: {', '.join(known)}"
                raise ValueError(f"{min(unknown)!r} is not an option; {hint}")
            for name in ("files", "test", "valid", *LISTED_ROLES):
                if isinstance(text := options.get(name), str):
                    options[name] = column_names(text) if name in LISTED_ROLES else [text]
            for name in BY_COLUMN.keys() & options.keys():
                given = options[name]
                if isinstance(given, dict):
                    given = [f"{columns}={value}" for columns, value in given.items()]
                options[name] = by_column(name, given if isinstance(given, list) else [given])
            if not isinstance(slots := options.get("slots", ()), str):
                options["slots"] = [Slot(**slot) for slot in slots]
            if "model_options" in options.keys() & overrides.keys():
                in_file = plain_options(options["model_options"])
                overrides["model_options"] = in_file | dict(overrides["model_options"] or {})
            if overrides.get("gate") is True and isinstance(options.get("gate"), dict):
                del overrides["gate"]
            for name in {"accept", "skip"} & options.keys() & overrides.keys():
                both = (options[name], overrides[name])
                overrides[name] = [it for given in both for it in days_and_passes(name, given)]
            options |= overrides | {"config": config | overrides.get("config", {})}
            if "files" not in options:
                raise ValueError("the job needs 'files'")
            return cls(**options)

    def __repr__(self) -> str:
        """Without the pipe command or a path's credentials."""
        options = vars(self) | {"pipe_command": self.pipe_command and "..."}
        shown = (f"{name}={without_credentials(value)!r}" for name, value in options.items())
        return f"Job({', '.join(shown)})"


def without_credentials(option: object) -> object:
    if isinstance(option, list):
        return [without_credentials(item) for item in option]
    return remote.without_credentials(option) if isinstance(option, str) else option


def dataset_settings(job: Job) -> dict[str, Any]:
    """The keywords for a dataset's `update_settings`."""
    return {name: getattr(job, name) for name in _READING} | {"use_var": job.slots}


def valid_files(job: Job) -> Sequence[AnyPath]:
    return job.valid if isinstance(job.valid, Sequence) else ()


def epoch_plan(job: Job) -> EpochPlan:
    valid = job.valid if is_share(job.valid) else job.valid or None
    return EpochPlan.of(1 if job.epochs is None else job.epochs, job.shuffle, valid)
