"""Options that several commands take."""

import argparse
from typing import Any, TypeAlias

from boxps._data import formats
from boxps._data.fs.paths import AnyPath, Location, locate
from boxps._data.settings import TEXT_OPTIONS
from boxps._data.sources.files import FileSource
from boxps._dataset.loader import loader_of
from boxps._model.defaults import PASS_ROWS
from boxps._model.instance import ModelInstance
from boxps.dataset import BoxPSDataset
from boxps.trainer import Trainer
from boxps.trainer._fit import instance_of
from boxps.trainer._history import damage
from boxps.trainer._job import inputs
from boxps.trainer._job.options import all_column_names, byte_size

# A parser, or a group of its options.
Options: TypeAlias = argparse._ActionsContainer  # noqa: SLF001

DEFAULT_DEVICE = "cpu"
RUN_HELP = "the --out folder of boxps train"
FILES_HELP = "files, globs or folders, local or remote, read in order"


def positive(text: str) -> int:
    try:
        if (number := int(text)) > 0:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")


def _size(text: str) -> int:
    try:
        return byte_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be such as 500M or 8G, not {text!r}") from None


def add_device(parser: Options) -> None:
    parser.add_argument(
        "--device", metavar="D", help="where to compute: cpu (the default), cuda or cuda:N"
    )
    add_threads(parser, "; only a torch network's result depends on it")


def add_threads(parser: Options, remark: str = "") -> None:
    meaning = f"threads to use (default: all cores){remark}"
    parser.add_argument("--threads", type=positive, metavar="N", help=meaning)


def add_pass_rows(parser: Options) -> None:
    meaning = f"records in a pass; two passes are in memory at a time (default: {PASS_ROWS})"
    parser.add_argument("--pass-rows", type=positive, metavar="N", help=meaning)


def add_common(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add_seed(parser)
    add_json(parser)


def add_seed(parser: Options) -> None:
    parser.add_argument("--seed", type=int, metavar="N", help="random seed (default: 0)")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_tier(parser: Options) -> None:
    parser.add_argument(
        "--memory-limit",
        type=_size,
        metavar="SIZE",
        help="the most RAM for the table, such as 8G; needs --ssd-path (default: no limit)",
    )
    parser.add_argument(
        "--ssd-path", metavar="DIR", help="a local folder for the rows beyond --memory-limit"
    )


def add_reading(parser: argparse.ArgumentParser, default_format: str) -> Options:
    group = parser.add_argument_group("reading files")
    add = group.add_argument
    add(
        "--format",
        choices=formats.FORMATS,
        metavar="F",
        help=f"{', '.join(formats.FORMATS)} (default: {default_format})",
    )
    add(
        "--delimiter",
        metavar="TEXT",
        help="what is between a CSV's cells, such as ';' or '::' (default: detected)",
    )
    add(
        "--no-header",
        dest="header",
        action="store_false",
        default=None,
        help="a CSV's first line is a record; its columns are named 0, 1, ... or by --columns",
    )
    add(
        "--columns",
        type=all_column_names,
        metavar="COL,...",
        help="the names of all columns in order, for a CSV that has no header",
    )
    add(
        "--no-quotes",
        dest="quotes",
        action="store_false",
        default=None,
        help="take a CSV's double quotes as plain text",
    )
    add("--skip-rows", type=int, metavar="N", help="lines above a CSV's header (default: 0)")
    add("--decimal-comma", action="store_true", default=None, help="read 1,5 as one and a half")
    add(
        "--encoding",
        metavar="NAME",
        help="the text's encoding, such as cp1252 or utf-16 (default: UTF-8)",
    )
    add(
        "--pipe-command",
        metavar="CMD",
        help="a bash command that gets each file on stdin, and whose output is read in its place",
    )
    return group


def add_positive(group: Options) -> None:
    group.add_argument(
        "--positive",
        action="append",
        metavar="VALUE",
        help="a label that counts as 1, such as yes or '>50K', or a comparison such as '>=4'; all "
        "others then count as 0; may be repeated",
    )


def add_saved_model(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR FILE [FILE ...] [options]"
    parser.add_argument("dir", metavar="DIR", help=RUN_HELP)
    parser.add_argument("files", nargs="+", metavar="FILE", help=FILES_HELP)
    parser.add_argument(
        "--model",
        metavar="FILE.py:CLASS",
        help="the class of a network of your own, as for boxps train; no other code is ever run",
    )
    add_positive(parser)
    add_reading(parser, "the one that was trained on")
    add_tier(parser)


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that the user has set."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def tier(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, "memory_limit", "ssd_path")


def load_model(options: argparse.Namespace) -> tuple[ModelInstance, BoxPSDataset]:
    """For `add_saved_model`'s options: the model in test mode, and a dataset of the files."""
    files = files_to_score(options)
    device = options.device or DEFAULT_DEVICE
    trainer = Trainer.load(
        options.dir,
        model=options.model,
        device=device,
        threads=options.threads,
        config=tier(options),
        sharded=False,
    )
    limit_threads(instance_of(trainer))
    data = trainer.dataset()
    set_files(data, files, options)
    trainer.box.set_test_mode(True)
    return instance_of(trainer), data


def files_to_score(options: argparse.Namespace) -> list[Location]:
    folder = locate(options.dir)
    if (info := folder.info()) is not None and not info.is_folder:
        raise ValueError(f"{folder} is a file; name the model's folder first, and then the files")
    return inputs.expand(options.files)


def set_files(data: BoxPSDataset, files: list[Location], options: argparse.Namespace) -> None:
    data.update_settings(**given(options, "format", "pipe_command", "positive", *TEXT_OPTIONS))
    loader_of(data).options.source = FileSource(files)


def check_output(output: Location, run: AnyPath) -> None:
    if damage.is_part_of_run(output) and output.absolute().startswith(f"{locate(run).absolute()}/"):
        raise ValueError(f"--output would overwrite {output}, which is a part of the saved model")


def limit_threads(model: ModelInstance) -> None:
    """Makes the model's library use no more threads than its wrapper does."""
    model.spec.limit_threads(model.engine.native.threads)
