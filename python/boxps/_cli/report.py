"""`boxps report`."""

import argparse
from importlib.util import find_spec

from boxps._cli import options as common
from boxps._data.fs.paths import locate
from boxps._report import history
from boxps.trainer._history import files

HELP = "draw a run's AUC, log loss, calibration, keys, memory and time on one HTML page"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs matplotlib. After boxps importance, the page also ranks the slots."
    parser.add_argument("dir", metavar="DIR", help=common.RUN_HELP)
    parser.add_argument(
        "--output", metavar="FILE", help="where the page goes (default: DIR/report.html)"
    )


def run(options: argparse.Namespace) -> None:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError(
            "boxps report needs matplotlib, which is boxps's extra 'report': pip install matplotlib"
        )
    folder = locate(options.dir, "DIR")
    output = folder / "report.html" if options.output is None else locate(options.output)
    common.check_output(output, options.dir)
    figures = history.read(folder)
    from boxps._report import page

    files.write(output, page.render(figures).encode())
    print(output)
