"""The options of `boxps train`, some shared with `boxps plan`, and the job that they give."""

import argparse
import ast
import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from boxps import _arguments, _toml
from boxps._cli import options as common
from boxps._cli.options import given, positive
from boxps._data.settings import MAX_BAD_SHARE
from boxps._model.precision import PRECISIONS
from boxps._model.registry import MODELS
from boxps._saving import EXPORT_DTYPES
from boxps.config import _keywords
from boxps.trainer import Job
from boxps.trainer._job.options import BY_COLUMN, ROW_DTYPES, Days, by_column, column_names

# A file with such a name is given as `./0.1`.
_SHARE = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-[0-9]+)?%?")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(usage_error=parser.error)
    parser.usage = "%(prog)s FILE [FILE ...] [options]\n       %(prog)s --job FILE.toml [options]"
    parser.epilog = "For example: boxps train clicks.csv --label click --test later.csv --out run"
    # Wide enough for `--test` to stand beside its help.
    parser.formatter_class = partial(argparse.HelpFormatter, max_help_position=26)
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="files, globs, folders or URLs, read in order"
    )
    add_columns(parser)
    _add_most_used(parser)
    _add_training(parser)
    add_tables(parser)
    add_bad_lines(common.add_reading(parser, "by the files' extension"))
    _add_saving(parser)
    _add_days(parser)
    _add_gate(parser)
    _add_resources(parser)


def _add_most_used(parser: argparse.ArgumentParser) -> None:
    """With the first three of `add_columns`, these fill the help's first 24 lines."""
    add = parser.add_argument
    add(
        "--test",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="files to score after training; may be repeated",
    )
    add(
        "--model",
        type=model_name,
        metavar="MODEL",
        help="lr (the default) or fm; with torch also dnn, deepfm, dcn, or your own network as "
        "FILE.py:CLASS",
    )
    add(
        "--tune",
        action="store_true",
        default=None,
        help="choose the epochs, rates and width, train with them, and print them as a job file",
    )
    add(
        "--out",
        metavar="DIR",
        help="save the model there after each pass; the same command then resumes (default: no "
        "saving)",
    )
    add(
        "--days",
        type=_days,
        metavar="FIRST..LAST",
        help="train day by day, filling {date} in the paths",
    )
    add("--job", metavar="FILE.toml", help="read options from a file; those given here win")
    common.add_json(parser)


