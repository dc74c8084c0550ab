"""The `boxps` command."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import boxps
from boxps import _arguments
from boxps._cli import (
    demo,
    display,
    doctor,
    export,
    forget,
    importance,
    inspect,
    plan,
    predict,
    report,
    serve,
    train,
)
from boxps._cli.parser import Parser
from boxps._data.fs import remote
from boxps._distributed import launch

_STOPPED_BY_GATE = 3
_INTERRUPTED = 130


def make_parser() -> Parser:
    start = "To see it work, run boxps demo. For a command's options, run boxps COMMAND --help."
    parser = Parser(prog="boxps", description=boxps.__doc__, epilog=start)
    parser.add_argument("--version", action="version", version=f"boxps {boxps.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (
        demo,
        plan,
        train,
        predict,
        serve,
        export,
        report,
        importance,
        inspect,
        forget,
        doctor,
    ):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_options(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    options = make_parser().parse_args(arguments)
    options.owns_process = arguments is None
    try:
        with (
            _ending_cleanly(),
            warnings.catch_warnings(action="always", category=boxps.DataWarning),
        ):
            warnings.showwarning = partial(_show_warning, set())
            options.run(options)
            sys.stdout.flush()
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python would complain as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (boxps.BoxPSError, ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        if arguments is not None or launch.should_report(error):
            display.note(f"boxps: error: {_arguments.shortened(_describe(error))}")
        return _STOPPED_BY_GATE if isinstance(error, boxps.GateError) else 1
    except KeyboardInterrupt:
        print("boxps: interrupted", file=sys.stderr)
        if arguments is None and remote.is_in_use():
            # At a normal exit, pyarrow waits for the requests that are under way.
            sys.stdout.flush()
            os._exit(_INTERRUPTED)
        return _INTERRUPTED
    return 0


def _show_warning(shown: set[str], warning: Warning | str, *_: object, **__: object) -> None:
    # Python forgets what it has shown whenever a filter changes, as in each export of a graph.
    if isinstance(warning, boxps.DataWarning) or str(warning) not in shown:
        shown.add(str(warning))
        display.note(f"warning: {warning}")


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """SIGTERM then cancels loads as Ctrl-C does, which ends their pipe commands."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"
