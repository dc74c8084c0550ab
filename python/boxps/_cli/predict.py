"""`boxps predict`."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from boxps._cli import options as common
from boxps._data.fs.paths import locate
from boxps.trainer import _defaults, _inputs, _scoring
from boxps.trainer._files import replacing

HELP = "print a saved model's click probability for each record, one to a line"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The lines are in the order of the records, which need no label."
    common.add_saved_model(parser)
    parser.add_argument("--output", metavar="FILE", help="the file to write (default: stdout)")
    common.add_pass_rows(parser)
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    import pyarrow as pa
    import pyarrow.csv

    trainer, data = common.load_model(options)
    output = None if options.output is None else locate(options.output)
    if output is not None and output.site is not None:
        raise ValueError(f"--output must be a local file, and not {output}")
    sources = {file.absolute() for file in _inputs.expand(options.files)}
    if output is not None and output.absolute() in sources:
        raise ValueError(f"--output would overwrite {output}, which is an input")
    if output is not None:
        common.check_output(output, options.dir)
    no_header = pyarrow.csv.WriteOptions(include_header=False)

    def write(predictions: NDArray[np.float32]) -> None:
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table({"pred": predictions}), text, no_header)
        sink.write(text.getvalue())

    with nullcontext(sys.stdout.buffer) if output is None else replacing(Path(output.path)) as sink:
        _scoring.score(trainer, data, options.pass_rows or _defaults.PASS_ROWS, write)
        sink.flush()
