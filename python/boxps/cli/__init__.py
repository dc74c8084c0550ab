"""The `boxps` command."""

import argparse
import sys
from collections.abc import Sequence

import boxps
from boxps.cli import demo, doctor, importance, inspect, predict, train

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="boxps", description=boxps.__doc__)
    parser.add_argument("--version", action="version", version=f"boxps {boxps.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, train, predict, importance, inspect, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_options(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (boxps.BoxPSError, ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        print(f"boxps: error: {_describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("boxps: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"
