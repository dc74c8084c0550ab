"""`boxps predict`."""

import argparse
import sys
from contextlib import closing, nullcontext
from pathlib import Path

from boxps._cli import options as common
from boxps._data.fs.paths import locate
from boxps._model import defaults
from boxps._model.predictor import Predictor
from boxps.trainer._history.files import replacing
from boxps.trainer._job import inputs

HELP = "print a saved model's click probability for each record, one to a line"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The lines are in the order of the records, which need no label. A model of several "
        "labels gives one probability for each, with commas between."
    )
    common.add_saved_model(parser)
    parser.add_argument("--output", metavar="FILE", help="the file to write (default: stdout)")
    common.add_pass_rows(parser)
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    import pyarrow as pa
    import pyarrow.csv

    model, data = common.load_model(options)
    output = None if options.output is None else locate(options.output)
    if output is not None and output.site is not None:
        raise ValueError(f"--output must be a local file, and not {output}")
    sources = {file.absolute() for file in inputs.expand(options.files)}
    if output is not None and output.absolute() in sources:
        raise ValueError(f"--output would overwrite {output}, which is an input")
    if output is not None:
        common.check_output(output, options.dir)
    no_header = pyarrow.csv.WriteOptions(include_header=False)
    batches = Predictor(model).predict(data, options.pass_rows or defaults.PASS_ROWS)
    opened = nullcontext(sys.stdout.buffer) if output is None else replacing(Path(output.path))
    with opened as sink, closing(batches):
        for predictions in batches:
            text = pa.BufferOutputStream()
            columns = predictions.T if predictions.ndim > 1 else [predictions]
            table = pa.table({str(number): column for number, column in enumerate(columns)})
            pyarrow.csv.write_csv(table, text, no_header)
            sink.write(text.getvalue())
        sink.flush()