def _add_resources(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("processors and memory")
    common.add_device(group)
    group.add_argument(
        "--cuda-graph",
        action=argparse.BooleanOptionalAction,
        help="on a GPU, replay a network's step without running its Python (default: only for a "
        "ready-made one)",
    )
    common.add_pass_rows(group)
    common.add_tier(group)


def _add_saving(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("saving and resuming").add_argument
    add(
        "--init",
        metavar="DIR[@DAY]",
        help="start a new run from the model in that folder, or from a day that it keeps; it needs "
        "the same --model and label, and may add columns, drop them and widen them",
    )
    add(
        "--keep-checkpoints",
        type=positive,
        metavar="N",
        help="how many of the latest checkpoints to keep (default: 3)",
    )
    add(
        "--resume-from",
        type=positive,
        metavar="PASS|DAY",
        help="roll --out back to the end of this pass, or of a day such as 20260102, and resume "
        "from there (default: the latest)",
    )
    add(
        "--keep-days",
        type=int,
        metavar="N",
        help="also keep the last checkpoint of each of the last N days, and delete older exports; "
        "the run remembers it, and 0 ends it (default: keep no days, and delete no export)",
    )
    add(
        "--tensorboard",
        metavar="DIR",
        help="write each pass's figures there, for TensorBoard (default: nothing is written)",
    )


def _add_days(parser: argparse.ArgumentParser) -> None:
    rule = (
        "--days takes a range such as 20260101..20260107, or one day. It needs --out, where it "
        "exports a delta for serving after each pass, and a base after each day."
    )
    add = parser.add_argument_group("training day by day", rule).add_argument
    add(
        "--done-marker",
        metavar="FILE",
        help="a file, with {date} in its path, that each day waits for (default: no waiting)",
    )
    add(
        "--wait",
        type=float,
        metavar="SECONDS",
        help="the longest wait for a --done-marker (default: no limit)",
    )
    add(
        "--export-dtype",
        choices=EXPORT_DTYPES,
        help="the precision of the vectors that --days exports (default: float32)",
    )
    add(
        "--float16",
        action="store_true",
        default=None,
        help="the same as --export-dtype float16",
    )


def _add_training(parser: argparse.ArgumentParser) -> None:
    rule = "--tune chooses on validation data, and keeps what you set yourself."
    group = parser.add_argument_group("training", rule)
    add = group.add_argument
    add(
        "--valid",
        nargs="+",
        action="extend",
        metavar="FILE|SHARE",
        help="files to score after each epoch, or the share of the records to hold out for that, "
        "such as 0.1",
    )
    add(
        "--epochs",
        type=positive,
        metavar="N",
        help="sweeps over the records; with --valid, it stops once they no longer help, and keeps "
        "the best model (default: 1)",
    )
    add(
        "--shuffle",
        action="store_true",
        default=None,
        help="mix all the records, through a temporary file (default: the order of the files)",
    )
    add(
        "--batch-size",
        type=positive,
        metavar="N",
        help="records in a step, over all ranks (default: 16 to 4096, growing with the input)",
    )
    common.add_seed(group)
    add(
        "--model-option",
        dest="model_options",
        type=_model_option,
        action="append",
        metavar="NAME=VALUE",
        help="a keyword for the network's class, such as hidden=256,128; may be repeated",
    )
    add(
        "--hidden",
        type=lambda text: list(map(positive, text.split(","))),
        metavar="N,...",
        help="the widths of a network's hidden layers (default: 256,128)",
    )
    add(
        "--learning-rate",
        type=float,
        metavar="R",
        help="a network's rate (default: 0.001), or that of lr and fm (default: 0.1)",
    )
    add(
        "--dropout",
        type=float,
        metavar="P",
        help="the share of a network's embedded inputs that each step drops (default: 0)",
    )
    add(
        "--precision",
        choices=PRECISIONS,
        help="of a network's training steps; bf16 is faster where boxps doctor lists it, and the "
        "weights stay float32 (default: fp32)",
    )


def add_bad_lines(group: common.Options) -> None:
    add = group.add_argument
    add(
        "--skip-bad-lines",
        action="store_true",
        default=None,
        help="count lines that are not records, or would break a step, and continue, instead of "
        "stopping at the first",
    )
    add(
        "--max-bad-share",
        type=float,
        metavar="SHARE",
        help=f"the share of all lines that --skip-bad-lines may skip (default: {MAX_BAD_SHARE})",
    )


def add_columns(parser: argparse.ArgumentParser) -> None:
    """The three that most commands need go among the parser's first options."""

    def add_list(options: common.Options, name: str, meaning: str) -> None:
        options.add_argument(
            name, type=column_names, action="extend", metavar="COL,...", help=meaning
        )

    parser.add_argument("--label", metavar="COL,...", help="the column to predict (default: label)")
    add_list(parser, "--dense", "columns of numbers; all others are read as ids")
    add_list(parser, "--ignore", "columns that are not read")
    rule = (
        "A column is a category of ids unless an option names it. Lists may have wildcards, as in "
        "'price_*'. A label is 0 and 1, -1 and +1, or false and true. A network takes several "
        "labels, and the first counts the clicks."
    )
    group = parser.add_argument_group("more on columns", rule)
    add = group.add_argument
    common.add_positive(group)
    add_list(group, "--bucketed", "columns of counts; each above 2 stands for its power of two")
    add_list(group, "--keys", "columns of integers that are keys already, and are not hashed")
    add_list(group, "--categories", "columns of ids; all that no option names are then ignored")
    add(
        "--split",
        type=_split,
        action="append",
        metavar="COL=SEP",
        help="a column of several values, and the text that divides them; may be repeated",
    )
    add("--weight", metavar="COL", help="the column that each record's loss is multiplied by")
    add(
        "--negative-rate",
        type=float,
        metavar="SHARE",
        help="the share of the negatives that the logs kept, such as 0.1; predictions are then "
        "those of the real traffic (default: 1)",
    )
    add("--group", metavar="COL", help="the column with the user, for an AUC per user")
    add("--slots", metavar="FILE", help="a Paddle feed description, with MultiSlot's slots")


def add_tables(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("embeddings", "The first three may be repeated.").add_argument
    add(
        "--dim",
        action="append",
        metavar="[COL,...=]N",
        help="the width of those columns' vectors, or of all others; only the networks take mixed "
        "widths (default: 8)",
    )
    add(
        "--share",
        action="append",
        metavar="COL,...=COL",
        help="as in history=item: the first reads the second's rows, and counts no shows",
    )
    add(
        "--keep-last",
        action="append",
        metavar="COL,...=N",
        help="read only the last N values of a record's list (default: all)",
    )
    add(
        "--row-dtype",
        choices=ROW_DTYPES,
        help="the precision of the vectors in memory and in checkpoints (default: float32)",
    )
    add(
        "--config",
        metavar="FILE.toml",
        help="keywords of boxps.Config, such as the table's ageing (default: nothing ages)",
    )


def _add_gate(parser: argparse.ArgumentParser) -> None:
    rule = "Each pass is compared with the recent past. By default, an odd one is only warned of."
    add = parser.add_argument_group("the gate", rule).add_argument
    add(
        "--gate",
        action="store_true",
        default=None,
        help="stop with status 3 at such a pass, before any of it is saved or served",
    )
    choices = {
        "--accept": "train on that day or pass whatever the gate finds, and take it as normal",
        "--skip": "leave out that pass, or what is left of that day",
    }
    for name, meaning in choices.items():
        add(name, action="append", metavar="DAY|PASS", help=f"{meaning}; may be repeated")


def model_name(text: str) -> str:
    if text not in MODELS and ":" not in text:
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from {', '.join(MODELS)}, or FILE.py:CLASS)"
        )
    return text


def _model_option(text: str) -> tuple[str, Any]:
    """The value is a Python literal or JSON if it reads as one, and otherwise text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"must be such as 'hidden=128', not {text!r}")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            parsed = parse(value)
            json.dumps(parsed, allow_nan=False)
            return name, parsed
    return name, value


def _days(text: str) -> str:
    try:
        Days(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _split(text: str) -> tuple[str, str]:
    name, _, separator = text.partition("=")
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"must be such as 'history=^', not {text!r}")
    return name, separator


def job_of(options: argparse.Namespace) -> Job:
    options.files = options.files or None
    if options.valid and not options.valid[1:] and _SHARE.fullmatch(options.valid[0]):
        text = options.valid[0]
        options.valid = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    options.model_options = options.model_options and dict(options.model_options)
    options.split = options.split and dict(options.split)
    for name, items in given(options, *BY_COLUMN).items():
        try:
            setattr(options, name, by_column(name, items))
        except ValueError as error:
            options.usage_error(f"--{str(error).replace(name, name.replace('_', '-'), 1)}")
    config = {}
    if options.config is not None:
        _arguments.local_path("--config", options.config)
        with _toml.settings_of(options.config) as config:
            _keywords(config)
    settings = given(options, *vars(options).keys() & Job.__dataclass_fields__.keys())
    settings["config"] = config | common.tier(options) | given(options, "keep_checkpoints")
    if options.job is not None:
        return Job.from_toml(options.job, **settings)
    if "files" not in settings:
        taken = (
            "; --valid has taken all that follow it"
            if isinstance(options.valid, list) and options.valid[1:]
            else ""
        )
        options.usage_error(f"name the files to train on, or a --job{taken}")
    if options.files[0].endswith(".toml"):
        options.usage_error("a job file goes after --job")
    return replace(Job(**settings), device=options.device or common.DEFAULT_DEVICE)
