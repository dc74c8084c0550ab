"""`boxps predict`."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from boxps.batch import Batch
from boxps.cli import options as common
from boxps.metrics import read_floats
from boxps.trainer import defaults, infer_from_dataset

HELP = "print a saved model's click probability for each record, one to a line"


def add_options(parser: argparse.ArgumentParser) -> None:
    common.add_saved_model(parser)
    parser.add_argument("--output", metavar="FILE", help="write to this file, and not to stdout")
    parser.add_argument(
        "--pass-rows",
        type=common.positive,
        default=defaults.PASS_ROWS,
        metavar="N",
        help="records in a pass (default: %(default)s)",
    )
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    import pyarrow as pa
    import pyarrow.csv

    trainer, data = common.load_model(options)
    output = None if options.output is None else Path(options.output)
    if output is not None and output.exists() and any(map(output.samefile, data._files or ())):
        raise ValueError(f"--output would overwrite {output}, which is an input")
    no_header = pyarrow.csv.WriteOptions(include_header=False)

    def write(batch: Batch, variables: Mapping[str, Any]) -> None:
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table({"pred": read_floats(variables, "pred")}), text, no_header)
        sink.write(text.getvalue())

    with (
        nullcontext(sys.stdout.buffer) if output is None else output.open("wb") as sink,
        closing(data.passes(options.pass_rows)) as passes,
    ):
        for _ in passes:
            size = defaults.SCORING_BATCH
            infer_from_dataset(trainer.model, data, batch_size=size, on_batch=write)
        sink.flush()
