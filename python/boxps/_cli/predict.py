"""`boxps predict`."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import closing, nullcontext
from importlib.util import find_spec
from pathlib import Path

from boxps import _saving
from boxps._cli import display
from boxps._cli import options as common
from boxps._data.fs.paths import Location, locate
from boxps._graph import session
from boxps._model import defaults
from boxps._model.scoring.dense import why_no_graph
from boxps._model.scoring.passes import GraphCheckpoint, Predictions, predict_passes
from boxps._model.skew.check import warn
from boxps._model.skew.verdict import SlotVerdict, result_fields
from boxps._saving import Commit
from boxps.errors import CheckpointError
from boxps.trainer._history.files import replacing

HELP = "print a saved model's click probability for each record, one to a line"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The lines are in the order of the records, which need no label. A model of several "
        "labels gives one probability for each, with commas between. A network is scored "
        "through its stored graph, with neither torch nor --model. Each slot's share of unknown "
        "keys goes to stderr, with a warning if it is far above that of training."
    )
    common.add_saved_model(parser)
    parser.add_argument("--output", metavar="FILE", help="the file to write (default: stdout)")
    common.add_pass_rows(parser)
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    import pyarrow as pa
    import pyarrow.csv

    files = common.files_to_score(options)
    output = None if options.output is None else locate(options.output)
    if output is not None and output.site is not None:
        raise ValueError(f"--output must be a local file, and not {output}")
    sources = {file.absolute() for file in files}
    if output is not None and output.absolute() in sources:
        raise ValueError(f"--output would overwrite {output}, which is an input")
    if output is not None:
        common.check_output(output, options.dir)
    no_header = pyarrow.csv.WriteOptions(include_header=False)
    batches = _predictions(options, files)
    opened = nullcontext(sys.stdout.buffer) if output is None else replacing(Path(output.path))
    with opened as sink, closing(batches):
        for predictions in batches:
            text = pa.BufferOutputStream()
            columns = predictions.T if predictions.ndim > 1 else [predictions]
            table = pa.table({str(number): column for number, column in enumerate(columns)})
            pyarrow.csv.write_csv(table, text, no_header)
            sink.write(text.getvalue())
        sink.flush()


def _predictions(options: argparse.Namespace, files: list[Location]) -> Predictions:
    pass_rows = options.pass_rows or defaults.PASS_ROWS
    device = options.device or common.DEFAULT_DEVICE

    def load_with_graph(commit: Commit) -> GraphCheckpoint | None:
        if options.model or not _is_for_graph(commit, device):
            return None
        tier = common.tier(options)
        return GraphCheckpoint(commit, device=device, threads=options.threads, tier=tier)

    if checkpoint := _saving.read_latest(options.dir, load_with_graph):
        common.set_files(checkpoint.dataset, files, options)
        return checkpoint.predict(pass_rows, _report_keys)
    model, data = common.load_model(options)
    return predict_passes(model, data, pass_rows, model.stepping, _report_keys)


def _report_keys(verdicts: Mapping[str, SlotVerdict]) -> None:
    fields = result_fields(verdicts)
    if shares := fields["unknown_keys"]:
        display.note(display.unknown_keys(shares, fields["expected_unknown_keys"]))
    warn(verdicts)


def _is_for_graph(commit: Commit, device: str) -> bool:
    """Otherwise the model's own code scores it, or says why it cannot."""
    notes = commit.notes["trainer"]
    if commit.manifest["kind"] != "checkpoint":
        return False
    has_graph = commit.manifest.get("graph") is not None
    if notes is None and not has_graph:
        raise CheckpointError(
            f"{commit.path}: this is not a ready-made model, so only the program that saved it can "
            f"run it: {why_no_graph(commit)}"
        )
    if notes is None or "network" in notes or find_spec("torch") is None:
        return has_graph
    # A graph runs only on the CPU, so on a GPU torch is preferred.
    return has_graph and device == "cpu" and session.has_runtime()
